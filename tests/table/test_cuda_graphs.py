"""Lookups under `torch.compile(mode="reduce-overhead")`, which replays CUDA graphs.

A replay runs no Python, and a graph's results last only until the next forward. Without a GPU, two stand-ins do the
same: one on the graphs of AOTAutograd, and one on the parts into which inductor cuts them.
"""

import operator
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import cudagraph_trees, scheduler, utils
from torch.utils._pytree import tree_leaves

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.table import compiled
from tests.support.models import IDS, Tiny, by_hand, plain
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.sweeps import SOAK


class Pool:
    """The memory that the graphs have written since the last forward began."""

    def __init__(self):
        self.storages = []
        self.is_replaying = False

    def replay(self, function, *arguments):
        given = {each.untyped_storage() for each in tree_leaves(arguments) if torch.is_tensor(each)}
        with patched(self, is_replaying=True):
            result = function(*arguments)
        self.storages += {each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)} - given
        return result

    def take_back(self):
        while self.storages:
            self.storages.pop().fill_(0xFF)


def on_aot_graphs(pool):
    class Replaying(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is operator.getitem or utils.is_cudagraph_unsafe_fx_node(self.node):
                return target(*args, **kwargs)
            return pool.replay(lambda *args: target(*args, **kwargs), *args)

        def run_node(self, node):
            self.node = node
            return super().run_node(node)

    # A lasting interpreter would hold its results, and autograd would then copy the gradients among them.
    return aot_autograd(fw_compiler=lambda graph, _: lambda *inputs: Replaying(graph).run(*inputs))


@contextmanager
def compiler(way, pool):
    """It gives the options for `torch.compile`."""
    if way == "cuda":
        yield {"mode": "reduce-overhead"}
        assert torch_compat.replays_cuda_graphs(torch.device("cuda", 0))
        return

    def outside_graphs(function):
        return lambda *arguments: pytest.fail("A replay would skip it.") if pool.is_replaying else function(*arguments)

    with ExitStack() as stack:
        stack.enter_context(patched(torch_compat, replays_cuda_graphs=lambda _: True))
        stack.enter_context(patched(compiled, read=outside_graphs(compiled.read)))
        stack.enter_context(patched(compiled.backward, send=outside_graphs(compiled.backward.send)))
        if way == "aot":
            yield {"backend": on_aot_graphs(pool)}
            return
        stack.enter_context(patched(scheduler.BaseSchedulerNode, is_gpu=lambda _: True))
        utils.set_customized_partition_wrappers(lambda part, _: lambda inputs: pool.replay(part, inputs))
        stack.callback(utils.set_customized_partition_wrappers, None)
        yield {"options": {"fx_graph_cache": False}}


def two_lookups(model, ids):
    return (model.head(model.embed(ids) * model.embed(ids.flip(0)).sin()) - 1).square().mean()


def fit_in_graphs(way, is_automatic, **options):
    """Each step has two batches. A graph is warmed up, then recorded, and then replayed."""

    def step(self, ids, index):
        assert self.embed.weight.table.anchor.grad is None  # On a GPU, adding to it would raise.
        pool.take_back()
        loss = loss_of(self, ids)
        if is_automatic:
            return loss
        self.manual_backward(loss / 2)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    torch.compiler.reset()
    pool, model = Pool(), Tiny(training_step=step)
    model.automatic_optimization = is_automatic
    with compiler(way, pool) as settings:
        loss_of = torch.compile(two_lookups, fullgraph=True, **settings)
        quiet_trainer(max_epochs=3, accumulate_grad_batches=1 + is_automatic, **options).fit(model, IDS)
    torch.compiler.reset()
    return model.weights()


def check_graphs(ranks, way, is_automatic, **options):
    expected = by_hand([IDS.batches[:2], IDS.batches[2:]] * 3, Tiny(plain(), loss=two_lookups))
    assert_same(ranks.run(fit_in_graphs, way, is_automatic, seconds=240, **options), expected)


@pytest.mark.parametrize(("size", "is_automatic"), [(1, True), (2, False)])
@pytest.mark.parametrize("way", ["aot", pytest.param("inductor", marks=pytest.mark.sweep)][: 1 + SOAK])
def test_lookups_and_accumulated_gradients_outlast_the_replay_of_graphs(ranks, way, size, is_automatic):
    check_graphs(ranks(size), way, is_automatic, devices=size, strategy={"transport": "collective"})


def test_graphs_are_noticed_on_the_device_that_has_them():
    devices = torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)
    assert not any(map(torch_compat.replays_cuda_graphs, devices))
    with patched(cudagraph_trees.get_container(1), tree_manager=object()):
        assert list(map(torch_compat.replays_cuda_graphs, devices)) == [False, False, True]
