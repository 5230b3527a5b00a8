"""Errors that a GPU finds arrive at most one step late. `test_cuda.py` runs these checks on a real one."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharedemb import EmbeddingCollection
from tests.support.models import IDS, Scored, plain, rank, shared, whole
from tests.support.scenario import code_paths, quiet_trainer

FAULTS = {
    "id": ("IndexError", "id 10 in 'embed'"),
    "offsets": ("ValueError", "In 'embed', offsets"),
    "nan": ("RuntimeError", "gradient of 'embed' is not finite"),
    "replicated offsets": ("ValueError", "In the feature 'whole', offsets"),
    "replicated": ("IndexError", "id 12 in the feature 'whole'"),
}


class Faulty(Scored):
    """The last rank makes a mistake in the second batch."""

    def __init__(self, fault):
        super().__init__(shared(sparse=True))
        self.fault, self.started = fault, []
        tables = {"other": shared(sparse=True), "whole": plain(sparse=False)}
        self.others = EmbeddingCollection(tables, pooling={"whole": "sum"})
        self.others["whole"].num_embeddings = np.int64(10)
        self.register_buffer("offsets", torch.tensor([[0, 2], [0, 9]]))

    def training_step(self, ids, batch_idx):
        self.started.append(batch_idx)
        fault = self.fault if batch_idx == 1 and rank() == self.trainer.world_size - 1 else None
        rows = self.others({"other": ids})
        loss = self.loss(ids.clamp(min=10) if fault == "id" else ids) + rows["other"].square().mean()
        loss = loss + self.embed.bag(ids, self.offsets[int(fault == "offsets")]).square().mean()
        loss = loss + self.embed(ids).sum() * torch.inf if fault == "nan" else loss
        bags = ids.clamp(min=12) if fault == "replicated" else ids, self.offsets[int(fault == "replicated offsets")]
        return loss + self.others({"whole": bags})["whole"].square().mean()  # last, so no other lookup reads the error

    def on_validation_epoch_start(self):
        self.started.append("validation")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit_faulty(fault, then, folder, options):
    """The error, the batches that began, and the tables and their step counts afterwards."""
    settings = {
        "more steps": {},
        "the end": {"max_steps": 2},
        "validation": {"val_check_interval": 2, "num_sanity_val_steps": 0},
        "a checkpoint": {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder, every_n_train_steps=2)]},
        "detect_anomaly": {"detect_anomaly": True},
        "no fault": {"max_steps": 1},
    }
    model, trainer, error = Faulty(fault), quiet_trainer(**options, **settings[then]), None
    with code_paths(like_gpu=True):
        try:
            trainer.fit(model, IDS, IDS if then == "validation" else None)
        except Exception as raised:
            error = type(raised).__name__, str(raised)
    tables = model.embed, model.others["other"]
    counts = [float(trainer.optimizers[0].state[table.weight].get("step", 0)) for table in tables]
    return error, model.started, [whole(table) for table in tables], counts


def check_late_errors(ranks, folder, **options):
    _, _, expected, _ = ranks.run(fit_faulty, None, "no fault", folder, options)[0]
    for fault, (kind, fragment) in FAULTS.items():
        for then in ("more steps", "the end", "validation", "a checkpoint", "detect_anomaly"):
            for error, started, tables, counts in ranks.run(fit_faulty, fault, then, folder, options):
                assert error is not None, (fault, then)
                if (fault, then) != ("nan", "detect_anomaly"):  # where torch may be the first to notice
                    assert error[0] == kind and fragment in error[1], (fault, then, error)
                assert started in ([[0, 1], [0, 1, 2]] if then == "more steps" else [[0, 1]]), (fault, then)
                torch.testing.assert_close(tables, expected, msg=lambda text, at=(fault, then): f"{at}: {text}")
                assert counts == [1, 1], (fault, then)
    assert not list(folder.glob("*.ckpt"))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 2])
def test_a_late_error_leaves_the_tables_as_they_were(ranks, transport, size, tmp_path):
    check_late_errors(ranks(size), tmp_path, devices=size, strategy={"transport": transport})


def test_only_a_gradients_error_is_late_and_only_where_the_host_runs_ahead(ranks, tmp_path):
    assert ranks(1).run(fit_faulty, "id", "more steps", tmp_path, {})[0][1] == [0, 1]
    assert ranks(1).run(fit_faulty, "nan", "more steps", tmp_path, {})[0][1] == [0, 1, 2]
    model = Faulty("nan")
    with pytest.raises(RuntimeError, match="not finite"):
        quiet_trainer().fit(model, IDS)
    assert model.started == [0, 1]
