"""A table's entry in ``optimizer.state``, which holds this rank's rows and shows those of all ranks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.optim.columns import ColumnRows, copied
from lightning_sharedemb.store.store import StoredColumn
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.views.source import CopiedRows, RowSource
from lightning_sharedemb.weight.views.view import TableView


class WholeState(dict[str, Any]):
    """A dict that gives a view with a row for each id or key in place of each column, except while it is open.

    What users put into it stays as it is, until the next step takes this rank's rows of that.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_edited = True
        """Whether it may have entries that are not yet this rank's rows."""
        self._is_open = False
        self._table: Table | None = None
        self._columns: dict[str, ColumnRows] = {}
        self._shown: dict[str, Tensor] = {}
        """The entries that the columns were made from."""
        self._copies: dict[str, tuple[StoredColumn, CopiedRows]] = {}

    def open(self) -> None:
        """For a step, which works on the shard as if it were the table. A write may have made a column dense."""
        for name in list(self._columns):
            if self.raw(name) is self._shown[name]:
                self.set_raw(name, self._columns[name].shard)
            else:  # Its views keep the old values, as in torch.
                del self._columns[name]
        self._is_open = True

    def close(self, table: Table, is_column: Callable[[str, object], bool]) -> None:
        """Every rank calls it. Views follow a column that a step has replaced."""
        columns: dict[str, ColumnRows] = {}
        for name, value in super().items() if _needs_views(table) else ():
            if type(value) is Tensor and is_column(name, value) and len(value) == len(table.local_rows):
                known = self._columns.get(name) if table is self._table else None
                if known is not None and known.shape[1:] == value.shape[1:] and known.dtype == value.dtype:
                    known.shard = value
                    columns[name] = known
                elif table.last_group is not None:
                    columns[name] = ColumnRows(table, name, value)
        self._table, self._columns, self._is_open, self._copies = table, columns, False, {}
        self._shown = {name: column.shard for name, column in columns.items()}

    raw: Callable[..., Any] = dict.get
    """The entry of a name as a step has it, or ``None``."""

    def set_raw(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)

    @override
    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        source = self._source(name)
        if source is None:
            return value
        device = source.device if isinstance(source, ColumnRows) else torch.device("cpu")
        view = TableView.of_source(source, source.dtype, device)
        view.is_entry = True
        return view

    @override
    def __setitem__(self, name: str, value: Any) -> None:
        source = self._source(name) if isinstance(value, TableView) and value.is_whole_source else None
        if source is None or not value.is_form_of(source):  # as it is after `state[name] *= 2`
            self.set_raw(name, value)
            self.is_edited |= not self._is_open

    @override
    def __iter__(self) -> Iterator[str]:
        """With this, ``dict(state)`` and its kin ask for each entry."""
        return super().__iter__()

    # A dict's own methods would pass over those above.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    update, setdefault, popitem = MutableMapping.update, MutableMapping.setdefault, MutableMapping.popitem

    @override
    def pop(self, name: str, *default: Any) -> Any:
        value = self.get(name)
        found = super().pop(name, *default)
        return found if value is None else value

    @override
    def __repr__(self) -> str:
        return repr(dict(self))

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(self.items())

    def _source(self, name: str) -> RowSource | None:
        value, table = self.raw(name), self._table
        if self._is_open or table is None:
            return None
        if not isinstance(value, StoredColumn):
            return self._columns[name] if name in self._columns and value is self._shown[name] else None
        column, source = self._copies.get(name, (None, None))
        if column is not value or source is None or source.version != table.version:
            source = copied(table, name, value)
            self._copies[name] = value, source
        return source


def _needs_views(table: Table) -> bool:
    """A lone rank has all rows. But if a GPU updates them in host memory, each use must first wait for that."""
    group = table.last_group
    return table.count > 0 and (table.control.size > 1 or (group is not None and group.store.needs_flush))
