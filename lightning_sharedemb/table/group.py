"""Tables that are looked up, exchanged and updated as one."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_sharedemb.store.precision import remedy_for_overflow
from lightning_sharedemb.store.store import Store
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.gradient import GroupGradient


class TableGroup:
    """The tables of one store, with their gradient. A lone table is a group of one.

    Once a lookup has turned ids into addresses, nothing tells its tables apart until the update, which has settings for
    each. A group lasts until the next run, but it has a gradient only during its own.
    """

    def __init__(self, store: Store, errors: DeviceErrors) -> None:
        self.store = store
        self.transport = store.transport
        self.control = store.control
        self.device = store.transport.device
        self.errors = errors
        self.gradient: GroupGradient | None = None
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, dtype=torch.float32, device=self.device, requires_grad=True)
            """The leaf of a lookup of several tables. Autograd would spend microseconds on each of their weights."""
            self.overflow = torch.full((1,), -1, device=self.device)
            """The address of a 16-bit row that an update has taken beyond their range, or -1."""

    def open(self, is_training: Callable[[], bool], at_batch_end: bool) -> None:
        """Start to collect gradients, once every table has its rows."""
        self.store.open()
        self.gradient = GroupGradient(self.store, self.errors, is_training, at_batch_end)

    def close(self) -> None:
        self.gradient = None
        self.store.close()

    def device_for(self, ids: Tensor) -> torch.device:
        """Where a lookup runs. After a run, rows in host memory are read from wherever the ids are."""
        if self.gradient is None and self.store.is_readable and self.store.device.type == "cpu":
            return ids.device
        return self.device

    def refuse_overflow(self) -> None:
        """After an update of 16-bit rows, while the step still counts as unfinished. It waits for the device.

        The largest bfloat16 is a fair rounding of any larger float32, so that needs neither a report nor the wait.
        """
        store, stored = self.store, self.store.no_rows.dtype
        if (stored == torch.bfloat16 and store.dtype != torch.float64) or self.overflow.item() < 0:
            return
        name = store.specs[store.table_of(int(self.overflow))].name
        self.overflow.fill_(-1)
        raise RuntimeError(
            f"The step has taken a row of '{name}' beyond what it can store, so the step is incomplete and cannot be"
            f" saved. {remedy_for_overflow(stored)} If training has diverged, lower the learning rate."
        )
