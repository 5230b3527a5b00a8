"""Train two sentence classifiers on one table of word vectors, in a plain loop under Lightning Fabric.

It reads the data of sentence_tasks.py. Start it with python or torchrun.
"""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sentence_tasks import FILES, PAD, collate, read_task
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.fabric import SharedEmbeddingStrategy


class Classifier(nn.Module):
    def __init__(self, words: SharedEmbedding) -> None:
        super().__init__()
        self.words = words
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(words.embedding_dim, 1))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.words.bag(ids, mode="mean")).squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds the four files, at any depth")
    parser.add_argument("--ranks", type=int, default=2, help="processes on the CPU (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=4, help="(default: %(default)s)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for a checkpoint of both models")
    args = parser.parse_args()
    try:
        tasks = {task: read_task(args.data, task) for task in FILES}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    fabric = L.Fabric(accelerator="cpu", devices=args.ranks, strategy=SharedEmbeddingStrategy())
    fabric.launch()
    fabric.seed_everything(0, verbose=False)

    counts = Counter(word for parts in tasks.values() for text, _ in parts["train"] for word in text)
    index = {word: row for row, (word, _) in enumerate(counts.most_common(), start=PAD + 1)}
    words = SharedEmbedding(len(index) + 1, 64, PAD, sparse=True, init=partial(nn.init.normal_, std=0.01))
    models, optimizers, loaders = {}, [], {}
    for task, parts in tasks.items():
        model = Classifier(words)
        models[task], optimizer = fabric.setup(model, torch.optim.Adam(model.head.parameters(), lr=3e-3))
        optimizers.append(optimizer)
        for part in ("train", "test"):
            samples = [(torch.tensor([index.get(word, PAD) for word in text]), label) for text, label in parts[part]]
            loader = DataLoader(samples, max(64 // args.ranks, 1), shuffle=part == "train", collate_fn=collate)
            loaders[task, part] = fabric.setup_dataloaders(loader)
    optimizers.append(fabric.setup_optimizers(torch.optim.SparseAdam(words.parameters(), lr=3e-3)))

    for _ in range(args.epochs):
        for batches in zip(*(loaders[task, "train"] for task in tasks)):  # until the smaller task has ended
            pairs = zip(models.values(), batches)
            fabric.backward(sum(F.binary_cross_entropy_with_logits(net(ids), y.float()) for net, (ids, y) in pairs))
            for optimizer in optimizers:  # The table steps once, on the gradients of both models.
                optimizer.step()
                optimizer.zero_grad()

    scores = []
    for task, model in models.items():
        with torch.no_grad():
            right = sum(((model.eval()(ids) > 0) == labels).sum() for ids, labels in loaders[task, "test"])
        scores.append(f"{task}={100 * fabric.all_reduce(right, reduce_op='sum') / len(tasks[task]['test']):.1f}")
    fabric.print("Test accuracy:", " ".join(scores), sep="\n")
    if args.save:
        fabric.save(args.save, models)


if __name__ == "__main__":
    main()
