"""The loaders of one stage, as Lightning reads them on one rank."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, IterableDataset
from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import CombinedLoader, pl, sized_len
from ..models.model import Model
from .in_step import ByLength, Fetched, InStep
from .sampling import CommonOrder, sampler_of
from .turns import Turns

EQUAL_BATCHES = (
    "Give all ranks the same number of batches: use a batch_size of 2 or more and at least as many samples as ranks,"
    " or drop_last=True. If you split the data yourself, make the shares equal."
)
_ENDED = "ended_on_this_rank"


class NoBatch(dict[str, Any]):
    """Stands for the batch on a rank that has none while others have one. For ``None``, Lightning skips the step."""

    def __missing__(self, key: object) -> Any:
        raise KeyError(f"This rank has no batch in this step, and so no {key!r}. Test with `in` first. {EQUAL_BATCHES}")


class Route(NamedTuple):
    """The models that one loader feeds, and its number among their loaders if they have several."""

    models: list[Model]
    number: int | None
    keyed: bool
    position: int = 0
    """Among those models' loaders, also where they make up one batch."""

    @property
    def ranks(self) -> Ranks:
        return self.models[0].ranks


class _Size(NamedTuple):
    """The number of batches in one rank's loader, and the Trainer's limit."""

    length: int | float
    limit: int | float
    is_exact: bool
    """An ``IterableDataset`` often gives the length of all ranks' data."""

    @classmethod
    def of(cls, loader: Any, limit: int | float) -> "_Size":
        if (length := sized_len(loader)) is None:
            return cls(math.inf, limit, False)
        return cls(length, limit, not isinstance(getattr(loader, "dataset", loader), IterableDataset))


