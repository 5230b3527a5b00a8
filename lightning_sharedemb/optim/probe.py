"""Find out what state an optimizer keeps for a table, and refuse one that cannot step it shard by shard."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim.formulas import Settings, has_replaced_step, known_class, own_step, settings_of
from lightning_sharedemb.optim.rows_apart import RowsApart, RowsJoined
from lightning_sharedemb.optim.snapshot import Snapshot
from lightning_sharedemb.optim.trial import Candidate, Trial, first_state, for_trial, undone
from lightning_sharedemb.table.table import Table

_ROWS = 6
_WIDTH = 5
_STEPS = 3
_CHOICES = "SGD, Adagrad, RowWiseAdagrad, SparseAdam, Adam or AdamW"


class StateLayout(NamedTuple):
    """The names in an optimizer's state, by kind. A *column* has an entry for each row, and is sharded as rows are."""

    wide_columns: frozenset[str]
    narrow_columns: frozenset[str]
    others: frozenset[str]
    takes_dense: bool = True
    """Whether the optimizer's step accepts a dense gradient."""

    def numbers_per_row(self, width: int) -> int:
        return width * len(self.wide_columns) + len(self.narrow_columns)

    def is_column(self, name: str, value: object) -> bool:
        """State that the trial has not seen, such as momentum that starts later, counts unless it is a scalar."""
        return isinstance(value, Tensor) and value.dim() > 0 and name not in self.others


def probe(candidate: Candidate, table: Table) -> StateLayout:
    """The state that the table will need. An optimizer whose step on shards differs from its usual one is refused."""
    optimizer = candidate.optimizer
    if obstacle := _obstacle(optimizer):
        raise refusal(optimizer, table, obstacle)
    settings = settings_of(optimizer.param_groups[candidate.group_index])
    is_known = known_class(optimizer) is not None
    dense = _state_or_error(optimizer, settings, sparse=False)
    takes_dense = not isinstance(dense, Exception)
    sparse = table.sparse and (not takes_dense or (table.lazy and not is_known))
    state = _state_or_error(optimizer, settings, sparse=True) if sparse else dense
    if isinstance(state, Exception):
        error = dense if isinstance(dense, Exception) else state
        hint = " It takes dense gradients, so you can also leave out sparse=True, or pass sparse=False."
        raise ValueError(
            f"{type(optimizer).__name__} cannot step the sharded {'sparse' if table.sparse else 'dense'} table"
            f" '{table.name}'. It must be elementwise and take such gradients, but on a trial it raised"
            f" {type(error).__name__}: {error}\n{_remedy(table)}{hint if takes_dense else ''}"
        ) from error
    if not is_known and (objection := Trial(candidate, is_table=True, sparse=sparse).objection()):
        raise refusal(optimizer, table, objection)
    return _layout(state)._replace(takes_dense=takes_dense)


def probe_shared(candidate: Candidate) -> None:
    """A parameter that several models hold is whole, but it too is stepped apart from the optimizer's others."""
    optimizer = candidate.optimizer
    objection = _obstacle(optimizer)
    if objection is None and known_class(optimizer) is None:
        sparse = isinstance(optimizer, torch.optim.SparseAdam)
        objection = Trial(candidate, is_table=False, sparse=sparse).objection()
    if objection:
        raise ValueError(
            f"{type(optimizer).__name__} cannot step a parameter that several models share: {objection}.\nUse"
            f" {_CHOICES}, or leave the parameter to another model's optimizer."
        )


@contextmanager
def watched(optimizer: Optimizer, table: Table) -> Iterator[None]:
    """Around a step on a shard, since no trial shows what an optimizer does later, or to a larger table."""
    try:
        with nullcontext() if known_class(optimizer) else RowsApart(table.width):
            yield
    except RowsJoined as error:
        raise refusal(optimizer, table, str(error)) from error


def refusal(optimizer: Optimizer, table: Table, reason: str) -> ValueError:
    name = type(optimizer).__name__
    return ValueError(f"{name} cannot step the sharded table '{table.name}': {reason}.\n{_remedy(table)}")


def state_per_row(optimizer: Optimizer, settings: Settings, width: int, sparse: bool) -> int:
    """For a replicated embedding. Only torch's optimizers and ours are tried, since a trial runs their code."""
    if known_class(optimizer) is None and not type(optimizer).__module__.startswith("torch.optim."):
        return 0
    state = _state_or_error(optimizer, settings, sparse)
    if isinstance(state, Exception):  # torch says what is wrong at the first step, if it is a fault at all
        return 0
    return _layout(state).numbers_per_row(width)


def fresh_state(optimizer: Optimizer, settings: Settings, sparse: bool) -> dict[str, float]:
    """What each column holds for a row that has never had a gradient, such as Adagrad's first accumulator."""
    state = _state_or_error(optimizer, settings, sparse=False, value=0, steps=1)
    if isinstance(state, Exception):
        state = _state_or_error(optimizer, settings, sparse, value=0, steps=1)
    if isinstance(state, Exception):
        raise state
    return {name: float(state[name].to_dense().flatten()[0]) for name in state.keys() - _layout(state).others}


def _remedy(table: Table) -> str:
    other = "keep the table whole with `shard=[]`" if table.plain else "give the table its own with `optimizer=`"
    return f"Use {_CHOICES}, or {other}."


def _obstacle(optimizer: Optimizer) -> str | None:
    """A reason to refuse it that takes no trial."""
    if has_replaced_step(optimizer):
        return "its `step` has been replaced by a function, which would not see this gradient. Use a step hook for that"
    return None if known_class(optimizer) else Snapshot(optimizer).obstacle


def _state_or_error(
    optimizer: Optimizer, settings: Settings, sparse: bool, value: float = 1, steps: int = _STEPS
) -> dict[str, Any] | Exception:
    """The state of a toy table after some steps. Its first rows and its gradients are all ``value``."""
    settings = for_trial(settings)
    with undone(optimizer):
        weight = nn.Parameter(torch.full((_ROWS, _WIDTH), value, dtype=torch.float64))
        grad = weight.detach().clone()
        if sparse:
            grad = torch.sparse_coo_tensor(torch.arange(_ROWS)[None], grad, check_invariants=False).coalesce()
        try:
            with patched(optimizer, state=first_state(optimizer, settings, [weight])):
                for _ in range(steps):
                    settings.update(own_step(optimizer, settings, weight, weight.detach(), grad))
                return optimizer.state[weight]
        except Exception as error:
            return error


def _layout(state: dict[str, Any]) -> StateLayout:
    columns = {key: v for key, v in state.items() if isinstance(v, Tensor) and v.shape[:1] == (_ROWS,)}
    narrow = frozenset(key for key, column in columns.items() if column.numel() == _ROWS)
    return StateLayout(frozenset(columns) - narrow, narrow, frozenset(state) - frozenset(columns))
