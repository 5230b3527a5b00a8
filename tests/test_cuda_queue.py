"""What a step queues on a GPU, and in which order: its launches, waits, memory and streams."""

import copy
import warnings
from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.queries import search
from lightning_sharedemb.sync import overlap
from lightning_sharedemb.table import coalescing
from tests.kernels.interpreted_steps import FUSED, fit_everything
from tests.queries.test_cross_entropy import score
from tests.support.gpu_layouts import alone, layout, on_gpu, uses_nccl  # noqa: F401 - the first two are fixtures
from tests.support.models import IDS, Tiny, by_hand, plain, same_everywhere, shared
from tests.support.scenario import Case, Loader, assert_same, quiet_trainer
from tests.table.test_cuda_graphs import check_graphs

# ruff: noqa: F811 - arguments that are fixtures

pytestmark = pytest.mark.gpu


@contextmanager
def noting_waits(found):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    found += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


def waits(optimizer, precision, options):
    fit_everything(optimizer, 3, noting_waits(found := []), precision=precision, **options)
    return found


def test_the_host_waits_only_for_the_counts_of_each_lookup_on_nccl(layout, request):
    ranks, case = layout
    if (case.size > 1 and not uses_nccl(case)) or "torch ops" in request.node.name:
        pytest.skip("ranks that share a GPU wait for it, and so do torch's ops")
    for optimizer, precision in zip(FUSED, ["32-true", "bf16-mixed", "bf16-true"] * 2):
        for found in ranks.run(waits, optimizer, precision, on_gpu(case)):
            assert len(found) == (4 * 4 if case.size > 1 else 0), found


@contextmanager
def noting_launches(found):
    from lightning_sharedemb.kernels.cuda.launch import Kernel

    def run(kernel, *arguments, original=Kernel.run):
        found.append(kernel.name)
        original(kernel, *arguments)

    with patched(Kernel, run=run):
        yield


def launches(optimizer, tables):
    fit_everything(optimizer, tables, noting_launches(found := []), accelerator="cuda")
    return sorted(found)


@pytest.mark.parametrize("optimizer", FUSED)
def test_a_group_steps_in_a_fixed_number_of_launches(alone, optimizer):
    (few,), (many,) = alone.run(launches, optimizer, 3), alone.run(launches, optimizer, 26)
    assert few == many and few.count("_update") == 2


def watched_step(watch, model):
    """`watch` spans the third step, whose batch is on the device already."""
    with ExitStack() as stack:
        actions = {2: lambda: stack.enter_context(watch), 3: stack.close}
        marks = LambdaCallback(on_train_batch_start=lambda *arguments: actions.get(arguments[-1], int)())
        quiet_trainer(accelerator="cuda", callbacks=[marks]).fit(model, Loader(*(ids.cuda() for ids in IDS)))


def launches_of_one_lookup():
    model = Tiny(shared(sparse=True), configure_optimizers=lambda self: torch.optim.Adam(self.parameters()))
    watched_step(noting_launches(found := []), model)
    return found


def test_a_step_with_one_lookup_launches_five_kernels(alone):
    assert alone.run(launches_of_one_lookup) == [["_locate", "_number", "_sum_rows", "_squared_norms", "_update"]]


def waits_of_an_output_layer(width, sparse, smoothing):
    def step(self, ids, _):
        targets = (ids + 3).masked_fill(ids > 6, -100)
        return self.embed.cross_entropy(self.embed(ids), targets, bias=self.bias, label_smoothing=smoothing)

    model = Tiny(SharedEmbedding(10, width, sparse=sparse), training_step=step)
    model.bias = nn.Parameter(torch.zeros(10))
    watched_step(noting_waits(found := []), model)
    return found


@pytest.mark.parametrize(("width", "sparse", "smoothing"), [(8, None, 0.0), (8, False, 0.1), (300, True, 0.1)])
def test_a_tied_output_layer_makes_the_host_wait_for_nothing(alone, width, sparse, smoothing):
    assert alone.run(waits_of_an_output_layer, width, sparse, smoothing) == [[]]


def waits_of_a_search(rows):
    table, queries = SharedEmbedding(rows, 4).cuda(), torch.ones(3, 4, device="cuda")
    table.nearest(queries)
    with patched(search, _BLOCK_ELEMENTS=256), noting_waits(found := []):
        table.nearest(queries, exclude=[1, rows - 1])
    return found


def test_a_search_waits_no_more_often_for_more_blocks(alone):
    assert alone.run(waits_of_a_search, 16) == alone.run(waits_of_a_search, 400)


def memory_of_backward(counted_bytes):
    """Bags of 40 take 800 ids from 50 rows of a larger table."""

    def before(self, _):
        torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_allocated()

    model = Tiny(
        SharedEmbedding(5000, 64, init=nn.init.ones_),
        training_step=lambda self, *_: self.embed.bag(torch.arange(800, device="cuda").view(20, 40) % 50).sum(),
        on_before_backward=before,
        on_before_optimizer_step=lambda self, _: self.seen.append(torch.cuda.max_memory_allocated() - self.before),
    )
    with patched(coalescing, _COUNTED_BYTES=counted_bytes):
        watched_step(noting_waits(found := []), model)
    return model.seen[2] / (64 * 4), found, model.weights()["embed"]


def test_the_sums_of_a_large_lookup_take_a_row_for_each_unique_id_and_no_wait(alone):
    ((rows, found, weights),), ((uncounted, _, expected),) = (
        alone.run(memory_of_backward, n) for n in (1 << 16, 1 << 30)
    )
    assert rows < 80 and uncounted > 800 and not found
    assert torch.equal(weights, expected)


