"""Train a recommender one day at a time, on raw ids that come and go.

Each DAY is a UTF-8 file with a user and an item on each line, as any text. Spaces, tabs, commas or semicolons separate
them, and further fields are ignored. The two are the first, unless a header such as `item_id,user_id` or --columns says
otherwise. For each day, the recipe resumes the checkpoint in --folder, scores the day, trains on it, publishes what
has changed for `serve_daily.py`, and writes the checkpoint and the vectors again. The tables' figures go to logs/.
Without DAY, six days are made up, so the scores show only that the model learns.
"""

import argparse
import csv
import hashlib
import math
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import disable_possible_user_warnings, rank_zero_only
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_sharedemb import KeyedEmbedding, RowWiseAdagrad, SharedEmbeddingStrategy, TableMonitor, publish

GROUP = 128
"""The pairs whose items are each other's negatives."""
USERS = ("user", "uid", "username", "customer", "reviewer", "visitor", "member", "client")
ITEMS = ("item", "iid", "product", "movie", "asin", "sku", "article", "book", "song", "track")
OTHERS = ("timestamp", "time", "date", "datetime", "ts", "day", "rating", "score")
"""What a header may call a column, also with an `id` after it."""
TIME = re.compile(r"1\d{9}(\d{3})?(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")


def key_of(name: str) -> int:
    """The same in every process, which Python's own `hash` is not. Use it when you serve the vectors too."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little", signed=True)


class Matching(L.LightningModule):
    """A user's vector should score their item above the other items of its group."""

    def __init__(self, width: int, evict_after: int, days: list[str]) -> None:
        super().__init__()
        table = partial(KeyedEmbedding, width, init_std=0.1, admit_after=1, evict_after=evict_after)
        self.users, self.items = table(), table()
        self.days, self.recall = days, MeanMetric()

    def forward(self, pairs: Tensor) -> list[Tensor]:
        users, items = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        return [some @ theirs.T for some, theirs in zip(users.split(GROUP), items.split(GROUP))]

    def training_step(self, pairs: Tensor, batch_idx: int) -> Tensor | None:
        losses = [-F.log_softmax(scores, 1).diagonal() for scores in self(pairs)]
        return torch.cat(losses).mean() if len(pairs) else None

    def validation_step(self, pairs: Tensor, batch_idx: int) -> None:
        for scores in self(pairs):
            self.recall.update(((scores > scores.diagonal()[:, None]).sum(1) < 10).float())
        self.log("recall@10", self.recall, batch_size=len(pairs))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return RowWiseAdagrad(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["days"] = self.days


class Batches:
    """This rank's share of a day, in a fixed number of steps, so that steps can count days."""

    def __init__(self, pairs: Tensor, steps: int, trainer: L.Trainer) -> None:
        self.batches, self.trainer = pairs.tensor_split(steps), trainer

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (pairs[self.trainer.global_rank :: self.trainer.world_size] for pairs in self.batches)


def separator_of(line: str) -> str:
    """The first tab, comma or semicolon outside quotes, or else a space."""
    first_field, mark = re.match(r'((?:"[^"]*"|[^\t,;])*)(.?)', line.strip()).groups()
    if mark in (",", ";") and len(re.sub(r'"[^"]*"', "", first_field).split()) > 1:
        raise ValueError(
            f"In {line.strip()!r}, spaces or {mark!r} might separate the fields. Say which with --separator."
        )
    return mark or " "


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


def pairs_of(rows: list[tuple[int, list[str]]], numbers: list[int] | None) -> Iterator[tuple[str, str]]:
    """The user and the item of each numbered line. A header may have a title above it, and may come again."""
    start = [fields for _, fields in rows[:1000]]
    top = next((place for place, fields in enumerate(start) if sum(map(bool, fields)) > 1), 0)
    header = start[top] if start and is_header(start[top], start[top + 1 :]) else []
    skipped = top + 1 if header else 0
    user, item = [number - 1 for number in numbers] if numbers else columns_of(header, start[skipped:])
    rows = [row for row in rows[skipped:] if row[1] != header]
    for line, fields in rows:
        if "item" in "".join(fields).lower() and {"user", "item"} <= set(names_of(fields)):
            raise ValueError(f"Line {line} is a header, but not the file's first: {fields}. Keep one, at the top.")
        if len(fields) <= max(user, item) or not (fields[user] and fields[item]):
            raise ValueError(
                f"Line {line} lacks a user or an item: {fields}. Give both, with one separator throughout."
            )
        yield fields[user], fields[item]


def read_day(path: Path, separator: str | None = None, columns: list[int] | None = None) -> Tensor:
    """The keys of each line's user and item."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(file)
    separator = separator or separator_of(next(filter(str.strip, reversed(lines)), ""))
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), []
    for row in reader:
        if any("\n" in field for field in row):
            raise ValueError(f"A quote that ends on line {reader.line_num} spans several lines. Close or double it.")
        fields = [field.strip() for field in row]
        if separator == " " and not rows and fields[:1] == ["#"]:  # as NumPy starts a header
            fields = fields[1:]
        if any(fields):
            rows.append((reader.line_num, fields))
    pairs = [[key_of(user), key_of(item)] for user, item in pairs_of(rows, columns)]
    if not pairs:
        raise ValueError("It holds no pairs.")
    return torch.tensor(pairs)


def make_up(day: int) -> Tensor:
    """Each day, a fifth of the users and items leave and as many arrive. A user picks items of one of 20 kinds."""
    draw = partial(torch.randint, size=(40_000,), generator=torch.Generator().manual_seed(day))
    users = 400 * day + draw(2000)
    items = (10 * day + draw(50)) * 20 + users % 20
    return torch.tensor([[key_of(f"user-{u}"), key_of(f"item-{i}")] for u, i in zip(users.tolist(), items.tolist())])


def train_on(pairs: Tensor, days: list[str], folder: Path, args: argparse.Namespace) -> None:
    """The last of ``days`` is today. Nothing of the earlier ones is in memory, as in a job that starts each night."""
    gpus = torch.cuda.device_count()
    devices = math.gcd(gpus, args.ranks)  # ranks share a GPU if there are too few
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices),
        max_epochs=len(days),  # each day is one more epoch
        callbacks=[TableMonitor()],
        logger=CSVLogger(folder, "logs", version=f"day_{len(days)}"),
        log_every_n_steps=math.ceil(args.steps_per_day / 10),
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    model = Matching(args.width, args.keep_days * args.steps_per_day, days)
    batches, last = Batches(pairs, args.steps_per_day, trainer), folder / "last.ckpt" if len(days) > 1 else None
    (scores,) = trainer.validate(model, batches, ckpt_path=last, verbose=False)
    trainer.fit(model, batches, ckpt_path=last)
    model.users.save_vectors(folder / "users.txt")
    model.items.save_vectors(folder / "items.txt")
    publish(model, folder / "published", bits=None if args.bits == 32 else args.bits)
    trainer.save_checkpoint(folder / "last.ckpt")  # last, so that a day that fails is trained again
    if trainer.is_global_zero:
        print(f"\n{days[-1]}, scored before training on it:")
        print(f"recall@10={scores['recall@10']:.3f} users={len(model.users)} items={len(model.items)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("days", nargs="*", type=Path, metavar="DAY", help="a file that was trained on is passed over")
    parser.add_argument(
        "--folder", type=Path, help="for last.ckpt, published/, logs/ and the vectors (default: keep nothing)"
    )
    parser.add_argument(
        "--separator", choices=" \t,;", metavar="MARK", help="between fields (default: the first found)"
    )
    parser.add_argument("--columns", type=int, nargs=2, metavar=("USER", "ITEM"), help="their numbers, from 1")
    parser.add_argument("--keep-days", type=int, default=3, help="a key that is not seen for so long is forgotten")
    parser.add_argument("--steps-per-day", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--bits", type=int, choices=[32, 8, 4], default=8, help="of the published rows")
    args = parser.parse_args()
    for name in ("keep_days", "steps_per_day", "ranks", "width"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    if args.bits == 4 and args.width % 2:
        parser.error("4 bits need an even --width.")
    if args.columns and (min(args.columns) < 1 or args.columns[0] == args.columns[1]):
        parser.error("--columns takes two different numbers, from 1.")
    data = {} if args.days else {f"made-up day {day + 1}": make_up(day) for day in range(6)}
    for path in args.days:
        try:
            pairs = read_day(path, args.separator, args.columns)
        except UnicodeError as error:
            parser.error(f"{path} is not UTF-8 text ({error}). Save it as that.")
        except csv.Error as error:
            parser.error(f"{path} has a stray or open quote ({error}). Close or double it.")
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
        data[f"{hashlib.blake2b(pairs.numpy().tobytes(), digest_size=4).hexdigest()} {path.name}"] = pairs

    disable_possible_user_warnings()
    L.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as temporary:
        folder, days = args.folder or Path(temporary), []
        if (folder / "last.ckpt").exists():
            days = torch.load(folder / "last.ckpt", map_location="meta", weights_only=True)["days"]
        for name, pairs in data.items():
            if name in days:
                rank_zero_only(print)(f"{name} was trained on before.")
            else:
                days = [*days, name]
                train_on(pairs, days, folder, args)


if __name__ == "__main__":
    main()
