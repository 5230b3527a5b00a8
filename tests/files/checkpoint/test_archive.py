"""Writing, checking and mapping checkpoint archives."""

import contextlib
import errno
import io
import itertools
import os
import pickle
import random
import sys
import tempfile
import tracemalloc
import uuid
import zipfile
import zlib
from fractions import Fraction

import fsspec
import pytest
import torch

from lightning_sharedemb.files.checkpoint import checksum, mapped, reader, writer
from lightning_sharedemb.files.replacing import replacing
from tests.files.disk import disk_of
from tests.support import scripts

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and O_TMPFILE")
STATE = {"weight": torch.arange(6.0).view(2, 3), "step": 7}


def assert_state(loaded):
    assert loaded.keys() == STATE.keys() and loaded["step"] == 7
    assert torch.equal(loaded["weight"], STATE["weight"])


def mapped_file(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return " ".join(line.split()[5:])


KILLED_SAVES = """
import itertools, os, signal, sys, torch
from lightning_sharedemb.files.checkpoint import writer

def die_after(calls):
    left = itertools.count(calls, -1)
    def profile(frame, event, function):
        if event == "c_return" and function.__name__ in ("write", "flush", "fsync") and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(profile)

folder, name = os.path.split(sys.argv[1])
old, new = open(sys.argv[1], "rb").read(), {"weight": torch.ones(5000)}
for calls in itertools.count(0, 3):
    if (child := os.fork()) == 0:
        die_after(calls)
        writer.save(new, sys.argv[1])
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert os.listdir(folder) == [name]
    if status != -signal.SIGKILL or open(sys.argv[1], "rb").read() != old:
        print(calls)
        break
"""


@linux_only
def test_a_kill_during_a_save_leaves_the_previous_file_and_nothing_else(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no O_TMPFILE")
    path = tmp_path / "a.ckpt"
    writer.save(STATE, path)
    assert int(scripts.run("-c", KILLED_SAVES, path)) > 20
    assert torch.equal(reader.load(path)["weight"], torch.ones(5000))


@pytest.mark.usefixtures("temporary_kind")
@pytest.mark.parametrize("room", [0, 100, 20_000, 400_500])
def test_a_full_disk_leaves_the_previous_file(tmp_path, room):
    path = tmp_path / "a.ckpt"
    writer.save(STATE, path)
    with pytest.raises(OSError, match=r"a\.ckpt.*unchanged.*Free some space") as caught, disk_of(room):
        writer.save({"weight": torch.ones(100_000)}, path)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(tmp_path) == ["a.ckpt"]
    assert_state(reader.load(path))


@pytest.mark.parametrize("mmap", [False, True])
def test_plain_torch_and_zipfile_open_our_file(tmp_path, mmap):
    writer.save(STATE, tmp_path / "a.ckpt")
    assert_state(torch.load(tmp_path / "a.ckpt", weights_only=True, mmap=mmap))
    with zipfile.ZipFile(tmp_path / "a.ckpt") as opened:
        assert opened.testzip() is None


@linux_only
@pytest.mark.parametrize("remote", [False, True])
def test_load_maps_and_leaves_nothing(tmp_path, monkeypatch, remote):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = f"memory://{uuid.uuid4()}/a[1].ckpt" if remote else tmp_path / "a[1].ckpt"
    writer.save(STATE, path)
    loaded = reader.load(path)
    assert mapped_file(loaded["weight"]).startswith(str(tmp_path))
    assert os.listdir(tmp_path) == ([] if remote else ["a[1].ckpt"])
    writer.save({}, path)
    assert_state(loaded)


def test_save_and_load_make_no_copy(tmp_path):
    table = torch.ones(10_000, 1000)
    tracemalloc.start()
    try:
        writer.save(table, tmp_path / "a")
        loaded = reader.load(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()
    assert torch.equal(loaded, table)


def flipping(path, positions, bits=range(8)):
    """Flip each bit in turn, in place."""
    content = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for position in positions:
            for byte in [*(content[position] ^ 1 << bit for bit in bits), content[position]]:
                file.seek(position)
                file.write(bytes([byte]))
                if byte != content[position]:
                    yield


def test_every_flipped_bit_is_refused(tmp_path):
    path = tmp_path / "a.ckpt"
    writer.save(STATE, path)
    for _ in flipping(path, range(path.stat().st_size)):
        with pytest.raises(ValueError, match=r"a\.ckpt is damaged.*earlier checkpoint"):
            reader.load(path)
    assert_state(reader.load(path))


@pytest.mark.parametrize("save", [writer.save, torch.save])
@pytest.mark.parametrize("verify", [True, False])
def test_a_checkpoint_that_is_cut_anywhere_is_refused(tmp_path, save, verify):
    path = tmp_path / "a.ckpt"
    save(STATE, path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"a\.ckpt is damaged"):
            reader.load(path, verify=verify)


def test_a_flipped_bit_in_a_stock_file_is_refused_or_harmless(tmp_path):
    path = tmp_path / "a.ckpt"
    torch.save(STATE, path)
    assert_state(reader.load(path))
    for _ in flipping(path, range(path.stat().st_size), bits=[4]):
        try:
            assert_state(reader.load(path))
        except ValueError as error:
            assert "a.ckpt is damaged" in str(error)


def test_stock_files_without_checksums_load(tmp_path):
    torch.save(STATE, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, tmp_path / "unchecked")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_state(reader.load(tmp_path / "legacy", weights_only=False))
    assert_state(reader.load(tmp_path / "unchecked"))


def test_weights_only_is_passed_on(tmp_path):
    writer.save(Fraction(1, 3), tmp_path / "a")
    assert reader.load(tmp_path / "a", weights_only=False) == Fraction(1, 3)
    with pytest.raises(pickle.UnpicklingError):
        reader.load(tmp_path / "a", weights_only=True)


def test_a_missing_checkpoint_is_named(tmp_path):
    for path in (tmp_path / "absent", "memory://absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            reader.load(path)


@pytest.mark.parametrize("is_object_store", [True, False])
def test_only_an_object_store_is_given_the_whole_file(monkeypatch, is_object_store):
    """It needs the size to choose its parts. Others, such as SFTP, would overwrite the target bit by bit."""
    filesystem, sizes = type(fsspec.filesystem("memory")), []
    original = filesystem.put_file

    def put_file(self, source, target):
        sizes.append(os.path.getsize(source))
        original(self, source, target)

    monkeypatch.setattr(filesystem, "put_file", put_file)
    monkeypatch.setattr(filesystem, "async_impl", is_object_store)
    writer.save(STATE, path := f"memory://{uuid.uuid4()}")
    assert sizes == [fsspec.filesystem("memory").size(path)] * is_object_store
    assert_state(reader.load(path))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_repacked_file_loads_right_or_is_refused(tmp_path, method, monkeypatch):
    first, second = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    writer.save(STATE, first)
    with zipfile.ZipFile(first) as old, zipfile.ZipFile(second, "w", method) as new:
        for entry in old.infolist():
            new.writestr(entry.filename, old.read(entry))
    assert_state(reader.load(second))
    assert reader.load(second)["weight"].data_ptr() % 16 == 0
    for _ in flipping(second, range(second.stat().st_size), bits=[1]):
        with contextlib.suppress(ValueError):
            assert_state(reader.load(second))
    monkeypatch.setattr(reader, "available_bytes", lambda device: 100)
    with pytest.raises(MemoryError, match=r"repacked.*as it was saved"):
        reader.load(second)


def test_the_crcs_of_pieces_add_up_in_any_order():
    draw = random.Random(0)
    for _ in range(200):
        data = draw.randbytes(draw.choice([0, 1, 7, 300, 70_000]))
        edges = [0, *sorted(draw.randint(0, len(data)) for _ in range(4)), len(data)]
        terms = [[checksum.term(zlib.crc32(data[a:b]), len(data) - b)] for a, b in itertools.pairwise(edges)]
        assert checksum.add_up(draw.sample(terms, len(terms))) == [zlib.crc32(data)]


class Nested:
    """It saves with torch while torch pickles it."""

    def __reduce__(self):
        torch.save(STATE, data := io.BytesIO())
        data.seek(0)
        return torch.load, (data,)


@linux_only
def test_a_sparse_file_far_larger_than_memory_is_written_and_mapped(tmp_path):
    size = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + (1 << 36)
    blank = mapped.as_tensor(mapped.map_privately(mapped.NO_FILE, size)[0], torch.uint8)
    with replacing(tmp_path / "a") as file:
        skeleton = writer.Skeleton({"huge": blank, "after": STATE, "nested": Nested()}, file, [blank])
        file.seek(skeleton.gaps[0].stop - 1)
        file.write(b"\7")
        skeleton.seal([0])
    loaded = reader.load(tmp_path / "a", weights_only=False, verify=False)
    assert len(loaded["huge"]) == size and loaded["huge"][-2:].tolist() == [0, 7]
    assert_state(loaded["after"])
    assert_state(loaded["nested"])
    loaded["huge"][-1] = 1
    assert reader.load(tmp_path / "a", weights_only=False, verify=False)["huge"][-1] == 7
    with zipfile.ZipFile(tmp_path / "a") as opened:  # which checks the CRC of an entry past 4 GB
        assert opened.read("archive/data/1") == STATE["weight"].numpy().tobytes()
    assert torch.serialization.get_crc32_options()
