"""Every private torch name that the package uses. ``base/torch_names.py`` checks that each one exists."""

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lightning_sharedemb.base import torch_names
from lightning_sharedemb.base.patching import patched

torch_names.check()  # which also imports the private modules that are named below

T = TypeVar("T", bound=Tensor)

BatchNorm = nn.modules.batchnorm._BatchNorm
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
shallow_copy_check = torch._has_compatible_shallow_copy_type
has_storage = torch._C._has_storage
"""False for sparse tensors, and for those that ``vmap`` makes."""
CudaSyncBatchNorm = nn.modules._functions.SyncBatchNorm
profiler_is_running = torch.autograd._profiler_enabled
reshaped = torch.ops.aten._unsafe_view.default
"""``view`` for a tensor that nobody else uses. To autograd the result is a fresh tensor, free of a view's limits."""
inside_transform = torch._C._are_functorch_transforms_active
"""Whether ``vmap``, ``grad`` or another transform of ``torch.func`` is at work."""
outside_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
no_torch_function = torch._C._disabled_torch_function_impl
leaves = torch.utils._pytree.tree_leaves
map_only = torch.utils._pytree.tree_map_only
Operator = torch._ops.OpOverload
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_optimizers = importlib.import_module("torch.optim.optimizer")


def make_subclass(cls: type[T], data: Tensor, requires_grad: bool) -> T:
    return Tensor._make_subclass(cls, data, requires_grad)


def make_wrapper(cls: type[T], size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype) -> T:
    """A tensor without memory, whose ``__torch_dispatch__`` answers for all else, even its device.

    To torch it is of the ``meta`` kind, so that ``ordinary.data = wrapper`` is an error and not a null pointer.
    """
    meta = torch.device("meta")
    return Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=meta, dispatch_device=True)


def go_before_jagged(cls: type[Tensor]) -> None:
    """In a call that has both, a jagged tensor would switch off the ``__torch_function__`` of ``cls``."""
    jagged: Any = importlib.import_module("torch.nested._internal.nested_tensor").NestedTensor
    original = jagged.__torch_function__.__func__

    def unless_ours(own: type, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, cls) for each in types):
            return NotImplemented
        return original(own, func, types, args, kwargs)

    jagged.__torch_function__ = classmethod(unless_ours)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """torch's own ``tensor.data = data``, for a subclass that overrides it."""
    with without_subclass_dispatch():
        _DATA.__set__(tensor, data)


def get_grad(tensor: Tensor) -> Tensor | None:
    """torch's own ``tensor.grad``."""
    with without_subclass_dispatch():
        return _GRAD.__get__(tensor)


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    with without_subclass_dispatch():
        _GRAD.__set__(tensor, grad)


def replace_memory(tensor: Tensor, values: Tensor) -> None:
    """``tensor.data = values``, which torch refuses for one on ``meta``. It keeps its class, attributes and hooks."""
    other = make_subclass(type(tensor), values, tensor.requires_grad)
    vars(other).update(vars(tensor))
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch.utils.swap_tensors(tensor, other)
    for name, registered in hooks.items():
        if registered:
            setattr(tensor, name, registered)


def change_tensors(rnn: nn.RNNBase, change: Callable[[Tensor], None]) -> None:
    """An RNN has weak references to its weights, which :func:`replace_memory` refuses. It drops them during this."""

    def changed(tensor: Tensor) -> Tensor:
        change(tensor)
        return tensor

    rnn._apply(changed, recurse=False)


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """torch's attention layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def with_fan_out(rows: Tensor, count: int) -> AbstractContextManager[None]:
    """In the block, ``nn.init`` scales its draws for the 2-D ``rows`` as it would for ``count`` of them."""
    original = nn.init._calculate_fan_in_and_fan_out

    def fans(tensor: Tensor) -> tuple[int, int]:
        return (rows.shape[1], count) if tensor.is_set_to(rows) else original(tensor)

    return patched(nn.init, _calculate_fan_in_and_fan_out=fans)


def schema(operator: Operator) -> Any:
    return operator._schema


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor, without the sort that the public accessors require."""
    with without_subclass_dispatch():
        return tensor._indices(), tensor._values()


