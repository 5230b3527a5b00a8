"""A causal language model whose head is tied to its table, on 2 ranks beside DDP. Linux only.

A time is the median of a round's steps. For memory, each contender starts its own processes. The figure is the peak of
the two ranks' proportional set sizes together, which counts shared pages once, less that before the model was loaded.
It leaves out the cache of mapped files.
"""

import argparse
import gc
import os
import re
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import harness
import lightning as L
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

WORK = ("generate", "train", "cross_entropy")
SEQUENCES, TOKENS, NEW_TOKENS = 8, 64, 20
Case = tuple[str, str]  # the work, and DDP or our transport


class Model(L.LightningModule):
    def __init__(self, name: str, has_fused_loss: bool) -> None:
        super().__init__()
        self.net, self.has_fused_loss = AutoModelForCausalLM.from_pretrained(name).train(), has_fused_loss
        self.seconds: list[float] = []
        if has_fused_loss:
            rows = self.net.get_input_embeddings().weight
            self.net.set_input_embeddings(SharedEmbedding.from_pretrained(rows, freeze=False))
            self.net.tie_weights()

    def training_step(self, ids: Tensor, batch_idx: int) -> Tensor:
        if not self.has_fused_loss:
            return self.net(ids, labels=ids).loss
        hidden = self.net.base_model(ids).last_hidden_state
        return self.net.get_input_embeddings().cross_entropy(hidden[:, :-1], ids[:, 1:])

    def validation_step(self, ids: Tensor, batch_idx: int) -> None:
        start = time.perf_counter()
        self.net.generate(ids[:1, :8], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, pad_token_id=0)
        self.seconds.append(time.perf_counter() - start)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def milliseconds(name: str, case: Case, steps: int) -> float:
    work, contender = case
    gc.collect()
    logging.disable_progress_bar()
    torch.manual_seed(harness.rank())
    model = Model(name, work == "cross_entropy")
    path = next(path for path, module in model.named_modules() if module is model.net.get_input_embeddings())
    strategy = "ddp" if contender == "ddp" else SharedEmbeddingStrategy(shard=[path], transport=contender)
    batches = harness.Batches(list(torch.randint(model.net.config.vocab_size, (steps, SEQUENCES, TOKENS))))
    clock = harness.Clock()
    trainer = harness.trainer(devices=2, strategy=strategy, callbacks=[clock])
    if work == "generate":
        trainer.validate(model, batches, verbose=False)
        return 1e3 * statistics.median(model.seconds[1:])
    trainer.fit(model, batches)
    return statistics.median(clock.milliseconds(warm_up=1))


def peer_of(case: Case) -> Case:
    """DDP has no `cross_entropy`, so its plain step is the peer of that too."""
    return "generate" if case[0] == "generate" else "train", "ddp"


def print_times(name: str, cases: list[Case], rounds: int, steps: int) -> None:
    times = [{case: milliseconds(name, case, steps) for case in cases} for _ in range(rounds)]
    for case in cases if harness.rank() == 0 and times else ():
        ratios = harness.spread([each[case] / each[peer_of(case)] for each in times])
        print(f"{', '.join(case)}: {statistics.median(each[case] for each in times):.0f} ms, {ratios} of DDP's time")


def print_memory(name: str, case: Case) -> None:
    processes: list[Any] = [None, None]
    torch.distributed.all_gather_object(processes, os.getpid())
    sizes = [megabytes(processes)]

    def watch() -> None:
        while not finished.wait(0.05):
            sizes.append(megabytes(processes))

    finished = threading.Event()
    if harness.rank() == 0:
        threading.Thread(target=watch, daemon=True).start()
    harness.barrier()
    milliseconds(name, case, steps=3)
    finished.set()
    if harness.rank() == 0:
        print(f"{', '.join(case)}: {max(sizes) - sizes[0]:.0f} MB", flush=True)
    harness.barrier()


def megabytes(processes: list[int]) -> float:
    text = "".join(Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes)
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--work", choices=WORK, nargs="+", default=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    print(f"{args.model}, {SEQUENCES} x {TOKENS} tokens on each of 2 ranks, AdamW; {harness.hardware()}", flush=True)
    ours = [(work, name) for work in args.work for name in harness.TRANSPORTS]
    cases = sorted({*ours, *map(peer_of, ours)})
    harness.launch(print_times, 2, args.model, cases, args.rounds, args.steps)
    for case in cases:
        if case[0] != "generate":
            harness.launch(print_memory, 2, args.model, case)


if __name__ == "__main__":
    main()
