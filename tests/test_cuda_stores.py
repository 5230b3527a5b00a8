"""Keyed tables on a GPU, and tables that are larger than it."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from tests.store.test_gpu_stores import check_moving, check_publishing, check_uses, gather_keys
from tests.support.gpu_layouts import alone, layout, on_gpu, uses_nccl  # noqa: F401 - the first two are fixtures
from tests.support.gpu_stores import noting_events, train_with_events
from tests.support.models import IDS, Tiny, keyed, same_everywhere, start
from tests.support.oracle import reference
from tests.support.scenario import MAKERS, Case, Loader, Model, Table, Use, assert_same, quiet_trainer
from tests.test_cuda_queue import noting_launches, noting_waits
from tests.trainer.callbacks.test_monitor import assert_logged, fit_keys, keys_in_one_process

# ruff: noqa: F811 - arguments that are fixtures

pytestmark = pytest.mark.gpu


@pytest.fixture
def own_shards(layout):
    _, case = layout
    if not (uses_nccl(case) or case.transport == "collective" or (case.size, case.transport) == (1, "auto")):
        pytest.skip("has its tables in shared memory")
    return layout


def test_groups_in_a_cache_and_of_keys_train_and_resume_as_in_one_cpu_process(own_shards, tmp_path):
    """The third model's table steps on every row, in host memory."""
    ranks, base = own_shards
    large, by_key = Table(count=9000, used=60), Table(count=40, keyed=True)
    tables = (
        replace(large, padding=1),
        large,
        replace(by_key, admit_after=1, evict_after=2),
        by_key,
        replace(large, sparse=None),
    )
    uses = [Use(table=table, mode=mode) for table, mode in [(0, "mean"), (1, "rows"), (2, "weighted"), (3, "max")]]
    models = {
        "a": Model(optimizer="amsgrad", uses=tuple(uses), calls="mapping"),
        "b": Model(uses=(Use(table=2, mode="rows"), Use(table=3, mode="rows")), calls="columns"),
        "c": Model(optimizer="adam", uses=(Use(table=4, mode="sum"),), reads_weight="index"),
    }
    case = replace(base, tables=tables, models=models, accumulate=2, clip=0.3, erratic=True, device_memory=100_000)
    ranks.run(train_with_events, case, save=tmp_path / "half.ckpt", **on_gpu(case))
    case = replace(case, epochs=2)
    weights, events = zip(*ranks.run(train_with_events, case, ckpt_path=tmp_path / "half.ckpt", **on_gpu(case)))
    assert_same(weights, reference(case))
    assert all("displaced" in each and each["stepped"] and not each["moved"] for each in events)


def test_the_monitor_counts_keys_on_the_gpu(own_shards):
    ranks, case = own_shards
    assert_logged(ranks.run(fit_keys, case.size, **on_gpu(case)), keys_in_one_process(case.size))


