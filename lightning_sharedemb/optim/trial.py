"""Step toys in place of an optimizer's parameters, both as one process would and as a run does, and compare."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.formulas import Settings, general_state, known_class, own_step, settings_of
from lightning_sharedemb.optim.rows_apart import RowsApart, RowsJoined
from lightning_sharedemb.optim.snapshot import Snapshot

_SCALES = (1.0, 1e-3, 1e-8, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1e3, 1e8)
"""Of the gradient in each step. Large ones come last, since they hide small differences."""
_TABLE_NUMBERS = 1 << 14
_FEWEST_ROWS = 6
_ROWS_OF_A_WIDE_TABLE = 260


class Candidate(NamedTuple):
    """A parameter that a run would step apart from the others of its optimizer."""

    optimizer: Optimizer
    group_index: int
    parameter: Tensor
    is_alone: bool
    """Whether this is a table's own optimizer, whose ``step`` is called only for that table."""
    is_placed: bool
    """Whether the optimizer's model runs on only some ranks."""


class _Outcome(NamedTuple):
    """What some steps on the toys have left."""

    history: list[Tensor]
    """The candidate's toy after each step."""
    neighbours: list[Tensor]
    counts: list[float]
    has_changed_attributes: bool


class Trial:
    """The comparison for one candidate. The toy of a table is also split into shards."""

    def __init__(self, candidate: Candidate, is_table: bool, sparse: bool) -> None:
        self._candidate = candidate
        self._optimizer = candidate.optimizer
        self._is_table = is_table
        self._sparse = sparse
        self._shape = toy_shape(candidate.parameter) if is_table else _small(candidate.parameter)
        self._real = {id(each): each for group in self._optimizer.param_groups for each in group["params"]}
        self._toys = {key: nn.Parameter(torch.empty(0, dtype=torch.float64, device="cpu")) for key in self._real}
        self._toy = self._toys[id(candidate.parameter)]
        others = [each for each in self._toys.values() if each is not self._toy]
        self._neighbours = others if len(others) < 4 else [*others[:2], others[-1]]
        """The other toys that get a gradient."""

    def objection(self) -> str | None:
        """Why a run would not give the result of one process."""
        try:
            whole = self._as_one_process()
            for rows in [slice(2), slice(2, None)] if self._is_table else [...]:
                part = self._run(rows, as_a_run=True)
                expected = [values[rows] for values in whole.history] + whole.neighbours
                if not all(map(_are_close, expected, part.history + part.neighbours)) or part.counts != whole.counts:
                    return (
                        "it is not elementwise, or its step of one parameter depends on the others or on the loss. On"
                        " a trial, its result depended on how the rows and the parameters were split"
                    )
        except RowsJoined as error:
            return str(error)
        except Exception as error:
            return f"on a trial with toy parameters it raised {type(error).__name__}: {error}"
        if self._candidate.is_placed and whole.has_changed_attributes:
            return "its step changes its own attributes, which `placement` cannot keep equal on all ranks"
        return None

    def _as_one_process(self) -> _Outcome:
        try:
            return self._run(..., as_a_run=False)
        except Exception:  # the other parameters may need a certain shape, or sparse gradients
            self._neighbours = []
            return self._run(..., as_a_run=False)

    def _run(self, rows: Any, as_a_run: bool) -> _Outcome:
        """The candidate's toy has only ``rows``."""
        optimizer, toy = self._optimizer, self._toy
        draw = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        with undone(optimizer):
            for key, each in self._toys.items():
                each.grad = None
                each.data = draw(self._shape)[rows] if each is toy else draw(_small(self._real[key]))
            Snapshot(optimizer).substitute(self._toys)
            for group in optimizer.param_groups:
                group.update(for_trial(settings_of(group), lr=0.1))  # a schedule may start at a rate of zero
            settings = settings_of(optimizer.param_groups[self._candidate.group_index])
            with patched(optimizer, state=first_state(optimizer, settings, list(self._toys.values()))):
                start, history = Snapshot(optimizer), []
                for scale in _SCALES:
                    grad = scale * draw(self._shape)[rows]
                    for each in self._neighbours:
                        each.grad = scale * draw(each.shape)
                    step = self._step_apart if as_a_run else self._step_together
                    step(grad.to_sparse(1) if self._sparse else grad)
                    history.append(toy.detach().clone())
                counts = [float(value) for value in optimizer.state[toy].values() if _is_number(value)]
                if not self._candidate.is_alone:
                    counts += start.counts()
                neighbours = [each.detach().clone() for each in self._neighbours]
                return _Outcome(history, neighbours, counts, start.has_changed_attributes())

    def _step_together(self, grad: Tensor) -> None:
        """A second call of the closure gives another gradient, so that it shows."""
        factors = iter(range(1, 1000))

        def closure() -> Tensor:
            self._toy.grad = grad * next(factors)
            return torch.tensor(0.7)

        self._toy.grad = grad
        options: dict[str, Any] = {} if self._candidate.is_alone else {"closure": closure}
        type(self._optimizer).step(self._optimizer, **options)

    def _step_apart(self, grad: Tensor) -> None:
        optimizer = self._optimizer
        group = optimizer.param_groups[self._candidate.group_index]
        settings, before = settings_of(group), Snapshot(optimizer)
        if not self._candidate.is_alone:
            type(optimizer).step(optimizer)
        with before.rewound(), RowsApart(self._shape[1]) if self._is_table else nullcontext():
            changed = own_step(optimizer, settings, self._toy, self._toy.detach(), grad)
        group.update(changed)


@contextmanager
def undone(optimizer: Optimizer) -> Iterator[None]:
    """The block calls no step hook, and leaves no trace in the optimizer's attributes or in the random state."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
        torch_compat.without_step_hooks(optimizer),
    ):
        snapshot = None if known_class(optimizer) else Snapshot(optimizer)
        try:
            yield
        finally:
            if snapshot:
                snapshot.restore()


def first_state(like: Optimizer, settings: Settings, toys: list[nn.Parameter]) -> defaultdict[Any, Any]:
    """What the optimizer's constructor makes, as Adagrad's does."""
    accepted = inspect.signature(type(like)).parameters
    try:
        state = type(like)(toys, **{key: value for key, value in settings.items() if key in accepted}).state
    except Exception:  # it takes more than its groups show, and has made no state that we can repeat
        return defaultdict(dict, general_state(like.state))
    return defaultdict(dict, state)


def for_trial(settings: Settings, **changes: Any) -> Settings:
    """For toys on the CPU."""
    if isinstance(settings.get("lr"), Tensor):
        changes.setdefault("lr", float(settings["lr"]))
    changes |= {"fused": None, "capturable": False}
    return {key: changes.get(key, value) for key, value in settings.items()}


def toy_shape(table: Tensor) -> tuple[int, ...]:
    """The table's own, unless that is large, since some optimizers treat matrices by their size."""
    count, width = table.shape
    rows = min(max(count, _FEWEST_ROWS), max(_TABLE_NUMBERS // width, _ROWS_OF_A_WIDE_TABLE))
    return rows + (rows == width), width  # in a square, columns would pass for rows


def _small(parameter: Tensor) -> tuple[int, ...]:
    return tuple(min(size, 3) for size in parameter.shape)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _are_close(expected: Tensor, found: Tensor) -> bool:
    """An optimizer may compute in float32, where one formula can round a number in two ways."""
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    return torch.allclose(expected, found, rtol=0, atol=1e-6 * largest, equal_nan=True)
