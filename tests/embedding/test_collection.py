"""A collection gives what its tables give one by one. `test_exactness.py` and `test_property.py` train with it."""

import copy
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbedding, to_plain
from tests.support.models import IDS, Tiny, plain, shared, start
from tests.support.scenario import assert_same, quiet_trainer

FLAT, OFFSETS, WEIGHTS = torch.tensor([1, 4, 4, 9, 0, 1]), torch.tensor([0, 2, 2]), torch.linspace(-1, 2, 6)
BAGS, COLUMNS = FLAT.view(3, 2), torch.arange(30).remainder(7).view(2, 5, 3)


class Doubled(SharedEmbedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def collection():
    items, hooked = shared(padding_idx=1), plain()
    hooked.register_forward_hook(lambda module, ids, rows: rows + 1)
    tables = {
        "item": items,
        "history": items,
        "tags": nn.EmbeddingBag.from_pretrained(
            start()[:, :2], False, mode="sum", sparse=True, include_last_offset=True
        ),
        "whole": plain(sparse=False, padding_idx=4),
        "doubled": Doubled.from_pretrained(start(), False),
        "hooked": hooked,
    }
    return EmbeddingCollection(tables, pooling={"history": "mean", "tags": "max", "whole": "max", "doubled": "sum"})


def check_calls(tables):
    device = tables["item"].weight.device

    def same(given, expected):
        found = tables(L.fabric.utilities.move_data_to_device(given, device))
        assert not isinstance(given, dict) or list(found) == list(given)
        torch.testing.assert_close(found, expected, check_device=False)

    def pooled(*arguments, **options):
        return F.embedding_bag(arguments[0], start(), *arguments[1:], **options)

    same({}, {})
    same({"hooked": FLAT, "item": BAGS.int()}, {"hooked": start()[FLAT] + 1, "item": start()[BAGS]})
    same({"item": FLAT[0], "history": FLAT}, {"item": start()[1], "history": start()[FLAT] * (FLAT != 1)[:, None]})
    same({"history": [FLAT, OFFSETS]}, {"history": pooled(FLAT, OFFSETS, padding_idx=1)})
    same({"whole": (FLAT, OFFSETS, None)}, {"whole": pooled(FLAT, OFFSETS, mode="max", padding_idx=4)})
    weighted = pooled(FLAT, OFFSETS, mode="sum", per_sample_weights=WEIGHTS)
    same({"doubled": (FLAT, OFFSETS, WEIGHTS)}, {"doubled": 2 * weighted})
    same({"tags": (FLAT, F.pad(OFFSETS, (0, 1), value=6), WEIGHTS)}, {"tags": weighted[:, :2]})
    weighted = pooled(BAGS, mode="sum", per_sample_weights=WEIGHTS.view(3, 2))
    same({"tags": (BAGS, WEIGHTS.view(3, 2))}, {"tags": weighted[:, :2]})
    row = start()[5:7]
    same(torch.tensor([[5] * 6, [6] * 6]), torch.cat([row, row, row[:, :2], row, 2 * row, row + 1], 1))
    same(torch.empty(0, 6, dtype=torch.int64), torch.empty(0, 17))


ERRORS = [
    ({"user": FLAT}, KeyError, "no feature 'user'.*'item', 'history'"),
    (COLUMNS[:, :, 0], ValueError, r"shape \(2, 5\).*6 features.*'item', 'history'"),
    (FLAT, ValueError, r"shape \(6,\)"),
    (torch.ones(2, 6, 3, dtype=torch.int64), ValueError, "'item' is not pooled"),
    (torch.ones(2, 6), TypeError, "float32"),
    ([1, 2, 3], TypeError, "a mapping from features"),
    ({"item": (FLAT, OFFSETS)}, ValueError, "'item' is not pooled"),
    ({"item": [1, 2]}, TypeError, "'item' takes a tensor"),
    ({"history": WEIGHTS}, TypeError, "float32 in the feature 'history'"),
    ({"history": (FLAT, OFFSETS, WEIGHTS)}, NotImplementedError, "'history'.*mode='sum'"),
    ({"doubled": (FLAT, OFFSETS, WEIGHTS[1:])}, ValueError, "'doubled'.*shape"),
    ({"history": (FLAT, torch.tensor([1, 2]))}, ValueError, "'history'.*offsets must start at 0"),
    ({"history": (FLAT, torch.tensor([0, 4, 2]))}, ValueError, "'history'.*never fall"),
    ({"item": FLAT, "history": BAGS + 1}, IndexError, "id 10 in the feature 'history'"),
    *(
        ({name: BAGS - 1}, IndexError, f"id -1 in the feature '{name}'")
        for name in ("item", "tags", "whole", "doubled", "hooked")
    ),
    (torch.tensor([[0, 0, 77, 0, 0, 0]]), IndexError, "id 77 in the feature 'tags'"),
]


def check_errors(tables):
    for given, kind, message in ERRORS:
        with pytest.raises(kind, match=message):
            tables(given)


def test_outside_a_run_a_collection_gives_torchs_rows_and_names_bad_features():
    check_calls(collection())
    check_errors(collection())


def check_in_a_run(**options):
    model = Tiny(test_step=lambda self, *_: self.seen.append(check_calls(self.tables)))
    model.tables = collection()
    quiet_trainer(**options).test(model, IDS, verbose=False)
    check_calls(model.tables)
    return len(model.seen)


def errors_in_a_run(transport):
    model = Tiny(training_step=lambda self, *_: self.seen.append(check_errors(self.tables)))
    model.tables = collection()
    quiet_trainer(2, {"transport": transport}, max_steps=1).fit(model, IDS)
    return len(model.seen)


def test_a_sharded_collection_gives_torchs_rows_and_names_bad_features(ranks, transport):
    assert ranks(2).run(check_in_a_run, devices=2, strategy={"transport": transport}) == [4, 4]
    assert ranks(2).run(errors_in_a_run, transport) == [1, 1]


@pytest.mark.parametrize(
    ("tables", "pooling", "kind", "message"),
    [
        ({}, None, ValueError, "at least one"),
        (nn.Embedding(2, 2), None, TypeError, "a mapping or a list"),
        ({"a": nn.Linear(2, 2)}, None, TypeError, "'a' has a Linear"),
        ({"a.b": nn.Embedding(2, 2)}, None, ValueError, "'a.b'.*Rename"),
        ({"type": nn.Embedding(2, 2)}, None, ValueError, "'type'.*Rename"),
        ({"a": nn.Embedding(2, 2)}, {"b": "sum"}, ValueError, "unknown feature 'b'"),
        ([nn.Embedding(2, 2)], "average", ValueError, "feature 0.*'average'"),
    ],
)
def test_a_bad_collection_is_refused(tables, pooling, kind, message):
    with pytest.raises(kind, match=message):
        EmbeddingCollection(tables, pooling=pooling)


def test_a_collection_has_the_state_keys_of_a_module_dict_or_list_and_can_be_copied():
    one, other = shared(), plain()
    for container in (nn.ModuleDict({"b": one, "a": other, "again": one}), nn.ModuleList([one, other, one])):
        tables = EmbeddingCollection(container, pooling="sum")
        assert list(tables.state_dict()) == list(container.state_dict())
        for each in (copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))):
            torch.testing.assert_close(each(COLUMNS[:, :3]), start()[COLUMNS[:, :3]].sum(2).flatten(1))