def read_the_state(options):
    """Also through a tensor that it has kept."""

    def read(self, *_):
        state = self.trainer.optimizers[0].state[self.embed.weight]
        self.kept = getattr(self, "kept", state["sum"])
        if self.global_step % 2:
            self.seen += [float(self.kept.sum()), state["sum"][[1, 7]].tolist(), copy.deepcopy(state)["sum"].tolist()]
        else:
            state["sum"].mul_(0.5)

    def configure(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: read(self) if self.global_step == 2 else None)
        return optimizer

    model = Tiny(plain(sparse=options["strategy"] != "auto"), configure_optimizers=configure, on_train_batch_end=read)
    quiet_trainer(**options).fit(model, IDS)
    return model.seen


def test_the_state_in_host_memory_is_finished_whenever_it_is_used(alone):
    found = alone.run(read_the_state, on_gpu(Case(1, "shared_memory")))
    torch.testing.assert_close(found, alone.run(read_the_state, {"strategy": "auto"}), rtol=1e-5, atol=1e-6)


def fit_where_addresses_differ():
    model = Tiny(on_train_start=lambda self: self.seen.append(self.embed.weight.table.rows.is_pinned()))
    with patched(dispatch, address_on=lambda *_: 1 << 40), pytest.warns(UserWarning, match="has other addresses"):
        quiet_trainer(**on_gpu(Case(1, "shared_memory"))).fit(model, IDS)
    return model.seen, model.weights()


def test_host_memory_that_a_gpu_knows_by_other_addresses_is_left_to_torch(alone):
    ((seen, weights),) = alone.run(fit_where_addresses_differ)
    assert seen == [False]
    assert_same([weights], same_everywhere())


class OnStreams(Tiny):
    """It uses its table on two side streams, and on the run's own. On a CPU there are none."""

    def loss(self, ids):
        uses = [
            lambda: self.embed(ids).sin().sum() + self.embed(ids).sgn().sum(),
            lambda: F.embedding_bag(ids.view(2, 2), self.embed.weight).cos().sum() + self.embed.weight.square().mean(),
            lambda: score(self.embed, self.embed(ids), ids),
        ]
        if ids.is_cpu:
            return sum(use() for use in uses) + super().loss(ids)
        own, parts = torch.accelerator.current_stream(), []
        for use in uses:
            (side := torch.Stream(ids.device)).wait_stream(own)
            with side:
                parts.append(use())
            own.wait_stream(side)
            ids.record_stream(side)
            parts[-1].record_stream(own)
        return sum(parts) + super().loss(ids)


def fit_on_streams(options):
    quiet_trainer(accumulate_grad_batches=2, **options).fit(model := OnStreams(), IDS)
    return model.weights()


def test_a_table_may_be_used_on_side_streams(layout):
    ranks, case = layout
    expected = by_hand([IDS.batches[:2], IDS.batches[2:]], OnStreams(plain(sparse=False)))
    assert_same(ranks.run(fit_on_streams, on_gpu(case)), expected)


def fit_with_collectives_in_backward(way, options):
    """The last two layers' buckets are ready before backward reaches the first. Returns how many set out early."""

    def loss(self, ids):
        rows = self.embed(ids)
        if way == "a direct call":
            rows.register_hook(lambda _: torch.distributed.all_reduce(torch.ones(1, device=ids.device)))
        return self.head(self.wide(self.norm(rows))).square().mean()

    def send(*arguments, original=overlap.Overlap._send_with_all_ranks):
        original(*arguments)
        sent.append(way)

    model, sent = Tiny(loss=loss), []
    model.norm, model.wide = nn.BatchNorm1d(3), nn.Linear(3, 3)
    with patched(overlap, _BUCKET_BYTES=1), patched(overlap.Overlap, _send_with_all_ranks=send):
        quiet_trainer(sync_batchnorm=True, **options).fit(model, IDS)
    return len(sent)


def test_no_second_nccl_group_is_used_while_a_bucket_is_in_flight(layout):
    """The simulated NCCL raises if one is."""
    ranks, case = layout
    if not uses_nccl(case):
        pytest.skip("needs NCCL")
    assert all(ranks.run(fit_with_collectives_in_backward, "BatchNorm", on_gpu(case)))
    assert not any(ranks.run(fit_with_collectives_in_backward, "a direct call", on_gpu(case)))


@pytest.mark.hardware
@pytest.mark.parametrize("is_automatic", [True, False])
def test_lookups_train_under_cuda_graphs_with_accumulation(alone, is_automatic):
    check_graphs(alone, "cuda", is_automatic, accelerator="cuda")


def run_ahead():
    """Keep the device busy from the start of the third backward, and see whether it still is at the batch's end."""

    def sleep(self):
        torch.cuda._sleep(2_000_000_000)
        self.awake = torch.cuda.current_stream().record_event()

    def keep_busy(self, loss):
        if self.global_step == 2:
            loss.register_hook(lambda _: sleep(self))

    def look(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.seen.append(self.awake.query())

    model = Tiny(on_before_backward=keep_busy, on_train_batch_end=look)
    quiet_trainer(accelerator="cuda").fit(model, Loader(*(ids.cuda() for ids in IDS)))
    return model.seen, model.weights()


@pytest.mark.hardware
def test_a_step_ends_before_the_device_has_started_its_backward(alone):
    ((seen, weights),) = alone.run(run_ahead)
    assert seen == [False]
    assert_same([weights], same_everywhere())
