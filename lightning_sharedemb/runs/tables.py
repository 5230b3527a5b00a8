"""A run's tables, from the claim on their weights to their return."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_sharedemb.base.torch_compat import own_parameters
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.embedding.lending import claimed, hand_back, refuse_lost_tie
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs.checks import check_memory
from lightning_sharedemb.runs.plan import Plan, TablePlan, UpdatePlan, make_plan, place_on_gpu
from lightning_sharedemb.store.budget import Budget
from lightning_sharedemb.sync.dense import DenseGradients
from lightning_sharedemb.table import allocation, max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.weight import TableWeight

_MARGIN = 0.05
"""The share of a GPU that stays free, for a batch that needs more than the first ones."""


class Tables:
    """The models' embeddings, and the tables and groups of those that are sharded."""

    def __init__(self, embeddings: Sequence[Embedding], transport: Transport) -> None:
        self.embeddings = embeddings
        self.sharded = [embedding for embedding in embeddings if embedding.why_whole is None]
        self.by_weight: dict[Tensor, Table] = {}
        self.groups: dict[TableGroup, list[Table]] = {}
        self.errors = DeviceErrors(transport.device)
        self._plain_modules = [(module, each.weight) for each in self.sharded if each.plain for module in each.modules]
        self.transport = transport
        self._control = transport.control
        self._waiting_plan: Plan | None = None
        """If its stores get their part of the GPU only once the model has run."""
        self._first_step: int | None = None

    def facts(self) -> list[str]:
        """What must be the same on every rank."""
        facts = []
        for embedding in self.sharded:
            padding = [module.padding_idx for module in embedding.modules]
            sparse = None if embedding.sparse and not embedding.lazy else embedding.sparse
            facts.append(f"the table {list(embedding.paths)} with sparse={sparse} and padding_idx={padding}")
            facts += [f"'{embedding.name}' with {module.settings()}" for module in embedding.own_modules[:1]]
            if embedding.is_collected:
                facts.append(f"'{embedding.name}' in an EmbeddingCollection")
        return facts

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """In the block, the sharded embeddings' weights belong to the run. Nothing is allocated yet."""
        with ExitStack() as stack:
            for embedding in self.sharded:
                table = stack.enter_context(claimed(embedding, self._control))
                self.by_weight[embedding.weight] = table
            stack.callback(self.close)
            yield

    def track_max_norm(self, dense: DenseGradients) -> None:
        """Of the embeddings that stay replicated."""
        for embedding in self.embeddings:
            for module in embedding.modules:
                if module.max_norm is not None and embedding.why_whole and self._control.size > 1:
                    dense.track_max_norm(module)

    def plan(self, placement: Placement, updates: Mapping[Tensor, UpdatePlan], gpu_bytes: int | None) -> Plan:
        """Every rank passes the same ``gpu_bytes``, or ``None`` on the CPU."""
        plans = []
        for embedding in self.embeddings:
            weight = embedding.weight
            plan = TablePlan(
                name=embedding.name,
                count=weight.shape[0],
                width=weight.shape[1],
                dtype=weight.dtype,
                models=tuple(embedding.models),
                sparse=embedding.sparse,
                plain=embedding.plain,
                why_whole=embedding.why_whole,
                update=updates.get(weight),
            )
            if table := self.by_weight.get(weight):
                plan = plan.sharded(table.spec(weight.dtype))
            plans.append(plan)
        transport = self.transport
        if gpu_bytes is not None:
            plans = place_on_gpu(plans, transport.name, gpu_bytes)
        tables = [self.by_weight.get(embedding.weight) for embedding in self.embeddings]
        wanted = {table: (plan.store, plan.dtype) for table, plan in zip(tables, plans) if table}
        kept = allocation.kept_stores(wanted, transport)
        plans = [replace(plan, kept_in=kept.get(table)) if table else plan for table, plan in zip(tables, plans)]
        return make_plan(placement, transport.name, plans, gpu_bytes if transport.name == "collective" else None)

    def allocate(self, plan: Plan, is_training: Callable[[], bool], manual: bool, is_estimate: bool) -> None:
        """Every rank calls it. Under ``manual`` optimization, a table's own optimizer steps when the batch ends.

        ``is_estimate`` says whether the plan's ``gpu_bytes`` are ours, and not the user's.
        """
        transport = self.transport
        by_name = {table.name: table for table in self.by_weight.values()}
        max_norm.apply_all(self._control, Point.FIRST_VALUES, list(by_name.values()))  # of lookups since the last run
        planned_tables = [each for group in plan.groups for each in group]
        origins = {each.name: by_name[each.name].agree_on_origin(plan.first_rank(each)) for each in planned_tables}
        for device, needed in self._bytes_needed(plan, by_name).items():
            check_memory(self._control, device, needed)
        for planned in plan.groups:
            first, tables = planned[0], [by_name[each.name] for each in planned]
            if first.kept_in is None:
                store = allocation.new_store(first.store, tables, first.dtype, transport)
            else:
                tables.sort(key=lambda table: table.number)
                store = allocation.kept_store(tables, first.dtype, transport)
            group = TableGroup(store, self.errors)
            self.groups[group] = tables
            for number, table in enumerate(tables):  # one by one, so that each frees its whole values before the next
                table.move_into(group, number, origins[table.name])
            group.open(is_training, at_batch_end=manual and first.has_own_optimizer)
        for weight in self.still_sharded():
            weight.show_rows()
            weight.make_traceable()
        if plan.gpu_bytes is not None and is_estimate and transport.device.type == "cuda":
            torch.cuda.empty_cache()  # so that what torch caches from now on is the model's
            self._waiting_plan = plan
        else:
            self._use_gpu(plan, plan.spare_bytes)

    def note_step(self, number: int) -> None:
        """At the second, the model has shown how much of the GPU it needs, and caches and keys may have the rest."""
        if self._first_step is None:
            self._first_step = number
        elif number != self._first_step and (plan := self._waiting_plan) is not None:
            self._waiting_plan = None
            free, total = torch.cuda.mem_get_info(self.transport.device)
            self._use_gpu(plan, min(plan.spare_bytes, free - int(total * _MARGIN)))

    def end_restoring(self) -> None:
        for table in self.by_weight.values():
            table.is_restoring = False

    def check_weights(self, root: nn.Module) -> None:
        """A module that has been given another weight would go on without its table, and without being trained."""
        for module, weight in self._plain_modules:
            if own_parameters(module).get("weight") is not weight and all(p is not weight for p in module.parameters()):
                raise RuntimeError(
                    f"The weight of '{self.by_weight[weight].name}' was replaced during the run, so it would no longer"
                    " be trained. Assign it before the run, or copy new values in with `weight.copy_` on every rank."
                )
        for table in self.by_weight.values():
            if table.assigned is not None:
                refuse_lost_tie(table, root)

    def answer_max_norm(self) -> None:
        """Every rank calls it when it has run its batches, since those that have more may need its rows shrunk."""
        if any(module.max_norm is not None for embedding in self.sharded for module in embedding.modules):
            max_norm.answer_others(list(self.by_weight.values()))

    def apply_max_norm(self, where: Point) -> None:
        """Shrink the rows that any rank has looked up with ``max_norm``. It is a meeting of all ranks."""
        max_norm.apply_all(self._control, where, list(self.by_weight.values()))

    def flush(self) -> None:
        for group in self.groups:
            group.store.flush()

    def close(self) -> None:
        """End the training of the tables. Their rows stay."""
        for group in self.groups:
            group.close()
        self.groups = {}

    def still_sharded(self) -> list[TableWeight]:
        return [weight for weight in self.by_weight if isinstance(weight, TableWeight) and weight.sharded]

    def hand_back(self) -> None:
        """Every rank calls it."""
        for weight in self.still_sharded():
            hand_back(weight)

    def _use_gpu(self, plan: Plan, size: int) -> None:
        budget = Budget(self.transport.device, size)
        for group, planned in zip(self.groups, plan.groups):
            cache_bytes = sum(each.cache_bytes for each in planned) * size // max(1, plan.spare_bytes)
            group.store.use_gpu(budget, cache_bytes)

    def _bytes_needed(self, plan: Plan, by_name: Mapping[str, Table]) -> dict[torch.device, int]:
        """Rows that move into a store free their old memory. Only the table that is being copied is there twice."""
        transport, rank = self.transport, self._control.rank
        needed = {transport.storage_device: 0}
        for kind in dict.fromkeys(group[0].store for group in plan.groups):
            device = kind.device_under(transport)
            needed[device] = needed.get(device, 0) + plan.bytes_to_allocate(rank, kind)
        for group in plan.groups:
            tables = [by_name[each.name] for each in group]
            sizes = [
                each.row_bytes(rank)
                for each, table in zip(group, tables)
                if table.movable_values(transport, each.dtype) is not None
            ]
            if group[0].store.device_under(transport) != transport.storage_device:
                needed[transport.storage_device] -= sum(table.bytes_on(transport.storage_device) for table in tables)
            elif len(group) == 1:
                needed[transport.storage_device] -= sum(sizes)
            elif sizes and transport.storage_device.type == "cpu":  # where memory is taken as it is written
                needed[transport.storage_device] -= sum(sizes) - max(sizes)
        return needed


def report(plan: Plan) -> None:
    """Log the summary. Whoever passes ``sparse=False`` has asked for a step through every row, and gets no warning."""
    rank_zero_info(str(plan))
    for table in plan.tables:
        if table.sparse and table.steps_in_a_copy:
            rank_zero_warn(
                f"'{table.name}' has 16-bit rows and an optimizer that is not fused, so each step copies the whole"
                " shard, which takes more time and memory than no storage_dtype would. Use SGD, Adagrad,"
                " RowWiseAdagrad, SparseAdam, Adam or AdamW. Under sparse=True, momentum is not fused."
            )
            return
