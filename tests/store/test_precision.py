"""Rows that are stored in 16 bits. `test_property.py` holds them to plain torch in any configuration."""

import copy
import os
import pickle
from dataclasses import replace
from functools import partial

import lightning as L
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_sharedemb import EmbeddingCollection, JointModule, KeyedEmbedding, SharedEmbedding, to_plain
from lightning_sharedemb.runs import checks
from tests.support.models import IDS, Scored, Tiny, plain, rank, shared, start
from tests.support.oracle import reference
from tests.support.ranks import Ranks
from tests.support.scenario import Case, Loader, Model, Table, Use, assert_same, quiet_trainer
from tests.support.training import check, prepare, train, weights_of
from tests.support.versions import needs_lightning_2_6

BF16 = torch.bfloat16
both_dtypes = pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16], ids=str)


def is_rounded(values, storage=BF16):
    return values.dtype == torch.float32 and torch.equal(values, values.to(storage).float())


def tiny_steps(size, transport, storage, kind, optimizer):
    """Each of 100 steps lowers every number of all ones by 2**-13, which rounding to nearest would lose."""
    torch.manual_seed(rank())
    ids, ones = torch.arange(40), torch.ones(40, 64)
    if kind == "keyed":
        table = KeyedEmbedding(64, storage_dtype=storage)
        table.load_state_dict({"keys": ids, "weight": ones}, strict=False)
    else:
        table = SharedEmbedding.from_pretrained(ones, freeze=False, storage_dtype=storage, sparse=kind == "sparse")
    model = Tiny(
        table,
        training_step=lambda self, batch, _: self.embed(batch).sum(),
        configure_optimizers=lambda self: optimizer(self.embed.parameters(), lr=2**-13),
    )
    quiet_trainer(size, {"transport": transport}).fit(model, Loader(*[ids] * 100))
    return table(ids).detach()


@pytest.mark.sweep
@both_dtypes
@pytest.mark.parametrize("kind", ["sparse", "dense", "keyed"])
def test_tiny_updates_add_up_to_the_same_bits_on_any_layout(ranks, storage, kind):
    (alone,) = ranks(1).run(tiny_steps, 1, "auto", storage, kind, torch.optim.SGD)
    assert is_rounded(alone, storage) and len(alone.unique()) > 5
    assert abs(alone.mean() - (1 - 100 * 2**-13)) < 5e-4
    for size, transport in [(2, "shared_memory"), (3, "collective")]:
        for rows in ranks(size).run(tiny_steps, size, transport, storage, kind, torch.optim.SGD):
            assert torch.equal(rows, alone)


