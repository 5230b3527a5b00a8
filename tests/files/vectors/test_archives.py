"""Vector files inside zip and tar archives."""

import gzip
import io
import re
import tarfile
import uuid
import zipfile

import fsspec
import pytest
import torch

from lightning_sharedemb.files.vectors import read_tokens, scan
from tests.files.vectors.test_formats import GLOVE, ROWS, TEXT, TOKENS, binary, npy, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODES = {".tar": "w", ".tar.gz": "w:gz", ".TGZ": "w:gz", ".tar.bz2": "w:bz2", ".txz": "w:xz"}
SUFFIXES = [".zip", *MODES]
LITTER = {"v/": b"", "v/.DS_Store": b"\0", "__MACOSX/": b"", "__MACOSX/v/._words": b"\0", "v/._words": b"\0"}


def packed(suffix, members):
    file = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode=MODES[suffix]) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size, entry.type = len(content), tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def store(folder, suffix, content):
    path = f"{folder}/my vectors{suffix}"
    filesystem, name = fsspec.url_to_fs(path)
    filesystem.pipe_file(name, content)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_archive_of_one_file_reads_like_that_file(tmp_path, suffix):
    files = {"a.vec": TEXT.encode(), "a.bin": binary(), "a.npy": npy(ROWS), "a.txt.gz": gzip.compress(GLOVE.encode())}
    for name, content in files.items():
        path = store(tmp_path, suffix, packed(suffix, {**LITTER, f"v/{name}": content}))
        tokens, values = read(path)
        assert tokens == (None if name == "a.npy" else TOKENS) and torch.equal(values, ROWS)


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_the_members_name_gives_the_format(tmp_path, suffix):
    path = store(tmp_path, suffix, packed(suffix, {"a.bin": b"1 1\na AAAA\n"}))
    assert read(path)[1].item() == pytest.approx(12.078431)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_url_suggested_for_several_files_works(tmp_path, suffix):
    content = packed(suffix, {**LITTER, "README": b"Hello\n", "v/né [1].vec": TEXT.encode()})
    for folder in (tmp_path, f"memory://{uuid.uuid4()}"):
        with pytest.raises(ValueError, match=r"holds 2 files: 'README', 'v/né \[1\]\.vec'\. ") as caught:
            scan(store(folder, suffix, content))
        url = re.search("as in '(.*)'", str(caught.value))[1]
        tokens, values = read(url)
        assert tokens == read_tokens(url) == TOKENS and torch.equal(values, ROWS)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_member_of_a_relative_archive_survives_a_change_of_folder(tmp_path, monkeypatch, kind):
    store(tmp_path, f".{kind}", packed(f".{kind}", {"a": TEXT.encode(), "b": b"x 1\n"}))
    monkeypatch.chdir(tmp_path)
    found = scan(f"{kind}://./a::my vectors.{kind}")
    with pytest.raises(FileNotFoundError, match=r"holds no file 'c'.*'a', 'b'"):
        scan(f"{kind}://c::my vectors.{kind}")
    monkeypatch.chdir(tmp_path.parent)
    assert torch.equal(next(found.chunks()), ROWS)


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_an_archive_without_files_is_refused(tmp_path, suffix):
    with pytest.raises(ValueError, match="holds no files"):
        scan(store(tmp_path, suffix, packed(suffix, LITTER)))


def test_damaged_and_misnamed_tars_are_refused(tmp_path):
    tar = packed(".tar", {"a.vec": TEXT.encode()})
    backwards = tarfile.TarInfo("b")
    backwards.size = -512
    for suffix, content, message in [
        (".tar.gz", gzip.compress(tar, compresslevel=0).replace(b"0.25", b"0.75"), "CRC check failed"),
        (".tar.gz", gzip.compress(tar)[:-5], "cut short"),
        (".tar", tar[:520], "cut short"),
        (".tar", tar[:1024] + backwards.tobuf(tarfile.GNU_FORMAT), "damaged"),
        (".tar", tar[:1024] + tar[:512].replace(b"a.vec", b"b.vec"), "damaged"),
        (".tar", tar[:1024] + tar[:1024].replace(b"a.vec", b"b.vec"), "damaged"),
        (".tar", b"1 2\nthe 1 2\n", "not tar data.*correct its suffix"),
        (".vec.gz", gzip.compress(tar), r"a tar archive\. .*\.tar\.gz"),
    ]:
        with pytest.raises(ValueError, match=message):
            scan(store(tmp_path, suffix, content))
