"""The reference against plain torch, and every faster version against the reference.

The `device` fixture runs each test on the numba kernels and, on a GPU, on the Triton ones. `test_triton.py`
runs this file again under Triton's interpreter.
"""

import mmap
import os
import sys

import pytest
import torch
from torch.nn import functional

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Check, Formula, IdRange, Rates, Target, Term

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
VERSIONS = [
    pytest.param(("reference", "cpu"), id="reference"),
    pytest.param(("auto", "cpu"), id="numba"),
    pytest.param(("reference", "cuda"), id="cuda-reference", marks=ON_GPU),
    pytest.param(("triton", "cuda"), id="cuda-triton", marks=ON_GPU),
]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SHAPES = [(0, 4), (1, 1), (37, 5), (300, 64), (30, 1100)]  # ids, width
if INTERPRETED:
    on_simulated_gpu = pytest.param(("triton", "cuda"), id="simulated", marks=ON_GPU)
    VERSIONS = [
        on_simulated_gpu if "SIMULATED_GPU" in os.environ else pytest.param(("triton", "cpu"), id="interpreter")
    ]
    DTYPES = [torch.float32, torch.float16]  # The interpreter does not round to bfloat16 as a GPU does.
    SHAPES = [(0, 4), (9, 5), (2, 1100)]

pytestmark = [pytest.mark.sweep] if INTERPRETED else []
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_shape = pytest.mark.parametrize(("n", "width"), SHAPES)


def choose(monkeypatch, version):
    monkeypatch.setattr(dispatch, "chosen", lambda: version)


@pytest.fixture(params=VERSIONS)
def device(request, monkeypatch):
    """Select one version of the kernels, and give the device that it runs on."""
    choice, device = request.param
    choose(monkeypatch, choice)
    if INTERPRETED:
        from lightning_sharedemb.kernels import cuda

        monkeypatch.setattr(dispatch, "_choose", lambda *_: cuda)
    torch.manual_seed(0)
    return device


@each_dtype
@pytest.mark.parametrize(("count", "n"), [(1, 5), (2, 0), (3, 1), (4, 257), (5, 70_001)])
def test_average_replaces_each_vector_by_their_mean(count, n, dtype):
    vectors = torch.randn(count, n + 2, generator=torch.Generator().manual_seed(n)).to(dtype)
    expected = vectors.clone()
    expected[:, 1:-1] = vectors[:, 1:-1].double().mean(0)
    kernels.average(list(vectors[:, 1:-1]))
    torch.testing.assert_close(vectors, expected)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("value", [-1, 0])
def test_sum_rows_reads_gradients_whose_memory_does_not_hold_their_values(start, value):
    grad = (torch._neg_view(torch.ones(8, 20)) if value else torch._efficientzerotensor(8, 20))[start : start + 5]
    kernels.sum_rows(sums := torch.full((5, 20), 7.0), torch.arange(5), [Term(5, grad)])
    assert sums.tolist() == [[value] * 20] * 5


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def eighths(*shape, dtype, device):
    """Small multiples of 1/8, whose sums and products are exact in any order."""
    return (torch.randint(-8, 9, shape) / 8).to(device, dtype)


