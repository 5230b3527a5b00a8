"""What is written to a folder, and what happens when something is wrong with it or with the model."""

import errno
import json
import os
import shutil
import stat
import threading
import time
import uuid
import zlib
from contextlib import contextmanager
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, load_published, publish
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.files import temporary
from lightning_sharedemb.serving import lease, publishing
from lightning_sharedemb.serving.folder import Folder
from tests.serving.support import (
    ROWS,
    WIDTH,
    Ranker,
    assert_serves,
    contents,
    files_in,
    filled,
    give_keys,
    manifest_of,
    parts_of,
    small_parts,
)


def file_of(folder, name, number=-1):
    return folder / parts_of(folder, name)[0]["files"][number]["name"]


@contextmanager
def files_read():
    names, read = [], Folder.read
    with patched(Folder, read=lambda self, file: names.append(file.name) or read(self, file)):
        yield names


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_later_version_has_only_what_changed_and_is_applied_in_place(tmp_path, bits):
    publish(model := filled(), tmp_path, bits=bits)
    served, before = load_published(Ranker(), tmp_path), files_in(tmp_path)
    memory = [each.data_ptr() for each in (*served.words.parameters(), *served.words.buffers())]
    model.words.weight[[3, 30]] += torch.arange(WIDTH)
    keys, rows = model.users.keys(), model.users(model.users.keys())
    give_keys(model.users, torch.cat([keys[2:], torch.tensor([777])]), torch.cat([rows[2:], rows[:1]]))
    publish(model, tmp_path, bits=bits)

    new = files_in(tmp_path).keys() - before.keys()
    words, users = load_file(file_of(tmp_path, "words")), load_file(file_of(tmp_path, "users"))
    assert len(new) == 3 and words["ids"].tolist() == [3, 30]
    assert users["ids"].tolist() == [777] and torch.equal(users["removed"], keys[:2])
    with files_read() as names:
        load_published(load_published(served, tmp_path), tmp_path)
    assert sorted(names) == sorted(new)
    assert memory == [each.data_ptr() for each in (*served.words.parameters(), *served.words.buffers())]
    assert_serves(served, contents(model, bits))


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_are_stored_as_torch_packs_them(tmp_path, bits):
    publish(model := filled(), tmp_path, bits=bits)
    pack = getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_prepack")
    assert torch.equal(load_file(file_of(tmp_path, "words"))["rows"], pack(model.words.weight))


def test_a_part_starts_afresh_when_its_changes_outweigh_it_or_are_too_many(tmp_path):
    table, files = nn.Embedding(100, 64).requires_grad_(False), []
    with patched(publishing, _MOST_FILES=4):
        for changed in (100, 40, 40, 40, 1, 1, 1, 1, 100, 0):
            table.weight[:changed] += 1
            publish(table, tmp_path)
            files.append(len(files_in(tmp_path)) - 2)
    assert files == [1, 2, 3, 1, 2, 3, 4, 1, 1, 1]


def test_a_key_may_leave_and_return_with_its_old_row_and_the_seed_may_change_alone(tmp_path):
    table, served, keys, rows = KeyedEmbedding(4), KeyedEmbedding(4), torch.arange(30), torch.randn(30, 4)
    for first, seed, files in [(0, 1, 1), (1, 1, 2), (1, 1, 2), (0, 1, 3), (0, 2, 3)]:
        table.load_state_dict({"keys": keys[first:], "weight": rows[first:], "seed": torch.tensor(seed)}, strict=False)
        publish(table, tmp_path)
        assert len(files_in(tmp_path)) == files + 2
        assert torch.equal(load_published(served, tmp_path)(torch.arange(40)), table(torch.arange(40)))


def test_the_parts_of_a_keyed_table_split_as_keys_come_and_go_when_they_leave(tmp_path):
    table, served = KeyedEmbedding(2), KeyedEmbedding(2)
    for day in range(8):
        give_keys(table, torch.arange(100 * day, 100 * day + 200))
        with small_parts(40 * 16):
            publish(table, tmp_path)
        counts = [part["count"] for part in manifest_of(tmp_path)["tables"][0]["parts"]]
        assert len(counts) <= 12 and max(counts) <= 40
        assert torch.equal(load_published(served, tmp_path)(torch.arange(1000)), table(torch.arange(1000)))


def test_a_served_model_follows_a_folder_that_is_put_back_or_begun_again(tmp_path):
    folder, backup, model = tmp_path / "folder", tmp_path / "backup", filled()
    publish(model, folder)
    first = contents(model)
    shutil.copytree(folder, backup)
    model.words.weight[0] = 5
    publish(model, folder)
    served = load_published(Ranker(), folder)
    assert_serves(load_published(served, backup), first)
    shutil.rmtree(folder)
    publish(other := filled(1), folder)
    assert_serves(load_published(served, folder), contents(other))


