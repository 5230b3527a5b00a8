"""What the fork server does once, so that no rank has to. It starts no thread, and leaves CUDA alone."""

import atexit
import gc
from functools import cache
from importlib.metadata import entry_points

import pytest  # noqa: F401
import torch
import torch._dynamo.backends.common
import torch._inductor.compile_fx
import torch.distributed.optim
from lightning.fabric.utilities import registry

import tests.support.models  # noqa: F401
from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import dispatch
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Check, Formula, IdRange, Rates, Target, Term


def load_the_usual_kernels():
    table, ids, check = torch.ones(4, 4), torch.arange(4), Check(torch.zeros(3, dtype=torch.int64), 1)
    ranges = (IdRange(4, 4, 0, -1),)
    kernels.look_up(table, ids, ranges, check)
    kernels.unique(kernels.locate(ids, ranges, check), 2)
    kernels.gather(table, ids)
    kernels.pool(table, ids, Bags(4, kernels.bound_bags(ids, ids, (BagRange(0, 4, 0, 4, 0, 4),), check), None, True))
    kernels.sum_rows(torch.empty_like(table), ids, [Term(4, table)])
    addresses, sums = kernels.coalesce(ids, [Term(4, table)])
    kernels.check_finite(kernels.squared_norms(addresses, sums, (0, 2)), check)
    kernels.update(Formula.SGD, ids, sums, [(Target(0, table, ()), Rates(0.1, 0.0, 1.0))], check.record)
    kernels.average(list(table))
    dispatch.chosen.cache_clear()


torch.set_num_threads(1)
load_the_usual_kernels()
registry.entry_points = cache(entry_points)  # Each Trainer would read the metadata of every installed package.
registry.entry_points(group="lightning.pytorch.callbacks_factory")
gc.freeze()  # A collection in a rank would otherwise visit, and so copy, every page of these imports.
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