class Clicks(L.LightningModule):
    def __init__(self, collected=True):
        super().__init__()
        torch.manual_seed(0)
        tables = [SharedEmbedding.from_pretrained(torch.randn(7 + n, 4), False) for n in range(4)]
        tables.append(tables[0])
        self.tables = EmbeddingCollection(tables, pooling="sum") if collected else nn.ModuleList(tables)

    def forward(self, ids, weights):
        if isinstance(self.tables, EmbeddingCollection):
            return self.tables((ids, weights)).tanh_()
        columns = zip(self.tables, ids.unbind(1), weights.unbind(1))
        return torch.cat([table.bag(some, None, factors, mode="sum") for table, some, factors in columns], 1).tanh()

    def training_step(self, _, batch_idx):
        return self(COLUMNS.roll(batch_idx), COLUMNS.cos()).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


def fit_clicks(epochs, path, collected=True, compiled=False, **options):
    model, trainer = Clicks(collected), quiet_trainer(max_epochs=epochs, **options)
    root = torch.compile(model, backend="aot_eager") if compiled else model
    trainer.fit(root, IDS, ckpt_path=path if path and path.exists() else None)
    torch.compiler.reset()
    if path:
        trainer.save_checkpoint(path)
    return dict(to_plain(model).state_dict())


def test_a_collection_resumes_on_other_ranks_and_from_a_module_list(ranks, transport, tmp_path):
    (expected,), path = ranks(1).run(fit_clicks, 3, None, False, strategy="auto"), tmp_path / "clicks.ckpt"
    ranks(1).run(fit_clicks, 1, path, False, strategy="auto")
    ranks(3).run(fit_clicks, 2, path, devices=3, strategy={"transport": transport})
    assert_same(
        ranks(2).run(fit_clicks, 3, path, compiled=True, devices=2, strategy={"transport": transport}), expected
    )


def export_after_a_run():
    model = Clicks()
    quiet_trainer(2).fit(model, IDS)
    arguments, mapping = (COLUMNS, COLUMNS.sin()), {3: (FLAT.clamp(max=6), OFFSETS), 0: BAGS % 7}
    copied = to_plain(model)
    for strict in (False, True):
        exported = torch.export.export(copied, arguments, strict=strict).module()
        torch.testing.assert_close(exported(*arguments), model(*arguments))
        exported = torch.export.export(copied.tables, (mapping,), strict=strict).module()
        torch.testing.assert_close(exported(mapping), model.tables(mapping))
    return copied.tables[0] is copied.tables[4]


def test_torch_export_takes_the_plain_copy_of_a_collection(ranks):
    assert ranks(2).run(export_after_a_run) == [True] * 2
