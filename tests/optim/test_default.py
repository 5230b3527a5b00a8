"""A SharedEmbedding that is given no `sparse` trains as nn.Embedding(n, d) does."""

import copy
import pickle
import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_sharedemb import EmbeddingCollection, JointModule, RowWiseAdagrad, SharedEmbedding, kernels, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.optim import updates
from lightning_sharedemb.table.gradient import GroupGradient
from lightning_sharedemb.transport import copies
from tests.support.models import IDS, Tiny, by_hand, plain, shared, start, whole
from tests.support.scenario import OPTIMIZERS, Loader, assert_same, quiet_trainer

dense = partial(plain, sparse=False)
ADAMW = OPTIMIZERS["adamw"]


class Lazy(optim.Optimizer):
    """It takes both kinds of gradient, and decays only the rows of a sparse one."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p[p.grad.coalesce().indices()[0] if p.grad.is_sparse else ...] *= 0.9
                p.sub_(p.grad, alpha=0.1)
        return loss


def stepped_by(make, table, **hooks):
    return Tiny(table, configure_optimizers=lambda self: make(self.parameters()), **hooks)


def change_settings(**settings):
    def hook(self, batch, batch_idx):
        for group in self.trainer.optimizers[0].param_groups:
            group.update({name: value * (batch_idx in (1, 2)) for name, value in settings.items()})

    return {"on_train_batch_start": hook}


def replace_optimizer(self, batch, batch_idx):
    if batch_idx == 2 and not self.current_epoch:
        self.trainer.optimizers = [ADAMW(self.parameters())]


def zero_first_rows(self):
    self.embed.weight.grad[:2] = 0


def with_hook(self):
    self.embed.weight.register_hook(lambda grad: grad + 0.01)


def sometimes(loss):
    """The table has its usual gradient only in even steps."""
    return {"training_step": lambda self, ids, index: loss(self, ids) if index % 2 else self.loss(ids)}


def keep_zeros(self, epoch, batch_idx, optimizer):
    optimizer.zero_grad(set_to_none=False)


def unused(self, ids):
    return self.head.bias.square().sum()


JOBS = {
    **{name: (make, {}) for name, make in OPTIMIZERS.items() if name != "sparse_adam"},
    "row-wise with decay": (partial(OPTIMIZERS["rowwise"], weight_decay=0.1), {}),
    "lazy on sparse gradients": (Lazy, {}),
    "decay for a while": (OPTIMIZERS["sgd"], change_settings(weight_decay=0.1)),
    "Adagrad's decay for a while": (OPTIMIZERS["adagrad"], change_settings(weight_decay=0.1)),
    "momentum for a while": (OPTIMIZERS["sgd"], change_settings(momentum=0.5)),
    "another optimizer": (OPTIMIZERS["sgd"], {"on_train_batch_start": replace_optimizer}),
    "frozen at times": (ADAMW, {"on_train_batch_start": lambda self, _, n: self.embed.requires_grad_(n > 1) and None}),
    "no gradient": (ADAMW, sometimes(unused)),
    "an empty gradient": (ADAMW, sometimes(lambda self, ids: self.embed(ids[:0]).sum() + unused(self, ids))),
    "a zeroed gradient": (ADAMW, sometimes(unused) | {"optimizer_zero_grad": keep_zeros}),
    "an edited gradient": (ADAMW, {"on_after_backward": zero_first_rows}),
    "a gradient hook": (ADAMW, {"on_train_start": with_hook}),
}


def fit_each(table, **options):
    results = {}
    for name, (make, hooks) in JOBS.items():
        model = stepped_by(make, table(), **hooks)
        quiet_trainer(max_epochs=2, **options).fit(model, IDS)
        results[name] = whole(model.embed)
    return results


def test_a_default_table_gets_the_rows_of_a_dense_embedding(ranks):
    (expected,) = ranks(1).run(fit_each, dense, strategy="auto")
    assert_same(ranks(2).run(fit_each, shared, devices=2), expected)


def test_sparse_adam_steps_a_default_table():
    def fit(table, **options):
        model = Tiny(table, configure_optimizers=lambda self: OPTIMIZERS["sparse_adam"](self.embed.parameters()))
        quiet_trainer(**options).fit(model, IDS)
        return model.weights()

    assert_same([fit(shared()), fit(shared(), strategy="auto")], fit(plain(), strategy="auto"))


class Collected(L.LightningModule):
    def __init__(self, tables):
        super().__init__()
        self.tables = EmbeddingCollection(tables)

    def training_step(self, ids, batch_idx):
        return self.tables(ids[:, None].expand(-1, 3)).sin().mean()

    def configure_optimizers(self):
        return ADAMW(self.parameters())


def fit_collected(tables, **options):
    model = Collected([make() for make in tables])
    quiet_trainer(**options).fit(model, Loader(*IDS.batches[:2]))
    return [whole(table) for table in model.tables]


def test_only_the_lazy_member_of_a_collection_keeps_its_unused_rows(ranks):
    expected = fit_collected([dense] * 3, strategy="auto")[0]
    for first, lazy, last in ranks(2).run(fit_collected, [shared, partial(shared, sparse=True), shared], devices=2):
        torch.testing.assert_close([first, last], [expected, expected])
        assert torch.equal(lazy[8:], start()[8:]) and not torch.equal(expected[8:], start()[8:])


@pytest.mark.parametrize("kinds", [(None, True), (True, None), (None, False), (False, None)])
def test_tables_that_are_joined_are_lazy_only_if_all_are(kinds):
    a, b = (stepped_by(ADAMW, shared(sparse=sparse)) for sparse in kinds)
    b.training_step = lambda ids, batch_idx: None
    quiet_trainer().fit(JointModule({"a": a, "b": b}, share=[("a.embed", "b.embed")]), IDS)
    assert_same([a.weights()], by_hand([[ids] for ids in IDS], stepped_by(ADAMW, dense())))


def two_runs(table, **options):
    model = Tiny(table())
    for make in (ADAMW, OPTIMIZERS["adagrad"], OPTIMIZERS["rmsprop"]):
        model.configure_optimizers = lambda make=make: make(model.parameters())
        quiet_trainer(**options).fit(model, IDS)
    return model.weights()


def test_each_run_of_a_table_follows_its_own_optimizer(ranks):
    assert_same(ranks(2).run(two_runs, shared, devices=2), two_runs(dense, strategy="auto"))


def fit_epochs(name, sparse, epochs, path):
    model, trainer = stepped_by(OPTIMIZERS[name], shared(sparse=sparse)), quiet_trainer(2, max_epochs=epochs)
    trainer.fit(model, IDS, ckpt_path=path if epochs > 1 else None)
    if epochs == 1:
        trainer.save_checkpoint(path)
    return model.weights()


@pytest.mark.parametrize(
    ("name", "first", "then"), [("adamw", True, None), ("nesterov", True, None), ("nesterov", None, True)]
)
def test_a_checkpoint_resumes_with_another_sparse(ranks, tmp_path, name, first, then):
    ranks(2).run(fit_epochs, name, first, 1, path := tmp_path / "first.ckpt")
    saved, model = torch.load(path), stepped_by(OPTIMIZERS[name], dense())
    (state,), optimizer = saved["optimizer_states"], model.configure_optimizers()
    state["state"][0] = {key: value.to_dense() for key, value in state["state"][0].items()}
    model.load_state_dict(saved["state_dict"])
    optimizer.load_state_dict(state)
    model.configure_optimizers = lambda: optimizer
    assert_same(ranks(2).run(fit_epochs, name, then, 2, path), by_hand([[ids] for ids in IDS], model))


def test_a_dense_gradient_that_no_longer_fits_is_refused():
    model = stepped_by(OPTIMIZERS["sgd"], shared(), **change_settings(momentum=0.9, dampening=0.1))
    with (
        patched(copies, _UNCHECKED_BYTES=0, available_bytes=lambda device: 100),
        pytest.raises(MemoryError, match=r"(?s)A step on every row.*sparse=True"),
    ):
        quiet_trainer().fit(model, IDS)


def fit_without_own_steps(make, sparse, transport):
    model = stepped_by(make, shared(sparse=sparse))
    with patched(updates, _step_rows=None), patched(GroupGradient, _split=None), patched(kernels, _BLOCK_ON_CPU=6):
        quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.weights()


@pytest.mark.parametrize("sparse", [None, False])
def test_a_step_on_every_row_takes_the_sparse_sums(ranks, transport, sparse):
    for make in (
        ADAMW,
        partial(optim.Adam, lr=0.1, weight_decay=0.1, amsgrad=True),
        partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    ):
        expected = by_hand([[ids] for ids in IDS], stepped_by(make, dense()))
        assert_same(ranks(2).run(fit_without_own_steps, make, sparse, transport), expected)


def test_a_half_precision_table_rounds_a_dense_step_as_torch_does():
    ours, theirs = stepped_by(ADAMW, shared()), stepped_by(ADAMW, dense())
    batches = Loader(*torch.arange(10).view(5, 2))  # Repeated ids would be summed in float32.
    quiet_trainer(precision="bf16-true").fit(ours, batches)
    quiet_trainer(strategy="auto", precision="bf16-true").fit(theirs, batches)
    assert torch.equal(ours.embed.weight, theirs.embed.weight)


def test_a_table_shows_and_copies_what_it_was_given():
    for sparse, shown in [(None, ""), (True, ", sparse=True"), (False, ", sparse=False")]:
        table = SharedEmbedding(4, 2)
        table.sparse = sparse
        assert table.sparse is bool(sparse)  # which peft passes to `F.embedding` for a changed copy of the weight
        assert repr(pickle.loads(pickle.dumps(table))) == f"SharedEmbedding(4, 2{shown})"
        assert repr(to_plain(table)) == repr(nn.Embedding(4, 2, sparse=bool(sparse)))
        table(torch.tensor([1])).sum().backward()
        assert table.weight.grad.is_sparse == (sparse is not False)


def test_under_another_strategy_a_default_table_is_right_or_raises():
    trained = set()
    for name in [*OPTIMIZERS.keys() - {"sparse_adam"}, "row-wise with decay"]:
        make, steps = JOBS[name][0], [[ids] for ids in IDS]
        model = stepped_by(make, copy.deepcopy(shared()))
        try:
            found = by_hand(steps, model)
        except RuntimeError:
            assert torch.equal(whole(model.embed), start())
            continue
        assert_same([found], by_hand(steps, stepped_by(make, dense())))
        trained.add(name)
    assert trained >= {"sgd", "momentum", "adagrad", "rowwise", "row-wise with decay"}


def with_own_optimizer():
    return SharedEmbedding(10, 3, optimizer=partial(RowWiseAdagrad, lr=0.1))


def after_a_run(table):
    quiet_trainer().fit(Tiny(table), IDS)
    return table


USES = [
    lambda table, ids: table(ids),
    lambda table, ids: table.eval().bag(ids[None]),
    lambda table, ids: table.cross_entropy(torch.ones(4, 3, dtype=table.weight.dtype), ids),
    lambda table, ids: EmbeddingCollection([table], pooling="sum")(ids[:, None]),
    lambda table, ids: F.embedding(ids, table.weight),
]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        copy.deepcopy,
        lambda table: pickle.loads(pickle.dumps(table)),
        nn.Module.double,
        after_a_run,
    ],
    ids=["new", "copied", "pickled", "converted", "trained"],
)
def test_a_table_with_its_own_optimizer_refuses_a_backward_pass_outside_a_run(change):
    for use in USES:
        table = change(with_own_optimizer())
        loss = use(table, IDS.batches[0]).sum()
        with pytest.raises(RuntimeError, match="has its own `optimizer=`"):
            loss.backward()


def test_a_table_with_its_own_optimizer_serves_other_strategies_unless_they_train_it():
    model = Tiny(with_own_optimizer(), predict_step=lambda self, ids: self(ids))
    before = whole(model.embed)
    with pytest.raises(RuntimeError, match="has its own `optimizer=`"):
        quiet_trainer(strategy="auto").fit(model, IDS)
    assert len(quiet_trainer(strategy="auto").predict(model, IDS)) == 4
    (grad,) = torch.autograd.grad(model.loss(IDS.batches[0]), model.embed.weight)
    assert grad.to_dense().any()
    to_plain(model).loss(IDS.batches[0]).backward()
    model.embed.requires_grad_(False)
    quiet_trainer(strategy="auto").fit(model, IDS)
    assert torch.equal(whole(model.embed), before)
    model.embed.requires_grad_().optimizer = None
    quiet_trainer(strategy="auto").fit(model, IDS)
    assert not torch.equal(whole(model.embed), before)


def warnings_about_settings():
    words = shared()
    with warnings.catch_warnings(record=True, action="always") as caught:
        quiet_trainer(2).fit(JointModule({"a": Tiny(words), "b": stepped_by(ADAMW, words)}), IDS)
    return sum("settings differ" in str(warning.message) for warning in caught)


def test_the_warning_that_optimizers_differ_prints_once(ranks):
    assert ranks(2).run(warnings_about_settings) == [1, 0]


def test_a_clamp_that_would_fill_a_sparse_gradient_is_refused():
    model = Tiny(on_after_backward=lambda self: self.embed.weight.grad.clamp_(min=0.01))
    with pytest.raises(RuntimeError, match="sparse=False"):
        quiet_trainer(1).fit(model, IDS)
