"""Reading and writing vector files, checked against gensim and numpy."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import struct
import tempfile
import tracemalloc
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
import torch
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from gensim.models import KeyedVectors
from gensim.test.utils import datapath

from lightning_sharedemb.files.vectors import arrays, read_tokens, reader, reporting, scan, write_vectors
from lightning_sharedemb.files.vectors import binary as binary_reader
from tests.files.disk import disk_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

TOKENS = ["the", "né", "1.5"]
ROWS = torch.tensor([[0.5, -1.0], [2.0, 0.25], [-3.0, 4.0]])
GLOVE = "the 0.5 -1\nné 2 0.25\n1.5 -3 4e0\n"
TEXT = "3 2\n" + GLOVE


def binary(tokens=TOKENS, end=b"\n", header=b"3 2\n"):
    return header + b"".join(t.encode() + b" " + struct.pack("<2f", *row) + end for t, row in zip(tokens, ROWS))


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), **options)
    return file.getvalue()


def zipped(**files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def read(path, **decoding):
    found = pickle.loads(pickle.dumps(scan(path, **decoding)))
    values = torch.cat(list(found.chunks()))
    assert values.shape == (found.count, found.width) and values.dtype == found.dtype
    return found.tokens, values


def write(path, tokens, values):
    write_vectors(path, tokens, *values.shape, values.dtype, iter(values.split(7)))


@pytest.fixture
def file(tmp_path):
    def make(content, name="words.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return make


@pytest.fixture
def small_chunks(monkeypatch):
    for module in (reader, binary_reader, arrays):
        monkeypatch.setattr(module, "CHUNK_BYTES", 16)


@pytest.mark.parametrize(
    "name",
    [
        "EN.1-10.cbow1_wind5_hs0_neg10_size300_smpl1e-05.txt",
        "IT.1-10.cbow1_wind5_hs0_neg10_size300_smpl1e-05.txt",
        "crime-and-punishment.vec",
        "euclidean_vectors.bin",
        "high_precision.kv.bin",
        "high_precision.kv.txt",
        "lee_fasttext.vec",
        "poincare_vectors.bin",
        "test_glove.txt",
        "toy-model.vec",
        "word2vec_pre_kv_c",
    ],
)
def test_gensims_files_read_as_in_gensim(name):
    path = datapath(name)
    expected = KeyedVectors.load_word2vec_format(path, binary=name.endswith(".bin"), no_header="glove" in name)
    tokens, values = read(path)
    assert tokens == read_tokens(path) == expected.index_to_key
    assert np.array_equal(values, expected.vectors)


@pytest.mark.parametrize(
    ("name", "decoding"),
    [
        ("pang_lee_polarity_fasttext.vec", ("latin-1", "strict")),
        ("w2v_keyedvectors_load_test.modeldata", ("utf-8", "ignore")),
    ],
)
def test_gensims_files_that_are_not_utf8_read_after_the_remedy(name, decoding):
    with pytest.raises(UnicodeDecodeError):
        KeyedVectors.load_word2vec_format(datapath(name))
    with pytest.raises(ValueError, match=r"line \d+: the byte .*encoding=.*errors="):
        scan(datapath(name))
    expected = KeyedVectors.load_word2vec_format(datapath(name), encoding=decoding[0], unicode_errors=decoding[1])
    tokens, values = read(datapath(name), encoding=decoding[0], errors=decoding[1])
    assert tokens == expected.index_to_key and np.array_equal(values, expected.vectors)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pretrained.vec", "promises 3 rows, but the file ends after 1"),
        ("toy-model.bin", "fastText model"),
        ("lee_fasttext.bin", "fastText"),
        ("cp852_fasttext.bin", "fastText"),
        ("word2vec_3.3", "pickle"),
        ("ft_kv_3.6.0.model.gz", "pickle"),
        ("lee_background.cor", "neither a header nor a vector"),
    ],
)
def test_gensims_other_files_are_refused(name, message):
    with pytest.raises(ValueError, match=rf"{name}, line \d+: .*{message}"):
        scan(datapath(name))


SPELLINGS = {
    "word2vec.txt": TEXT,
    "glove.txt": GLOVE,
    "fasttext.vec": TEXT.replace("\n", " \n"),
    "windows.txt": "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
    "windows glove [1]*=.txt": "\ufeff\r\n" + GLOVE.replace("\n", "\r\n") + " \r\n",
    "mac.txt": TEXT.replace("\n", "\r"),
    "tabs.tsv": TEXT.replace(" ", "\t"),
    "aligned.txt": TEXT.replace(" ", "   ").replace("\n", "\n  "),
    "text.bin": TEXT,
    "glove.bin": GLOVE,
    "tool.bin": binary(),
    "gensim.bin": binary(end=b""),
    "binary.w2v": binary(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.BIN.GZ": gzip.compress(binary()),
    "a.txt.bz2": bz2.compress(GLOVE.encode()),
    "a.vec.xz": lzma.compress(TEXT.encode()),
    "a.vec.zip": zipped(a=TEXT),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_table_reads_the_same(file, name):
    path = file(SPELLINGS[name], name)
    tokens, values = read(path)
    assert tokens == read_tokens(path) == TOKENS and torch.equal(values, ROWS)


@pytest.mark.parametrize("token", [". . .", "at name@domain.com", ".\xa0.", "\x85", "\u2028", "#", '"', "nan", "", " "])
def test_unusual_tokens_are_kept_as_they_are(file, token):
    for content in (TEXT, GLOVE):
        tokens, values = read(file(content.replace("né", token)))
        assert tokens == ["the", token, "1.5"] and torch.equal(values, ROWS)


def test_control_characters_in_tokens_do_not_make_text_binary(file):
    tokens, values = read(file("2 1\n\x0c 1.5\n\x08 1.5\n"))
    assert tokens == ["\x0c", "\x08"] and values.tolist() == [[1.5], [1.5]]


@pytest.mark.usefixtures("small_chunks")
def test_gloves_header_does_not_count_its_last_row(file):
    for content in (TEXT, GLOVE):
        tokens, values = read(path := file(content + "<unk> 7 8\n\n"))
        assert tokens == read_tokens(path) == [*TOKENS, "<unk>"] and values.tolist() == [*ROWS.tolist(), [7, 8]]


def test_a_last_line_without_a_line_end_is_read_as_a_whole_one(file):
    with pytest.warns(UserWarning, match="line 4: .*no line end, and is read as a whole line"):
        assert torch.equal(read(file(TEXT.rstrip()))[1], ROWS)


@pytest.mark.usefixtures("small_chunks")
def test_a_repeated_token_keeps_its_first_vector(file):
    for content, name in [
        ("a 0.5 -1\n" * 5 + "b -3 4\na 9 9\n", "a.txt"),
        (binary(["a", "a", "b"]), "a.bin"),
    ]:
        with pytest.warns(UserWarning, match="repeated token, such as 'a'") as caught:
            tokens, values = read(file(content, name))
        assert len(caught) == 1 and tokens == ["a", "b"] and torch.equal(values, ROWS[[0, 2]])


FAULTS = {
    "empty.txt": ("", "line 1: the file is empty"),
    "empty.bin": ("", "line 1: the file is empty"),
    "empty.npy": ("", "line 1: the file is empty"),
    "blank.txt": ("\n \n", "the file is empty"),
    "no-rows.txt": ("0 5\n", "line 1: .*no vectors"),
    "short-row.txt": (TEXT.replace(" 0.25", ""), "line 3: 1 fields follow the token 'né'.* 2 numbers"),
    "long-row.txt": (GLOVE.replace(" 0.25", " 0.25 7"), "line 2: 3 fields"),
    "long-row-nan.txt": (GLOVE.replace("né", "né nan"), "line 2: 3 fields"),
    "long-first-row.txt": (GLOVE.replace("-1", "-1 7"), "line 2: .*line 1 has 3"),
    "gap.txt": (TEXT.replace("né 2", "né "), "line 3: 1 fields"),
    "hole.txt": (GLOVE.replace("né 2 0.25\n", "\0" * 11), "line 2: the token holds NUL"),
    "bare-token.txt": ("a 1\nb\n", "line 2: 0 fields"),
    "joined-lines.txt": (GLOVE.replace("0.25\n", "0.25"), "line 2: 4 fields"),
    "word.txt": ("\n" + TEXT.replace("0.25", "x"), "line 4: 'x' is not a number"),
    "comma.txt": (GLOVE.replace("0.5", "0,5"), "line 1: '0,5' is not a number"),
    "overflow.txt": (TEXT.replace("0.25", "1e39"), "line 3: '1e39' is too large"),
    "few-rows.txt": ("4 2\n" + GLOVE, "line 5: .*ends after 3"),
    "many-rows.txt": ("2 2\n" + GLOVE, "line 4: .*goes on after"),
    "unk-twice.txt": (TEXT + "<unk> 7 8\n" * 2, "line 6: .*goes on after"),
    "unk-not-last.txt": (TEXT + "<unk> 7 8\nx 7 8\n", "line 6: .*goes on after"),
    "unk-and-a-word.txt": (TEXT + "<unk> x 7 8\n", "line 5: .*goes on after"),
    "unk-in-capitals.txt": (TEXT + "<UNK> 7 8\n", "line 5: .*goes on after"),
    "promise.txt": ("99999999999999 2\n" + GLOVE, "line 5: .*ends after 3"),
    "promise.txt.gz": (gzip.compress(b"99999999999999 2\na 1 2\n"), "line 3: .*ends after 1"),
    "wide.bin.gz": (gzip.compress(b"1 99999999999\na \0\0"), "line 1: .*at most"),
    "matrix.txt": ("0.1 0.2\n0.3 0.4\n", "line 1: .*matrix without tokens"),
    "table.csv": ("a,1,2\n", "line 1: .*neither a header nor a vector"),
    "latin.txt": (TEXT.encode("latin-1"), "line 3: the byte 0xe9 .*encoding='latin-1'.*errors='replace'"),
    "latin-mac.txt": (TEXT.replace("\n", "\r").encode("latin-1"), "line 3: the byte 0xe9"),
    "utf16.txt": (TEXT.encode("utf-16"), "line 1: the byte 0xff .*encoding='utf-16'"),
    "utf16-le.txt": (TEXT.replace("é", "e").encode("utf-16-le"), "line 1: .*encoding='utf-16-le'"),
    "gzip.txt": (gzip.compress(b"a 1\n"), "line 1: .*end its name with .gz"),
    "plain.txt.gz": (TEXT, "line 1 .*not gzip data"),
    "plain.txt.bz2": (TEXT, "line 1 .*not bz2 data"),
    "offset.zip": (zipped(a=TEXT)[:-4] + b"\x01\0\0\0", "line 1 .*not zip data"),
    "text.npy": (TEXT, "line 1: .*not a .npy file"),
    "narrow.bin": (binary(header=b"3 1\n"), "row 2: .*width may be wrong"),
    "many-rows.bin": (binary(header=b"2 2\n"), "row 2: .*goes on after"),
    "space.bin": (binary(["a b", "c", "d"]), "row 2: .*may hold a space"),
    "latin.bin": (binary().replace("é".encode(), b"\xe9"), "row 2: .*not utf-8.*encoding=.*errors="),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_with_its_file_and_line(file, name):
    content, message = FAULTS[name]
    with pytest.raises(ValueError, match=message) as caught:
        scan(path := file(content, name))
    assert str(caught.value).startswith(f"{path}, ")


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


NPY_FAULTS = {
    "flat": (npy(np.ones(3)), r"shape \(3,\)"),
    "no rows": (npy(np.ones((0, 3))), "no vectors"),
    "objects": (npy(np.array([[Unpickled()]])), "Python objects"),
    "complex": (npy(np.ones((1, 1), np.complex64)), "dtype 'complex64'"),
    "twice": (npy(ROWS) * 2, "goes on after its 3 rows"),
    "huge": (npy(ROWS).replace(b"(3, 2), }" + b" " * 15, b"(3000000000000000, 2), }"), "cut short"),
}


@pytest.mark.parametrize("name", NPY_FAULTS)
def test_a_faulty_npy_file_is_refused_with_the_cause(file, name):
    content, message = NPY_FAULTS[name]
    for path in (file(content, "a.npy"), file(gzip.compress(content), "a.npy.gz")):
        with pytest.raises(ValueError, match=message) as caught:
            scan(path)
        assert str(caught.value).startswith(f"{path}: ")


class Bucket(AbstractFileSystem):
    """As S3 and HTTP, whose files are fsspec's own class and fetch ranges."""

    protocol, root_marker = "bucket", "/"

    def info(self, path, **options):
        return fsspec.filesystem("file").info(path)

    def _open(self, path, mode="rb", **options):
        return Ranges(self, path, mode)