def random_offsets(n, device):
    """Bags of uneven length, with empty ones at the start, the end and most likely between."""
    cuts = torch.randint(n + 1, (n // 4,)).sort().values
    return torch.cat([torch.tensor([0, 0]), cuts, torch.tensor([n, n])]).to(device)


def bags_of(offsets, weights=None, mean=False):
    return Bags(len(offsets) - 1, torch.stack([offsets[:-1], offsets[1:]], 1), weights, mean)


def plain_pool(source, index, offsets, weights, mean):
    """A negative index is padding."""
    rows = source[index.clamp(min=0)] * (index >= 0)[:, None] * (1 if weights is None else weights[:, None])
    sizes = offsets.diff().tolist()
    bags = zip(rows.split(sizes), (index >= 0).split(sizes))
    return torch.stack([bag.sum(0) / (kept.sum().clamp(min=1) if mean else 1) for bag, kept in bags])


def new_check(device, number=7):
    return Check(torch.zeros(3, dtype=torch.int64, device=device), number)


def with_padding(addresses, row=4):
    return torch.where(addresses == row, ~addresses, addresses)


@pytest.mark.parametrize("periods", [0, 1, 30])
def test_locate_gives_each_id_its_address_and_marks_padding(device, periods):
    ranges = IdRange(3, 2**40, 0, -1), IdRange(3, 9, 5, -1), IdRange(8, 4, 2**40, 2)
    large, small = torch.randint(2**40, (periods, 3)), torch.randint(4, (periods, 5))
    expected = torch.cat([large, torch.where(small == 2, ~(2**40 + small), 2**40 + small)], 1)
    ids, check = torch.cat([large, small], 1).flatten().to(device), new_check(device)
    assert torch.equal(kernels.locate(ids, ranges, check).cpu(), expected.flatten())
    assert not check.record.any()


@pytest.mark.parametrize(("place", "bad"), [(0, 50), (999, -1), (500, 2**63 - 1), (7, -(2**63)), (603, 2**32)])
def test_a_bad_id_is_reported_once_with_its_feature_and_reads_no_bad_memory(device, place, bad):
    source, ids, check = (
        torch.randn(100, 4, device=device),
        torch.randint(50, (1000,), device=device),
        new_check(device),
    )
    ranges, ids[place] = (IdRange(600, 50, 0, -1), IdRange(1000, 50, 50, -1)), bad
    addresses, rows = kernels.look_up(source, ids, ranges, check)
    assert (addresses < 0).nonzero().tolist() == [[place]] and torch.equal(rows[place], source[0])
    kernels.locate(torch.full_like(ids, 77), ranges, Check(check.record, 8))
    assert check.record.tolist() == [7, place >= 600, bad]


def test_bound_bags_finds_each_bags_ids_and_drops_those_left_over(device):
    """Offsets, then bags of one size, a feature with no bags, and a last offset that leaves ids over."""
    ranges = (
        BagRange(0, 3, 0, 5, 0, 3),
        BagRange(3, 2, 5, 6, 3, 0),
        BagRange(5, 0, 11, 0, 3, 0),
        BagRange(5, 2, 11, 5, 3, 3),
    )
    addresses, check = torch.arange(16, device=device), new_check(device)
    bounds = kernels.bound_bags(addresses, torch.tensor([0, 0, 4, 0, 1, 3], device=device), ranges, check)
    assert bounds.tolist() == [[0, 0], [0, 4], [4, 5], [5, 8], [8, 11], [11, 12], [12, 14]]
    assert addresses.tolist() == [*range(14), -1, -1] and not check.record.any()


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 3, 2], [0, 2, 6], [0, -1, 2], [0, 2**40, 2]], ids=str)
def test_bad_offsets_are_reported_and_reach_no_bad_memory(device, offsets):
    addresses, check, source = torch.arange(7, device=device), new_check(device), torch.ones(7, 3, device=device)
    ranges = BagRange(0, 1, 0, 2, 0, 0), BagRange(1, 3, 2, 5, 0, 3)
    bounds = kernels.bound_bags(addresses, torch.tensor(offsets, device=device), ranges, check)
    assert check.record.tolist()[:2] == [7, 1] and bounds.min() >= 0 and bounds.max() <= 7
    pooled, pooling = kernels.pool(source, addresses, Bags(4, bounds, None, False))
    kernels.coalesce(addresses, [Term(7, pooled, 1.0, pooling)])
    assert pooled[0].tolist() == [2, 2, 2]


def check_unique(addresses, owners):
    last = len(addresses) // 8 % owners
    found, inverse, counts = kernels.unique(addresses, owners, last)
    found = found[: counts.sum()]
    assert torch.equal(found.sort().values, addresses.unique())
    in_turn = sorted(torch.repeat_interleave(counts).tolist(), key=lambda owner: owner == last)
    assert (torch.maximum(found, ~found) % owners).tolist() == in_turn
    assert len(counts) == owners and torch.equal(inverse < 0, addresses < 0)
    assert torch.equal(found[torch.maximum(inverse, ~inverse)], addresses)


