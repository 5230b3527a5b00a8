"""`cross_entropy`, against `F.cross_entropy` on all logits."""

import math
import random
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import softmax
from lightning_sharedemb.queries import cross_entropy, scoring
from lightning_sharedemb.table import gradient, outgoing
from tests.support.models import IDS, Tiny, by_hand, plain, rank, same_everywhere, shared, split_ids
from tests.support.scenario import Case, Loader, Model, Table, assert_same, code_paths, quiet_trainer
from tests.support.training import check

needs_the_function = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")


def score(table, hidden, targets, bias=None, **options):
    if isinstance(table, SharedEmbedding):
        return table.cross_entropy(hidden, targets, bias=bias, **options)
    return F.cross_entropy(F.linear(hidden, table.weight, bias), targets, **options)


@contextmanager
def small_blocks(elements=12, samples=3):
    with (
        patched(softmax, _CPU_BLOCK_ELEMENTS=elements, _GPU_BLOCK_ELEMENTS=elements),
        patched(scoring, _SAMPLES_ON_CPU=samples, _SAMPLES_ON_GPU=samples),
        patched(gradient, _CONVERTED_ELEMENTS=elements),
    ):
        yield


def draw_call(seed, count, width):
    """The arguments, and a weight for each loss. Some biases mask ids, and some logits are very large."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    normal = partial(torch.randn, generator=generator, dtype=torch.float64)
    samples, ignore_index = draw.choice([0, 1, 2, 7, 20]), draw.choice([-100, 0])
    options = {"ignore_index": ignore_index, "label_smoothing": draw.choice([0, 0, 0.2, 1])}
    options["reduction"] = draw.choice(["mean", "sum", "none"])
    targets = torch.randint(count, (samples,), generator=generator)
    targets[normal(samples) > draw.choice([-9, 0, 0, 9])] = ignore_index
    bias = normal(count) if draw.random() < 0.6 else None
    if bias is not None and samples and not options["label_smoothing"] and draw.random() < 0.5:
        bias[~torch.isin(torch.arange(count), targets.clamp(min=0)) & (normal(count) > -1)] = -math.inf
    hidden = normal(samples, width) * draw.choice([1, 1, 30, 1e6, 1e100])
    return hidden, targets, bias, options, normal((samples,) if options["reduction"] == "none" else ())


def loss_and_gradients(table, call, with_weight):
    hidden, targets, bias, options, weights = call
    hidden, bias = hidden.clone().requires_grad_(), None if bias is None else bias.clone().requires_grad_()
    inputs = [hidden, *[bias] * (bias is not None), *[table.weight] * with_weight]
    loss = score(table, hidden, targets, bias, **options)
    return loss.detach(), *torch.autograd.grad(loss, inputs, weights)


def compare(table, rows, seed, with_weight=True):
    call = draw_call(seed, *rows.shape)
    expected = loss_and_gradients(nn.Embedding.from_pretrained(rows, freeze=False), call, with_weight)
    largest = max([1, *call[0].abs().flatten().tolist()])
    for place, (found, value) in enumerate(zip(loss_and_gradients(table, call, with_weight), expected, strict=True)):
        grows_with_hidden = place == 0 or (with_weight and place == len(expected) - 1)
        close = {"rtol": 0, "atol": 1e-12 * (largest if grows_with_hidden else 1), "equal_nan": True}
        torch.testing.assert_close(found, value, **close, msg=lambda text: f"{seed}: {text}")


def draw_rows(seed):
    draw = random.Random(seed)
    shape = draw.choice([1, 2, 9, 50]), draw.choice([1, 3, 8])
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_cross_entropy_gives_the_loss_and_gradients_of_torch():
    for seed in range(400):
        rows = draw_rows(seed)
        with small_blocks(*random.Random(seed).choice([(1, 1), (12, 3), (1 << 18, 1024)])):
            compare(SharedEmbedding.from_pretrained(rows, freeze=False), rows, seed)


def compare_sharded(size, transport):
    """Each rank makes its own calls, and its own number of them."""

    def step(self, batch, index):
        for seed in range(6 + rank()):
            compare(self.embed, rows, 1000 * rank() + 10 * table_seed + seed, with_weight=seed % 3 == 0)

    for table_seed in range(8):
        rows = draw_rows(table_seed)
        model = Tiny(SharedEmbedding.from_pretrained(rows.clone(), freeze=False), training_step=step)
        with small_blocks(), code_paths(like_nccl=table_seed % 2):
            quiet_trainer(size, {"transport": transport}, precision="64-true").fit(model, Loader(IDS.batches[0]))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 3])
def test_sharded_cross_entropy_gives_the_loss_and_gradients_of_torch(ranks, size, transport):
    ranks(size).run(compare_sharded, size, transport)


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["sparse_adam", "adamw", "rowwise", "momentum"])
def test_owners_that_do_not_run_the_model_train_their_rows(ranks, path_settings, optimizer):
    models = {"a": Model(ranks=(0, 2), scores="bias"), "b": Model(ranks=(1,), weight=0.3, scores="bare")}
    tables = (Table(padding=1, optimizer=optimizer),)
    case = Case(3, tables=tables, models=models, accumulate=2, clip=0.5, erratic=True, double=True, **path_settings)
    check(ranks, case)


@pytest.mark.parametrize("like_nccl", [False, True])
def test_an_output_layer_across_hosts_trains_as_in_one_process(ranks, like_nccl):
    models = {"a": Model(optimizer="adam", scores="bias")}
    check(ranks, Case(2, hosts=2, models=models, erratic=True, like_nccl=like_nccl))


def test_cross_entropy_in_float32_takes_logits_of_any_size():
    rows, targets = torch.randn(300, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([5, 0, 299, 7])
    for scale in (1e2, 1e4, 1e30):
        hidden = rows[[5, 1, 299, 8]] * scale
        call = hidden, targets, None, {"reduction": "none"}, torch.ones(4)
        with small_blocks(400, 4):
            found = loss_and_gradients(SharedEmbedding.from_pretrained(rows, freeze=False), call, True)
        assert found[0][0] == 0 and found[0][1] > scale
        torch.testing.assert_close(found, loss_and_gradients(nn.Embedding.from_pretrained(rows, False), call, True))


def test_cross_entropy_takes_leading_dimensions_and_an_unallocated_table():
    table, hidden, targets = SharedEmbedding(9, 3), torch.randn(2, 4, 3), torch.tensor([[1, 2, 3, -100], [0, 8, 8, 4]])
    found = table.cross_entropy(hidden, targets.int(), reduction="none")
    torch.testing.assert_close(found, F.cross_entropy((hidden @ table.weight.T).mT, targets, reduction="none"))
    torch.testing.assert_close(table.cross_entropy(hidden[0, 0], targets[0, 0], reduction="none"), found[0, 0])
    torch.testing.assert_close(torch.vmap(partial(table.cross_entropy, reduction="none"))(hidden, targets), found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_cross_entropy_is_as_near_the_truth_as_torch(dtype):
    """Half of the samples are nearly certain of their target."""
    torch.manual_seed(0)
    rows, targets, bias = torch.randn(3000, 16), torch.randint(3000, (40,)), torch.randn(3000)
    hidden = torch.cat([rows[targets[:20]] * 1.5, torch.randn(20, 16) / 4])
    call = hidden, targets, bias, {"reduction": "none"}, torch.ones(40)
    exact = loss_and_gradients(nn.Embedding.from_pretrained(rows, freeze=False), call, True)
    with torch.autocast("cpu", dtype), small_blocks(4000, 16):
        theirs = loss_and_gradients(nn.Embedding.from_pretrained(rows, freeze=False), call, True)
        ours = loss_and_gradients(SharedEmbedding.from_pretrained(rows, freeze=False), call, True)
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-3, atol=1e-5)
    for own, other, true in zip(ours[1:], theirs[1:], exact[1:]):
        assert own.dtype == other.dtype and (own - true).norm() <= 1.2 * (other - true).norm()


def tied_loss(self, ids):
    return score(self.embed, self.embed(ids) * self.head.weight, (ids + 3) % 10)


def fit_in_precision(transport, precision, **options):
    if precision == "16-mixed":  # the first step overflows
        scaler = torch.GradScaler(device := options.get("accelerator", "cpu"), init_scale=2.0**20, backoff_factor=2**-6)
        options["plugins"] = MixedPrecision(precision, device, scaler)
    else:
        options["precision"] = precision
    model = Tiny(loss=tied_loss)
    with small_blocks():
        quiet_trainer(**{"devices": 2, "strategy": {"transport": transport}, **options}).fit(model, IDS)
    return {name: value.float().cpu() for name, value in model.weights().items()}


HALF_PRECISIONS = [("bf16-mixed", 0, 2e-3), ("16-mixed", 1, 3e-4), ("bf16-true", 0, 2e-2)]


def check_half_precision(ranks, transport, precision, skipped, tolerance, **options):
    expected = by_hand([[batch] for batch in IDS.batches[skipped:]], Tiny(plain(), loss=tied_loss))
    assert_same(ranks.run(fit_in_precision, transport, precision, **options), expected, tolerance)


@pytest.mark.parametrize(("precision", "skipped", "tolerance"), HALF_PRECISIONS)
def test_an_output_layer_in_half_precision_trains_close_to_float32(ranks, transport, precision, skipped, tolerance):
    check_half_precision(ranks(2), transport, precision, skipped, tolerance)


def with_penalty(self, ids):
    loss = score(self.embed, hidden := self.embed(ids) * self.head.weight, ids, self.head.bias * torch.arange(10))
    return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


def recomputed(self, ids):
    return checkpoint(partial(tied_loss, self), ids, use_reentrant=False)


def with_hook(self, ids):
    if not self.seen:
        self.seen.append(self.embed.weight.register_hook(lambda grad: grad.to_dense().clamp(-0.1, 0.1)))
    return tied_loss(self, ids)


def frozen(self, ids):
    self.embed.requires_grad_(False)
    return tied_loss(self, ids)


def on_views(self, ids):
    return score(self.embed, self.embed.weight[2:6], ids, self.embed.weight[:, 0])


def twice(self, ids):
    loss = tied_loss(self, ids)
    loss.backward(retain_graph=True)
    return loss


def by_torch(self, ids):
    """The last two need all logits."""
    call = partial(F.linear_cross_entropy, self.embed(ids) * self.head.weight, self.embed.weight)
    weights, bias = torch.linspace(0.5, 2, 10), self.head.bias * torch.arange(10)
    return (
        call(ids, linear_bias=bias, label_smoothing=0.1)
        + call(ids, weight=weights, ignore_index=1)
        + call(ids, weight=weights, reduction="sum") / 8
        + call(ids, weight=weights, reduction="none")[0]
        + call(ids, weight=weights, label_smoothing=0.1)
        + call(F.one_hot(ids, 10).float())
    ) / 4


def fit_with(transport, loss):
    hooks = {"optimizer_zero_grad": lambda *_: None, "on_train_batch_start": lambda self, *_: self.zero_grad()}
    model = Tiny(shared(sparse=False), loss=loss, **hooks)
    with small_blocks():
        quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "loss",
    [with_penalty, recomputed, with_hook, frozen, on_views, twice, pytest.param(by_torch, marks=needs_the_function)],
)
def test_cross_entropy_trains_as_torchs_under_hooks_recomputation_and_double_backward(ranks, transport, loss):
    expected = by_hand([[batch] for batch in IDS.batches], Tiny(plain(sparse=False), loss=loss))
    assert_same(ranks(2).run(fit_with, transport, loss), expected)


def juggle(self, optimizer, ids):
    """Gradients are dropped, zeroed, read and added to, and the rows change before the step."""
    for set_to_none in (True, False):
        tied_loss(self, ids.flip(0) // 2).backward()
        optimizer.zero_grad(set_to_none)
    tied_loss(self, ids).backward()
    self.embed.weight.data.mul_(0.5)
    tied_loss(self, ids).backward()
    self.embed.weight.grad.mul_(0.5)
    self.loss(ids).backward()
    tied_loss(self, ids).backward()
    self.embed.weight.grad[3, 1] = 0
    tied_loss(self, ids).backward()
    optimizer.step()


def fit_juggling(transport, sparse):
    def step(self, ids, _):
        juggle(self, self.optimizers(), ids)

    model = Tiny(shared(sparse=sparse), training_step=step)
    model.automatic_optimization = False
    quiet_trainer(2, {"transport": transport}).fit(model, split_ids(2))
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize("sparse", [True, False])
def test_an_output_layers_gradient_follows_zero_grad_and_outlasts_a_write(ranks, transport, sparse):
    model = Tiny(plain(sparse=False))
    for ids in IDS:
        juggle(model, model.configure_optimizers(), ids)
    assert_same(ranks(2).run(fit_juggling, transport, sparse), model.weights())


def accumulate(size, transport):
    """Only the last rank scores."""

    def loss(self, ids):
        return tied_loss(self, ids) if rank() == size - 1 else Tiny.loss(self, ids)

    def look(self, *_):
        self.seen.append(bool(self.embed.weight.table.gradient.outgoing.scored_tables()))

    model = Tiny(loss=loss, on_train_batch_start=look)
    with patched(outgoing, PILE_BYTES=200):
        quiet_trainer(size, {"transport": transport}, accumulate_grad_batches=4).fit(model, IDS)
    assert model.seen == ([False, True, False, True] if rank() == size - 1 else [False] * 4)
    return model.weights()


@pytest.mark.parametrize("size", [1, 2])
def test_samples_that_pile_up_are_turned_into_a_gradient(ranks, size, transport):
    def loss(self, ids):
        return (tied_loss(self, ids) + (size - 1) * Tiny.loss(self, ids)) / size

    assert_same(ranks(size).run(accumulate, size, transport), by_hand([IDS.batches], Tiny(plain(), loss=loss)))


class Largest(TorchDispatchMode):
    """The most numbers in any tensor that an operator allocates."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = all(each.alias_info is None for each in func._schema.returns)
        if is_new and type(result) is torch.Tensor and result.is_floating_point() and not result.is_sparse:
            self.size = max(self.size, result.numel())
        return result


