"""Code that goes for a weight's memory, past the hooks of a subclass, gets its values or an error."""

import ctypes
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.weight.views import matrix
from tests.support.models import IDS, Scored, Tiny, by_hand, largest_copy, plain, shared, split_ids, start, whole
from tests.support.scenario import assert_same, quiet_trainer

LAYOUTS = pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
COPIES = [
    torch.tensor,
    partial(torch.as_tensor, dtype=torch.float64),
    partial(torch.asarray, copy=True),
    torch.ones(1).new_tensor,
    torch.Tensor,
    lambda tensor: tensor.as_subclass(torch.Tensor),
]


@torch.library.custom_op("tests::row_sums", mutates_args=())
def row_sums(rows: torch.Tensor) -> torch.Tensor:
    return at_address(rows.data_ptr()).sum(1)


def at_address(address):
    return torch.tensor(list((ctypes.c_float * 30).from_address(address))).view(10, 3)


def during(size, transport, hook, action, embed=None):
    """`action(model)` in each step, beside the rows that the table then has."""
    model = Tiny(embed, **{hook: lambda self, *_: self.seen.append((action(self), self.embed.full_tensor()))})
    model.other = shared()
    quiet_trainer(size, {"transport": transport}).fit(model, IDS)
    return model.seen


def copies(model):
    weight = model.embed.weight
    of_weight = [copy(each).detach().float().clone() for copy in COPIES for each in (weight, weight.data)]
    assert all(torch.equal(copy(weight.grad).to_dense().float(), weight.grad.to_dense()) for copy in COPIES[:4])
    return of_weight


@LAYOUTS
def test_the_constructors_of_tensors_give_the_values(ranks, size, transport):
    for found, rows in ranks(size).run(during, size, transport, "on_after_backward", copies)[-1]:
        assert all(torch.equal(each, rows) for each in found)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:torch.asarray")
def test_the_constructors_of_tensors_allocate_a_new_table():
    for copy in COPIES:
        assert (copy(SharedEmbedding(4, 2, init=nn.init.ones_).weight) == 1).all()


def addresses(model):
    weight = model.embed.weight
    others = [weight.data.data_ptr(), weight.untyped_storage().data_ptr(), weight[2].data_ptr() - 24]
    assert others == [weight.data_ptr()] * 3 and model.other.weight.data_ptr() != weight.data_ptr()
    loaded = safetensors.torch.load(safetensors.torch.save({"rows": weight.data}))["rows"]
    return weight.data_ptr(), at_address(weight.data_ptr()), loaded


@LAYOUTS
def test_the_address_is_stable_and_has_the_rows(ranks, size, transport):
    for steps in ranks(size).run(during, size, transport, "on_train_batch_end", addresses):
        assert len({address for (address, *_), _ in steps}) == 1
        assert all(torch.equal(each, rows) for (_, *found), rows in steps for each in found)


def as_an_extension(model):
    """What compiled code finds in the parameter, and what an operator of another library is given."""
    with torch._C.DisableTorchFunctionSubclass():
        address = model.embed.weight.data_ptr()
    with torch.no_grad():
        return at_address(address), row_sums(model.embed.weight)


@pytest.mark.parametrize("size", [1, 2])
def test_extensions_read_the_rows_in_place(ranks, size):
    for steps in ranks(size).run(during, size, "shared_memory", "on_train_batch_end", as_an_extension):
        assert all(torch.equal(found, rows) and torch.equal(sums, rows.sum(1)) for (found, sums), rows in steps)


def foreign_operator(model):
    row_sums(model.embed.weight.data)


def test_another_librarys_operator_refuses_rows_that_are_elsewhere(ranks):
    arguments = during, 2, "collective", "on_train_start", foreign_operator
    ranks(2).fails(RuntimeError, ["tests::row_sums", "`clone()`"], *arguments)


def write_through_aliases(model):
    torch.Tensor(model.embed.weight).detach().add_(1)
    model.embed.weight.data.as_subclass(torch.Tensor).mul_(2)
    model.embed.weight.data.unsafe_split(5)[0].mul_(1)


@LAYOUTS
def test_a_write_through_an_alias_is_made_once(ranks, size, transport):
    for ((_, rows),) in ranks(size).run(during, size, transport, "on_train_start", write_through_aliases):
        assert torch.equal(rows, (start() + 1) * 2)


def rows_fetched(transport, precision):
    """In four steps of training with a tied head, and in all products of an evaluation."""

    def tied(self, ids, _):
        return sum(F.cross_entropy(F.linear(torch.ones(len(ids), 3), self.large.weight), ids) for _ in range(3))

    model = Scored(training_step=tied, validation_step=tied)
    model.large = SharedEmbedding(1000, 3)
    trainer, counts = quiet_trainer(2, {"transport": transport}, precision=precision), []
    for run in (trainer.fit, trainer.validate):
        with largest_copy() as sizes:
            run(model, IDS)
        counts.append(sizes["fetched"])
    return counts


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_tied_layer_fetches_rows_once_for_each_version(ranks, precision):
    assert ranks(2).run(rows_fetched, "shared_memory", precision) == [[0, 0]] * 2
    assert ranks(2).run(rows_fetched, "collective", precision) == [[4000, 1000]] * 2


def under_autocast(model):
    with torch.autocast("cpu"):
        return (model.embed.weight @ model.embed.weight.T).detach()


