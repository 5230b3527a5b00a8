"""The kernels of the output layer and of the search, against all logits at once in float64.

`test_triton.py` runs this file again under Triton's interpreter.
"""

import random

import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import ranking, softmax
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples
from tests.kernels.test_contracts import INTERPRETED, ON_GPU, device, eighths  # noqa: F401 - `device` is a fixture

# ruff: noqa: F811 - the tests' argument `device` is the fixture

pytestmark = [pytest.mark.sweep] if INTERPRETED else []
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
narrow_and_wide = pytest.mark.parametrize("width", [8, 260])


@pytest.fixture(autouse=True)
def exact_sums():
    """By default cuBLAS may round the partial sums of a long product to bfloat16, as it does for `F.linear`."""
    found = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    yield
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = found


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks, the last of which is not full."""
    monkeypatch.setattr(softmax, "_CPU_BLOCK_ELEMENTS", 1 << 12)
    if INTERPRETED or torch.cuda.is_available():
        from lightning_sharedemb.kernels.cuda import attention, logits

        monkeypatch.setattr(attention, "block_rows", lambda width: 530)
        monkeypatch.setattr(logits, "_BLOCK_ROWS", 256)


def both_passes(rows, samples, factors):
    summary = kernels.summarize(rows, samples, with_rows=True)
    of_rows, of_bias = torch.ones(rows.shape, device=rows.device), torch.ones(len(rows), device=factors.device)
    kernels.add_gradients(rows, samples, LogitGradient(summary.top, *factors), of_rows, of_bias)
    return {**summary._asdict(), "of_rows": of_rows - 1, "of_bias": of_bias - 1}


def at_once(rows, samples, factors):
    dtype = samples.hidden.dtype
    hidden, targets, bias = (each.cpu().double() for each in samples)
    rows, (of_mass, of_target, of_all) = rows.cpu().to(dtype).double(), factors.cpu().double()
    logits = (hidden @ rows.T + (bias[: len(rows)] if len(bias) else 0)).to(dtype).double()
    is_target, top = targets[:, None] == torch.arange(len(rows)), logits.amax(1)
    masses = (logits - top[:, None]).exp().masked_fill(is_target, 0)
    grads = masses * of_mass[:, None] + is_target * of_target[:, None] + of_all[:, None]
    summary = (
        top,
        masses.sum(1),
        masses @ rows,
        logits.where(is_target, 0).sum(1),
        is_target.double() @ rows,
        rows.sum(0),
    )
    return {**dict(zip(softmax.Summary._fields, summary)), "of_rows": grads.T @ hidden, "of_bias": grads.sum(0)}


def draw_factors(n, device):
    """As in a real loss, what label smoothing gives every row is small beside the rest."""
    factors = eighths(3, n, dtype=torch.float32, device=device)
    factors[2] /= 32
    return factors


def check(rows, samples, factors, tolerance=None):
    found, tolerance = both_passes(rows, samples, factors), tolerance or TOLERANCES[samples.hidden.dtype]
    for name, expected in at_once(rows, samples, factors).items():
        assert (found[name].cpu() - expected).norm() <= tolerance * expected.norm(), name


@pytest.mark.sweep
@each_dtype
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("n", "count", "width"), [(1, 1, 1), (131, 1100, 20), (5, 90, 128), (9, 70, 250), (7, 600, 1100)]
)
def test_both_passes_give_what_all_logits_give(device, small_blocks, dtype, has_bias, n, count, width):
    """The rows are a shard among others, in float32. Some targets are elsewhere, and a bias rules out a whole block."""
    rows = eighths(2 * count, width, dtype=torch.float32, device=device)[1::2]
    hidden = eighths(width, n, dtype=dtype, device=device).T * 2.0 ** (2 - width.bit_length() // 2)
    targets = torch.randint(count // 2, count, (n,), device=device)
    targets[1::3] = -1
    bias = eighths((count + 1) * has_bias, dtype=dtype, device=device)
    bias[: count // 2] = -torch.inf
    check(rows, Samples(hidden, targets, bias), draw_factors(n, device))


@narrow_and_wide
@pytest.mark.parametrize("size", [1e4, 1e30])
def test_the_top_row_of_very_large_logits_gets_all_of_the_gradient(device, small_blocks, width, size):
    rows, hidden = torch.randn(600, width, device=device), torch.randn(6, width, device=device) * size
    factors = torch.tensor([[1.0], [-1], [0]], device=device).expand(3, 6).contiguous()
    samples = Samples(hidden, (hidden @ rows.T).argmax(1).roll(1).masked_fill(hidden[:, 0] > 0, -1), rows[:0, 0])
    check(rows, samples, factors, 1e-4)


@narrow_and_wide
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_the_parts_of_a_frequent_targets_gradient_cancel_before_they_are_rounded(device, width, dtype, smoothing):
    """Four equal rows are the target in turn, but for one more sample. Either part alone overflows float16."""
    hidden, rows = torch.full((201, width), 15, dtype=dtype, device=device), torch.zeros(4, width, device=device)
    samples, grad = Samples(hidden, torch.arange(201, device=device) % 4, hidden[0, :0]), hidden[:, 0].float() * 0 + 512
    factors = grad / 4, grad * (smoothing - 3 / 4), grad[: 201 * bool(smoothing)] * -smoothing / 4
    of_rows = torch.zeros_like(rows, dtype=dtype)
    kernels.add_gradients(rows, samples, LogitGradient(grad * 0, *factors), of_rows, None)
    assert of_rows[:, -1].tolist() == [share * 15 * 128 * (1 - smoothing) for share in (-3, 1, 1, 1)]


@narrow_and_wide
def test_many_tiny_masses_add_up_in_float16(device, width):
    rows, hidden = torch.zeros(700, width, device=device), torch.zeros(1, width, dtype=torch.float16, device=device)
    rows[0, 0], rows[:, 1], hidden[0, 0] = 19, 200, 1
    samples = Samples(hidden, torch.zeros(1, dtype=torch.int64, device=device), hidden[0, :0])
    found = kernels.summarize(rows, samples, with_rows=True).rest_rows[0, 1]
    assert float(found) == pytest.approx(699 * 200 * torch.e**-19, rel=2e-3)


@narrow_and_wide
@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_only_its_sample(device, width, dtype, value):
    rows, hidden = torch.ones(40, width, device=device), torch.zeros(3, width, dtype=dtype, device=device)
    hidden[1, 2] = value
    summary = kernels.summarize(rows, Samples(hidden, torch.full((3,), -1, device=device), hidden[0, :0]), False)
    assert summary.rest.isnan().tolist() == [False, True, False] and summary.rest[0] == 40


@narrow_and_wide
@pytest.mark.parametrize(("n", "count"), [(0, 5), (5, 0)])
def test_no_samples_or_no_rows_give_nothing(device, width, n, count):
    rows, hidden = torch.ones(count, width, device=device), torch.ones(n, width, device=device)
    samples = Samples(hidden, torch.full((n,), -1, device=device), torch.ones(6, device=device))
    found = both_passes(rows, samples, torch.ones(3, n, device=device))
    assert not any(found[name].any() for name in ("rest", "rest_rows", "target_logits", "of_rows", "of_bias"))


@pytest.mark.hardware
@pytest.mark.parametrize("gpu", [pytest.param("cuda", marks=ON_GPU)])
@each_dtype
@pytest.mark.parametrize(("n", "count", "width"), [(300, 600_011, 64), (4099, 20_011, 256), (777, 20_011, 2048)])
def test_both_passes_hold_at_full_size(gpu, dtype, n, count, width):
    rows, hidden = (eighths(size, width, dtype=dtype, device=gpu) for size in (count, n))
    samples = Samples(hidden * 2.0 ** (2 - width.bit_length() // 2), torch.randint(count, (n,), device=gpu), rows[:, 0])
    check(rows, samples, draw_factors(n, gpu))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_the_best_scores_by_runs_are_those_of_a_stable_sort(place):
    for seed in range(60):
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        k, count, queries = draw.choice([1, 3, 40]), draw.choice([40, 41, 700]), draw.choice([1, 5])
        scores = torch.randint(draw.choice([2, 9, 9999]), (count, queries), generator=generator).float().to(place)
        scores[::7] = -torch.inf
        best = scores.new_full((queries, k), -torch.inf)
        found, step = torch.zeros_like(best, dtype=torch.int64), draw.choice([3, 100, 700])
        for first in range(0, count, step):
            ranking.keep_best(best, found, scores[first : first + step], first)
        expected, rows = (each[:, :k] for each in scores.T.sort(descending=True, stable=True))
        assert torch.equal(best, expected) and torch.equal(found[best.isfinite()], rows[best.isfinite()]), seed
