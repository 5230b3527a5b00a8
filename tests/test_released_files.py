"""The files that release 0.2.0 wrote, in `tests/data/0.2.0`, still open whole. So does a published folder."""

import gzip
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_sharedemb import (
    KeyedEmbedding,
    RowWiseAdagrad,
    SharedEmbedding,
    StatisticsSync,
    load_published,
    publish,
    read_tokens,
)
from tests.support.models import Tiny
from tests.support.scenario import Loader, quiet_trainer

FOLDER = Path(__file__).parent / "data" / "0.2.0"
PUBLISHED = FOLDER.parent / "published1"
TOKENS = ["the", "café", "猫", "x.1", "</s>"]
ROWS = torch.load(FOLDER / "rows.pt")
VECTORS = ["plain.txt", "plain.vec.gz", "plain.bin", "plain.npy"] + [f"{name}.safetensors" for name in ROWS]


@pytest.mark.parametrize("name", VECTORS)
def test_a_vector_file_of_0_2_0_has_its_rows_and_tokens(name):
    kind = name.partition(".")[0]
    assert torch.equal(SharedEmbedding.from_vectors(FOLDER / name).full_tensor().float(), ROWS[kind][:5])
    if not name.endswith("npy"):
        assert list(read_tokens(FOLDER / name)) == (list("01234") if kind == "keyed" else TOKENS)


def from_state_dict():
    tables = nn.ModuleDict({"plain": SharedEmbedding(5, 3, padding_idx=0), "keyed": KeyedEmbedding(3)})
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        tables[name] = SharedEmbedding(5, 3, storage_dtype=dtype)
    tables.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    return tables


def from_pickle():
    return torch.load(FOLDER / "to_plain.pt", weights_only=False)


@pytest.mark.parametrize("load", [from_state_dict, from_pickle])
def test_tables_that_0_2_0_stored_have_their_rows_and_train_on(load):
    tables, ids = load(), torch.arange(1, 5)
    for name, rows in ROWS.items():
        assert torch.equal(tables[name](torch.arange(len(rows))), rows), name
    assert torch.equal(tables["plain"].bag(ids[None], mode="sum")[0], ROWS["plain"][ids].sum(0))
    assert tables.state_dict().keys() >= torch.load(FOLDER / "state_dict.pt").keys()

    model = Tiny(tables, training_step=lambda self, batch, _: sum(each(batch).sum() for each in self.embed.values()))
    quiet_trainer().fit(model, Loader(ids))
    for name, rows in ROWS.items():
        torch.testing.assert_close(tables[name](ids), rows[ids] - 0.1, atol=0.02 if "16" in name else 1e-6, rtol=0)


@pytest.mark.parametrize("namespace", ["lightning", "pl"])
def test_a_joint_module_that_0_2_0_pickled_gives_the_same_outputs_and_trains_on(namespace, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    saved = torch.load(FOLDER / f"model_{namespace}.pt", weights_only=False)
    joint, written = saved["joint"], sys.modules["write_models"]
    for name, outputs in saved["outputs"].items():
        assert torch.equal(joint[name](written.IDS), outputs)
    assert joint["a"].features["word"] is joint["b"].features["word"]
    assert joint["a"].make_optimizer.func is RowWiseAdagrad
    assert type(joint["a"].kept_callback) is StatisticsSync

    lightning, package = (written.L, written.ours) if namespace == "lightning" else (written.P, written.ours_for_pl)
    assert type(joint) is package.JointModule
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1, strategy=package.SharedEmbeddingStrategy(), max_epochs=1, **off
    )
    trainer.fit(joint, Loader(written.IDS))
    assert joint["a"](written.IDS).square().sum() < saved["outputs"]["a"].square().sum()


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_folder_of_format_1_is_served_and_takes_later_versions(bits, tmp_path):
    written, outputs = runpy.run_path(str(PUBLISHED / "write.py")), torch.load(PUBLISHED / "outputs.pt")
    folder = shutil.copytree(PUBLISHED / f"bits_{bits}", tmp_path / "published")
    served = load_published(written["Tables"](), folder)
    torch.testing.assert_close(served(), outputs[bits])
    torch.testing.assert_close(served(), outputs[None], rtol=0, atol={None: 1e-5, 8: 0.05, 4: 0.7}[bits])
    assert served.extra == {"day": "Tuesday"} and torch.equal(served.keyed.keys(), written["KEYS"][1:9])

    model = load_published(written["Tables"](), PUBLISHED / "bits_None")
    model.grown.weight[5] = 3
    publish(model, folder, bits=bits)
    later = load_published(served, folder)()
    torch.testing.assert_close(later[6:], outputs[bits][6:])
    assert later[5, :4].tolist() == [3] * 4


def test_a_pickled_copy_with_plain_keys_has_its_rows():
    with gzip.open(PUBLISHED / "to_plain.pt.gz") as file:
        table = torch.load(file, weights_only=False)
    (loaded := KeyedEmbedding(4)).load_state_dict(table.state_dict())
    for each in (table, loaded):
        assert torch.equal(each(each.keys()), torch.load(PUBLISHED / "outputs.pt")[None][15:23, :4])