class RankLoaders(compat.WrappingLoader):
    """All ranks of a model get the same number of batches. A rank never reads the loader of a model that it lacks."""

    def __init__(
        self, loaders: Any, mode: Any, trainer: pl.Trainer, control: Control, routes: list[Route], is_training: bool
    ) -> None:
        super().__init__(loaders, mode)
        self.in_step: list[InStep] = []
        self.absences: deque[dict[Model, Ranks]] = deque(maxlen=2)
        """For the batches that are fetched and not begun: the ranks of each model that have none, if others have."""
        self.accumulation = 0
        """The number of batches in a turn, for which this pass was laid out."""
        self._trainer = trainer
        self._control = control
        self._routes = routes
        self._is_training = is_training
        self._turns: Turns | None = None
        self._takes_iterator = False
        self._ended_states: dict[int, Any] = {}

    @override
    def stand_in(self) -> Iterator[Any]:
        control, trainer = self._control, self._trainer
        own = [loader if control.rank in route.ranks else None for loader, route in zip(self.flattened, self._routes)]
        sizes = list(map(_Size.of, own, self.limits or itertools.repeat(math.inf)))
        by_loader = list(zip(*control.gather(Point.LOADER_LENGTHS, sizes)))
        self._takes_iterator = compat.takes_iterator(trainer.lightning_module, "training_step") and self._is_training
        self.absences.clear()
        self.in_step, limits = [], []
        for number, (route, found) in enumerate(zip(self._routes, by_loader)):
            lengths = {rank: found[rank].length for rank in route.ranks}
            limits.append(max(found[rank].limit for rank in route.ranks))
            if len({min(length, limits[-1]) for length in lengths.values()}) > 1:
                self._refuse_absence()
            is_exact = all(found[rank].is_exact for rank in route.ranks)
            self.in_step.append(self._in_step(own[number], route, lengths, is_exact))
            self.in_step[-1].ended_state = self._ended_states.pop(number, None)
        if self._is_training and (turns := self._routes[0].models[0].turns):
            self.accumulation = trainer.accumulate_grad_batches
            done = compat.position(trainer).in_epoch // self.accumulation % len(turns)  # steps, before a resume
            first = (trainer.global_step - done) % len(turns)
            cycle = [name for name in (*turns[first:], *turns[:first]) for _ in range(self.accumulation)]
            owners = [route.models[0].name for route in self._routes]
            self._turns = Turns(self.in_step, limits, owners, cycle, compat.loader_mode(self), done * self.accumulation)
            return self._turns
        if compat.loader_mode(self) == "sequential":  # Placed models evaluate side by side.
            return self.combined([() if loader is None else each for loader, each in zip(own, self.in_step)], limits)
        return self.combined(self.in_step, limits)

    @override
    def __next__(self) -> Any:
        given = [loader.given for loader in self.in_step] if compat.loader_mode(self) == "max_size" else None
        batch, index, loader = super().__next__()
        numbers: Sequence[int] = [loader] if compat.loader_mode(self) == "sequential" else range(len(self.in_step))
        if self._turns is not None:
            numbers = [number for number in numbers if self._turns.moved[number]]
        elif given:
            numbers = [number for number in numbers if self.in_step[number].given > given[number]]
        fetched: dict[Model, list[Fetched]] = {}
        for number in numbers:
            for model in self._routes[number].models:
                fetched.setdefault(model, []).append(self.in_step[number].last)
        absent = {model: self._absent(model, each) for model, each in fetched.items()}
        self.absences.append({model: ranks for model, ranks in absent.items() if ranks and ranks != model.ranks})
        if self.absences[-1]:
            self._refuse_absence()
        idle = [model for model in absent if not model.runs_here or self._control.rank in absent[model]]
        if self._is_training and self._routes[0].keyed:
            fed = {model.name for model in absent if model not in idle}
            batch = {name: part if name in fed else None for name, part in batch.items()}
        elif idle and self.absences[-1]:
            batch = NoBatch()
        return batch, index, loader

    @override
    def note_in_states(self, states: list[Any]) -> list[Any]:
        if not self.in_step or compat.is_last_batch(self._trainer):
            return states
        earlier = [self.in_step[number].state_before_peek for number in self._stateful()]
        states = [state if before is None else before for state, before in zip(states, earlier)]
        return [
            {**state, _ENDED: True} if isinstance(state, dict) and self.in_step[number].is_waiting() else state
            for number, state in zip(self._stateful(), states)
        ]

    @override
    def read_from_states(self, states: list[Any]) -> list[Any]:
        states = list(states)
        for index, (number, state) in enumerate(zip(self._stateful(), states)):
            if isinstance(state, dict) and _ENDED in state:
                states[index] = self._ended_states[number] = {key: state[key] for key in state if key != _ENDED}
        return states

    def _stateful(self) -> list[int]:
        return [number for number, each in enumerate(self.flattened) if compat.is_stateful(each)]

    def _in_step(self, loader: Any, route: Route, lengths: dict[int, int | float], is_exact: bool) -> InStep:
        order = partial(self._agree_on_order, sampler_of(loader), route)
        if self._is_training:
            return InStep(self._control, loader, lengths, self._control.everyone, order)
        kind = ByLength if is_exact else InStep
        return kind(self._control, loader, lengths, route.ranks, order)

    def _agree_on_order(self, sampler: Any, route: Route) -> None:
        """After a resume, Lightning sets the epoch only when workers or a stateful loader have drawn the order."""
        control = self._control
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(self._trainer.current_epoch)
        if isinstance(sampler, CommonOrder):
            order = list(sampler.whole) if control.rank == route.ranks[0] else None
            sampler.order = control.broadcast(Point.SAMPLE_ORDER, order, route.ranks[0], route.ranks)

    def _absent(self, model: Model, fetched: list[Fetched]) -> Ranks:
        """The ranks on which none of the model's loaders has given a batch."""
        ended = frozenset().union(*(each.ended for each in fetched))
        lacking = [each.ended | each.empty if self._is_training else each.ended for each in fetched]
        absent = lacking[0].intersection(*lacking)
        if ended - absent and compat.loader_mode(self) != "max_size":
            raise ValueError(
                f"On rank {min(ended - absent)}, only some of the loaders that make up a batch have ended, while they"
                f" go on elsewhere. {EQUAL_BATCHES}"
            )
        return tuple(sorted(absent))

    def _refuse_absence(self) -> None:
        """A step that makes its own calls, or fetches its own batch, cannot be left out on one rank."""
        if self._is_training and not self._trainer.lightning_module.automatic_optimization:
            raise ValueError(f"Manual optimization needs a batch on all ranks or on none. {EQUAL_BATCHES}")
        if self._takes_iterator:
            raise ValueError(
                f"A step that takes `dataloader_iter` needs a batch on all ranks or on none. {EQUAL_BATCHES}"
            )

    @override
    def __reduce__(self) -> Any:
        return CombinedLoader, (self.iterables, compat.loader_mode(self))
