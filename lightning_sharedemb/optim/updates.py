"""One optimizer's update of one shard: a fused kernel where we know the formula, else the optimizer's own step."""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer, SparseAdam

from lightning_sharedemb import kernels, torch_compat
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.kernels import buffers
from lightning_sharedemb.optim.rowwise import RowWiseAdagrad
from lightning_sharedemb.patching import patched

Settings = dict[str, Any]
"""A parameter group without its parameters."""
State = dict[str, Any]
_REBUILD = "It belongs to a table of another size, or to other ranks. Build a new optimizer, or resize its state too."
Fused = Callable[[Tensor, Tensor, Tensor, State, Settings], None]


def settings_of(group: dict[str, Any]) -> Settings:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def formula(optimizer: Optimizer) -> type[Optimizer] | None:
    """The known optimizer whose ``step`` this one has. A subclass with a step of its own has none."""
    return _formula_of(type(optimizer).step)


@functools.lru_cache
def _formula_of(step: Callable[..., Any]) -> type[Optimizer] | None:
    return _STEPS.get(inspect.unwrap(step))


def fused_update(optimizer: Optimizer, settings: Settings) -> Fused | None:
    known = formula(optimizer)
    return None if known is None or (known is SGD and settings["momentum"]) else _FUSED[known]


def describe(optimizer: Optimizer, settings: Settings, sparse: bool) -> str:
    known = formula(optimizer)
    if not sparse:
        how = "dense"
    elif known is Adam or (known and settings.get("weight_decay")):
        how = "lazy"
    else:
        how = "fused" if fused_update(optimizer, settings) else "own step"
    return f"{type(optimizer).__name__} ({how})"


def update_shard(optimizer: Optimizer, settings: Settings, weight: Tensor, table: Table) -> None:
    shard, gradient = table.rows, table.gradient
    assert gradient is not None
    if any(
        isinstance(v, Tensor) and v.dim() and v.shape[0] != shard.shape[0] for v in optimizer.state[weight].values()
    ):
        localize(optimizer.state[weight], table)  # the user has loaded whole state
    if not gradient.sparse:
        return own_step(optimizer, settings, weight, shard, gradient.values())
    rows, values = gradient.touched()
    if fused := fused_update(optimizer, settings):
        return fused(shard, rows, values.contiguous(), optimizer.state[weight], {**optimizer.defaults, **settings})
    if formula(optimizer) is SGD and (decay := settings["weight_decay"]):
        values = values + _sign(settings) * decay * shard[rows]
        settings = {**settings, "weight_decay": 0}
    grad = torch.sparse_coo_tensor(rows[None], values, shard.shape, check_invariants=False).coalesce()
    own_step(optimizer, settings, weight, shard, grad)
    state = optimizer.state[weight]
    state.update({key: value.coalesce() for key, value in state.items() if getattr(value, "is_sparse", False)})


@torch.no_grad()
def own_step(optimizer: Optimizer, settings: Settings, parameter: Tensor, values: Tensor, grad: Tensor) -> None:
    """Run the optimizer's step on ``values`` alone, with the state of ``parameter``. Its hooks do not fire.

    What the step writes to its parameter group is written to ``settings``.
    """
    stand_in = torch.nn.Parameter(values)
    stand_in.grad = grad
    group = {**settings, "params": [stand_in]}
    on_host = values.device != parameter.device  # a table in host memory, under an optimizer that was set up for a GPU
    overrides: Settings = {key: False for key in ("fused", "capturable") if on_host and key in group}
    group.update(overrides)
    state = defaultdict(dict, {stand_in: optimizer.state[parameter]})
    step = type(optimizer).step
    with patched(optimizer, param_groups=[group], state=state):
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]
    optimizer.state[parameter] = state[stand_in]
    settings.update({key: value for key, value in settings_of(group).items() if key not in overrides})
    if not stand_in.is_set_to(values):
        values.copy_(stand_in)


