"""SharedEmbedding, in one process and sharded, and the rules for `.weight`."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn

from lightning_sharedemb import RowWiseAdagrad, SharedEmbedding, read_tokens, to_plain
from lightning_sharedemb.embedding import module as module_file
from lightning_sharedemb.queries import search
from tests.support.models import IDS, Scored, Tiny, plain, rank, same_everywhere, shared, start
from tests.support.scenario import Loader, assert_same, quiet_trainer


def test_a_table_allocates_nothing_until_it_is_used():
    table = SharedEmbedding(10**12, 64)
    table.to(torch.float64).requires_grad_(False).requires_grad_()
    torch.optim.SGD(table.parameters(), lr=1)
    for twin in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert isinstance(twin, nn.Embedding)
        assert (twin.weight.shape, twin.weight.dtype, twin.weight.device.type) == ((10**12, 64), torch.float64, "cpu")
        assert twin.weight.requires_grad
    with pytest.raises(MemoryError, match=r"(?s)512.0 TB.*init="):
        table(torch.tensor([0]))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_outside_a_run_a_table_looks_up_and_trains_as_torchs(shape, dtype):
    table = SharedEmbedding(7, 3, padding_idx=-1)
    optimizer, weight = torch.optim.SGD(table.parameters(), lr=1), table.weight
    ids = torch.randint(7, shape, dtype=dtype)
    output = table(ids)
    twin = nn.Embedding.from_pretrained(table.full_tensor(), freeze=False, padding_idx=6)
    assert torch.equal(output, twin(ids))
    assert table.weight is weight and type(weight) is nn.Parameter and not weight[6].any()
    table(ids.flatten()).sum().backward()
    twin(ids).sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight, twin.weight - twin.weight.grad)
    assert table.local_rows == range(7)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: nn.init.constant_(table.weight, 2),
        lambda table: table.weight.data.fill_(2),
        lambda table: setattr(table.weight, "data", torch.full((4, 2), 2.0)),
        lambda table: setattr(table, "weight", nn.Parameter(torch.full((4, 2), 2.0))),
        lambda table: table.load_state_dict({"weight": torch.full((4, 2), 2.0)}),
        lambda table: table.load_state_dict({"weight": torch.full((4, 2), 2.0)}, assign=True),
        lambda table: table.weight.detach().__setitem__(slice(None), 2),
    ],
)
def test_writing_the_weight_before_a_run_takes_effect(change):
    table = SharedEmbedding(4, 2)
    change(table)
    assert table.full_tensor().tolist() == [[2, 2]] * 4


@pytest.mark.parametrize(
    ("error", "match", "make"),
    [
        (ValueError, "at least one row", lambda: SharedEmbedding(0, 2)),
        (ValueError, "padding_idx=4", lambda: SharedEmbedding(4, 2, 4)),
        (TypeError, "floating-point", lambda: SharedEmbedding(4, 2, dtype=torch.int64)),
        (TypeError, "optimizer must be a function", lambda: SharedEmbedding(4, 2, optimizer="sgd")),
        (ValueError, "in place", lambda: SharedEmbedding(4, 2, init=torch.randn_like).full_tensor()),
        (ValueError, "2-D", lambda: SharedEmbedding.from_pretrained(torch.ones(3))),
        (ValueError, "cannot become", lambda: setattr(SharedEmbedding(4, 2), "weight", nn.Parameter(torch.ones(5, 2)))),
        (ValueError, "k=11", lambda: shared().nearest(torch.ones(3), k=11)),
        (ValueError, "vectors of 3", lambda: shared().nearest(torch.ones(2))),
        (ValueError, "lr must be", lambda: RowWiseAdagrad([torch.ones(1)], lr=-1)),
    ],
)
def test_bad_arguments_to_a_table_or_to_rowwise_adagrad_are_refused(error, match, make):
    with pytest.raises(error, match=match):
        make()


def test_from_pretrained_is_frozen_and_sparse():
    table = SharedEmbedding.from_pretrained(start(), padding_idx=2)
    assert table.may_be_sparse and not table.weight.requires_grad and torch.equal(table.full_tensor(), start())


@pytest.mark.parametrize("sparse", [False, True])
def test_rowwise_adagrad_keeps_one_number_a_row(sparse):
    table = plain(sparse=sparse)
    optimizer = RowWiseAdagrad(table.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (table(torch.tensor([1, 1])) * torch.tensor([1.0, 2.0, 2.0])).sum().backward()
        optimizer.step()
    expected = start()
    expected[1] -= 0.5 * torch.tensor([2.0, 4.0, 4.0]) * (12**-0.5 + 24**-0.5)
    torch.testing.assert_close(table.weight.detach(), expected)
    assert optimizer.state[table.weight]["sum"].tolist() == [0, 24] + [0] * 8


def during_a_run(size, transport, table, action):
    """What `action(table)` gives inside `trainer.validate`."""
    model = Scored(table, validation_step=lambda self, batch, _: self.seen.append(action(self.embed)))
    quiet_trainer(size, {"transport": transport}).validate(model, Loader(torch.tensor([0])), verbose=False)
    return model.seen[0]


def seeded(size, transport):
    calls = []

    def init(rows):
        calls.append(len(rows))
        nn.init.uniform_(rows, -1, 1)

    torch.manual_seed(5 + rank())
    table = SharedEmbedding(5000, 1024, padding_idx=3001, init=init)
    if not size:
        return table.full_tensor()
    return *during_a_run(
        size, transport, table, lambda t: (t.full_tensor(), t.local_rows, len(t.weight.table.rows))
    ), calls


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 2, 3])
def test_one_seed_gives_one_table_and_ranks_share_the_work(ranks, transport, size):
    expected, results = seeded(0, None), ranks(size).run(seeded, size, transport)
    assert not expected[3001].any() and len(expected.unique(dim=0)) == 5000
    for number, (table, rows, held, calls) in enumerate(results):
        assert torch.equal(table, expected)
        assert rows == range(number, 5000, size) and held == len(rows)
        assert len(calls) <= -(-5 // size)
    assert sum(sum(calls) for *_, calls in results) == 5000


BAGS = [
    {"ids": torch.tensor([[1, 2], [0, 9]])},
    {"ids": torch.tensor([1, 2, 2, 5]), "offsets": torch.tensor([0, 0, 3]), "mode": "max"},
    {"ids": torch.tensor([1, 2, 3]), "offsets": torch.tensor([0, 1, 3]), "include_last_offset": True},
    {"ids": torch.tensor([[3, 2]]), "per_sample_weights": torch.tensor([[2.0, -1.0]]), "mode": "sum"},
    {"ids": torch.tensor([], dtype=torch.int64), "offsets": torch.tensor([0, 0])},
]
SHAPED = [
    torch.randint(10, shape, generator=torch.Generator().manual_seed(0)) for shape in [(), (0,), (2, 0), (2, 3, 4)]
]


def read_every_way(table):
    rows = [table(ids) for ids in SHAPED] + [table(SHAPED[-1].int().transpose(0, 2))]
    return rows + [table.bag(**bag) for bag in BAGS] + [F.embedding(SHAPED[-1], table.weight.detach())]


def read_sharded(transport):
    return during_a_run(3, transport, shared(padding_idx=2), read_every_way)


def test_sharded_lookups_equal_torchs(ranks, transport):
    expected = [start()[ids] for ids in SHAPED] + [start()[SHAPED[-1].transpose(0, 2)]]
    for bag in BAGS:
        options = {key: value for key, value in bag.items() if key != "ids"}
        expected.append(F.embedding_bag(bag["ids"], start(), padding_idx=2, **options))
    expected.append(start()[SHAPED[-1]])
    for result in [read_every_way(shared(padding_idx=2)), *ranks(3).run(read_sharded, transport)]:
        torch.testing.assert_close(result, expected)


def replace_weight(make):
    model = Tiny(make(), on_train_start=lambda self: setattr(self.embed, "weight", nn.Parameter(start())))
    quiet_trainer(2).fit(model, IDS)


def test_replacing_the_weight_in_a_run_is_an_error(ranks):
    ranks(2).fails(RuntimeError, ["during a run", "init="], replace_weight, shared)
    ranks(2).fails(RuntimeError, ["replaced during the run", "copy_"], replace_weight, plain)


def load_in_a_run(transport):
    model = Tiny(SharedEmbedding(10, 3), on_train_start=lambda self: self.embed.load_state_dict({"weight": start()}))
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.weights()


def test_loading_a_state_dict_in_a_run_takes_effect(ranks, transport):
    assert_same(ranks(2).run(load_in_a_run, transport), same_everywhere())


def norms(size, sparse):
    def note(self, optimizer):
        self.seen.append(float(grad_norm(self, 2)["grad_2.0_norm/embed.weight"]))
        self.seen.append(float(nn.utils.clip_grad_norm_(self.parameters(), 0.1)))

    model = Tiny(shared(sparse=sparse) if size else plain(sparse=False), on_before_optimizer_step=note)
    quiet_trainer(size or 1, {} if size else "auto").fit(model, IDS)
    return {"norms": torch.tensor(model.seen), **model.weights()}


@pytest.mark.parametrize("sparse", [False, True])
def test_the_norm_of_the_gradient_is_the_whole_tables(ranks, sparse):
    assert_same(ranks(3).run(norms, 3, sparse), ranks(1).run(norms, 0, sparse)[0])


def after_a_run(transport, folder):
    torch.manual_seed(0)
    model = Tiny(SharedEmbedding(301, 3))
    quiet_trainer(3, {"transport": transport}).fit(model, IDS)
    table, queries = model.embed, torch.randn(2, rank() + 1, 3, generator=torch.Generator().manual_seed(rank()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_CACHED_ELEMENTS", 100)
        found = table.nearest(queries, k=7), table.nearest(torch.tensor([4, 300]), k=301)
    for name in ("v.txt", "v.bin.gz", "v.npy"):
        table.save_vectors(folder / name, None if name == "v.npy" else [f"w{n}" for n in range(301)])
    exported = to_plain(model)
    assert type(exported.embed) is nn.Embedding and table.local_rows == range(rank(), 301, 3)
    assert torch.equal(exported.embed.bag(IDS.batches[0][None]), table.bag(IDS.batches[0][None]))
    return table.full_tensor(), exported.embed.weight.detach(), queries, found


def test_after_a_run_search_export_and_vector_files_see_the_whole_table(ranks, transport, tmp_path):
    for table, exported, queries, (by_vector, by_id) in ranks(3).run(after_a_run, transport, tmp_path):
        assert torch.equal(exported, table)
        expected = (F.normalize(queries, dim=-1) @ F.normalize(table).T).topk(7)
        torch.testing.assert_close(by_vector, tuple(expected))
        assert by_id[1][:, 0].tolist() == [4, 300] and by_id[1][0].sort()[0].tolist() == list(range(301))
    for name in ("v.txt", "v.bin.gz", "v.npy"):
        assert torch.equal(SharedEmbedding.from_vectors(tmp_path / name).full_tensor(), table)
    assert read_tokens(tmp_path / "v.txt")[:2] == ["w0", "w1"]


def load_vectors(size, transport, path, tokens):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module_file, "_LOAD_AT_ONCE_BYTES", 0 if size else 1000)
        table = SharedEmbedding.from_vectors(path, tokens, init=partial(nn.init.constant_, val=7))
    assert table.weight.requires_grad
    return during_a_run(size, transport, table, SharedEmbedding.full_tensor) if size else table.full_tensor()


@pytest.mark.parametrize("tokens", [None, ["c", "unknown", "a", "c"]])
def test_from_vectors_gives_the_same_rows_at_once_and_streamed_into_shards(ranks, transport, tmp_path, tokens):
    path = tmp_path / "v.txt"
    path.write_text("a 1 1 1\nb 2 2 2\nc 3 3 3\n")
    for table in [load_vectors(0, None, path, tokens), *ranks(2).run(load_vectors, 2, transport, path, tokens)]:
        assert table[:, 0].tolist() == ([3, 7, 1, 3] if tokens else [1, 2, 3])


def save_a_bad_token(transport, path):
    during_a_run(2, transport, shared(), lambda table: table.save_vectors(path, ["a b", *"123456789"]))


def test_a_refused_token_is_an_error_on_every_rank(ranks, transport, tmp_path):
    ranks(2).fails(ValueError, "'a b'", save_a_bad_token, transport, tmp_path / "v.txt")
    assert not list(tmp_path.iterdir())


def test_to_plain_leaves_the_original_alone():
    model = Tiny(SharedEmbedding(10, 3, init=lambda rows: rows.fill_(2)))
    exported = pickle.loads(pickle.dumps(to_plain(model)))
    assert type(exported.embed) is nn.Embedding and type(model.embed) is SharedEmbedding
    assert type(exported.embed.weight) is nn.Parameter and exported.embed.weight.eq(2).all()
    torch.testing.assert_close(
        torch.export.export(exported, (IDS.batches[0],)).module()(IDS.batches[0]), model(IDS.batches[0])
    )


def like_the_weight(table):
    zeros = torch.zeros_like(table.weight)
    zeros[torch.tensor([1])] = 1
    return float(zeros.sum()), torch.equal(table.weight, start()), torch.equal(table.weight, start().flip(0))


def in_a_run(action):
    return during_a_run(2, "auto", shared(), action)


def test_tensors_like_the_weight_are_whole(ranks):
    assert ranks(2).run(in_a_run, like_the_weight) == [(3, True, False)] * 2


def test_a_converted_copy_of_an_unallocated_weight_is_a_copy():
    table = SharedEmbedding(4, 2)
    with torch.no_grad():
        snapshot, before = table.weight.to("cpu", copy=True), table.full_tensor()
        table.weight.add_(1).copy_(snapshot)
    assert torch.equal(table.weight, before)


def from_one_tensor(size):
    values = start()
    model = Tiny(SharedEmbedding.from_pretrained(values, freeze=False))
    model.other = SharedEmbedding.from_pretrained(values, freeze=False)
    quiet_trainer(size).fit(model, IDS)
    return model.other.full_tensor()


@pytest.mark.parametrize("size", [1, 2])
def test_two_tables_that_start_from_one_tensor_stay_two(ranks, size):
    assert torch.equal(ranks(size).run(from_one_tensor, size)[0], start())
