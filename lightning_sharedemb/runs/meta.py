"""Give values to a model that was built on the ``meta`` device, without ever making a sharded table whole."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs.checks import check_memory
from lightning_sharedemb.runs.resets import Resets
from lightning_sharedemb.store import fingerprint
from lightning_sharedemb.store.fixed import FixedStore
from lightning_sharedemb.store.host import HostStore
from lightning_sharedemb.table import allocation
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.weight import TableWeight


def has_meta_tensors(root: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers()))


def materialize(
    root: nn.Module,
    embeddings: Sequence[Embedding] = (),
    transport: Transport | None = None,
    gpu_bytes: int | None = None,
) -> dict[str, Tensor]:
    """Shard the tables that are on meta, and initialise all that is. With a transport, every rank calls it.

    Returns the tensors that lack an initialisation which a constructor has given them.
    """
    resets = Resets(root)
    lost = resets.lost_writes()
    if transport is not None and transport.control.size > 1:
        _shard([each for each in embeddings if each.why_whole is None and each.weight.is_meta], transport, gpu_bytes)
    resets.run(transport.control if transport else Control())
    return lost


class LostWrites:
    """The tensors whose initialisation was lost on ``meta``, until something writes to them again."""

    def __init__(self, lost: Mapping[str, Tensor]) -> None:
        self._lost = lost
        self._before = {name: _trace(tensor) for name, tensor in lost.items()}

    def unwritten(self) -> dict[str, Tensor]:
        """On this rank."""
        return {name: tensor for name, tensor in self._lost.items() if _trace(tensor) == self._before[name]}

    def check(self, control: Control, when: str) -> None:
        """Raise unless some rank has written to each. ``when`` says where the user can do that."""
        written = control.combine(Point.FIRST_VALUES, self._lost.keys() - self.unwritten().keys())
        if name := next((name for name in self._lost if name not in written), None):
            raise ValueError(
                f"The {name} was initialised on the meta device, which keeps no values. Move that initialisation to a"
                f" reset_parameters method of the model, or repeat it {when}."
            )


def _trace(tensor: Tensor) -> tuple[int, int]:
    """A write changes the version, unless it goes through ``.data``. Then only other values show it."""
    if isinstance(tensor, TableWeight):
        return tensor.table.version, 0
    return torch_compat.version(tensor), fingerprint.of_values([tensor])


def _shard(embeddings: Sequence[Embedding], transport: Transport, gpu_bytes: int | None) -> None:
    """Leave the tables as an earlier run would, with NaN in their rows. If they exceed a GPU, that is on the host."""
    control = transport.control
    alike: dict[tuple[int, torch.dtype], list[Table]] = {}
    needed = sum(math.ceil(each.weight.nbytes / control.size) for each in embeddings)
    is_too_large = transport.name == "collective" and gpu_bytes is not None and needed > gpu_bytes
    kind = HostStore if is_too_large else FixedStore
    check_memory(control, kind.device_under(transport), needed)
    for embedding in embeddings:
        weight = embedding.weight
        torch_compat.replace_memory(weight, weight.new_empty(1, device="cpu").expand(weight.shape))
        table = TableWeight.take_over(weight).table
        table.claim(embedding.name, embedding.plain, embedding.sparse, control, embedding.is_collected)
        table.stays_sharded = True
        alike.setdefault((table.width, weight.dtype), []).append(table)
    for (_, dtype), tables in alike.items():
        allocation.keep_unset(kind, tables, dtype, transport)
