"""The reference against plain torch, and every faster version against the reference.

The `device` fixture runs each test on the numba kernels and, on a GPU, on the Triton ones. `test_triton.py`
runs this file again under Triton's interpreter.
"""

import mmap
import os
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import dispatch, reference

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
    VERSIONS = [pytest.param(("triton", "cpu"), id="interpreter")]
    DTYPES = [torch.float32, torch.float16]  # The interpreter does not round to bfloat16 as a GPU does.
    SHAPES = [(0, 4), (9, 5), (2, 1100)]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_shape = pytest.mark.parametrize(("n", "width"), SHAPES)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On tensors this small, torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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
def test_average(count, n, dtype):
    vectors = torch.randn(count, n + 2, generator=torch.Generator().manual_seed(n)).to(dtype)
    expected = vectors.clone()
    expected[:, 1:-1] = vectors[:, 1:-1].double().mean(0)
    kernels.average(list(vectors[:, 1:-1]))
    torch.testing.assert_close(vectors, expected)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("value", [-1, 0])
def test_gradients_whose_memory_does_not_hold_their_values(start, value):
    grad = (torch._neg_view(torch.ones(8, 20)) if value else torch._efficientzerotensor(8, 20))[start : start + 5]
    kernels.stream(copy := torch.full((5, 20), 7.0), grad)
    kernels.sum_rows(sums := torch.full((5, 20), 7.0), torch.arange(5), grad, 1.0)
    assert copy.tolist() == sums.tolist() == [[value] * 20] * 5


def test_stream_is_seen_by_tracers_and_forward_differentiation():
    def copied(source):
        kernels.stream(out := torch.empty(40), source)
        return out

    assert make_fx(copied)(torch.ones(40))(torch.full((40,), 2.0)).tolist() == [2] * 40
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(40), torch.full((40,), 3.0))
        assert forward_ad.unpack_dual(copied(dual)).tangent.tolist() == [3] * 40


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def eighths(*shape, dtype, device):
    """Small multiples of 1/8, whose sums and products are exact in any order."""
    return (torch.randint(-8, 9, shape) / 8).to(device, dtype)


