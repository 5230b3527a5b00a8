"""BatchNorm statistics and computed values reach every rank of their model."""

import time
from datetime import timedelta

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_sharedemb import JointModule, StatisticsSync, broadcast
from lightning_sharedemb.transport import tensors
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, quiet_trainer


class Normed(L.LightningModule):
    """Rank r sees data of mean 10 r."""

    def __init__(self, layers=1):
        super().__init__()
        self.norms = nn.Sequential(*(nn.BatchNorm1d(2, momentum=0.5) for _ in range(layers)))
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.count = torchmetrics.SumMetric()
        self.count.register_buffer("inner", torch.zeros(()))
        self.means, self.scales = [], []

    def forward(self, batch):
        return self.norms(batch + 10 * self.global_rank)

    def training_step(self, batch, _):
        self.scales.append(float(self.scale))
        self.count.update(self.global_rank + 1)
        self.count.inner += self.global_rank
        return self(batch).sin().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.means.append(float(self.norms[0].running_mean[0]))
        self.scale.fill_(100 * self.global_rank + batch_idx)

    def validation_step(self, batch, _):
        self.log("score", self.norms(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


DATA = Loader(*[torch.tensor([[-1.0, 0.0], [1.0, 2.0]])] * 3)


def fit_normed(size, strategy, **arguments):
    model = Normed()
    trainer = quiet_trainer(size, strategy, callbacks=[StatisticsSync(**arguments)])
    trainer.fit(model, DATA)
    return model.means, model.scales, float(model.count.sum_value), float(model.count.inner)


@pytest.mark.parametrize("strategy", [{"transport": "shared_memory"}, {"transport": "collective"}, "ddp"])
@pytest.mark.parametrize(
    ("arguments", "mean"), [({}, 0), ({"group_src": 1}, 10), ({"mode": "average"}, 5)], ids=["first", "second", "mean"]
)
def test_statistics_agree_after_each_batch(ranks, strategy, arguments, mean):
    for rank, (means, _, count, inner) in enumerate(ranks(2).run(fit_normed, 2, strategy, **arguments)):
        assert means == pytest.approx([mean * 0.5, mean * 0.75, mean * 0.875])
        assert (count, inner) == (3 * (rank + 1), 3 * rank) or strategy == "ddp"  # DDP copies every buffer itself


@pytest.mark.parametrize("strategy", [{}, "ddp"])
def test_a_formula_on_the_source_rank_is_seen_in_the_next_batch(ranks, strategy):
    for _, scales, *_ in ranks(2).run(fit_normed, 2, strategy, names=["sca*"], group_src=1):
        assert scales == [1, 100, 101]


@pytest.mark.parametrize("strategy", [{}, "auto"])
def test_statistics_sync_does_nothing_on_one_rank(ranks, strategy):
    assert ranks(1).run(fit_normed, 1, strategy, names="scale")[0][:2] == ([0, 0, 0], [1, 0, 1])


def fit_placed(transport):
    joint = JointModule({"a": Normed(), "b": Normed()})
    strategy = {"transport": transport, "placement": {"a": [0, 1], "b": [1, 2]}}
    quiet_trainer(3, strategy, callbacks=[StatisticsSync(["b.scale"], group_src=1)]).fit(joint, DATA)
    return {name: (m.means[-1:], m.scales, float(m.norms[0].running_mean[0])) for name, m in joint.models.items()}


def test_statistics_sync_acts_within_each_models_own_ranks(ranks, transport):
    first, middle, last = ranks(3).run(fit_placed, transport)
    assert first == {"a": ([8.75], [1, 0, 1], 8.75), "b": ([], [], 17.5)}
    assert middle == {"a": ([8.75], [1, 100, 101], 8.75), "b": ([17.5], [1, 200, 201], 17.5)}
    assert last == {"a": ([], [], 8.75), "b": ([17.5], [1, 200, 201], 17.5)}


def count_transfers():
    model, sync, calls = Normed(layers=20), StatisticsSync(), []
    stock = tensors.broadcast

    def counting(world, tag, tensor, *args):
        calls.append(tensor.dtype)
        return stock(world, tag, tensor, *args)

    class Probe(L.Callback):
        def on_train_end(self, trainer, module):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tensors, "broadcast", counting)
                sync.on_train_batch_end()

    quiet_trainer(2, callbacks=[sync, Probe()]).fit(model, DATA)
    return calls


def test_statistics_sync_makes_one_transfer_for_each_dtype(ranks):
    assert ranks(2).run(count_transfers) == [[torch.float32, torch.int64]] * 2


class Telling(L.LightningModule):
    def __init__(self, value):
        super().__init__()
        self.layer, self.value, self.heard = nn.Linear(1, 1), value, []

    def forward(self, batch):
        told = broadcast(self.value(self.global_rank) * self.layer.bias.pow(0), group_src=1)
        self.heard.append((float(told.sum()), told.requires_grad))
        return self.layer(batch)

    def training_step(self, batch, _):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def tell(strategy, length):
    model = Telling(lambda rank: torch.full((length,), float(rank)))
    quiet_trainer(3, strategy).fit(model, Loader(torch.ones(1)))
    return model.heard


@pytest.mark.parametrize("strategy", [{"transport": "shared_memory"}, {"transport": "collective"}, "ddp"])
@pytest.mark.parametrize("length", [0, 1, 100_000])
def test_broadcast_inside_forward_gives_the_sources_value_without_a_gradient(ranks, strategy, length):
    assert ranks(3).run(tell, strategy, length) == [[(length, False)]] * 3


def tell_placed(transport):
    joint = JointModule({name: Telling(lambda rank: torch.tensor([float(rank)])) for name in "ab"})
    quiet_trainer(3, {"transport": transport, "placement": {"a": [0, 1], "b": [1, 2]}}).fit(
        joint, Loader(torch.ones(1))
    )
    return [value for model in joint.models.values() for value, _ in model.heard]


def test_broadcast_finds_the_running_models_ranks(ranks, transport):
    assert ranks(3).run(tell_placed, transport) == [[1], [1, 2], [2]]


def wait_under_ddp(folder):
    def tell_late(rank):
        while rank == 1 and model.heard and not (folder / "ended").exists():
            time.sleep(0.05)
        return torch.ones(1)

    model = Telling(tell_late)
    try:
        quiet_trainer(2, DDPStrategy(timeout=timedelta(seconds=5))).fit(model, Loader(*[torch.ones(1)] * 2))
    finally:
        (folder / "ended").touch()


def test_a_wait_in_broadcast_under_ddp_has_the_timeout_of_ddp(tmp_path):
    with Ranks(2) as own:
        own.fails(TimeoutError, ["rank 0 waited 5 s at broadcast()"], wait_under_ddp, tmp_path, seconds=60)


def test_broadcast_outside_a_run_returns_the_value():
    value = torch.ones(2)
    assert broadcast(value) is value


def tell_unlike(transport, what):
    values = {
        "shape": lambda rank: torch.ones(rank + 1),
        "dtype": lambda rank: torch.ones(1).to([float, torch.float32][rank]),
    }
    quiet_trainer(2, {"transport": transport}).fit(Telling(values[what]), Loader(torch.ones(1)))


def tell_from_own_rank():
    model = Telling(None)
    model.on_train_start = lambda: broadcast(torch.ones(1), model.global_rank)
    quiet_trainer(2).fit(model, Loader(torch.ones(1)))


def test_ranks_that_broadcast_from_different_sources_are_out_of_step(ranks):
    ranks(2).fails(RuntimeError, ["out of step", "from rank 0", "from rank 1"], tell_from_own_rank)


def test_mistakes_with_statistics_sync_and_broadcast_are_errors_on_every_rank(ranks, transport):
    strategy = {"transport": transport}
    ranks(2).fails(ValueError, ["'missing*'", "matches no"], fit_normed, 2, strategy, names=["scale", "missing*"])
    ranks(2).fails(ValueError, ["group_src=2", "0 to 1"], fit_normed, 2, strategy, group_src=2)
    ranks(2).fails(ValueError, ["broadcast()", "(1,)", "(2,)"], tell_unlike, transport, "shape")
    ranks(2).fails(ValueError, ["broadcast()", "float64", "float32"], tell_unlike, transport, "dtype")
    with pytest.raises(ValueError, match="mode must be"):
        StatisticsSync(mode="sum")


def score_and_reload(transport, folder):
    model, saver = Normed(), ModelCheckpoint(folder)
    trainer = quiet_trainer(2, {"transport": transport}, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(model, DATA, DATA)
    reloaded = Normed.load_from_checkpoint(saver.best_model_path).eval()
    scores = (float(each.eval().norms(DATA.batches[0]).detach().square().mean()) for each in (reloaded, model))
    return float(trainer.callback_metrics["score"]), *scores


def test_the_logged_score_is_the_saved_models_without_statistics_sync(ranks, transport, tmp_path):
    for logged, saved, in_memory in ranks(2).run(score_and_reload, transport, tmp_path):
        assert saved == pytest.approx(logged, abs=1e-6)
        assert in_memory == saved


def grow_a_buffer(persistent):
    model = Normed()
    model.register_buffer("cache", torch.zeros(1), persistent=persistent)
    model.on_train_start = lambda: setattr(model, "cache", torch.zeros(2 + model.global_rank))
    quiet_trainer(2).fit(model, DATA, DATA)
    return len(model.cache)


def test_a_buffer_whose_shape_differs_between_ranks_is_refused_unless_it_is_a_cache(ranks):
    assert ranks(2).run(grow_a_buffer, False) == [2, 3]
    ranks(2).fails(ValueError, ["'cache'", "[(2,), (3,)]", "persistent=False"], grow_a_buffer, True)
