"""Train word2vec, skip-gram with negative sampling, on two tables that are split by rows over the ranks."""

import argparse
import importlib.util
import itertools
import math
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import disable_possible_user_warnings
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from lightning_sharedemb import RowWiseAdagrad, SharedEmbedding, SharedEmbeddingStrategy

BLOCK = 1_000_000  # words that are subsampled and shuffled at once
STRETCH = 32  # consecutive words that are scored together, and share their negatives


@dataclass
class Corpus:
    tokens: list[str]  # the most frequent first
    counts: np.ndarray  # of each token
    ids: np.ndarray  # the text
    lines: np.ndarray  # the line that each id stands on


def read_corpus(path: Path, min_count: int = 5, encoding: str = "utf-8-sig") -> Corpus:
    index: dict[str, int] = defaultdict(itertools.count().__next__)
    text, lengths = array("i"), array("q")
    with path.open(encoding=encoding) as file:
        for words in filter(None, map(str.split, file)):
            text.extend(map(index.__getitem__, words))
            lengths.append(len(words))
    counts = np.bincount(text, minlength=1)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
    renumber = np.full(len(counts), -1, dtype=np.int32)
    renumber[order] = np.arange(len(order))
    ids, lines, tokens = renumber[text], np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), list(index)
    return Corpus([tokens[i] for i in order], counts[order], ids[ids >= 0], lines[ids >= 0])


class Batches:
    """A rank's batches, drawn anew in each epoch. A batch has one row for each stretch of the text.

    - words: the stretch.
    - targets: the stretch with a window more on both sides, and then the negatives that its words share.
    - weights: for each word, how much each place of its window counts, and then each negative.
    """

    def __init__(self, corpus: Corpus, args: argparse.Namespace, trainer: L.Trainer) -> None:
        self.corpus, self.window, self.trainer = corpus, args.window, trainer
        self.random = np.random.default_rng(args.seed)  # All ranks draw the same, and each takes its share.
        # word2vec shrinks each word's window at random. Here a pair counts by its chance of being inside.
        rising = np.arange(1, args.window + 1) / args.window
        self.chances = np.r_[rising, 0, rising[::-1]].astype(np.float32)
        pairs_per_word = args.window + 1  # the sum of the chances
        self.stretches = math.ceil(args.batch_size / (STRETCH * pairs_per_word))
        self.negatives = args.negatives * pairs_per_word
        rarity = args.subsample * corpus.counts.sum() / corpus.counts
        self.keep = np.sqrt(rarity) + rarity if args.subsample else np.ones(len(rarity))
        weights = corpus.counts**0.75
        slots = np.ceil(weights / weights.sum() * max(1_000_000, 10 * len(weights))).astype(np.int64)
        self.noise = np.repeat(np.arange(len(weights), dtype=np.int32), slots)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        for start in self.random.permutation(range(0, len(self.corpus.ids), BLOCK)):
            ids, lines = self.corpus.ids[start : start + BLOCK], self.corpus.lines[start : start + BLOCK]
            kept = self.random.random(len(ids)) < self.keep[ids]
            ids, lines = self.cut(ids[kept], ranks, padding=0), self.cut(lines[kept], ranks, padding=-1)
            order = self.random.permutation(len(ids))
            for first in range(0, len(order), self.stretches * ranks):
                batch = order[first : first + self.stretches * ranks]
                # One negative from each equal part of the noise makes runs vary less than independent draws do.
                bounds = np.arange(self.negatives + 1) * len(self.noise) // self.negatives
                draws = self.random.integers(bounds[:-1], bounds[1:], size=(len(batch), self.negatives))
                mine, negatives = batch[rank::ranks], self.noise[draws[rank::ranks]]
                words, targets = ids[mine, self.window : -self.window], np.hstack([ids[mine], negatives])
                yield torch.from_numpy(words), torch.from_numpy(targets), torch.from_numpy(self.weigh(lines[mine]))

    def cut(self, text: np.ndarray, ranks: int, padding: int) -> np.ndarray:
        """One row for each stretch. The end is padded, so that every rank gets as many."""
        missing = STRETCH * ranks - len(text) % (STRETCH * ranks)
        text = np.pad(text, (self.window, missing + self.window), constant_values=padding)
        return sliding_window_view(text, STRETCH + 2 * self.window)[::STRETCH]

    def weigh(self, lines: np.ndarray) -> np.ndarray:
        """A pair counts only within a line, and a word's negatives count in proportion to its pairs."""
        around, own = sliding_window_view(lines, len(self.chances), axis=1), lines[:, self.window : -self.window, None]
        pairs = self.chances * ((around == own) & (own >= 0))
        share = pairs.sum(2, keepdims=True) / (self.window + 1)
        return np.dstack([pairs, np.broadcast_to(share, (len(lines), STRETCH, self.negatives))])


