"""`torch.export` and ONNX take what `to_plain` and `load_published` give, with any batch size."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding, load_published, publish, to_plain
from tests.serving.support import ALL_KEYS, ROWS, WIDTH, Ranker, batch_of, filled, give_keys
from tests.support.sweeps import draws
from tests.support.versions import HAS_TORCHSCRIPT

WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(torch=None, lightning_sharedemb=None)
import numpy as np, onnxruntime
name = sys.argv[1]
session, data = onnxruntime.InferenceSession(name + ".onnx"), np.load(name + ".npz")
np.savez(name + ".out.npz", *session.run(None, {each.name: data[each.name] for each in session.get_inputs()}))
"""


class Everything(nn.Module):
    """Besides a Ranker, the ways to look up that it lacks."""

    def __init__(self, ranker):
        super().__init__()
        self.ranker, self.no_keys = ranker, KeyedEmbedding(WIDTH + 4)
        self.sparse = SharedEmbedding(ROWS, WIDTH, padding_idx=3, sparse=True)
        self.limited = SharedEmbedding(ROWS, WIDTH, max_norm=1.0, scale_grad_by_freq=True)
        self.columns = EmbeddingCollection([self.sparse, ranker.users], pooling={0: "max", 1: "mean"})

    def forward(self, ids, keys, flat, offsets):
        ranker, weights = self.ranker, flat / 23
        return (
            ranker(ids, keys),
            self.no_keys(keys),
            self.limited(ids) + self.limited.bag(ids)[:, None],
            self.sparse.bag(flat, offsets, mode="max") + ranker.users.bag(flat + 90, offsets, weights, mode="sum"),
            self.sparse.bag(flat, offsets[:-1], include_last_offset=True),
            self.columns(torch.stack([ids, keys], 1)),
            self.columns({0: (flat, offsets)})[0],
            ranker.items(ids) @ ranker.items.weight.T,
        )


def inputs_of(samples):
    ids, keys = batch_of(samples, samples, 3)
    lengths = torch.tensor([0, 0, *[2, 1, 0][: samples % 4], *[3] * samples])
    return ids, keys, torch.arange(int(lengths.sum())) % 23, lengths.cumsum(0)


class Pooled(nn.Module):
    def __init__(self, ranker):
        super().__init__()
        self.items, self.users = ranker.items, ranker.users

    def forward(self, ids, keys, flat, offsets):
        return self.items.bag(flat, offsets), self.items(ids) + self.users(keys)


def model_in(form, kind, folder):
    model = kind(filled()).eval().requires_grad_()
    if form == "to_plain":
        return to_plain(model)
    publish(model, folder, bits=form)
    return load_published(kind(Ranker()), folder)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("form", "kind"), [("to_plain", Everything), (8, draws(Pooled, Everything)), (4, Pooled), (None, Pooled)]
)
def test_an_exported_model_runs_at_any_batch_size_in_torch_and_in_onnxruntime_without_the_package(tmp_path, form, kind):
    model, inputs, name = model_in(form, kind, tmp_path / "published"), inputs_of(90), tmp_path / "model"
    assert set(inputs[1].flatten().tolist()) >= set(ALL_KEYS[:4].tolist())
    samples, dynamic = {0: torch.export.Dim("samples")}, {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, inputs_of(5), dynamic_shapes=(samples, samples, dynamic, dynamic))
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", "aten") for call in calls} == {"aten"}
    held = *program.state_dict.values(), *program.constants.values()
    assert {type(value) for value in held} <= {torch.Tensor, nn.Parameter}
    for some in (inputs_of(1), inputs):
        torch.testing.assert_close(program.module()(*some), model(*some))

    torch.onnx.export(program, f=f"{name}.onnx", verbose=False)
    np.savez(f"{name}.npz", **dict(zip(["ids", "keys", "flat", "offsets"], inputs)))
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, name], check=True, timeout=120)
    torch.testing.assert_close([*map(torch.from_numpy, np.load(f"{name}.out.npz").values())], list(model(*inputs)))


@pytest.mark.parametrize("form", ["to_plain", 8])
def test_the_tracers_that_read_python_take_them_too(tmp_path, form):
    model = filled().requires_grad_()
    publish(model, tmp_path, bits=8)
    model = to_plain(model) if form == "to_plain" else load_published(Ranker(), tmp_path)
    shapes = [{0: torch.export.Dim("samples")}] * 2
    strict = torch.export.export(model, batch_of(0), dynamic_shapes=shapes, strict=True).module()
    with torch.no_grad():
        for traced in (strict, torch.compile(model, backend="eager", fullgraph=True)):
            torch.testing.assert_close(traced(*batch_of(1, 7)), model(*batch_of(1, 7)))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 9])
def test_the_exported_search_finds_every_key(count):
    table, keys = KeyedEmbedding(3), ALL_KEYS.sort().values
    give_keys(table, keys[torch.linspace(count % 2, len(keys) - 1 - count % 3, count).long()])
    assert torch.equal(torch.export.export(to_plain(table), (keys,)).module()(keys), table(keys))
    if HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.trace(to_plain(table), keys[:2])(keys), table(keys))
