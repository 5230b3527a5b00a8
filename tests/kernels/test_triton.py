"""The Triton kernels without a GPU: run by the interpreter, and compiled for an H100. With one: at full size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import dispatch, reference
from tests.kernels.test_contracts import ON_GPU, OPTIMIZERS, check_distinct, choose, eighths, random_offsets, update

triton = pytest.importorskip("triton")


def test_the_interpreter_passes_the_kernel_tests():
    # Triton reads the variable when it is imported, so this takes a new process.
    tests = Path(__file__).with_name("test_contracts.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--noconftest", "-p", "no:cacheprovider", str(tests)]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 1100)], ids=str)
def test_every_kernel_compiles_for_sm_90(monkeypatch, dtype, width):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lightning_sharedemb.kernels import cuda

    names = {torch.int64: "*i64", torch.float32: "*fp32", torch.float64: "*fp64", torch.bfloat16: "*bf16"}
    compiled = set()

    def compile_instead(kernel, items, per_program, *args, warps=4):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, args, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = parameter.annotation_type or names[value.dtype]
        source = ASTSource(kernel, signature, constants)
        binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
        assert binary.asm["cubin"]
        assert ".approx" not in binary.asm["ptx"] and "div.full" not in binary.asm["ptx"]
        compiled.add(kernel.__name__)

    for module in (cuda.ids, cuda.rows, cuda.updates):
        monkeypatch.setattr(module, "launch", compile_instead)
    monkeypatch.setattr(dispatch, "_choose", lambda *_: cuda)

    table, ids, offsets = torch.zeros(4, width, dtype=dtype), torch.arange(4), torch.arange(5)
    weights, mean = (None, False) if dtype == torch.float32 else (torch.ones(4, dtype=dtype), True)
    kernels.distinct(ids, 3 if mean else 1, 4)
    kernels.pool(table, ids, offsets, weights, mean)
    kernels.sum_rows(table.float(), ids, table, 1.0)
    kernels.sum_rows(table.float(), ids, table, 1.0, offsets, weights, mean)
    kernels.squared_norm(table)
    for name in OPTIMIZERS:
        update(name, table, [table] * 3, ids, table)
    assert len(compiled) == 10


@pytest.fixture(params=[pytest.param("cuda", marks=ON_GPU)])
def gpu(request, monkeypatch):
    choose(monkeypatch, "triton")
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("owners", [1, 3])
@pytest.mark.parametrize("zipf", [False, True])
def test_a_million_ids_race_for_slots_and_rows(gpu, owners, zipf):
    n, limit = 1_000_003, 2_000_000
    for _ in range(5):
        draws = torch.rand(n, device=gpu, dtype=torch.float64)
        ids = (limit**draws if zipf else limit * draws).long()
        check_distinct(ids, owners, limit, skip=2)
    rows, inverse, _ = kernels.distinct(ids, owners, limit, skip=2)
    for offsets in (None, random_offsets(n, gpu)):
        grad = eighths(n if offsets is None else len(offsets) - 1, 64, dtype=torch.float32, device=gpu)
        found, expected = grad.new_empty(2, len(rows), 64)
        kernels.sum_rows(found, inverse, grad, 0.5, offsets)
        reference.sum_rows(expected, inverse, grad, 0.5, offsets)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("width", [64, 1100])
def test_updates_of_many_rows(gpu, monkeypatch, name, width):
    found = torch.rand(4, 100_000, width, device=gpu)
    expected, rows = found.clone(), torch.randperm(100_000, device=gpu)[:60_001]
    grad = torch.randn(len(rows), width, device=gpu)
    update(name, found[0], found[1:], rows, grad, weight_decay=0.25)
    choose(monkeypatch, "reference")
    update(name, expected[0], expected[1:], rows, grad, weight_decay=0.25)
    torch.testing.assert_close(found, expected)


def test_deterministic_mode_repeats_every_bit(gpu):
    ids, grad = torch.randint(1000, (200_000,), device=gpu), torch.randn(200_000, 64, device=gpu)

    def step():
        rows, inverse, _ = kernels.distinct(ids, 1, 1000)
        sums = grad.new_empty(len(rows), 64)
        kernels.sum_rows(sums, inverse, grad, 0.5)
        rows, sums = kernels.merge([(rows, sums), (rows[::2].clone(), sums[::2] / 3), (rows, sums / 7)], 1000)
        return rows.tolist(), sums.tolist(), kernels.squared_norm(sums).item()

    torch.use_deterministic_algorithms(True)
    try:
        assert step() == step() == step()
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_host_waits_only_for_counts(gpu):
    table, ids = torch.randn(100, 64, device=gpu), torch.arange(100, device=gpu)
    offsets, state = torch.arange(101, device=gpu), [torch.ones_like(table) for _ in range(3)]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            kernels.out_of_range(ids, 100)
            kernels.distinct(ids, 3, 100, skip=1)
            kernels.merge([(ids, table), (ids, table)], 100)
            kernels.merge([(ids, table)], 100)
            kernels.positions(ids, 2, 50)
            kernels.gather(table, ids)
            kernels.pool(table, ids, offsets, None, True)
            kernels.sum_rows(state[0], ids, table, 1.0)
            kernels.sum_rows(state[0], ids, table, 1.0, offsets, None, True)
            kernels.squared_norm(table)
            for name in OPTIMIZERS:
                update(name, table, state, ids, table.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(wait.message) for wait in waits) == 3
