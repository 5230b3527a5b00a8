"""Parameters that the user has given to ``fully_shard``. FSDP shards them and averages their gradients."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport.messages import Message
from lightning_sharedemb.transport.sharded import Purpose, Sharded


def holds(value: object) -> bool:
    """Whether it is such a parameter, or its gradient or optimizer state."""
    return isinstance(value, DTensor)


def is_in(root: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in root.modules())


def reshard(root: nn.Module) -> None:
    """After a forward pass without a backward, a layer may show whole copies in place of its parameters."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_freed_copy(parameter: Tensor) -> bool:
    """Whether it is such a copy, after :func:`reshard`. A read of it would crash."""
    has_memory = type(parameter) is nn.Parameter and parameter.layout is torch.strided and parameter.numel() > 0
    return has_memory and not parameter.untyped_storage().nbytes()


def local(tensor: Tensor) -> Tensor:
    """This rank's part, to read or to change in place. Any other tensor is its own."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def with_local_gradient(parameter: Tensor) -> Tensor:
    """A stand-in that has this rank's part of the gradient, for a GradScaler. Any other parameter is its own."""
    if not holds(parameter) or parameter.grad is None:
        return parameter
    stand_in = local(parameter).detach()
    stand_in.grad = local(parameter.grad)
    return stand_in


def counted_here(tensor: Tensor) -> Tensor:
    """This rank's share of a sum over all ranks. Of the copies that hybrid sharding keeps, only the first counts."""
    assert isinstance(tensor, DTensor)
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or ())
    is_copy = any(placement.is_replicate() and place > 0 for placement, place in places)
    return local(tensor)[:0] if is_copy else local(tensor)


@contextmanager
def stepping(optimizer: Optimizer) -> Iterator[None]:
    """Around the step of one that holds such parameters. The user may have loaded their state whole.

    torch's ``foreach`` and ``fused`` steps would refuse a mix of these and ordinary ones.
    """
    for parameter, state in optimizer.state.items():
        if holds(parameter):
            state.update({name: spread_like(parameter, value) for name, value in state.items()})
    with implicit_replication():
        yield


def meeting_first(root: nn.Module, control: Control) -> AbstractContextManager[None]:
    """In the block, the ranks meet before each of FSDP's collectives for the model, and say which parameters it is for.

    So they answer lookups and learn of failures there, and never mix up the parameters of two layers.
    """
    if control.size == 1 or not is_in(root):
        return nullcontext()
    names = {id(parameter): name for name, parameter in root.named_parameters() if holds(parameter)}

    def meet(parameters: Sequence[Tensor], of_gradients: bool) -> AbstractContextManager[None]:
        known = [names[id(parameter)] for parameter in parameters if id(parameter) in names]
        if not known:  # of another model
            return nullcontext()
        point = Point.FSDP_GRADIENTS if of_gradients else Point.FSDP_WEIGHTS
        checksum = zlib.crc32(repr(known).encode())
        return control.announced(point.of(f"{known[0]!r} and {len(known) - 1} more (checksum {checksum:08x})"))

    return torch_compat.around_fsdp_collectives(meet)


def check(root: nn.Module, control: Control) -> None:
    """Every rank calls it."""
    taken = {each for module in root.modules() if isinstance(module, FSDPModule) for each in module.parameters()}
    sums = {}
    for name, parameter in root.named_parameters():
        if not isinstance(parameter, DTensor):
            continue
        *copies, shards = parameter.placements
        is_data_parallel = (
            parameter in taken and not shards.is_replicate() and all(each.is_replicate() for each in copies)
        )
        if not is_data_parallel or parameter.device_mesh.size() != control.size:
            raise ValueError(
                f"'{name}' is a DTensor whose gradient would not be the mean over all {control.size} ranks. Give it"
                " only to `fully_shard`. Use a mesh of all ranks, and no tensor parallelism."
            )
        if parameter.is_meta:
            raise ValueError(
                f"'{name}' is under FSDP and on the meta device. After `fully_shard`, give that layer memory with"
                " `to_empty`, and initialise it."
            )
        if copies:
            place = parameter.device_mesh.get_local_rank(len(copies))
            sums[name, place] = {repr(local(parameter).sum(dtype=torch.float64).item())}
    for (name, _), found in control.combine(Point.SET_UP, sums).items():
        if len(found) > 1:
            raise ValueError(f"The copies of '{name}' under hybrid sharding differ. Call `seed_everything` beforehand.")


# Checkpoints


class Gathered(Sharded):
    """One such tensor as a sharded value. It is a single block, as it is in FSDP's own forward pass."""

    def __init__(self, control: Control, point: Point, tensor: Tensor) -> None:
        assert isinstance(tensor, DTensor)
        no_rows = torch.empty(0, *tensor.shape[1:], dtype=tensor.dtype, device="cpu")
        super().__init__(control, Purpose(point, f"a tensor of shape {tuple(tensor.shape)} under FSDP"), no_rows)
        self.shape = tuple(tensor.shape)
        self._block_count = 1
        self._tensor: Any = tensor.detach()
        if control.size == 1 or all(placement.is_replicate() for placement in tensor.placements):
            self.as_tensor = local(self._tensor).cpu()

    @override
    def _collect(self, block_of: dict[int, int]) -> list[Message]:
        on_device = self._tensor.to(self._tensor.device_mesh.device_type)  # FSDP may keep it on the host
        with self.control.announced(self.purpose.where):
            whole = on_device.full_tensor().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return [[whole]] if self.control.rank in block_of else []

    @override
    def _own_part(self, block: int) -> Message:
        return [local(self._tensor)]

    @override
    def _join(self, block: int, parts: Sequence[Message]) -> tuple[int, Tensor]:
        return 0, parts[0][0]


def gathered(state: Mapping[str, Any], control: Control, point: Point) -> dict[str, Any]:
    """A state dict in which rank 0 has such tensors whole. Every rank calls it."""
    sharded = {name: Gathered(control, point, value) for name, value in state.items() if holds(value)}
    return {**state, **{name: each.gather(0, each.dtype) for name, each in sharded.items()}}


def spread_like(parameter: Tensor, value: Any) -> Any:
    """A saved value of a parameter or of its optimizer state, as FSDP would have it. It needs no other rank."""
    if not isinstance(parameter, DTensor) or type(value) not in (Tensor, nn.Parameter) or not value.dim():
        return value
    mesh = parameter.device_mesh
    is_alike = value.shape == parameter.shape[: value.dim()]  # so it may have one number for each row
    is_alike &= all(getattr(placement, "dim", 0) < value.dim() for placement in parameter.placements)
    placements = parameter.placements if is_alike else [Replicate()] * mesh.ndim
    return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


@contextmanager
def loading(root: nn.Module) -> Iterator[None]:
    """In the block, the model's ``load_state_dict`` also takes whole tensors for such parameters."""
    with ExitStack() as stack:
        for module in root.modules() if is_in(root) else ():
            stack.enter_context(module.register_load_state_dict_pre_hook(_spread))
        yield


def _spread(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if isinstance(module, FSDPModule):
        module.reshard()
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = spread_like(parameter, state[prefix + name])
