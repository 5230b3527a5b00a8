"""Optimizer state, between each rank's rows and the whole tensors of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.kernels import buffers
from lightning_sharedemb.optim.ownership import Owner
from lightning_sharedemb.optim.updates import State


class Rows(NamedTuple):
    """This rank's part of a tensor that has a row for each id. It stands in a checkpoint until that is written."""

    local: Tensor
    table: Table


def localize(state: State, table: Table) -> None:
    """Keep this rank's rows of whatever has a row for each id, beside the shard."""
    shard, rank, size = table.rows, table.world.rank, table.world.size
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) and shard.is_cpu else value
            continue
        dtype = shard.dtype if value.is_floating_point() else value.dtype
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


def saved_state(owner: Owner) -> dict[str, Any]:
    """The optimizer's ``state_dict``, with :class:`Rows` in place of shards. Every rank calls it."""
    with owner.groups_as_built():
        saved = owner.optimizer.state_dict()
        numbers = _numbers(owner, saved)
    tables = {numbers[charge.parameter]: charge.table for charge in owner.charges if charge.table}
    for number, table in tables.items():
        if number in saved["state"]:
            held = (len(table.local_rows),)
            saved["state"][number] = {
                key: Rows(value, table) if isinstance(value, Tensor) and value.shape[:1] == held else value
                for key, value in saved["state"][number].items()
            }
    return saved


def load_state(owner: Owner, saved: dict[str, Any], holds: Callable[[Tensor], bool]) -> None:
    """Load a whole ``state_dict``. Only the parts that this rank steps are copied out of the file."""
    stepped, state = set(owner.parameters()), dict(saved.get("state", {}))
    with owner.groups_as_built():
        found = {parameter: state.pop(number, None) for parameter, number in _numbers(owner, saved).items()}
        tables = {charge.parameter: charge.table for charge in owner.charges if charge.table}
        for parameter, number in _numbers(owner, saved).items():
            if found[parameter] and parameter in stepped and parameter not in tables and holds(parameter):
                state[number] = {k: v.clone() if isinstance(v, Tensor) else v for k, v in found[parameter].items()}
        owner.optimizer.load_state_dict({**saved, "state": state})
    for weight, table in tables.items():
        owner.optimizer.state[weight] = dict(found[weight] or {})
        localize(owner.optimizer.state[weight], table)


def _numbers(owner: Owner, saved: dict[str, Any]) -> dict[Tensor, int]:
    return dict(zip(owner.parameters(), (n for group in saved.get("param_groups", ()) for n in group["params"])))
