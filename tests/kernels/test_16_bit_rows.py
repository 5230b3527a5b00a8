"""Rows that are stored in 16 bits while all else is wider, in every version of the kernels.

`test_triton.py` runs this file again under Triton's interpreter.
"""

import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Bags, Formula, IdRange, Rates, Rounding, Target
from lightning_sharedemb.kernels.rounding import STORAGE_DTYPES, round_rows, salt
from tests.kernels.test_contracts import (
    INTERPRETED,
    ON_GPU,
    bags_of,
    choose,
    device,  # noqa: F401 - a fixture
    each_optimizer,
    each_shape,
    eighths,
    new_check,
    random_offsets,
    target_of,
    update,
    with_padding,
)

# ruff: noqa: F811 - the tests' argument `device` is the fixture

pytestmark = [pytest.mark.sweep] if INTERPRETED else []
WIDE = [torch.float32] if INTERPRETED else [torch.float32, torch.float64]
OTHERS = [] if INTERPRETED else list(STORAGE_DTYPES)
each_storage = pytest.mark.parametrize("storage", STORAGE_DTYPES, ids=str)
each_wide = pytest.mark.parametrize("dtype", WIDE, ids=str)
each_dtype = pytest.mark.parametrize("dtype", WIDE + OTHERS, ids=str)
SALT = salt(1, 2)


def every_value(storage):
    return torch.arange(2**16).to(torch.int16).view(storage)


def same_bits(found, expected):
    """Zeros of two signs differ, and NaNs don't."""
    found, expected = found.cpu(), expected.cpu()
    same = (found == expected) & (found.signbit() == expected.signbit()) | (found.isnan() & expected.isnan())
    return found.dtype == expected.dtype and found.shape == expected.shape and bool(same.all())


def subtract(table, grad, rounding, addresses=None, firsts=(0,)):
    """SGD with a rate of 1, whose arithmetic is the same in every version. The table is cut into targets."""
    addresses = torch.arange(len(grad), device=grad.device) if addresses is None else addresses
    targets = [(Target(first, rows, ()), Rates(1.0)) for first, rows in zip(firsts, table.tensor_split(firsts[1:]))]
    kernels.update(Formula.SGD, addresses, grad, targets, new_check(grad.device).record, rounding)


@each_storage
@each_wide
def test_every_bit_pattern_widens_as_torchs_cast_does(device, storage, dtype):
    source, ids = every_value(storage).view(32, -1).to(device), torch.arange(32, device=device)
    expected, whole = source.cpu().to(dtype), (IdRange(1, 32, 0, -1),)
    assert same_bits(kernels.gather(source, ids, dtype=dtype), expected)
    assert same_bits(kernels.look_up(source, ids, whole, new_check(device), dtype)[1], expected)
    assert same_bits(kernels.pool(source, ids, Bags(32, None, None, False), dtype)[0] + 0, expected + 0)
    assert torch.equal(kernels.gather(source, ids).view(torch.int16), source.view(torch.int16))


@each_storage
@each_dtype
@each_shape
def test_gather_and_look_up_convert_16_bit_rows_as_torch_does(device, storage, dtype, n, width):
    source, ids = torch.randn(50, width).to(device, storage), torch.randint(50, (n,), device=device)
    addresses, rows = kernels.look_up(source, ids, (IdRange(1, 50, 0, 4),), new_check(device), dtype)
    assert torch.equal(addresses, with_padding(ids))
    for out in (rows, kernels.gather(source, addresses, dtype=dtype), kernels.gather(source, ids * 3 + 2, 3, dtype)):
        assert same_bits(out, source[ids].to(dtype)) and out._base is None


