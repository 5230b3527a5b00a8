"""Every private torch name that the package uses.

Each is looked up as this file is imported, and its last line refuses a torch that lacks any, in one error.
"""

import pkgutil
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.base.required import missing_from_object, refuse_missing

_missing: list[str] = []


def _find(path: str) -> Any:
    """The object at ``module:attribute``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _missing.append(path.replace(":", "."))


def _name(sample: object, name: str) -> str:
    """The name of an attribute that objects such as ``sample`` must have."""
    _missing.extend(missing_from_object(sample, getattr(sample, "__name__", type(sample).__name__), [name]))
    return name


def _reader(sample: object, name: str) -> Callable[[Any], Any]:
    """A function that reads such an attribute."""
    _name(sample, name)
    return lambda owner: getattr(owner, name)  # torch.compile cannot trace an attrgetter


# Tensors

without_subclass_dispatch = _find("torch:_C.DisableTorchFunctionSubclass")
no_torch_function: Callable[[Any, Any, Any, Any], Any] = _find("torch:_C._disabled_torch_function_impl")
make_subclass = _find("torch:Tensor._make_subclass")
shallow_copy_check = _find("torch:_has_compatible_shallow_copy_type")
has_storage = _find("torch:_C._has_storage")
"""False for sparse tensors, and for those that ``vmap`` makes."""
reshaped = _find("torch:ops.aten._unsafe_view.default")
"""``view`` for a tensor that nobody else uses. To autograd the result is a fresh tensor, free of a view's limits."""
version = _reader(Tensor, "_version")
"""A counter that every in-place change of a tensor raises."""
watch_memory = _find("torch:_lazy_clone")
"""Mark a tensor's memory as copy-on-write. With no copy left to protect, the first write only removes the mark."""
is_memory_unwritten = _find("torch:_C._is_cow_tensor")
"""Since ``watch_memory``, through any tensor. It sees what ``version`` misses, and waits for no device."""
copy_all = _find("torch:_foreach_copy_")
norm_of_each = _find("torch:_foreach_norm")
unflatten = _find("torch._utils:_unflatten_dense_tensors")
"""Views of consecutive parts of a vector, in the shapes of some tensors, without a Python call for each."""
leaves = _find("torch.utils._pytree:tree_leaves")
map_only = _find("torch.utils._pytree:tree_map_only")
_make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
_indices = _find("torch:Tensor._indices")
_values = _find("torch:Tensor._values")
is_all_zeros = _find("torch:Tensor._is_zerotensor")
"""Whether it is one of autograd's zeros, which have no memory."""
_set_storage = _find("torch:_functionalize_unsafe_set")
share_storage = _find("torch:_C._is_alias_of")
forbid_writes = _find("torch:_C._set_throw_on_mutable_data_ptr")
"""Make torch raise where an operator asks for a tensor's memory in order to change it. It marks the storage."""
_parse_key = _find("torch:_C._dispatch_key_parse")
_Excluding = _find("torch:_C._ExcludeDispatchKeyGuard")
_KeySet = _find("torch:_C.DispatchKeySet")
_TRAP = "DeferredInit"
"""A dispatch key that torch leaves to others, for tensors that get their memory later. It comes before autograd."""
_fallbacks = torch.library.Library("_", "IMPL")
_Jagged = _find("torch.nested._internal.nested_tensor:NestedTensor")
_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_BACKWARD_HOOKS = _name(Tensor, "_backward_hooks")
_ACCUMULATION_HOOKS = _name(Tensor, "_post_accumulate_grad_hooks")


def make_wrapper(
    cls: type[Tensor],
    size: Sequence[int],
    stride: Sequence[int] | None,
    offset: int | None,
    dtype: torch.dtype,
    device: torch.device,
    layout: torch.layout = torch.strided,
) -> Any:
    """A tensor without memory, whose ``__torch_dispatch__`` answers for all else, even its device.

    To torch it is of the ``meta`` kind, so that ``ordinary.data = wrapper`` is an error and not a null pointer.
    """
    autocast = _keys("AutocastCUDA" if device.type == "cuda" else "AutocastCPU")
    options = {"dtype": dtype, "layout": layout, "dispatch_device": True, "_extra_dispatch_keys": autocast}
    wrapper = _make_wrapper(cls, size, stride, offset, device=torch.device("meta"), **options)
    forbid_writes(wrapper)
    return wrapper