def mixed_case(size, transport, epochs, storage=BF16):
    tables = Table(storage=storage), Table(keyed=True, storage=storage), Table(optimizer="momentum", storage=storage)
    models = {
        "a": Model(optimizer="adagrad", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum")), scheduler=True),
        "b": Model(optimizer="adam", uses=(Use(table=2, mode="mean"), Use(table=0, mode="max"))),
    }
    return Case(size, transport, tables, models, batches=3, epochs=epochs, double=True)


def resume_in_float64(case, path):
    """Lightning restores the weights before it converts the model, which would round them to float32."""
    trainer, root, loaders = prepare(case)
    trainer.fit(root.double(), loaders, ckpt_path=path)
    return weights_of(root)


def test_a_resumed_run_rounds_as_the_whole_run_would(ranks, transport, tmp_path):
    path, second = tmp_path / "half.ckpt", mixed_case(3, transport, 2)
    ranks(2).run(train, replace(mixed_case(2, transport, 1), like_nccl=True), save=path)
    assert_same(ranks(3).run(resume_in_float64, second, path), reference(second, sizes=[2, 3]), 1e-9)
    saved = torch.load(path, weights_only=True)
    assert {saved["state_dict"][f"{name}.weight"].dtype for name in ("a.tables.0", "a.tables.1", "b.tables.2")} == {
        BF16
    }
    assert {state["sum"].dtype for state in saved["optimizer_states"][0]["state"].values()} == {torch.float64}


@pytest.mark.parametrize(("first", "second"), [(None, BF16), (BF16, None), (BF16, torch.float16)], ids=str)
def test_a_checkpoint_loads_into_a_table_of_another_precision(ranks, first, second, tmp_path):
    path = tmp_path / "a.ckpt"
    saved = ranks(2).run(train, mixed_case(2, "auto", 1, first), save=path)[0]
    for loaded in ranks(3).run(train, mixed_case(3, "auto", 1, second), ckpt_path=path):
        for name in ("a.tables.0.weight", "b.tables.2.weight"):
            assert torch.equal(loaded[name], saved[name].to(second or torch.float64).double())
        is_stored = saved["a.tables.1.weight"][:, -1] == 1
        expected = saved["a.tables.1.weight"][is_stored].to(second or torch.float64).double()
        assert torch.equal(loaded["a.tables.1.weight"][is_stored], expected)
    further = ranks(3).run(train, mixed_case(3, "auto", 2, second), ckpt_path=path)
    assert_same(further, reference(mixed_case(3, "auto", 2, None), sizes=[2, 3]), 0.1)


@both_dtypes
def test_16_bit_rows_in_a_float32_run_stay_within_rounding_of_the_oracle(ranks, transport, storage):
    case = replace(mixed_case(2, transport, 1, storage), double=False, like_nccl=True, like_gpu=True)
    assert_same(ranks(2).run(train, case), reference(case), 4 * torch.finfo(storage).eps)


@pytest.mark.parametrize("like_nccl", [False, True])
def test_16_bit_rows_on_two_hosts_train_as_in_one_process(ranks, like_nccl):
    check(ranks, replace(mixed_case(2, "collective", 1), hosts=2, like_nccl=like_nccl))


def fit_with_a_plain_state_dict(seed, epochs, path, ckpt_path=None):
    def hook(_, checkpoint):
        checkpoint["state_dict"] = dict(checkpoint["state_dict"])

    torch.manual_seed(seed)
    model = Tiny(shared(storage_dtype=BF16), on_save_checkpoint=hook, on_load_checkpoint=hook)
    (trainer := quiet_trainer(max_epochs=epochs)).fit(model, IDS, ckpt_path=ckpt_path)
    trainer.save_checkpoint(path)
    return model.embed.full_tensor()


def test_a_resumed_run_rounds_alike_if_a_hook_replaces_the_state_dict(tmp_path):
    whole = fit_with_a_plain_state_dict(0, 2, path := tmp_path / "a.ckpt")
    fit_with_a_plain_state_dict(0, 1, path)
    assert torch.equal(fit_with_a_plain_state_dict(1, 2, tmp_path / "b.ckpt", path), whole)


def dtypes_in_a_run(size, transport, folder):
    def note(self, optimizer):
        table, ids = self.embed, torch.tensor([[1, 2]])
        found = table.weight, table.weight.grad, table(ids), table.bag(ids), table.weight[:2], table.full_tensor()
        self.seen = [*found, optimizer.state[table.weight]["sum"], table.nearest(ids[0], 2)[0]]

    table = shared(storage_dtype=BF16)
    model = Scored(table, on_before_optimizer_step=note)
    model.configure_optimizers = lambda: torch.optim.Adagrad(model.parameters())
    trainer = quiet_trainer(size, {"transport": transport})
    trainer.fit(model, IDS)
    assert {tensor.dtype for tensor in model.seen} == {torch.float32}
    rows, model.seen = table.full_tensor(), []
    for later in (trainer, quiet_trainer(size)):
        later.validate(model, IDS, verbose=False)
        assert table.weight.table.rows.dtype == BF16 and torch.equal(table.full_tensor(), rows)
    trainer.save_checkpoint(folder / "a.ckpt")
    table.save_vectors(folder / "a.safetensors")
    plain_copy = to_plain(model).embed
    assert type(plain_copy) is nn.Embedding and torch.equal(plain_copy.weight, rows) and is_rounded(rows)
    assert torch.equal(pickle.loads(pickle.dumps(table)).weight, rows)
    quiet_trainer(size).fit(model, IDS)
    assert table.row_precision.updates == 8 and not torch.equal(table.full_tensor(), rows)
    return rows


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (1, "collective"), (2, "auto"), (2, "collective")])
def test_only_the_rows_have_16_bits_and_they_keep_them_after_the_run(ranks, size, transport, tmp_path):
    rows = ranks(size).run(dtypes_in_a_run, size, transport, tmp_path)[0]
    in_checkpoint = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    for saved in (in_checkpoint["embed.weight"], safetensors.torch.load_file(tmp_path / "a.safetensors")["weight"]):
        assert saved.dtype == BF16 and torch.equal(saved.float(), rows)
    model = Tiny(plain())
    model.load_state_dict(in_checkpoint)
    assert torch.equal(model.embed.weight, rows)
    again = SharedEmbedding.from_vectors(tmp_path / "a.safetensors", storage_dtype=BF16)
    assert again.storage_dtype == BF16 and is_rounded(again.weight.detach()) and torch.equal(again.weight, rows)


