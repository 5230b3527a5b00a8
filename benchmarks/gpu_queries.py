"""`cross_entropy` and `nearest` on one GPU, beside plain torch, and beside Liger's fused loss wherever it is installed.

The output layer is timed in whole Trainer steps, with SGD on the table and on the samples. Contenders must give the
same losses and the same scores. A second pass takes the time that the GPU is busy, its launches and its memory.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import harness
import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

CONTENDERS = ["torch", *["Liger"] * (importlib.util.find_spec("liger_kernel") is not None), "ours"]
STEPS = 5
K = 10
QUERIES_AT_ONCE = 256
"""Plain torch's scores for so many take 10 GB."""


class Layer(NamedTuple):
    rows: int
    width: int
    samples: int


LAYERS = [Layer(1_000_000, 64, 4096), Layer(128_000, 2048, 8192)]
SEARCH = Layer(10_000_000, 64, 1024)


class Model(L.LightningModule):
    def __init__(self, contender: str, layer: Layer) -> None:
        super().__init__()
        torch.manual_seed(0)
        rows = torch.randn(layer.rows, layer.width, device="cuda") / layer.width**0.5
        self.table = (SharedEmbedding if contender == "ours" else nn.Embedding).from_pretrained(rows, freeze=False)
        self.hidden = nn.Parameter(torch.randn(layer.samples, layer.width, device="cuda"))
        self.contender = contender

    def training_step(self, targets: Tensor, index: int) -> Tensor:
        if self.contender == "ours":
            loss = self.table.cross_entropy(self.hidden, targets)
        elif self.contender == "Liger":
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            loss = LigerFusedLinearCrossEntropyLoss()(self.table.weight, self.hidden, targets)
        else:
            loss = F.cross_entropy(F.linear(self.hidden, self.table.weight), targets)
        self.loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=10)


def fit(contender: str, layer: Layer, precision: str, span: harness.Span) -> float:
    """The last loss."""
    model = Model(contender, layer)
    batches = [torch.randint(layer.rows, (layer.samples,), device="cuda")] * STEPS
    strategy: Any = SharedEmbeddingStrategy() if contender == "ours" else "auto"
    harness.fit_within(span, model, batches, accelerator="cuda", strategy=strategy, precision=precision)
    return float(model.loss)


def time_layer(layer: Layer, precision: str, rounds: int) -> list[str]:
    """Returns the contenders that fit the GPU."""
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        losses = []
        for name in CONTENDERS:
            with suppress(torch.OutOfMemoryError):
                losses.append(fit(name, layer, precision, span := harness.Span(2, STEPS - 1)))
                times.setdefault(name, []).append(span.milliseconds)
        torch.testing.assert_close(losses, [losses[-1]] * len(losses), rtol=2e-2, atol=0)
    report(f"cross_entropy, {layer}, {precision}", times)
    return list(times)


def by_product(rows: Tensor, queries: Tensor) -> Tensor:
    return torch.cat([(some @ rows.T).topk(K).values for some in queries.split(QUERIES_AT_ONCE)])


def searches() -> dict[str, Callable[[], Tensor]]:
    rows, queries = (torch.randn(count, SEARCH.width, device="cuda") for count in (SEARCH.rows, SEARCH.samples))
    table = SharedEmbedding.from_pretrained(rows)
    return {"torch": partial(by_product, rows, queries), "ours": lambda: table.nearest(queries, K, metric="dot")[0]}


def within(span: harness.Span, search: Callable[[], Tensor]) -> harness.Span:
    torch.cuda.synchronize()
    span.start()
    search()
    torch.cuda.synchronize()
    span.stop()
    return span


def time_search(rounds: int) -> None:
    contenders = searches()
    torch.testing.assert_close(contenders["ours"](), contenders["torch"](), rtol=1e-4, atol=0)
    times = {
        name: [within(harness.Span(0, 1), each).milliseconds for _ in range(rounds)]
        for name, each in contenders.items()
    }
    report(f"nearest, {SEARCH}, k={K}", times)


def report(title: str, times: dict[str, list[float]]) -> None:
    print(title)
    for name, found in times.items():
        ratio = statistics.median(found) / statistics.median(times["ours"])
        print(f"  {name:<8}{harness.spread(found):<32}{ratio:6.2f}x our time", flush=True)


def main(precision: str, rounds: int) -> None:
    print(f"Milliseconds on {harness.hardware('cuda')}")
    fitting = [time_layer(layer, precision, rounds) for layer in LAYERS]
    time_search(rounds)
    print("The GPU's part")
    for layer, names in zip(LAYERS, fitting):
        print(f"cross_entropy, {layer}")
        for name in names:
            fit(name, layer, precision, span := harness.DeviceSpan(STEPS - 2, STEPS - 1))
            print(f"  {name:<8}{span}", flush=True)
    print("nearest, besides the table")
    for name, search in searches().items():
        print(f"  {name:<8}{within(harness.DeviceSpan(0, 1), search)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=["bf16-mixed", "bf16-true", "32-true"], default="bf16-mixed")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    harness.launch(main, 1, arguments.precision, arguments.rounds, seconds=500)
