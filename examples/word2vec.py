"""Train word2vec, skip-gram with negative sampling, on two tables that are split by rows over the ranks."""

import argparse
import importlib.util
import itertools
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
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

BLOCK = 1_000_000  # words whose pairs are made and shuffled at once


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
    """One rank's batches, drawn anew in each epoch. A batch is words, and for each a true context and the negatives."""

    def __init__(self, corpus: Corpus, args: argparse.Namespace, rank: int) -> None:
        self.corpus, self.args, self.rank = corpus, args, rank
        self.random = np.random.default_rng([args.seed, rank])
        rarity = args.subsample * corpus.counts.sum() / corpus.counts
        self.keep = np.sqrt(rarity) + rarity if args.subsample else np.ones(len(rarity))
        weights = corpus.counts**0.75
        slots = np.ceil(weights / weights.sum() * max(1_000_000, 10 * len(weights))).astype(np.int64)
        self.noise = np.repeat(np.arange(len(weights), dtype=np.int32), slots)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start in self.random.permutation(range(0, len(self.corpus.ids), BLOCK)):
            words, contexts = self.pairs(slice(start, start + BLOCK))
            order = self.random.permutation(len(words))
            for first in range(0, len(order), self.args.batch_size):
                batch = order[first : first + self.args.batch_size]
                targets = self.noise[self.random.integers(len(self.noise), size=(len(batch), 1 + self.args.negatives))]
                targets[:, 0] = contexts[batch]
                yield torch.from_numpy(words[batch]), torch.from_numpy(targets)

    def pairs(self, block: slice) -> tuple[np.ndarray, np.ndarray]:
        ids, lines = self.corpus.ids[block], self.corpus.lines[block]
        kept = self.random.random(len(ids)) < self.keep[ids]
        centres = np.flatnonzero(np.flatnonzero(kept) % self.args.ranks == self.rank)[:, None]
        ids, lines = ids[kept], lines[kept]
        gaps = np.r_[-self.args.window : 0, 1 : self.args.window + 1]
        reach = self.random.integers(1, self.args.window + 1, size=centres.shape)
        others = (centres + gaps).clip(0, len(ids) - 1)
        near = (abs(gaps) <= reach) & (others == centres + gaps) & (lines[others] == lines[centres])
        return np.repeat(ids[centres[:, 0]], near.sum(1)), ids[others[near]]


class Word2Vec(L.LightningModule):
    def __init__(self, rows: int, width: int, lr: float) -> None:
        super().__init__()
        # word2vec's small start matters: from the default N(0, 1), a short run learns next to nothing.
        self.words = SharedEmbedding(rows, width, init=partial(nn.init.uniform_, a=-0.5 / width, b=0.5 / width))
        self.contexts = SharedEmbedding(rows, width, init=nn.init.zeros_)
        self.lr = lr

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        words, targets = batch
        scores = (self.contexts(targets) * self.words(words)[:, None]).sum(-1)
        loss = (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=self.lr)


def train(corpus: Corpus, args: argparse.Namespace, **options: object) -> tuple[L.Trainer, Word2Vec]:
    """Fit a model. ``options`` go to the Trainer."""
    L.seed_everything(args.seed, verbose=False)
    disable_possible_user_warnings()
    devices = max(n for n in range(1, (torch.cuda.device_count() or 1) + 1) if args.ranks % n == 0)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices),
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        **options,
    )
    model = Word2Vec(len(corpus.tokens), args.width, args.lr)
    trainer.fit(model, Batches(corpus, args, trainer.global_rank))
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
    parser.add_argument("--output", type=Path, help="save the vectors: .bin, .npy, or else word2vec text")
    parser.add_argument("--plot", type=Path, help="draw the printed words and their neighbours: .png, .svg or .pdf")
    parser.add_argument("--neighbours", nargs="+", metavar="WORD", help="the words whose neighbours are printed")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the corpus")
    parser.add_argument("--width", type=int, default=64, help="numbers per word")
    parser.add_argument("--window", type=int, default=5, help="the greatest distance of a context")
    parser.add_argument("--negatives", type=int, default=5, help="false contexts for each true one")
    parser.add_argument("--subsample", type=float, default=1e-3, help="thin out words more frequent than this; 0: none")
    parser.add_argument("--min-count", type=int, default=5, help="drop rarer words")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the corpus")
    parser.add_argument("--batch-size", type=int, default=4096, help="pairs per rank")
    parser.add_argument("--lr", type=float, default=0.1, help="Adagrad's learning rate")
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

    # Each rank holds only its own rows, so every rank makes these calls.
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
