"""Time each kernel, and their chain beside torch's sparse embedding with Adagrad, in one process.

    python benchmarks/kernels.py [--device cuda] [--ids 3600] [--width 16] [--threads 2]

Times are medians of wall-clock time, so they include Python and, on a GPU, launches. Batches rotate, so that rows don't
stay in the cache. "GB/s" counts the bytes that a kernel must read and write, a repeated row only once, and "of copy"
compares that with a large `Tensor.copy_`, counted likewise. Set LIGHTNING_SHAREDEMB_KERNELS=triton to time the Triton
kernels. On a CPU, a million ids take minutes, most of them torch's.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import buffers, dispatch

BATCHES = 8
BAG = 8
OWNERS = 2
LR, EPS = 0.01, 1e-10
PLAIN = {"weight_decay": 0.0, "sign": 1.0}


class Batch:
    """Ids, and the inputs that the later kernels would get for them."""

    def __init__(self, n: int, rows: int, zipf: bool, device: torch.device) -> None:
        if zipf:  # Log-uniform ranks follow Zipf's law. The prime scatters the frequent ones over the table.
            ids = ((rows ** torch.rand(n, dtype=torch.float64)).long() - 1) * 7919 % rows
        else:
            ids = torch.randint(rows, (n,))
        self.ids = ids.to(device)
        self.rows, self.inverse, _ = kernels.distinct(self.ids, 1, rows)
        self.count = len(self.rows)
        self.halves = [self.rows[self.rows % 2 == parity] // 2 for parity in (0, 1)]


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
    offsets = torch.arange(0, n + BAG, BAG, device=device).clamp(max=n)
    bags, count = len(offsets) - 1, statistics.mean(batch.count for batch in batches)
    adagrad = {"lr": LR, "eps": EPS, **PLAIN}
    adam = {"step_size": LR, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "shrink": 1.0, **PLAIN}

    def report(name: str, rows_moved: float, ids_moved: float, kernel: Callable[[Batch], object]) -> None:
        seconds = median(lambda i: kernel(batches[i]), device, rounds)
        speed = (rows_moved * width * 4 + ids_moved * 8) / seconds
        print(f"  {name:<18}{seconds * 1e3:9.3f} ms{speed / 1e9:8.1f} GB/s{speed / bandwidth:6.0%} of copy")

    def pieces(b: Batch) -> list[tuple[Tensor, Tensor]]:
        return [(b.halves[0], grad[: len(b.halves[0])]), (b.halves[1], grad[n - len(b.halves[1]) :])]

    report("out_of_range", 0, n, lambda b: kernels.out_of_range(b.ids, rows))
    report("positions", 0, 2 * n, lambda b: kernels.positions(b.ids, OWNERS, rows // OWNERS))
    report("distinct", 0, 2 * n + count, lambda b: kernels.distinct(b.ids, OWNERS, rows))
    report("gather", count + n, n, lambda b: kernels.gather(table, b.ids))
    report("pool", count + bags, n, lambda b: kernels.pool(table, b.ids, offsets, None, True))
    report("sum_rows", n + count, n, lambda b: kernels.sum_rows(sums[: b.count], b.inverse, grad, 0.5))
    report(
        "sum_rows of bags",
        bags + count,
        n,
        lambda b: kernels.sum_rows(sums[: b.count], b.inverse, grad[:bags], 0.5, offsets, None, True),
    )
    merged = len(kernels.merge(pieces(batches[0]), rows)[0])
    report("merge", count + merged, count + merged, lambda b: kernels.merge(pieces(b), rows))
    report("squared_norm", count, 0, lambda b: kernels.squared_norm(grad[: b.count]))
    report("sgd", 3 * count, count, lambda b: kernels.sgd(table, b.rows, grad[: b.count], lr=LR, **PLAIN))
    report("adagrad", 5 * count, count, lambda b: kernels.adagrad(table, first, b.rows, grad[: b.count], **adagrad))
    report(
        "rowwise_adagrad",
        3 * count,
        2 * count,
        lambda b: kernels.rowwise_adagrad(table, row_sums, b.rows, grad[: b.count], **adagrad),
    )
    report(
        "adam", 7 * count, count, lambda b: kernels.adam(table, first, second, None, b.rows, grad[: b.count], **adam)
    )


def time_chain(batches: list[Batch], grad: Tensor, rows: int, rounds: int) -> None:
    width, device = grad.shape[1], grad.device
    table, state = filled((rows, width), device), filled((rows, width), device)
    plain = nn.Embedding.from_pretrained(torch.zeros_like(table), freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(plain.parameters(), lr=LR, eps=EPS)

    def ours(i: int) -> None:
        ids = batches[i].ids
        assert kernels.out_of_range(ids, rows) is None
        kernels.gather(table, ids)
        touched, inverse, (count,) = kernels.distinct(ids, 1, rows)
        sums = buffers.empty((count, width), grad.dtype, device)
        kernels.sum_rows(sums, inverse, grad, 1.0)
        kernels.adagrad(table, state, touched, sums, lr=LR, eps=EPS, **PLAIN)

    def theirs(i: int) -> None:
        plain(batches[i].ids).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    timers = [timer(ours, device), timer(theirs, device)]
    fast, slow = map(statistics.median, zip(*[[one_round() for one_round in timers] for _ in range(rounds)]))
    torch.testing.assert_close(table, plain.weight.detach())
    figures = f"{fast * 1e3:.3f} ms, torch {slow * 1e3:.3f} ms: {slow / fast:.1f}x"
    print(f"  range check, lookup, backward and Adagrad: {figures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--ids", type=int, nargs="+", default=[57_000, 1_000_000], help="ids per batch")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-torch", action="store_true", help="skip the comparison with torch")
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
            print(f"{args.rows:,} x {args.width}, {n:,} {kind} ids, {batches[0].count:,} distinct")
            time_kernels(batches, grad, args.rows, bandwidth, rounds)
            if not args.no_torch:
                time_chain(batches, grad, args.rows, rounds)


if __name__ == "__main__":
    main()
