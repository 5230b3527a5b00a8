"""The `encoding` and `errors` arguments of the readers of vector files."""

import gzip
import pickle

import pytest
import torch

from lightning_sharedemb import SharedEmbedding, read_tokens
from lightning_sharedemb.embedding import module as module_file
from tests.files.vectors.test_formats import GLOVE, ROWS, TEXT, TOKENS, binary, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "a.vec.gz"])
@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16", "utf-16-be", "utf-32", "utf-8-sig", "gb18030"])
def test_text_reads_in_any_encoding_that_is_given(tmp_path, encoding, name):
    path = tmp_path / name
    for text in (TEXT, TEXT + "\n" * 9, GLOVE.replace("\n", "\r\n")):
        content = text.encode(encoding)
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        tokens, values = read(path, encoding=encoding)
        assert tokens == read_tokens(path, encoding=encoding) == TOKENS and torch.equal(values, ROWS)


@pytest.mark.parametrize("encoding", ["UTF8", "utf-16-le"])
def test_a_byte_order_mark_is_not_part_of_the_first_token(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_text("\ufeff" + GLOVE, encoding)
    assert read_tokens(path, encoding=encoding) == TOKENS


@pytest.mark.parametrize("content", [TEXT.encode(), GLOVE.encode(), binary()], ids=["text", "glove", "binary"])
@pytest.mark.parametrize(
    ("decoding", "token"),
    [
        ({"errors": "replace"}, "n\ufffd"),
        ({"errors": "ignore"}, "n"),
        ({"errors": "surrogateescape"}, "n\udcc3"),
        ({"encoding": "latin-1"}, "nÃ"),
    ],
)
def test_a_file_that_is_read_later_is_decoded_as_at_first(tmp_path, monkeypatch, content, decoding, token):
    monkeypatch.setattr(module_file, "_LOAD_AT_ONCE_BYTES", 0)
    (path := tmp_path / "words").write_bytes(content.replace("é".encode(), b"\xc3"))
    assert read_tokens(path, **decoding) == ["the", token, "1.5"]
    table = SharedEmbedding.from_vectors(path, [token, "the"], **decoding)
    assert torch.equal(pickle.loads(pickle.dumps(table)).full_tensor(), ROWS[[1, 0]])


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xc3"), ("cp1252", b"\x81"), ("utf-16-be", b"\xdc\x00")])
def test_an_undecodable_byte_is_reported_on_its_line(tmp_path, encoding, bad, end):
    lines = [f"né{index} 1 2{end}".encode(encoding) for index in range(3000)]
    for line in (1, 2, 1234, 3000):
        (path := tmp_path / "a.txt").write_bytes(b"".join([*lines[: line - 1], bad, *lines[line - 1 :]]))
        with pytest.raises(ValueError, match=f"line {line}: the byte 0x{bad[0]:x} .* {encoding} .*encoding=.*errors="):
            read_tokens(path, encoding=encoding)


def test_no_other_encoding_is_tried(tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT, "utf-8")
    assert read_tokens(path, encoding="latin-1")[1] == "nÃ©"
    with pytest.raises(ValueError, match=r"a\.txt, line 1: .*utf-16 text.*encoding="):
        read_tokens(path, encoding="utf-16")


@pytest.mark.parametrize("function", [read_tokens, SharedEmbedding.from_vectors])
@pytest.mark.parametrize(("argument", "value"), [("encoding", "latin-99"), ("errors", "skip")])
def test_an_unknown_encoding_or_handler_is_refused_before_the_file_is_opened(tmp_path, function, argument, value):
    with pytest.raises(LookupError, match=f"unknown .*{value}"):
        function(tmp_path / "absent.txt", **{argument: value})
