"""Optimizer state, between each rank's rows and the whole tensors of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.optim.formulas import known_class
from lightning_sharedemb.optim.keyed import KeyedColumn
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.probe import fresh_state
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.table.table import Table

State = dict[str, Any]
_REBUILD = "It belongs to a table of another size, or to other ranks. Build a new optimizer, or resize its state too."


class Rows(NamedTuple):
    """This rank's part of a tensor that has a row for each id. It stands in a checkpoint until that is written."""

    local: Tensor
    table: Table
    name: str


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
    store = table.seated().group.store
    held = len(table.rows)
    for name, value in state.items():
        if not managed.state.is_column(name, value):
            if isinstance(value, Tensor) and (from_file or store.device.type == "cpu"):
                state[name] = value.to(store.device if value.dim() else "cpu", copy=from_file)
            continue
        if isinstance(table, KeyedTable):
            continue  # `adopt_keyed_state` sees to it
        is_local = len(value) == held and not from_file
        has_grown = fresh is not None and len(value) == table.grown_from
        if not (is_local or len(value) == table.count or has_grown):
            raise ValueError(
                f"The optimizer's {name!r} has {len(value):,} rows, and '{table.name}' has {table.count:,}. {_REBUILD}"
            )
        dtype = store.dtype if value.is_floating_point() else value.dtype
        if value.is_sparse:
            own = value if is_local else _sparse_share(value, table)
            state[name] = own.to(store.device, dtype).coalesce()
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
        number = numbers[weight]
        if not saved["state"].get(number):
            continue
        state = dict(saved["state"][number])
        saved["state"][number] = state
        is_keyed = isinstance(table, KeyedTable)
        for name, value in state.items():
            if isinstance(value, KeyedColumn):
                state[name] = value.deferred()
            elif layout.is_column(name, value) and not is_keyed and len(value) == len(table.local_rows):
                with torch_compat.without_subclass_dispatch():
                    state[name] = Rows(value.detach(), table, name)  # else the user loaded all
    return saved


def load_state(managed: ManagedOptimizer, saved: dict[str, Any], rank: int, holds: Callable[[Tensor], bool]) -> None:
    """Load a whole ``state_dict``. Only the parts that this rank steps are copied out of the file."""
    optimizer = managed.optimizer
    if rank not in managed.ranks and "param_groups" in saved:  # its hooks may have added groups elsewhere
        saved = {**saved, "param_groups": saved["param_groups"][: len(optimizer.param_groups)]}
    dense = set(managed.parameters()) - {table.weight for table in managed.tables}
    stepped = set(managed.parameters())
    states = saved.get("state", {})
    with managed.groups_as_built():
        numbers = _numbers(managed, saved)
        loaded = {key: value for key, value in states.items() if not isinstance(key, int)}
        for parameter, number in numbers.items():
            if states.get(number) and parameter not in stepped:
                raise ValueError(
                    f"The checkpoint has state in {managed} {type(optimizer).__name__} for a parameter of shape"
                    f" {tuple(parameter.shape)} that another optimizer steps now, so the state would be lost. Resume"
                    " with the `optimizer=` arguments and sharing of the run that saved it, or load only the weights."
                )
            if states.get(number) and parameter in dense and holds(parameter):
                loaded[number] = _cloned(states[number])
        _load_if_alike(optimizer, {**saved, "state": loaded})
    for each in managed.tables:
        state = dict(states.get(numbers[each.weight], {}))
        optimizer.state[each.weight] = state
        fresh = None
        if each.table.grown_from is not None:
            fresh = fresh_state(optimizer, managed.settings()[each.group_index], each.table.sparse)
        with each.plain_state(optimizer):
            localize(state, each, from_file=True, fresh=fresh)
    managed.adopt_keyed_state()


def _cloned(state: State) -> State:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}


def _load_if_alike(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A state does not name its optimizer. torch takes another's, and fails later for want of a setting."""
    own = set(optimizer.defaults).intersection(*optimizer.param_groups)
    theirs = {key for group in saved.get("param_groups", ()) for key in group}
    has_foreign = bool(theirs.difference(*optimizer.param_groups))
    try:
        optimizer.load_state_dict(saved)
    except KeyError as error:
        raise _of_another_optimizer(optimizer, [str(error).strip("'")]) from error
    missing = {key for group in optimizer.param_groups for key in own.difference(group)}
    if missing and (has_foreign or known_class(optimizer)):  # a newer version of the user's may have more settings
        raise _of_another_optimizer(optimizer, sorted(missing))


def _of_another_optimizer(optimizer: Optimizer, missing: list[str]) -> ValueError:
    return ValueError(
        f"The checkpoint was saved with another optimizer than {type(optimizer).__name__}: its state lacks {missing}."
        " Resume with the optimizer that saved it. To change the optimizer, load only the weights, with"
        " `load_from_checkpoint` or `load_state_dict`, and start a new run."
    )


def _sparse_share(whole: Tensor, table: Table) -> Tensor:
    ids, values = torch_compat.sparse_parts(whole)
    own = table.row_map.owners(ids[0]) == table.control.rank
    indices = torch.cat([table.row_map.rows(ids[:1, own]), ids[1:, own]])
    return torch.sparse_coo_tensor(
        indices, values[own], (len(table.local_rows), *whole.shape[1:]), check_invariants=True
    )


def _numbers(managed: ManagedOptimizer, saved: dict[str, Any]) -> dict[Tensor, int]:
    """The number under which ``saved`` has each parameter's state."""
    numbers = []
    for group in saved.get("param_groups", ()):
        numbers.extend(group["params"])
    return dict(zip(managed.parameters(), numbers))
