"""The optimizers whose step we know, as the fused kernels' formulas, and a way to run any other's own step."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer, SparseAdam

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels.arguments import Formula, Rates
from lightning_sharedemb.optim.rowwise import RowWiseAdagrad
from lightning_sharedemb.transport import fsdp

Settings = dict[str, Any]
"""A parameter group without its parameters."""

PARAMETER_LISTS = ("params", "param_names")
"""The entries of a parameter group that are no settings."""


class Fused(NamedTuple):
    """One parameter group's step, for a kernel. Its state has the names and types that torch's optimizer keeps."""

    formula: Formula
    rates: Callable[[float], Rates]
    """For a table's step of that number, counted from 1."""
    columns: tuple[str, ...] = ()
    first_value: float = 0.0
    count_type: type | None = None
    """That of the ``step`` entry of the state, if there is one."""


def settings_of(group: dict[str, Any]) -> Settings:
    settings = dict(group)
    for key in PARAMETER_LISTS:
        settings.pop(key, None)
    return settings


def known_class(optimizer: Optimizer) -> type[Optimizer] | None:
    """The known optimizer whose ``step`` this one has. A subclass that changes any part of that has none."""
    return _class_of(cast(type, type(optimizer)), type(optimizer).step)


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether user code has assigned a function to ``optimizer.step``. Schedulers and a run do that too."""
    step = _without_torch_wrappers(optimizer.step)
    return step is not _without_torch_wrappers(type(optimizer).step) and _package_of(step) != "lightning_sharedemb"


def general_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of an optimizer's state that belong to no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def fused_step(optimizer: Optimizer, settings: Settings, is_dense: bool, dtype: torch.dtype) -> Fused | None:
    """``is_dense`` says whether the result must be that of a dense gradient, in a table of that ``dtype``."""
    known = known_class(optimizer)
    if known is None or (known is SGD and settings["momentum"] and not is_dense):  # torch then keeps a sparse buffer
        return None
    if is_dense and dtype.itemsize < 4 and needs_every_row(optimizer, settings):  # torch rounds after each operation
        return None
    return _FUSED[known]({**optimizer.defaults, **settings})


def is_lazy(optimizer: Optimizer, settings: Settings) -> bool:
    """Whether a dense step would move rows whose gradient is zero, which our step on a sparse gradient does not."""
    known = known_class(optimizer)
    return known is Adam or bool(known and settings.get("weight_decay"))


def needs_every_row(optimizer: Optimizer, settings: Settings) -> bool:
    """Whether it may take a step on all rows to get the result of a dense gradient."""
    known = known_class(optimizer)
    return known is None or is_lazy(optimizer, settings) or (known is SGD and bool(settings["momentum"]))


def describe(optimizer: Optimizer, settings: Settings, is_dense: bool, is_fused: bool) -> str:
    if is_dense:
        how = "dense"
    elif is_lazy(optimizer, settings):
        how = "lazy"
    elif is_fused:
        how = "fused"
    else:
        how = "own step"
    return f"{type(optimizer).__name__} ({how})"


def name_of(optimizer: Optimizer, settings: Settings) -> str:
    return type(optimizer).__name__ + (" with momentum" if settings.get("momentum") else "")


def sign_of(settings: Settings) -> float:
    return -1.0 if settings.get("maximize") else 1.0


@torch.no_grad()
def own_step(optimizer: Optimizer, settings: Settings, parameter: Tensor, values: Tensor, grad: Tensor) -> Settings:
    """Run the optimizer's step on ``values`` alone, with the state of ``parameter``. Its hooks do not fire.

    Returns the settings that the step has changed, since some optimizers count their steps there.
    """
    stand_in = torch.nn.Parameter(values)
    stand_in.grad = grad
    vars(stand_in).update({name: value for name, value in vars(parameter).items() if name != "table"})
    given = dict(settings)
    state = optimizer.state[parameter]
    if values.device != parameter.device:  # a table in host memory, under an optimizer that was set up for a GPU
        for key in ("fused", "capturable"):
            if key in given:
                given[key] = False
    if given.get("fused") or given.get("capturable"):  # these keep their counts on the device
        state.update({key: value.to(values.device) for key, value in state.items() if isinstance(value, Tensor)})
    group = {**given, "params": [stand_in]}
    for built in optimizer.param_groups:
        if "param_names" in built and (places := [n for n, held in enumerate(built["params"]) if held is parameter]):
            group["param_names"] = [built["param_names"][places[0]]]
    states = defaultdict(dict, {**general_state(optimizer.state), stand_in: state})
    with patched(optimizer, param_groups=[group], state=states), torch_compat.without_step_hooks(optimizer):
        type(optimizer).step(optimizer)
    optimizer.state.update({**general_state(states), parameter: states[stand_in]})
    if not fsdp.local(stand_in).is_set_to(fsdp.local(values)):
        values.copy_(stand_in)
    return {key: value for key, value in settings_of(group).items() if key not in given or given[key] is not value}


@functools.lru_cache
def _class_of(cls: type[Optimizer], step: Callable[..., Any]) -> type[Optimizer] | None:
    for known in _FUSED:
        if _without_torch_wrappers(known.step) is _without_torch_wrappers(step):
            helpers = [name for name in vars(known) if name.startswith("_") and not name.startswith("__")]
            pairs = [map(_without_torch_wrappers, (getattr(cls, name, None), getattr(known, name))) for name in helpers]
            return known if all(own is theirs for own, theirs in pairs) else None
    return None


def _without_torch_wrappers(function: Any) -> Any:
    """torch wraps a step for hooks, schedulers, grad mode and its compiler. Another's wrapper may change it."""
    function = getattr(function, "__func__", function)
    while hasattr(function, "__wrapped__") and _package_of(function) == "torch":
        function = function.__wrapped__
    return function


