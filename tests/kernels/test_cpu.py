"""What the kernels need from the process around them: threads, forks, the disk cache and the choice of version."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import cpu, dispatch, reference, rounding
from lightning_sharedemb.kernels.arguments import Bags, Formula, IdRange, Rates, Rounding, Target, Term
from lightning_sharedemb.kernels.cpu import launch
from lightning_sharedemb.kernels.cpu.jit import jit
from tests.kernels.test_contracts import OPTIMIZERS, bags_of, choose, new_check, random_offsets, update, with_padding
from tests.support import scripts
from tests.support.models import IDS, Tiny
from tests.support.ranks import Ranks
from tests.support.scenario import quiet_trainer


@pytest.fixture(autouse=True)
def default_version(monkeypatch):
    choose(monkeypatch, "auto")


@pytest.fixture
def use_threads(monkeypatch):
    """Let even small inputs spread over a given number of threads, without changing torch's own."""
    monkeypatch.setattr(launch, "MIN_ELEMENTS_PER_THREAD", 16)
    return lambda threads: monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


def every_result():
    torch.manual_seed(0)
    table, grad, weights = torch.randn(2000, 37), torch.randn(9000, 37), torch.randn(9000)
    ids, offsets = (2000 ** torch.rand(9000)).long() - 1, random_offsets(9000, "cpu")
    ids = with_padding(ids)
    pooled, pooling = kernels.pool(table, ids, bags_of(offsets, weights))
    rows, sums = kernels.coalesce(ids.repeat(2), [Term(9000, grad, 0.3), Term(9000, grad[: len(pooled)], 0.3, pooling)])
    order = rows.argsort()[1:]  # without the hole
    rows, sums = rows[order], sums[order]
    results = [kernels.gather(table, ids), pooled, rows, sums]
    results.append(kernels.squared_norms(ids.repeat(3), grad.repeat(3, 1), (0, 50)))
    for name in OPTIMIZERS:
        tensors = torch.rand(4, 2000, 37)
        update(name, tensors[0], tensors[1:], rows, sums, weight_decay=0.1)
        results.append(tensors)
    return results


@pytest.mark.parametrize("threads", [2, 3, 100])
def test_results_do_not_depend_on_the_number_of_threads(use_threads, threads):
    use_threads(1)
    expected = every_result()
    use_threads(threads)
    assert all(map(torch.equal, every_result(), expected))


@pytest.mark.parametrize("storage", rounding.STORAGE_DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_rounding_does_not_depend_on_threads_or_chunks(use_threads, storage, threads):
    use_threads(threads)
    table, grad, rows = torch.ones(9000, 19, dtype=storage), torch.randn(9000, 19), torch.randperm(9000)
    targets, keys = [(Target(0, table, ()), Rates(1.0))], rows * 7
    kernels.update(Formula.SGD, rows, grad, targets, new_check("cpu").record, Rounding((5,), (0,), 1, keys))
    assert torch.equal(table[rows], rounding.round_rows(1 - grad, keys, 5, storage))


@pytest.mark.parametrize("storage", rounding.STORAGE_DTYPES, ids=str)
def test_numba_serves_16_bit_rows(monkeypatch, storage):
    for name in ("look_up", "gather_into", "pool", "update"):
        monkeypatch.delattr(reference, name)
    table, ids, check = torch.ones(4, 3, dtype=storage), torch.arange(4), new_check("cpu")
    kernels.gather(table, ids)
    for dtype in (torch.float32, torch.float64):
        _, rows = kernels.look_up(table, ids, (IdRange(1, 4, 0, -1),), check, dtype)
        kernels.pool(table, ids, Bags(2, None, None, True), dtype)
        targets = [(Target(0, table, (rows.square(),)), Rates(0.1))]
        kernels.update(Formula.ADAGRAD, ids, rows, targets, check.record, Rounding((5,), (0,), 1))


def test_numba_agrees_with_the_reference(monkeypatch):
    found = every_result()
    choose(monkeypatch, "reference")
    expected = every_result()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)  # Hundreds of float32 terms per frequent id.


