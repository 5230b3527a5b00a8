import gc
import os

import pytest
import torch

from tests.support import gpu_layouts, sweeps
from tests.support.ranks import Ranks, settle
from tests.support.scenario import PATHS


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` gives n running ranks, which tests share."""
    pools = {}

    def get(size, hosts=1):
        if (size, hosts) not in pools or not pools[size, hosts].alive:
            if (size, hosts) in pools:
                pools[size, hosts].close()
            pools[size, hosts] = Ranks(size, hosts)
        return pools[size, hosts]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["shared_memory", "collective"])
def transport(request):
    return request.param


@pytest.fixture(params=PATHS)
def path_settings(request):
    """Each transport with and without `like_nccl`, as keywords for a `Case`."""
    return PATHS[request.param]


def pytest_addoption(parser):
    parser.addoption("--part", nargs=2, type=int, help="run only the part NUMBER of COUNT, which start at 1")


def pytest_configure():
    os.environ["OMP_NUM_THREADS"] = "1"
    settle()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = sweeps.left_out(items)
    if part := config.getoption("--part"):
        left_out |= set(items) - set(gpu_layouts.part_of(items, *part))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown(item):
    """The jobs of `make test-gpu` share one GPU, so none may keep what a large test has used."""
    if item.get_closest_marker("hardware"):
        torch.cuda.empty_cache()