def largest_tensor(transport, call):
    def loss(self, ids):
        hidden, targets = self.embed(ids.repeat(50)), ids.repeat(50)
        if call == "method":
            return self.embed.cross_entropy(hidden, targets, bias=torch.zeros(40_000, requires_grad=True))
        return F.linear_cross_entropy(hidden, self.embed.weight, targets)

    largest = Largest()
    hooks = {
        "on_train_batch_start": lambda *_: largest.__enter__() and None,
        "on_before_optimizer_step": lambda *_: largest.__exit__(None, None, None),
    }
    model = Tiny(SharedEmbedding(40_000, 32), loss=loss, **hooks)
    quiet_trainer(2, {"transport": transport}).fit(model, Loader(IDS.batches[0]))
    return largest.size


@pytest.mark.parametrize("call", ["method", pytest.param("function", marks=needs_the_function)])
def test_cross_entropy_allocates_nothing_larger_than_a_shard(ranks, transport, call):
    assert ranks(2).run(largest_tensor, transport, call) == [20_000 * 32] * 2


def score_alone_after_the_run(transport):
    model, trainer = Tiny(), quiet_trainer(2, {"transport": transport})
    trainer.fit(model, IDS)
    with torch.inference_mode():
        loss = model.embed.cross_entropy(torch.ones(2, 3), torch.tensor([4, 9])) if rank() == 1 else None
    trainer.strategy.barrier()
    return loss