@pytest.mark.parametrize(("threads", "elements", "parts"), [(1, 1 << 30, 1), (3, 1 << 30, 3), (8, 1000, 1)])
def test_threads_stay_within_torchs_limit_and_skip_small_work(monkeypatch, threads, elements, parts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    calls = []
    launch.launch(lambda part, parts, *_: calls.append((part, parts)), elements, (torch.zeros(1),), ())
    assert sorted(calls) == [(part, parts) for part in range(parts)]


def test_callers_on_several_threads_do_not_mix(use_threads):
    use_threads(2)
    table = torch.randn(500, 64)

    def looks_up_correctly(seed):
        ids = torch.randint(500, (1000 + seed,), generator=torch.Generator().manual_seed(seed))
        rows, inverse, counts = kernels.unique(ids, 1)
        return torch.equal(kernels.gather(kernels.gather(table, rows[: counts[0]]), inverse), table[ids])

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(looks_up_correctly, range(100)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_threads_work_after_a_fork(use_threads):
    use_threads(3)
    table, ids = torch.randn(50, 8), torch.arange(50)
    kernels.gather(table, ids)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(kernels.gather(table, ids).tolist() != table.tolist()), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


AFTER_THE_MAIN_THREAD = """
import threading, torch
from lightning_sharedemb import kernels
torch.set_num_threads(2)
def copy():
    out = kernels.gather(torch.ones(1, 64), torch.zeros(1 << 14, dtype=torch.int64))
    print(int(out.sum()))
copy()
threading.Thread(target=lambda: (threading.main_thread().join(), copy())).start()
"""


def test_kernels_work_in_a_thread_that_outlives_the_main_one():
    assert scripts.run("-c", AFTER_THE_MAIN_THREAD).split() == [str(1 << 20)] * 2


def test_a_tensor_that_would_be_misread_is_refused():
    table, ids = torch.randn(8, 8), torch.arange(8)
    for source, index in [(table.T, ids), (table, ids.int()), (table, ids[::2]), (table.to("meta"), ids)]:
        with pytest.raises(TypeError, match="contiguous"):
            kernels.gather(source, index)


def test_whole_numbers_as_settings_compile_nothing_new():
    table, rows, compiled = torch.ones(2, 2), torch.arange(2), []
    for rates in (Rates(0.5, 0.0, 1.0), Rates(1, 0, -1)):
        kernels.update(Formula.SGD, rows, torch.ones(2, 2), [(Target(0, table, ()), rates)], new_check("cpu").record)
        compiled.append(len(cpu.updates._update.signatures))
    assert compiled[0] == compiled[1] and (table == 1.5).all()


def test_the_version_follows_the_dtype_the_device_and_the_variable(monkeypatch):
    assert dispatch.backend(torch.zeros(1)) is dispatch.backend(torch.zeros(1).double()) is cpu
    assert dispatch.backend(torch.zeros(1).half()) is dispatch.backend(torch.zeros(1, device="meta")) is reference
    assert dispatch.backend(torch.arange(1), torch.zeros(1).half()) is reference
    choose(monkeypatch, "triton")
    assert dispatch.backend(torch.zeros(1)) is cpu
    choose(monkeypatch, "reference")
    assert dispatch.backend(torch.zeros(1)) is reference
    choose(monkeypatch, "fast")
    with pytest.raises(ValueError, match=r"LIGHTNING_SHAREDEMB_KERNELS is 'fast'.*auto, reference, triton"):
        kernels.unique(torch.arange(3), 1)


def chosen_in_runs():
    found = []
    for version in ("reference", ""):
        os.environ[dispatch.VARIABLE] = version
        quiet_trainer().fit(Tiny(), IDS)
        found.append(dispatch.backend(torch.zeros(1)).__name__)
    return found


def test_each_run_reads_the_environment_variable():
    with Ranks(1) as own:
        assert own.run(chosen_in_runs) == [[reference.__name__, cpu.__name__]]


def test_cuda_without_triton_takes_the_reference_unless_triton_was_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    uncached = dispatch._choose.__wrapped__
    assert uncached("auto", torch.device("cuda"), torch.float32) is reference
    with pytest.raises(ImportError, match="Triton is not installed"):
        uncached("triton", torch.device("cuda"), torch.float32)


LOOKUP = """
import sys, torch
from lightning_sharedemb import kernels
assert kernels.__file__.startswith(sys.argv[1]) and "numba" not in sys.modules and "triton" not in sys.modules
assert kernels.gather(torch.eye(2), torch.tensor([1])).tolist() == [[0, 1]]
"""


@pytest.mark.parametrize("writable", [True, False], ids=["cached", "read-only"])
def test_an_install_caches_its_kernels_only_where_it_can(tmp_path, writable):
    package, home = tmp_path / "lightning_sharedemb", tmp_path / "home"
    for name in ("base", "kernels"):
        source = Path(kernels.__file__).parents[1] / name
        shutil.copytree(source, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    if not writable:
        # Permissions don't stop root, but nobody can make a folder where a file is.
        home.touch()
        (package / "kernels" / "cpu" / "__pycache__").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    command = [sys.executable, "-c", LOOKUP, str(tmp_path)]
    subprocess.run(command, cwd=tmp_path, env={**environment, "HOME": str(home)}, check=True, timeout=120)
    assert any(tmp_path.rglob("rows._gather-*.nbc")) == writable


WITH_A_FILE_LIMIT = """
import resource, sys, numba, torch
numba.config.reload_config()
for name in [name for name in sys.modules if name.startswith("lightning_sharedemb.kernels")]:
    del sys.modules[name]
import lightning_sharedemb.kernels as kernels
from lightning_sharedemb.kernels.cpu import rows
if len(sys.argv) > 1:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
assert kernels.gather(torch.eye(2), torch.tensor([1])).tolist() == [[0, 1]]
print(len(rows._gather.stats.cache_hits))
"""


def gather_is_loaded_from(cache, *most_bytes):
    """Import the kernels anew and gather, with files of `most_bytes`. Say whether the kernel came from the cache."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
    return scripts.run("-c", WITH_A_FILE_LIMIT, *most_bytes, env=environment).strip() == "1"


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize("most_bytes", [0, 4096], ids=["no room", "room for the index"])
def test_kernels_run_when_the_cache_is_full(tmp_path, most_bytes):
    assert not gather_is_loaded_from(tmp_path, most_bytes)
    assert not any(tmp_path.rglob("*.nbi"))  # It would name a file that holds an older kernel, or nothing.


def test_half_written_cache_files_are_replaced(tmp_path):
    assert not gather_is_loaded_from(tmp_path)
    for pattern, size in [("rows._gather-*.nbi", 0), ("jit.*.nbc", 100)]:
        damaged = list(tmp_path.rglob(pattern))
        assert damaged
        for path in damaged:
            os.truncate(path, size)
    assert not gather_is_loaded_from(tmp_path)
    assert gather_is_loaded_from(tmp_path)


def test_a_cache_file_that_holds_another_signatures_code_is_not_used(tmp_path, monkeypatch):
    """Two ranks that compile different signatures at once may give their files the same number."""

    def halve(value):
        return value / 2

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first = jit(halve)
    assert (first(3), first(2.5)) == (1.5, 1.25)
    of_integers, of_floats = sorted(tmp_path.rglob("*.nbc"))
    shutil.copy(of_integers, of_floats)
    second = jit(halve)
    assert (second(2.5), second(3)) == (1.25, 1.5)
    assert len(second.stats.cache_hits) == 1
