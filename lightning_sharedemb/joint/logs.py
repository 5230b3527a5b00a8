"""Keep torchmetrics within a model's ranks, and show every model's logged values on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import move_data_to_device
from torchmetrics import Metric

from lightning_sharedemb.distributed.world import World
from lightning_sharedemb.joint import compat
from lightning_sharedemb.joint.model import Member
from lightning_sharedemb.patching import patched

Values = dict[str, dict[str, Any]]


class Logs:
    def __init__(self, trainer: pl.Trainer, world: World, members: Sequence[Member]) -> None:
        self._trainer = trainer
        self._world = world
        self._members = members
        self._placed = any(member.ranks != world.everyone for member in members)
        self._remote: dict[tuple[int, bool], Values] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compat.wrapped_metric_sync(self._sync_metric))
            for values, logging in zip(compat.LOGGED_VALUES, compat.LOGGING) if self._world.size > 1 else ():
                stack.enter_context(values.wrapped(self._trainer, partial(self._values, values.of(self._trainer))))
                stack.enter_context(logging.wrapped(self._trainer, self._log))
            yield

    def share(self) -> None:
        """Send each model's values from its first rank to the ranks that do not run it. Every rank calls it."""
        trainer = self._trainer
        if not self._placed:
            return
        on_step, values = compat.logged_values(trainer)
        sent = _of(values, [member for member in self._members if member.ranks[0] == self._world.rank])
        remote: Values = {kind: {} for kind in values}
        for posted in self._world.meet("the sharing of logged values", move_data_to_device(sent, "cpu")):
            for kind, some in _of(posted, [member for member in self._members if not member.here]).items():
                remote[kind].update(move_data_to_device(some, trainer.strategy.root_device))
        self._remote[id(compat.results(trainer)), on_step] = remote
        compat.show_values(trainer, remote)

    def _log(self, original: Callable[..., None], key: str, *args: Any) -> None:
        with patched(self._world, about=f" of {key!r}"):
            original(key, *args)

    def _values(self, collected: Any, original: Callable[[bool], Values], on_step: bool) -> Values:
        """Reduce in the order of the names, since ranks may have logged them first in different orders."""
        for key, compute in () if on_step else sorted(compat.epoch_computations(collected).items()):
            with patched(self._world, about=f" of {key!r}"):
                compute()
        values = original(on_step)
        for kind, some in self._remote.get((id(collected), on_step), {}).items():
            values[kind].update(some)
        return values

    def _sync_metric(self, original: Callable[..., None], metric: Metric, process_group: Any) -> None:
        world = self._world
        ranks = world.group_of(process_group)
        if self._placed and process_group is None and ranks == world.everyone:  # Lightning computes outside any model
            holders = (member for member in self._members if any(part is metric for part in member.module.modules()))
            ranks = next((member.ranks for member in holders if member.here), ranks)
        if len(ranks) > 1:
            world.meet(f"{type(metric).__name__}.compute(){world.about}", None, ranks)
            original(process_group=world.process_group(ranks))


def _of(values: Values, members: Sequence[Member]) -> Values:
    prefixes = tuple(f"{member.name}/" for member in members)
    return {kind: {key: v for key, v in some.items() if key.startswith(prefixes)} for kind, some in values.items()}
