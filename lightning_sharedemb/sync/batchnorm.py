"""BatchNorm over the joined batch of a model's ranks, on any device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point, Where
from lightning_sharedemb.patching import Forward, patched
from lightning_sharedemb.sync.sums import AllGather


@contextmanager
def synchronized(root: nn.Module, control: Control) -> Iterator[None]:
    """Make every BatchNorm under ``root`` use joined statistics while it trains.

    The modules stay what they are, subclasses too: only their call of ``F.batch_norm`` is replaced. So they keep their
    own handling of ``momentum=None`` and ``track_running_stats``, and checkpoints hold plain BatchNorm.
    """
    with ExitStack() as stack:
        for path, module in root.named_modules():
            if isinstance(module, torch_compat.BatchNorm):
                around = partial(_forward, module, _JoinedStatistics(control, Point.BATCH_NORM.of(repr(path))))
                stack.enter_context(patched(module, forward=Forward(module, around)))
        yield


def _forward(
    module: nn.Module, joined: "_JoinedStatistics", original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if type(module) is nn.SyncBatchNorm:  # its own forward refuses the CPU, and knows nothing of placement
        original = partial(torch_compat.BatchNorm.forward, module)
    if not module.training or len(joined.control.present) == 1:
        return original(*args, **kwargs)
    with joined:
        return original(*args, **kwargs)


class _JoinedStatistics(TorchFunctionMode):
    """Gives ``F.batch_norm`` the statistics of all the ranks of the running model."""

    def __init__(self, control: Control, where: Where) -> None:
        super().__init__()
        self.control = control
        self.where = where

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not F.batch_norm or not kwargs or not kwargs["training"]:
            return func(*args, **kwargs or {})
        kwargs = {name: value for name, value in kwargs.items() if name != "training"}
        control = self.control
        input = args[0]
        # With an empty batch in half precision, torch's own would send statistics of another dtype than the others.
        if input.is_cuda and not any(control.agree(self.where, input.numel() == 0, ranks=control.present)):
            return self._on_cuda(*args, **kwargs)
        return self._anywhere(*args, **kwargs)

    def _on_cuda(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """torch's own SyncBatchNorm. The ranks have just met, and meet again before its backward."""
        control, ranks = self.control, self.control.present
        arguments = weight, bias, running_mean, running_var, eps, momentum, control.groups.public(ranks), len(ranks)
        output = torch_compat.cuda_sync_batch_norm(input, *arguments)

        def meet(_: object) -> None:
            control.barrier(Point.BACKWARD.of(str(self.where)), ranks)

        if output.grad_fn is not None:
            output.grad_fn.register_prehook(meet)
        return output

    def _anywhere(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Each rank shares its count, mean and squared deviations. Autograd then gives the exact gradients."""
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        per_channel = (1, -1) + (1,) * (input.dim() - 2)
        count = input.numel() // input.shape[1]
        mean = values.sum(others) / max(count, 1)
        squared_deviations = (values - mean.view(per_channel)).square().sum(others)
        local = torch.stack([torch.full_like(mean, count, dtype=torch.float64), mean, squared_deviations])
        counts, means, squares = AllGather.apply(local, self.control, self.where, self.control.present).unbind(1)
        total = int(counts[:, 0].sum())
        if total == 1:
            raise ValueError(
                f"For {self.where}, all ranks together need more than 1 value per channel. Use larger batches."
            )
        mean = (counts * means).sum(0) / max(total, 1)
        deviations = (squares + counts * (means - mean).square()).sum(0)
        if running_mean is not None and running_var is not None and total:
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((deviations.detach() / (total - 1)).to(running_var.dtype), momentum)
        scale = (deviations / max(total, 1) + eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        output = (values - mean.to(values.dtype).view(per_channel)) * scale.to(values.dtype).view(per_channel)
        if bias is not None:
            output = output + bias.view(per_channel)
        return output.to(input.dtype)
