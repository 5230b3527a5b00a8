"""Predict each user's next item with SASRec, whose output layer is the sharded item table itself.

DATA has a user and an item on each line, and each user's lines are in the order of time. Spaces, tabs, commas or
semicolons separate the fields, and further ones are ignored. A header may name a `user` and an `item` column. The file
is UTF-8, and may be compressed.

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
from functools import partial

import fsspec
import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MeanMetric

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

PAD, TOP, POSITIONS, BLOCKS, DROPOUT = -1, 10, 50, 2, 0.1
start = partial(nn.init.normal_, std=0.02)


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


def records(path: str) -> Iterator[tuple[int, list[str], str]]:
    """The fields of each line that has any, with its number and the separator, the first that most lines have."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", newline="", expand=False) as file:
        lines = list(file)
    sample = list(itertools.islice(filter(str.strip, lines), 1000))
    separator = next((mark for mark in "\t;," if 2 * sum(mark in line for line in sample) > len(sample)), " ")
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL  # text between tabs has stray quotes
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    for row in reader:
        if any(fields := [field.strip() for field in row]):
            yield reader.line_num, fields, separator


def named_columns(fields: list[str], separator: str) -> tuple[int, int] | None:
    """The places of the user and the item, if the fields are a header that names both."""
    if fields[0] == "#" and separator == " ":  # as NumPy writes it. In a spreadsheet, that would name a column.
        fields = fields[1:]
    names = [re.sub(r"^\W+|[\W_]*(id)?$", "", field.lower()) for field in fields]
    return (names.index("user"), names.index("item")) if {"user", "item"} <= set(names) else None


def read_histories(path: str) -> tuple[list[Tensor], int]:
    """Each user's items, numbered as they appear, and how many there are.

    A header with other names needs no care: it reads as a user with one item, who is left out.
    """
    by_user: dict[str, list[str]] = {}
    columns = 0, 1
    for line, fields, separator in records(path):
        if named := named_columns(fields, separator):
            columns = named
        elif len(fields) > max(columns) and all(fields[column] for column in columns):
            by_user.setdefault(fields[columns[0]], []).append(fields[columns[1]])
        else:
            raise ValueError(
                f"Line {line} lacks a user or an item: {fields}. Give both, with one separator throughout."
            )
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
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=15, help="at most, since it stops after two without a gain")
    parser.add_argument("--batch-size", type=int, default=128, help="users, over all ranks")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in ("ranks", "epochs", "batch_size", "width", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    try:
        histories, items = read_histories(args.data)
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
        (scores,) = trainer.test(model, Batches(histories, at_once, trainer), ckpt_path="best", verbose=False)
    if trainer.is_global_zero:
        print(f"\nOn the last item of {len(histories):,} users, among {items:,} items:")
        print(f"hr@{TOP}={scores['hr']:.4f} ndcg@{TOP}={scores['ndcg']:.4f}")


if __name__ == "__main__":
    main()
