"""A run's tables, from the claim on their weights to their return."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor

from lightning_sharedemb.base.torch_compat import own_parameters
from lightning_sharedemb.embedding.convert import claimed, hand_back
from lightning_sharedemb.embedding.discovery import Embedding
from lightning_sharedemb.ranks.placement import Placement
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.table import allocation, max_norm
from lightning_sharedemb.table.errors import DeviceErrors
from lightning_sharedemb.table.group import TableGroup
from lightning_sharedemb.table.keyed.table import KeyedTable
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.transport.transport import Transport
from lightning_sharedemb.weight.weight import TableWeight

from .base.checks import check_memory
from .base.framework import rank_zero_info, rank_zero_warn
from .plan import Plan, TablePlan, UpdatePlan, make_plan


class Tables:
    """The models' embeddings, and the tables and groups of those that are sharded."""

    def __init__(self, embeddings: Sequence[Embedding], transport: Transport) -> None:
        self.embeddings = embeddings
        self.sharded = [embedding for embedding in embeddings if embedding.why_whole is None]
        self.by_weight: dict[Tensor, Table] = {}
        self.groups: list[TableGroup] = []
        self.errors = DeviceErrors(transport.device)
        self._plain_modules = [(module, each.weight) for each in self.sharded if each.plain for module in each.modules]
        self._transport = transport
        self._control = transport.control

    def facts(self) -> list[str]:
        """What must be the same on every rank."""
        facts = []
        for embedding in self.sharded:
            padding = [module.padding_idx for module in embedding.modules]
            sparse = None if embedding.sparse and not embedding.lazy else embedding.sparse
            facts.append(f"the table {list(embedding.paths)} with sparse={sparse} and padding_idx={padding}")
            if embedding.own_modules and (storage_dtype := embedding.own_modules[0].storage_dtype):
                facts.append(f"'{embedding.name}' with storage_dtype={storage_dtype}")
            if embedding.is_collected:
                facts.append(f"'{embedding.name}' in an EmbeddingCollection")
            if isinstance(table := getattr(embedding.weight, "table", None), KeyedTable):
                facts.append(f"'{embedding.name}' with {table.options}")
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

    def plan(self, placement: Placement, updates: Mapping[Tensor, UpdatePlan]) -> Plan:
        dtypes = {table: weight.dtype for weight, table in self.by_weight.items() if not isinstance(table, KeyedTable)}
        kept = allocation.kept_stores(dtypes, self._transport)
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
                plan = replace(
                    plan, row_map=table.row_map, kept_in=kept.get(table), is_keyed=isinstance(table, KeyedTable)
                )
                if table.precision is not None:
                    plan = replace(plan, storage_dtype=table.precision.dtype)
            plans.append(plan)
        return make_plan(placement, self._transport.name, plans)

    def allocate(self, plan: Plan, is_training: Callable[[], bool], manual: bool) -> None:
        """Every rank calls it. Under ``manual`` optimization, a table's own optimizer steps when the batch ends."""
        rank_zero_info(str(plan))
        _warn_of_copies(plan)
        transport = self._transport
        by_name = {table.name: table for table in self.by_weight.values()}
        sources = {by_name[table.name]: plan.first_rank(table) for group in plan.groups for table in group}
        fixed = {table: source for table, source in sources.items() if not isinstance(table, KeyedTable)}
        origins = allocation.agree_on_origins(transport, fixed)
        allocation.agree_on_rounding(transport, sources)
        needed = plan.bytes_to_allocate(self._control.rank) - self._bytes_moved(plan, by_name)
        check_memory(self._control, transport.storage_device, needed)
        for planned in plan.groups:
            tables = [by_name[table.name] for table in planned]
            first, dtype = tables[0], planned[0].dtype
            if isinstance(first, KeyedTable):
                self.groups.append(first.join(transport, self.errors, dtype, sources[first]))
            else:
                is_kept = planned[0].kept_in is not None
                self.groups.append(allocation.make_group(tables, dtype, is_kept, transport, self.errors))
                allocation.fill(self.groups[-1], origins)
            self.groups[-1].open(is_training, at_batch_end=manual and planned[0].has_own_optimizer)

    def check_weights(self) -> None:
        """A module that has been given another weight would go on without its table, and without being trained."""
        for module, weight in self._plain_modules:
            if own_parameters(module).get("weight") is not weight and all(p is not weight for p in module.parameters()):
                raise RuntimeError(
                    f"The weight of '{self.by_weight[weight].name}' was replaced during the run, so it would no longer"
                    " be trained. Assign it before the run, or copy new values in with `weight.copy_` on every rank."
                )

    def answer_max_norm(self) -> None:
        """Every rank calls it when it has run its batches, since those that have more may need its rows shrunk."""
        if any(module.max_norm is not None for embedding in self.sharded for module in embedding.modules):
            max_norm.answer_others(list(self.by_weight.values()))

    def apply_max_norm(self, where: Point) -> None:
        """Shrink the rows that any rank has looked up with ``max_norm``. It is a meeting of all ranks."""
        tables = list(self.by_weight.values())
        max_norm.apply_pending(tables, self._control.combine(where, max_norm.pending_among(tables)))

    def wait_for_kernels(self) -> None:
        for group in self.groups:
            group.store.wait_for_kernels()

    def close(self) -> None:
        """End the training of the tables. Their rows stay."""
        for group in self.groups:
            group.close()
        self.groups = []

    def still_sharded(self) -> list[Tensor]:
        return [weight for weight in self.by_weight if isinstance(weight, TableWeight) and weight.sharded]

    def hand_back(self) -> None:
        """Every rank calls it."""
        for weight in self.still_sharded():
            hand_back(weight)

    def _bytes_moved(self, plan: Plan, by_name: Mapping[str, Table]) -> int:
        """Rows that move into a store free their old memory. Only the table that is being copied is there twice."""
        moved = 0
        for group in plan.groups:
            sizes = [
                table.row_bytes(self._control.rank)
                for table in group
                if allocation.movable_values(by_name[table.name], self._transport, table.dtype) is not None
            ]
            if len(group) == 1:
                moved += sum(sizes)
            elif sizes and self._transport.storage_device.type == "cpu":  # where memory is taken as it is written
                moved += sum(sizes) - max(sizes)
        return moved


def _warn_of_copies(plan: Plan) -> None:
    """Whoever passes ``sparse=False`` has asked for a step through every row."""
    for table in plan.tables:
        if table.sparse and table.steps_in_a_copy:
            rank_zero_warn(
                f"'{table.name}' has 16-bit rows and an optimizer that is not fused, so each step copies the whole"
                " shard, which takes more time and memory than no storage_dtype would. Use SGD without momentum,"
                " Adagrad, RowWiseAdagrad or SparseAdam. Adam, AdamW and weight decay are fused under sparse=True."
            )
            return
