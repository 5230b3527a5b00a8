import pytest
import torch

from tests.support.ranks import Ranks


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
