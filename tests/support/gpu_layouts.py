"""The ways in which the tests put ranks and tables on GPUs."""

import pytest
import torch

from tests.support.ranks import Ranks
from tests.support.scenario import Case

LAYOUTS = {
    "one rank": (Case(1), "triton"),
    "one rank with torch ops": (Case(1), "reference"),
    "a table in host memory": (Case(1, "shared_memory"), "triton"),
    "three ranks on one table in host memory": (Case(3, like_nccl=True), "triton"),
    "two ranks on gloo": (Case(2, "collective"), "triton"),
    "two ranks on NCCL": (Case(2, hosts=2), "triton"),
    "three ranks on NCCL": (Case(3, hosts=3, like_nccl=True), "triton"),
    "two ranks on the second and third GPU": (Case(2, gpus=(1, 2)), "triton"),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    """NCCL takes several ranks on one GPU if each poses as a host of its own."""
    case, kernels = LAYOUTS[request.param]
    if max(case.gpus) >= torch.cuda.device_count():
        pytest.skip("needs more GPUs")

    def environment(rank, host, local):
        variables = {"LIGHTNING_SHAREDEMB_KERNELS": kernels}
        if case.size > 1:
            variables |= {"LOCAL_RANK": local, "NODE_RANK": host}
        return variables | {"NCCL_HOSTID": f"host{host}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}

    with Ranks(case.size, case.hosts, environment) as ranks:
        yield ranks, case


@pytest.fixture(scope="module")
def alone():
    with Ranks(1) as ranks:
        yield ranks


def on_gpu(case):
    strategy = {"processes_per_device": case.size // case.hosts // len(case.gpus), "transport": case.transport}
    return {"strategy": strategy, "accelerator": "cuda", "devices": list(case.gpus), "num_nodes": case.hosts}


def uses_nccl(case):
    return case.size == case.hosts * len(case.gpus) > 1


def part_of(items, number, count):
    """A layout's tests share its ranks, so they stay together. The other tests are dealt to the parts that are left."""
    free = range(len(LAYOUTS), count) or range(count)
    for place, item in enumerate(items):
        name = item.callspec.params.get("layout") if hasattr(item, "callspec") else None
        if (list(LAYOUTS).index(name) % count if name in LAYOUTS else free[place % len(free)]) == number - 1:
            yield item
