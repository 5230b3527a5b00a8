"""Tables in Lightning's model summary and simple profiler."""

import torch
from lightning.pytorch.callbacks import ModelSummary

from lightning_sharedemb import JointModule, KeyedEmbedding
from lightning_sharedemb.base import profiling
from tests.support.models import IDS, Tiny, keyed
from tests.support.scenario import Loader, quiet_trainer


class Summaries(ModelSummary):
    def __init__(self):
        super().__init__(max_depth=2)
        self.seen = []

    def summarize(self, columns, total, trainable, *_, **__):
        columns = dict(columns)
        self.seen.append((dict(zip(columns["Name"], map(str.strip, columns["Params"]))), total, trainable))


def summarize_keys(transport, folder):
    """A table that is loaded, and then a new one that resumes from it in two models."""
    summaries, table = Summaries(), keyed()
    for resume in None, folder / "last.ckpt":
        joint = JointModule({"a": Tiny(table), "b": Tiny(table)})
        options = {"callbacks": [summaries], "enable_model_summary": True, "max_epochs": 2 if resume else 1}
        trainer = quiet_trainer(2, {"transport": transport}, **options)
        trainer.fit(joint, {"a": IDS, "b": Loader(torch.tensor([-5, 77]))}, ckpt_path=resume)
        trainer.save_checkpoint(folder / "last.ckpt")
        assert table.weight.numel() == 0
        table = KeyedEmbedding(3)
    return summaries.seen


def test_the_model_summary_counts_the_rows_of_a_keyed_table(ranks, transport, tmp_path):
    seen, _ = ranks(2).run(summarize_keys, transport, tmp_path)
    found = [(rows["a.embed"], rows["b"], total, trainable) for rows, total, trainable in seen]
    assert found == [("30", "34", 38, 38), ("36", "40", 44, 44)]


def profile_simply(transport):
    trainer = quiet_trainer(2, {"transport": transport}, profiler="simple")
    trainer.fit(Tiny(), IDS)
    assert profiling.timer is None
    return trainer.profiler.summary(), trainer.profiler.recorded_durations


def test_the_simple_profiler_has_a_line_for_each_stage(ranks, transport):
    for report, seconds in ranks(2).run(profile_simply, transport):
        stages = [f"sharedemb::{stage}" for stage in ("lookup", "exchange", "update")]
        assert all(stage in report and len(seconds[stage]) == 4 and min(seconds[stage]) > 0 for stage in stages)
        assert sum(sum(seconds[stage]) for stage in stages) < sum(seconds["run_training_batch"])