def fit_in_memory_of(free, storage, optimizer=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "available_bytes", lambda device: free)
        table = SharedEmbedding(1000, 64, storage_dtype=storage, optimizer=optimizer)
        quiet_trainer(2).fit(Tiny(table, training_step=lambda self, batch, _: self.embed(batch).sum()), IDS)
    return table.weight.table.rows.nbytes


def test_the_memory_check_counts_16_bits(ranks):
    assert ranks(2).run(fit_in_memory_of, 130_000, BF16) == [500 * 64 * 2] * 2
    ranks(2).fails(MemoryError, "256,000 bytes", fit_in_memory_of, 130_000, None)


def test_the_copy_for_an_optimizers_own_step_is_counted_and_warned_of(ranks):
    momentum = partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.1)
    ranks(2).fails(MemoryError, "896,000 bytes", fit_in_memory_of, 400_000, BF16, momentum)
    with pytest.warns(UserWarning, match=r"'embed' has 16-bit rows and an optimizer that is not fused"):
        quiet_trainer().fit(Tiny(shared(storage_dtype=BF16, optimizer=momentum)), IDS)


def too_large(storage):
    return 1e5 if storage == torch.float16 else torch.finfo(torch.float32).max


@both_dtypes
def test_first_and_loaded_values_beyond_the_range_are_refused(storage, tmp_path):
    large, options = start().index_fill(0, torch.tensor([7]), too_large(storage)), {"storage_dtype": storage}
    fixed, keyed, edited = shared(**options), KeyedEmbedding(3, **options), shared(**options)
    edited.weight.data[7] = too_large(storage)
    SharedEmbedding.from_pretrained(large).save_vectors(tmp_path / "large.npy")
    for load in (
        lambda: SharedEmbedding.from_pretrained(large, **options),
        lambda: SharedEmbedding.from_vectors(tmp_path / "large.npy", **options),
        lambda: SharedEmbedding(10, 3, init=lambda rows: rows.copy_(large), **options).full_tensor(),
        lambda: KeyedEmbedding(3, init_std=too_large(storage), **options),
        lambda: fixed.load_state_dict({"weight": large}),
        lambda: keyed.load_state_dict({"keys": torch.arange(10), "weight": large}, strict=False),
        lambda: edited.save_vectors(tmp_path / "edited.npy"),
        lambda: quiet_trainer().fit(Tiny(edited), IDS),
    ):
        with pytest.raises(ValueError, match=f"cannot store the value .* storage_dtype={storage} ends at"):
            load()
    assert torch.equal(fixed.full_tensor(), start().to(storage).float()) and len(keyed) == 0
    edge = torch.tensor([[torch.finfo(storage).max, -torch.inf]])
    assert torch.equal(SharedEmbedding.from_pretrained(edge, **options).full_tensor(), edge)


