"""Find out, on a toy table, whether an optimizer can step a table shard by shard."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.optim.formulas import Settings, known_class, own_step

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


def probe(optimizer: Optimizer, settings: Settings, table: Table) -> StateLayout:
    """The state that the table will need. An optimizer that does not treat rows apart is refused."""
    if not table.sparse:
        return _probe(optimizer, settings, table, sparse_grads=False)
    try:
        dense = _probe(optimizer, settings, table, sparse_grads=False)
    except ValueError as error:
        try:
            return _probe(optimizer, settings, table, sparse_grads=True)._replace(takes_dense=False)
        except ValueError:
            raise error from error.__cause__
    return _probe(optimizer, settings, table, sparse_grads=True) if _is_sparse(optimizer, table.lazy) else dense


def _probe(optimizer: Optimizer, settings: Settings, table: Table, sparse_grads: bool) -> StateLayout:
    cls = type(optimizer)
    name = table.name
    sparse = sparse_grads
    other = "keep the table whole with `shard=[]`" if table.plain else "give the table its own with `optimizer=`"
    try:
        with _quietly():
            whole, state = _train(optimizer, settings, slice(None), sparse_grads)
            shards = [_train(optimizer, settings, slice(rank, None, 2), sparse_grads).rows for rank in range(2)]
    except Exception as error:
        kind = "sparse" if sparse else "dense"
        dense = ", build it with sparse=False," if sparse else ""
        raise ValueError(
            f"{cls.__name__} cannot step the sharded {kind} table '{name}'. It must be"
            f" elementwise and take such gradients, but on a trial it raised {type(error).__name__}: {error}\n"
            f"Use {_CHOICES}{dense} or {other}."
        ) from error
    if not all(torch.allclose(whole[rank::2], shard, rtol=0, atol=1e-9) for rank, shard in enumerate(shards)):
        raise ValueError(
            f"{cls.__name__} cannot step the sharded table '{name}': it is not elementwise, so its result would depend"
            f" on how rows are split.\nUse {_CHOICES}, or {other}."
        )
    return _layout(state)


def state_per_row(optimizer: Optimizer, settings: Settings, width: int, sparse: bool) -> int:
    """For a replicated embedding. Only torch's optimizers and ours are tried, since a trial runs their code."""
    if known_class(optimizer) is None and not type(optimizer).__module__.startswith("torch.optim."):
        return 0
    try:
        with _quietly():
            trial = _train(optimizer, settings, slice(None), sparse)
            return _layout(trial.state).numbers_per_row(width)
    except Exception:  # torch says what is wrong at the first step, if it is a fault at all
        return 0


def fresh_state(optimizer: Optimizer, settings: Settings, sparse: bool) -> dict[str, float]:
    """What each column holds for a row that has never had a gradient, such as Adagrad's first accumulator."""
    with _quietly():
        weight = torch.nn.Parameter(torch.zeros(_ROWS, _WIDTH, dtype=torch.float64))
        settings = _for_trial(settings)
        trial = _like(optimizer, settings, weight)
        grad = torch.zeros_like(weight)
        try:
            own_step(trial, settings, weight, weight.detach(), grad)
        except Exception:
            trial = _like(optimizer, settings, weight)
            own_step(trial, settings, weight, weight.detach(), grad.to_sparse(1))
    state = trial.state[weight]
    return {name: float(state[name].to_dense().flatten()[0]) for name in state.keys() - _layout(state).others}


def _is_sparse(optimizer: Optimizer, sparse: bool) -> bool:
    """Whether its own step gets sparse gradients from a table that is ``sparse`` or not."""
    return sparse and (known_class(optimizer) is None or isinstance(optimizer, SparseAdam))


@contextmanager
def _quietly() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
        yield


def _layout(state: dict[str, Any]) -> StateLayout:
    columns = {key: v for key, v in state.items() if isinstance(v, Tensor) and v.shape[:1] == (_ROWS,)}
    narrow = frozenset(key for key, column in columns.items() if column.numel() == _ROWS)
    return StateLayout(frozenset(columns) - narrow, narrow, frozenset(state) - frozenset(columns))


class _Trained(NamedTuple):
    """Some rows of the toy table after a few steps, and their optimizer state."""

    rows: Tensor
    state: dict[str, Any]


def _train(like: Optimizer, settings: Settings, rows: slice, sparse: bool) -> _Trained:
    generator = torch.Generator().manual_seed(0)
    values, *grads = torch.randn(1 + _STEPS, _ROWS, _WIDTH, dtype=torch.float64, generator=generator)[:, rows]
    weight = torch.nn.Parameter(values.contiguous())
    settings = _for_trial(settings, lr=0.1)  # a schedule may start at a rate of zero
    optimizer = _like(like, settings, weight)
    for grad in grads:
        grad = grad.to_sparse(1) if sparse else grad.contiguous()
        settings.update(own_step(optimizer, settings, weight, weight.detach(), grad))
    return _Trained(weight.detach(), optimizer.state[weight])


def _for_trial(settings: Settings, **changes: Any) -> Settings:
    changes |= {"fused": None, "capturable": False}
    return {key: changes.get(key, value) for key, value in settings.items()}


def _like(like: Optimizer, settings: Settings, weight: Tensor) -> Optimizer:
    accepted = inspect.signature(type(like)).parameters
    try:
        return type(like)([weight], **{key: value for key, value in settings.items() if key in accepted})
    except TypeError:  # its constructor takes more than its groups show, and has made no state that we can repeat
        optimizer = object.__new__(type(like))
        vars(optimizer).update(vars(like), state=type(like.state)(dict))
        return optimizer