class Ranges(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return fsspec.filesystem("file").cat_file(self.path, start, end)


@pytest.mark.parametrize("suffix", [".txt", ".bin", ".npy", ".safetensors", ".bin.gz", ".npy.gz"])
def test_a_file_in_a_bucket_reads_and_leaves_no_copy(tmp_path, monkeypatch, suffix):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write(path := tmp_path / f"a{suffix}", None, ROWS)
    assert torch.equal(read(f"bucket://{path}")[1], ROWS) and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.txt.gz"])
def test_the_suffix_of_a_file_behind_a_cache_gives_its_format(tmp_path, name):
    url = f"simplecache::file://{tmp_path}/cached/{name}"
    for path in (url, tmp_path / name):
        write(path, None, ROWS)
    assert (tmp_path / "cached" / name).read_bytes()[:3] == (tmp_path / name).read_bytes()[:3]
    assert (tmp_path / "cached" / name).stat().st_size == (tmp_path / name).stat().st_size
    assert torch.equal(read(url)[1], ROWS)


def test_an_array_that_does_not_fit_in_the_temporary_folder_is_refused_and_text_needs_no_room(tmp_path):
    for name in ("a.npy.gz", "a.txt.gz"):
        write(tmp_path / name, None, torch.ones(1000, 10))
    with disk_of(100):
        assert scan(tmp_path / "a.txt.gz").count == 1000
        with pytest.raises(OSError, match=r"a\.npy\.gz.*TMPDIR"):
            scan(tmp_path / "a.npy.gz")


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.safetensors", "a.txt.gz", "a.bin.bz2", "a.npy.xz"])
def test_a_vector_file_that_is_cut_anywhere_is_refused(tmp_path, name):
    write(path := tmp_path / name, None, ROWS)
    # The last byte of a .bin file is a line feed, which gensim leaves out.
    for size in reversed(range(path.stat().st_size - name.endswith(".bin"))):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=name):
            scan(path)


