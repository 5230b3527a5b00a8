"""A job on numbered samples, which notes what each rank is given, and the same job in plain torch."""

from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

from lightning_sharedemb import JointModule, SharedEmbedding
from tests.support.models import rank
from tests.support.scenario import MAKERS, assert_same, code_paths, quiet_trainer

SPLIT_FOR_US = ("in order", "shuffled", "custom sampler", "batch sampler", "own DistributedSampler")
SPLIT_BY_HAND = ("uneven", "uneven stream")
ROWS = 7


@dataclass(frozen=True)
class Job:
    size: int = 2
    transport: str = "auto"
    samples: int = 9
    batch_size: int = 2
    loader: str = "in order"
    drop_last: bool = False
    optimizer: str = "sgd"
    accumulate: int = 1
    has_norm: bool = False
    """A synchronized BatchNorm."""
    placement: tuple | None = None
    """For a JointModule, the ranks of each of its two models."""
    turns: tuple | None = None
    hosts: int = 1
    like_nccl: bool = False

    @property
    def groups(self):
        return dict(zip("ab", self.placement)) if self.placement else {"": tuple(range(self.size))}


class Stream:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def loader_of(job, group, is_training):
    data, options = range(job.samples), {"batch_size": job.batch_size, "drop_last": job.drop_last and is_training}
    position = group.index(rank()) if rank() in group else 0
    if job.loader in SPLIT_BY_HAND:  # later ranks get more, and the first may get nothing
        first, end = (job.samples * edge**2 // len(group) ** 2 for edge in (position, position + 1))
        loader = DataLoader(data[first:end], batch_size=job.batch_size)
        return loader if job.loader == "uneven" else Stream(loader)
    if job.loader == "batch sampler":
        return DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), **options))
    samplers = {
        "in order": None,
        "shuffled": RandomSampler(data),
        "custom sampler": SubsetRandomSampler(data, torch.Generator().manual_seed(rank())),
        "own DistributedSampler": DistributedSampler(data, len(group), position),
    }
    return DataLoader(data, sampler=samplers[job.loader], **options)


