"""The update of a keyed table, whose optimizer state follows its keys."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.kernels.arguments import Formula, Rates, Rounding, Target
from lightning_sharedemb.optim.formulas import Fused, Settings, fused_step, settings_of
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.keyed.shard import Kind, chunk_length
from lightning_sharedemb.store.keyed.store import KeyedGradient
from lightning_sharedemb.table.keyed.state import Deferred
from lightning_sharedemb.table.keyed.table import KeyedTable


class KeyedColumn:
    """A keyed table's optimizer state, in place of a tensor with a row for each key. A copy or a pickle is a tensor."""

    def __init__(self, table: KeyedTable, shape: tuple[int, ...]) -> None:
        self.table = table
        self.shard = table.group.shard
        self.attached = self.shard.attach(shape, table.dtype, table.name, table.control.ranks_on_host)

    @classmethod
    def of_whole(cls, table: KeyedTable, name: str, whole: Tensor) -> "KeyedColumn":
        """From a row for each of the table's keys, in their order."""
        keys = reading.sorted_keys(table) if table.loaded_keys is None else table.loaded_keys
        if len(whole) != len(keys):
            raise ValueError(
                f"The optimizer's {name!r} has {len(whole):,} rows, and '{table.name}' has {len(keys):,} keys. Load the"
                " state that was saved with these keys, or build a new optimizer."
            )
        column = cls(table, tuple(whole.shape[1:]))
        step = chunk_length(table.width)
        values = column.values()
        shard = column.shard
        for some_keys, some in zip(keys.split(step), whole.split(step)):
            is_own = shard.owns(some_keys)
            places = torch.from_numpy(shard.stored.find(some_keys[is_own].numpy()))
            values[places] = some.cpu()[is_own].to(values.dtype)
        return column

    def values(self) -> Tensor:
        """This rank's, in the order of its rows."""
        return self.shard.stored.values(self.attached.column)

    def deferred(self) -> Deferred:
        if self.shard is not self.table.group.shard:
            raise RuntimeError(
                f"A later run has moved '{self.table.name}' to another transport or dtype, without this optimizer's"
                " state. Save the checkpoint before that run, or build a new optimizer."
            )
        return Deferred(self.table, Kind.STORED, self.attached.column)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.deferred().__reduce_ex__(protocol)


def fused_or_refused(optimizer: Optimizer, settings: Settings, table: KeyedTable) -> Fused:
    if (step := fused_step(optimizer, settings)) is None:
        momentum = " with momentum" if settings.get("momentum") else ""
        raise ValueError(
            f"{type(optimizer).__name__}{momentum} cannot step the keyed table '{table.name}'.\nUse SGD without"
            " momentum, Adagrad, RowWiseAdagrad, SparseAdam, Adam or AdamW. The table may have its own, with"
            " `optimizer=`."
        )
    return step


def adopt_loaded_state(optimizer: Optimizer, group_index: int, weight: Tensor, table: KeyedTable) -> None:
    """Turn whole tensors into columns. It may read other ranks' keys, so it comes before they meet for an update."""
    state = optimizer.state.get(weight, {})
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() and len(value):
            step = fused_or_refused(optimizer, settings_of(optimizer.param_groups[group_index]), table)
            state[name] = KeyedColumn.of_whole(table, name, value)
            state[name].attached.fill = step.first_value


class KeyedUpdate:
    """One update of a keyed table. The constructor does all that may fail, and a call changes the rows.

    A step without a gradient still ages the keys.
    """

    def __init__(self, table: KeyedTable, state: dict[str, Any], step: Fused) -> None:
        group, gradient = table.group, table.gradient
        assert isinstance(gradient, KeyedGradient)
        group.errors.raise_noted()  # the host does the update, so no note on a GPU could hold it back
        self._table = table
        self._formula = step.formula
        keys, grad = gradient.sums()
        self._keys = keys.cpu()
        self._grad = grad.cpu()
        table.reserve(len(self._keys))  # as the exchange has, unless a state was loaded since
        self._columns: list[KeyedColumn] = []
        self._rates: Rates | None = None
        if table.has_gradient:
            shape = () if step.formula is Formula.ROWWISE_ADAGRAD else (table.width,)
            self._columns = [_column(table, state, name, shape, step.first_value) for name in step.columns]
            count = int(state.get("step", 0)) + 1
            if step.count_type is Tensor:
                state["step"] = torch.tensor(float(count), device="cpu")
            elif step.count_type is not None:
                state["step"] = count
            self._rates = step.rates(count)
        table.note_change()

    def __call__(self) -> None:
        group, options = self._table.group, self._table.options
        places = group.shard.admit(self._keys.numpy(), options.admit_after, group.memory.first_values)
        rounding = None
        precision = self._table.precision
        if self._rates is not None and precision:
            rounding = Rounding(salts=(precision.count_update(),), first_ids=(0,), id_step=0, keys=self._keys)
        if self._rates is not None and len(group.shard.stored):
            target = Target(0, group.shard.rows, tuple([column.values() for column in self._columns]))
            no_error = torch.zeros(3, dtype=torch.int64, device="cpu")
            addresses = torch.from_numpy(places)
            group.store.update(self._formula, addresses, self._grad, [(target, self._rates)], no_error, rounding)
        if options.evict_after is not None:
            group.shard.evict(options.evict_after)


def _column(table: KeyedTable, state: dict[str, Any], name: str, shape: tuple[int, ...], fill: float) -> KeyedColumn:
    """Adagrad's constructor leaves a tensor without rows. The kernels check no bounds, so this does."""
    found = state.get(name)
    if found is None or (isinstance(found, Tensor) and not len(found)):
        found = state[name] = KeyedColumn(table, shape)
        found.values().fill_(fill)
    if (
        not isinstance(found, KeyedColumn)
        or found.shard is not table.group.shard
        or found.attached.column.shape != shape
    ):
        raise ValueError(f"The optimizer's {name!r} does not belong to '{table.name}' as it is. Build a new optimizer.")
    found.attached.fill = fill
    return found
