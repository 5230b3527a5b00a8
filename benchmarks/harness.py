"""What the benchmarks share: starting ranks, and timing whole Trainer steps."""

import faulthandler
import gc
import logging
import os
import platform
import socket
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

TRANSPORTS = ("shared_memory", "collective")


def launch(function: Callable[..., None], ranks: int, *arguments: Any, seconds: float = 3600) -> None:
    """Run `function` on `ranks` processes of one thread each, which share one gloo group for all their Trainers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = mp.start_processes(_rank, (ranks, port, function, arguments), ranks, join=False)
    deadline = time.monotonic() + seconds
    while not context.join(1):
        if time.monotonic() > deadline:
            for process in context.processes:
                process.kill()
            raise TimeoutError(f"The benchmark took more than {seconds} s.")


def _rank(rank: int, ranks: int, port: int, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if ranks > 1:
        dist.init_process_group("gloo", rank=rank, world_size=ranks, timeout=timedelta(minutes=20))
    function(*arguments)
    if ranks > 1:  # A thread of gloo's that lets go of a tensor while Python exits would abort the process.
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


class Batches:
    """Ready batches, so that loading costs nothing."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Clock(L.Callback):
    """Times from the start of one batch to the start of the next, so that nothing between steps is left out."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def setup(self, *_: Any, **__: Any) -> None:
        """Let a crash show which contender was running. Lightning resets the signal handlers after each fit."""
        faulthandler.disable()
        faulthandler.enable()

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def milliseconds(self, warm_up: int = 3) -> list[float]:
        return [(end - start) * 1e3 for start, end in zip(self.marks[warm_up:], self.marks[warm_up + 1 :])]


class Span:
    """Times the steps from the start of one batch to the start of a later one. It waits for a GPU only at those two."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.milliseconds = 0.0

    def start(self) -> None:
        self._start = time.perf_counter()

    def stop(self) -> None:
        self.milliseconds = (time.perf_counter() - self._start) / (self.last - self.first) * 1e3


class DeviceSpan(Span):
    """Takes a GPU's busy time, launches and memory instead. Make it before the model, whose memory then counts."""

    def __init__(self, first: int, last: int) -> None:
        super().__init__(first, last)
        gc.collect()
        self._before = torch.cuda.memory_allocated()
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()
        self._peak = torch.cuda.max_memory_allocated() - self._before

    def __str__(self) -> str:
        events = [event for event in self._profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        steps, by_name = self.last - self.first, Counter[str]()
        for event in events:
            by_name[event.name.removeprefix("void ")[:28]] += event.time_range.elapsed_us() / steps / 1e3
        longest = ", ".join(f"{name} {time:.2f}" for name, time in by_name.most_common(4))
        return (
            f"{by_name.total():8.2f} ms busy{len(events) / steps:7.0f} launches{self._peak / 1e6:8.0f} MB   {longest}"
        )


def fit_within(span: Span, model: L.LightningModule, batches: Sequence[Any], **options: Any) -> None:
    """On one device."""

    def mark(trainer: L.Trainer, module: L.LightningModule, batch: Any, index: int) -> None:
        if index in (span.first, span.last):
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            span.start() if index == span.first else span.stop()

    gc.collect()
    marks = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=mark)
    trainer(devices=1, callbacks=[marks], **options).fit(model, Batches(batches))


def trainer(**options: Any) -> L.Trainer:
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **off, **options})


def time_steps(
    model: L.LightningModule, batches: Sequence[Any], callbacks: Sequence[L.Callback] = (), **options: Any
) -> float:
    """The median step of one fit, in milliseconds."""
    gc.collect()
    clock = Clock()
    trainer(callbacks=[clock, *callbacks], **options).fit(model, Batches(batches))
    return statistics.median(clock.milliseconds())


def in_one_process(function: Callable[[], Any]) -> Any:
    """Run on rank 0 alone, with every core that the ranks had."""
    result = None
    if rank() == 0:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        torch.set_num_threads(min(ranks, os.cpu_count() or 1))
        result = function()
        torch.set_num_threads(1)
    barrier()
    return result


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def hardware(device: str = "cpu") -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    gpu = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    return f"{gpu}{cpu}, {os.cpu_count()} cores, torch {torch.__version__}, Lightning {L.__version__}"