def overflow_in_writes(transport, storage, path):
    value = too_large(storage)
    large = start().index_fill(0, torch.tensor([7]), value)
    model = Tiny(shared(storage_dtype=storage))
    (trainer := quiet_trainer(2, {"transport": transport})).fit(model, IDS)
    trainer.save_checkpoint(path)
    weight, before = model.embed.weight.data, model.embed.full_tensor()
    for write in (
        lambda: weight.copy_(large),
        lambda: weight[7].add_(value),
        lambda: weight.uniform_(value * 0.999, value),
        lambda: weight.index_fill_(0, torch.tensor([7]), value),
    ):
        with pytest.raises(ValueError, match="'embed' cannot store"):
            write()
        assert torch.equal(model.embed.full_tensor(), before)
    loads = Tiny(shared(storage_dtype=storage), on_load_checkpoint=lambda _, saved: saved["state_dict"].update(state))
    state = {"embed.weight": large}
    drawn = Tiny(SharedEmbedding(10, 3, init=lambda rows: rows.copy_(large), storage_dtype=storage))
    for other, ckpt_path in ((loads, path), (drawn, None)):
        with pytest.raises(ValueError, match="'embed' cannot store"):
            quiet_trainer(2, {"transport": transport}).fit(other, IDS, ckpt_path=ckpt_path)


@pytest.mark.sweep
@both_dtypes
def test_a_write_or_a_resume_beyond_the_range_raises_on_every_rank(ranks, transport, storage, tmp_path):
    ranks(2).run(overflow_in_writes, transport, storage, tmp_path / "a.ckpt")


def overflow_in_an_update(size, transport, kind, folder):
    """The second step takes the row 7, which only one rank owns, beyond 65,504."""
    options = {"storage_dtype": torch.float16}
    table = KeyedEmbedding(3, **options) if kind == "keyed" else shared(**options)
    model = Tiny(
        table,
        training_step=lambda self, ids, _: self.loss(ids[:1]) - 4e5 * self.embed(ids[-1]).sum(),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), 0.1, momentum=0.1 * (kind == "unfused")),
    )
    savers = [ModelCheckpoint(folder, "last", every_n_train_steps=1), OnExceptionCheckpoint(folder, "rescue")]
    trainer = quiet_trainer(size, {"transport": transport}, callbacks=savers, enable_checkpointing=True)
    with pytest.raises(RuntimeError, match=r"(?s)a row of 'embed' beyond .* torch\.bfloat16"):
        trainer.fit(model, Loader(*IDS.batches[:1] * 3))
    return table(torch.arange(10)).detach()


@pytest.mark.parametrize("kind", ["fused", "unfused", "keyed"])
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
def test_an_update_beyond_the_range_raises_and_is_not_saved(ranks, size, transport, kind, tmp_path):
    for rows in ranks(size).run(overflow_in_an_update, size, transport, kind, tmp_path):
        assert rows.isfinite().all()
    assert {path.name: torch.load(path)["global_step"] for path in tmp_path.iterdir()} == {"last.ckpt": 1}


def nudge_by_hand(size):
    """Each of 100 writes lowers every number of all ones by 2**-13, which rounding to nearest would lose."""
    torch.manual_seed(0)
    table = SharedEmbedding.from_pretrained(torch.ones(40, 64), storage_dtype=BF16)
    quiet_trainer(size).validate(Scored(table, validation_step=lambda *_: None), IDS, verbose=False)
    for _ in range(50):
        table.weight.data.sub_(2**-13)
        table.weight.data.index_add_(0, torch.arange(40), torch.ones(40, 64), alpha=-(2**-13))
    return table.full_tensor()


def test_small_changes_by_hand_add_up_in_16_bit_rows(ranks):
    (alone,) = ranks(1).run(nudge_by_hand, 1)
    assert abs(alone.mean() - (1 - 100 * 2**-13)) < 5e-4
    assert torch.equal(ranks(2).run(nudge_by_hand, 2)[0], alone)


AVERAGES = (
    lambda slow, fast: slow.lerp_(fast, 0.01),
    lambda slow, fast: slow.mul_(0.99).add_(fast, alpha=0.01),
    lambda slow, fast: slow.copy_(0.99 * slow + 0.01 * fast),
)


