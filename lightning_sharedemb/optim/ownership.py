"""Decide which optimizer steps each table, and each parameter that several models hold."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb.distributed.placement import Group
from lightning_sharedemb.embedding.table import Table
from lightning_sharedemb.optim.updates import Settings, settings_of

_LISTS = ("params", "param_names")


@dataclass(eq=False)
class Charge:
    """A table or a shared parameter. Its owner steps it whenever any model has used it, on every rank that holds it."""

    parameter: Tensor
    group_index: int
    table: Table | None


@dataclass(eq=False)
class Owner:
    """An optimizer, and the ranks that run its model. ``model`` is ``None`` for a table's own optimizer."""

    optimizer: Optimizer
    model: str | None
    ranks: Group
    charges: list[Charge] = field(default_factory=list)
    as_built: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The lists of the groups that lost a parameter to another optimizer."""

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def settings(self, charge: Charge) -> Settings:
        return settings_of(self.optimizer.param_groups[charge.group_index])

    @contextmanager
    def groups_as_built(self) -> Iterator[None]:
        """Number the parameters as the model's code does, so that saved state fits the optimizer without us too."""
        groups = self.optimizer.param_groups
        now = {index: {key: groups[index][key] for key in lists} for index, lists in self.as_built.items()}
        try:
            self._set_lists(self.as_built)
            yield
        finally:
            self._set_lists(now)

    def give_up(self, group_index: int, parameter: Tensor) -> None:
        group = self.optimizer.param_groups[group_index]
        lists = {key: group[key] for key in _LISTS if key in group}
        self.as_built.setdefault(group_index, lists)
        kept = [held is not parameter for held in group["params"]]
        group.update({key: [item for item, keep in zip(items, kept) if keep] for key, items in lists.items()})
        self.optimizer.state.pop(parameter, None)

    def _set_lists(self, lists: dict[int, dict[str, Any]]) -> None:
        for index, values in lists.items():
            self.optimizer.param_groups[index].update(values)


def assign(
    owners: Sequence[Owner], tables: Mapping[Tensor, Table], names: Mapping[Tensor, str], shared: set[Tensor]
) -> None:
    """Give each parameter to its table's own optimizer, else to the first model that holds it. Others lose it."""
    first: dict[Tensor, tuple[Owner, int]] = {}
    charged = {*tables, *shared}
    for owner in sorted(owners, key=lambda owner: owner.model is not None):
        for index, group in enumerate(owner.optimizer.param_groups):
            for parameter in group["params"]:
                if owner.model is None and parameter is not owner.parameters()[0]:  # a callback adds to every optimizer
                    owner.give_up(index, parameter)
                    continue
                keeper, kept_in = first.setdefault(parameter, (owner, index))
                if keeper.model != owner.model:
                    _warn_if_different(names.get(parameter, "a parameter"), keeper, kept_in, owner, index)
                    owner.give_up(index, parameter)
                    charged.add(parameter)
    for owner in owners:
        owner.charges = [
            Charge(parameter, index, tables.get(parameter))
            for index, group in enumerate(owner.optimizer.param_groups)
            for parameter in dict.fromkeys(group["params"])
            if parameter in charged
        ]


def _warn_if_different(name: str, keeper: Owner, kept_in: int, loser: Owner, lost_from: int) -> None:
    kept, lost = (
        settings_of(owner.optimizer.param_groups[at]) for owner, at in ((keeper, kept_in), (loser, lost_from))
    )
    differing = [key for key in kept if key in lost and repr(kept[key]) != repr(lost[key])]
    if differing or type(keeper.optimizer) is not type(loser.optimizer):

        def show(owner: Owner, settings: Settings) -> str:
            whose = "its own" if owner.model is None else f"model {owner.model}'s" if owner.model else "the model's"
            return f"{whose} {type(owner.optimizer).__name__}({', '.join(f'{k}={settings[k]}' for k in differing)})"

        warnings.warn(
            f"'{name}' is stepped once, by {show(keeper, kept)}, and is taken out of {show(loser, lost)}, whose"
            " settings differ. Leave it out of that optimizer to silence this.",
            stacklevel=2,
        )
