"""The stores of a GPU, as every use but a step meets them. `test_cuda_stores.py` runs some on a GPU."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding, SharedEmbeddingStrategy, load_published, publish
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.runs import tables
from lightning_sharedemb.store.keyed import device_keys
from tests.embedding.keyed.test_module import LIVELY
from tests.support.gpu_stores import noting_events, train_with_events
from tests.support.models import IDS, Tiny
from tests.support.oracle import reference
from tests.support.scenario import MAKERS, Case, Loader, Model, Table, Use, assert_same, code_paths, quiet_trainer
from tests.support.versions import needs_lightning_2_6

ROWS = 400
SOME = torch.arange(40)


def on_cpu(size):
    return {"devices": size, "strategy": {"transport": "collective"}}


def fit(model, batches, limit, options, **others):
    """Without `options`, on one rank with the stores of a CPU. Else each rank's tables may use `limit` bytes."""
    paths = nullcontext()
    if options:
        is_cuda = options.get("accelerator") == "cuda"
        sharing = options["strategy"].get("processes_per_device", 1) * options.get("num_nodes", 1)
        limit = limit and limit * (sharing if is_cuda else options["devices"])
        options = {**options, "strategy": {**options["strategy"], "device_memory": limit}}
        paths = paths if is_cuda else code_paths(like_gpu=True)
    trainer = quiet_trainer(**options or {}, **others)
    with paths, noting_events() as events:
        trainer.fit(model, Loader(*batches))
    return trainer, events


def drifting(steps):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(14, (12,), generator=generator) + step % 27 for step in range(steps)]


def with_uses(embed, uses):
    """Two steps come between one use and the next. What they return is kept."""

    def use(self, outputs, batch, index):
        if index % 2 and index // 2 < len(uses):
            optimizer = self.trainer.optimizers[0]
            with torch.no_grad():
                found = uses[index // 2](self, optimizer.state[self.embed.weight])
            self.seen.append(None if found is None else found.to("cpu", copy=True))

    def clip(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 2.0)

    return Tiny(
        embed,
        on_train_batch_end=use,
        on_before_optimizer_step=clip,
        configure_optimizers=lambda self: MAKERS["adagrad"](self.parameters()),
    )


def save(self, folder):
    self.trainer.save_checkpoint(path := folder / "now.ckpt")
    saved = torch.load(path)
    self.trainer.strategy.barrier()
    return torch.cat([saved["state_dict"]["embed.weight"], saved["optimizer_states"][0]["state"][0]["sum"]])


def keep(self, state):
    self.kept = copy.deepcopy([self.embed.state_dict(), self.trainer.optimizers[0].state_dict()])


def roll_back(self, state):
    self.embed.load_state_dict(self.kept[0])
    self.trainer.optimizers[0].load_state_dict(self.kept[1])


def common_uses(folder):
    return [
        lambda self, state: self.embed.state_dict()["weight"].clone(),
        lambda self, state: state["sum"].clone(),
        keep,
        lambda self, state: self.embed.nearest(torch.eye(3), 4, metric="dot")[0],
        lambda self, state: state["sum"].mul_(0.5).sum(),
        lambda self, state: save(self, folder),
        lambda self, state: self.embed.state_dict()["weight"].mul_(0.9).sum(),
        lambda self, state: state.update(sum=state["sum"].clone() + 1),
        roll_back,
    ]


def use_a_cached_table(folder, options):
    def hold(self, state):
        self.held = self.embed.weight.data[3:30], state["sum"][3:30]

    def swap_formula(self, state):
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.1

    uses = [
        hold,
        *common_uses(folder),
        lambda self, state: self.embed.weight[5:30].clone(),
        lambda self, state: self.embed.weight.norm(),
        lambda self, state: self.embed.weight.index_fill_(0, SOME[::3].to(self.device), 0.5).sum(),
        lambda self, state: self.held[0].clone(),
        lambda self, state: self.embed.cross_entropy(torch.eye(3, device=self.device), SOME[20:23].to(self.device)),
        lambda self, state: (self.embed.weight / state["sum"].sqrt()).sum(),
        swap_formula,
    ]
    embed = SharedEmbedding.from_pretrained(torch.arange(3.0 * ROWS).view(-1, 3).sin(), freeze=False)
    _, events = fit(model := with_uses(embed, uses), drifting(2 * len(uses) + 2), 450, options)
    return [*model.seen, embed.full_tensor().cpu()], events


def use_a_keyed_table(folder, limit, options):
    def everything(self, state):
        return torch.cat([each.flatten().double() for each in copy.deepcopy(self.embed.state_dict()).values()][:-2])

    torch.manual_seed(0)
    uses = [*common_uses(folder), everything, lambda self, state: torch.tensor(len(self.embed)), everything]
    embed = KeyedEmbedding(3, init_std=1.0, admit_after=1, evict_after=4)
    _, events = fit(model := with_uses(embed, uses), drifting(2 * len(uses) + 2), limit, options)
    return [*model.seen, everything(model, None), embed(SOME).detach()], events


def publish_between_steps(folder, limit, options):
    """The served tables are on the run's device."""
    torch.manual_seed(0)
    if limit:
        make = partial(SharedEmbedding, ROWS, 4)
    else:
        make = partial(KeyedEmbedding, 4, init_std=1.0, admit_after=1, evict_after=4)
    served, folder = {None: make(), 8: make(), 4: make()}, folder / str(limit)

    def compare(self, state):
        ids = SOME.to(self.device)
        for bits, table in served.items():
            publish(self.embed, folder / str(bits), bits=bits)
            load_published(table.to(self.device), folder / str(bits))
            close = partial(torch.testing.assert_close, rtol=0, atol={None: 1e-6, 8: 0.02, 4: 0.3}[bits])
            close(table(ids), self.embed(ids))
            close(table.bag(ids, ids[::7]), self.embed.bag(ids, ids[::7]))
            close(table.nearest(ids[3], 2)[0], self.embed.nearest(ids[3], 2)[0])

    model = with_uses(make(), [compare] * 3)
    model.head = nn.Linear(4, 1)
    return fit(model, drifting(6), limit or 10**6, options)[1], len(model.seen)


def check_publishing(ranks, folder, options):
    for limit, event in ((600, "displaced"), (None, "stepped")):
        for events, uses in ranks.run(publish_between_steps, folder, limit, options):
            assert event in events and uses == 3


@pytest.mark.parametrize("size", [1, 2])
def test_publishing_sees_what_the_gpu_has_changed(ranks, size, tmp_path):
    check_publishing(ranks(size), tmp_path, on_cpu(size))


def check_uses(ranks, folder, options):
    expected, _ = use_a_cached_table(folder, None)
    for found, events in ranks.run(use_a_cached_table, folder, options):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)
        assert "displaced" in events
    expected, _ = use_a_keyed_table(folder, None, None)
    for found, events in ranks.run(use_a_keyed_table, folder, 10**6, options):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)
        assert events["stepped"] == 26 and not events["moved"]