def set_trapped_data(tensor: Tensor, shape: Sequence[int], like: Tensor, memory: Tensor | None = None) -> None:
    """Give a tensor a shape, and ``memory`` or none. Any operator that gets it then goes to :func:`on_trapped`.

    That is ``__torch_dispatch__`` for a tensor that exists already, which torch offers only to new ones.
    """
    with torch.inference_mode(False):
        options = {"dtype": like.dtype, "device": like.device, "_extra_dispatch_keys": _keys(_TRAP)}
        data = _make_wrapper(_Blank, shape, **options)
    if memory is None:
        forbid_writes(data)
    else:
        _set_storage(data, memory)
    set_data(tensor, data)


def on_trapped(handler: Callable[..., Any]) -> None:
    """It is called as ``handler(operator, *args, **kwargs)``. A process has only one."""
    _fallbacks.fallback(handler, _TRAP)


def untrapped() -> AbstractContextManager[None]:
    return _Excluding(_keys(_TRAP))


@cache
def _keys(name: str) -> Any:
    return _KeySet(_parse_key(name))


class _Blank(Tensor):
    """torch makes a tensor without memory only for a class that has this method."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def go_before_jagged(cls: type[Tensor]) -> None:
    """In a call that has both, a jagged tensor would switch off the ``__torch_function__`` of ``cls``."""
    original = _Jagged.__torch_function__.__func__

    def unless_ours(own: type, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, cls) for each in types):
            return NotImplemented
        return original(own, func, types, args, kwargs)

    _Jagged.__torch_function__ = classmethod(unless_ours)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """torch's own ``tensor.data = data``, for a subclass that overrides it."""
    with without_subclass_dispatch(), untrapped():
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
    hooks = {name: getattr(tensor, name) for name in (_BACKWARD_HOOKS, _ACCUMULATION_HOOKS)}
    torch.utils.swap_tensors(tensor, other)
    for name, registered in hooks.items():
        if registered:
            setattr(tensor, name, registered)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor, without the sort that the public accessors require."""
    with without_subclass_dispatch():
        return _indices(tensor), _values(tensor)


def memory_holds_values(tensor: Tensor) -> bool:
    """False where torch keeps a negation, a conjugate or all zeros as a flag. Autograd makes each, and slices them."""
    return not (tensor.is_neg() or tensor.is_conj() or is_all_zeros(tensor))


def accumulation_hooks(tensor: Tensor) -> int:
    """How many run once its gradient is in ``.grad``."""
    return len(getattr(tensor, _ACCUMULATION_HOOKS) or ())


def run_first(tensor: Tensor, hook: RemovableHandle) -> None:
    """Put a post-accumulate hook before all others. torch takes them in the order in which they were inserted."""
    hooks = getattr(tensor, _ACCUMULATION_HOOKS)
    for key in [key for key in hooks if key != hook.id]:
        hooks[key] = hooks.pop(key)


def gradient_hooks(tensor: Tensor) -> int:
    """How many it has. A subclass must be asked in ``without_subclass_dispatch``."""
    return len(getattr(tensor, _BACKWARD_HOOKS) or ()) + accumulation_hooks(tensor)


# Operators, autograd and the compiler

Operator: Any = _find("torch._ops:OpOverload")
DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode")
outside_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
"""For work that is done only once. Selective checkpointing would hand its results to the operators of a later call."""
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
schema = _reader(torch.ops.aten.view.default, "_schema")
profiler_is_running = _find("torch.autograd:_profiler_enabled")
inside_transform = _find("torch:_C._are_functorch_transforms_active")
"""Whether ``vmap``, ``grad`` or another transform of ``torch.func`` is at work."""
outside_transforms = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback")
_compiled_autograd = _find("torch._dynamo.compiled_autograd")
_is_in_region = _reader(_compiled_autograd, "in_compiled_autograd_region")
backward_pass_number = _find("torch:_C._current_graph_task_id")
_will_execute = _find("torch:_C._will_engine_execute_node")
_tracing_context = _find("torch._guards:TracingContext.try_get")
_skip_frames = _find("torch._dynamo.eval_frame:skip_code")
jit_is_tracing = _find("torch:_C._is_tracing")
_is_fake = _find("torch._subclasses.fake_tensor:is_fake")
_NeedsValues = _find("torch._subclasses.fake_tensor:DataDependentOutputException")
_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"
"""It is slow to import, so only a test checks this name."""


def only_inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compile`` traces the function as a part of its caller, and never gives it a graph of its own."""
    _skip_frames(function.__code__)
    return function


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without the Python that serves ``setup_context`` and the transforms of ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_recording() -> bool:
    """Whether operators go into a graph, of ``torch.compile``, ``torch.export`` or TorchScript's tracer."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Under ``torch.compile``, torch 2.11's own function always says so."""
    return torch.compiler.is_exporting()