@pytest.mark.parametrize("owners", [1, 2, 5])
@pytest.mark.parametrize(("n", "height"), [(0, 5), (1, 1), (40, 3), (520, 400), (300, 2**45)])
def test_unique_lists_each_address_once_by_owner(device, owners, n, height):
    addresses = torch.randint(owners * height, (n,), device=device)
    check_unique(addresses, owners)
    check_unique(torch.where(torch.rand(n, device=device) < 0.2, ~addresses, addresses), owners)


@pytest.mark.parametrize(("n", "owners"), [(0, 2), (1, 1), (400, 3)])
def test_pairs_are_equal_only_if_both_their_table_and_their_key_are(device, n, owners):
    keys = torch.tensor([0, -1, 1, 2**63 - 1, -(2**63), 1 << 32, 3 << 32, 10**18])
    pairs = torch.stack([torch.randint(-1, 3, (n,)), keys[torch.randint(8, (n,))]], 1)
    found, inverse, counts = (each.cpu() for each in kernels.unique(pairs.to(device), owners, owners - 1))
    found = found[: counts.sum()]
    assert sorted(found.tolist()) == sorted(map(list, set(map(tuple, pairs.tolist()))))
    assert torch.equal(found[torch.maximum(inverse, ~inverse)], pairs) and torch.equal(inverse < 0, pairs[:, 0] < 0)
    owner_of = kernels.on_keys().owners(found[:, 1].contiguous().numpy(), owners)
    assert owner_of.tolist() == torch.repeat_interleave(counts).tolist()

    grad = eighths(n, 3, dtype=torch.float32, device="cpu")
    summed, sums = (each.cpu() for each in kernels.coalesce(pairs.to(device), [Term(n, grad.to(device))]))
    summed, sums = summed[summed[:, 0] >= 0], sums[summed[:, 0] >= 0]
    assert sorted(summed.tolist()) == sorted(found[found[:, 0] >= 0].tolist())
    assert torch.equal(sums, (summed[:, None] == pairs).all(2).float() @ grad)


def test_unique_tells_apart_addresses_that_share_their_low_bits(device):
    check_unique(torch.arange(512, device=device).repeat(2) << 32, 2)


@each_dtype
@each_shape
def test_gather_and_look_up_copy_the_rows_into_a_fresh_tensor(device, dtype, n, width):
    source, ids = torch.randn(50, width).to(device, dtype), torch.randint(50, (n,), device=device)
    addresses, looked_up = kernels.look_up(source, ids, (IdRange(1, 50, 0, 4),), new_check(device))
    assert torch.equal(addresses, with_padding(ids))
    for out in (looked_up, kernels.gather(source, addresses), kernels.gather(source, ids * 3 + 2, step=3)):
        assert out.dtype == dtype and torch.equal(out, source[ids]) and out._base is None


@each_dtype
@each_shape
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
def test_pool_gives_each_bags_sum_or_mean_without_its_padding(device, dtype, n, width, kind):
    source, index = eighths(50, width, dtype=dtype, device=device), with_padding(torch.randint(9, (n,), device=device))
    offsets, weights = random_offsets(n, device), eighths(n, dtype=dtype, device=device) if kind == "weighted" else None
    out, _ = kernels.pool(source, index, bags_of(offsets, weights, kind == "mean"))
    torch.testing.assert_close(out, plain_pool(source.double(), index, offsets, weights, kind == "mean").to(dtype))
    assert out._base is None


def test_pool_is_embedding_bag(device):
    source, index = torch.randn(50, 9, device=device), torch.randint(50, (200,), device=device)
    for mode in ("sum", "mean"):
        expected = functional.embedding_bag(index.view(40, 5), source, mode=mode, padding_idx=4)
        found, _ = kernels.pool(source, with_padding(index), Bags(40, None, None, mode == "mean"))
        torch.testing.assert_close(found, expected)
    assert kernels.pool(source, index[:0], Bags(0, None, None, True))[0].shape == (0, 9)
    assert kernels.pool(source[:0], index[:0], Bags(2, None, None, True))[0].tolist() == [[0] * 9] * 2