class Word2Vec(L.LightningModule):
    def __init__(self, rows: int, args: argparse.Namespace) -> None:
        super().__init__()
        table = partial(SharedEmbedding, rows, args.width, storage_dtype=torch.bfloat16 if args.bfloat16 else None)
        # A small start matters: from the default N(0, 1), a short run learns next to nothing.
        self.words = table(init=partial(nn.init.uniform_, a=-(args.width**-0.5), b=args.width**-0.5))
        self.contexts = table(init=nn.init.zeros_)
        self.lr = args.lr
        # The targets that each word of a stretch is scored against: those of its window, and the negatives.
        true = torch.arange(STRETCH)[:, None] + torch.arange(2 * args.window + 1)
        false = STRETCH + 2 * args.window + torch.arange(args.negatives * (args.window + 1)).expand(STRETCH, -1)
        self.register_buffer("columns", torch.hstack([true, false]))
        self.register_buffer("signs", torch.hstack([torch.ones(true.shape), -torch.ones(false.shape)]))

    def training_step(self, batch: tuple[Tensor, ...], batch_idx: int) -> Tensor:
        words, targets, weights = batch
        # One product of all words and targets of a stretch costs far less than a lookup for each pair.
        scores = self.words(words) @ self.contexts(targets).mT
        scores = scores.gather(2, self.columns.expand_as(weights))
        loss = -(weights * F.logsigmoid(scores * self.signs)).sum()
        if batch_idx % 20 == 0:
            self.log("loss", loss / weights.sum().clamp(min=1), prog_bar=True)
        return loss * self.trainer.world_size  # The ranks' losses are averaged, and word2vec's is the sum.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # From an accumulator of 0, a row's first step would have the full length however slight its gradient.
        return RowWiseAdagrad(self.parameters(), lr=self.lr, initial_accumulator_value=0.5)


def can_fork() -> bool:
    """Forked ranks need not import torch and read the text again. CUDA, torchrun and SLURM rule them out."""
    is_launched = "LOCAL_RANK" in os.environ or "SLURM_NTASKS" in os.environ
    return sys.platform == "linux" and not torch.cuda.is_available() and not is_launched


def train(corpus: Corpus, args: argparse.Namespace, **options: object) -> tuple[L.Trainer, Word2Vec]:
    """Fit a model. ``options`` go to the Trainer."""
    L.seed_everything(args.seed, verbose=False)
    disable_possible_user_warnings()
    devices = max(n for n in range(1, (torch.cuda.device_count() or 1) + 1) if args.ranks % n == 0)
    start_method = "fork" if args.ranks > 1 and can_fork() else "auto"
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices, start_method=start_method),
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        **options,
    )
    model = Word2Vec(len(corpus.tokens), args)
    trainer.fit(model, Batches(corpus, args, trainer))
    return trainer, model


