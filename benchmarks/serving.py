"""Publish a table on 2 ranks, change 1% of its rows, publish it again, and serve it in another process.

It needs Linux, for its figures of memory and for dropping files from the cache. Times are medians of ``--rounds``.
"""

import argparse
import gc
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import lightning as L
import torch
from torch import Tensor, nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, SharedEmbeddingStrategy, load_published, publish

WIDTH, RANKS, BAG = 64, 2, 20
KEY_STRIDE = 0x2545F4914F6CDD1D


class Model(L.LightningModule):
    """Each step gives its ids a random gradient."""

    def __init__(self, rows: int, keyed: bool) -> None:
        super().__init__()
        self.table = KeyedEmbedding(WIDTH) if keyed else SharedEmbedding(rows, WIDTH)
        self.stride = KEY_STRIDE if keyed else 1

    def training_step(self, ids: Tensor, batch_idx: int) -> Tensor:
        rows = self.table(ids[self.global_rank :: RANKS] * self.stride)
        return (rows * torch.randn_like(rows)).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seconds(work: Callable[[], object]) -> float:
    harness.barrier()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def status(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def private_peak(work: Callable[[], object]) -> int:
    """How far the process's memory rises. The table in shared memory, which it maps as it reads, is left out."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS") - status("RssShmem")
    work()
    return status("VmHWM") - status("RssShmem") - before


def sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.iterdir()}


def read(folder: Path) -> None:
    for path in folder.iterdir():
        path.read_bytes()


def drop_from_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(args: argparse.Namespace, root: Path, bits: int | None) -> None:
    """Each version goes to `latest`, and gets links in a folder of its own for the server."""
    model, folder, generator = Model(args.rows, args.keyed), root / "latest", torch.Generator().manual_seed(0)

    def train(ids: Tensor) -> None:
        strategy = SharedEmbeddingStrategy(transport=args.transport)
        harness.trainer(devices=RANKS, strategy=strategy).fit(model, harness.Batches(ids.split(100_000)))

    def keep(version: int) -> None:
        if harness.rank() == 0:
            (root / str(version)).mkdir()
            for path in folder.iterdir():
                os.link(path, root / str(version) / path.name)

    once = partial(publish, model, folder, bits=bits)
    train(torch.arange(args.rows if args.keyed else 2))
    times: dict[str, list[float]] = {"first": [], "cached": [], "read cached": [], "cold": [], "read cold": []}
    peaks = [private_peak(lambda: times["first"].append(seconds(once)))]
    whole, added = sum(sizes(folder).values()), []
    keep(0)
    for version in range(1, 2 * args.rounds + 1):
        ids = torch.randperm(args.rows, generator=generator)[: args.rows // 100].clone()
        ids[: args.new_keys] = args.rows + args.new_keys * version + torch.arange(args.new_keys)
        train(ids)
        before, cache = sizes(folder), "cached" if version <= args.rounds else "cold"
        prepare = partial(read if cache == "cached" else drop_from_cache, folder)
        harness.in_one_process(prepare)
        times[f"read {cache}"].append(seconds(lambda: harness.in_one_process(partial(read, folder))))
        harness.in_one_process(prepare)
        peaks.append(private_peak(lambda cache=cache: times[cache].append(seconds(once))))
        added.append(sum(size for path, size in sizes(folder).items() if path not in before or path.suffix == ".json"))
        keep(version)
    everyones = [None] * RANKS
    torch.distributed.all_gather_object(everyones, max(peaks))
    harness.barrier()
    if harness.rank() == 0:
        median = {name: statistics.median(values) for name, values in times.items()}
        print(f"\nbits={bits}: {whole / 1e6:.0f} MB on disk, {whole / (args.rows * WIDTH * 4):.3f} of float32")
        print(f"  first publish {median['first']:.2f} s, at most {max(everyones) / 1e6:.0f} MB more on a rank")
        print(f"  a later one adds {statistics.median(added) / whole:.2%}")
        for cache in ("cached", "cold"):
            ours, plain = median[cache], median[f"read {cache}"]
            print(
                f"  with the folder {cache}: {ours:.3f} s, and a plain read {plain:.3f} s, so {ours / plain:.1f} times"
            )


def serve(args: argparse.Namespace, root: Path) -> None:
    small = Model(10, args.keyed)
    publish(small, root / "small", bits=8)
    load_published(small, root / "small")  # which imports what it needs
    before, served = status("RssAnon"), Model(args.rows, args.keyed)
    first = seconds(lambda: load_published(served, root / "0"))
    memory = status("RssAnon") - before
    later = [seconds(partial(load_published, served, root / str(version + 1))) for version in range(2 * args.rounds)]
    later, most = statistics.median(later), status("RssAnon") - before
    whole = args.rows * WIDTH * 4
    print(f"  the server grows by {memory / whole:.3f} of float32, and by {most / whole:.3f} after the later versions")
    print(f"  first load {first:.3f} s, a later version {later:.4f} s, so {later / first:.3f} of it")
    if whole < 4e9:
        plain = nn.EmbeddingBag(args.rows, WIDTH, mode="sum").requires_grad_(False)
        for bags in (1, 64, 4096):
            time_lookups(served, plain, bags, args.rounds)


def time_lookups(served: Model, plain: nn.EmbeddingBag, bags: int, rounds: int) -> None:
    batches, offsets = torch.randint(plain.num_embeddings, (100, bags * BAG)), torch.arange(bags) * BAG
    keys, batches, bag = (batches * served.stride).unbind(), batches.unbind(), served.table.bag
    contenders = [
        lambda: [bag(ids, offsets, mode="sum").shape for ids in keys],
        lambda: [plain(ids, offsets).shape for ids in batches],
    ]
    ours, theirs = map(statistics.median, zip(*[[*map(seconds, contenders)] for _ in range(3 * rounds)]))
    print(f"  {bags} bags of {BAG}: {ours * 1e4:.1f} us, and nn.EmbeddingBag in float32 {theirs * 1e4:.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--bits", type=int, nargs="+", default=[32, 8, 4], choices=[32, 8, 4])
    parser.add_argument("--transport", choices=harness.TRANSPORTS, default="shared_memory")
    parser.add_argument("--keyed", action="store_true")
    parser.add_argument("--new-keys", type=int, default=0, help="how many of a keyed table's changed rows are new")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(harness.hardware())
    for bits in args.bits:
        with tempfile.TemporaryDirectory() as root:
            harness.launch(write, RANKS, args, Path(root), None if bits == 32 else bits)
            harness.launch(serve, 1, args, Path(root))


if __name__ == "__main__":
    main()
