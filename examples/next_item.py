"""Predict each user's next item with SASRec, whose output layer is the sharded item table itself.

DATA has a user and an item on each line. Spaces, tabs, commas or semicolons separate the fields, and the two are the
first, unless a header or --columns says otherwise. Each user's lines are in the order of time, or else the header names
a `timestamp` of numbers or ISO dates. The file is UTF-8, and may be compressed.

Each user's last item is the test, and the one before it the validation, so a user needs three. The epoch is chosen by
the validation's NDCG. All items that the user has not seen are ranked, so an item that comes again is a miss. The model
is that of Kang and McAuley (ICDM 2018), with the full softmax and the settings of Klenitskiy and Vasilev (RecSys 2023).
"""

import argparse
import csv
import itertools
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial

import fsspec
import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MeanMetric

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy, load_published, publish

PAD, TOP, POSITIONS, BLOCKS, DROPOUT = -1, 10, 50, 2, 0.1
start = partial(nn.init.normal_, std=0.02)
USERS = ("user", "uid", "username", "customer", "reviewer", "visitor", "member", "client")
ITEMS = ("item", "iid", "product", "movie", "asin", "sku", "article", "book", "song", "track")
OTHERS = ("timestamp", "time", "date", "datetime", "ts", "day", "rating", "score")
"""What a header may call a column, also with an `id` after it."""
TIME = re.compile(r"1\d{9}(\d{3})?(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")


class SASRec(L.LightningModule):
    """A batch is a list of histories, each of which ends in the item to predict."""

    def __init__(self, items: int, width: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.items = SharedEmbedding(items, width, sparse=False, init=start)
        self.positions = nn.Parameter(start(torch.empty(POSITIONS, width)))
        self.dropout = nn.Dropout(DROPOUT)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 1, width, DROPOUT, batch_first=True, norm_first=True)
            for _ in range(BLOCKS)
        )
        self.norm = nn.LayerNorm(width)
        for parameter in self.blocks.parameters():
            if parameter.dim() > 1:
                start(parameter)
        self.hit_rate, self.ndcg = MeanMetric(), MeanMetric()

    def forward(self, ids: Tensor) -> Tensor:
        """A vector for each position. Padding comes last, so no real position attends to it."""
        length = ids.shape[1]
        hidden = self.items(ids.clamp(min=0)) * math.sqrt(self.items.embedding_dim) + self.positions[:length]
        hidden, mask = self.dropout(hidden), nn.Transformer.generate_square_subsequent_mask(length, ids.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.norm(hidden)

    def training_step(self, histories: list[Tensor], batch_idx: int) -> Tensor:
        ids = padded([history[-POSITIONS - 1 :] for history in histories])
        loss = self.items.cross_entropy(self(ids[:, :-1]), ids[:, 1:], ignore_index=PAD)
        self.log("loss", loss, prog_bar=True, batch_size=len(histories))
        return loss

    def validation_step(self, histories: list[Tensor], batch_idx: int) -> None:
        seen, wanted = [history[:-1] for history in histories], torch.stack([history[-1:] for history in histories])
        ids = padded([history[-POSITIONS:] for history in seen])
        last = self(ids)[torch.arange(len(ids)), (ids != PAD).sum(1) - 1]
        hits = self.items.nearest(last, TOP, metric="dot", exclude=padded(seen))[1] == wanted
        self.hit_rate.update(hits.sum(1))
        self.ndcg.update((hits / torch.arange(2, TOP + 2, device=self.device).log2()).sum(1))
        self.log_dict({"hr": self.hit_rate, "ndcg": self.ndcg}, prog_bar=True, batch_size=len(histories))

    def test_step(self, histories: list[Tensor], batch_idx: int) -> None:
        self.validation_step(histories, batch_idx)

    def on_train_epoch_end(self) -> None:
        hit_rate, ndcg = self.trainer.callback_metrics["hr"], self.trainer.callback_metrics["ndcg"]
        self.print(f"Epoch {self.current_epoch + 1} has a validation hit rate of {hit_rate:.4f}, and NDCG {ndcg:.4f}.")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def padded(histories: list[Tensor]) -> Tensor:
    return pad_sequence(histories, batch_first=True, padding_value=PAD)


class Batches:
    """This rank's share of each batch. No user comes twice, and the last batch takes along any that are left over."""

    def __init__(self, histories: list[Tensor], batch_size: int, trainer: L.Trainer, seed: int | None = None) -> None:
        """With a ``seed``, each epoch has its own order, which is the same on every rank."""
        self.histories, self.trainer, self.seed = histories, trainer, seed
        self.edges = [*range(0, max(len(histories) - batch_size, 0) + 1, batch_size), len(histories)]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[list[Tensor]]:
        order, rank, ranks = torch.arange(len(self.histories)), self.trainer.global_rank, self.trainer.world_size
        if self.seed is not None:
            generator = torch.Generator().manual_seed(1000 * self.seed + self.trainer.current_epoch)
            order = torch.randperm(len(order), generator=generator)
        for first, stop in itertools.pairwise(self.edges):
            yield [self.histories[user] for user in order[first + rank : stop : ranks].tolist()]


def records(path: str) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that has any, with its number. The separator is the first that most lines have."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", newline="", expand=False) as file:
        lines = list(file)
    sample = list(itertools.islice(filter(str.strip, lines), 1000))
    separator = next((mark for mark in "\t;," if 2 * sum(mark in line for line in sample) > len(sample)), " ")
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
        lines[:1] = [line.removeprefix("# ") for line in lines[:1]]  # as NumPy starts a header
    quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL  # text between tabs has stray quotes
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    for row in reader:
        if any(fields := [field.strip() for field in row]):
            yield reader.line_num, fields


