import itertools
import math
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_sharedemb import read_tokens
from tests.support.recipes import load


def test_word2vec_finds_topics(launch, tmp_path):
    draw = random.Random(0)
    lines = [" ".join(f"{topic}{draw.randrange(10)}" for _ in range(10)) for topic in "abcd" * 100]
    corpus, vectors, picture = tmp_path / "corpus.txt", tmp_path / "vectors.txt", tmp_path / "plot.png"
    corpus.write_text("\n".join(lines))
    small = ["--epochs", "2", "--subsample", "0", "--batch-size", "512", "--neighbours", "a0", "c3"]
    output = launch("word2vec", corpus, "--output", vectors, "--plot", picture, *small)
    assert re.search(r"^a0: a\d(, a\d){5}\nc3: c\d(, c\d){5}$", output, re.MULTILINE)
    assert sorted(read_tokens(vectors)) == [f"{topic}{n}" for topic in "abcd" for n in range(10)]
    assert picture.read_bytes().startswith(b"\x89PNG")


def parse(tmp_path, lines, options):
    """The recipe, and what it makes of these lines. No word is dropped."""
    (path := tmp_path / "corpus.txt").write_text("\n".join(map(" ".join, lines)))
    recipe = load("word2vec")
    return recipe, *recipe["parse"]([str(path), "--min-count", "1", "--subsample", "0", *options.split()])


def as_rank(rank, ranks):
    return SimpleNamespace(global_rank=rank, world_size=ranks)


def terms(batch, window):
    """Each word, target and weight of a batch that counts, and whether the target is a true context."""
    for words, targets, weights in zip(*(part.tolist() for part in batch)):
        negatives = targets[len(words) + 2 * window :]
        for place, word in enumerate(words):
            around = targets[place : place + 2 * window + 1]
            for column, (target, weight) in enumerate(zip(around + negatives, weights[place], strict=True)):
                if weight:
                    yield word, target, weight, column < len(around)


def test_word2vec_reads_any_whitespace(tmp_path):
    (path := tmp_path / "corpus.txt").write_bytes(b"\xef\xbb\xbfa b\tc \r\n\r\nd e\r\n")
    corpus = load("word2vec")["read_corpus"](path, min_count=1)
    assert [corpus.tokens[row] for row in corpus.ids] == list("abcde")
    assert corpus.lines.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("lengths", [[2], [64], [3, 1, 70, 2, 1, 45, 31, 9]])
@pytest.mark.parametrize(("window", "ranks", "batch_size"), [(1, 1, 1), (5, 2, 300), (40, 3, 9999)])
def test_word2vec_ranks_share_out_the_pairs_within_each_line(tmp_path, lengths, window, ranks, batch_size):
    lines = [[f"{line}.{place}" for place in range(length)] for line, length in enumerate(lengths)]
    recipe, args, corpus = parse(tmp_path, lines, f"--window {window} --batch-size {batch_size} --negatives 2")
    pairs, negatives = Counter(), Counter()
    for line in lines:
        for (here, word), (there, context) in itertools.permutations(enumerate(line), 2):
            for reach in range(1, window + 1):
                if abs(here - there) <= reach:
                    pairs[word, context] += 1 / window
                    negatives[word] += args.negatives / window

    by_rank = [list(recipe["Batches"](corpus, args, as_rank(rank, ranks))) for rank in range(ranks)]
    found_pairs, found_negatives = Counter(), Counter()
    for batch in itertools.chain(*by_rank):
        for word, target, weight, is_true in terms(batch, window):
            if is_true:
                found_pairs[corpus.tokens[word], corpus.tokens[target]] += weight
            else:
                found_negatives[corpus.tokens[word]] += weight
    assert found_pairs == pytest.approx(pairs, rel=1e-5)
    assert found_negatives == pytest.approx(negatives, rel=1e-5)
    assert len({len(batches) for batches in by_rank}) == 1


def test_word2vec_samples_by_frequency(tmp_path):
    recipe, args, corpus = parse(tmp_path, [["a"] * 16_000 + ["b"] * 1000], "--subsample 0.04")
    batches = list(recipe["Batches"](corpus, args, as_rank(0, 1)))
    words, targets, weights = map(torch.cat, zip(*batches))
    rarity = 0.04 * 17 / 16
    kept = words[weights.sum(2) > 0].bincount().tolist()
    assert kept == [pytest.approx(16_000 * (rarity**0.5 + rarity), rel=0.05), 1000]
    negatives = targets[:, words.shape[1] + 2 * args.window :]
    assert negatives.float().mean().item() == pytest.approx(1 / (1 + 16**0.75), rel=0.15)


def test_word2vec_has_a_batch_when_subsampling_leaves_no_word(tmp_path):
    recipe, args, corpus = parse(tmp_path, ["ab"], "--subsample 1e-30")
    ((_, _, weights),) = recipe["Batches"](corpus, args, as_rank(1, 2))
    assert not weights.any()


def test_word2vec_loss_is_the_sum_over_pairs(tmp_path):
    lines = ["abcab", "c", "defgabcdeh" * 4]
    recipe, args, corpus = parse(tmp_path, lines, "--window 3 --negatives 2 --width 4")
    (batch,) = recipe["Batches"](corpus, args, as_rank(0, 1))
    model = recipe["Word2Vec"](len(corpus.tokens), args)
    model.words, model.contexts = (nn.Embedding(len(corpus.tokens), args.width).double() for _ in range(2))
    model.trainer = as_rank(0, 1)
    words, contexts = model.words.weight.tolist(), model.contexts.weight.tolist()
    expected = 0.0
    for word, target, weight, is_true in terms(batch, args.window):
        chance = 1 / (1 + math.exp(-np.dot(words[word], contexts[target])))
        expected -= weight * math.log(chance if is_true else 1 - chance)
    assert model.training_step(batch, batch_idx=1).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "lower --min-count"),
        (b"caf\xe9 au lait\n" * 5, [], "--encoding"),
        (b"a\nb\n" * 5, [], "No line holds two words"),
        (b"a b\n" * 5, ["--neighbours", "c"], "'c' occurs fewer than 5 times"),
        (b"a b\n" * 5, ["--output", "missing/vectors.txt"], "a folder that exists"),
        (b"a b\n" * 5, ["--plot", "plot.txt"], ".png"),
        (b"a b\n" * 5, ["--ranks", 0], "--ranks must be above 0"),
    ],
)
def test_word2vec_refuses_bad_input_before_training(exits, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "corpus.txt").write_bytes(content)
    status, text = exits("word2vec", tmp_path / "corpus.txt", *options)
    assert status == 2 and message in text.splitlines()[-1]
