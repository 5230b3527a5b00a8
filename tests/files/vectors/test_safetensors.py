"""Safetensors vector files, checked against the safetensors library in both directions."""

import gzip
import json
import os
import tracemalloc
import uuid

import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, read_tokens
from lightning_sharedemb.files.vectors import arrays, scan, write_vectors, writer
from tests.files.vectors.test_formats import ROWS, TEXT, TOKENS, read, write
from tests.support.models import IDS, Tiny
from tests.support.scenario import quiet_trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KEYS = torch.tensor([-(2**63), 5, 2**63 - 1])
WEIGHT = {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]}


def by_hand(header, data=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + (ROWS.numpy().tobytes() if data is None else data)


def with_tokens(text):
    return by_hand({"__metadata__": {"tokens": text}, "weight": WEIGHT})


def any_bits(dtype):
    bits = torch.randint(256, (20, 3 * dtype.itemsize), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return bits.view(dtype)


def same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 16)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_library_reads_what_we_write(path, dtype):
    values = any_bits(dtype)
    tokens = ["", "new york", "a\n\t\0", '"\\', "語😀", "\\\udcc3", "é" * 40_000, *"abcdefghijklm"]
    write(path, tokens, values.T.contiguous().T)
    with safe_open(path, "pt") as file:
        assert file.keys() == ["weight"] and same_bits(file.get_tensor("weight"), values)
        assert file.metadata()["format"] == "pt" and json.loads(file.metadata()["tokens"]) == tokens
    assert int.from_bytes(path.read_bytes()[:8], "little") % 8 == 0
    found, result = read(path)
    assert found == read_tokens(path) == tokens and same_bits(result, values)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["weight", "embed.table"])
def test_we_read_what_the_library_writes(path, dtype, name):
    tensors = {"before": torch.arange(5), name: any_bits(dtype), "after": torch.ones(3, dtype=torch.uint8)}
    if name == "weight":
        tensors["other"] = torch.ones(2, 2)
    save_file(tensors, path)
    (packed := path.with_name("a.gz")).write_bytes(gzip.compress(path.read_bytes()))
    for file in (path, packed):
        assert same_bits(SharedEmbedding.from_vectors(file).full_tensor(), tensors[name])
    with pytest.raises(ValueError, match="no tokens"):
        read_tokens(path)


@pytest.mark.parametrize("suffix", [".SafeTensors", ".safetensors.gz"])
def test_safetensors_are_written_to_a_url_and_read_from_it(suffix):
    url = f"memory://{uuid.uuid4()}/a{suffix}"
    SharedEmbedding.from_pretrained(ROWS.bfloat16()).save_vectors(url, np.array(TOKENS))
    assert same_bits(SharedEmbedding.from_vectors(url, ["né"]).full_tensor(), ROWS[1:2].bfloat16())


def test_keys_name_the_rows_unless_there_are_tokens(path):
    for tokens in (None, TOKENS):
        write_vectors(path, tokens, 3, 2, torch.float16, [ROWS], KEYS.numpy())
        torch.testing.assert_close(load_file(path), {"keys": KEYS, "weight": ROWS.half()}, atol=0, rtol=0)
        assert read(path)[0] == read_tokens(path) == (tokens or [str(key) for key in KEYS.tolist()])


def test_keys_may_follow_the_rows_of_a_compressed_file(tmp_path):
    header = {"weight": WEIGHT, "keys": {"dtype": "I64", "shape": [3], "data_offsets": [24, 48]}}
    content = by_hand(header, ROWS.numpy().tobytes() + KEYS.numpy().tobytes())
    (path := tmp_path / "a.safetensors.gz").write_bytes(gzip.compress(content))
    tokens, values = read(path)
    assert tokens[1] == "5" and torch.equal(values, ROWS)


def test_an_empty_keyed_table_gives_empty_tensors(path):
    KeyedEmbedding(4).save_vectors(path)
    assert {name: tensor.shape for name, tensor in load_file(path).items()} == {"keys": (0,), "weight": (0, 4)}


@pytest.mark.parametrize("length", [0x0280, 0x8B1F, 0x0A0A], ids=["pickle", "gzip", "line ends"])
def test_a_header_length_is_not_taken_for_the_mark_of_another_format(tmp_path, length):
    (path := tmp_path / "a.bin").write_bytes(by_hand(json.dumps({"weight": WEIGHT}).encode().ljust(length)))
    assert torch.equal(read(path)[1], ROWS)


def test_text_that_is_named_safetensors_reads_as_text(path):
    path.write_bytes(TEXT.encode())
    assert read(path)[0] == TOKENS


