"""The Triton kernels without a GPU: interpreted, and compiled for sm_80 and sm_90. With one: at full size."""

import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import dispatch, reference
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Formula, IdRange, Rounding, Term
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples
from tests.kernels.pretended_driver import pretended_driver
from tests.kernels.test_contracts import (
    DTYPES,
    ON_GPU,
    OPTIMIZERS,
    bags_of,
    check_unique,
    choose,
    eighths,
    new_check,
    random_offsets,
    target_of,
    update,
    with_padding,
)
from tests.kernels.test_stores import call_the_stores
from tests.support.sweeps import SOAK

triton = pytest.importorskip("triton")


@pytest.mark.sweep
def test_kernels_and_whole_steps_pass_their_tests_under_the_interpreter():
    # Triton reads the variable when it is imported, so this takes a new process.
    files = (
        "interpreted_steps.py",
        "test_contracts.py",
        "test_16_bit_rows.py",
        "test_softmax.py",
        "test_stores.py",
        "interpreted_trials.py",
    )
    tests = [Path(__file__).with_name(file) for file in files]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def call_every_kernel(table, ids, check):
    ranges, bag_ranges = (IdRange(2, 4, 0, -1), IdRange(4, 4, 0, 1)), (BagRange(0, 4, 0, 4, 0, 4),)
    kernels.look_up(table, ids, ranges, check)
    kernels.unique(kernels.locate(ids, ranges, check), 3)
    kernels.gather(table, ids)
    kernels.pool(table, ids, Bags(2, None, None, True))
    bounds = kernels.bound_bags(ids, ids, bag_ranges, check)
    _, pooling = kernels.pool(table, ids, Bags(4, bounds, table[:, 0].contiguous(), False))
    terms = [Term(2, table[:2]), Term(2, table, 0.5, pooling)]
    kernels.sum_rows(torch.empty_like(table, dtype=torch.float32), ids, terms)
    addresses, sums = kernels.coalesce(ids, terms)
    kernels.check_finite(kernels.squared_norms(addresses, sums, (0, 2)), check)
    kernels.check_sums(addresses, sums, (0, 2), check)
    kernels.squared_norms(None, table)
    for name in OPTIMIZERS:
        update(name, table, [table] * 3, ids, table)
    kernels.update_every_row(Formula.SGD, ids, sums, [target_of("sgd", table, ())[1]], check.record, None)


def call_every_converting_kernel(table, ids, check):
    wide = table.float()
    kernels.look_up(table, ids, (IdRange(1, 4, 0, -1),), check, torch.float32)
    kernels.gather(table, ids, 1, torch.float32)
    kernels.pool(table, ids, Bags(2, None, wide[:, 0].contiguous(), False), torch.float32)
    for name in OPTIMIZERS:
        formula, target = target_of(name, table, [wide] * 3)
        rounding = Rounding((-5,), (1,), 2, ids if name == "adamw" else None, ids[:1].clone())
        kernels.update(formula, ids, wide, [target], check.record, rounding)


def call_the_softmax(table, ids):
    samples = Samples(table, ids, table[:, 0])
    top = kernels.summarize(table, samples, with_rows=True).top
    kernels.add_gradients(table, samples, LogitGradient(top, top, top, top), table.float().clone(), top.clone())


@pytest.fixture
def compiling(monkeypatch):
    """Triton compiles for `compiling.capability`, and its launches are only noted."""
    from lightning_sharedemb.kernels import cuda

    monkeypatch.setattr(dispatch, "_choose", lambda *_: cuda)
    with pretended_driver() as driver:
        yield driver