def is_tracing() -> bool:
    """For code that ``torch.compile`` calls on real tensors in order to describe them."""
    return _tracing_context() is not None


def replays_cuda_graphs(device: torch.device) -> bool:
    """Whether ``torch.compile`` has made any on the device, as it does with ``mode="reduce-overhead"``."""
    trees = sys.modules.get(_CUDA_GRAPHS) if device.type == "cuda" else None
    return trees is not None and trees.get_manager(device.index, create_if_none_exists=False) is not None


def inside_backward() -> bool:
    return backward_pass_number() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call a function when the pass ends."""
    _refuse_compiled_autograd()
    _queue_callback(callback)


def receives_gradient(accumulator: Any) -> bool | None:
    """From inside a backward pass: whether it fills a leaf's ``.grad``. ``None`` if ``autograd.grad`` asks for it."""
    _refuse_compiled_autograd()
    try:
        return _will_execute(accumulator)
    except RuntimeError:
        return None


def _refuse_compiled_autograd() -> None:
    """It says that no leaf receives a gradient, and never calls what is queued for the end of the pass."""
    if _is_in_region(_compiled_autograd):
        raise RuntimeError(
            "lightning_sharedemb cannot follow gradients through compiled autograd. Set"
            " `torch._dynamo.config.compiled_autograd = False`. torch.compile still compiles each graph's backward."
        )


def break_graph_if_compiling(tensor: Tensor, operator: Operator) -> None:
    """For code behind a function that ``torch.compile`` does not look into, but calls with fake tensors."""
    if _is_fake(tensor):
        raise _NeedsValues(operator)


# Modules