def memory_holds_values(tensor: Tensor) -> bool:
    """False where torch keeps a negation, a conjugate or all zeros as a flag. Autograd makes each, and slices them."""
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def ops_are_observed() -> bool:
    """Whether a tracer or forward-mode differentiation is at work. Neither sees what a compiled kernel does."""
    return torch._C._len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """A counter that every in-place change raises."""
    return tensor._version


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of consecutive parts of ``flat``, without a Python call for each."""
    return torch._utils._unflatten_dense_tensors(flat, like)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live name-to-parameter dictionary. Writing to it bypasses ``__setattr__``."""
    return module._parameters


@contextmanager
def without_parameter(module: nn.Module, name: str) -> Iterator[None]:
    """In the block, torch saves and loads only the module's other parameters."""
    parameter, module._parameters[name] = module._parameters[name], None
    try:
        yield
    finally:
        module._parameters[name] = parameter


def module_metadata(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """While a module saves itself: what it will get as ``local_metadata`` when it loads. A plain dict keeps none."""
    return getattr(state_dict, "_metadata", {}).get(prefix.removesuffix("."), {})


def state_of_child(state_dict: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What the module ``name`` would save by itself, with its metadata, from the state of the module that holds it."""
    prefix = f"{name}."
    state: Any = OrderedDict(
        (key.removeprefix(prefix), each) for key, each in state_dict.items() if key.startswith(prefix)
    )
    metadata = getattr(state_dict, "_metadata", {}).items()
    state._metadata = {path[len(prefix) :]: each for path, each in metadata if f"{path}.".startswith(prefix)}
    return state


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def inside_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def break_graph_if_compiling(tensor: Tensor, operator: Operator) -> None:
    """For code behind a function that ``torch.compile`` does not look into, but calls with fake tensors."""
    if torch._subclasses.fake_tensor.is_fake(tensor):
        raise torch._subclasses.fake_tensor.DataDependentOutputException(operator)


def allowing_one_sample() -> AbstractContextManager[None]:
    """In the block, ``F.batch_norm`` passes on a batch with one value per channel. ``F.group_norm`` checks a list."""
    verify = nn.functional._verify_batch_size  # type: ignore[attr-defined]
    return patched(nn.functional, _verify_batch_size=lambda size: isinstance(size, torch.Size) or verify(size))


def watch_memory(tensor: Tensor) -> None:
    """Mark its memory as copy-on-write. With no copy left to protect, the first write only removes the mark."""
    torch._lazy_clone(tensor)


def is_memory_unwritten(tensor: Tensor) -> bool:
    """Since :func:`watch_memory`, through any tensor. It sees what :func:`version` misses, and waits for no device."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def mark_stepped(optimizer: Any) -> None:
    """Stop schedulers warning of a missing step on a rank that leaves the step to others."""
    optimizer._opt_called = True


def leave_unscaling_to_scaler(optimizer: Any) -> None:
    """Make a GradScaler unscale gradients and skip steps itself, as it does for optimizers that are not fused."""
    optimizer._step_supports_amp_scaling = False


def wrapped_unscaling(scaler: torch.GradScaler, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call ``wrapper(original, optimizer, factor, flag, allow_fp16)``, which returns a flag of overflow by device."""
    return patched(scaler, _unscale_grads_=partial(wrapper, scaler._unscale_grads_))


def step_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that torch calls before an optimizer's step and after it, in its order."""
    before = [*_optimizers._global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]
    after = [*optimizer._optimizer_step_post_hooks.values(), *_optimizers._global_optimizer_post_hooks.values()]
    return before, after


@contextmanager
def without_step_hooks(optimizer: Any) -> Iterator[None]:
    with (
        patched(optimizer, _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={}),
        patched(_optimizers, _global_optimizer_pre_hooks={}, _global_optimizer_post_hooks={}),
    ):
        yield


def after_backward(action: Callable[[], None]) -> None:
    """From inside a backward pass: call ``action`` when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def receives_gradient(accumulator: Any) -> bool | None:
    """From inside a backward pass: whether it fills a leaf's ``.grad``. ``None`` if ``autograd.grad`` asks for it."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return None


def has_call_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def process_groups() -> list[Any]:
    """All that this rank belongs to."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def accumulation_hooks(tensor: Tensor) -> int:
    """How many run once its gradient is in ``.grad``."""
    return len(tensor._post_accumulate_grad_hooks or ())


def gradient_hooks(tensor: Tensor) -> int:
    """How many it has. A subclass must be asked in ``without_subclass_dispatch``."""
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