def names_of(fields: list[str]) -> list[str]:
    return [re.sub(r"^\W+|(?<=\w\w)[\W_]*(id)?$", "", field.lower()) for field in fields]


def place_of(kind: tuple[str, ...], names: list[str]) -> int | None:
    """The one column that has the kind's first word, or else the one that has any."""
    places = [place for place, name in enumerate(names) if name == kind[0]]
    places = places or [place for place, name in enumerate(names) if name in kind]
    return places[0] if len(places) == 1 else None


def is_header(fields: list[str], below: list[list[str]]) -> bool:
    """It has words that headers use, or it has no digit above a column in which every line has one."""
    known = [field.lower() for field, name in zip(fields, names_of(fields)) if name in (*USERS, *ITEMS, *OTHERS)]
    if len(known) > 1 or any(word in ("user", "item", "timestamp") or word.endswith("id") for word in known):
        return True  # One word such as `book` may be an item.
    has_digits = any(all(re.search(r"\d", field) for field in column) for column in zip(*below))
    return has_digits and not re.search(r"\d", "".join(fields))


def columns_of(header: list[str], sample: list[list[str]]) -> tuple[int, int]:
    """The places of the user and the item. Where neither is named, they are the first two, unless that is in doubt."""
    names = names_of(header)
    is_numbered = len(sample) > 2 and all(fields[0] == str(number) for number, fields in enumerate(sample, 1))
    if names and is_numbered and len(sample[0]) > len(names):
        names = ["", *names]  # R numbers the lines, in a column that has no name.
    user, item = place_of(USERS, names), place_of(ITEMS, names)
    if user is not None and item is not None:
        return user, item
    remedy = "Call them `user` and `item` in a header, or give their numbers with --columns."
    if len(names) > 2 or set(names) & set(OTHERS):
        raise ValueError(f"The header {header} does not say which columns are the user and the item. {remedy}")
    columns = list(zip(*sample[1:] or sample))
    if len(columns) > 2 and any(all(map(TIME.fullmatch, column)) for column in columns[:2]):
        raise ValueError(f"Of the first two fields, {sample[0][:2]}, one looks like a time. {remedy}")
    return (1, 0) if user == 1 or item == 0 else (0, 1)


def in_order_of_time(rows: list[tuple[int, list[str]]], header: list[str]) -> list[tuple[int, list[str]]]:
    """By the column `timestamp`, `datetime` or `date`, if it holds numbers or ISO dates."""
    place = place_of(("timestamp", "datetime", "date"), names_of(header))
    for parse in () if place is None else (float, datetime.fromisoformat):
        with suppress(ValueError, TypeError, IndexError):
            return sorted(rows, key=lambda row: parse(row[1][place]))
    return rows


