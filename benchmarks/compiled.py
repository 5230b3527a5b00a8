"""Whole Trainer steps of the click recipe's model on 2 ranks, as it is and with its forward pass in one compiled graph.

The two take turns within each round, and must reach the same predictions.
"""

import argparse
import statistics
import sys
from pathlib import Path

import harness
import torch

from lightning_sharedemb import SharedEmbeddingStrategy

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import dlrm

RANKS, STEPS = 2, 60


def fit(clicks: dlrm.Clicks, transport: str, is_compiled: bool) -> tuple[float, torch.Tensor]:
    """The median step in milliseconds, and some predictions after the last."""
    torch.manual_seed(0)
    model = dlrm.DLRM((clicks.ids.amax(0) + 1).tolist(), width=16, lr=0.03)
    model.configure_optimizers = lambda: torch.optim.Adagrad(model.parameters(), lr=0.03, eps=1e-2)
    if is_compiled:
        model.compile(fullgraph=True)
    own = [part[harness.rank() :: RANKS].contiguous().chunk(STEPS) for part in clicks]
    batches = list(map(dlrm.Clicks, *own))
    milliseconds = harness.time_steps(
        model, batches, devices=RANKS, strategy=SharedEmbeddingStrategy(transport=transport)
    )
    with torch.no_grad():
        predictions = model.forward(batches[0].counts, batches[0].ids)
    harness.barrier()
    return milliseconds, predictions


def main(rounds: int, batch_sizes: list[int]) -> None:
    for batch_size in batch_sizes:
        clicks = dlrm.make_up(batch_size * STEPS)
        torch.compiler.reset()
        for transport in harness.TRANSPORTS:
            plain, compiled = [], []
            for _ in range(rounds):
                (one, expected), (other, found) = fit(clicks, transport, False), fit(clicks, transport, True)
                torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)
                plain.append(one)
                compiled.append(other)
            if harness.rank() == 0:
                ratio = statistics.median(other / one for one, other in zip(plain, compiled))
                times = f"{harness.spread(plain)} ms, compiled {harness.spread(compiled)} ms"
                print(f"{batch_size} samples, {transport}: {times}, {ratio:.2f} times the time", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[512, 8192], help="over all ranks")
    arguments = parser.parse_args()
    print(harness.hardware())
    harness.launch(main, RANKS, arguments.rounds, arguments.batch_sizes, seconds=900)
