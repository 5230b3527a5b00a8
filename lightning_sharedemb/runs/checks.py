"""What all ranks check before tables are allocated."""

import gc
import itertools
import socket
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_sharedemb.base.memory import available_bytes, format_bytes
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import errors
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.transport.transport import Transport


def parameter_facts(root: nn.Module) -> list[str]:
    """What must be the same on every rank."""
    facts = []
    for name, parameter in root.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"'{name}' belongs to a lazy module. Run one batch through the model before the run.")
        facts.append(f"'{name}' of shape {tuple(parameter.shape)} and {parameter.dtype}")
        if parameter.is_meta:
            facts[-1] += " on the meta device"
        if fsdp.holds(parameter):
            facts[-1] += " under FSDP"
    return facts


def have_nan(root: nn.Module) -> dict[str, bool]:
    """For this rank's part of each parameter and buffer but the tables, which refuse a gradient that is not finite."""
    tensors = {name: fsdp.local(each) for name, each in (*root.named_parameters(), *root.named_buffers())}
    return {
        name: bool(tensor.detach().amax().isnan())
        for name, tensor in tensors.items()
        if type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and tensor.layout is torch.strided
        and tensor.numel()
        and not tensor.is_meta
    }


def check_agreement(control: Control, facts: list[str]) -> None:
    """Refuse a run whose ranks describe it differently, and show both sides of the first difference."""
    first, *others = control.gather(Point.SET_UP, facts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    f"The ranks disagree: rank 0 has {ours}, and rank {rank} has {theirs}.\n"
                    "Build the same models, tables and strategy on every rank."
                )


def gpu_bytes(
    transport: Transport, given: float | None, tables: Mapping[Tensor, Table], parameters: Iterable[Tensor]
) -> int | None:
    """What ``tables`` may use of each rank's GPU, if it has one and trains ``parameters``. Every rank calls it."""
    device = transport.device
    if not errors.is_asynchronous(device):
        return None
    held = sum(table.bytes_on(device) for table in tables.values())
    dense = [each for each in parameters if each not in tables and each.device == device and each.requires_grad]
    return bytes_for_tables(transport.control, device, given, held, sum(fsdp.local(each).nbytes for each in dense))


def bytes_for_tables(control: Control, device: torch.device, given: float | None, held: int, trained: int) -> int:
    """What tables may use of a rank's GPU, which is the same for all. Ranks that share a GPU divide it.

    That is what the user has ``given``, or else what is free or ``held`` by tables already, less a reserve for the
    model: a fifth, and a gradient and Adam's state for the ``trained`` bytes of its parameters, but half at most.
    """
    found = control.gather(Point.MEMORY_CHECK, (_memory_name(device), available_bytes(device) or 0, held, trained))
    shares = []
    for place in dict.fromkeys(where for where, *_ in found):
        _, free, all_held, all_trained = zip(*[each for each in found if each[0] == place])
        room = min(free) + sum(all_held)
        reserve = min(room // 5 + 3 * sum(all_trained), room // 2)
        shares.append((room - reserve if given is None else int(given)) // len(free))
    return min(shares)


def check_memory(control: Control, device: torch.device, needed: int) -> None:
    """Refuse tables that cannot fit. Ranks that draw on the same memory are counted together."""
    gc.collect(0 if needed < 1 << 30 else 2)  # an earlier run's tables may be waiting in a cycle
    found = control.gather(Point.MEMORY_CHECK, (_memory_name(device), needed, available_bytes(device)))
    for place in dict.fromkeys(where for where, _, _ in found):
        total = sum(need for where, need, _ in found if where == place)
        free = min((free for where, _, free in found if where == place and free is not None), default=total)
        if total > free:
            elsewhere = "more hosts" if device.type == "cpu" else "more GPUs, a lower `device_memory`"
            raise MemoryError(
                f"The tables and their optimizer state need {format_bytes(total)} ({total:,} bytes) on {place}, and"
                f" {format_bytes(free)} is available. Nothing was allocated.\nUse {elsewhere}, fewer or narrower rows,"
                " a smaller dtype, or an optimizer with less state: SGD has none, and RowWiseAdagrad one number a row."
            )


def _memory_name(device: torch.device) -> str:
    """A GPU goes by its UUID, since a launcher may show each rank its own as ``cuda:0``."""
    name = f"GPU {torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else str(device)
    return f"{name} of {socket.gethostname()}"