@pytest.mark.parametrize("url", ["memory://{name}", "simplecache::memory://{name}", "file://{path}", "{path}/[a] *é"])
def test_a_folder_may_be_a_url_or_have_any_name(tmp_path, url):
    url, model, served = url.format(name=uuid.uuid4().hex, path=tmp_path), filled(), Ranker()
    for row in range(3):
        model.items.weight[row] = row
        publish(model, url, bits=8)
        assert_serves(load_published(served, url), contents(model, 8))
    filesystem, root = fsspec.url_to_fs(url)
    assert len(filesystem.ls(root)) == 10


def test_other_files_stay_and_new_ones_are_as_private_as_the_manifest(tmp_path):
    for name in ("notes.txt", "model.safetensors"):
        (tmp_path / name).write_text("mine")
    publish(filled(), tmp_path)
    (tmp_path / "manifest.json").chmod(0o640)
    publish(filled(1), tmp_path, bits=8)
    assert files_in(tmp_path)["notes.txt"] == files_in(tmp_path)["model.safetensors"] == b"mine"
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("0*")} == {0o640}


class Extras(L.LightningModule):
    def __init__(self, extra=None):
        super().__init__()
        self.extra, self.lazy, self.table = extra, nn.LazyLinear(2), None
        self.empty = nn.Embedding(0, 2)
        self.register_buffer("phases", torch.randn(2, dtype=torch.complex128))

    def configure_model(self):
        self.table = self.table or SharedEmbedding(4, 2)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_extra_state_lazy_layers_and_compiled_parts_are_published(tmp_path):
    model = Extras({"day": "Monday", "counts": torch.arange(3)})
    model.configure_model()
    model.lazy(torch.ones(3))
    expected = model.state_dict()
    model.table = torch.compile(model.table)
    publish(torch.compile(model), tmp_path)
    served = load_published(Extras(), tmp_path).state_dict()
    assert served["_extra_state"].pop("day") == expected["_extra_state"].pop("day")
    torch.testing.assert_close(served, expected, rtol=0, atol=0)
    model.extra = Path("not plain data")
    with pytest.raises(TypeError, match="could not load safely"):
        publish(model, tmp_path)


# Errors


def other_model(**parts):
    model = filled(1)
    for name, part in parts.items():
        setattr(model, name, part)
    return model


OTHER_MODELS = {
    "names": (lambda: other_model(features=None), r"features\.item\.weight"),
    "width": (lambda: other_model(narrow_users=KeyedEmbedding(8)), "has the width 6"),
    "kind": (lambda: other_model(narrow_users=nn.Embedding(4, WIDTH)), "KeyedEmbedding in only one"),
    "layer": (lambda: other_model(mix=nn.Linear(3, 3)), "mix"),
    "more": (lambda: other_model(extra=nn.Linear(3, 3)), "lacks this model's .*extra"),
    "one more table": (lambda: other_model(extra=SharedEmbedding(3, 2)), "lacks this model's .*extra"),
    "less": (lambda: other_model(norm=nn.Identity()), "norm.* which this model lacks"),
}


@pytest.mark.parametrize("difference", OTHER_MODELS)
def test_a_folder_of_another_model_is_neither_written_nor_read(tmp_path, difference):
    make, detail = OTHER_MODELS[difference]
    publish(filled(), tmp_path / "ours")
    publish(other := make(), tmp_path / "theirs")
    files, served = files_in(tmp_path / "ours"), load_published(make(), tmp_path / "theirs")
    before = {name: value.clone() for name, value in served.state_dict().items()}
    for call, model in ((publish, other), (load_published, make()), (load_published, served)):
        with pytest.raises(ValueError, match=f"holds another model: .*{detail}"):
            call(model, tmp_path / "ours")
    assert files_in(tmp_path / "ours") == files
    torch.testing.assert_close(dict(served.state_dict()), before, rtol=0, atol=0)


def test_only_a_growable_table_gains_rows_and_none_loses_any(tmp_path):
    publish(SharedEmbedding(5, 2), tmp_path)
    for call, table in [(publish, nn.Embedding(6, 2)), (load_published, nn.Embedding(6, 2))]:
        with pytest.raises(ValueError, match="has 5 rows, and this model's has 6"):
            call(table, tmp_path)
    with pytest.raises(ValueError, match="has 5 rows, and this model's has 4"):
        publish(SharedEmbedding(4, 2, growable=True), tmp_path)
    served = load_published(nn.Embedding(5, 2), tmp_path)
    publish(grown := SharedEmbedding(7, 2, growable=True), tmp_path)
    assert torch.equal(load_published(served, tmp_path).weight, grown.weight) and served.num_embeddings == 7


