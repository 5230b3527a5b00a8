"""A user's script, which `test_launching.py` starts in every way. Arguments: a folder, a start method, a transport."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, KeyedEmbedding
from tests.support.models import IDS, Scored, Tiny, shared
from tests.support.scenario import Loader, quiet_trainer


class Endless(Tiny):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            Path(sys.argv[1], f"{self.global_rank}.tmp").write_text(str(os.getpid()))
            Path(sys.argv[1], f"{self.global_rank}.tmp").rename(Path(sys.argv[1], f"{self.global_rank}.pid"))
        time.sleep(0.01)


class KilledOnce(Tiny):
    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.global_step)
        if (self.global_rank, self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 6, "0"):
            os.kill(os.getpid(), signal.SIGKILL)


def resume_after_a_kill(folder, strategy):
    model, saving = KilledOnce(), ModelCheckpoint(folder, save_last=True)
    trainer = quiet_trainer(2, strategy, max_epochs=3, callbacks=[saving], enable_checkpointing=True)
    trainer.fit(model, IDS, ckpt_path="last")
    weights = model.weights()
    if trainer.is_global_zero:
        torch.save((weights, model.seen), Path(folder, "result.pt"))


def with_other_kinds_of_table():
    """One table has 16-bit rows, which a run on one rank has kept in its own memory. The other has a key."""
    halves = Scored(shared(storage_dtype=torch.bfloat16))
    quiet_trainer(1).validate(halves, IDS, verbose=False)
    with pytest.raises(RuntimeError, match=r"storage_dtype, so only a Trainer with SharedEmbeddingStrategy"):
        halves.loss(IDS.batches[0]).backward()
    keyed = KeyedEmbedding(3, optimizer=partial(torch.optim.Adagrad, lr=0.1))
    keyed.load_state_dict({"keys": torch.tensor([77]), "weight": torch.ones(1, 3)}, strict=False)
    return {"halves": halves, "keyed": Tiny(keyed)}


def main(folder, start_method, transport, mode="train"):
    strategy = {"start_method": start_method, "transport": transport}
    if mode == "endless":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's shell has it ignored.
        return quiet_trainer(2, strategy, max_epochs=-1).fit(Endless(), Loader(*IDS.batches * 100))
    if mode == "restart":
        return resume_after_a_kill(folder, strategy)
    hosts = 2 if mode == "hosts" else 1
    words = shared()
    others = with_other_kinds_of_table() if mode == "kinds" else {}
    joint = JointModule({"a": Tiny(words), "b": Tiny(words), **others}, loss_weights={"b": 0})
    trainer = quiet_trainer(1, {**strategy, "processes_per_device": 2 // hosts}, num_nodes=hosts)
    trainer.fit(joint, DataLoader(torch.cat(IDS.batches), batch_size=2))
    if trainer.is_global_zero:  # the other rank has reached the end of its script, and must still answer
        time.sleep(0.5)
        rows = joint["a"].embed(torch.arange(10)).detach()
        result = {"embed": rows, "head": joint["a"].head.weight.detach()}
        torch.save((result, trainer.strategy.transport, joint["a"].embed.local_rows.step), Path(folder, "result.pt"))
        if mode == "kinds":
            torch.save((joint["halves"].weights(), joint["keyed"].embed.keys()), Path(folder, "kinds.pt"))
        if mode == "alone":
            joint["a"].embed.full_tensor()


if __name__ == "__main__":
    main(*sys.argv[1:])
