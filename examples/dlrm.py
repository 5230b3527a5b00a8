"""A click model in DLRM's shape: 13 counts, and 26 tables of very different sizes in one EmbeddingCollection.

DATA is in Criteo's format, and may be compressed. Each line has a 0 or 1 for the click, 13 integers and 26 categories,
separated by tabs, and an empty field is a missing value. The last tenth of the lines is held out. Without DATA, clicks
are made up, so the score shows only that the model learns.
"""

import argparse
import csv
import itertools
import math
from array import array
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import fsspec
import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torchmetrics.classification import BinaryAUROC

from lightning_sharedemb import EmbeddingCollection, SharedEmbedding, SharedEmbeddingStrategy

COUNTS, CATEGORIES = 13, 26
FIELDS = 1 + COUNTS + CATEGORIES


class Clicks(NamedTuple):
    labels: Tensor
    counts: Tensor
    ids: Tensor

    def part(self, samples: slice) -> "Clicks":
        return Clicks(self.labels[samples], self.counts[samples], self.ids[samples])


class DLRM(L.LightningModule):
    """The counts become one more vector beside the 26 rows, and the products of all pairs decide the click."""

    def __init__(self, sizes: list[int], width: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        start = partial(nn.init.normal_, std=0.05)
        self.tables = EmbeddingCollection(
            {f"C{n + 1}": SharedEmbedding(size, width, init=start) for n, size in enumerate(sizes)}
        )
        self.register_buffer("pairs", torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1), persistent=False)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + self.pairs.shape[1], 128), nn.ReLU(), nn.Linear(128, 1))
        self.auroc = BinaryAUROC()

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(counts.clamp(min=0).log1p())
        vectors = torch.cat([dense, self.tables(ids)], 1).unflatten(1, (CATEGORIES + 1, -1))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)

    def training_step(self, batch: Clicks, batch_idx: int) -> Tensor:
        loss = F.binary_cross_entropy_with_logits(self(batch.counts, batch.ids), batch.labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Clicks, batch_idx: int) -> None:
        self.auroc.update(self(batch.counts, batch.ids).sigmoid(), batch.labels.long())
        self.log("auroc", self.auroc, prog_bar=True, batch_size=len(batch.labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=self.lr, eps=1e-6)


class Batches:
    """This rank's share of each batch, in the order of time. The last batch takes along any samples left over."""

    def __init__(self, clicks: Clicks, batch_size: int, trainer: L.Trainer) -> None:
        self.clicks, self.trainer = clicks, trainer
        self.edges = [*range(0, max(len(clicks.labels) - batch_size, 0) + 1, batch_size), len(clicks.labels)]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[Clicks]:
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        return (self.clicks.part(slice(start + rank, stop, ranks)) for start, stop in itertools.pairwise(self.edges))


def records(path: str) -> Iterator[tuple[int, list[str]]]:
    """Each line that holds a sample, with its number."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", newline="", expand=False) as file:
        reader, is_first = csv.reader(file, delimiter="\t"), True
        for row in reader:
            fields = [field.strip() for field in row]
            if not any(fields):
                continue
            if len(fields) < FIELDS or any(fields[FIELDS:]):
                raise ValueError(
                    f"Line {reader.line_num} has {len(fields)} tab-separated fields. It needs {FIELDS}: the click,"
                    f" {COUNTS} integers and {CATEGORIES} categories, with tabs between them, also where one is empty."
                )
            is_header = is_first and all(field[:1].isalpha() for field in fields[: 1 + COUNTS])
            is_first = False
            if not is_header:
                yield reader.line_num, fields[:FIELDS]


def number_in(field: str, line: int) -> float:
    try:
        number = float(field or 0)
    except ValueError:
        number = math.nan
    if not number.is_integer() or abs(number) > 1e30:
        raise ValueError(f"Line {line} has {field!r} in place of an integer. Leave a missing value empty.")
    return number


def read_criteo(path: str, limit: int | None = None) -> Clicks:
    """Each feature's categories are numbered from 1 as they appear. A missing one is 0."""
    labels, counts, ids = array("f"), array("f"), array("i")
    vocabularies: list[dict[str, int]] = [{"": 0} for _ in range(CATEGORIES)]
    for line, (label, *fields) in itertools.islice(records(path), limit):
        if label not in ("0", "1", "0.0", "1.0"):
            raise ValueError(f"Line {line} starts with {label!r}. The first field is the click, 0 or 1.")
        labels.append(float(label))
        counts.extend(number_in(field, line) for field in fields[:COUNTS])
        ids.extend(known.setdefault(field, len(known)) for known, field in zip(vocabularies, fields[COUNTS:]))
    if not labels:
        raise ValueError("It holds no samples.")
    columns = (
        torch.frombuffer(counts, dtype=torch.float32).view(-1, COUNTS),
        torch.frombuffer(ids, dtype=torch.int32).view(-1, CATEGORIES),
    )
    return Clicks(torch.frombuffer(labels, dtype=torch.float32), *columns)


def make_up(samples: int) -> Clicks:
    """Tables of 3 to 1,000,000 ids that follow Zipf's law. Each id, and the first count, moves the odds of a click."""
    generator = torch.Generator().manual_seed(0)  # the same on every rank
    sizes = torch.logspace(math.log10(3), 6, CATEGORIES)
    ids = ((sizes + 1) ** torch.rand(samples, CATEGORIES, generator=generator)).int() - 1
    counts = (2 * torch.randn(samples, COUNTS, generator=generator)).exp().floor()
    effects = torch.sin(ids * 12.9898 + torch.arange(CATEGORIES))
    odds = 0.5 * effects.sum(1) + 0.5 * counts[:, 0].log1p() - 2
    return Clicks(torch.bernoulli(odds.sigmoid(), generator=generator), counts, ids)


def split(clicks: Clicks) -> tuple[Clicks, Clicks, list[int]]:
    """The training samples, those held out, and each table's size. An id past those of training counts as missing."""
    cut = len(clicks.labels) * 9 // 10
    training, held_out = clicks.part(slice(cut)), clicks.part(slice(cut, None))
    if len(held_out.labels.unique()) < 2:
        raise ValueError("The last tenth of the samples needs both clicks and others for an AUROC. Use more samples.")
    sizes = training.ids.amax(0) + 1
    held_out.ids.masked_fill_(held_out.ids >= sizes, 0)
    return training, held_out, sizes.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", metavar="DATA")
    parser.add_argument("--samples", type=int, help="how many to read or make up (default: all, or 200,000)")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=512, help="over all ranks")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--lr", type=float, default=0.03)
    args = parser.parse_args()
    for name in ("samples", "ranks", "epochs", "batch_size", "width", "lr"):
        if getattr(args, name) is not None and not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    try:
        clicks = make_up(args.samples or 200_000) if args.data is None else read_criteo(args.data, args.samples)
        training, held_out, sizes = split(clicks)
    except UnicodeError as error:
        parser.error(f"{args.data} is not UTF-8 text ({error}). Save it as that.")
    except (OSError, EOFError, ValueError, csv.Error) as error:
        parser.error(f"{args.data or 'Made-up data'}: {error}")
    if args.ranks > min(args.batch_size, len(held_out.labels)):
        parser.error("Each rank needs a sample of every batch, and one that is held out. Lower --ranks.")

    disable_possible_user_warnings()
    L.seed_everything(0, verbose=False)
    gpus = torch.cuda.device_count()
    devices = math.gcd(gpus, args.ranks)  # ranks share a GPU if there are too few
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices),
        max_epochs=args.epochs,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    loaders = Batches(training, args.batch_size, trainer), Batches(held_out, args.batch_size, trainer)
    trainer.fit(DLRM(sizes, args.width, args.lr), *loaders)
    if trainer.is_global_zero:
        print(f"\nOn the last {len(held_out.labels):,} {'samples' if args.data else 'made-up samples'}:")
        print(f"auroc={trainer.callback_metrics['auroc']:.4f}")


if __name__ == "__main__":
    main()
