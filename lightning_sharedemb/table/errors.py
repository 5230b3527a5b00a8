"""Errors that kernels find: bad ids, bad offsets and gradients that are not finite."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_sharedemb.base import streams
from lightning_sharedemb.kernels.arguments import Check

T = TypeVar("T")
Explain = Callable[[int, int], Exception]
"""Makes the error from the item and the value that a kernel has reported."""


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host runs ahead of the device, so that reading a value from it costs a wait."""
    return device.type == "cuda"


class _RecordCopy(NamedTuple):
    """A copy of the record that is on its way to the host."""

    record: streams.HostCopy
    last_check: int
    undo: Callable[[], None] | None


class DeviceErrors:
    """Raises the errors that kernels report in a small record: which check has failed, at which item, on which value.

    On the CPU an error is raised at once. While a GPU trains, errors are *postponed*: that of a lookup is raised after
    backward has been queued, and that of a gradient one step later. The report stays in the record until it is raised,
    and makes every update do nothing meanwhile. So the tables are as they were.
    """

    postponing: ClassVar["DeviceErrors | None"] = None
    """That of the run which is training on a GPU now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_asynchronous = is_asynchronous(device)
        self.record = torch.zeros(3, dtype=torch.int64, device=device)
        self.has_skipped_a_step = False
        """Whether the tables have left out a step that the other parameters have taken."""
        self.on_error: Callable[[Exception], None] = lambda error: None
        """Is told of one that is raised at once. A loop may catch that where no strategy sees it."""
        self._checks = 0
        self._checks_before_update = 0
        self._explanations: dict[int, Explain] = {}
        self._copies: list[_RecordCopy] = []
        self._streams: set[torch.Stream | None] = set()
        """Those of the checks since the record was last read."""
        self._clean: dict[torch.device, list[Check]] = defaultdict(list)
        """Records without a report, which no thread is using."""

    def checked(self, explain: Explain, device: torch.device, kernel: Callable[..., T], *arguments: Any) -> T:
        """Call a kernel on ``device`` whose last argument is a `Check`."""
        if DeviceErrors.postponing is self and device == self.device:
            self._checks += 1
            self._explanations[self._checks] = explain
            self._streams.add(streams.current(device))
            return kernel(*arguments, Check(self.record, self._checks))
        clean = self._clean[device]
        try:
            check = clean.pop()
        except IndexError:
            with torch.inference_mode(False):
                check = Check(torch.zeros(3, dtype=torch.int64, device=device), 1)
        result = kernel(*arguments, check)
        found, item, value = check.record.tolist()
        if found:
            self.on_error(error := explain(item, value))
            raise error
        clean.append(check)
        return result

    def start_postponing(self) -> None:
        DeviceErrors.postponing = self if self.is_asynchronous and not torch.is_anomaly_enabled() else None

    def stop_postponing(self) -> None:
        """Raise what has been reported so far, and later errors at once."""
        DeviceErrors.postponing = None
        self.raise_reported()

    def read(self, vector: Tensor) -> list[int]:
        """Wait for an int64 vector. An error that has been reported comes with it, and is raised."""
        if not self._explanations:
            return vector.tolist()
        self._wait_for_checks()
        found, item, value, *numbers = torch.cat([self.record, vector]).tolist()
        self._raise_if(found, item, value)
        self._explanations = {}
        self._copies = []
        return numbers

    def raise_reported(self) -> None:
        if self._explanations:
            self.read(self.record[:0])

    def mark_update(self) -> None:
        self._checks_before_update = self._checks

    def copy_record(self, undo: Callable[[], None] | None = None) -> None:
        """Send the record to the host without waiting. ``undo`` is called if the last update has done nothing."""
        if self._explanations and (undo or not self._copies or self._copies[-1].last_check < self._checks):
            self._wait_for_checks()
            self._copies.append(_RecordCopy(streams.HostCopy(self.record), self._checks, undo))

    def raise_from_copies(self) -> None:
        """Raise an error from before the last copy. The device has newer work queued, so it does not run dry."""
        if self._copies:
            last = self._copies[-1]
            self._raise_if(*last.record.numbers())
            self._explanations = {n: explain for n, explain in self._explanations.items() if n > last.last_check}
            self._copies = []

    def _wait_for_checks(self) -> None:
        """On the device. So an update, which comes later, does not overtake a lookup on another stream either."""
        while self._streams:
            streams.take_over(self._streams.pop())

    def _raise_if(self, found: int, item: int, value: int) -> None:
        if not found:
            return
        error = self._explanations[found](item, value)
        self.has_skipped_a_step |= found <= self._checks_before_update
        for copy in reversed(self._copies):
            if copy.undo and copy.last_check >= found:
                copy.undo()
        self._explanations = {}
        self._copies = []
        self.record.zero_()
        raise error