def localize(state: State, table: Table, whole: bool = False) -> None:
    """Keep this rank's rows of whatever has a row for each id, beside the shard. ``whole`` admits no shard's state."""
    shard, rank, size = table.rows, table.world.rank, table.world.size
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) and shard.is_cpu else value
            continue
        dtype = shard.dtype if value.is_floating_point() else value.dtype
        if len(value) != table.count and value.numel() > 1 and (whole or len(value) != len(shard)):
            raise ValueError(
                f"The optimizer's {key!r} has {len(value):,} rows, and '{table.name}' has {table.count:,}. {_REBUILD}"
            )
        if len(value) != table.count:
            state[key] = value.to(shard.device, dtype)
        elif value.is_sparse:
            ids, values = torch_compat.sparse_parts(value)
            own = ids[0] % size == rank
            shape = (len(shard), *value.shape[1:])
            local = torch.sparse_coo_tensor(ids[:, own] // size, values[own], shape, check_invariants=True)
            state[key] = local.to(shard.device, dtype).coalesce()
        else:
            state[key] = buffers.allocate((len(shard), *value.shape[1:]), dtype, shard.device).copy_(value[rank::size])


def _sign(settings: Settings) -> float:
    return -1.0 if settings.get("maximize") else 1.0


def _state(state: State, key: str, like: Tensor, shape: tuple[int, ...], value: float = 0.0) -> Tensor:
    if key not in state:
        state[key] = buffers.allocate(shape, like.dtype, like.device).fill_(value)
    if state[key].shape != shape:  # the kernels check no bounds
        raise ValueError(f"The optimizer's {key!r} has shape {tuple(state[key].shape)}, not {tuple(shape)}. {_REBUILD}")
    state[key] = state[key].to(like).contiguous()
    return state[key]


def _step_tensor(step: float) -> Tensor:
    return torch.scalar_tensor(step, dtype=torch.float32, device="cpu")


def _count_step(state: State, kind: Callable[[float], Any] = _step_tensor) -> float:
    """``kind`` makes what torch's optimizer keeps there, so that checkpoints fit it."""
    step = float(state.get("step", 0)) + 1
    state["step"] = kind(step)
    return step


def _sgd(shard: Tensor, rows: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
    decay = float(settings["weight_decay"])
    kernels.sgd(shard, rows, grad, lr=float(settings["lr"]), weight_decay=decay, sign=_sign(settings))


def _adagrad(per_row: bool) -> Fused:
    def update(shard: Tensor, rows: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        shape = shard.shape[:1] if per_row else shard.shape
        sums = _state(state, "sum", shard, shape, settings["initial_accumulator_value"])
        lr = float(settings["lr"]) / (1 + (_count_step(state) - 1) * settings["lr_decay"])
        kernel = kernels.rowwise_adagrad if per_row else kernels.adagrad
        decay = float(settings["weight_decay"])
        kernel(shard, sums, rows, grad, lr=lr, eps=settings["eps"], weight_decay=decay, sign=_sign(settings))

    return update


def _adam(sparse_adam: bool) -> Fused:
    """Adam adds ``eps`` after correcting the second moment's bias, and SparseAdam before."""

    def update(shard: Tensor, rows: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        step = _count_step(state, int if sparse_adam else _step_tensor)
        lr, decay = float(settings["lr"]), float(settings.get("weight_decay", 0))
        beta1, beta2 = map(float, settings["betas"])
        correction = math.sqrt(1 - beta2**step)
        decoupled = settings.get("decoupled_weight_decay", False)
        kernels.adam(
            shard,
            _state(state, "exp_avg", shard, shard.shape),
            _state(state, "exp_avg_sq", shard, shard.shape),
            _state(state, "max_exp_avg_sq", shard, shard.shape) if settings.get("amsgrad") else None,
            rows,
            grad,
            step_size=lr * correction / (1 - beta1**step),
            beta1=beta1,
            beta2=beta2,
            eps=settings["eps"] * (1 if sparse_adam else correction),
            weight_decay=0.0 if decoupled else decay,
            shrink=1 - lr * decay if decoupled else 1.0,
            sign=_sign(settings),
        )

    return update


_FUSED: dict[type[Optimizer], Fused] = {
    SGD: _sgd,
    Adagrad: _adagrad(per_row=False),
    RowWiseAdagrad: _adagrad(per_row=True),
    SparseAdam: _adam(sparse_adam=True),
    Adam: _adam(sparse_adam=False),
}
_STEPS = {inspect.unwrap(known.step): known for known in _FUSED}