@pytest.mark.parametrize(
    ("call", "count", "dtype", "width", "capability"),
    [
        (call_every_kernel, 11, torch.float32, 64, 90),
        (call_every_kernel, 11, torch.bfloat16, 1100, 80),
        (call_every_converting_kernel, 4, torch.bfloat16, 64, 80),
        (call_every_converting_kernel, 4, torch.float16, 1100, 90),
        (call_the_stores, 11, torch.float32, 64, 90),
        (call_the_stores, 11, torch.bfloat16, 3, 80),
    ],
    ids=["float32", "bfloat16", "stored in bfloat16", "stored in float16", "stores", "stores in bfloat16"],
)
def test_every_kernel_compiles(compiling, call, count, dtype, width, capability):
    for compiling.capability in (80, 90) if SOAK else (capability,):
        call(torch.zeros(4, width, dtype=dtype), torch.arange(4), new_check("cpu"))
    assert len({each.binary.name for each in compiling.launches}) == count
    for each in compiling.launches:
        assert each.binary.asm["cubin"]
        assert ".approx" not in each.binary.asm["ptx"] and "div.full" not in each.binary.asm["ptx"]


def test_a_direct_launch_is_the_one_that_triton_would_make(compiling):
    """Whatever was launched before: with counts of 1 and of 16, and with memory that is not aligned."""
    from lightning_sharedemb.kernels.cuda.launch import Kernel

    def by_triton(kernel, programs, device, args, warps, stages):
        kernel.source[(programs,)](*args, num_warps=warps, num_stages=stages)

    memory, ids = torch.zeros(4000), torch.arange(50)
    calls = []
    for n, shift, dtype in [(16, 0, torch.float32), (1, 0, torch.float32), (33, 1, torch.float32), (5, 0, torch.half)]:
        source, out = memory.to(dtype)[shift:][: 50 * 64].view(50, 64), torch.empty(n, 64, dtype=dtype)
        calls.append((out, source, ids[n % 2 :][:n]))
    for how in (nullcontext(), patched(Kernel, run=by_triton)):
        with how:
            for arguments in calls:
                kernels.gather_into(*arguments)
    assert compiling.launches[:4] == compiling.launches[4:]
    assert len({each.binary for each in compiling.launches}) == 3


@pytest.mark.parametrize(
    ("dtype", "width", "capability"),
    [
        (torch.bfloat16, 64, 90),
        (torch.float16, 256, 80),
        (torch.float32, 20, 80),
        (torch.bfloat16, 2048, 90),
        *(
            []
            if not SOAK
            else [(dtype, width, 90) for dtype in DTYPES if dtype.itemsize < 8 for width in (3, 100, 128, 256)]
        ),
    ],
    ids=str,
)
def test_the_softmax_compiles_and_fits_the_shared_memory(compiling, dtype, width, capability):
    for compiling.capability in (80, 90) if SOAK else (capability,):
        call_the_softmax(torch.zeros(4, width, dtype=dtype), torch.arange(4))
    names = {each.binary.name for each in compiling.launches}
    assert names == ({"_attend", "_attend_back"} if width * dtype.itemsize <= 512 else {"_soften", "_soften_back"})


def test_a_triton_that_cannot_launch_gives_way_to_the_reference(monkeypatch):
    from lightning_sharedemb.kernels import cuda

    monkeypatch.setattr(cuda, "address_of", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="division by zero.*slower torch ops"):
        assert not dispatch.triton_works.__wrapped__(torch.device("cpu"))


@pytest.fixture(params=[pytest.param("cuda", marks=ON_GPU)])
def gpu(request, monkeypatch):
    choose(monkeypatch, "triton")
    torch.manual_seed(0)
    return request.param


