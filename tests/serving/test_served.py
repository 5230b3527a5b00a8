"""What a served table gives, against torch's own functions on the rows that it stands for."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_sharedemb import EmbeddingCollection, KeyedEmbedding, SharedEmbedding, load_published, publish, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import quantized
from lightning_sharedemb.store import initializer
from tests.serving.support import ALL_KEYS, Ranker, assert_serves, batch_of, contents, filled, give_keys, rounded
from tests.support.scenario import Loader, quiet_trainer

ROWS = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)).bfloat16().float()
IDS = torch.tensor([0, 1, 8, 8, 1, 1, 1, 3])
OFFSETS = torch.tensor([0, 2, 2, 5, 7, 8])
FORMS = [None, "16", 8, 4]


def served_table(folder, form, make=lambda **options: SharedEmbedding(9, 6, **options), **options):
    """With the rows that it must have."""
    bits, storage = (None, torch.bfloat16) if form == "16" else (form, None)
    publish(SharedEmbedding.from_pretrained(ROWS.clone(), storage_dtype=storage), folder, bits=bits)
    return load_published(make(**options), folder), rounded(ROWS, bits).clone()


def served_keys(folder, form):
    """With the rows of the keys 0 to 8, of which 3 has none."""
    bits, storage = (None, torch.bfloat16) if form == "16" else (form, None)
    table, keys = KeyedEmbedding(6, init_std=1.0, storage_dtype=storage), torch.tensor([0, 1, 2, 4, 5, 6, 7, 8])
    give_keys(table, keys, ROWS[keys])
    publish(table, folder, bits=bits)
    rows = table(torch.arange(9)).detach().index_copy(0, keys, rounded(ROWS[keys], bits))
    return load_published(KeyedEmbedding(6), folder), rows


def bags():
    weights = torch.linspace(-1, 2, 8)
    for mode, dtype in itertools.product(["sum", "mean", "max"], [torch.int64, torch.int32]):
        ids, offsets = IDS.to(dtype), OFFSETS.to(dtype)
        yield (ids, offsets), {"mode": mode}
        yield (ids, offsets), {"mode": mode, "include_last_offset": True}
        yield (ids.view(2, 4).T,), {"mode": mode}
        yield (ids[:0], offsets[:1]), {"mode": mode}
        yield (ids.view(2, 4)[:0],), {"mode": mode}
    yield (IDS, OFFSETS, weights), {"mode": "sum"}
    yield (IDS.view(2, 4), None, weights.view(2, 4)), {"mode": "sum"}


def assert_looks_up(table, rows, **options):
    for ids in (IDS, IDS.int().view(2, 2, 2), IDS[2], IDS[:0]):
        torch.testing.assert_close(table(ids), F.embedding(ids, rows.clone(), **options))
    for (ids, *rest), more in bags():
        offsets, weights = (*rest, None, None)[:2]
        expected = F.embedding_bag(ids, rows.clone(), offsets, per_sample_weights=weights, **more, **options)
        torch.testing.assert_close(table.bag(ids, *rest, **more), expected)
    assert torch.equal(table.bag(IDS, OFFSETS[:4], include_last_offset=True), table.bag(IDS[:5], OFFSETS[:3]))
    jagged = torch.nested.nested_tensor_from_jagged(IDS, OFFSETS)
    assert torch.equal(table(jagged).values(), table(IDS))
    assert torch.equal(table.bag(jagged), table.bag(IDS, OFFSETS[:-1]))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"max_norm": 2.0, "norm_type": 1.0}], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_lookups_and_bags_of_a_served_table_are_torchs(tmp_path, form, options):
    table, rows = served_table(tmp_path, form, **options)
    assert_looks_up(table, rows, **options)
    assert torch.equal(table.full_tensor(), rows)


@pytest.mark.parametrize("form", FORMS)
def test_a_served_key_without_a_row_reads_its_first_value(tmp_path, form):
    table, rows = served_keys(tmp_path, form)
    assert_looks_up(table, rows)
    assert torch.equal(table.bag(IDS.view(2, 4)[:, :0]), torch.zeros(2, 6))
    assert len(table) == 8 and table.init_std == 1 and table.keys()[2:4].tolist() == [2, 4]


@pytest.mark.parametrize("make", [served_table, served_keys])
@pytest.mark.parametrize("form", ["16", 8, 4])
def test_bad_offsets_are_refused_before_torchs_operators_trust_them(tmp_path, form, make):
    table, _ = make(tmp_path, form)
    for offsets in ([1], [0, 9], [0, 3, 2]):
        with pytest.raises(ValueError, match="offsets must start at 0"):
            table.bag(IDS, torch.tensor(offsets))
        with pytest.raises(ValueError, match="offsets must start at 0"):
            EmbeddingCollection({"a": table}, pooling="max")({"a": (IDS, torch.tensor(offsets))})
    for bad in (-1, 9) if make is served_table else ():
        for call in (table, table.bag):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                call(torch.tensor([[bad]]))


@pytest.mark.parametrize("form", FORMS)
def test_nearest_searches_a_served_table_of_any_class(tmp_path, form):
    queries, excluded = torch.randn(4, 6), torch.tensor([2, 8])
    for make in (lambda: SharedEmbedding(9, 6), lambda: nn.Embedding(9, 6), lambda: nn.EmbeddingBag(9, 6)):
        table, rows = served_table(tmp_path / "fixed", form, make)
        expected = (queries @ rows.T).index_fill(1, excluded, -torch.inf).topk(3)
        torch.testing.assert_close(table.nearest(queries, 3, metric="dot", exclude=excluded), tuple(expected))
        assert torch.equal(table.nearest(IDS, 1)[1][:, 0], IDS)
    table, rows = served_keys(tmp_path / "keyed", form)
    expected = (queries @ rows.T).index_fill(1, torch.tensor([2, 3, 8]), -torch.inf).topk(3)
    torch.testing.assert_close(table.nearest(queries, 3, metric="dot", exclude=excluded), tuple(expected))


@pytest.mark.parametrize("form", ["16", 8, 4])
def test_a_packed_weight_reads_as_its_rows_and_refuses_writes(tmp_path, form):
    (table, rows), hidden, bias = served_table(tmp_path, form), torch.randn(2, 6), torch.randn(9)
    uses = [
        *(lambda w: hidden @ w.T, lambda w: w * 2, lambda w: torch.cat([w, w]), lambda w: w.data.sum(0)),
        *(lambda w: w[IDS], lambda w: w[-1], lambda w: w[2:7:2], lambda w: w[:, 1], lambda w: w[rows > 0]),
        *(lambda w: F.linear(hidden, w, bias), lambda w: F.linear(hidden, weight=w), lambda w: w.new_ones(w.shape)),
        *(lambda w: torch.from_numpy(w.detach().cpu().numpy()), lambda w: torch.tensor(w), lambda w: w.float()),
    ]
    with patched(initializer, _BLOCK_ELEMENTS=12):
        for use in uses:
            torch.testing.assert_close(use(table.weight), use(rows))
    torch.testing.assert_close(table.cross_entropy(hidden, IDS[:2]), F.cross_entropy(hidden @ rows.T, IDS[:2]))
    for write in (nn.init.normal_, nn.init.zeros_, lambda w: w.data.copy_(ROWS), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="only to be read"):
            write(table.weight)
    assert table.double()(IDS).dtype == table.bag(IDS[None]).dtype == table.weight.dtype == torch.float64


@pytest.mark.parametrize("make", [served_table, served_keys])
@pytest.mark.parametrize("form", FORMS)
def test_a_served_table_stays_in_its_bits_and_saves_its_vectors(tmp_path, form, make):
    table, rows = make(tmp_path / "published", form)
    stored = [value for value in (*table.parameters(), *table.buffers()) if value.dim() == 2 and value.numel()]
    assert [each[0].nbytes for each in stored] == [{None: 24, "16": 12, 8: 14, 4: 7}[form]]
    table.save_vectors(tmp_path / "rows.safetensors")
    saved = SharedEmbedding.from_vectors(tmp_path / "rows.safetensors").full_tensor().float()
    assert torch.equal(saved, rows if make is served_table else rows[table.keys()])


@pytest.mark.parametrize("bits", [8, 4])
def test_decoding_without_quantized_operators_gives_their_numbers(bits):
    torch.manual_seed(bits)
    sizes = 10.0 ** torch.linspace(*(-44, 37) if bits == 8 else (-9, 4), 400)
    packed = quantized.pack(torch.randn(400, 4) * sizes[:, None], bits)
    expected = quantized.unpack(packed, bits)
    with patched(quantized, has_operators=lambda packed: False):
        assert ((quantized.unpack(packed, bits) - expected).abs() <= 2e-7 * expected.abs().amax(1, True) + 2e-45).all()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


def test_a_served_subclass_keeps_its_own_forward(tmp_path):
    table, rows = served_table(tmp_path, 8, lambda: Scaled(9, 6))
    assert type(table) is Scaled and torch.equal(table(IDS), 3 * rows[IDS])


@pytest.mark.parametrize("bits", [None, 8])
def test_a_served_model_can_be_copied_pickled_and_scored_by_a_trainer(tmp_path, bits):
    model, batch = filled(), batch_of(0)
    publish(model, tmp_path, bits=bits)
    served = load_published(Ranker(), tmp_path)
    assert not any(part.training for part in served.modules()) and not served(*batch).requires_grad
    assert served.head.weight is served.words.weight
    copies = [copy.deepcopy(served), pickle.loads(pickle.dumps(served)), to_plain(served)]
    expected = served(*batch)
    served.predict_step = lambda batch, *_: served(*batch)
    torch.testing.assert_close(quiet_trainer().predict(served, Loader(batch)), [expected])
    for each in copies:
        assert_serves(each, contents(model, bits))
    publish(model := filled(1), tmp_path, bits=bits)
    for each in (served, *copies):
        assert_serves(load_published(each, tmp_path), contents(model, bits))


@pytest.mark.parametrize("change", ["write", "load", "train"])
def test_a_served_model_that_was_changed_gets_whole_tables_again(tmp_path, change):
    publish(model := filled(), tmp_path)
    served = load_published(Ranker(), tmp_path)
    if change == "write":
        served.items.weight[3] = 7
    elif change == "load":
        served.load_state_dict(filled(1).state_dict(), strict=False)
    else:
        quiet_trainer().fit(served.train().requires_grad_(), Loader(batch_of(0)))
    model.items.weight[5] = 1
    publish(model, tmp_path)
    assert_serves(load_published(served, tmp_path), contents(model))


@pytest.mark.parametrize("kind", [nn.Embedding, SharedEmbedding])
def test_a_layer_that_is_tied_to_a_served_table_from_outside_follows_it_or_raises(tmp_path, kind):
    head, table, keyed = nn.Linear(6, 9, bias=False), kind(9, 6), [KeyedEmbedding(6), KeyedEmbedding(6)]
    head.weight, keyed[1].weight = table.weight, keyed[0].weight
    served_table(tmp_path / "fixed", None, lambda: table)
    assert torch.equal(head(torch.eye(6)), ROWS.T)
    served_table(tmp_path / "fixed", 8, lambda: table)
    served_keys(tmp_path / "keyed", None)
    load_published(keyed[0], tmp_path / "keyed")
    for stale, given in ((head, ROWS), (keyed[1], IDS)):
        with pytest.raises(RuntimeError, match="load_published has replaced this tensor"):
            stale(given)


@pytest.mark.parametrize("bits", [None, 8])
def test_an_exported_program_never_mixes_two_versions(tmp_path, bits):
    publish(model := filled(), tmp_path, bits=bits)
    served, batch = load_published(Ranker(), tmp_path), batch_of(0, 20)
    shared, copied = (torch.export.export(each, batch).module() for each in (served, copy.deepcopy(served)))
    first = served(*batch)
    model.items.weight[:5] = model.mix.weight[0] = 1
    publish(model, tmp_path, bits=bits)
    torch.testing.assert_close(load_published(served, tmp_path)(*batch), shared(*batch))
    give_keys(model.users, model.users.keys()[1:])
    publish(model, tmp_path, bits=bits)
    load_published(served, tmp_path)
    with pytest.raises(RuntimeError, match="Export a served model again"):
        shared(*batch)
    torch.testing.assert_close(copied(*batch), first)


def test_a_program_of_a_table_without_keys_raises_once_there_are_some(tmp_path):
    publish(KeyedEmbedding(6), tmp_path)
    program = torch.export.export(served := load_published(KeyedEmbedding(6), tmp_path), (IDS,)).module()
    served_keys(tmp_path, None)
    load_published(served, tmp_path)
    with pytest.raises(RuntimeError, match="Export a served model again"):
        program(IDS)


@pytest.mark.parametrize("bits", [None, 8])
def test_padding_that_is_the_last_row_moves_as_a_table_grows(tmp_path, bits):
    served = SharedEmbedding(12, 2, padding_idx=-1, growable=True)
    for rows in (10, 14):
        publish(SharedEmbedding(rows, 2, padding_idx=-1, growable=True), tmp_path, bits=bits)
        assert load_published(served, tmp_path).padding_idx == rows - 1


def test_a_hook_of_load_state_dict_reads_the_new_tables_and_wrappers_are_seen_through(tmp_path):
    served, seen = Ranker(), []
    served.register_load_state_dict_post_hook(lambda model, _: seen.append(contents(model)))
    served.narrow_users = checkpoint_wrapper(served.narrow_users)
    for seed in range(2):
        publish(model := filled(seed), tmp_path, bits=8)
        load_published(served, tmp_path)
        torch.testing.assert_close(seen[-1], contents(model, 8))


def test_a_model_on_the_meta_device_is_served_under_inference_mode(tmp_path):
    publish(model := filled(), tmp_path, bits=8)
    with torch.device("meta"):
        served = Ranker()
    for _ in range(2):
        with torch.inference_mode():
            assert_serves(load_published(served, tmp_path), contents(model, 8))
        model.words.weight[2] = 1
        publish(model, tmp_path, bits=8)


def test_a_keyed_copy_from_to_plain_saves_loads_and_trains_as_the_original(tmp_path):
    model = filled().train().requires_grad_()
    quiet_trainer().fit(model, Loader(batch_of(0), batch_of(1)))
    with torch.inference_mode():
        copied = to_plain(nn.Sequential(model.users))
    assert copied(ALL_KEYS).requires_grad
    copied, other = to_plain(model), to_plain(filled(1)).train().requires_grad_()
    torch.testing.assert_close(copied.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert len(copied.narrow_users.state_dict()["waiting_keys"])
    with pytest.raises(RuntimeError, match="Only a Trainer with SharedEmbeddingStrategy"):
        copied.users(ALL_KEYS).sum().backward()
    other.load_state_dict(model.state_dict())
    for each in (model, copied, other):
        quiet_trainer().fit(each, Loader(batch_of(2), batch_of(0)))
    for each in (copied, other):
        torch.testing.assert_close(each.users.state_dict(), model.users.state_dict(), rtol=0, atol=1e-3)
        assert torch.equal(each.narrow_users.keys(), model.narrow_users.keys())
