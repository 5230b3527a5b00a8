"""Train a recommender one day at a time, on raw ids that come and go.

Each DAY is a UTF-8 file with a user and an item on each line, as any text. Spaces, tabs, commas or semicolons separate
them, further fields are ignored, and a header such as `item_id,user_id` may name the two. For each day, the recipe
resumes the checkpoint in --folder, scores the day, trains on it, and writes the checkpoint and the vectors again.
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
from lightning.pytorch.utilities import disable_possible_user_warnings, rank_zero_only
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_sharedemb import KeyedEmbedding, RowWiseAdagrad, SharedEmbeddingStrategy

GROUP = 128
"""The pairs whose items are each other's negatives."""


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


def read_day(path: Path, separator: str | None = None) -> Tensor:
    """The keys of each line's user and item."""
    pairs, columns = [], (0, 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(file)
    separator = separator or separator_of(next(filter(str.strip, reversed(lines)), ""))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        if any("\n" in field for field in row):
            raise ValueError(f"A quote that ends on line {reader.line_num} spans several lines. Close or double it.")
        names = [field.strip() for field in row]
        header = [] if pairs else [re.sub(r"[\W_]*(id)?$", "", name.lower()) for name in names]
        if {"user", "item"} <= set(header):
            columns = header.index("user"), header.index("item")
        elif len(names) > max(columns) and all(names[column] for column in columns):
            pairs.append([key_of(names[column]) for column in columns])
        elif any(names):
            raise ValueError(
                f"Line {reader.line_num} lacks a user or an item. Give both, with one separator throughout."
            )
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
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    model = Matching(args.width, args.keep_days * args.steps_per_day, days)
    batches, last = Batches(pairs, args.steps_per_day, trainer), folder / "last.ckpt" if len(days) > 1 else None
    (scores,) = trainer.validate(model, batches, ckpt_path=last, verbose=False)
    trainer.fit(model, batches, ckpt_path=last)
    model.users.save_vectors(folder / "users.txt")
    model.items.save_vectors(folder / "items.txt")
    trainer.save_checkpoint(folder / "last.ckpt")  # last, so that a day that fails is trained again
    if trainer.is_global_zero:
        print(f"\n{days[-1]}, scored before training on it:")
        print(f"recall@10={scores['recall@10']:.3f} users={len(model.users)} items={len(model.items)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("days", nargs="*", type=Path, metavar="DAY", help="a file that was trained on is passed over")
    parser.add_argument("--folder", type=Path, help="for last.ckpt, users.txt and items.txt (default: keep nothing)")
    parser.add_argument(
        "--separator", choices=" \t,;", metavar="MARK", help="between fields (default: the first found)"
    )
    parser.add_argument("--keep-days", type=int, default=3, help="a key that is not seen for so long is forgotten")
    parser.add_argument("--steps-per-day", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=32)
    args = parser.parse_args()
    for name in ("keep_days", "steps_per_day", "ranks", "width"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    data = {} if args.days else {f"made-up day {day + 1}": make_up(day) for day in range(6)}
    for path in args.days:
        try:
            pairs = read_day(path, args.separator)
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