@pytest.mark.parametrize("size", [1, 2])
def test_every_use_of_rows_and_state_sees_what_the_gpu_has_changed(ranks, size, tmp_path):
    check_uses(ranks(size), tmp_path, on_cpu(size))


def gather_keys(limit, options, evict_after=None):
    """Each step brings 6 new keys, and two that it has had from the start."""
    torch.manual_seed(0)
    embed = KeyedEmbedding(3, init_std=1.0, evict_after=evict_after)
    model = Tiny(embed, configure_optimizers=lambda self: MAKERS["amsgrad"](self.parameters()))
    batches = [torch.cat([torch.arange(6) + 6 * step, torch.tensor([-1, -2])]) for step in range(40)]
    trainer, events = fit(model, batches, limit, options)
    state = trainer.optimizers[0].state[embed.weight]
    return {name: each.clone() for name, each in (*embed.state_dict().items(), ("state", state["exp_avg"]))}, events


def check_moving(ranks, options):
    expected, _ = gather_keys(None, None)
    for found, events in ranks.run(gather_keys, 20_000 // ranks.size, options):
        assert_same([found], expected)
        assert events["grown"] and 10 < events["stepped"] < 40 and events["moved"] == 1


@pytest.mark.parametrize("size", [1, 2])
def test_keys_that_outgrow_the_gpu_move_to_the_host_with_their_state(ranks, size):
    check_moving(ranks(size), on_cpu(size))


def test_evicted_keys_give_their_room_to_new_ones():
    found, events = gather_keys(16_000, on_cpu(1), evict_after=2)
    assert_same([found], gather_keys(None, None, evict_after=2)[0])
    assert events["stepped"] == 40 and events["grown"] <= 2 and not events["moved"]


def test_keys_leave_the_gpu_while_the_host_can_still_take_them():
    with patched(device_keys, available_bytes=lambda device: 12_000):
        found, events = gather_keys(10**9, on_cpu(1))
    assert_same([found], gather_keys(None, None)[0])
    assert events["moved"] == 1


def test_keys_that_are_loaded_older_than_evict_after_last_until_the_first_step_ends():
    def run(options):
        torch.manual_seed(0)
        embed = KeyedEmbedding(3, evict_after=2)
        embed.load_state_dict({"keys": SOME, "weight": torch.ones(40, 3), "ages": SOME}, strict=False)
        fit(Tiny(embed), [torch.tensor([0, 30])], 10**6, options)
        return copy.deepcopy(embed.state_dict())

    assert_same([found := run(on_cpu(1))], run(None))
    assert found["keys"].tolist() == [0, 30] and found["weight"].min() > 0.3


def test_a_waiting_key_that_is_given_a_row_waits_no_more():
    embed, state = KeyedEmbedding(3, admit_after=2), {"waiting_keys": SOME[:9], "waiting_counts": SOME[:9] % 2}
    embed.load_state_dict({"keys": SOME[::2], "weight": torch.ones(20, 3), **state}, strict=False)
    assert embed.state_dict()["waiting_keys"].tolist() == [1, 3, 5, 7]
    fit(Tiny(embed), [SOME[:9]] * 3, 10**6, on_cpu(1))
    assert embed.keys().tolist() == sorted({*range(9), *range(0, 40, 2)})
    with pytest.raises(RuntimeError, match="`waiting_counts` counts steps"):
        embed.load_state_dict({**embed.state_dict(), **state, "waiting_counts": -SOME[:9], "waiting_ages": SOME[:9]})


class KeysInWorker(torch.utils.data.Dataset):
    def __init__(self, embed):
        self.embed = embed

    def __getitem__(self, index):
        return self.embed.keys()


def read_keys_in_a_worker():
    def read(self):
        next(
            iter(DataLoader(KeysInWorker(self.embed), None, sampler=[0], num_workers=1, multiprocessing_context="fork"))
        )

    fit(Tiny(KeyedEmbedding(3), on_train_epoch_end=read), IDS, 10**6, on_cpu(1))


def test_a_worker_cannot_read_keys_that_a_gpu_has(ranks):
    ranks(1).fails(RuntimeError, "cannot read a keyed table that is in a run on a GPU", read_keys_in_a_worker)


BOTH = replace(
    LIVELY,
    tables=(*LIVELY.tables, Table(count=2000, used=30, padding=1)),
    models={**LIVELY.models, "c": Model(optimizer="rowwise", uses=(Use(table=2, mode="sum"),))},
    like_gpu=True,
    transport="collective",
)


def test_a_run_resumes_with_any_other_memory(ranks, tmp_path):
    path, sizes = None, [2, 1, 3, 2]
    for epochs, (size, limit) in enumerate(zip(sizes, [38_000, 10**6, 900, 38_000]), 1):
        case = replace(BOTH, size=size, epochs=epochs, device_memory=limit)
        results = ranks(size).run(train_with_events, case, ckpt_path=path, save=(path := tmp_path / f"{epochs}.ckpt"))
    weights, (events, _) = zip(*results)
    assert_same(weights, reference(case, sizes=sizes))
    assert events["stepped"] and "displaced" in events


def fit_again_and_again(size, limits):
    """One optimizer serves all runs."""
    torch.manual_seed(0)
    model = Tiny(SharedEmbedding(ROWS, 3), configure_optimizers=lambda self: optimizer)
    model.keyed, model.loss = nn.ModuleList([KeyedEmbedding(3), KeyedEmbedding(3)]), lambda ids: loss(model, ids)
    optimizer, stores = MAKERS["adagrad"](model.parameters()), []
    for limit in limits:
        fit(model, drifting(5), limit, limit and on_cpu(size))
        stores.append(size > 1 and type(model.embed.weight.table.store).__name__)
    return {
        "rows": model.embed.full_tensor(),
        **{str(n): each(SOME).detach() for n, each in enumerate(model.keyed)},
    }, stores


def loss(model, ids):
    return model.head(model.embed(ids) + model.keyed[0](ids) * model.keyed[1](ids // 2)).square().mean()


def test_tables_move_between_the_gpu_and_the_host_from_run_to_run(ranks):
    limits = [10**6, 4000, 4000, 10**6]
    weights, (stores, _) = zip(*ranks(2).run(fit_again_and_again, 2, limits))
    assert_same(weights, fit_again_and_again(1, [None] * 4)[0])
    assert stores == ["FixedStore", "HostStore", "HostStore", "FixedStore"]


def failing_at_step_3(kind):
    def step(self, ids, index):
        assert index < 3, "a fault"
        return self.loss(ids)

    torch.manual_seed(0)
    return Tiny(KeyedEmbedding(3) if kind == "keyed" else SharedEmbedding(ROWS, 3), training_step=step)


@pytest.mark.parametrize("rescues", [False, pytest.param(True, marks=needs_lightning_2_6)])
@pytest.mark.parametrize(("kind", "limit"), [("cached", 400), ("keyed", 10**6)])
def test_a_failed_run_leaves_its_rows_in_the_model_and_in_the_rescue(kind, limit, rescues, tmp_path):
    fit(expected := failing_at_step_3(kind), IDS.batches[:3], None, None)
    savers = [ModelCheckpoint(tmp_path, "rescue", save_on_exception=True)] if rescues else []
    with pytest.raises(AssertionError, match="a fault"):
        fit(model := failing_at_step_3(kind), IDS, limit, on_cpu(1), callbacks=savers, enable_checkpointing=rescues)
    state = torch.load(tmp_path / "rescue.ckpt")["state_dict"] if rescues else model.state_dict()
    torch.testing.assert_close(state["embed.weight"].clone(), expected.state_dict()["embed.weight"].clone())


def test_keys_age_in_steps_that_do_not_use_their_table():
    def step(self, ids, index):
        return self.loss(ids) if index < 2 else self.head.bias.sum()

    _, events = fit(model := Tiny(KeyedEmbedding(3, evict_after=3), training_step=step), IDS, 10**6, on_cpu(1))
    assert model.embed.keys().tolist() == [0, 2, 3] and events["stepped"] == 4


def test_the_cache_follows_the_rows_that_are_used_most():
    """Half of each batch is hot, and after a while other rows are."""
    generator, rates = torch.Generator().manual_seed(0), []

    def note(self, outputs, batch, index):
        if index % 20 == 19:
            rates.append(self.embed.weight.table.store.take_hit_rate())

    batches = [
        torch.cat([torch.arange(8) + step // 60 * 50, torch.randint(5000, (8,), generator=generator)])
        for step in range(160)
    ]
    fit(Tiny(SharedEmbedding(5000, 3), on_train_batch_end=note), batches, 800, on_cpu(1))
    assert min(rates[1:3]) > 0.4 and min(rates[4:6]) > 0.4 and rates[3] < rates[2]


def test_a_16_bit_row_that_overflows_in_the_cache_names_its_table():
    model = Tiny(
        SharedEmbedding(ROWS, 3, storage_dtype=torch.float16),
        loss=lambda self, ids: self.embed(ids).sum() - 1e6 * self.other(ids[:1]).sum(),
    )
    model.other = SharedEmbedding(ROWS, 3, storage_dtype=torch.float16)
    with pytest.raises(RuntimeError, match="a row of 'other' beyond"):
        fit(model, IDS, 1000, on_cpu(1))


def summary_of(model, size, limit):
    with patched(tables, rank_zero_info=(lines := []).append):
        fit(model, IDS, limit, on_cpu(size))
    return lines[0]


def on_meta(size):
    with torch.device("meta"):
        embed = nn.Embedding(ROWS, 3, sparse=True)
    model = Tiny(embed)
    return summary_of(model, size, 500), bool(model.embed(SOME).isfinite().all())


def test_a_model_on_meta_starts_in_host_memory_if_it_is_too_large(ranks):
    for summary, is_finite in ranks(2).run(on_meta, 2):
        assert "too large for the GPU: in host memory, with a cache of up to 500 B" in summary and is_finite


@pytest.mark.parametrize("limit", [-1, "20GB", True, float("inf"), float("nan")])
def test_device_memory_must_be_a_number_of_bytes(limit):
    with pytest.raises(ValueError, match="device_memory must be a number of bytes"):
        SharedEmbeddingStrategy(device_memory=limit)


def test_device_memory_changes_nothing_on_the_cpu(ranks):
    case = Case(transport="collective", device_memory=0)
    weights, events = zip(*ranks(2).run(train_with_events, case))
    assert_same(weights, reference(case))
    assert list(events[0]) == ["moved"]
