"""What the Trainer's strategy and Fabric's do alike: join the ranks, and make collectives."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs.checks import check_agreement
from lightning_sharedemb.runs.layout import Layout, open_transport
from lightning_sharedemb.sync.sums import AllGather
from lightning_sharedemb.sync.values import reduce
from lightning_sharedemb.transport.transport import Transport

T = TypeVar("T")
_LATER_THAN_OURS = timedelta(seconds=2)
"""Is added to a backend's timeout. Ours should end first, because its message says more."""


class RankStrategy:
    """This process as one of the ranks. A strategy derives from it, and then from Lightning's ``DDPStrategy``."""

    until_next_run: ClassVar[ExitStack] = ExitStack()
    """What has no end of its own, such as a loop under Fabric. The next run in this process closes it."""
    _lone_group: ClassVar[object] = None
    """The process group, if a lone rank has started it."""

    parallel_devices: Any
    cluster_environment: Any
    num_nodes: Any
    transport: str
    _layout: Layout
    _control: Control | None = None

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ()) * self._layout.processes_per_device

    @property
    def local_rank(self) -> int:
        """A run of one rank may be in any process of an earlier launch."""
        has_others = self.num_processes > 1 and self.cluster_environment is not None
        return self.cluster_environment.local_rank() if has_others else 0

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank // self._layout.processes_per_device]

    @property
    def control(self) -> Control:
        """The ranks of the last run. Before one, and in the parent of a spawn, this process alone."""
        self._control = self._control or Control()
        return self._control

    # Starting a run, in this order

    def _choose_start_method(self) -> str:
        if self._layout.start_method != "auto":
            return self._layout.start_method
        is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
        return "fork" if self.num_processes > 1 and is_interactive else "popen"

    def _choose_transport(self) -> str:
        """It refuses what cannot work, and needs no other process for that. Returns the backend."""
        self.transport, backend = self._layout.choose(self.parallel_devices or [], self.num_nodes)
        return backend

    def _join(self, join_default_group: Callable[..., None], may_use_fsdp: bool) -> Control:
        """A process group may outlive the run, so a lone rank starts one only if something may use it."""
        RankStrategy.until_next_run.close()
        backend, size = self._choose_transport(), self.num_processes * self.num_nodes
        timeout = self._layout.timeout + _LATER_THAN_OURS
        if size > 1:
            self._leave_lone_group()
            device = self.root_device if backend == "nccl" else None
            join_default_group(self.cluster_environment, backend, timeout=timeout, device_id=device)
        elif (may_use_fsdp or self._layout.needs_group) and not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
            RankStrategy._lone_group = dist.group.WORLD
        if size == 1 and not self._layout.needs_group:
            control = Control()
        elif dist.get_world_size() == size:
            control = Control.join(self.num_nodes == 1, timeout)
        else:
            raise RuntimeError(
                f"This process is in a group of {dist.get_world_size()} ranks, and the strategy asks for {size}."
                " Use one number of ranks in a script, and change it by resuming from a checkpoint."
            )
        control.waiting.seconds = self._layout.timeout.total_seconds()
        control.groups.prepare_run(self.root_device, timeout)
        control.ranks_on_host = self.num_processes
        self._control = control
        return control

    def _leave_lone_group(self) -> None:
        group, RankStrategy._lone_group = RankStrategy._lone_group, None
        if group is not None and group is dist.group.WORLD:
            dist.destroy_process_group()

    def _check_agreement(self, facts: list[str]) -> None:
        own = [f"the transport {self.transport}", f"gradient_sync={bool(self._layout.gradient_sync)}"]
        check_agreement(self.control, facts + own)

    def _open_transport(self, is_split: bool) -> Transport:
        is_automatic = self._layout.transport == "auto"
        return open_transport(self.transport, self.control, self.root_device, is_automatic, is_split)

    # Collectives. Inside a model's code they span that model's ranks.

    @never_compiled
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.control.barrier(Point.BARRIER, self.control.present)

    @never_compiled
    def broadcast(self, obj: T, src: int = 0) -> T:
        ranks = self.control.present
        source = self.control.running[0] if src == 0 else src
        if source not in ranks:
            raise ValueError(
                f"broadcast from rank {src}, which is not among {list(ranks)}. Use one that runs this batch."
            )
        return self.control.broadcast(Point.BROADCAST_OBJECT, obj, source, ranks)

    @never_compiled
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return reduce(self.control, tensor, reduce_op, self.control.present_among(self.control.ranks_of(group)))

    @never_compiled
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        any_yes, any_no = self.control.agree(Point.DECISION, bool(decision), not decision, ranks=self.control.present)
        return not any_no if all else any_yes

    @never_compiled
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = tensor if sync_grads else tensor.detach()
        return AllGather.apply(tensor, self.control, Point.ALL_GATHER, self.control.ranks_of(group))
