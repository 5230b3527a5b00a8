"""`nearest`, against a stable sort of all scores."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from lightning_sharedemb import JointModule, SharedEmbedding, kernels
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import ranking
from lightning_sharedemb.kernels.cpu import launch
from lightning_sharedemb.queries import search
from tests.support.models import IDS, Scored, rank, shared, start
from tests.support.scenario import Loader, quiet_trainer


def by_sorting(rows, queries, k, metric, exclude):
    if metric == "cosine":
        rows, queries = F.normalize(rows, dim=1), F.normalize(queries, dim=1)
    all_scores = (queries @ rows.T).masked_fill(~rows.isfinite().all(1), -torch.inf)
    order = all_scores.argsort(dim=1, descending=True, stable=True).tolist()
    ids = [[each for each in some if each not in left_out][:k] for some, left_out in zip(order, exclude.tolist())]
    ids = torch.tensor(ids, dtype=torch.int64).view(-1, k)
    return all_scores.gather(1, ids), ids


def draw_rows(seed):
    """Small integers on one axis, so that scores are exact and many are equal. Some rows are not finite."""
    draw = random.Random(seed)
    rows = torch.zeros(draw.choice([2, 10, 67, 300]), 3)
    for row in rows:
        row[draw.randrange(3)] = draw.choice([-2, -1, 0, 1, 2, 4, torch.nan, torch.inf, -torch.inf])
    return rows


def compare(table, rows, seed):
    shared_draw, own_draw = random.Random(seed), torch.Generator().manual_seed(seed + 1000 * rank() * (seed % 2))
    width = shared_draw.randrange(len(rows))
    k, metric = shared_draw.randint(1, len(rows) - width), shared_draw.choice(search.METRICS)
    queries = torch.randint(-2, 3, (int(torch.randint(5, (), generator=own_draw)), 3), generator=own_draw).float()
    own_draw.manual_seed(seed + 1000 * rank() * (seed % 3))
    exclude = torch.randint(-1, len(rows), (len(queries), width), generator=own_draw)
    blocks = {
        "_CACHED_ELEMENTS": shared_draw.choice([1, 200, 1 << 18]),
        "_QUERIES_AT_ONCE": shared_draw.choice([2, 99]),
        "_TILE": shared_draw.choice([1, 16]),
    }
    way = shared_draw.choice([{}, {"_MOST_BY_INSERTION": 0}, {"keep_best": ranking.keep_best}])
    with patched(search, **blocks), patched(kernels, **way):
        found = table.nearest(queries, k, metric=metric, exclude=exclude)
    torch.testing.assert_close(found, by_sorting(rows, queries, k, metric, exclude), msg=lambda text: f"{seed}: {text}")


def test_any_search_gives_the_order_of_a_stable_sort():
    for seed in range(200):
        compare(SharedEmbedding.from_pretrained(rows := draw_rows(seed)), rows, seed)


def search_sharded(transport):
    for table_seed in range(8):
        rows = draw_rows(table_seed)
        model = Scored(SharedEmbedding.from_pretrained(rows.clone()), validation_step=lambda *_: None)
        quiet_trainer(3, {"transport": transport}).validate(model, IDS, verbose=False)
        assert len(model.embed.local_rows) < len(rows)
        for seed in range(12):
            compare(model.embed, rows, 12 * table_seed + seed)


def test_a_sharded_search_gives_the_order_of_a_stable_sort_whatever_each_rank_asks(ranks, transport):
    ranks(3).run(search_sharded, transport)


def search_from_a_placed_model(transport):
    def look(self, *_):
        self.seen.append(self.embed.nearest(torch.eye(3)[: 1 + rank()], 4, metric="dot", exclude=[rank()]))

    table = shared()
    joint = JointModule({"a": Scored(table), "b": Scored(table, validation_step=look)})
    trainer = quiet_trainer(3, {"transport": transport, "placement": {"a": [0], "b": [1, 2]}}, precision="bf16-mixed")
    trainer.validate(joint, {"a": IDS, "b": Loader(*IDS.batches[:2])}, verbose=False)
    return joint["b"].seen


def test_a_placed_model_searches_the_rows_of_ranks_that_do_not_run_it(ranks, transport):
    for number, found in enumerate(ranks(3).run(search_from_a_placed_model, transport)):
        queries = torch.eye(3)[: 1 + number]
        expected = by_sorting(start(), queries, 4, "dot", torch.full((len(queries), 1), number))
        torch.testing.assert_close(found, [expected] * (2 if number else 0))


def search_unevenly(transport, counts):
    """Each rank has its count of batches."""

    def look(self, ids, *_):
        self.seen.append(self.embed.nearest(ids, 4, metric="dot", exclude=[rank()]))

    def train(self, ids, _):
        look(self, ids)
        return 0 * self.loss(ids)

    model = Scored(training_step=train, validation_step=look, predict_step=look)
    batches = IDS.batches[: counts[rank()]]
    trainer = quiet_trainer(3, {"transport": transport})
    trainer.fit(model, Loader(*batches))
    trainer.validate(model, Loader(*batches), verbose=False)
    trainer.predict(model, iter(batches))
    for ids in batches:
        look(model, ids)
    trainer.strategy.barrier()
    return model.seen


@pytest.mark.parametrize("counts", [(3, 0, 2), (2, 2, 2)], ids=str)
def test_ranks_search_as_often_as_they_like(ranks, transport, counts):
    for number, found in enumerate(ranks(3).run(search_unevenly, transport, counts)):
        exclude = torch.full((4, 1), number)
        expected = [by_sorting(start(), start()[ids], 4, "dot", exclude) for ids in IDS.batches[: counts[number]]]
        torch.testing.assert_close(found, expected * 4)


@pytest.mark.parametrize("most_by_insertion", [0, 1024])
def test_a_finite_row_whose_score_overflows_comes_first(most_by_insertion):
    rows = torch.tensor([[1, 1], [torch.inf, 1], [3e38, 3e38], [2, 2], [-3e38, -3e38], [3e38, 2e38]])
    with patched(kernels, _MOST_BY_INSERTION=most_by_insertion):
        scores, ids = SharedEmbedding.from_pretrained(rows).nearest(torch.ones(2), 6, metric="dot")
    assert ids.tolist() == [2, 5, 3, 0, 1, 4]
    assert scores.tolist() == [torch.inf, torch.inf, 4, 2, -torch.inf, -torch.inf]


@pytest.mark.parametrize("metric", search.METRICS)
def test_nearest_takes_ids_as_queries_and_one_exclude_list_for_all(metric):
    rows, ids = torch.randn(5000, 8, generator=torch.Generator().manual_seed(0)), torch.arange(6).view(2, 3)
    found = SharedEmbedding.from_pretrained(rows).nearest(ids, 5, metric=metric, exclude=[0, 4, 4, -1])
    expected = by_sorting(rows, rows[:6], 5, metric, torch.tensor([[0, 4]] * 6))
    torch.testing.assert_close(found, tuple(part.view(2, 3, 5) for part in expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_search_on_several_threads_gives_the_order_of_a_stable_sort(dtype):
    draw = torch.Generator().manual_seed(0)
    rows, queries = (torch.randint(-9, 10, (count, 4), generator=draw).to(dtype) for count in (700, 1300))
    exclude, wide = torch.randint(-1, 700, (1300, 30), generator=draw), torch.promote_types(dtype, torch.float32)
    with patched(launch, MIN_ELEMENTS_PER_THREAD=1), patched(torch, get_num_threads=lambda: 3):
        found = SharedEmbedding.from_pretrained(rows).nearest(queries, 20, metric="dot", exclude=exclude)
    torch.testing.assert_close(found, by_sorting(rows.to(wide), queries.to(wide), 20, "dot", exclude))


@pytest.mark.parametrize("metric", search.METRICS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rows_tie_whatever_the_rounding(dtype, metric):
    draw = torch.Generator().manual_seed(0)
    for rows, width, count in product([3, 23, 257, 259], [3, 64, 300], [1, 3, 5, 6, 17, 40, 1024, 1029]):
        table = SharedEmbedding.from_pretrained(torch.randn(width, dtype=dtype, generator=draw).repeat(rows, 1))
        scores, ids = table.nearest(torch.randn(count, width, dtype=dtype, generator=draw), 3, metric=metric)
        assert ids.tolist() == [[0, 1, 2]] * count, (rows, width, count)
        assert torch.equal(scores, scores[:, :1].expand(-1, 3)), (rows, width, count)


def test_a_query_that_is_not_finite_scores_nan_and_leaves_the_others_alone():
    scores, ids = shared().nearest(torch.tensor([[1, torch.inf, 0], [1, 2, 3]]), 2)
    assert scores[0].isnan().all()
    torch.testing.assert_close((scores[1], ids[1]), shared().nearest(torch.tensor([1.0, 2, 3]), 2))


@pytest.mark.parametrize(
    ("kind", "match", "options"),
    [
        (ValueError, "metric='l2'.*'cosine' or 'dot'", {"metric": "l2"}),
        (TypeError, "exclude holds torch.bool", {"exclude": torch.ones(2, 10, dtype=torch.bool)}),
        (TypeError, "exclude holds torch.float32", {"exclude": torch.ones(2, 1)}),
        (ValueError, r"shape \(3, 1\).*\(2,\) queries", {"exclude": torch.ones(3, 1, dtype=torch.int64)}),
        (IndexError, "id 10.*rows 0 to 9", {"exclude": [[1], [10]]}),
        (IndexError, "id -100.*Pad with -1", {"exclude": [[1], [-100]]}),
        (ValueError, "only 8 rows, and k=9", {"exclude": [[1, 1, -1], [1, 2, 2]]}),
    ],
)
def test_nearest_refuses_a_bad_metric_or_exclude(kind, match, options):
    with pytest.raises(kind, match=match):
        shared().nearest(torch.ones(2, 3), 9, **options)