class Net(L.LightningModule):
    def __init__(self, job, embed, group):
        super().__init__()
        self.job, self.group, self.embed, self.head = job, group, embed, nn.Linear(4, 1)
        self.norm = nn.BatchNorm1d(2, eps=0.1) if job.has_norm else nn.Identity()
        self.accuracy, self.ranking = torchmetrics.Accuracy("binary"), torchmetrics.retrieval.RetrievalMRR()
        self.every, self.count = torchmetrics.CatMetric(), torchmetrics.SumMetric()
        self.trained, self.evaluated, self.predicted = [], [], []

    def forward(self, samples):
        return self.head(self.norm(self.embed(samples % ROWS).view(-1, 2, 2)).flatten(1))[:, 0] + samples / 64

    def losses(self, samples):
        return F.binary_cross_entropy_with_logits(self(samples), (samples % 2).double(), reduction="none")

    def training_step(self, samples, batch_idx):
        self.trained.append((self.current_epoch, self.global_step, batch_idx, samples.tolist()))
        self.log("size", float(len(samples)), on_step=True, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("mean", samples.double().mean(), on_step=False, on_epoch=True)
        self.count.update(len(samples))
        self.log("count", self.count, on_step=False, on_epoch=True)
        return self.losses(samples).mean()

    def validation_step(self, samples, batch_idx):
        self.evaluated += samples.tolist()
        losses, scores, labels = self.losses(samples), self(samples).sigmoid(), samples % 2
        self.log("loss", losses.mean())
        self.log("synced", losses.mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("worst", losses.max(), reduce_fx="max")
        self.accuracy.update(scores, labels)
        self.ranking.update(scores, labels, samples % 3)
        self.every.update(samples.double())
        self.log_dict({"accuracy": self.accuracy, "ranking": self.ranking})

    def on_validation_epoch_end(self):
        self.log("total", self.every.compute().sum())
        self.every.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, samples, batch_idx):
        self.predicted += samples.tolist()
        return self(samples)

    def scores(self):
        samples = torch.arange(self.job.samples)
        losses, scores, labels = self.eval().losses(samples), self(samples).sigmoid(), samples % 2
        found = {"loss": losses.mean(), "synced_epoch": losses.mean(), "worst": losses.max(), "total": samples.sum()}
        found |= {"accuracy": self.accuracy(scores, labels), "ranking": self.ranking(scores, labels, samples % 3)}
        return {key: value.item() for key, value in found.items()}

    def train_dataloader(self):
        return loader_of(self.job, self.group, is_training=True)

    def val_dataloader(self):
        return loader_of(self.job, self.group, is_training=False)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        return MAKERS[self.job.optimizer](self.parameters())


def build(job, kind):
    torch.manual_seed(0)
    embed = kind.from_pretrained(torch.randn(ROWS, 4, dtype=torch.float64), freeze=False)
    torch.manual_seed(1)
    return {name: Net(job, embed, group).double() for name, group in job.groups.items()}


def state_of(models):
    return {f"{name}.{key}": value.clone() for name, net in models.items() for key, value in net.state_dict().items()}


def run(job):
    models = build(job, SharedEmbedding)
    root = JointModule(models, turns=job.turns) if job.placement else models[""]
    trainer = quiet_trainer(
        job.size // job.hosts,
        {"transport": job.transport, "placement": job.groups if job.placement else None},
        num_nodes=job.hosts,
        max_epochs=2,
        accumulate_grad_batches=job.accumulate,
        sync_batchnorm=job.has_norm and job.size > 1,
        use_distributed_sampler=job.loader not in SPLIT_BY_HAND,
        num_sanity_val_steps=0,
        precision="64-true",
    )
    with code_paths(job.like_nccl):
        trainer.fit(root)
        fitted = {key: value.item() for key, value in trainer.callback_metrics.items()}
        (tested,) = trainer.test(root, verbose=False)
        trainer.predict(root)
    visits = {name: (net.trained, net.evaluated, net.predicted) for name, net in models.items()}
    return visits, state_of(models), fitted, tested


def replay(job, trained):
    """One process, on the batches that the ranks were given. `trained` has a list of them for each model and rank."""
    models, batches = build(job, nn.Embedding), {}
    for name, of_ranks in trained.items():
        for _, step, index, samples in (visit for visits in of_ranks for visit in visits):
            batches.setdefault(step, {}).setdefault((name, index), []).append(samples)
    first, *others = models.values()
    optimizers = [MAKERS[job.optimizer](first.parameters())]
    optimizers += [MAKERS[job.optimizer]([*net.head.parameters(), *net.norm.parameters()]) for net in others]
    for step in sorted(batches):
        for (name, _), parts in sorted(batches[step].items()):
            losses = models[name].losses(torch.tensor([sample for part in parts for sample in part]))
            total = sum(part.mean() for part in losses.split([len(part) for part in parts]))
            (total / len(job.groups[name]) / job.accumulate).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return models


def check(ranks, job):
    results = ranks(job.size, job.hosts).run(run, job)
    trained = {name: [visits[name][0] for visits, *_ in results] for name in job.groups}
    models = replay(job, trained)
    assert_same([state for _, state, *_ in results], state_of(models), 1e-9)
    for name, group in job.groups.items():
        for part, passes in ((1, 3), (2, 1)):  # two validations and a test; a prediction
            visited = sorted(sample for visits, *_ in results for sample in visits[name][part])
            assert visited == sorted([*range(job.samples)] * passes)
        _check_training(job, name, [trained[name][number] for number in group])
        last = [sample for visits in trained[name] for epoch, *_, batch in visits if epoch == 1 for sample in batch]
        logged = {"size_epoch": len(last), "count": len(last), "mean": sum(last) / len(last)}
        prefix, scores = name and f"{name}/", models[name].scores()
        for *_, fitted, tested in results:
            for found, expected in ((fitted, scores | logged), (tested, scores)):
                # Lightning and torchmetrics keep some sums in float32.
                torch.testing.assert_close(
                    {key: found[prefix + key] for key in expected}, expected, rtol=1e-6, atol=1e-6, check_dtype=False
                )


def _check_training(job, name, of_ranks):
    """An epoch begins with one whole pass. Only a model whose loader is the shorter one goes on with another."""
    joined = len(of_ranks) * job.batch_size
    kept = job.samples - job.samples % joined * (job.drop_last and job.loader in SPLIT_FOR_US)
    is_longest = len({len(group) for group in job.groups.values()}) == 1
    is_longest &= not job.turns or job.turns.count(name) == min(map(job.turns.count, job.groups))
    for epoch in range(2):
        own = [[visit for visit in visits if visit[0] == epoch] for visits in of_ranks]
        visits = sorted((visit for visits in own for visit in visits), key=lambda visit: visit[2])
        samples = [sample for *_, batch in visits for sample in batch]
        assert len(set(samples[:kept])) == kept and (len(samples) == kept or not is_longest)
        assert all(0 < len(batch) <= job.batch_size for *_, batch in visits)
        if job.loader in SPLIT_FOR_US and job.batch_size > 1 and job.samples >= len(own):
            assert len({len(visits) for visits in own}) == 1
        if job.turns:
            assert all(job.turns[step % len(job.turns)] == name for _, step, *_ in visits)
