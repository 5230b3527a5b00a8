"""Optimizer state, between each rank's rows and the whole tensors of a checkpoint or a user."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.optim.columns import own_shard
from lightning_sharedemb.optim.formulas import known_class, settings_of
from lightning_sharedemb.optim.managed import ManagedOptimizer, ManagedTable
from lightning_sharedemb.optim.probe import fresh_state
from lightning_sharedemb.optim.whole_state import WholeState
from lightning_sharedemb.store.fixed import REBUILD
from lightning_sharedemb.store.store import Column
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport import fsdp

State = dict[str, Any]


def column(state: State, name: str, table: Table, shape: tuple[int, ...], fill: float) -> Column:
    """A column of the state as a fused update needs it, whatever the user has put there."""
    found = state.get(name)
    if found is None or (isinstance(found, Tensor) and not found.numel()):
        state[name] = table.store.column(table.number, shape, fill)
        return state[name]
    if found.shape:
        state[name] = table.store.adopt(table.number, name, found, fill)
    if getattr(state[name], "is_sparse", False):  # as momentum is, after steps on a sparse gradient
        state[name] = table.store.adopt(table.number, name, state[name].to_dense(), fill)
    if not found.shape or tuple(found.shape[1:]) != shape:  # the kernels check no bounds
        wanted = len(table.local_rows), *shape
        raise ValueError(f"The optimizer's {name!r} has shape {tuple(found.shape)}, not {wanted}. {REBUILD}")
    return state[name]


def localize(optimizer: Optimizer, managed: ManagedTable, from_file: bool = False) -> None:
    """Keep this rank's rows of each column, beside the shard. Only a file must hold every column whole."""
    table, store = managed.table, managed.table.store
    settings = settings_of(optimizer.param_groups[managed.group_index])
    fills = defaultdict(float, sum=settings.get("initial_accumulator_value", 0))
    saved_rows = None
    if from_file:
        saved_rows = table.count if table.grown_from is None else table.grown_from
        if table.grown_from is not None:
            fills |= fresh_state(optimizer, settings, table.sparse)
    with managed.plain_state(optimizer) as state:
        for name, value in state.items():
            if managed.state.is_column(name, value):
                state[name] = store.adopt(table.number, name, own_shard(value, table), fills[name], saved_rows)
            elif isinstance(value, Tensor) and (from_file or store.device.type == "cpu"):
                state[name] = value.to(store.device if value.dim() else "cpu", copy=from_file)
    state.is_edited = False


def localize_loaded(managed: ManagedOptimizer) -> None:
    """If the user has loaded whole state. A store may need to read other ranks' shards for that."""
    optimizer = managed.optimizer
    for each in managed.tables:
        state = optimizer.state.get(each.weight)
        if state and (not isinstance(state, WholeState) or state.is_edited):
            localize(optimizer, each)


def saved_state(managed: ManagedOptimizer) -> dict[str, Any]:
    """The optimizer's ``state_dict``, with views in place of columns. Every rank calls it."""
    with managed.groups_as_built():
        saved = managed.optimizer.state_dict()
    states = saved["state"].items()
    return {**saved, "state": {key: dict(each) if isinstance(each, WholeState) else each for key, each in states}}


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
                loaded[number] = _cloned(states[number], parameter)
        _load_if_alike(optimizer, {**saved, "state": loaded})
    for each in managed.tables:
        optimizer.state[each.weight] = dict(states.get(numbers[each.weight], {}))
        localize(optimizer, each, from_file=True)


def _cloned(state: State, parameter: Tensor) -> State:
    state = {name: fsdp.spread_like(parameter, value) for name, value in state.items()}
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


def _numbers(managed: ManagedOptimizer, saved: dict[str, Any]) -> dict[Tensor, int]:
    """The number under which ``saved`` has each parameter's state."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    return dict(zip(managed.parameters(), numbers))