def test_one_rank_may_score_after_the_run(ranks, transport):
    expected = F.cross_entropy(torch.ones(2, 3) @ same_everywhere()["embed"].T, torch.tensor([4, 9]))
    torch.testing.assert_close(ranks(2).run(score_alone_after_the_run, transport)[1], expected)


BAD_CALLS = [
    (IndexError, "target 10, but", {"targets": torch.tensor([1, 10])}),
    (IndexError, "target -1, but", {"targets": torch.tensor([-1, 3])}),
    (TypeError, "int64 ids", {"targets": torch.ones(2)}),
    (ValueError, "one id for each vector", {"targets": torch.tensor([1, 2, 3])}),
    (ValueError, "have width 3", {"hidden": torch.ones(2, 4)}),
    (TypeError, "floating-point", {"hidden": torch.ones(2, 3).long()}),
    (TypeError, "holds torch.float32", {"hidden": torch.ones(2, 3).double()}),
    (ValueError, "has 10 rows", {"bias": torch.ones(5)}),
    (TypeError, "bias of type float", {"bias": 0.5}),
    (TypeError, "is no id", {"ignore_index": None}),
    (ValueError, "outside 0 to 1", {"label_smoothing": 1.5}),
    (ValueError, "'mean', 'sum' or 'none'", {"reduction": "max"}),
]