def _package_of(function: Any) -> str:
    """Where its code is from. ``functools.wraps`` makes ``__module__`` name that of another function."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def _sgd(settings: Settings) -> Fused | None:
    momentum = float(settings["momentum"])
    rates = Rates(float(settings["lr"]), float(settings["weight_decay"]), sign_of(settings), rate1=momentum)
    if not momentum:
        return Fused(Formula.SGD, lambda step: rates)
    if settings["dampening"]:  # which makes the first step differ from the others
        return None
    return Fused(
        Formula.NESTEROV if settings["nesterov"] else Formula.MOMENTUM, lambda step: rates, ("momentum_buffer",)
    )


def _adagrad(formula: Formula, settings: Settings) -> Fused:
    lr = float(settings["lr"])
    decay = float(settings["weight_decay"])
    sign = sign_of(settings)

    def rates(step: float) -> Rates:
        decayed_lr = lr / (1 + (step - 1) * settings["lr_decay"])
        return Rates(decayed_lr, decay, sign, float(settings["eps"]))

    return Fused(formula, rates, ("sum",), first_value=settings["initial_accumulator_value"], count_type=Tensor)


def _adam(settings: Settings, is_sparse_adam: bool = False) -> Fused:
    lr = float(settings["lr"])
    decay = float(settings.get("weight_decay", 0))
    shrink = 1.0
    beta1, beta2 = map(float, settings["betas"])
    if settings.get("decoupled_weight_decay"):
        decay, shrink = 0.0, 1 - lr * decay

    def rates(step: float) -> Rates:
        correction = math.sqrt(1 - beta2**step)
        eps = float(settings["eps"])
        if not is_sparse_adam:  # Adam adds eps after correcting the second moment's bias, and SparseAdam before.
            eps *= correction
        return Rates(lr * correction / (1 - beta1**step), decay, sign_of(settings), eps, 1 - beta1, 1 - beta2, shrink)

    if settings.get("amsgrad"):
        return Fused(Formula.AMSGRAD, rates, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), count_type=Tensor)
    return Fused(Formula.ADAM, rates, ("exp_avg", "exp_avg_sq"), count_type=int if is_sparse_adam else Tensor)


_FUSED: dict[type[Optimizer], Callable[[Settings], Fused | None]] = {
    SGD: _sgd,
    Adagrad: functools.partial(_adagrad, Formula.ADAGRAD),
    RowWiseAdagrad: functools.partial(_adagrad, Formula.ROWWISE_ADAGRAD),
    SparseAdam: functools.partial(_adam, is_sparse_adam=True),
    Adam: _adam,
}