def test_autocast_covers_a_product_of_two_views(ranks, transport):
    ((found, _),) = ranks(2).run(during, 2, transport, "on_train_start", under_autocast)[0]
    assert found.dtype == torch.bfloat16 and torch.equal(found, under_autocast(Tiny()))


def tie_by_data(when, other):
    def tie(self):
        self.embed.weight.data = getattr(self, other).weight.data

    model = Tiny(SharedEmbedding(10, 3), **{when: tie} if when else {})
    model.table, model.out = SharedEmbedding(10, 3), nn.Linear(3, 10)
    if not when:
        tie(model)
    quiet_trainer(2).fit(model, IDS)


@pytest.mark.parametrize("other", ["table", "out"])
def test_a_tie_through_data_that_sharding_would_lose_is_refused(ranks, other):
    ranks(2).fails(ValueError, ["is tied to", "the same parameter"], tie_by_data, None, other)
    ranks(2).fails(RuntimeError, [f"assigned from '{other}", "the same parameter"], tie_by_data, "on_fit_start", other)


def use_during_set_up(size):
    def configure_optimizers(self):
        self.visits, scratch = torch.zeros_like(self.embed.weight), start() * 2
        self.embed.weight.data.copy_(scratch)
        scratch.zero_()
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1)
        optimizer.state[self.embed.weight]["sum"][1] = 5
        return optimizer

    def count(self, ids, _):
        self.visits[ids] += 1

    model = Tiny(plain(), configure_optimizers=configure_optimizers, on_train_batch_start=count)
    quiet_trainer(size, {} if size > 1 else "auto").fit(model, IDS)
    assert type(model.visits) is torch.Tensor
    return {**model.weights(), "visits": model.visits}


def test_tensors_that_are_made_or_copied_during_set_up_are_their_own(ranks):
    assert_same(ranks(2).run(use_during_set_up, 2), ranks(1).run(use_during_set_up, 1)[0])


def tied_with_a_twin(size):
    """Autograd gives `twin` and the weight gradients that share memory."""

    def loss(self, ids):
        return F.cross_entropy(self.embed(ids) @ (self.embed.weight.T + self.twin.T), ids)

    def configure_optimizers(self):
        self.embed.weight.data_ptr()  # which copies the first values
        self.embed.weight.data.mul_(3)
        return torch.optim.SGD(self.parameters(), lr=0.1)

    model = Tiny(shared() if size > 1 else plain(sparse=False), loss=loss, configure_optimizers=configure_optimizers)
    model.twin = nn.Parameter(torch.zeros(10, 3))
    quiet_trainer(size, {"transport": "collective"} if size > 1 else "auto").fit(model, IDS)
    return {**model.weights(), "twin": model.twin.detach()}


def test_a_tied_layer_gets_no_old_copy_and_changes_no_other_gradient(ranks):
    assert_same(ranks(2).run(tied_with_a_twin, 2), ranks(1).run(tied_with_a_twin, 1)[0])


def write_to_results(model):
    with patched(matrix, BLOCK_ELEMENTS=4):
        copy, doubled = model.embed.weight.detach().to("cpu", copy=True), model.embed.weight.detach() * 2
        torch.from_dlpack(copy).zero_()
        doubled[2:].numpy()[:] = 1
        return copy.sum().item(), doubled.clone()


@LAYOUTS
def test_a_deferred_result_lends_memory_of_its_own(ranks, size, transport):
    for (((total, doubled), rows),) in ranks(size).run(during, size, transport, "on_train_start", write_to_results):
        assert total == 0 and torch.equal(rows, start())
        assert torch.equal(doubled, torch.cat([2 * rows[:2], torch.ones(8, 3)]))


def compiled_average(transport):
    blend = torch.compile(lambda slow, fast: slow.lerp_(fast, 0.5), backend="aot_eager")
    model = Tiny(on_train_batch_end=lambda self, *_: blend(self.slow.weight.data, self.embed.weight.data))
    model.slow = shared()
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return {"slow": whole(model.slow)}


def test_a_compiled_function_writes_to_the_weight(ranks):
    model, slow = Tiny(plain()), start()
    for batch in IDS:
        slow.lerp_(by_hand([[batch]], model)["embed"], 0.5)
    assert_same(ranks(2).run(compiled_average, "collective"), {"slow": slow})


def through_dcp(transport, folder):
    import torch.distributed.checkpoint as dcp

    def state():
        return {"model": model.state_dict(), "sum": trainer.optimizers[0].state[model.embed.weight]["sum"]}

    model = Tiny(configure_optimizers=lambda self: torch.optim.Adagrad(self.parameters()))
    (trainer := quiet_trainer(2, {"transport": transport})).fit(model, split_ids(2))
    before = whole(model.embed), state()["sum"].clone()
    with patched(matrix, BLOCK_ELEMENTS=4):
        dcp.save(state(), checkpoint_id=folder)
    model.embed.weight.data.zero_()
    state()["sum"].zero_()
    dcp.load(state(), checkpoint_id=folder)
    return before, (whole(model.embed), state()["sum"].clone())


def test_torch_distributed_checkpoint_saves_and_loads_a_table(ranks, transport, tmp_path):
    for before, after in ranks(2).run(through_dcp, transport, tmp_path):
        torch.testing.assert_close(after, before, rtol=0, atol=0)
