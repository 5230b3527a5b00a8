"""The ranks of a spawn or fork, which end before the call that has started them."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.files.checkpoint.handover import Handover
from lightning_sharedemb.ranks import interrupts
from lightning_sharedemb.ranks.lifeline import Lifeline, forwarding_sigterm
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.views.view import TableView
from lightning_sharedemb.weight.weight import TableWeight


class Children:
    """The processes of one launch. The parent and each child have a copy, and pass files through ``handover``."""

    def __init__(self, timeout: timedelta) -> None:
        self.processes: list[Any] = []
        self.handover = Handover()
        self._timeout = timeout
        self._lifeline: Lifeline | None = None
        self._holding = ExitStack()

    # In the parent

    @contextmanager
    def awaited(self, kill: Callable[[int], None], terminated: BaseException) -> Iterator[None]:
        """Start them in the block, and wait. A SIGTERM goes to ``kill``, and raises ``terminated`` in the end."""
        self.processes, self.handover, self._lifeline = [], Handover(), Lifeline()
        with ExitStack() as stack:
            stack.enter_context(self._holding)
            stack.callback(self.handover.remove)
            sigterms = stack.enter_context(forwarding_sigterm(kill))
            stack.callback(self._end)
            self.hold_signals()  # until we know which processes to end
            try:
                yield
            except mp.ProcessExitedException as exited:
                index = exited.error_index
                failure = self.handover.take(f"failure-{index}")
                if isinstance(failure, str):
                    message = f"\n\n-- Process {index} terminated with the following error:\n{failure}"
                    raise mp.ProcessRaisedException(message, index, self.processes[index].pid) from None
                if failure is not None:
                    raise failure from None
                if not sigterms:
                    raise
        if sigterms:
            raise terminated

    def have_started(self, processes: list[Any]) -> None:
        self.processes = processes
        self._holding.close()

    def hold_signals(self) -> None:
        """Until they have started, or else until :meth:`awaited` ends."""
        self._holding.enter_context(interrupts.held())

    def _end(self) -> None:
        lifeline, self._lifeline = self._lifeline, None
        assert lifeline is not None
        lifeline.end_ranks(self.processes, self._timeout.total_seconds())

    # In a child

    @contextmanager
    def as_child(self, index: int) -> Iterator[None]:
        """All that it does. torch would end it quietly at Ctrl-C or ``sys.exit``, and its parent would wait."""
        assert self._lifeline is not None
        with ExitStack() as stack:
            try:
                stack.enter_context(self._lifeline.followed(self.handover.remove))
                yield
            except BaseException as error:
                if self.mark_leaving():
                    is_stop = isinstance(error, SystemExit | KeyboardInterrupt)
                    self.handover.put(f"failure-{index}", error if is_stop else traceback.format_exc())
                sys.exit(1)

    def mark_leaving(self) -> bool:
        """It has left its run, and is interrupted no more. Returns whether the parent still waits for it."""
        assert self._lifeline is not None
        return self._lifeline.mark_leaving()

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Only a rank that is being spawned may get the pipes."""
        lifeline = self._lifeline if get_spawning_popen() else None
        return {**vars(self), "processes": [], "_lifeline": lifeline, "_holding": ExitStack()}


def prepare_to_spawn(module: nn.Module) -> None:
    """Or a copy of a table would be pickled, and freed before a child has it."""
    for weight in module.parameters():
        if isinstance(weight, TableWeight):
            weight.table.leave_lone_store()


def unshare(module: nn.Module, ranks: int, optimizers: Sequence[Optimizer] = ()) -> None:
    """Pickling for a spawn puts tensors in memory that all ranks share, where each would see the others' steps.

    A SharedEmbedding's first values are copied into shards, so one copy serves several ranks.
    """
    only_read: set[Tensor] = {part.weight for part in module.modules() if isinstance(part, SharedEmbedding)}
    held = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    states = [each.values() for optimizer in optimizers for each in optimizer.state.values() if type(each) is dict]
    for tensor in (*module.parameters(), *module.buffers(), *held, *itertools.chain(*states)):
        is_ordinary = isinstance(tensor, Tensor) and not (
            isinstance(tensor, TableWeight | TableView) or fsdp.holds(tensor)
        )
        if is_ordinary and not (ranks > 1 and tensor in only_read) and _may_be_shared(tensor):
            tensor.data = tensor.data.clone()


def _may_be_shared(tensor: Tensor) -> bool:
    """torch says so of every tensor on a GPU. One that is not strided cannot tell."""
    return tensor.layout is not torch.strided or tensor.is_shared()
