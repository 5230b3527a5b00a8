"""A table's optimizer state has one rank's rows, and never passes for the whole."""

import copy
import io

import pytest
import torch

from tests.support.models import IDS, Tiny, plain, shared
from tests.support.scenario import OPTIMIZERS, assert_same, quiet_trainer

BY_ID = (
    lambda state: state[3],
    lambda state: state[:2].zero_(),
    lambda state: state.__setitem__(torch.tensor([1]), 0),
    lambda state: state.detach().cpu().sqrt()[[1], :],
    lambda state: state.data.index_fill_(0, torch.tensor([1]), 0),
)


def columns(optimizer, weight):
    return [value for value in optimizer.state[weight].values() if torch.is_tensor(value) and value.dim()]


def shrink_state(self, *_):
    """Uses that need no id."""
    optimizer = self.trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for state in columns(optimizer, self.embed.weight):
        state.mul_(0.5)
        state[state > 0.1] = 0.1
        state[:, 0] = 0.2


def refuse_ids(self, *_):
    for state in columns(self.trainer.optimizers[0], self.embed.weight):
        self.seen.append(len(state))
        for use in BY_ID:
            with pytest.raises(IndexError, match="local_rows"):
                use(state)


def model_for(name, table, **hooks):
    def configure_optimizers(self):
        return OPTIMIZERS[name](self.parameters())

    return Tiny(table, configure_optimizers=configure_optimizers, on_train_batch_end=shrink_state, **hooks)


def fit_and_resume(name, path):
    (trainer := quiet_trainer(2)).fit(model_for(name, shared(), on_train_batch_start=refuse_ids), IDS)
    trainer.save_checkpoint(path)
    with pytest.raises(RuntimeError, match="save_checkpoint"):
        if trainer.is_global_zero:
            torch.save(trainer.optimizers[0].state_dict(), io.BytesIO())
        trainer.strategy.barrier()
    model = model_for(name, shared(), on_train_start=refuse_ids)
    quiet_trainer(2, max_epochs=2).fit(model, IDS, ckpt_path=path)
    assert set(model.seen) == {5}
    return model.weights()


@pytest.mark.parametrize("name", ["adagrad", "adamw"])
def test_sharded_optimizer_state_refuses_ids_and_takes_elementwise_changes(ranks, name, tmp_path):
    model = model_for(name, plain(sparse=False))
    quiet_trainer(1, {"shard": []}, max_epochs=2).fit(model, IDS)
    assert_same(ranks(2).run(fit_and_resume, name, tmp_path / "state.ckpt"), model.weights())