@pytest.mark.parametrize(("name", "start"), [("a.txt.gz", b"a "), ("a.bin.gz", b"5 5\n\x01")])
def test_an_endless_line_takes_bounded_memory(file, name, start):
    path = file(gzip.compress(start) + gzip.compress(b"1" * 10**6) * 1000, name)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"longer than|no token ends"):
            scan(path)
        assert tracemalloc.get_traced_memory()[1] < 64e6
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "changed", [GLOVE.replace("4e0", "5e0"), GLOVE.replace("the", "The"), GLOVE + "x 1 2\n", "a 1\n"]
)
def test_a_file_that_changed_is_refused(file, changed):
    found = scan(file(GLOVE))
    file(changed)
    with pytest.raises(ValueError, match=r"words\.txt has changed"):
        list(found.chunks())


def test_a_relative_path_survives_a_change_of_folder(file, tmp_path, monkeypatch):
    file(TEXT)
    monkeypatch.chdir(tmp_path)
    found = scan("words.txt")
    monkeypatch.chdir(tmp_path.parent)
    assert torch.equal(next(found.chunks()), ROWS)


def test_a_missing_vector_file_is_named(tmp_path):
    for path in (tmp_path / "absent.gz", "memory://absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            scan(path)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("<f2", torch.half), (">f4", torch.float), ("<f8", torch.double), ("<i8", torch.float)]
)
def test_npy_files_read_in_any_order_byte_order_and_version(file, order, stored, dtype):
    for version in [(1, 0), (2, 0), (3, 0)]:
        content = npy(np.arange(21).reshape(7, 3).astype(stored, order=order), version=version)
        for path in (file(gzip.compress(content), "a.npy.gz"), file(content, "a.npy")):
            tokens, values = read(path)
            assert tokens is None and values.dtype == dtype
            assert torch.equal(values, torch.arange(21).view(7, 3).to(dtype))
    with pytest.raises(ValueError, match=r"a\.npy .*no tokens"):
        read_tokens(path)