def backward_of_lookups(device, dtype, n, width):
    """Addresses and terms of four lookups in 30 rows, and the gradient that autograd gives those rows."""
    source = torch.zeros(30, width, dtype=torch.float64, device=device, requires_grad=True)
    all_addresses, terms = [], []
    for kind in ("mean", "plain", "weighted", "sum"):
        addresses, pooling = with_padding(torch.randint(30, (n,), device=device)), None
        if kind == "plain":
            rows = source[addresses.clamp(min=0)] * (addresses >= 0)[:, None]
        else:
            offsets = random_offsets(n, device)
            weights = eighths(n, dtype=dtype, device=device) if kind == "weighted" else None
            rows = plain_pool(source, addresses, offsets, weights, kind == "mean")
            _, pooling = kernels.pool(source.detach().to(dtype), addresses, bags_of(offsets, weights, kind == "mean"))
        grad, scale = eighths(*rows.shape, dtype=dtype, device=device), 0.5 ** len(terms)
        rows.backward(grad.double() * scale)
        all_addresses.append(addresses)
        terms.append(Term(n, grad, scale, pooling))
    return torch.cat(all_addresses), terms, source.grad.to(wide(dtype))


@each_dtype
@each_shape
def test_sum_rows_and_coalesce_are_the_backward_of_lookups(device, dtype, n, width):
    addresses, terms, expected = backward_of_lookups(device, dtype, n, width)
    used = addresses[addresses >= 0].unique()
    memory = torch.full((32, width), torch.nan, dtype=wide(dtype), device=device)
    kernels.sum_rows(memory[1:-1], addresses, terms)
    torch.testing.assert_close(memory[1:-1][used], expected[used])
    assert memory[0].isnan().all() and memory[-1].isnan().all()

    for rows in (None, len(used)):
        found, sums = kernels.coalesce(addresses, terms, rows)
        assert torch.equal(found[found >= 0].sort().values, used)
        torch.testing.assert_close(sums[found >= 0], expected[found[found >= 0]])
    assert len(sums) <= len(used) + 1  # The reference keeps a hole for the padding.


def test_the_sums_of_unique_addresses_lie_side_by_side(device):
    addresses, grad = (
        torch.randint(40, (700,), device=device) * 2**33,
        eighths(700, 3, dtype=torch.float32, device=device),
    )
    found, sums = kernels.coalesce(addresses, [Term(700, grad)])
    assert (found[:40] >= 0).all() and (found[40:] < 0).all()
    assert torch.equal(sums[:40], (found[:40, None] == addresses).float() @ grad)


def test_sum_rows_reads_any_strides(device):
    inverse, base = torch.arange(40, device=device) % 7, eighths(40, 40, dtype=torch.float32, device=device)
    slices = [base[:, 3:11], base[:, :16:2], base[:8].T, torch.complex(base, base).conj().imag[:, :8]]
    expanded = [part.expand(40, 8) for part in (base[0, 0], base[0, :8], base[:, :1])]
    for grad in slices + expanded:
        out = base.new_empty(7, 8)
        kernels.sum_rows(out, inverse, [Term(40, grad)])
        assert torch.equal(out, torch.zeros_like(out).index_add_(0, inverse, grad))


def test_sum_rows_reads_the_lazy_zeros_of_autograd(device):
    leaf, out = torch.randn(5, 8, device=device, requires_grad=True), torch.ones(5, 8, device=device)
    looked_up = leaf * 1
    looked_up.register_hook(lambda grad: kernels.sum_rows(out, torch.arange(5, device=device), [Term(5, grad)]))
    looked_up.sgn().sum().backward()
    assert not out.any()


def test_sum_rows_ignores_gradients_of_padding_that_are_not_finite(device):
    out, grad = torch.empty(1, 2, device=device), torch.tensor([[torch.inf, torch.nan], [1, 2]], device=device)
    kernels.sum_rows(out, torch.tensor([-1, 0], device=device), [Term(2, grad)])
    assert out.tolist() == [[1, 2]]


