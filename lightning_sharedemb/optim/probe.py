"""Find out, on a toy table, whether an optimizer can step a table shard by shard."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from lightning_sharedemb.optim.updates import Settings, formula, own_step

_ROWS, _WIDTH, _STEPS = 6, 5, 3
_CHOICES = "SGD, Adagrad, RowWiseAdagrad, SparseAdam, Adam or AdamW"


def state_per_row(optimizer: Optimizer, settings: Settings, name: str, width: int, sparse: bool, plain: bool) -> int:
    """The numbers of optimizer state that each row needs. An optimizer that does not treat rows apart is refused."""
    cls = type(optimizer)
    sparse_grads = sparse and (formula(optimizer) is None or isinstance(optimizer, SparseAdam))
    other = "keep the table whole with `shard=[]`" if plain else "give the table its own with `optimizer=`"
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), warnings.catch_warnings(action="ignore"):
            whole, state = _train(optimizer, settings, slice(None), sparse_grads)
            split = [_train(optimizer, settings, slice(rank, None, 2), sparse_grads)[0] for rank in range(2)]
    except Exception as error:
        dense = ", build it with sparse=False," if sparse else ""
        raise ValueError(
            f"{cls.__name__} cannot step the sharded {'sparse' if sparse else 'dense'} table '{name}'. It must be"
            f" elementwise and take such gradients, but on a trial it raised {type(error).__name__}: {error}\n"
            f"Use {_CHOICES}{dense} or {other}."
        ) from error
    if not all(torch.allclose(whole[rank::2], part, rtol=0, atol=1e-9) for rank, part in enumerate(split)):
        raise ValueError(
            f"{cls.__name__} cannot step the sharded table '{name}': it is not elementwise, so its result would depend"
            f" on how rows are split.\nUse {_CHOICES}, or {other}."
        )
    shapes = [value.shape for value in state.values() if isinstance(value, Tensor)]
    return sum(width if len(shape) > 1 and shape[1] > 1 else 1 for shape in shapes if shape[:1] == (_ROWS,))


def _train(like: Optimizer, settings: Settings, rows: slice, sparse: bool) -> tuple[Tensor, dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    values, *grads = torch.randn(1 + _STEPS, _ROWS, _WIDTH, dtype=torch.float64, generator=generator)[:, rows]
    weight = torch.nn.Parameter(values.contiguous())
    trial = {"lr": 0.1, "fused": None, "capturable": False}  # a schedule may start at a rate of zero
    settings = {key: trial.get(key, value) for key, value in settings.items()}
    accepted = inspect.signature(type(like)).parameters
    try:
        optimizer = type(like)([weight], **{key: value for key, value in settings.items() if key in accepted})
    except TypeError:  # its constructor takes more than its groups show, and has made no state that we can repeat
        optimizer = object.__new__(type(like))
        vars(optimizer).update(vars(like), state=type(like.state)(dict))
    for grad in grads:
        own_step(optimizer, settings, weight, weight.detach(), grad.to_sparse(1) if sparse else grad.contiguous())
    return weight.detach(), optimizer.state[weight]