def pairs_of(rows: list[tuple[int, list[str]]], numbers: list[int] | None) -> Iterator[tuple[str, str]]:
    """The user and the item of each numbered line. A header may have a title above it, and may come again."""
    start = [fields for _, fields in rows[:1000]]
    top = next((place for place, fields in enumerate(start) if sum(map(bool, fields)) > 1), 0)
    header = start[top] if start and is_header(start[top], start[top + 1 :]) else []
    skipped = top + 1 if header else 0
    user, item = [number - 1 for number in numbers] if numbers else columns_of(header, start[skipped:])
    rows = [row for row in rows[skipped:] if row[1] != header]
    for line, fields in in_order_of_time(rows, header):
        if "item" in "".join(fields).lower() and {"user", "item"} <= set(names_of(fields)):
            raise ValueError(f"Line {line} is a header, but not the file's first: {fields}. Keep one, at the top.")
        if len(fields) <= max(user, item) or not (fields[user] and fields[item]):
            raise ValueError(
                f"Line {line} lacks a user or an item: {fields}. Give both, with one separator throughout."
            )
        yield fields[user], fields[item]


def read_histories(path: str, columns: list[int] | None = None) -> tuple[list[Tensor], int]:
    """Each user's items, numbered as they appear, and how many there are."""
    by_user: dict[str, list[str]] = {}
    for user, item in pairs_of(list(records(path)), columns):
        by_user.setdefault(user, []).append(item)
    numbers: dict[str, int] = {}
    kept = [items for items in by_user.values() if len(items) >= 3]
    histories = [torch.tensor([numbers.setdefault(item, len(numbers)) for item in items]) for items in kept]
    if not histories:
        raise ValueError("No user has three items. The first field of a line is the user, and the second the item.")
    if len(numbers) - max(len(set(items[:-1])) for items in kept) < TOP:
        raise ValueError(f"It has {len(numbers)} items, which leaves some user fewer than {TOP} to rank. Use more.")
    return histories, len(numbers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--columns", type=int, nargs=2, metavar=("USER", "ITEM"), help="their numbers, from 1")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=15, help="at most, since it stops after two without a gain")
    parser.add_argument("--batch-size", type=int, default=128, help="users, over all ranks")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bits", type=int, nargs="+", choices=[8, 4], default=[], help="also test it served in these")
    args = parser.parse_args()
    for name in ("ranks", "epochs", "batch_size", "width", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if 4 in args.bits and args.width % 2:
        parser.error("4 bits need an even --width.")
    if args.columns and (min(args.columns) < 1 or args.columns[0] == args.columns[1]):
        parser.error("--columns takes two different numbers, from 1.")
    try:
        histories, items = read_histories(args.data, args.columns)
    except UnicodeError as error:
        parser.error(f"{args.data} is not UTF-8 text ({error}). Save it as that.")
    except (OSError, EOFError, ValueError, csv.Error) as error:
        parser.error(f"{args.data}: {error}")
    training = [history[:-2] for history in histories if len(history) > 3]
    if args.ranks > min(args.batch_size, len(training)):
        parser.error("Each rank needs a user with four items or more in every batch. Use more data, or lower --ranks.")

    disable_possible_user_warnings()
    gpus = torch.cuda.device_count()
    devices = math.gcd(gpus, args.ranks)  # ranks share a GPU if there are too few
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cuda" if gpus else "cpu",
            devices=devices,
            strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices),
            max_epochs=args.epochs,
            callbacks=[ModelCheckpoint(folder, monitor="ndcg", mode="max"), EarlyStopping("ndcg", 0, 2, mode="max")],
            num_sanity_val_steps=0,
            logger=False,
        )
        torch.manual_seed(1000 * args.seed + trainer.global_rank)  # each rank has its own dropout
        model, at_once = SASRec(items, args.width, args.lr), 512 * args.ranks
        validation = Batches([history[:-1] for history in histories], at_once, trainer)
        trainer.fit(model, Batches(training, args.batch_size, trainer, args.seed), validation)
        test = partial(trainer.test, dataloaders=Batches(histories, at_once, trainer), verbose=False)
        results = {"": test(model, ckpt_path="best")}
        for bits in args.bits:
            with tempfile.TemporaryDirectory() as own:
                publish(model, published := trainer.strategy.broadcast(own), bits=bits)
                results[f"_{bits}_bits"] = test(load_published(SASRec(items, args.width, args.lr), published))
    if trainer.is_global_zero:
        print(f"\nOn the last item of {len(histories):,} users, among {items:,} items:")
        scores = {f"{kind}@{TOP}{name}": found[kind] for name, (found,) in results.items() for kind in ("hr", "ndcg")}
        print(" ".join(f"{name}={score:.4f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