def average_by_hand():
    torch.manual_seed(0)
    model = Scored(validation_step=lambda *_: None)
    rows = [torch.full((20, 64), value) for value in (1.25, 1.0, 1.0, 1.0)]
    model.tables = nn.ModuleList(SharedEmbedding.from_pretrained(each, storage_dtype=BF16) for each in rows)
    quiet_trainer(2).validate(model, IDS, verbose=False)
    fast, *slow = model.tables
    for _ in range(60):
        for table, average in zip(slow, AVERAGES):
            average(table.weight.data, fast.weight.data)
    return [float(table.full_tensor().mean()) for table in slow]


def test_a_moving_average_by_hand_does_not_lag_in_16_bit_rows(ranks):
    assert ranks(2).run(average_by_hand)[0] == pytest.approx([1.25 - 0.25 * 0.99**60] * 3, abs=3e-3)


def use_the_weight():
    def use(self):
        table, rows = self.embed, start().bfloat16().float()
        hidden, targets = torch.ones(2, 3), torch.tensor([0, 9])
        torch.testing.assert_close(table.cross_entropy(hidden, targets), F.cross_entropy(hidden @ rows.T, targets))
        torch.testing.assert_close(hidden @ table.weight.T, hidden @ rows.T)
        table.weight.data.mul_(1.1)
        table.weight.data[3] = 0.1
        rows = (rows * 1.1).index_fill(0, torch.tensor([3]), 0.1).bfloat16().float()
        assert torch.equal(table.full_tensor(), rows)
        F.embedding(torch.tensor([0, 0, 9]), table.weight, max_norm=0.5)
        F.embedding(torch.tensor([0, 9]), rows, max_norm=0.5)
        assert torch.equal(table.full_tensor(), rows.bfloat16().float())
        self.seen.append("used")

    model = Tiny(shared(storage_dtype=BF16), on_train_start=use)
    quiet_trainer(2).fit(model, IDS)
    return model.seen


def test_16_bit_rows_are_read_as_float32_and_writes_round_to_nearest(ranks):
    assert ranks(2).run(use_the_weight) == [["used"]] * 2


def average_slowly(size):
    """A decay so near 1 would never move an average that had 16 bits."""

    class Record(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.seen.append(module.embed.full_tensor())

    model = Scored(shared(storage_dtype=BF16))
    callback = L.pytorch.callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.999))
    quiet_trainer(size, callbacks=[callback, Record()], val_check_interval=1).fit(model, IDS, IDS)
    expected = model.seen[0]
    for rows in model.seen[1:]:
        expected = 0.999 * expected + 0.001 * rows
    torch.testing.assert_close(callback._average_model.module.embed.full_tensor(), expected, rtol=0, atol=1e-6)
    assert not is_rounded(expected)


@pytest.mark.parametrize("size", [1, 2])
@needs_lightning_2_6
def test_an_average_of_the_weights_keeps_every_bit_through_validation(ranks, size):
    ranks(size).run(average_slowly, size)


def fit_at(precision):
    tables = [shared(storage_dtype=BF16), shared(), KeyedEmbedding(3, storage_dtype=torch.float16)]

    def step(self, batch, _):
        self.seen.append(rows := self.embed(torch.stack([batch] * 3, 1)))
        return self.head(rows.view(-1, 3)).float().square().mean()

    model = Tiny(EmbeddingCollection(tables), training_step=step)
    quiet_trainer(2, precision=precision).fit(model, IDS)
    first, second = (table.full_tensor().float() for table in tables[:2])
    torch.testing.assert_close(first, second, rtol=0, atol=0.03)
    assert (first - start()).abs().max() > 0.05 and len(tables[2]) == 10
    return model.seen[-1].dtype


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.float32), ("bf16-true", BF16)])
def test_a_collection_of_several_storage_dtypes_trains_under_half_precision(ranks, precision, dtype):
    assert ranks(2).run(fit_at, precision) == [dtype] * 2