@each_storage
@each_dtype
@each_shape
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
def test_pool_is_that_of_a_wide_table(device, storage, dtype, n, width, kind):
    """The sums are exact in float32, but not in 16 bits."""
    source = eighths(50, width, dtype=storage, device=device) * 2 ** torch.randint(8, (50, 1), device=device)
    index, weights = with_padding(torch.randint(9, (n,), device=device)), None
    if kind == "weighted":
        weights = eighths(n, dtype=dtype, device=device)
    bags = bags_of(random_offsets(n, device), weights, kind == "mean")
    (out, pooling), (expected, wide_pooling) = (
        kernels.pool(source, index, bags, dtype),
        kernels.pool(source.to(dtype), index, bags),
    )
    torch.testing.assert_close(out, expected, **({"rtol": 0, "atol": 0} if dtype in WIDE else {}))
    assert out._base is None
    assert all(same_bits(found[index >= 0], wanted[index >= 0]) for found, wanted in zip(pooling, wide_pooling))


@each_storage
@each_wide
def test_a_value_that_is_representable_stays(device, storage, dtype):
    table = every_value(storage).view(32, -1).to(device)
    subtract(table, torch.zeros_like(table, dtype=dtype), Rounding((SALT,), (0,), 1))
    assert same_bits(table, every_value(storage).view(32, -1))


