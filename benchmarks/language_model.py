"""A causal language model whose head is tied to its table, on 2 ranks beside DDP. Linux only.

Each contender starts its own processes. A time is the median of a round's steps. Memory is the peak of the two ranks'
proportional set sizes together, which counts shared pages once, less that before the model was loaded.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import harness
import lightning as L
import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from lightning_sharedemb import SharedEmbedding, SharedEmbeddingStrategy

WORK = ("generate", "train", "cross_entropy")
SEQUENCES, TOKENS, NEW_TOKENS = 8, 64, 20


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


def watch_memory(peak: list[int], processes: list[psutil.Process]) -> None:
    while True:
        peak.append(sum(process.memory_full_info().pss for process in processes))
        time.sleep(0.05)


def run(name: str, work: str, contender: str, steps: int, measures_memory: bool, result: Path) -> None:
    logging.disable_progress_bar()
    torch.manual_seed(harness.rank())
    ids: list[Any] = [None, None]
    torch.distributed.all_gather_object(ids, psutil.Process().pid)
    sizes: list[int] = []
    if measures_memory and harness.rank() == 0:
        threading.Thread(target=watch_memory, args=(sizes, list(map(psutil.Process, ids))), daemon=True).start()
        time.sleep(0.2)
    harness.barrier()
    model = Model(name, work == "cross_entropy" and contender != "ddp")
    path = next(path for path, module in model.named_modules() if module is model.net.get_input_embeddings())
    strategy = "ddp" if contender == "ddp" else SharedEmbeddingStrategy(shard=[path], transport=contender)
    batches = list(torch.randint(model.net.config.vocab_size, (steps, SEQUENCES, TOKENS)))
    clock = harness.Clock()
    trainer = harness.trainer(devices=2, strategy=strategy, callbacks=[clock])
    if work == "generate":
        trainer.validate(model, harness.Batches(batches), verbose=False)
        milliseconds = 1e3 * statistics.median(model.seconds[1:])
    else:
        trainer.fit(model, harness.Batches(batches))
        milliseconds = statistics.median(clock.milliseconds(warm_up=1))
    if harness.rank() == 0:
        result.write_text(json.dumps((max(sizes) - sizes[0]) / 1e6 if measures_memory else milliseconds))


def measure(*arguments: Any) -> float:
    with tempfile.NamedTemporaryFile() as file:
        harness.launch(run, 2, *arguments, Path(file.name))
        return json.loads(Path(file.name).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--work", choices=WORK, nargs="+", default=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    print(f"{args.model}, {SEQUENCES} x {TOKENS} tokens on each of 2 ranks, AdamW; {harness.hardware()}")
    # DDP has no `cross_entropy`, so its plain step is the peer of both.
    cases = [(work, name) for work in args.work for name in harness.TRANSPORTS]
    peers = {work: ("generate" if work == "generate" else "train", "ddp") for work in args.work}
    times: dict[tuple[str, str], list[float]] = {case: [] for case in sorted({*cases, *peers.values()})}
    for _ in range(args.rounds):
        for case, found in times.items():
            found.append(measure(args.model, *case, args.steps, False))
    memory = {case: measure(args.model, *case, 3, True) for case in times if case[0] != "generate"}
    for case, found in times.items():
        peer = peers.get(case[0], case)
        ratios = [own / theirs for own, theirs in zip(found, times[peer])]
        line = f"{', '.join(case)}: {statistics.median(found):.0f} ms, {harness.spread(ratios)} of DDP's time"
        if case in memory:
            line += f"; {memory[case]:.0f} MB, {memory[case] / memory[peer]:.2f} of DDP's"
        print(line, flush=True)


if __name__ == "__main__":
    main()
