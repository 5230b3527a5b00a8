"""What a weight or a gradient can tell without its values."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_sharedemb.base import torch_compat

NAMES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"),
    *("stride", "storage_offset"),
    *("dtype", "device", "layout", "names", "itemsize", "element_size", "get_device", "is_contiguous", "__dir__"),
    *("requires_grad", "requires_grad_", "is_leaf", "retain_grad", "retains_grad", "grad_fn", "grad_dtype", "_base"),
    *("register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "_post_accumulate_grad_hooks"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_shared", "is_inference", "output_nr"),
    *("is_sparse", "is_sparse_csr", "is_mkldnn", "is_nested", "is_quantized", "is_complex", "is_floating_point"),
    *("sparse_dim", "dense_dim", "is_conj", "is_neg", "_is_view", torch_compat.shallow_copy_check.__name__),
}
CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type"}


def name_of(func: Any) -> str:
    """Of a function, a method or a property."""
    if func.__name__ in ("__get__", "__set__"):
        return func.__self__.__name__
    return func.__name__


def answer(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch_compat.without_subclass_dispatch(), torch_compat.untrapped():
        if func is torch_compat.shallow_copy_check:  # whether Module.to may assign to `.data`
            return not args[1].is_meta
        return name != "is_shared" and func(*args, **kwargs)