@pytest.mark.parametrize("suffix", [".txt", ".bin", ".npy", ".vec.gz", ".bin.gz", ".npy.gz"])
def test_float32_round_trips_exactly_here_and_in_other_readers(tmp_path, suffix):
    values = torch.from_numpy(np.random.default_rng(0).integers(0, 2**32, (200, 9), np.uint32).view(np.float32))
    values = values.nan_to_num(-0.0)
    values[0, :4] = torch.tensor([torch.inf, -torch.inf, 1e-45, torch.finfo().max])
    tokens = None if "npy" in suffix else [f"%s\xa0語{index}" for index in range(200)]
    for path in (f"memory://{uuid.uuid4()}/a{suffix}", str(tmp_path / f"a{suffix}")):
        write(path, tokens, values)
        found, result = read(path)
        assert found == tokens and torch.equal(result.view(torch.int32), values.view(torch.int32))
    if tokens is None:
        with (gzip.open if suffix.endswith(".gz") else open)(path, "rb") as opened:
            assert np.array_equal(np.load(opened), values)
    else:
        theirs = KeyedVectors.load_word2vec_format(path, binary="bin" in suffix)
        assert theirs.index_to_key == tokens and np.array_equal(theirs.vectors, values)
        theirs.save_word2vec_format(path, binary="bin" in suffix)
        found, result = read(path)
        assert found == tokens and torch.equal(result, values)


