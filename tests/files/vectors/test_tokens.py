"""The vocabulary and the dtype that a caller gives to from_vectors and save_vectors."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, read_tokens


@pytest.fixture
def path(tmp_path):
    (tmp_path / "words.txt").write_text("a 1 1\nb 2 2\nc 3 3\n")
    return tmp_path / "words.txt"


class Labelled:
    """As a pandas Series after sorting: an index is a label, and iteration goes by position."""

    def __len__(self):
        return 2

    def __getitem__(self, label):
        return "ab"[label]

    def __iter__(self):
        return iter("ba")


@pytest.mark.parametrize(
    "tokens",
    [("c", "a", "b"), np.array(["c", "a", "b"]), {"a": 1, "b": 2, "c": 0}, {"b": np.int64(2), "c": 0, "a": 1}],
)
def test_each_form_of_a_vocabulary_names_the_rows_by_id(path, tokens):
    table = SharedEmbedding.from_vectors(path, tokens)
    assert table.weight[:, 0].tolist() == [3, 1, 2]
    table.save_vectors(path, tokens)
    assert path.read_text() == "3 2\nc 3 3\na 1 1\nb 2 2\n"


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({"a": 1, "b": 2, "c": 3}, "no token has the id 0"),
        ({"a": 0, "b": 1, "c": -1}, "no token has the id 2"),
        (Counter("abc"), "id 1 to both 'a' and 'b'"),
        ({0: "a", 1: "b", 2: "c"}, "maps 0 to 'a', which is not an id"),
        ({"a", "b", "c"}, "is a set"),
        ({"b": 1, "a": 0, "c": 2}.keys(), "is a dict_keys"),
        ({1: "b", 0: "a", 2: "c"}.values(), "is a dict_values"),
        (iter("abc"), "iterator"),
        (Labelled(), "is a Labelled"),
        ("abc", "is a str"),
        ([b"a", b"b", b"c"], "of type bytes"),
    ],
)
def test_a_vocabulary_whose_ids_are_in_doubt_is_refused(path, tokens, message):
    with pytest.raises(ValueError, match=message):
        SharedEmbedding.from_vectors(path, tokens)
    with pytest.raises(ValueError, match=message):
        SharedEmbedding(3, 2).save_vectors(path, tokens)


@pytest.mark.parametrize("tokens", [["A", "B"], ["a\n", "b\n"], {"x": 0}, []])
def test_a_vocabulary_that_matches_nothing_is_refused(path, tokens):
    with pytest.raises(ValueError, match=r"none of the tokens.*\['a', 'b', 'c'\]"):
        SharedEmbedding.from_vectors(path, tokens)


def test_a_dict_names_the_rows_of_a_keyed_table_by_their_keys(path):
    table = KeyedEmbedding(2)
    table.load_state_dict({"keys": torch.tensor([1, 7]), "weight": torch.ones(2, 2)}, strict=False)
    table.save_vectors(path, {"seven": 7, "not admitted": 3, "one": 1})
    assert read_tokens(path) == ["one", "seven"]
    with pytest.raises(ValueError, match="no token has the id 7"):
        table.save_vectors(path, {"zero": 0, "one": 1})


def test_text_and_integers_keep_every_digit_in_a_table_of_float64(tmp_path):
    values = torch.tensor([[0.1, 1e-60], [1e300, 1 / 3]], dtype=torch.float64)
    SharedEmbedding.from_pretrained(values).save_vectors(tmp_path / "a.txt")
    assert torch.equal(SharedEmbedding.from_vectors(tmp_path / "a.txt", dtype=torch.float64).weight, values)
    with pytest.raises(ValueError, match=r"too large for float32.*dtype=torch.float64"):
        SharedEmbedding.from_vectors(tmp_path / "a.txt")
    np.save(tmp_path / "a.npy", [[2**24 + 1]])
    assert SharedEmbedding.from_vectors(tmp_path / "a.npy", dtype=torch.float64).weight.item() == 2**24 + 1


def count_warnings(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        SharedEmbedding.from_vectors(path)
    return len(caught)


def test_only_the_first_rank_warns_about_a_file(ranks, path, monkeypatch):
    path.write_text("a 1 1\na 2 2")
    assert ranks(2).run(count_warnings, path) == [2, 0]
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"):
        for rank, expected in (("1", 0), ("0", 2)):
            monkeypatch.setenv(name, rank)
            assert count_warnings(path) == expected
