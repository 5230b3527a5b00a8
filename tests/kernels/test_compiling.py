"""A first run compiles each kernel once, and says so once."""

import io
import os
import sys

import numba
import pytest
import torch
from filelock import FileLock

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import compiling, dispatch
from lightning_sharedemb.kernels.cpu.jit import jit
from tests.kernels.pretended_driver import pretended_driver
from tests.support import scripts
from tests.support.logs import lightning_logging_to

NOTICE = "Compiling the embedding kernels"
FIRST_RUN = """
import os, sys, numba, torch
from lightning.pytorch.utilities import rank_zero_only
from numba.core import event
numba.config.reload_config()
for name in [name for name in sys.modules if name.startswith("lightning_sharedemb.kernels")]:
    del sys.modules[name]
import lightning_sharedemb.kernels as kernels
children = []
for rank_zero_only.rank in (3, 2, 1, 0):
    if rank_zero_only.rank == 0 or not (child := os.fork()):
        break
    children.append(child)
with event.install_recorder("numba:compile") as recorder:
    assert kernels.gather(torch.eye(2), torch.tensor([1])).tolist() == [[0, 1]]
for _, each in recorder.buffer:
    function = each.data["dispatcher"].py_func
    if each.is_start and function.__module__.startswith("lightning_sharedemb"):
        os.write(1, f"compiled {function.__name__}{each.data['args']}\\n".encode())
assert rank_zero_only.rank or not any(os.waitpid(child, 0)[1] for child in children)
"""


def four_processes_gather(cache):
    with scripts.Forked("-c", FIRST_RUN, env={**os.environ, "NUMBA_CACHE_DIR": str(cache)}) as process:
        printed = "".join(process.communicate(120))
    assert process.returncode == 0, printed
    return [line for line in printed.splitlines() if line.startswith("compiled")], printed.count(NOTICE)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_four_ranks_compile_each_kernel_once_and_a_later_run_is_silent(tmp_path):
    compiled, notices = four_processes_gather(tmp_path)
    assert len(compiled) == len(set(compiled)) > 1 and notices == 1
    assert four_processes_gather(tmp_path) == ([], 0)


def test_a_process_that_keeps_its_turn_only_delays_the_others(tmp_path, monkeypatch):
    def halve(value):
        return value / 2

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(numba.TypingError):
        jit(halve)("text")
    (path,) = tmp_path.rglob("*.lock")
    with FileLock(path, timeout=0):  # The failure has ended its turn.
        assert jit(halve)(3) == 1.5


def test_triton_says_so_only_when_it_compiles(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from lightning_sharedemb.kernels import cuda

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "_choose", lambda *_: cuda)
    for expected in 1, 0:
        compiling.announce.cache_clear()
        with pretended_driver(), lightning_logging_to(printed := io.StringIO()):
            kernels.gather(torch.eye(4), torch.arange(4))
        assert printed.getvalue().count(NOTICE) == expected
