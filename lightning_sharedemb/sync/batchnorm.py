"""BatchNorm over the joined batch of a model's ranks, on any device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point, Where
from lightning_sharedemb.sync.sums import AllGather
from lightning_sharedemb.transport import tensors


@contextmanager
def synchronized(root: nn.Module, control: Control) -> Iterator[None]:
    """In the block, every call of ``F.batch_norm`` that trains uses the statistics of the joined batch.

    It replaces ``torch.batch_norm``, which ``F.batch_norm`` looks up at each call. So no module changes, no other
    operation pays, and it holds in backward too.
    """
    with ExitStack() as stack:
        # Its own forward refuses the CPU, and knows nothing of placement.
        stack.enter_context(patched(nn.SyncBatchNorm, forward=torch_compat.BatchNorm.forward))
        if control.size > 1:
            _refuse_scripted(root)
            torch.compiler.reset()  # what has been compiled so far calls the kernel directly
            stack.enter_context(torch_compat.allowing_one_sample())
            # A GPU's thread numbers the nodes of a second derivative by itself, so ranks might differ in their order.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(patched(torch, batch_norm=_joined_batch_norm(torch.batch_norm, root, control)))
        yield


def _refuse_scripted(root: nn.Module) -> None:
    for path, module in root.named_modules():
        # The innermost layer that calls it decides, since a frozen BatchNorm may be part of a layer that trains.
        if module.training and _has_scripted_norm(module) and not any(map(_has_scripted_norm, module.children())):
            raise ValueError(
                f"sync_batchnorm=True cannot reach '{path}', which is TorchScript. Use the module itself, with"
                " torch.compile if you like, or put it in eval mode."
            )


def _has_scripted_norm(module: nn.Module) -> bool:
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    graph = getattr(getattr(module, "forward", None), "inlined_graph", "")  # a list of layers has none
    return "aten::batch_norm(" in str(graph) or any(map(_has_scripted_norm, module.children()))


def _joined_batch_norm(original: Callable[..., Tensor], root: nn.Module, control: Control) -> Callable[..., Tensor]:
    names = _LayerNames(root)

    @never_compiled
    def batch_norm(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        if training and Control.active is control and not input.is_meta:  # a DataLoader's worker has no control
            torch_compat.break_graph_if_compiling(input, torch.ops.aten.batch_norm.default)
            _check_channels(input, weight, bias, running_mean, running_var)
            where = Point.BATCH_NORM.of(names.of(running_mean, weight) or f"{input.shape[1]} channels")
            ranks = control.present
            if len(ranks) > 1:
                call = _JoinedNorm(control, where, ranks, running_mean, running_var, momentum, eps)
                return call.run(input, weight, bias)
            _refuse_one_value(input.numel() // input.shape[1], where)
        return original(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)

    return batch_norm


class _LayerNames:
    """Finds the layer that a call belongs to, so that ranks at different layers do not mix their statistics."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._names = WeakIdKeyDictionary()

    def of(self, running_mean: Tensor | None, weight: Tensor | None) -> str:
        """It is empty for a layer that has no tensors, or that is not a part of the model."""
        known = running_mean if running_mean is not None else weight if isinstance(weight, nn.Parameter) else None
        if known is None:
            return ""
        if known not in self._names:
            self._names[known] = ""
            for name, tensor in (*self._root.named_parameters(), *self._root.named_buffers()):
                self._names[tensor] = repr(name.rpartition(".")[0] or name)
        return self._names[known]


