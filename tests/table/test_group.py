"""Tables that share a group still behave as separate ones. Each program runs on plain torch, and on our ranks."""

import gc
import weakref

import lightning as L
import pytest
import torch
from torch import nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbedding, to_plain
from lightning_sharedemb.table.gradient import GroupGradient
from tests.support.models import IDS, Tiny, plain, rank, shared, start
from tests.support.scenario import assert_same, quiet_trainer


class Twins(L.LightningModule):
    """Two tables of one size under manual optimization. `program` makes the gradients."""

    def __init__(self, program):
        super().__init__()
        self.automatic_optimization, self.program = False, program
        sparse = program is not zero_in_place
        self.tables = EmbeddingCollection({"a": shared(sparse=sparse), "b": shared(sparse=sparse)})

    def training_step(self, ids, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad(set_to_none=self.program is not zero_in_place)
        self.program(self, ids)
        optimizer.step()

    def configure_optimizers(self):
        groups = [{"params": [self.tables[name].weight], "lr": lr} for name, lr in [("a", 0.1), ("b", 0.3)]]
        return torch.optim.SGD(groups, foreach=self.program is zero_in_place)


def one_backward_for_each_feature(self, ids):
    for rows in self.tables({"a": ids, "b": ids.flip(0)}).values():
        self.manual_backward(rows.sin().sum())


def zero_in_place(self, ids):
    one_backward_for_each_feature(self, ids)


def hook_on_an_unused_feature(self, ids):
    rows = self.tables({"a": ids, "b": ids})
    for each in rows.values():
        each.register_hook(lambda grad: 2 * grad)
    self.manual_backward(rows["a"].sin().sum())


def outputs_changed_in_place(self, ids):
    with torch.no_grad():
        alone, joined = self.tables["a"](ids.view(2, 2)), self.tables(ids.view(2, 2))
    alone += self.tables["b"](ids.view(2, 2))
    joined += self.tables(ids.view(2, 2))
    self.manual_backward((alone.sin().sum() + joined.cos().sum()) * self.tables["a"](ids.view(2, 2)).detach_().mean())


def gradient_of_the_twin(self, ids):
    self.manual_backward(self.tables["a"](ids).sin().sum())
    self.tables["b"].weight.grad = self.tables["a"].weight.grad.clone()


def groups_that_change_places(self, ids):
    self.optimizers().optimizer.param_groups.reverse()
    one_backward_for_each_feature(self, ids)


def forward_set_on_a_member(self, ids):
    table = self.tables["a"]
    table.forward = lambda ids: 2 * type(table).forward(table, ids)
    one_backward_for_each_feature(self, ids)
    del table.forward


def fit_twins(program, **options):
    quiet_trainer(**options).fit(model := Twins(program), IDS)
    return dict(to_plain(model).state_dict())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "program",
    [
        *(one_backward_for_each_feature, zero_in_place, hook_on_an_unused_feature, outputs_changed_in_place),
        *(gradient_of_the_twin, groups_that_change_places, forward_set_on_a_member),
    ],
)
def test_tables_of_one_group_behave_as_separate_plain_ones(ranks, transport, program):
    (expected,) = ranks(1).run(fit_twins, program, strategy="auto")
    assert_same(ranks(2).run(fit_twins, program, devices=2, strategy={"transport": transport}), expected)


def first_ids():
    model = Tiny()
    model.loose = nn.ModuleList(SharedEmbedding(count, 3) for count in range(1, 13))
    model.collected = EmbeddingCollection([SharedEmbedding(count, 3) for count in range(1, 13)])
    quiet_trainer(3).fit(model, IDS)
    assert [table.local_rows for table in model.loose] == [range(rank(), count, 3) for count in range(1, 13)]
    assert model.collected[-1].num_embeddings == 12
    return sum(0 in table.local_rows for table in model.collected)


def test_only_a_collections_tables_start_at_other_ranks(ranks):
    counts = ranks(3).run(first_ids)
    assert sum(counts) == 12 and min(counts) > 0


def drop_the_large_table(transport):
    model = Tiny()
    model.large = SharedEmbedding(10_000, 3)
    for _ in range(2):
        quiet_trainer(2, {"transport": transport}).fit(model, IDS)
        model.seen.append(weakref.ref(model.embed.weight.table.store._memory.own))
    assert model.seen[0]() is model.seen[1]() is model.large.weight.table.store._memory.own
    before = model.embed.full_tensor()
    del model.large
    quiet_trainer(2, {"transport": transport}, max_steps=0).fit(model, IDS)
    gc.collect()
    return model.seen[0]() is None, torch.equal(model.embed.full_tensor(), before)


def test_a_later_run_keeps_a_store_unless_most_of_it_was_dropped(ranks, transport):
    assert ranks(2).run(drop_the_large_table, transport) == [(True, True)] * 2


def test_on_one_rank_the_users_tensor_gets_the_trained_rows():
    values = start()
    model = Tiny(nn.Embedding.from_pretrained(values, freeze=False, sparse=True))
    model.other = plain()
    quiet_trainer().fit(model, IDS)
    assert model.embed.weight.data_ptr() == values.data_ptr() and not torch.equal(values, start())


def test_no_table_gets_a_gradient_of_its_own_unless_it_is_read(monkeypatch):
    splits, split = [], GroupGradient._split
    monkeypatch.setattr(GroupGradient, "_split", lambda self: splits.append(split(self)))
    fit_twins(one_backward_for_each_feature)
    quiet_trainer(gradient_clip_val=0.1).fit(Tiny(), IDS)
    assert not splits
    fit_twins(gradient_of_the_twin)
    assert splits


def backward_of_a_lookup_from_before_the_run():
    model = Tiny()
    quiet_trainer(2).fit(model, IDS)
    early = model.embed(torch.tensor([1, 2]))
    model.loss = lambda ids: early.sum()
    quiet_trainer(2, max_steps=1).fit(model, IDS)


def test_a_run_refuses_the_gradient_of_a_lookup_from_before_it(ranks):
    ranks(2).fails(RuntimeError, "before its latest run", backward_of_a_lookup_from_before_the_run)