def fit_alone_then_fork(path):
    os.environ.pop("MASTER_PORT")
    model = Tiny(shared(storage_dtype=BF16))
    quiet_trainer(1).fit(model, IDS)
    quiet_trainer(2, {"start_method": "fork"}).fit(model, IDS)
    other = Tiny(shared(storage_dtype=BF16))
    other.tied = nn.Linear(3, 10, bias=False)
    other.tied.weight = other.embed.weight
    other.embed.row_precision.continue_from(model.embed.row_precision.seed, 0)
    trainer = quiet_trainer(2, {"start_method": "fork"}, max_epochs=2)
    trainer.fit(other, IDS)
    trainer.save_checkpoint(path)
    assert model.embed.row_precision.updates == other.embed.row_precision.updates == 8
    torch.testing.assert_close(model.weights(), other.weights(), rtol=0, atol=2**-7)
    return other.embed.full_tensor()


def test_the_parent_of_a_fork_gets_the_rows_and_their_count_of_updates(tmp_path):
    with Ranks(1) as own:
        (rows,) = own.run(fit_alone_then_fork, tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    assert saved["embed.weight"].dtype == BF16 and torch.equal(saved["embed.weight"].float(), rows)
    assert saved["tied.weight"].is_set_to(saved["embed.weight"])


@both_dtypes
def test_outside_a_run_a_16_bit_table_is_an_ordinary_one_of_rounded_values(storage):
    torch.manual_seed(0)
    exact, after = SharedEmbedding(50, 4, 0).full_tensor(), torch.rand(())
    torch.manual_seed(0)
    table = SharedEmbedding(50, 4, 0, storage_dtype=storage)
    assert torch.rand(()) == after and f"storage_dtype={storage}" in repr(table)
    for each in (copy.deepcopy(table), pickle.loads(pickle.dumps(table)), table):
        assert each.storage_dtype == storage and torch.equal(each(torch.arange(50)), exact.to(storage).float())
    table(torch.tensor([1])).sum().backward()
    assert table.weight.grad.dtype == torch.float32
    table.load_state_dict({"weight": exact * 3})
    assert torch.equal(table.weight, (exact * 3).to(storage).float())
    for given in (exact.clone(), exact.to(storage)):
        table.load_state_dict({"weight": given}, assign=True)
        assert torch.equal(given, exact.to(given.dtype)) and is_rounded(table.weight.detach(), storage)
    table.reset_parameters()
    assert is_rounded(table.weight.detach(), storage)
    pretrained = SharedEmbedding.from_pretrained(exact.to(storage), storage_dtype=storage)
    assert not pretrained.weight.requires_grad and is_rounded(pretrained.weight, storage)


@both_dtypes
def test_a_keyed_table_serves_from_16_bits(storage):
    table, keys = KeyedEmbedding(3, storage_dtype=storage), torch.arange(10)
    table.load_state_dict({"keys": keys, "weight": start()}, strict=False)
    for each in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert each.state_dict()["weight"].dtype == storage
        assert torch.equal(each(keys), start().to(storage).float()) and is_rounded(each(keys + 10).detach(), storage)


@pytest.mark.parametrize("make", [partial(SharedEmbedding, 5), KeyedEmbedding])
def test_an_unsupported_storage_dtype_is_refused(make):
    assert make(3, storage_dtype=torch.float32).storage_dtype is None
    for storage in (torch.int8, torch.float64, torch.float8_e4m3fn, "bfloat16"):
        with pytest.raises(TypeError, match=r"storage_dtype=.*torch\.bfloat16 or torch\.float16"):
            make(3, storage_dtype=storage)


def fit_unlike(where):
    if where == "ranks":
        model = Tiny(shared(storage_dtype=BF16 if rank() else None))
    else:
        model = JointModule({"a": Tiny(shared(storage_dtype=BF16)), "b": Tiny()}, share=[("a.embed", "b.embed")])
    quiet_trainer(2).fit(model, IDS)


def test_ranks_and_modules_that_share_a_table_must_agree_on_its_storage_dtype(ranks):
    ranks(2).fails(ValueError, ["share one table", "None and torch.bfloat16"], fit_unlike, "modules")
    ranks(2).fails(ValueError, "storage_dtype=torch.bfloat16", fit_unlike, "ranks")
