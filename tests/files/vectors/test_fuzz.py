"""Any bytes give a table or our own error."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lightning_sharedemb.files.vectors import read_tokens, scan, write_vectors
from tests.support.sweeps import draws

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")]
fuzz = settings(
    max_examples=draws(80, 2000),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
FOLDER = "memory://vector-fuzz"


def zip_compress(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a"), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def tar_pack(content):
    file, entry = io.BytesIO(), tarfile.TarInfo("a")
    entry.size = len(content)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()[: 3 * tarfile.BLOCKSIZE + len(content)]  # Without most of its padding.


COMPRESSORS = {
    ".gz": lambda content: gzip.compress(content, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zip": zip_compress,
    ".tar": tar_pack,
    ".tgz": lambda content: gzip.compress(tar_pack(content), mtime=0),
}
PIECES = [
    *(bytes([byte]) for byte in b" \t\n\r\0\x0b\x0c\x1c\xff-+.,e_#'()019a"),
    *(text.encode() for text in ["\ufeff", "\xa0", "\x85", "\u2028", "٣", "nan", "inf", "1e99", "9" * 25, "1 1\n"]),
]
noise = st.binary(max_size=8) | st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join)
suffixes = st.sampled_from([".txt", ".bin", ".npy", ".safetensors"])
tokens = st.text(st.characters(codec="utf-8", exclude_characters=" \t\r\n\0"), min_size=1, max_size=4)
decodings = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "cp1252", "utf-16", "utf-16-le", "shift_jis"]),
        "errors": st.sampled_from(["strict", "replace", "ignore", "surrogateescape"]),
    }
)
json_values = st.recursive(
    st.sampled_from([None, True, 1.0, -1, 0, 1, 2, 8, 16, 48, 2**61, 2**64, "F16", "F64", "I64", "[]", '["a","b"]']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["tokens", "shape"]), inner),
    max_leaves=3,
)
tables = arrays(np.float32, st.tuples(st.integers(1, 5), st.integers(1, 4)))


def write(data, suffix):
    values = data.draw(tables)
    names = data.draw(st.lists(tokens, min_size=len(values), max_size=len(values), unique=True))
    names = None if suffix == ".npy" else names
    write_vectors(f"{FOLDER}/a{suffix}", names, *values.shape, torch.float32, [torch.from_numpy(values)])
    return names, values


def damage(data, content):
    for _ in range(data.draw(st.integers(0, 3))):
        start = data.draw(st.integers(0, len(content)))
        piece = data.draw(noise)
        content = content[:start] + piece + content[start + data.draw(st.sampled_from([0, 1, len(piece), 999])) :]
    return content


def check(content, suffix, **decoding):
    path = f"{FOLDER}/b{suffix}"
    fsspec.filesystem("memory").pipe_file(path, content)
    try:
        found = scan(path, **decoding)
    except ValueError as error:
        assert type(error) is ValueError and str(error).startswith(path) and len(str(error)) < 1000
        return
    values = torch.cat(list(found.chunks()))
    assert values.shape == (found.count, found.width) and values.numel() > 0 and values.dtype == found.dtype
    if found.tokens is not None:
        assert read_tokens(path, **decoding) == found.tokens and len(set(found.tokens)) == found.count
    return values


@seed(0)
@fuzz
@given(st.lists(noise, max_size=12).map(b"".join), suffixes, st.sampled_from(["", "", "", *COMPRESSORS]))
def test_any_bytes_give_a_table_or_our_error(content, suffix, compression):
    check(content, suffix + compression)


@seed(0)
@fuzz
@given(st.data(), suffixes, st.sampled_from(list(COMPRESSORS)))
def test_a_damaged_file_gives_a_table_or_our_error(data, suffix, compression):
    write(data, suffix)
    whole = fsspec.filesystem("memory").cat_file(f"{FOLDER}/a{suffix}")
    content = damage(data, whole)
    check(content, suffix)
    check(content, data.draw(suffixes))
    check(content, suffix, **data.draw(decodings))
    check(content.partition(b"\n")[2], ".txt")
    check(COMPRESSORS[compression](content), suffix + compression)
    check(damage(data, COMPRESSORS[compression](whole)), suffix + compression)


@seed(0)
@fuzz
@given(st.data(), st.sampled_from(list(COMPRESSORS)))
def test_a_wrong_field_in_a_safetensors_header_never_gives_other_rows(data, compression):
    header = {
        "__metadata__": {},
        "keys": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
        "weight": {"dtype": "F32", "shape": [2, 4], "data_offsets": [16, 48]},
    }
    places = [(header, name) for name in header] + [(header["__metadata__"], "tokens")]
    for entry in (header["keys"], header["weight"]):
        places += [(entry, name) for name in entry] + [(entry["shape"], 0), (entry["data_offsets"], 1)]
    holder, field = places[data.draw(st.integers(0, len(places) - 1))]
    holder[field] = data.draw(json_values)
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + bytes(range(48))
    for values in (check(content, ".safetensors"), check(COMPRESSORS[compression](content), compression)):
        assert values is None or values.numpy().tobytes() == bytes(range(16, 48))


@seed(0)
@fuzz
@given(st.data(), suffixes)
def test_what_is_written_is_read(data, suffix):
    names, values = write(data, suffix)
    found = scan(f"{FOLDER}/a{suffix}")
    assert found.tokens == names
    assert np.array_equal(torch.cat(list(found.chunks())), values, equal_nan=True)