def call_with(table, changes):
    return table.cross_entropy(**{"hidden": torch.ones(2, 3), "targets": torch.tensor([1, 2]), **changes})


def fit_badly(transport, changes):
    model = Tiny(loss=lambda self, ids: call_with(self.embed, changes if rank() == 1 else {}))
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)


def fit_with_padding(like_gpu, most_work):
    """An ignored sample may hold anything. One batch has no other, and the bias rules out the id 0."""

    def step(self, ids, index):
        hidden, targets = (
            self.embed(ids) * self.head.weight,
            (ids % 9 + 1).masked_fill(ids < 2 + 9 * (index == 2), -100),
        )
        bias = torch.zeros(10).index_fill(0, torch.tensor(0), -math.inf)
        loss = score(self.embed, hidden.masked_fill(targets[:, None] < 0, math.nan if is_ours else 0), targets, bias)
        self.seen.append(loss.detach())
        return loss

    is_ours = like_gpu is not None
    model = Tiny(shared() if is_ours else plain(sparse=False), training_step=step)
    with code_paths(like_gpu=like_gpu), patched(cross_entropy, _WORTH_A_WAIT=most_work):
        quiet_trainer(strategy={} if is_ours else "auto").fit(model, IDS)
    return model.weights(), model.seen


@pytest.mark.parametrize("most_work", [0, 1 << 20])
def test_ignored_samples_count_for_nothing_whether_or_not_a_gpu_scores_them(ranks, most_work):
    expected = ranks(1).run(fit_with_padding, None, 0)
    torch.testing.assert_close(ranks(1).run(fit_with_padding, True, most_work), expected, equal_nan=True)
    assert [bool(loss.isnan()) for loss in expected[0][1]] == [False, False, True, False]


