"""Errors that kernels find: bad ids, bad offsets and gradients that are not finite."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_sharedemb.kernels.arguments import Check

T = TypeVar("T")
Explain = Callable[[int, int], Exception]
"""Makes the error from the item and the value that a kernel has reported."""


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host runs ahead of the device, so that reading a value from it costs a wait."""
    return device.type == "cuda"


class _RecordCopy(NamedTuple):
    """A copy of the record that is on its way to the host."""

    record: Tensor
    arrived: torch.cuda.Event | None
    last_check: int
    undo: Callable[[], None] | None


class DeviceErrors:
    """Raises the errors that kernels report in a small record: which check has failed, at which item, on which value.

    On the CPU an error is raised at once. While a GPU trains, it is noted on the device. That of a lookup is raised
    after backward has been queued, and that of a gradient one step later. The note stays until it is raised, and makes
    every update do nothing meanwhile. So the tables are as they were.
    """

    deferring: ClassVar["DeviceErrors | None"] = None
    """That of the run which is training on a GPU now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_asynchronous = is_asynchronous(device)
        self.record = torch.zeros(3, dtype=torch.int64, device=device)
        self.has_skipped_a_step = False
        """Whether the tables have left out a step that the other parameters have taken."""
        self._checks = 0
        self._checks_before_update = 0
        self._explanations: dict[int, Explain] = {}
        self._snapshots: list[_RecordCopy] = []

    def checked(self, explain: Explain, device: torch.device, kernel: Callable[..., T], *arguments: Any) -> T:
        """Call a kernel on ``device`` whose last argument is a `Check`."""
        if DeviceErrors.deferring is self and device == self.device:
            self._checks += 1
            self._explanations[self._checks] = explain
            return kernel(*arguments, Check(self.record, self._checks))
        record = torch.zeros(3, dtype=torch.int64, device=device)
        result = kernel(*arguments, Check(record, 1))
        found, item, value = record.tolist()
        if found:
            raise explain(item, value)
        return result

    def start_deferring(self) -> None:
        DeviceErrors.deferring = self if self.is_asynchronous and not torch.is_anomaly_enabled() else None

    def stop_deferring(self) -> None:
        """Raise what has been noted so far, and later errors at once."""
        DeviceErrors.deferring = None
        self.raise_noted()

    def read(self, vector: Tensor) -> list[int]:
        """Wait for an int64 vector. An error that has been noted comes with it, and is raised."""
        if not self._explanations:
            return vector.tolist()
        found, item, value, *numbers = torch.cat([self.record, vector]).tolist()
        self._raise_if(found, item, value)
        self._explanations = {}
        self._snapshots = []
        return numbers

    def raise_noted(self) -> None:
        if self._explanations:
            self.read(self.record[:0])

    def note_update(self) -> None:
        self._checks_before_update = self._checks

    def take_snapshot(self, undo: Callable[[], None] | None = None) -> None:
        """Send the record to the host without waiting. ``undo`` is called if the last update has done nothing."""
        is_news = not self._snapshots or self._snapshots[-1].last_check < self._checks
        if self._explanations and (undo or is_news):
            record = self.record.to("cpu", non_blocking=True, copy=True)
            arrived = torch.cuda.current_stream(self.device).record_event() if self.record.is_cuda else None
            self._snapshots.append(_RecordCopy(record, arrived, self._checks, undo))

    def raise_from_snapshots(self) -> None:
        """Raise an error from before the last snapshot. The device has newer work queued, so it does not run dry."""
        if self._snapshots:
            last = self._snapshots[-1]
            if last.arrived is not None:
                last.arrived.synchronize()
            self._raise_if(*last.record.tolist())
            self._explanations = {n: explain for n, explain in self._explanations.items() if n > last.last_check}
            self._snapshots = []

    def _raise_if(self, found: int, item: int, value: int) -> None:
        if not found:
            return
        error = self._explanations[found](item, value)
        self.has_skipped_a_step |= found <= self._checks_before_update
        for snapshot in reversed(self._snapshots):
            if snapshot.undo and snapshot.last_check >= found:
                snapshot.undo()
        self._explanations = {}
        self._snapshots = []
        self.record.zero_()
        raise error
