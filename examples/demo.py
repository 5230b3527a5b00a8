"""Train a skip-gram model and a classifier on one shared table, split over 2 ranks.

The text is the docstrings of Python's standard library. The skip-gram model learns which words stand near each other,
and the classifier tells which of the largest packages a docstring comes from. Neither sees the held-out docstrings.
"""

import argparse
import ast
import os
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from lightning_sharedemb import JointModule, SharedEmbedding, SharedEmbeddingStrategy

WIDTH, WINDOW, NEGATIVES, PACKAGES = 64, 4, 5, 12
PAD = 0
SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class SkipGram(L.LightningModule):
    def __init__(self, words: SharedEmbedding, counts: Tensor) -> None:
        super().__init__()
        self.words = words
        self.contexts = SharedEmbedding(words.num_embeddings, WIDTH, init=nn.init.zeros_)
        self.register_buffer("noise", counts**0.75)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        word, context = batch
        negatives = torch.multinomial(self.noise, len(word) * NEGATIVES, replacement=True).view(-1, NEGATIVES)
        scores = (self.contexts(torch.column_stack([context, negatives])) * self.words(word)[:, None]).sum(-1)
        loss = (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.contexts.parameters(), lr=0.1)


class Classifier(L.LightningModule):
    def __init__(self, words: SharedEmbedding, classes: int) -> None:
        super().__init__()
        self.words = words
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, classes))
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.words.bag(ids))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        ids, labels = batch
        loss = F.cross_entropy(self(ids), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        ids, labels = batch
        self.accuracy.update(self(ids), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.head.parameters(), lr=0.01)


def docstrings(root: Path) -> Iterator[tuple[tuple[str, ...], str]]:
    """The words of each docstring under ``root``, with the name of its top-level package or module."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - SKIPPED)
        for path in (Path(folder, name) for name in sorted(files) if name.endswith(".py")):
            nodes = [ast.parse(path.read_bytes(), path)]
            for node in nodes:
                nodes += [child for child in node.body if isinstance(child, DOCUMENTED)]
                if len(words := re.findall("[a-z]{2,}", (ast.get_docstring(node, clean=False) or "").lower())) >= 3:
                    yield tuple(words), path.relative_to(root).parts[0].removesuffix(".py")


def pair_batches(texts: list[list[int]], counts: Tensor) -> DataLoader:
    """Shuffled batches of words and their near neighbours, with the most frequent words thinned out."""
    keep = (1e-3 * counts.sum() / counts).sqrt()
    ids = torch.tensor([word for text in texts for word in [*text, *[PAD] * WINDOW]])
    pairs = torch.cat([torch.column_stack([ids[:-gap], ids[gap:]]) for gap in range(1, WINDOW + 1)])
    pairs = torch.cat([pairs, pairs.flip(1)])
    pairs = pairs[(pairs != PAD).all(1) & (torch.rand(len(pairs)) < keep[pairs].prod(1))]
    batches = [tuple(batch.T.contiguous()) for batch in pairs[torch.randperm(len(pairs))].split(2048)]
    return DataLoader(batches, batch_size=None, shuffle=True)


def collate(examples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    texts, labels = zip(*examples)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=PAD), torch.tensor(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8, help="passes over the text (default: %(default)s)")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more.")
    L.seed_everything(0, verbose=False)  # every rank runs this script, and must make the same split
    disable_possible_user_warnings()

    root = Path(sysconfig.get_path("stdlib"))
    documents = list(dict(docstrings(root)).items())  # a repeated docstring counts once
    if len(documents) < 1000:
        parser.error(f"{root} holds only {len(documents)} docstrings. Use a Python that ships its .py files.")
    random.shuffle(documents)
    held_out, training = documents[: len(documents) // 5], documents[len(documents) // 5 :]
    packages = [name for name, _ in Counter(package for _, package in training).most_common(PACKAGES)]
    frequent = [item for item in Counter(word for text, _ in training for word in text).most_common() if item[1] >= 3]
    tokens = ["<pad>", *(word for word, _ in frequent)]
    counts = torch.tensor([0.0, *(count for _, count in frequent)])
    index = {word: row for row, word in enumerate(tokens)}

    def encode(text: tuple[str, ...]) -> list[int]:
        return [index[word] for word in text if word in index] or [PAD]

    def labelled(part: list[tuple[tuple[str, ...], str]]) -> list[tuple[Tensor, int]]:
        return [(torch.tensor(encode(text)[:100]), packages.index(name)) for text, name in part if name in packages]

    words = SharedEmbedding(
        len(tokens),
        WIDTH,
        padding_idx=PAD,
        init=partial(nn.init.uniform_, a=-0.5 / WIDTH, b=0.5 / WIDTH),
        optimizer=partial(torch.optim.Adagrad, lr=0.1),
    )
    model = JointModule({"skipgram": SkipGram(words, counts), "package": Classifier(words, len(packages))})

    devices = 2 if torch.cuda.device_count() >= 2 else 1
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=2 // devices),
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.print(f"Read {len(documents):,} docstrings of {sum(len(text) for text, _ in documents):,} words.")
    loaders = {
        "skipgram": pair_batches([encode(text) for text, _ in training], counts),
        "package": DataLoader(labelled(training), batch_size=32, shuffle=True, collate_fn=collate),
    }
    trainer.fit(model, loaders)

    test = labelled(held_out)
    (scores,) = trainer.test(model, {"package": DataLoader(test, batch_size=256, collate_fn=collate)}, verbose=False)
    queries = [word for word in ("file", "socket", "thread", "integer", "error", "widget") if word in index]
    _, neighbours = words.nearest(torch.tensor([index[word] for word in queries]), k=7)

    if trainer.is_global_zero:
        baseline = sum(label == 0 for _, label in test) / len(test)
        print(f"\nWhich of {len(packages)} packages is a docstring from? On {len(test)} held-out docstrings:")
        print(f"  accuracy {scores['package/accuracy']:.1%}, majority-class baseline {baseline:.1%} ({packages[0]})")
        print("\nNearest neighbours in the shared table:")
        for word, rows in zip(queries, neighbours.tolist()):
            print(f"  {word:<8}", ", ".join(tokens[row] for row in rows[1:]))


if __name__ == "__main__":
    main()