def random_offsets(n, device):
    """Bags of uneven length, with empty ones at the start, the end and most likely between."""
    cuts = torch.randint(n + 1, (n // 4,)).sort().values
    return torch.cat([torch.tensor([0, 0]), cuts, torch.tensor([n, n])]).to(device)


def plain_pool(source, index, offsets, weights, mean):
    rows = source[index] if weights is None else source[index] * weights[:, None]
    bags = rows.split(offsets.diff().tolist())
    return torch.stack([bag.sum(0) / (max(len(bag), 1) if mean else 1) for bag in bags])


def test_out_of_range(device):
    ids = torch.randint(50, (1000,), device=device)
    assert kernels.out_of_range(ids, 50) is None
    assert kernels.out_of_range(ids[:0], 0) is None
    for place, bad in [(0, 50), (999, -1), (500, 2**63 - 1), (7, -(2**63)), (3, 2**32)]:
        broken = ids.clone()
        broken[place] = bad
        assert kernels.out_of_range(broken, 50) == bad


@pytest.mark.parametrize("owners", [1, 2, 3, 7])
@pytest.mark.parametrize("n", [0, 500])
def test_positions(device, owners, n):
    ids = torch.randint(2**40, (n,), device=device)
    assert torch.equal(kernels.positions(ids, owners, 2**41), ids % owners * 2**41 + ids // owners)


def check_distinct(ids, owners, limit, skip):
    rows, inverse, counts = kernels.distinct(ids, owners, limit, skip)
    assert len(counts) == owners and all(type(count) is int for count in counts)
    assert rows.dtype == inverse.dtype == torch.int64 and rows.is_contiguous()
    found = rows * owners + torch.arange(owners).repeat_interleave(torch.tensor(counts)).to(ids.device)
    kept = ids != (-1 if skip is None else skip)
    assert torch.equal(found.sort().values, ids[kept].unique())
    assert torch.equal(found[inverse[kept]], ids[kept])
    assert (inverse[~kept] == -1).all()


@pytest.mark.parametrize("owners", [1, 2, 5])
@pytest.mark.parametrize(("n", "limit"), [(0, 5), (1, 1), (40, 3), (520, 400), (300, 2**45)])
def test_distinct(device, owners, n, limit):
    ids = torch.randint(limit, (n,), device=device)
    for skip in [None, 0, *ids[:1].tolist()]:
        check_distinct(ids, owners, limit, skip)


def test_distinct_of_ids_that_share_their_low_bits(device):
    check_distinct(torch.arange(512, device=device).repeat(2) << 32, 2, 2**41, None)


@each_dtype
@each_shape
def test_gather(device, dtype, n, width):
    source, index = torch.randn(50, width).to(device, dtype), torch.randint(50, (n,), device=device)
    out = kernels.gather(source, index)
    assert out.dtype == dtype and torch.equal(out, source[index])
    assert out._base is None


@each_dtype
@each_shape
@pytest.mark.parametrize(("weighted", "mean"), [(False, False), (False, True), (True, False), (True, True)])
def test_pool(device, dtype, n, width, weighted, mean):
    source, index = eighths(50, width, dtype=dtype, device=device), torch.randint(50, (n,), device=device)
    offsets = random_offsets(n, device)
    weights = eighths(n, 2, dtype=dtype, device=device)[:, 0] if weighted else None
    out = kernels.pool(source, index, offsets, weights, mean)
    torch.testing.assert_close(out, plain_pool(source.double(), index, offsets, weights, mean).to(dtype))
    assert out._base is None


def test_pool_is_embedding_bag(device):
    source, index = torch.randn(50, 9, device=device), torch.randint(50, (200,), device=device)
    offsets = random_offsets(200, device)
    for mode in ("sum", "mean"):
        expected = functional.embedding_bag(index, source, offsets, mode=mode, include_last_offset=True)
        torch.testing.assert_close(kernels.pool(source, index, offsets, None, mode == "mean"), expected)
    assert kernels.pool(source, index[:0], offsets[:1], None, True).shape == (0, 9)
    assert not kernels.pool(source[:0], index[:0], offsets[:2], None, True).any()


@each_dtype
@each_shape
@pytest.mark.parametrize("kind", ["plain", "sum", "mean", "weighted"])
def test_sum_rows_is_the_backward_of_a_lookup(device, dtype, n, width, kind):
    rows, inverse, _ = reference.distinct(torch.randint(30, (n,), device=device), 2, 30, skip=4)
    offsets = None if kind == "plain" else random_offsets(n, device)
    weights = eighths(n, dtype=dtype, device=device) if kind == "weighted" else None
    source = torch.zeros(len(rows) + 1, width, dtype=torch.float64, device=device, requires_grad=True)
    looked_up = source[inverse] if kind == "plain" else plain_pool(source, inverse, offsets, weights, kind == "mean")
    grad = eighths(*looked_up.shape, dtype=dtype, device=device)
    looked_up.backward(grad.double() * 0.25)

    memory = torch.full((len(rows) + 2, width), torch.nan, dtype=wide(dtype), device=device)
    kernels.sum_rows(memory[1:-1], inverse, grad, 0.25, offsets, weights, kind == "mean")
    torch.testing.assert_close(memory[1:-1], source.grad[:-1].to(wide(dtype)))
    assert memory[0].isnan().all() and memory[-1].isnan().all()


def test_sum_rows_reads_any_strides(device):
    inverse, base = torch.arange(40, device=device) % 7, eighths(40, 40, dtype=torch.float32, device=device)
    slices = [base[:, 3:11], base[:, :16:2], base[:8].T, torch.complex(base, base).conj().imag[:, :8]]
    expanded = [part.expand(40, 8) for part in (base[0, 0], base[0, :8], base[:, :1])]
    for grad in slices + expanded:
        out = base.new_empty(7, 8)
        kernels.sum_rows(out, inverse, grad, 1)
        assert torch.equal(out, torch.zeros_like(out).index_add_(0, inverse, grad))


def test_sum_rows_reads_the_lazy_zeros_of_autograd(device):
    leaf, out = torch.randn(5, 8, device=device, requires_grad=True), torch.ones(5, 8, device=device)
    looked_up = leaf * 1
    looked_up.register_hook(lambda grad: kernels.sum_rows(out, torch.arange(5, device=device), grad, 1.0))
    looked_up.sgn().sum().backward()
    assert not out.any()


def test_sum_rows_ignores_skipped_gradients_that_are_not_finite(device):
    out, grad = torch.empty(1, 2, device=device), torch.tensor([[torch.inf, torch.nan], [1, 2]], device=device)
    kernels.sum_rows(out, torch.tensor([-1, 0], device=device), grad, 1.0)
    assert out.tolist() == [[1, 2]]


@each_dtype
@pytest.mark.parametrize("sizes", [[0], [9], [0, 0], [0, 20], [40, 0, 25, 50]], ids=str)
def test_merge(device, dtype, sizes):
    pieces = [(torch.randperm(50, device=device)[:n], eighths(n, 6, dtype=dtype, device=device)) for n in sizes]
    expected = torch.zeros(50, 6, dtype=dtype, device=device)
    for rows, values in pieces:
        expected[rows] += values
    touched = torch.cat([rows for rows, _ in pieces]).unique()
    rows, values = kernels.merge(pieces, 50)
    for piece in pieces:
        piece[0].fill_(-1), piece[1].fill_(torch.nan)
    assert torch.equal(rows.sort().values, touched)
    assert values.dtype == dtype and torch.equal(values, expected[rows])


@each_dtype
@pytest.mark.parametrize("n", [0, 1, 4500])
def test_squared_norm(device, dtype, n):
    values = torch.randn(n, 63).to(device, dtype)
    torch.testing.assert_close(kernels.squared_norm(values), values.double().square().sum(), rtol=1e-10, atol=0)


def test_squared_norm_is_finite_only_if_the_values_are(device):
    assert kernels.squared_norm(torch.full((9, 33), 3e38, device=device)).isfinite()
    for bad in (torch.inf, -torch.inf, torch.nan):
        for place in (0, 150, -1):
            values = torch.ones(9, 33, device=device)
            values.view(-1)[place] = bad
            assert not kernels.squared_norm(values).isfinite()


def update(name, table, state, rows, grad, *, step=1, weight_decay=0.0, sign=1):
    """Step `table` with the kernel that stands for the optimizer `name`. `state` holds three tensors like it."""
    shared = {"weight_decay": weight_decay, "sign": sign}
    if name == "sgd":
        kernels.sgd(table, rows, grad, lr=0.1, **shared)
    elif name == "adagrad":
        kernels.adagrad(table, state[0], rows, grad, lr=0.1, eps=1e-3, **shared)
    elif name == "rowwise_adagrad":
        kernels.rowwise_adagrad(table, state[0].view(-1)[: len(table)], rows, grad, lr=0.1, eps=1e-3, **shared)
    else:
        root = (1 - 0.99**step) ** 0.5
        settings = {"step_size": 0.1 * root / (1 - 0.9**step), "eps": 1e-3 * root, "shrink": 1, **shared}
        if name == "adamw":
            settings.update(weight_decay=0, shrink=1 - 0.1 * weight_decay)
        peak = state[2] if name == "amsgrad" else None
        kernels.adam(table, state[0], state[1], peak, rows, grad, beta1=0.9, beta2=0.99, **settings)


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
@pytest.mark.parametrize("wide_state", [False, True])
def test_half_precision_updates_are_computed_in_float32(device, name, dtype, wide_state):
    table, grad = torch.randn(30, 20).to(device, dtype), torch.randn(12, 20).to(device, dtype)
    state = [torch.rand(30, 20).to(device, torch.float32 if wide_state else dtype) for _ in range(3)]
    rows = torch.randperm(30, device=device)[:12]
    expected = [tensor.to(torch.float32, copy=True) for tensor in (table, *state)]
    update(name, expected[0], expected[1:], rows, grad.float(), weight_decay=0.25)
    update(name, table, state, rows, grad, weight_decay=0.25)
    for found, exact in zip((table, *state), expected):
        torch.testing.assert_close(found, exact.to(found.dtype))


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
    check_distinct(ids, 2, 9, None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but never touched")
def test_offsets_past_two_to_the_31(device):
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
    assert torch.equal(kernels.pool(huge, rows, near[:2] * 3, None, False)[0], values.sum(0))

    out, far_apart = torch.empty_like(values), huge[:: 2**24]
    kernels.sum_rows(out, near, far_apart, 1.0)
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