def test_16_bit_rows_in_a_cache_are_rounded_as_on_the_cpu(own_shards):
    ranks, base = own_shards
    tables = (Table(count=500, used=40, storage=torch.bfloat16),) * 2
    models = {"a": Model(optimizer="rowwise", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum")))}
    case = replace(base, tables=tables, models=models, device_memory=400 * base.size)
    weights, events = zip(*ranks.run(train_with_events, case, **on_gpu(case)))
    assert_same(weights, expected := reference(case), 4 * torch.finfo(torch.bfloat16).eps)
    name = "a.tables.1.weight"  # Sums in another order may tip a value to its other neighbour.
    assert (weights[0][name] != expected[name]).sum() < 5 and "displaced" in events[0]


def test_every_use_of_rows_and_state_sees_what_the_gpu_has_changed(own_shards, tmp_path):
    ranks, case = own_shards
    check_uses(ranks, tmp_path, on_gpu(case))


def test_publishing_sees_what_the_gpu_has_changed_and_a_gpu_serves_it(own_shards, tmp_path):
    pytest.importorskip("safetensors")
    ranks, case = own_shards
    check_publishing(ranks, tmp_path, on_gpu(case))


def test_keys_that_outgrow_the_gpu_move_to_the_host_with_their_state(own_shards):
    ranks, case = own_shards
    check_moving(ranks, on_gpu(case))


def gather_keys_beside_a_large_model():
    """Once the model has run, the GPU has 12 kB left, besides its margin."""
    answers = [(10**7, 2 * 10**7)] * 2
    with patched(torch.cuda, mem_get_info=lambda device: answers.pop() if answers else (10**6 + 12_000, 2 * 10**7)):
        return gather_keys(None, on_gpu(Case(1)))


def test_keys_leave_a_model_the_memory_that_it_has_used(alone):
    ((found, events),) = alone.run(gather_keys_beside_a_large_model)
    assert_same([found], gather_keys(None, None)[0])
    assert events["stepped"] and events["moved"] == 1


def where_keys_are(call):
    def step(self, ids, *_):
        rows = self.embed(ids)
        self.seen.append((self.embed.weight.table.store.reads_in_place, torch.equal(rows.cpu(), start()[ids.cpu()])))
        return self.head(rows).sum()

    model = Tiny(keyed().requires_grad_(False), training_step=step, predict_step=step)
    getattr(quiet_trainer(accelerator="cuda"), call)(model, IDS)
    return model.seen


@pytest.mark.parametrize(("call", "on_host"), [("fit", 2), ("predict", 1)])
def test_keys_that_are_only_read_move_to_the_gpu_once_the_model_has_run(alone, call, on_host):
    assert alone.run(where_keys_are, call) == [[(step >= on_host, True) for step in range(4)]]


def fit_a_users_tensor():
    quiet_trainer(1, {"device_memory": 100}, accelerator="cuda").fit(
        model := Tiny(SharedEmbedding.from_pretrained(own := start().cuda(), freeze=False)), IDS
    )
    return [model.weights(), {**model.weights(), "embed": own.cpu()}]


def test_rows_that_have_left_a_users_tensor_on_the_gpu_return_to_it(alone):
    assert_same(*alone.run(fit_a_users_tensor), same_everywhere())


def queue_of(kind, tables, bag, is_new=False):
    """The launches and the waits of 12 steps, after the first 8, and what the stores have done in those."""

    def at_start(trainer, module, batch, index):
        if index == 8:
            stack.enter_context(noting_launches(launches))
            stack.enter_context(noting_waits(waits))
            events.append(stack.enter_context(noting_events()) if kind == "keyed" else None)
        if index == 20:
            stack.close()

    def table():
        return KeyedEmbedding(3, evict_after=6 if is_new else None) if kind == "keyed" else SharedEmbedding(999, 3)

    model = Tiny(
        EmbeddingCollection([table() for _ in range(tables)], pooling="sum" if bag else None),
        forward=lambda self, ids: self.head(self.embed(ids).view(-1, 3)),
        configure_optimizers=lambda self: MAKERS["adagrad"](self.parameters()),
    )
    shape, launches, waits, events = (4, tables, *[bag] * bool(bag)), [], [], []
    batches = [
        torch.arange(torch.Size(shape).numel() * (1 + step // 10 * is_new), device="cuda").view(-1, *shape[1:])
        for step in range(21)
    ]
    batches = [ids + 100 * step if is_new else ids % 9 for step, ids in enumerate(batches)]
    with ExitStack() as stack:
        marks, strategy = (
            [LambdaCallback(on_train_batch_start=at_start)],
            {"device_memory": 2000 if kind == "cached" else None},
        )
        quiet_trainer(1, strategy, accelerator="cuda", callbacks=marks).fit(model, Loader(*batches))
    return launches, waits, events[0]


STEP = ["_number", "_sum_rows", "_squared_norms"]


@pytest.mark.parametrize(
    ("kind", "bag", "expected"),
    [
        ("keyed", 0, ["_locate", "_read_keys", *STEP, "_admit", "_update"]),
        ("keyed", 2, ["_locate", "_read_keys", "_pool", *STEP, "_admit", "_update"]),
        ("cached", 0, ["_locate", "_find_cached", "_gather", *STEP, "_refill", "_find_cached", "_update"]),
        ("cached", 2, ["_locate", "_find_cached", "_pool", *STEP, "_refill", "_find_cached", "_update"]),
    ],
)
def test_a_group_of_26_steps_in_a_few_launches_and_never_waits(alone, kind, bag, expected):
    ((launches, waits, _),) = alone.run(queue_of, kind, 26, bag)
    assert launches == expected * 12 and not waits


def test_keys_grow_and_are_evicted_without_a_wait(alone):
    ((_, waits, events),) = alone.run(queue_of, "keyed", 2, 2, is_new=True)
    assert events["grown"] and events["swept"] > events["grown"] and not waits