@pytest.mark.parametrize("suffix", [".txt", ".bin", ".npy"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_are_written_as_the_format_allows(tmp_path, suffix, dtype):
    values = torch.randn(3, 20, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True).T
    write(tmp_path / f"a{suffix}", None, values)
    tokens, result = read(tmp_path / f"a{suffix}")
    assert tokens == (None if suffix == ".npy" else [str(index) for index in range(20)])
    assert result.dtype == (dtype if suffix == ".npy" and dtype != torch.bfloat16 else torch.float32)
    assert torch.equal(result, values.to(result.dtype))


@pytest.mark.parametrize(
    ("name", "tokens", "message"),
    [
        ("a.txt", ["a", "b"], "2 tokens for 3 rows"),
        ("a.txt", "abc", "is a str"),
        ("a.txt", {"b": 1, "a": 3, "c": 2}, "no token has the id 0"),
        ("a.txt", {"a", "b", "c"}, "is a set"),
        ("a.txt", ["a", "b", "a"], "token 2, 'a', is repeated"),
        ("a.txt", ["a", "new york", "c"], "'new york'"),
        ("a.bin", ["a", "b\n", "c"], r"'b\\n'"),
        ("a.bin.gz", ["a", "", "c"], "token 1, '', is empty"),
        ("a.txt", ["a", "\ud800", "c"], "ud800"),
        ("a.txt", ["a", 5, "c"], "type int"),
        ("a.bin", ["a", "é" * 40_000, "c"], "longer than"),
        ("a.npy.gz", TOKENS, r"use \.bin or \.txt"),
        ("a.zip", None, r"\.gz"),
    ],
)
def test_bad_tokens_are_refused_before_any_chunk_is_taken(tmp_path, name, tokens, message):
    chunks = iter([ROWS])
    with pytest.raises(ValueError, match=message):
        write_vectors(tmp_path / name, tokens, 3, 2, torch.float32, chunks)
    assert next(chunks) is ROWS and os.listdir(tmp_path) == []


def test_the_suffix_of_another_format_is_refused(tmp_path):
    for suffix in "parquet pt pth ckpt npz pkl h5 csv json onnx gguf arrow kv model tar tgz zip".split():  # noqa: SIM905
        for name in (f"a.{suffix}", f"a.vec.{suffix.upper()}", f"a.{suffix}.gz"):
            chunks = iter([ROWS])
            with pytest.raises(ValueError, match=r"does not write \.\w+ files.*\.safetensors, \.npy, \.bin .*\.txt"):
                write_vectors(tmp_path / "new" / name, None, 3, 2, torch.float32, chunks)
            assert next(chunks) is ROWS and os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["a", "a.vec", "a.emb", "a.w2v", "a.6B.300d", "a.model.txt", "run.pt/a", "model"])
def test_a_name_that_claims_no_format_gives_text(tmp_path, name):
    write(tmp_path / name, TOKENS, ROWS)
    assert (tmp_path / name).read_bytes() == TEXT.replace("4e0", "4").encode()


@pytest.mark.parametrize("chunks", [[ROWS[:2]], [ROWS, ROWS], [ROWS[:, :1]], [ROWS.double() * 1e300]])
def test_a_failed_write_leaves_the_previous_file(file, tmp_path, chunks):
    path = file("old", "a.bin.gz")
    with pytest.raises(ValueError, match=r"a\.bin\.gz"):
        write_vectors(path, TOKENS, 3, 2, chunks[0].dtype, chunks)
    assert path.read_text() == "old" and os.listdir(tmp_path) == [path.name]


def test_only_long_work_shows_progress(tmp_path, capsys, monkeypatch):
    for delay in (3600, 0):
        monkeypatch.setattr(reporting, "PROGRESS_DELAY_SECONDS", delay)
        write(tmp_path / "a.txt", TOKENS, ROWS)
        read(tmp_path / "a.txt")
        shown = capsys.readouterr().err
        assert all(f"{verb} a.txt" in shown for verb in ("Writing", "Checking", "Loading")) if delay == 0 else not shown