_MODULE = nn.Module()
BatchNorm: Any = _find("torch.nn.modules.batchnorm:_BatchNorm")
CudaSyncBatchNorm = _find("torch.nn.modules._functions:SyncBatchNorm")
own_parameters = _reader(_MODULE, "_parameters")
"""A module's live name-to-parameter dictionary. Writing to it bypasses ``__setattr__``."""
own_buffers = _reader(_MODULE, "_buffers")
own_modules = _reader(_MODULE, "_modules")
_unsaved_buffers = _reader(_MODULE, "_non_persistent_buffers_set")
_apply_to_rnn = _reader(nn.RNNBase, "_apply")
_CALL_HOOKS = [_name(_MODULE, f"_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_FANS = _name(nn.init, "_calculate_fan_in_and_fan_out")
_VERIFY_BATCH_SIZE = _name(nn.functional, "_verify_batch_size")


def has_call_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _CALL_HOOKS)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in _unsaved_buffers(module)


@contextmanager
def without_parameter(module: nn.Module, name: str) -> Iterator[None]:
    """In the block, torch saves and loads only the module's other parameters."""
    parameters = own_parameters(module)
    parameter, parameters[name] = parameters[name], None
    try:
        yield
    finally:
        parameters[name] = parameter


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


def change_tensors(rnn: nn.RNNBase, change: Callable[[Tensor], None]) -> None:
    """An RNN has weak references to its weights, which :func:`replace_memory` refuses. It drops them during this."""

    def changed(tensor: Tensor) -> Tensor:
        change(tensor)
        return tensor

    _apply_to_rnn(rnn)(changed, recurse=False)


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """torch's attention layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def with_fan_out(rows: Tensor, count: int) -> AbstractContextManager[None]:
    """In the block, ``nn.init`` scales its draws for the 2-D ``rows`` as it would for ``count`` of them."""
    original = getattr(nn.init, _FANS)

    def fans(tensor: Tensor) -> tuple[int, int]:
        return (rows.shape[1], count) if tensor.is_set_to(rows) else original(tensor)

    return patched(nn.init, **{_FANS: fans})


def allowing_one_sample() -> AbstractContextManager[None]:
    """In the block, ``F.batch_norm`` passes on a batch with one value per channel. ``F.group_norm`` checks a list."""
    verify = getattr(nn.functional, _VERIFY_BATCH_SIZE)
    return patched(nn.functional, **{_VERIFY_BATCH_SIZE: lambda size: isinstance(size, torch.Size) or verify(size)})


# Optimizers

_OPTIMIZER = torch.optim.Optimizer([torch.empty(0, device="cpu")], {})
_optimizers = _find("torch.optim.optimizer:")
_PRE_HOOKS = _name(_OPTIMIZER, "_optimizer_step_pre_hooks")
_POST_HOOKS = _name(_OPTIMIZER, "_optimizer_step_post_hooks")
_GLOBAL_PRE_HOOKS = _name(_optimizers, "_global_optimizer_pre_hooks")
_GLOBAL_POST_HOOKS = _name(_optimizers, "_global_optimizer_post_hooks")
_UNSCALE = _name(torch.GradScaler, "_unscale_grads_")


def mark_stepped(optimizer: Any) -> None:
    """Stop schedulers warning of a missing step on a rank that leaves the step to others."""
    optimizer._opt_called = True


def leave_unscaling_to_scaler(optimizer: Any) -> None:
    """Make a GradScaler unscale gradients and skip steps itself, as it does for optimizers that are not fused."""
    optimizer._step_supports_amp_scaling = False


def wrapped_unscaling(scaler: torch.GradScaler, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call ``wrapper(original, optimizer, factor, flag, allow_fp16)``, which returns a flag of overflow by device."""
    return patched(scaler, **{_UNSCALE: partial(wrapper, getattr(scaler, _UNSCALE))})


def step_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that torch calls before an optimizer's step and after it, in its order."""
    before = [*getattr(_optimizers, _GLOBAL_PRE_HOOKS).values(), *getattr(optimizer, _PRE_HOOKS).values()]
    after = [*getattr(optimizer, _POST_HOOKS).values(), *getattr(_optimizers, _GLOBAL_POST_HOOKS).values()]
    return before, after


@contextmanager
def without_step_hooks(optimizer: Any) -> Iterator[None]:
    with (
        patched(optimizer, **{_PRE_HOOKS: {}, _POST_HOOKS: {}}),
        patched(_optimizers, **{_GLOBAL_PRE_HOOKS: {}, _GLOBAL_POST_HOOKS: {}}),
    ):
        yield


# Ranks

_world = _find("torch.distributed.distributed_c10d:_world")
_groups_of = _reader(_world, "pg_map")
collectives_so_far = _find("torch.distributed:ProcessGroup._get_sequence_number_for_group")
_active_ddp = _find("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")
_fsdp = _find("torch.distributed.fsdp._fully_shard._fsdp_param_group:")
_FSDP_COLLECTIVES = {_name(_fsdp, "foreach_all_gather"): False, _name(_fsdp, "foreach_reduce"): True}
"""With whether each is for gradients. Their first argument has FSDP's records of the parameters."""


def around_fsdp_collectives(
    context: Callable[[list[Tensor], bool], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """In the block, each collective of ``fully_shard`` runs in ``context(parameters, of_gradients)``."""

    def call(original: Callable[..., Any], of_gradients: bool, records: Sequence[Any], *args: Any, **named: Any) -> Any:
        with context([record.sharded_param for record in records], of_gradients):
            return original(records, *args, **named)

    calls = {name: partial(call, getattr(_fsdp, name), flag) for name, flag in _FSDP_COLLECTIVES.items()}
    return patched(_fsdp, **calls)


def process_groups() -> list[Any]:
    """All that this rank belongs to."""
    return list(_groups_of(_world))


def inside_ddp_forward() -> bool:
    return _active_ddp() is not None


# Other files override the first two, and use the last two, which torch has deprecated.
_find("torch.nn:Module._save_to_state_dict")
_find("torch.nn:Module._load_from_state_dict")
_find("torch.jit:ScriptModule")
_find("torch.jit:is_tracing")

refuse_missing(torch, _missing, "torch>=2.11,<2.17")