DAMAGED = r"library can't open it \(.+\), so it is cut short, damaged or of another format"
FAULTS = {
    "short length": (b"\x10\0\0", DAMAGED),
    "short header": (by_hand({"weight": WEIGHT})[:30], DAMAGED),
    "short data": (by_hand({"weight": WEIGHT})[:-1], DAMAGED),
    "short last tensor": (save({"weight": ROWS, "z": torch.ones(9)})[:-1], DAMAGED),
    "long data": (by_hand({"weight": WEIGHT}) + b"\0", DAMAGED),
    "oversized": ((100_000_001).to_bytes(8, "little") + b'{"', DAMAGED),
    "web page": (b"<!DOCTYPE html>\n<html>", DAMAGED),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "not json": (by_hand(b'{"weight":'), DAMAGED),
    "not utf-8": (by_hand(b'{"\xff":1}'), DAMAGED),
    "nested": (by_hand(b"[" * 100_000), DAMAGED),
    "list": (by_hand([]), DAMAGED),
    "metadata": (by_hand({"__metadata__": 5, "weight": WEIGHT}), DAMAGED),
    "negative": (by_hand({"weight": WEIGHT | {"shape": [-3, -2]}}), DAMAGED),
    "gap": (by_hand({"weight": WEIGHT | {"data_offsets": [4, 28]}}, bytes(28)), DAMAGED),
    "overlap": (by_hand({"weight": WEIGHT, "x": WEIGHT}), DAMAGED),
    "shape": (by_hand({"weight": WEIGHT | {"shape": [2, 2]}}), DAMAGED),
    "huge": (by_hand({"weight": WEIGHT | {"shape": [2**50, 2], "data_offsets": [0, 2**53]}}), DAMAGED),
    "integers": (save({"weight": ROWS.char()}), "dtype 'I8'.*from_pretrained"),
    "float8": (save({"x": ROWS.to(torch.float8_e4m3fn)}), "dtype 'F8_E4M3'"),
    "flat": (save({"weight": torch.ones(3)}), r"shape \[3\]"),
    "no rows": (save({"weight": torch.ones(0, 3)}), "no vectors"),
    "no table": (save({"bias": torch.ones(3)}), "no two-dimensional tensor"),
    "several": (save({name: ROWS.clone() for name in "abcdefg"}), "'a', .* 2 more.*library.*from_pretrained"),
    "tokens not json": (with_tokens("a b c"), "'tokens' is not a JSON list"),
    "tokens not text": (with_tokens(TOKENS), DAMAGED),
    "tokens not strings": (with_tokens("[1, 2, 3]"), "list of strings"),
    "few tokens": (with_tokens('["a"]'), "1 tokens for 3 rows"),
    "repeated tokens": (with_tokens('["a", "b", "b"]'), "repeats 'b'"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_safetensors_file_is_refused_with_the_cause(path, name):
    content, message = FAULTS[name]
    path.write_bytes(content)
    (packed := path.with_suffix(".safetensors.gz")).write_bytes(gzip.compress(content))
    for function, file in [(scan, path), (read_tokens, path), (scan, packed)]:
        with pytest.raises(ValueError, match=message) as caught:
            function(file)
        assert str(caught.value).startswith(str(file))


def test_a_change_of_dtype_alone_is_a_change(path):
    save_file({"weight": ROWS.half()}, path)
    found = scan(path)
    save_file({"weight": ROWS.half().view(torch.bfloat16)}, path)
    with pytest.raises(ValueError, match="has changed"):
        next(found.chunks())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": ["a", "b", "a"]}, "is repeated"),
        ({"tokens": ["a", "b", "\ud83d\ude00"]}, "pair of surrogates"),
        ({"tokens": ["a", "b", "é" * 500]}, r"header of 1,\d+ bytes.*Leave them out"),
        ({"dtype": torch.float8_e4m3fn}, "Convert the table"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_before_any_chunk_is_taken(path, monkeypatch, arguments, message):
    monkeypatch.setattr(writer, "_MAX_HEADER_BYTES", 1000)
    chunks = iter([ROWS])
    with pytest.raises(ValueError, match=message):
        write_vectors(path, **{"tokens": None, "dtype": torch.float32, **arguments}, count=3, width=2, chunks=chunks)
    assert next(chunks) is ROWS and os.listdir(path.parent) == []


def test_the_limit_of_a_header_is_the_librarys(path):
    for surplus, message in [(0, "(?i)invalid|length"), (1, "(?i)too ?large")]:
        path.write_bytes((writer._MAX_HEADER_BYTES + surplus).to_bytes(8, "little") + b"{}")
        with pytest.raises(SafetensorError, match=message):
            load_file(path)


def test_the_table_is_never_whole_in_memory(path):
    chunk = torch.ones(4096, 512, dtype=torch.bfloat16)
    tracemalloc.start()
    try:
        write_vectors(path, None, 16 * 4096, 512, chunk.dtype, [chunk] * 16)
        assert sum(map(len, scan(path).chunks())) == 16 * 4096
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_file_far_larger_than_memory_opens(path):
    rows = (2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + (1 << 36)) // 4
    other = {"dtype": "F32", "shape": [rows], "data_offsets": [24, 24 + 4 * rows]}
    path.write_bytes(by_hand({"weight": WEIGHT, "other": other}))
    os.truncate(path, path.stat().st_size + 4 * rows)
    assert torch.equal(read(path)[1], ROWS)


def train_and_save(transport, folder):
    torch.manual_seed(0)
    shared, keyed = Tiny(SharedEmbedding(301, 3)), Tiny(KeyedEmbedding(3))
    quiet_trainer(2, {"transport": transport}).fit(shared, IDS)
    assert len(shared.embed.local_rows) < 301
    shared.embed.save_vectors(folder / "shared.safetensors", [f"w {row}" for row in range(301)])
    table = shared.embed.full_tensor()
    quiet_trainer(2, {"transport": transport}).fit(keyed, IDS)
    keyed.embed.save_vectors(folder / "keyed.safetensors")
    keys = keyed.embed.keys()
    return table, keys, keyed.embed(keys).detach()


def test_tables_sharded_over_two_ranks_are_saved_whole(ranks, transport, tmp_path):
    for table, keys, rows in ranks(2).run(train_and_save, transport, tmp_path):
        assert torch.equal(load_file(tmp_path / "shared.safetensors")["weight"], table)
        assert read_tokens(tmp_path / "shared.safetensors")[300] == "w 300"
        saved = load_file(tmp_path / "keyed.safetensors")
        assert len(keys) > 1 and torch.equal(saved["keys"], keys) and torch.equal(saved["weight"], rows)
        assert read_tokens(tmp_path / "keyed.safetensors") == [str(key) for key in keys.tolist()]