@each_storage
@each_wide
@pytest.mark.parametrize("width", [1, 37, 1100])
def test_any_value_is_stored_as_round_rows_gives_it(device, storage, dtype, width):
    values = torch.randint(-(2**31), 2**31, (8800 // width * width,), dtype=torch.int32).view(torch.float32)
    values[1::2] = torch.randn(len(values) // 2) * 2.0 ** torch.randint(-30, 18, (len(values) // 2,))
    values[:4] = torch.tensor([-1, 2**31 - 1, 0x7F800001, 0x7F7FFFFF], dtype=torch.int32).view(torch.float32)
    values[4:10] = torch.tensor([torch.inf, -torch.inf, 2.0**16, -1e9, 65520, 2.0**-14 - 2.0**-38])
    values = values.view(-1, width).to(dtype) * (1 + 2**-30)
    table = torch.zeros_like(values, dtype=storage, device=device)
    subtract(table, -values.to(device), Rounding((SALT,), (2**40,), 3))
    assert same_bits(table, round_rows(values, 2**40 + 3 * torch.arange(len(values)), SALT, storage))
    assert torch.equal(table.isnan().cpu(), values.isnan())
    assert table.flatten()[4:6].tolist() == [torch.inf, -torch.inf]


@each_storage
@each_wide
def test_a_finite_value_beyond_the_range_stops_at_its_end_and_is_reported(device, storage, dtype):
    largest, overflow = torch.finfo(storage).max, torch.full((1,), -1, device=device)
    values = torch.ones(3, 37, dtype=dtype, device=device)
    values[0, :4] = torch.tensor([largest, -largest, torch.inf, torch.nan])
    expected = values.to(storage)
    for reported in (-1, 2):
        table = torch.zeros_like(expected)
        subtract(table, -values, Rounding((SALT,), (0,), 1, overflow=overflow))
        assert same_bits(table, expected) and overflow.item() == reported
        values[2, 3], values[2, 36] = largest * (1 + 2**-20), torch.finfo(dtype).min
        expected[2, 3], expected[2, 36] = largest, -largest


@each_storage
@each_wide
@each_optimizer
@each_shape
def test_an_update_is_that_of_a_wide_table_and_then_rounded(device, storage, dtype, name, n, width):
    table = (torch.rand(2 * n + 1, width) + 1).to(device, storage)
    rows, grad = torch.randperm(len(table), device=device)[:n], eighths(n, width, dtype=dtype, device=device)
    state = torch.rand(3, *table.shape, dtype=dtype, device=device) + 1
    wide_table, wide_state, settings = table.to(dtype), state.clone(), {"lr": 1 / 16, "weight_decay": 0.25, "sign": -1}
    update(name, wide_table, wide_state, rows, grad, **settings)
    by_reference = table.clone()
    for version, tensors in [(reference, (by_reference, state.clone())), (kernels, (table, state))]:
        formula, target = target_of(name, *tensors, **settings)
        version.update(formula, rows, grad, [target], new_check(device).record, Rounding((SALT,), (1,), 2), None)

    torch.testing.assert_close(state, wide_state)
    if device == "cpu":  # A GPU's compiler may fuse other operations in each variant.
        assert same_bits(table, round_rows(wide_table, 1 + 2 * torch.arange(len(table)), SALT, storage))
    places = (table.view(torch.int16) - by_reference.view(torch.int16)).abs()
    assert places.max() <= (0 if name == "sgd" else 1)  # Only SGD's arithmetic is exact here.
    assert places.count_nonzero() <= 1 + places.numel() // 1000


@pytest.mark.skipif(INTERPRETED, reason="the reference serves it")
@each_storage
@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_state_may_have_16_bits(device, storage, dtype):
    table, state = torch.ones(4, 20, dtype=storage, device=device), torch.full((4, 20), 7, dtype=dtype, device=device)
    rows, grad = torch.arange(4, device=device), torch.full((4, 20), 3.0, device=device)
    targets = [(Target(0, table, (state,)), Rates(2**-12))]
    kernels.update(Formula.ADAGRAD, rows, grad, targets, new_check(device).record, Rounding((SALT,), (0,), 1))
    assert (state == 16).all() and same_bits(table, round_rows(1 - grad * 2**-14, rows, SALT, storage))


@each_storage
def test_rounding_does_not_depend_on_the_layout(device, storage):
    """Two tables of 12 rows, as one group on each of 1 or 3 ranks, and then found by their keys."""
    first, grad = torch.randn(2, 12, 20).to(device, storage), torch.randn(2, 12, 20, device=device)
    salts, ids = (SALT, -SALT), torch.arange(12, device=device)
    expected = torch.stack([round_rows(first[t] - grad[t], ids, salts[t], storage) for t in range(2)])
    for ranks, rank in [(1, 0), (3, 0), (3, 2)]:
        shards = slice(rank, None, ranks), slice((rank + 1) % ranks, None, ranks)
        store, own_grad, wanted = (torch.cat([x[0, shards[0]], x[1, shards[1]]]) for x in (first, grad, expected))
        order, rounding = torch.randperm(len(store), device=device), Rounding(salts, (rank, (rank + 1) % ranks), ranks)
        subtract(store, own_grad[order], rounding, order, (0, 12 // ranks))
        assert same_bits(store, wanted)

    keys, places = torch.randperm(12, device=device), torch.randperm(12, device=device)
    store = torch.empty_like(first[0]).index_copy_(0, places, first[0, keys])
    subtract(store, grad[0, keys], Rounding((SALT,), (77,), 5, keys), places)
    assert same_bits(store[places], expected[0, keys])


@each_storage
def test_any_int64_is_a_key_and_holes_keep_their_place(device, storage):
    table, grad = torch.zeros(4, 40, dtype=storage, device=device), torch.randn(6, 40, device=device)
    addresses = torch.tensor([-1, 2, 0, 9, 3, 1], device=device)
    keys = torch.tensor([5, -(2**63), 2**63 - 1, 6, -1, 2**32], device=device)
    subtract(table, grad, Rounding((-(2**63),), (0,), 1, keys), addresses)
    assert same_bits(table, round_rows(-grad, keys, -(2**63), storage)[[2, 5, 1, 4]])


@each_storage
@pytest.mark.parametrize("gpu", [pytest.param("cuda", marks=ON_GPU)])
def test_a_gpu_reaches_rows_in_host_memory(monkeypatch, gpu, storage):
    choose(monkeypatch, "triton")
    first, grad, ids = torch.randn(64, 64).to(storage), torch.randn(64, 64), torch.arange(64)
    table = buffers.allocate_pages(first.shape, storage).copy_(first)
    with buffers.pinned(table):
        assert same_bits(kernels.gather(table, ids.to(gpu), dtype=torch.float32), first.float())
        subtract(table, grad.to(gpu), Rounding((SALT,), (0,), 1))
        torch.cuda.synchronize()
    assert same_bits(table, round_rows(first - grad, ids, SALT, storage))
