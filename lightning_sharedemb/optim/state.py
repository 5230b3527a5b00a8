"""Optimizer state, between each rank's rows and the whole tensors of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.embedding.keyed.table import KeyedTable
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.kernels import buffers
from lightning_sharedemb.optim.keyed import KeyedColumn
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.probe import fresh_state

State = dict[str, Any]
_REBUILD = "It belongs to a table of another size, or to other ranks. Build a new optimizer, or resize its state too."


class Rows(NamedTuple):
    """This rank's part of a tensor that has a row for each id. It stands in a checkpoint until that is written."""

    local: Tensor
    table: Table


def column(state: State, name: str, managed: ManagedTable, shape: torch.Size, first_value: float) -> Tensor:
    """A column of the state as a fused kernel needs it, whatever the user has put there."""
    store = managed.table.seated().group.store
    found = state.get(name)
    if found is None:
        state[name] = store.new_column(shape, store.dtype).fill_(first_value)
    elif found.shape != shape or not store.can_update(found):
        localize(state, managed)
        if state[name].shape != shape:  # the kernels check no bounds
            raise ValueError(f"The optimizer's {name!r} has shape {tuple(found.shape)}, not {tuple(shape)}. {_REBUILD}")
    return state[name]


def localize(
    state: State, managed: ManagedTable, from_file: bool = False, fresh: dict[str, float] | None = None
) -> None:
    """Keep this rank's rows of each column, beside the shard. Only a file must hold every column whole.

    If the table has grown, ``fresh`` has each column's value for the new rows.
    """
    table = managed.table
    store, held = table.seated().group.store, len(table.rows)
    for name, value in state.items():
        if not managed.state.is_column(name, value):
            if isinstance(value, Tensor) and (from_file or store.device.type == "cpu"):
                state[name] = value.to(store.device if value.dim() else "cpu", copy=from_file)
            continue
        if isinstance(table, KeyedTable):
            continue  # `adopt_keyed_state` sees to it
        is_local = len(value) == held and not from_file
        if not is_local and len(value) != table.count and (fresh is None or len(value) != table.grown_from):
            raise ValueError(
                f"The optimizer's {name!r} has {len(value):,} rows, and '{table.name}' has {table.count:,}. {_REBUILD}"
            )
        dtype = store.dtype if value.is_floating_point() else value.dtype
        if value.is_sparse:
            state[name] = (value if is_local else _sparse_share(value, table)).to(store.device, dtype).coalesce()
        elif not (is_local and store.can_update(value)):
            own = value if is_local else table.share_of(value)
            state[name] = store.new_column((held, *own.shape[1:]), dtype)
            buffers.copy_rows(state[name][: len(own)], own)
            state[name][len(own) :] = (fresh or {}).get(name, 0)


def saved_state(managed: ManagedOptimizer) -> dict[str, Any]:
    """The optimizer's ``state_dict``, with :class:`Rows` in place of columns. Every rank calls it."""
    with managed.groups_as_built():
        saved = managed.optimizer.state_dict()
        numbers = _numbers(managed, saved)
    for weight, _, table, layout in managed.tables:
        if state := saved["state"].get(numbers[weight]):
            state = saved["state"][numbers[weight]] = dict(state)
            is_keyed = isinstance(table, KeyedTable)
            for name, value in state.items():
                if isinstance(value, KeyedColumn):
                    state[name] = value.deferred()
                elif layout.is_column(name, value) and not is_keyed and len(value) == len(table.local_rows):
                    state[name] = Rows(value, table)  # else the user loaded all
    return saved


def load_state(managed: ManagedOptimizer, saved: dict[str, Any], rank: int, holds: Callable[[Tensor], bool]) -> None:
    """Load a whole ``state_dict``. Only the parts that this rank steps are copied out of the file."""
    optimizer = managed.optimizer
    if rank not in managed.ranks and "param_groups" in saved:  # its hooks may have added groups elsewhere
        saved = {**saved, "param_groups": saved["param_groups"][: len(optimizer.param_groups)]}
    dense = set(managed.parameters()) - {table.weight for table in managed.tables}
    states = saved.get("state", {})
    with managed.groups_as_built():
        numbers = _numbers(managed, saved)
        loaded = {key: value for key, value in states.items() if not isinstance(key, int)}
        for parameter, number in numbers.items():
            if states.get(number) and parameter in dense and holds(parameter):
                loaded[number] = {k: v.clone() if isinstance(v, Tensor) else v for k, v in states[number].items()}
        optimizer.load_state_dict({**saved, "state": loaded})
    for table in managed.tables:
        optimizer.state[table.weight] = dict(states.get(numbers[table.weight], {}))
        fresh = None
        if table.table.grown_from is not None:
            fresh = fresh_state(optimizer, managed.settings()[table.group_index], table.table.sparse)
        localize(optimizer.state[table.weight], table, from_file=True, fresh=fresh)
    managed.adopt_keyed_state()


def _sparse_share(whole: Tensor, table: Table) -> Tensor:
    ids, values = torch_compat.sparse_parts(whole)
    own = table.row_map.owners(ids[0]) == table.control.rank
    indices = torch.cat([table.row_map.rows(ids[:1, own]), ids[1:, own]])
    return torch.sparse_coo_tensor(
        indices, values[own], (len(table.local_rows), *whole.shape[1:]), check_invariants=True
    )


def _numbers(managed: ManagedOptimizer, saved: dict[str, Any]) -> dict[Tensor, int]:
    return dict(zip(managed.parameters(), (n for group in saved.get("param_groups", ()) for n in group["params"])))
