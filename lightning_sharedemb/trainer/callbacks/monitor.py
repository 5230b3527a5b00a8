"""The callback that logs what a step does to each table."""

from typing import Any

import torch
from typing_extensions import override

from lightning_sharedemb.optim.statistics import StepStatistics

from ..base import compat
from ..base.framework import pl, refuse_other_namespace


class TableMonitor(pl.Callback):
    """Logs figures of each sharded table under ``tables/<path>/``, at Lightning's logging steps.

    They are those of that one step, over all ranks, and under manual optimization a step is a batch. They also stand
    in ``trainer.callback_metrics``.

    - ``rows_updated``: the rows that had a gradient, or all rows if the update is dense.
    - ``grad_norm``: the norm of the gradient that is applied, before any clipping by Lightning that comes last.
    - ``imbalance``: the updated rows of the rank that owns the most, over the mean of all ranks.
    - ``bytes``: the memory of the rows and their optimizer state.
    - ``keys``, ``admitted`` and ``evicted``: a keyed table's rows after the step, and those that it gained and lost.

    A step that updates no row has no ``imbalance``, and one that applies no gradient has no ``grad_norm``.
    """

    _statistics: StepStatistics | None = None
    _logged: tuple[str, ...] = ()

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_other_namespace(trainer, "The Trainer", "TableMonitor")
        if not hasattr(trainer.strategy, "last_run"):
            raise ValueError(
                "TableMonitor watches the tables that SharedEmbeddingStrategy shards, and this Trainer has"
                f" {type(trainer.strategy).__name__}. Use that strategy, or remove the callback."
            )

    @override
    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Lightning's own test for a logging step may differ between ranks, when one of them wants to stop."""
        interval = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
        if self._statistics is None and interval and (compat.logger_steps(trainer) + 1) % interval == 0:
            step = trainer.strategy.run.step
            self._statistics = StepStatistics(step.tables)
            step.watchers.append(self._statistics)

    @override
    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._statistics is None or compat.is_accumulating(trainer)():
            return
        run, statistics, self._statistics = trainer.strategy.run, self._statistics, None
        run.step.watchers.remove(statistics)
        tables = statistics.over_ranks(run.control, run.optimizers)
        values = {f"tables/{path}/{name}": value for path in tables for name, value in tables[path].items()}
        for key in self._logged:
            trainer.callback_metrics.pop(key, None)
        self._logged = tuple(values)
        trainer.callback_metrics.update(
            zip(values, torch.tensor([*values.values()], dtype=torch.float64, device="cpu"))
        )
        for logger in trainer.loggers if values and trainer.is_global_zero else ():
            logger.log_metrics(values, step=compat.logger_steps(trainer))

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self._statistics = None

    @override
    def on_exception(self, *_: Any) -> None:
        self.teardown()