def test_weights_that_are_one_in_the_model_must_be_one_in_the_folder(tmp_path):
    apart = other_model(head=nn.Linear(WIDTH, ROWS))
    publish(apart, tmp_path / "apart")
    publish(tied := filled(), tmp_path / "tied")
    with pytest.raises(ValueError, match=r"holds another model: .*head\.weight"):
        load_published(Ranker(), tmp_path / "apart")
    assert torch.equal(load_published(apart, tmp_path / "tied").head.weight, tied.words.weight)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def with_format(path, number):
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": number}))


def naming_another_file(path):
    data = json.loads(path.read_text())
    data["state"]["name"] = f"../{path.parent.name}/{data['state']['name']}"
    del data["crc32"]
    crc32 = zlib.crc32(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())
    path.write_text(json.dumps({**data, "crc32": crc32}))


DAMAGE = {
    "missing": ("rows", Path.unlink, FileNotFoundError, "safetensors in .* is missing"),
    "short": ("rows", lambda path: os.truncate(path, 50), ValueError, "is damaged: it has 50 bytes"),
    "flipped": ("rows", flip, ValueError, "is damaged: its checksum"),
    "state": ("state", flip, ValueError, "is damaged: its checksum"),
    "cut manifest": ("manifest", lambda path: os.truncate(path, 50), ValueError, "manifest.json in .* is damaged"),
    "other manifest": ("manifest", lambda path: path.write_text("[1]"), ValueError, "is not from publish"),
    "edited manifest": (
        "manifest",
        lambda path: path.write_text(path.read_text().replace('"init_std":0.5', '"init_std":0.6')),
        ValueError,
        "its checksum is wrong",
    ),
    "path": ("manifest", naming_another_file, ValueError, "it names the file"),
    "newer": ("manifest", lambda path: with_format(path, 2), ValueError, "has the newer format 2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_named_and_changes_nothing(tmp_path, damage):
    which, spoil, kind, message = DAMAGE[damage]
    publish(model := filled(), tmp_path, bits=8)
    served, before = load_published(Ranker(), tmp_path), contents(model, 8)
    model.items.weight[2] = model.mix.weight[0, 0] = 3
    give_keys(model.narrow_users, model.narrow_users.keys()[1:])
    publish(model, tmp_path, bits=8)
    names = {"rows": file_of(tmp_path, "narrow_users"), "state": manifest_of(tmp_path)["state"]["name"]}
    spoil(tmp_path / names.get(which, "manifest.json"))
    files = files_in(tmp_path)
    for call, given in ((load_published, served), (load_published, Ranker()), (publish, filled(1))):
        with pytest.raises(kind, match=message):
            call(given, tmp_path, **{"bits": 8} if call is publish else {})
    assert files_in(tmp_path) == files
    assert_serves(served, before)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(FileNotFoundError, match="Nothing is published"):
        load_published(served, tmp_path)
    publish(model, tmp_path, bits=8)
    assert_serves(load_published(served, tmp_path), contents(model, 8))


def test_a_manifest_may_be_saved_again_by_an_editor(tmp_path):
    publish(model := filled(), tmp_path)
    text = json.dumps(dict(reversed(manifest_of(tmp_path).items())), indent=2)
    (tmp_path / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_serves(load_published(Ranker(), tmp_path), contents(model))


@pytest.mark.parametrize(
    ("bits", "value", "message"),
    [
        *[(bits, value, "is not finite") for bits in (None, 8, 4) for value in (torch.nan, -torch.inf)],
        (4, -7e4, "holds -70000, and rows of 4 bits end at 65504"),
        (8, 3e38, "rows of 8 bits end at"),
    ],
)
def test_a_row_that_cannot_be_stored_is_named_and_changes_nothing(tmp_path, bits, value, message):
    publish(filled(), tmp_path, bits=bits)
    files, fixed, keyed = files_in(tmp_path), filled(1), filled(1)
    fixed.words.weight[17, 2] = value
    give_keys(keyed.users, torch.tensor([-9, 4]), torch.tensor([[1.0] * WIDTH, [value] * WIDTH]))
    for model, row in ((fixed, "Row 17 of 'words.weight'"), (keyed, "Row 4 of 'users.weight'")):
        with small_parts(), pytest.raises(ValueError, match=f"{row}.*{message}"):
            publish(model, tmp_path, bits=bits)
    assert files_in(tmp_path) == files


def test_bad_arguments_are_refused_before_a_folder_is_made(tmp_path):
    publish(filled(), tmp_path / "served", bits=8)
    served = load_published(Ranker(), tmp_path / "served")
    for model, bits, kind, message in [
        (nn.Embedding(3, 5), 4, ValueError, "has the width 5, and 4 bits need an even width"),
        (filled(), 16, ValueError, "bits=16 is not supported"),
        (Ranker, None, TypeError, "must be an nn.Module"),
        (served, 8, ValueError, "is a served table"),
        (served.users, 8, ValueError, "is a served table"),
    ]:
        with pytest.raises(kind, match=message):
            publish(model, tmp_path / "new", bits=bits)
    assert not (tmp_path / "new").exists()


def test_a_layer_with_nan_is_refused_and_files_outlive_a_manifest_that_is_put_aside(tmp_path):
    publish(filled(), tmp_path)
    (tmp_path / "manifest.json").rename(tmp_path / "aside")
    files = files_in(tmp_path)
    for layer in ("mix", "words"):
        (model := filled(1)).get_submodule(layer).weight[0] = torch.nan
        with pytest.raises(ValueError, match=f"'{layer}.weight' is not finite"):
            publish(model, tmp_path)
    assert files_in(tmp_path).items() >= files.items()


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path):
    publish(filled(), tmp_path)
    files, calls = files_in(tmp_path), iter(range(3))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "full")

    with patched(os, fsync=fsync), pytest.raises(OSError, match=r"Could not publish to .*No space"):
        publish(filled(1), tmp_path)
    assert files_in(tmp_path) == files


# Two writers


@contextmanager
def paused_writer(model, url):
    """It has written its files, and goes on to the manifest when the block ends. Gives its errors."""
    has_paused, may_go_on, errors, finish = threading.Event(), threading.Event(), [], publishing._Publication.finish

    def pause(*arguments):
        if not has_paused.is_set():
            has_paused.set()
            assert may_go_on.wait(60)
        finish(*arguments)

    def write():
        try:
            publish(model, url)
        except RuntimeError as error:
            errors.append(str(error))

    with patched(publishing._Publication, finish=pause):
        (thread := threading.Thread(target=write)).start()
        try:
            assert has_paused.wait(60)
            yield errors
        finally:
            may_go_on.set()
            thread.join()


@pytest.mark.parametrize("url", ["{path}", "memory://{name}"])
def test_a_second_writer_is_refused_and_the_first_goes_on(tmp_path, url):
    url, first = url.format(name=uuid.uuid4().hex, path=tmp_path), filled(1)
    publish(filled(), url)
    with paused_writer(first, url) as errors:
        with pytest.raises(RuntimeError, match="Another writer is publishing"):
            publish(filled(2), url)
        assert_serves(load_published(Ranker(), url), contents(filled()))
    assert not errors
    assert_serves(load_published(Ranker(), url), contents(first))


def test_a_remote_writer_that_was_silent_for_long_is_taken_for_dead_and_changes_nothing():
    url, second = f"memory://{uuid.uuid4().hex}", filled(2)
    with paused_writer(filled(1), url) as errors, patched(lease, _IDLE_SECONDS=0):
        time.sleep(0.01)
        publish(second, url)
    assert "has taken this one for dead" in errors[0]
    assert_serves(load_published(Ranker(), url), contents(second))


def test_on_a_local_disk_the_lease_of_a_killed_container_counts_for_nothing(tmp_path):
    with patched(temporary, _host=lambda: "0" * 8):
        left = lease.Lease(Folder(tmp_path))
    publish(filled(), tmp_path)
    assert left.name not in files_in(tmp_path)


def test_a_writer_renews_its_lease():
    folder = Folder(f"memory://{uuid.uuid4().hex}")
    with lease.leased(folder) as own, patched(lease, _RENEWAL_SECONDS=0):
        time.sleep(0.3)
        own.renew()
        temporary.clear_abandoned(folder.filesystem, folder.root, idle_seconds=0.3)
        assert folder.has(own.name)


def test_a_reader_whose_files_are_removed_by_a_later_version_takes_that(tmp_path):
    publish(filled(), tmp_path)
    later, read = [filled(1)], Folder.read

    def read_after_a_writer(self, file):
        if later and file.name != manifest_of(tmp_path)["state"]["name"]:
            publish(later.pop(), tmp_path)
        return read(self, file)

    with patched(Folder, read=read_after_a_writer):
        assert_serves(load_published(Ranker(), tmp_path), contents(filled(1)))
