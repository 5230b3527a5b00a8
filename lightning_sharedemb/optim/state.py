"""Optimizer state, between each rank's rows and the whole tensors of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.optim.ownership import Owner
from lightning_sharedemb.optim.updates import localize


class Rows(NamedTuple):
    """This rank's part of a tensor that has a row for each id. It stands in a checkpoint until that is written."""

    local: Tensor
    table: Table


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


def load_state(owner: Owner, saved: dict[str, Any], rank: int, holds: Callable[[Tensor], bool]) -> None:
    """Load a whole ``state_dict``. Only the parts that this rank steps are copied out of the file."""
    if rank not in owner.ranks and "param_groups" in saved:  # its hooks may have added groups elsewhere
        saved = {**saved, "param_groups": saved["param_groups"][: len(owner.optimizer.param_groups)]}
    stepped, state = set(owner.parameters()), saved.get("state", {})
    with owner.groups_as_built():
        found = {parameter: state.get(number) for parameter, number in _numbers(owner, saved).items()}
        state = {key: value for key, value in state.items() if not isinstance(key, int)}
        tables = {charge.parameter: charge.table for charge in owner.charges if charge.table}
        for parameter, number in _numbers(owner, saved).items():
            if found[parameter] and parameter in stepped and parameter not in tables and holds(parameter):
                state[number] = {k: v.clone() if isinstance(v, Tensor) else v for k, v in found[parameter].items()}
        owner.optimizer.load_state_dict({**saved, "state": state})
    for weight, table in tables.items():
        owner.optimizer.state[weight] = dict(found[weight] or {})
        localize(owner.optimizer.state[weight], table, whole=True)


def _numbers(owner: Owner, saved: dict[str, Any]) -> dict[Tensor, int]:
    return dict(zip(owner.parameters(), (n for group in saved.get("param_groups", ()) for n in group["params"])))