@pytest.mark.hardware
@pytest.mark.parametrize("owners", [1, 3])
@pytest.mark.parametrize("zipf", [False, True])
def test_a_million_ids_race_for_slots_and_rows(gpu, owners, zipf):
    n, limit = 1_000_003, 2_000_000
    for _ in range(5):
        draws = torch.rand(n, device=gpu, dtype=torch.float64)
        ids = (limit**draws if zipf else limit * draws).long()
        check_unique(ids := with_padding(ids), owners)
    source, offsets = torch.zeros(limit, 64, device=gpu), random_offsets(n, gpu)
    for rows, pooling in [(n, None), (len(offsets) - 1, kernels.pool(source, ids, bags_of(offsets))[1])]:
        terms = [Term(n, eighths(rows, 64, dtype=torch.float32, device=gpu), 0.5, pooling)]
        found, expected = source.clone(), source.clone()
        reference.sum_rows(expected, ids, terms)
        kernels.sum_rows(found, ids, terms)
        assert torch.equal(found, expected)
        addresses, sums = kernels.coalesce(ids, terms)
        assert torch.equal(addresses[addresses >= 0].sort().values, ids[ids >= 0].unique())
        assert torch.equal(sums[addresses >= 0], expected[addresses[addresses >= 0]])


@pytest.mark.hardware
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("count", "width"), [(100_000, 64), (10_000, 1100)])
def test_updates_of_many_rows_agree_with_the_reference(gpu, monkeypatch, name, count, width):
    found = torch.rand(4, count, width, device=gpu)
    expected, rows = found.clone(), torch.randperm(count, device=gpu)[: count * 3 // 5 + 1]
    grad = torch.randn(len(rows), width, device=gpu)
    update(name, found[0], found[1:], rows, grad, weight_decay=0.25)
    choose(monkeypatch, "reference")
    update(name, expected[0], expected[1:], rows, grad, weight_decay=0.25)
    torch.testing.assert_close(found, expected)


def test_deterministic_mode_repeats_every_bit(gpu):
    ids, grad = torch.randint(1000, (200_000,), device=gpu), torch.randn(200_000, 64, device=gpu)

    def step():
        found, inverse, counts = kernels.unique(ids, 2)
        sums = grad.new_empty(int(counts.sum()), 64)
        kernels.sum_rows(sums, inverse, [Term(len(ids), grad, 0.5)])
        addresses, sums = kernels.coalesce(
            torch.cat([found[: len(sums)], ids]), [Term(len(sums), sums), Term(len(ids), grad)]
        )
        return addresses.tolist(), sums.tolist(), kernels.squared_norms(addresses, sums, (0, 300)).tolist()

    torch.use_deterministic_algorithms(True)
    try:
        assert step() == step() == step()
    finally:
        torch.use_deterministic_algorithms(False)


def test_no_kernel_makes_the_host_wait(gpu):
    table, ids, check = torch.ones(4, 64, device=gpu), torch.arange(4, device=gpu), new_check(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        call_every_kernel(table, ids, check)
        call_every_converting_kernel(table.bfloat16(), ids, check)
        call_every_converting_kernel(table.half(), ids, check)
        call_the_softmax(table, ids)
        call_the_softmax(table.repeat(1, 5).half(), ids)
        kernels.keep_best(table[:, :2].contiguous(), ids.repeat(2).view(4, 2), table.T.contiguous(), 0)
        with pytest.raises(RuntimeError, match="synchronizing"):
            check.record.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("width", [64, pytest.param(300, marks=pytest.mark.hardware)])
def test_every_variant_passes_its_trial_by_default(gpu, monkeypatch, width):
    choose(monkeypatch, "auto")
    table, ids, check = torch.ones(4, width, device=gpu), torch.arange(4, device=gpu), new_check(gpu)
    assert dispatch.backend(table).__name__.endswith("cuda.tried")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A Triton kernel failed")
        call_every_kernel(table, ids, check)
        call_every_converting_kernel(table.bfloat16(), ids, check)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            call_the_softmax(table.to(dtype), ids)
        with buffers.pinned(on_host := buffers.allocate_pages(table.shape, torch.float16).fill_(1)):
            assert kernels.gather(on_host, ids, dtype=torch.float32).eq(1).all()
            update("sgd", on_host, (), ids, table)
            torch.cuda.synchronize()
