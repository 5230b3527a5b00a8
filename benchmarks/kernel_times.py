"""Time each kernel, and their chain beside torch's sparse embedding with Adagrad, in one process.

    python benchmarks/kernel_times.py [--device cuda] [--ids 3600] [--width 16] [--threads 2] [--16-bit]

Times are medians of wall-clock time, so they include Python and, on a GPU, launches. Batches rotate, so that rows don't
stay in the cache. "GB/s" counts the bytes that a kernel must read and write, a repeated row only once, and "of copy"
compares that with a large `Tensor.copy_`, counted likewise.
`--16-bit` instead compares rows that are stored in float32, bfloat16 and float16, taking turns.
On a CPU, a million ids take minutes, most of them torch's.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.kernels.arguments import Bags, Check, Formula, IdRange, Rates, Rounding, Target, Term
from lightning_sharedemb.kernels.rounding import salt

BATCHES = 8
BAG = 8
OWNERS = 2
LR, EPS = 0.01, 1e-10
RATES = Rates(LR, eps=EPS, rate1=0.1, rate2=0.001)


class Batch:
    """Ids, and the inputs that the later kernels would get for them."""

    def __init__(self, n: int, rows: int, zipf: bool, device: torch.device) -> None:
        if zipf:  # Log-uniform ranks follow Zipf's law. The prime scatters the frequent ones over the table.
            ids = ((rows ** torch.rand(n, dtype=torch.float64)).long() - 1) * 7919 % rows
        else:
            ids = torch.randint(rows, (n,))
        self.ids = ids.to(device)
        found, self.inverse, counts = kernels.unique(self.ids, 1)
        self.count = int(counts)
        self.rows = found[: self.count]


def timer(step: Callable[[int], object], device: torch.device) -> Callable[[], float]:
    """Warm `step` up, and return a function that gives its seconds per call over one round of the batches."""

    def one_round() -> float:
        start = time.perf_counter()
        for batch in range(BATCHES):
            step(batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / BATCHES

    one_round()
    return one_round


def median(step: Callable[[int], object], device: torch.device, rounds: int) -> float:
    one_round = timer(step, device)
    return statistics.median(one_round() for _ in range(rounds))


def filled(shape: tuple[int, ...], device: torch.device, value: float = 0.0) -> Tensor:
    return buffers.allocate(shape, torch.float32, device).fill_(value)


def copy_bandwidth(device: torch.device) -> float:
    source, target = filled((1 << 26,), device), filled((1 << 26,), device)
    return 2 * source.nbytes / median(lambda _: target.copy_(source), device, 3)


def time_kernels(batches: list[Batch], grad: Tensor, rows: int, bandwidth: float, rounds: int) -> None:
    (n, width), device = grad.shape, grad.device
    table, first, second = (filled((rows, width), device, 1.0) for _ in range(3))
    row_sums, sums = filled((rows,), device), filled((n, width), device)
    bags, count = Bags(n // BAG, None, None, True), statistics.mean(batch.count for batch in batches)
    ranges, check = (IdRange(1, rows, 0, -1),), Check(torch.zeros(3, dtype=torch.int64, device=device), 1)
    pooling = kernels.pool(table, batches[0].ids, bags)[1]

    def report(name: str, rows_moved: float, ids_moved: float, kernel: Callable[[Batch], object]) -> None:
        seconds = median(lambda i: kernel(batches[i]), device, rounds)
        speed = (rows_moved * width * 4 + ids_moved * 8) / seconds
        print(f"  {name:<18}{seconds * 1e3:9.3f} ms{speed / 1e9:8.1f} GB/s{speed / bandwidth:6.0%} of copy")

    def update(formula: Formula, *state: Tensor) -> Callable[[Batch], object]:
        return lambda b: kernels.update(
            formula, b.rows, grad[: b.count], [(Target(0, table, state), RATES)], check.record
        )

    of_rows, of_bags = [Term(n, grad, 0.5)], [Term(n, grad[: bags.number], 0.5, pooling)]
    report("locate", 0, 2 * n, lambda b: kernels.locate(b.ids, ranges, check))
    report("unique", 0, 2 * n + count, lambda b: kernels.unique(b.ids, OWNERS))
    report("look_up", count + n, 2 * n, lambda b: kernels.look_up(table, b.ids, ranges, check))
    report("pool", count + bags.number, 2.5 * n, lambda b: kernels.pool(table, b.ids, bags))
    report("sum_rows", n + count, n, lambda b: kernels.sum_rows(sums[: b.count], b.inverse, of_rows))
    report("sum_rows of bags", bags.number + count, n, lambda b: kernels.sum_rows(sums[: b.count], b.inverse, of_bags))
    report("coalesce", n + count, n + count, lambda b: kernels.coalesce(b.ids, of_rows))
    report("squared_norms", count, count, lambda b: kernels.squared_norms(b.rows, grad[: b.count]))
    report("sgd", 3 * count, count, update(Formula.SGD))
    report("adagrad", 5 * count, count, update(Formula.ADAGRAD, first))
    report("rowwise_adagrad", 3 * count, 2 * count, update(Formula.ROWWISE_ADAGRAD, row_sums))
    report("adam", 7 * count, count, update(Formula.ADAM, first, second))


def time_chain(batches: list[Batch], grad: Tensor, rows: int, rounds: int) -> None:
    width, device = grad.shape[1], grad.device
    table, state = filled((rows, width), device), filled((rows, width), device)
    plain = nn.Embedding.from_pretrained(torch.zeros_like(table), freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(plain.parameters(), lr=LR, eps=EPS)

    ranges, check = (IdRange(1, rows, 0, -1),), Check(torch.zeros(3, dtype=torch.int64, device=device), 1)

    def ours(i: int) -> None:
        addresses, _ = kernels.look_up(table, batches[i].ids, ranges, check)
        touched, sums = kernels.coalesce(addresses, [Term(len(addresses), grad)])
        kernels.update(Formula.ADAGRAD, touched, sums, [(Target(0, table, (state,)), RATES)], check.record)

    def theirs(i: int) -> None:
        plain(batches[i].ids).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    timers = [timer(ours, device), timer(theirs, device)]
    fast, slow = map(statistics.median, zip(*[[one_round() for one_round in timers] for _ in range(rounds)]))
    torch.testing.assert_close(table, plain.weight.detach())
    figures = f"{fast * 1e3:.3f} ms, torch {slow * 1e3:.3f} ms: {slow / fast:.1f}x"
    print(f"  range check, lookup, backward and Adagrad: {figures}")


def storage_steps(
    table: Tensor, state: Tensor, batches: list[Batch], grad: Tensor
) -> dict[str, Callable[[int], object]]:
    """The kernels that read or write `table`, with float32 for everything else."""
    bags, record = Bags(len(grad) // BAG, None, None, True), torch.zeros(3, dtype=torch.int64, device=grad.device)
    steps = itertools.count()

    def gather(i: int) -> None:
        kernels.gather(table, batches[i].ids, dtype=torch.float32)

    def update(formula: Formula, columns: tuple[Tensor, ...], i: int) -> None:
        rounding = None
        if table.dtype != torch.float32:
            rounding = Rounding((salt(0, next(steps)),), (0,), 1)
        targets = [(Target(0, table, columns), RATES)]
        kernels.update(formula, batches[i].rows, grad[: batches[i].count], targets, record, rounding)

    def gather_and_sgd(i: int) -> None:
        gather(i)
        update(Formula.SGD, (), i)

    return {
        "gather": gather,
        "pool": lambda i: kernels.pool(table, batches[i].ids, bags, torch.float32),
        "sgd": partial(update, Formula.SGD, ()),
        "adagrad": partial(update, Formula.ADAGRAD, (state,)),
        "gather and sgd": gather_and_sgd,
    }


def time_storage(batches: list[Batch], grad: Tensor, rows: int, rounds: int) -> None:
    shape, device = (rows, grad.shape[1]), grad.device
    state, dtypes = filled(shape, device, 1.0), (torch.float32, torch.bfloat16, torch.float16)
    steps = [storage_steps(buffers.allocate(shape, dtype, device).fill_(1), state, batches, grad) for dtype in dtypes]
    print(f"  {'ms':<18}", *(f"{dtype!s:>15}" for dtype in dtypes))
    for name in steps[0]:
        timers = [timer(own[name], device) for own in steps]
        times = zip(*[[one_round() for one_round in timers] for _ in range(3 * rounds)])
        print(f"  {name:<18}", *(f"{statistics.median(own) * 1e3:15.3f}" for own in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--ids", type=int, nargs="+", default=[57_000, 1_000_000], help="ids per batch")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-torch", action="store_true", help="skip the comparison with torch")
    parser.add_argument("--16-bit", action="store_true", dest="storage", help="compare the dtypes of stored rows")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    device, bandwidth = args.device, copy_bandwidth(args.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {args.threads} thread(s)"
    version = dispatch.backend(torch.empty(0, device=device)).__name__
    print(f"{hardware}, torch {torch.__version__}, {version}. Copy: {bandwidth / 1e9:.0f} GB/s.")
    for n in args.ids:
        rounds = 15 if device.type == "cuda" else 5 if n < 200_000 else 1
        for zipf in (True, False):
            batches = [Batch(n, args.rows, zipf, device) for _ in range(BATCHES)]
            # Multiples of 1/8 add up exactly in any order, so the two tables can be compared closely.
            grad = torch.randint(-8, 9, (n, args.width), device=device, dtype=torch.float32) / 8
            kind = "Zipf" if zipf else "uniform"
            print(f"{args.rows:,} x {args.width}, {n:,} {kind} ids, {batches[0].count:,} unique")
            if args.storage:
                time_storage(batches, grad, args.rows, rounds)
                continue
            time_kernels(batches, grad, args.rows, bandwidth, rounds)
            if not args.no_torch:
                time_chain(batches, grad, args.rows, rounds)


if __name__ == "__main__":
    main()
