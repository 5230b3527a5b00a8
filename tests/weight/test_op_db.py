"""torch's own samples of its operators give the same with a sharded tensor in the place of each 2-D input."""

import random
import re
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import lightning_sharedemb
from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.weight.views import matrix
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, quiet_trainer
from tests.support.sweeps import SOAK

# With small blocks, results are deferred and writes go block by block, as they do for a large table.
LAYOUTS = [("shared_memory", 4), ("collective", 4), *([("collective", 1 << 20)] if SOAK else [])]
UNDEFINED = {"empty_like", "new_empty", "new_empty_strided", "empty", "empty_strided", "empty_permuted"}
ALWAYS = re.compile("index|embedding")
"""The operators for which rows are picked, which `make test` always samples."""
REMEDY = re.compile(r"[.\n] ?(Use|Pass|Make|Write|Clone|Assign|Give|Leave) ")


@cache
def samples():
    """Each is an operator, its arguments as a flat list, and the place of a 2-D one."""
    from torch.testing._internal.common_methods_invocations import op_db  # which takes seconds and sets global flags

    draw, found = random.Random(0), []
    for op in op_db:
        dtype = next((each for each in (torch.float64, torch.float32) if op.supports_dtype(each, "cpu")), None)
        if dtype is None or op.name in UNDEFINED or not (SOAK or ALWAYS.search(op.name) or draw.random() < 0.05):
            continue
        own = []
        for sample in op.sample_inputs("cpu", dtype):
            leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
            own += [(op, leaves, spec, place) for place, leaf in enumerate(leaves) if could_be_a_table(leaf)]
        found += own if SOAK else draw.sample(own, min(len(own), 2))
    return found


def could_be_a_table(value):
    is_matrix = isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dim() == 2
    return is_matrix and value.is_floating_point() and value.numel() > 0


def call(function, leaves, spec, place, tensor):
    copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), leaves)
    args, kwargs = tree_unflatten([*copies[:place], tensor, *copies[place + 1 :]], spec)
    torch.manual_seed(0)
    return function(*args, **kwargs)


def settled(result):
    def values(tensor):
        tensor = tensor.detach()
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.to_dense())

    return tree_map_only(torch.Tensor, values, tree_flatten(result)[0])


def loss_of(result):
    outputs = [each for each in tree_flatten(result)[0] if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each.to_dense() for each in outputs]
    return sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in outputs)


class Sweep(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.faults, self.counts = False, [], Counter()
        kinds = dict.fromkeys((leaves[place].shape, leaves[place].dtype) for _, leaves, _, place in samples())
        self.by_kind = {(shape, dtype): SharedEmbedding(*shape, dtype=dtype, sparse=False) for shape, dtype in kinds}
        self.tables = nn.ModuleList(self.by_kind.values())

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())

    def holding(self, role, values):
        """A sharded tensor with those values, and a function that reads them again from where they belong."""
        table = self.by_kind[values.shape, values.dtype]
        weight, state = table.weight, self.optimizers().optimizer.state
        weight.grad = None
        if role == "gradient":
            weight.data.zero_()
            self.manual_backward((table(torch.arange(len(values))) * values).sum())
            return weight.grad, lambda: weight.grad
        if role == "state":
            return state[weight]["sum"].copy_(values), lambda: state[weight]["sum"]
        weight.data.copy_(values)
        return weight, table.full_tensor

    def outcome(self, use, sample, tensor, read, backward):
        op, *arguments = sample
        if use == "gradient":
            result = call(op, *arguments, tensor)
            backward(loss_of(result))
            return settled([result, tensor.grad])
        with torch.no_grad():
            return settled([call(op if use == "read" else op.inplace_variant, *arguments, tensor), read()])

    def compare(self, role, use, sample):
        op, leaves, _, place = sample
        values = leaves[place].detach().clone(memory_format=torch.contiguous_format)
        if role == "gradient" and not values.isfinite().all():  # which an exchange refuses
            return "not run"
        plain = nn.Parameter(values.clone()) if role == "weight" else values.clone()
        try:
            expected = self.outcome(use, sample, plain, lambda: plain, torch.Tensor.backward)
        except Exception:
            return "not run"
        if use == "gradient" and not (expected[-1] is not None and expected[-1].isfinite().all()):
            return "not run"
        tensor, read = self.holding(role, values)
        case = f"{op.full_name}, {use} of a {role} of shape {tuple(values.shape)} as argument {place}"
        try:
            torch.testing.assert_close(
                self.outcome(use, sample, tensor, read, self.manual_backward), expected, equal_nan=True
            )
        except Exception as error:
            origin = traceback.extract_tb(error.__traceback__)[-1].filename
            if Path(lightning_sharedemb.__file__).parent in Path(origin).parents and REMEDY.search(str(error)):
                torch.testing.assert_close(settled(read()), [values], equal_nan=True, msg=f"{case} has changed it")
                return f"{op.name} refused"
            self.faults.append(f"{case}: {error!r:.300}")
            return "wrong"
        return "same"

    def training_step(self, batch, batch_idx):
        for sample in samples():
            uses = ["read", *(["write"] if sample[0].inplace_variant else [])]
            cases = [("weight", "gradient"), *((role, use) for role in ("weight", "gradient", "state") for use in uses)]
            self.counts.update(self.compare(role, use, sample) for role, use in cases)


def sweep(transport, block):
    with patched(matrix, BLOCK_ELEMENTS=block):
        quiet_trainer(2, {"transport": transport}).fit(model := Sweep(), Loader(0))
    return model.faults, model.counts


@pytest.mark.sweep
def test_torchs_samples_give_the_same_on_a_weight_a_gradient_and_optimizer_state():
    with Ranks(2) as ranks:
        for layout in LAYOUTS:
            (faults, counts), (others, _) = ranks.run(sweep, *layout, seconds=3600 if SOAK else 200)
            print(layout, dict(counts))
            assert not faults + others, "\n".join(faults or others)
            assert counts["same"] > 0.8 * counts.total() > 200