def fit_to_a_bad_target(size):
    model = Tiny(
        training_step=lambda self, ids, index: self.embed.cross_entropy(
            self.embed(ids), ids + 9 * index * (rank() == 0)
        )
    )
    with code_paths(like_gpu=True), pytest.raises(IndexError, match="target 11, but"):
        quiet_trainer(size).fit(model, IDS)
    return model.weights()


@pytest.mark.parametrize("size", [1, 2])
def test_a_bad_target_on_a_gpu_is_raised_before_any_weight_changes(ranks, size):
    expected = Tiny(plain(), loss=lambda self, ids: score(self.embed, self.embed(ids), ids))
    assert_same(ranks(size).run(fit_to_a_bad_target, size), by_hand([IDS.batches[:1]], expected))


def test_bad_arguments_to_cross_entropy_on_one_rank_are_an_error_on_all(ranks, transport):
    for kind, fragment, changes in BAD_CALLS:
        with pytest.raises(kind, match=fragment):
            call_with(shared(), changes)
        ranks(2).fails(kind, fragment, fit_badly, transport, changes)


def fit_and_skip_a_bad_batch(transport):
    def step(self, ids, index):
        with suppress(IndexError):
            return self.embed.cross_entropy(self.embed(ids), ids + 100 * (rank() == 0 and index == 1))
        time.sleep(0.2)  # so that the other rank is waiting

    model = Tiny(training_step=step)
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.weights()


def test_a_rank_may_catch_the_error_of_a_bad_target_and_go_on(ranks, transport):
    steps = [[None if index == 1 else ids, ids] for index, ids in enumerate(IDS)]
    expected = by_hand(steps, Tiny(plain(), loss=lambda self, ids: score(self.embed, self.embed(ids), ids)))
    assert_same(ranks(2).run(fit_and_skip_a_bad_batch, transport), expected)


def change_before_backward(transport, how):
    def step(self, ids, _):
        loss = tied_loss(self, ids)
        if how == "write":
            nn.init.zeros_(self.embed.weight)
        else:
            self.manual_backward(self.embed(ids).sum())
            self.optimizers().step()
        self.manual_backward(loss)

    model = Tiny(training_step=step)
    model.automatic_optimization = False
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)


@pytest.mark.parametrize("how", ["write", "step"])
def test_rows_that_change_before_backward_are_refused(ranks, transport, how):
    ranks(2).fails(RuntimeError, "between `cross_entropy` and its backward", change_before_backward, transport, how)


def fit_on_nan(transport):
    model = Tiny(loss=lambda self, ids: call_with(self.embed, {"hidden": torch.ones(2, 3) / rank() * 0}))
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)


def test_an_output_layers_gradient_that_is_not_finite_is_refused(ranks, transport):
    ranks(2).fails(RuntimeError, "is not finite", fit_on_nan, transport)
