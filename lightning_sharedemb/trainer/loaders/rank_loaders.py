"""The loaders of one stage, as Lightning reads them on one rank."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from torch.utils.data import DistributedSampler, IterableDataset
from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs.sampling import CommonOrder, sampler_of

from ..base import compat, private
from ..base.framework import CombinedLoader, pl, sized_len
from ..models.model import Model
from .in_step import ByLength, InStep, Supply, own_state
from .position import Position, is_last_batch, is_stateful
from .turns import Turns

EQUAL_BATCHES = (
    "Give all ranks the same number of batches: use a batch_size of 2 or more and at least as many samples as ranks,"
    " or drop_last=True. If you split the data yourself, make the shares equal."
)


class NoBatch(dict[str, Any]):
    """Stands for the batch on a rank that has none while others have one. For ``None``, Lightning skips the step."""

    def __missing__(self, key: object) -> Any:
        raise KeyError(f"This rank has no batch in this step, and so no {key!r}. Test with `in` first. {EQUAL_BATCHES}")


class LoaderRoute(NamedTuple):
    """The models that one loader feeds, and its number among their loaders if they have several."""

    models: list[Model]
    number: int | None
    keyed: bool
    place: int = 0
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


@private.overrides
class RankLoaders(CombinedLoader):
    """All ranks of a model get the same number of batches. A rank never reads the loader of a model that it lacks.

    Lightning still sees and prepares the real loaders, and this iterates over stand-ins for them.
    """

    def __init__(
        self,
        loaders: Any,
        mode: Any,
        trainer: pl.Trainer,
        control: Control,
        routes: list[LoaderRoute],
        is_training: bool,
    ) -> None:
        super().__init__(loaders, mode)
        self.absences: deque[dict[Model, Ranks]] = deque(maxlen=2)
        """For the batches that are fetched and not begun: the ranks of each model that have none, if others have."""
        self.accumulation = 0
        """The number of batches in a turn, for which this pass was laid out."""
        self._trainer = trainer
        self._control = control
        self._routes = routes
        self._is_training = is_training
        self._in_step: list[InStep] = []
        self._takes_iterator = is_training and takes_iterator(trainer.lightning_module, "training_step")
        self._resumed: list[Any] = []
        """What a checkpoint had for the stateful loaders, until the next pass."""

    @override
    def __iter__(self) -> Self:
        compat.loader_iterator.set(self, iter(self.lay_out()))
        return self

    def lay_out(self) -> Any:
        """The iterator of a new pass. It has a length, if the loaders have, and has not started them."""
        # After an error in the lines below, Lightning's teardown asks for the length.
        compat.loader_iterator.set(self, iterator_of(self, self.flattened, self.limits))
        limits = self._start_pass()
        if self._is_training and (turns := self._routes[0].models[0].turns):
            return self._take_turns(turns, limits)
        if compat.loader_mode(self) == "sequential":  # Placed models evaluate side by side.
            if any(route.ranks != self._control.everyone for route in self._routes):
                # Without a limit, Lightning reads ahead in a loader that has no length. Ranks that skip different
                # loaders would then meet for a batch at different moments.
                limits = [min(limit, sys.maxsize // len(limits)) for limit in limits]
            return iterator_of(self, [each if each.is_read_here else () for each in self._in_step], limits)
        return iterator_of(self, self._in_step, limits)

    @override
    def __next__(self) -> Any:
        for each in self._in_step:
            each.last = None  # Depending on the mode and the turn, only some give a batch.
        batch, index, loader = super().__next__()
        fetched: dict[Model, list[Supply]] = {}
        for route, each in zip(self._routes, self._in_step):
            if each.last is not None:
                for model in route.models:
                    fetched.setdefault(model, []).append(each.last)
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
    def _state_dicts(self) -> list[Any]:
        if not self._in_step or is_last_batch(self._trainer):
            return super()._state_dicts()
        return [each.saved_state() for each in self._in_step if is_stateful(each.loader)]

    @override
    def _load_state_dicts(self, states: list[Any]) -> None:
        super()._load_state_dicts(list(map(own_state, states)))
        self._resumed = states

    def _start_pass(self) -> list[int | float]:
        """Make the stand-ins. Returns the Trainer's limit for each, which is that of its longest rank."""
        control = self._control
        own = [loader if control.rank in route.ranks else None for loader, route in zip(self.flattened, self._routes)]
        sizes = list(map(_Size.of, own, self.limits or itertools.repeat(math.inf)))
        by_loader = zip(*control.gather(Point.LOADER_LENGTHS, sizes))
        self.absences.clear()
        self._in_step, limits = [], []
        for loader, route, found in zip(self.flattened, self._routes, by_loader):
            lengths = {rank: found[rank].length for rank in route.ranks}
            limits.append(max(found[rank].limit for rank in route.ranks))
            if len({min(length, limits[-1]) for length in lengths.values()}) > 1:
                self._refuse_absence()
            by_length = not self._is_training and all(found[rank].is_exact for rank in route.ranks)
            meeting = control.everyone if self._is_training else route.ranks
            order = partial(self._agree_on_order, sampler_of(loader), route)
            self._in_step.append((ByLength if by_length else InStep)(control, loader, lengths, meeting, order))
        for each, saved in zip((each for each in self._in_step if is_stateful(each.loader)), self._resumed):
            each.resume_from(saved)
        self._resumed = []
        return limits

    def _take_turns(self, turns: Sequence[str], limits: list[int | float]) -> Turns:
        self.accumulation = self._trainer.accumulate_grad_batches
        done = Position.of(self._trainer).in_epoch // self.accumulation % len(turns)  # steps, before a resume
        first = (self._trainer.global_step - done) % len(turns)
        cycle = [name for name in (*turns[first:], *turns[:first]) for _ in range(self.accumulation)]
        owners = [route.models[0].name for route in self._routes]
        return Turns(self._in_step, limits, owners, cycle, compat.loader_mode(self), done * self.accumulation)

    def _agree_on_order(self, sampler: Any, route: LoaderRoute) -> None:
        """After a resume, Lightning sets the epoch only when workers or a stateful loader have drawn the order."""
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(self._trainer.current_epoch)
        if isinstance(sampler, CommonOrder):
            sampler.agree_on_order(self._control, route.ranks)

    def _absent(self, model: Model, fetched: list[Supply]) -> Ranks:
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


def iterator_of(combined: CombinedLoader, loaders: Sequence[Any], limits: list[int | float] | None) -> Any:
    """Lightning's iterator over some loaders, in the mode of ``combined``."""
    return compat.LOADER_MODES[compat.loader_mode(combined)]["iterator"](list(loaders), limits)


def takes_iterator(module: pl.LightningModule, step: str) -> bool:
    return compat.is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True)