def plot(path: Path, vectors: Tensor, labels: list[str]) -> None:
    from matplotlib.figure import Figure

    vectors = F.normalize(vectors)
    points = ((vectors - vectors.mean(0)) @ torch.pca_lowrank(vectors)[2][:, :2]).numpy()
    axes = Figure(figsize=(10, 10), layout="tight").subplots()
    axes.scatter(*points.T, s=8)
    axes.set(xlabel="first principal component", ylabel="second principal component")
    for label, point in zip(labels, points):
        axes.annotate(label, point, parse_math=False)
    axes.figure.savefig(path)


def parse(arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, Corpus]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a text file: a sentence or document per line, spaces between words")
    parser.add_argument("--output", type=Path, help="save the vectors: .bin, .npy, .safetensors, or else word2vec text")
    parser.add_argument("--plot", type=Path, help="draw the printed words and their neighbours: .png, .svg or .pdf")
    parser.add_argument("--neighbours", nargs="+", metavar="WORD", help="the words whose neighbours are printed")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the corpus")
    parser.add_argument("--width", type=int, default=64, help="numbers per word")
    parser.add_argument("--window", type=int, default=5, help="the greatest distance of a context")
    parser.add_argument("--negatives", type=int, default=5, help="false contexts for each true one")
    parser.add_argument("--subsample", type=float, default=1e-3, help="thin out words more frequent than this; 0: none")
    parser.add_argument("--min-count", type=int, default=5, help="drop rarer words")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the corpus")
    parser.add_argument("--batch-size", type=int, default=12288, help="pairs per rank, about")
    parser.add_argument("--lr", type=float, default=0.25, help="row-wise Adagrad's learning rate")
    parser.add_argument("--bfloat16", action="store_true", help="store the rows in 16 bits")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--seed", type=int, default=0, help="of the first values and the sampling")
    args = parser.parse_args(arguments)
    for name in ("width", "window", "negatives", "min_count", "epochs", "batch_size", "lr", "ranks"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if args.subsample < 0 or args.seed < 0:
        parser.error("--subsample and --seed cannot be negative.")
    for path in filter(None, (args.output, args.plot)):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() == args.corpus.resolve():
            parser.error(f"Cannot write {path}. Name a file other than the corpus, in a folder that exists.")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a name that ends in .png, .svg or .pdf.")
    if args.plot and (args.width < 2 or not importlib.util.find_spec("matplotlib")):
        parser.error("--plot needs a --width of 2 or more, and `pip install matplotlib`.")
    try:
        corpus = read_corpus(args.corpus, args.min_count, args.encoding)
    except OSError as error:
        parser.error(f"Cannot read {args.corpus}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        parser.error(f"Cannot read {args.corpus}: {error}. Pass plain text, and name its encoding with --encoding.")
    if len(corpus.tokens) < 2:
        parser.error(f"Fewer than 2 words occur {args.min_count} times. Use more text or a lower --min-count.")
    if not (corpus.lines[1:] == corpus.lines[:-1]).any():
        parser.error("No line holds two words of the vocabulary. Put a whole sentence or document on each line.")
    if unknown := [word for word in args.neighbours or () if word not in corpus.tokens]:
        parser.error(f"{unknown[0]!r} occurs fewer than {args.min_count} times. Choose other --neighbours.")
    return args, corpus


def main() -> None:
    args, corpus = parse()
    trainer, model = train(corpus, args)

    # Forked ranks have ended and handed the tables over. Others hold only their own rows, so each makes these calls.
    tokens = corpus.tokens
    if args.output:
        model.words.save_vectors(args.output, tokens)
    queries = [tokens.index(word) for word in args.neighbours] if args.neighbours else range(len(tokens))[:200:25]
    _, neighbours = model.words.nearest(torch.tensor(queries), k=min(7, len(tokens)))
    shown = neighbours.unique()
    vectors = model.words(shown.to(model.words.weight.device)).detach().cpu()

    if trainer.is_global_zero:
        for query, rows in zip(queries, neighbours.tolist()):
            print(f"{tokens[query]}:", ", ".join(tokens[row] for row in rows if row != query))
        if args.plot:
            plot(args.plot, vectors, [tokens[row] for row in shown.tolist()])


if __name__ == "__main__":
    main()
