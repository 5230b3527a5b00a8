"""Run four processes on one device without all_reduce: first with the package's sync, then with a function of your own.

Both runs are compared with a plain loop in one process, on the four ranks' batches joined. The data are synthetic.
"""

import argparse
import copy

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from lightning_sharedemb import SharedEmbeddingStrategy

BATCH = 32  # per rank


class Classifier(L.LightningModule):
    """Nothing here knows of ranks: the strategy shards the sparse table, and hands it back whole."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.EmbeddingBag(1000, 32, sparse=True), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 2)
        )

    def training_step(self, ids: Tensor, batch_idx: int) -> Tensor:
        return F.cross_entropy(self.layers(ids), ids[:, 0] % 2)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def average_on_first_rank(flat: Tensor, group: dist.ProcessGroup) -> None:
    """A ``gradient_sync`` replaces a flat bucket of dense gradients, in place, by its average over ``group``."""
    total = flat.cpu()
    dist.reduce(total, group=group, group_dst=0)
    dist.broadcast(total, group=group, group_src=0)
    flat.copy_(total / group.size())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4, help="on the one device (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="in each run (default: %(default)s)")
    args = parser.parse_args()
    if args.processes < 1 or args.steps < 1:
        parser.error("--processes and --steps must be 1 or more.")
    L.seed_everything(0, verbose=False)
    disable_possible_user_warnings()
    ids = torch.randint(1000, (args.steps * args.processes * BATCH, 4))
    first = Classifier()

    trained = {}
    for name, sync in (("built_in", None), ("own", average_on_first_rank)):
        trainer = L.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            strategy=SharedEmbeddingStrategy(processes_per_device=args.processes, gradient_sync=sync),
            max_epochs=1,
            use_distributed_sampler=False,  # it would shuffle, and the plain loop must see the same batches
            logger=False,
            enable_checkpointing=False,
        )
        trained[name] = copy.deepcopy(first)
        trainer.fit(trained[name], DataLoader(ids[trainer.global_rank :: args.processes], BATCH))

    if trainer.is_global_zero:
        optimizer = first.configure_optimizers()
        for step, batch in enumerate(ids.split(args.processes * BATCH)):
            optimizer.zero_grad()
            first.training_step(batch, step).backward()
            optimizer.step()
        plain = parameters_to_vector(first.parameters())
        gaps = {name: parameters_to_vector(model.parameters()).cpu() - plain for name, model in trained.items()}
        print(f"\nLargest difference in any parameter between {args.processes} processes and one:")
        print(*(f"{name}={gap.abs().max():.1e}" for name, gap in gaps.items()))


if __name__ == "__main__":
    main()