@each_dtype
@pytest.mark.parametrize(("n", "tables"), [(0, 2), (1, 1), (300, 3), (4500, 70)][: 3 if INTERPRETED else 4])
def test_squared_norms_sum_each_tables_rows_and_pass_over_holes(device, dtype, n, tables):
    values, addresses = torch.randn(n, 63).to(device, dtype), torch.randint(-2, 10 * tables, (n,), device=device)
    squares = values.double().square().sum(1)
    expected = torch.stack([squares[addresses // 10 == table].sum() for table in range(tables)])
    torch.testing.assert_close(kernels.squared_norms(None, values)[0], squares.sum(), rtol=1e-10, atol=0)
    values[addresses < 0] = torch.nan
    found = kernels.squared_norms(addresses, values, tuple(range(0, 10 * tables, 10)))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=0)


def test_a_norm_is_finite_only_if_its_tables_values_are(device):
    addresses = torch.arange(9, device=device)
    for bad in (3e38, torch.inf, -torch.inf, torch.nan):
        for place in (0, 150, 296):
            values, check, direct = torch.ones(9, 33, device=device), new_check(device), new_check(device)
            values.view(-1)[place] = bad
            norms = kernels.squared_norms(addresses, values, (0, 3, 6))
            kernels.check_finite(norms, check)
            assert norms.isfinite().tolist() == [bad == 3e38 or table != place // 99 for table in range(3)]
            assert check.record.tolist()[:2] == ([0, 0] if bad == 3e38 else [7, place // 99])
            kernels.check_sums(addresses.masked_fill(addresses == place // 33, -1), values, (0, 3, 6), direct)
            assert not direct.record.any()
            kernels.check_sums(addresses, values, (0, 3, 6), direct)
            assert torch.equal(direct.record, check.record)


def target_of(name, table, state, first=0, *, lr=0.1, step=1, weight_decay=0.0, sign=1):
    """The formula and the target that stand for the optimizer `name`. `state` holds three tensors like `table`."""
    rates = Rates(lr, weight_decay, sign, 1e-3)
    if name == "sgd":
        return Formula.SGD, (Target(first, table, ()), rates)
    if name == "adagrad":
        return Formula.ADAGRAD, (Target(first, table, (state[0],)), rates)
    if name == "rowwise_adagrad":
        return Formula.ROWWISE_ADAGRAD, (Target(first, table, (state[0].view(-1)[: len(table)],)), rates)
    if name in ("momentum", "nesterov"):
        return Formula[name.upper()], (Target(first, table, (state[0],)), rates._replace(rate1=0.75))
    root = (1 - 0.99**step) ** 0.5
    rates = Rates(lr * root / (1 - 0.9**step), weight_decay, sign, 1e-3 * root, 1 - 0.9, 1 - 0.99)
    if name == "adamw":
        rates = rates._replace(weight_decay=0, shrink=1 - lr * weight_decay)
    if name == "amsgrad":
        return Formula.AMSGRAD, (Target(first, table, tuple(state[:3])), rates)
    return Formula.ADAM, (Target(first, table, tuple(state[:2])), rates)


def update(name, table, state, rows, grad, **settings):
    formula, target = target_of(name, table, state, **settings)
    kernels.update(formula, rows, grad.to(wide(grad.dtype)), [target], new_check(rows.device).record)


@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad", "amsgrad"])
def test_an_update_of_one_owners_rows_spares_those_between_them(device, name):
    table, grad = torch.randn(31, 5, device=device), torch.randn(4, 5, device=device)
    state, rows = torch.rand(3, 10, 5, device=device), torch.tensor([9, 0, 4, -1], device=device)
    expected, expected_state, shard = table.clone(), state.clone(), table[1::3].clone()
    update(name, shard, expected_state, rows, grad)
    expected[1::3] = shard
    formula, (target, rates) = target_of(name, table[1::3], state)
    targets = [(Target(1, target.rows, target.state, step=3), rates)]
    kernels.update(formula, 3 * rows + 1, grad, targets, new_check(device).record)
    assert torch.equal(table, expected) and torch.equal(state, expected_state)


@pytest.mark.parametrize("name", ["nesterov", "rowwise_adagrad", "adamw"])
@pytest.mark.parametrize("touched", [[], [40, -1, 7, 4, 58, 25, -9, 1]])
def test_an_update_of_every_row_is_one_with_a_dense_gradient(device, monkeypatch, name, touched):
    """Two tables of one of three owners, in blocks of three rows. Others lie before, between and after them."""
    monkeypatch.setattr(kernels, "_BLOCK_ON_CPU", 15)
    monkeypatch.setattr(kernels, "_BLOCK_ON_GPU", 15)
    addresses, grad = torch.tensor(touched, dtype=torch.int64), torch.randn(len(touched), 5)
    dense = torch.zeros(60, 5).index_copy(0, addresses[addresses >= 0], grad[addresses >= 0]).to(device)
    table, state = torch.randn(60, 5, device=device), torch.rand(2, 3, 7, 5, device=device)
    expected, expected_state, targets = table.clone(), state.clone(), []
    for number, first in enumerate([4, 34]):
        own, settings = slice(first, first + 21, 3), {"lr": 0.5**number, "weight_decay": 0.25}
        shard = expected[own].clone()
        update(name, shard, expected_state[number], torch.arange(7, device=device), dense[own].clone(), **settings)
        expected[own] = shard
        formula, (target, rates) = target_of(name, table[own], state[number], **settings)
        targets.append((Target(first, target.rows, target.state, step=3), rates))
    kernels.update_every_row(formula, addresses.to(device), grad.to(device), targets, new_check(device).record, None)
    torch.testing.assert_close((table, state), (expected, expected_state))


class PlainRowwiseAdagrad:
    def __init__(self, params, lr, weight_decay, maximize):
        (self.weight,), self.lr, self.weight_decay, self.sign = params, lr, weight_decay, -1 if maximize else 1
        self.sums = 0

    def step(self):
        g = self.sign * self.weight.grad + self.weight_decay * self.weight
        self.sums = self.sums + g.square().mean(1, keepdim=True)
        self.weight -= self.lr * g / (self.sums.sqrt() + 1e-3)


ADAM = {"betas": (0.9, 0.99), "eps": 1e-3}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "momentum": (torch.optim.SGD, {"momentum": 0.75}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.75, "nesterov": True}),
    "adagrad": (torch.optim.Adagrad, {"eps": 1e-3}),
    "rowwise_adagrad": (PlainRowwiseAdagrad, {}),
    "adam": (torch.optim.Adam, ADAM),
    "adamw": (torch.optim.AdamW, ADAM),
    "amsgrad": (torch.optim.Adam, {**ADAM, "amsgrad": True}),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


@each_optimizer
@each_shape
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.itemsize >= 4], ids=str)
@pytest.mark.parametrize(("weight_decay", "sign"), [(0, 1), (0.25, -1)])
def test_updates_are_the_optimizers_on_the_touched_rows(device, name, n, width, dtype, weight_decay, sign):
    table, rows = torch.randn(2 * n + 1, width).to(device, dtype), torch.randperm(2 * n + 1, device=device)[:n]
    state = [torch.zeros_like(table) for _ in range(3)]
    expected, touched = table.clone(), table[rows]
    kind, options = OPTIMIZERS[name]
    optimizer = kind([touched], lr=0.1, weight_decay=weight_decay, maximize=sign < 0, **options)
    for step, size in enumerate([1, 4, 1 / 64], start=1):
        grad = eighths(n, width, dtype=dtype, device=device) * size
        touched.grad = grad.clone()
        update(name, table, state, rows, grad, step=step, weight_decay=weight_decay, sign=sign)
        assert torch.equal(grad, touched.grad)
        optimizer.step()
    expected[rows] = touched
    torch.testing.assert_close(table, expected, **({"rtol": 1e-12, "atol": 1e-12} if dtype.itemsize == 8 else {}))


@each_optimizer
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.itemsize == 2], ids=str)
def test_half_precision_updates_are_computed_in_float32(device, name, dtype):
    table, grad = torch.randn(30, 20).to(device, dtype), torch.randn(12, 20).to(device, dtype)
    state = [torch.rand(30, 20).to(device, dtype) for _ in range(3)]
    rows = torch.randperm(30, device=device)[:12]
    expected = [tensor.to(torch.float32, copy=True) for tensor in (table, *state)]
    update(name, expected[0], expected[1:], rows, grad.float(), weight_decay=0.25)
    update(name, table, state, rows, grad, weight_decay=0.25)
    for found, exact in zip((table, *state), expected):
        torch.testing.assert_close(found, exact.to(found.dtype))


@each_optimizer
def test_one_update_gives_each_table_its_own_rates_and_passes_over_other_addresses(device, name):
    found, addresses = torch.rand(3, 4, 10, 5, device=device), torch.randperm(70, device=device)[:50] - 5
    before, expected, grad, targets = found.clone(), found.clone(), torch.randn(50, 5, device=device), []
    for number, first in enumerate([3, 13, 40]):
        settings = {"lr": 0.1 * (number + 1), "step": number + 1, "weight_decay": 0.25 * number}
        own = (first <= addresses) & (addresses < first + 10)
        update(name, expected[number, 0], expected[number, 1:], addresses[own] - first, grad[own], **settings)
        formula, target = target_of(name, found[number, 0], found[number, 1:], first, **settings)
        targets.append(target)
    kernels.update(formula, addresses, grad, targets, torch.ones(3, dtype=torch.int64, device=device))
    assert torch.equal(found, before)  # since something was reported
    kernels.update(formula, addresses, grad, targets, new_check(device).record)
    torch.testing.assert_close(found, expected)


@each_optimizer
def test_an_infinite_weight_stays_infinite_without_weight_decay(device, name):
    table = torch.full((1, 40), -torch.inf, device=device)
    state = [torch.zeros_like(table) for _ in range(3)]
    update(name, table, state, torch.tensor([0], device=device), torch.ones_like(table))
    assert table.isneginf().all()


def test_kernels_take_inference_tensors(device):
    with torch.inference_mode():
        source, ids = torch.randn(9, 64, device=device), torch.randint(9, (600,), device=device)
        inside = kernels.gather(source, ids)
    assert torch.equal(kernels.gather(source, ids).mul_(2), inside * 2)
    check_unique(ids, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but never touched")
def test_kernels_reach_elements_past_two_to_the_31(device):
    height, width = 2**25 + 8, 64
    if device == "cpu":
        memory = mmap.mmap(-1, height * width * 4, flags=mmap.MAP_SHARED)
        huge = torch.frombuffer(memory, dtype=torch.float32).view(height, width)
    elif torch.cuda.mem_get_info()[0] > 20 << 30:
        huge = torch.zeros(height, width, device=device)
    else:
        pytest.skip("needs 20 GB on the GPU")
    rows, near = torch.tensor([height - 1, 3, 2**25], device=device), torch.arange(3, device=device)
    values = eighths(3, width, dtype=torch.float32, device=device).abs() + 1
    huge[rows] = values
    assert torch.equal(kernels.gather(huge, rows), values)
    whole = (IdRange(1, height, 0, -1),)
    assert torch.equal(kernels.look_up(huge, rows, whole, new_check(device))[1], values)
    assert torch.equal(kernels.pool(huge, rows, Bags(1, None, None, False))[0][0], values.sum(0))

    out, far_apart = torch.empty_like(values), huge[:: 2**24]
    kernels.sum_rows(out, near, [Term(3, far_apart)])
    assert torch.equal(out, far_apart)

    for name in ("sgd", "adagrad", "rowwise_adagrad", "amsgrad"):
        # One huge tensor serves as the table and its state, each starting one row later than the last.
        shifted, small = [huge[shift : shift + height - 4] for shift in range(4)], torch.ones(4, 3, width).to(device)
        rows = torch.tensor([2**25 + 3, 2**24, 2**25 - 4], device=device)
        for tensor in shifted:
            tensor[rows] = 1
        state = [torch.ones(height, device=device)] if name == "rowwise_adagrad" else shifted[1:]
        update(name, shifted[0], state, rows, values)
        update(name, small[0], small[1:], near, values)
        assert torch.equal(shifted[0][rows], small[0])