class _JoinedNorm(NamedTuple):
    """A call of BatchNorm on several ranks, apart from the tensors that have gradients."""

    control: Control
    where: Where
    ranks: Ranks
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float

    def run(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if input.is_cuda and not self.control.groups.lacks(self.ranks):
            with self.control.uninterrupted():
                # With an empty batch in half precision, torch's own would send another dtype than the other ranks.
                if not any(self.control.agree(self.where, input.numel() == 0, ranks=self.ranks)):
                    return _OnCuda.apply(_dense(input), None if weight is None else _dense(weight), bias, self)
        return self.by_formula(input, weight, bias)

    def by_formula(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Each rank shares its count, mean and squared deviations. Autograd then gives the exact derivatives."""
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        per_channel = (1, -1) + (1,) * (input.dim() - 2)
        count = input.numel() // input.shape[1]
        mean = values.sum(others) / max(count, 1)
        squared_deviations = (values - mean.view(per_channel)).square().sum(others)
        local = torch.stack([torch.full_like(mean, count, dtype=torch.float64), mean, squared_deviations])
        counts, means, squares = AllGather.apply(local, self.control, self.where, self.ranks).unbind(1)
        total = int(counts.detach()[:, 0].sum())
        _refuse_one_value(total, self.where)
        mean = (counts * means).sum(0) / max(total, 1)
        deviations = (squares + counts * (means - mean).square()).sum(0)
        if self.running_mean is not None and self.running_var is not None and total:
            for running, value in ((self.running_mean, mean), (self.running_var, deviations / (total - 1))):
                running.data.lerp_(value.detach().to(running.dtype), self.momentum)  # as the kernel, unseen by autograd
        scale = (deviations / max(total, 1) + self.eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        output = (values - mean.to(values.dtype).view(per_channel)) * scale.to(values.dtype).view(per_channel)
        if bias is not None:
            output = output + bias.view(per_channel)
        return output.to(input.dtype)


class _OnCuda(torch.autograd.Function):
    """torch's own SyncBatchNorm. Its backward has no derivative, so a pass that needs one takes the formula."""

    @staticmethod
    @override
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, call: _JoinedNorm) -> Tensor:
        ctx.call = call
        groups, ranks = call.control.groups, call.ranks
        # NCCL must not use a second group while a bucket of gradients is in flight on ours.
        group = groups.private(ranks, input.device) if groups.device.type == "cuda" else groups.public(ranks)
        settings = call.running_mean, call.running_var, call.eps, call.momentum, group, len(ranks)
        with call.control.committed(ranks):
            return torch_compat.CudaSyncBatchNorm.forward(ctx, input, weight, bias, *settings)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _JoinedNorm = ctx.call
        saved = ctx.saved_tensors  # before the meeting, since a checkpoint may run forward again for them
        if not torch.is_grad_enabled():
            unpacked = SimpleNamespace(**vars(ctx), saved_tensors=saved, needs_input_grad=ctx.needs_input_grad)
            with call.control.announced(Point.BACKWARD.of(call.where), call.ranks):
                return torch_compat.CudaSyncBatchNorm.backward(unpacked, grad)[:4]
        # Views stop the search for gradients here, even if the input was computed from the weight.
        input, weight = (None if each is None else each.view_as(each) for each in saved[:2])
        assert input is not None
        bias = torch.zeros(input.shape[1], dtype=tensors.wide(input.dtype), device=input.device, requires_grad=True)
        wanted: list[Any] = [each for each, is_needed in zip((input, weight, bias), ctx.needs_input_grad) if is_needed]
        output = call._replace(running_mean=None, running_var=None).by_formula(input, weight, bias)
        grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
        return tuple(next(grads) if is_needed else None for is_needed in ctx.needs_input_grad)


def _dense(tensor: Tensor) -> Tensor:
    """In a layout that torch's SyncBatchNorm saves as it is. A copy of its own would be outside the graph."""
    layouts = torch.channels_last, torch.channels_last_3d
    return tensor if any(tensor.is_contiguous(memory_format=layout) for layout in layouts) else tensor.contiguous()


def _check_channels(input: Tensor, *per_channel: Tensor | None) -> None:
    """The kernel would check this, whereas the formula would broadcast."""
    sizes = [each.numel() for each in per_channel if each is not None]
    if input.dim() < 2 or not input.shape[1] or any(size != input.shape[1] for size in sizes):
        raise RuntimeError(
            f"BatchNorm got an input of shape {tuple(input.shape)}, and weights and statistics of the sizes {sizes}."
            " Put the channels in the input's second dimension."
        )


def _refuse_one_value(count: int, where: Where) -> None:
    if count == 1:
        raise ValueError(
            f"For {where}, all ranks together need more than 1 value per channel. Use larger batches or drop_last=True."
        )
