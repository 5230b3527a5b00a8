"""Train two sentence classifiers, for polarity and for subjectivity, that share one word table and nothing else.

The models are Yoon Kim's CNN (EMNLP 2014). The data are Bo Pang and Lillian Lee's sentence polarity dataset v1.0 and
subjectivity dataset v1.0, from https://www.cs.cornell.edu/people/pabo/movie-review-data/. Unpack both into one folder.
"""

import argparse
import re
import tempfile
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy

from lightning_sharedemb import JointModule, SharedEmbedding, SharedEmbeddingStrategy

FILES = {
    "polarity": ("rt-polarity.neg", "rt-polarity.pos"),
    "subjectivity": ("plot.tok.gt9.5000", "quote.tok.gt9.5000"),
}
PAD, SPANS, FILTERS, BATCH = 0, (3, 4, 5), 100, 64
Parts = dict[str, list[tuple[list[str], int]]]  # the words and label of each sentence in "train", "val" and "test"


class SentenceCNN(L.LightningModule):
    def __init__(self, words: SharedEmbedding, index: dict[str, int], parts: Parts) -> None:
        super().__init__()
        self.words = words
        self.convolutions = nn.ModuleList(nn.Conv1d(words.embedding_dim, FILTERS, span) for span in SPANS)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(FILTERS * len(SPANS), 1))
        self.val_accuracy, self.test_accuracy = BinaryAccuracy(), BinaryAccuracy()
        self.examples = {
            part: [(torch.tensor([index.get(word, PAD) for word in text]), label) for text, label in sentences]
            for part, sentences in parts.items()
        }

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.dropout(self.words(ids), 0.5, self.training).transpose(1, 2)
        return self.head(torch.cat([layer(rows).max(2).values.relu() for layer in self.convolutions], 1)).squeeze(1)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        ids, labels = batch
        return F.binary_cross_entropy_with_logits(self(ids), labels.float())

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        ids, labels = batch
        self.val_accuracy.update(self(ids).sigmoid(), labels)
        self.log("val", self.val_accuracy, prog_bar=True)

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        ids, labels = batch
        self.test_accuracy.update(self(ids).sigmoid(), labels)
        self.log("test", self.test_accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([*self.convolutions.parameters(), *self.head.parameters()], lr=1e-3)

    def loader(self, part: str) -> DataLoader:
        """The ranks of this model share each batch, so placement does not change its size."""
        ranks = self.trainer.distributed_sampler_kwargs["num_replicas"]
        return DataLoader(self.examples[part], max(BATCH // ranks, 1), shuffle=part == "train", collate_fn=collate)

    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def test_dataloader(self) -> DataLoader:
        return self.loader("test")


class MeanAccuracy(L.Callback):
    """One score for both tasks, so that one checkpoint, with one table, is tested on both."""

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            scores = trainer.callback_metrics
            scores["mean"] = sum(scores[f"{task}/val"] for task in FILES) / len(FILES)


def collate(examples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    texts, labels = zip(*examples)
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=PAD)
    return F.pad(ids, (max(SPANS), max(SPANS)), value=PAD), torch.tensor(labels)


def read_sentences(path: Path) -> list[list[str]]:
    """The words of each line. Keeping only ASCII reads the ISO-8859-1 originals and UTF-8 copies of them alike."""
    text = path.read_text(encoding="ascii", errors="ignore").lower()
    if "\0" in text:
        raise ValueError(f"{path} is not plain text. Unpack it, or save it as UTF-8.")
    return [words for line in text.split("\n") if (words := re.findall(r"[a-z0-9']+|[^\s]", line))]


def read_task(folder: Path, task: str) -> Parts:
    """Split 80/10/10 by a sentence's text. Thousands stand in both tasks, and each is held out of both or neither."""
    parts: Parts = {"train": [], "val": [], "test": []}
    for label, name in enumerate(FILES[task]):
        if len(paths := sorted(folder.rglob(name))) != 1:
            raise ValueError(f"{folder} holds {len(paths)} files named {name}. Unpack each dataset there, once.")
        if not (sentences := read_sentences(paths[0])):
            raise ValueError(f"{paths[0]} is empty. Download it again.")
        for words in sentences:
            tenth = zlib.crc32(re.sub("[^a-z0-9]", "", "".join(words))[:30].encode()) % 10
            parts[{0: "test", 1: "val"}.get(tenth, "train")].append((words, label))
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds the four files, at any depth")
    parser.add_argument("--placement", action="store_true", help="run each model on its own half of the ranks")
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=8, help="validation picks one (default: %(default)s)")
    args = parser.parse_args()
    if args.epochs < 1 or args.ranks < 1 + args.placement:
        parser.error("--epochs and --ranks must be 1 or more, and --placement needs 2 ranks or more.")
    try:
        tasks = {task: read_task(args.data, task) for task in FILES}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if any(len(part) < args.ranks for parts in tasks.values() for part in parts.values()):
        parser.error(f"{args.data} holds too few sentences to split over {args.ranks} ranks. Use the whole files.")
    L.seed_everything(0, verbose=False)
    disable_possible_user_warnings()

    counts = Counter(word for parts in tasks.values() for text, _ in parts["train"] for word in text)
    index = {word: row for row, (word, _) in enumerate(counts.most_common(), start=PAD + 1)}
    words = SharedEmbedding(
        len(index) + 1,
        128,
        padding_idx=PAD,
        sparse=True,
        init=partial(nn.init.uniform_, a=-0.1, b=0.1),
        optimizer=partial(torch.optim.SparseAdam, lr=1e-3),
    )
    model = JointModule({task: SentenceCNN(words, index, parts) for task, parts in tasks.items()})

    ranks, half = list(range(args.ranks)), args.ranks // 2
    placement = {"polarity": ranks[:half], "subjectivity": ranks[half:]} if args.placement else None
    devices = max(n for n in range(1, (torch.cuda.device_count() or 1) + 1) if args.ranks % n == 0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=devices,
            strategy=SharedEmbeddingStrategy(placement=placement, processes_per_device=args.ranks // devices),
            callbacks=[MeanAccuracy(), ModelCheckpoint(folder, monitor="mean", mode="max", save_weights_only=True)],
            max_epochs=args.epochs,
            logger=False,
        )
        trainer.fit(model)
        (scores,) = trainer.test(model, ckpt_path="best", verbose=False)
    if trainer.is_global_zero:
        print(f"\nBest mean validation accuracy: {trainer.checkpoint_callback.best_model_score:.1%}. Test accuracy:")
        print(*(f"{task}={100 * scores[f'{task}/test']:.1f}" for task in FILES))


if __name__ == "__main__":
    main()
