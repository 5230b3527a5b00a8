"""Start the ranks of a loop."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.multiprocessing as mp
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.files.checkpoint.handover import explaining_no_room
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import children, saving
from lightning_sharedemb.runs.strategy import RankStrategy
from lightning_sharedemb.transport import fsdp

from ..trainer.base import private
from ..trainer.base.framework import move_data_to_device
from . import compat


class LoopScriptLauncher(compat.ScriptLauncher):
    """Runs rank 0 here. It runs the script again for each other rank, unless an outside launcher has."""

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._strategy = strategy

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self.num_processes == 1

    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        as_rank = partial(self._strategy.run_as_rank, function)
        if self.num_processes * self.num_nodes > 1:
            return super().launch(as_rank, *args, **kwargs)
        self.cluster_environment.validate_settings(num_devices=1, num_nodes=1)
        return as_rank(*args, **kwargs)


@private.overrides
class LoopProcessLauncher(compat.ProcessLauncher):
    """Spawns or forks every rank, and returns rank 0's result. However the call ends, the ranks end before it."""

    def __init__(self, strategy: Any, start_method: str, timeout: timedelta) -> None:
        super().__init__(strategy, start_method)
        self._strategy = strategy
        self._spawns = start_method != "fork"
        self._children = children.Children(timeout)

    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        RankStrategy.until_next_run.close()
        if self._spawns:
            apply_to_collection((args, kwargs), nn.Module, children.prepare_to_spawn, allow_frozen=True)
        starting = patched(mp, start_processes=partial(self._start, mp.start_processes))
        with self._children.awaited(self._kill, SystemExit(143)), starting:
            super().launch(function, *args, **kwargs)
            return self._children.handover.take("result")

    def _start(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        context = original(*args, **kwargs, join=False)
        self._children.have_started(context.processes)
        while not context.join():
            pass

    def _kill(self, number: int) -> None:
        for process in self._children.processes:
            process.terminate()

    @override
    def _wrapping_function(self, index: int, function: Callable[..., Any], args: Any, kwargs: Any, *rest: Any) -> None:
        """All that a child does. Lightning would clone every table, and return the result through a pipe."""
        with self._children.as_child(index):
            super()._wrapping_function(index, partial(self._run_rank, function, args, kwargs), (), {}, *rest)

    def _run_rank(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._spawns:
            unshare = partial(children.unshare, ranks=self._strategy.world_size)
            apply_to_collection((args, kwargs), nn.Module, unshare, allow_frozen=True)
        result = self._strategy.run_as_rank(function, *args, **kwargs)
        control = self._strategy.control
        with control.together(), explaining_no_room():
            RankStrategy.until_next_run.close()
            handover = self._children.handover
            if control.agree(Point.RETURN, any(map(fsdp.holds, torch_compat.leaves(result))))[0]:
                for receiver in range(0, control.size, self._strategy.num_processes):
                    saving.write(result, control, receiver, partial(handover.writing, "result"))
            elif self._strategy.local_rank == 0:  # The others answer from the barrier, while it reads their rows.
                handover.put("result", move_data_to_device(result, "cpu"))
        control.barrier(Point.RETURN)
