"""Placed models evaluate side by side, so ranks skip different loaders."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from lightning_sharedemb import JointModule
from tests.support.models import Tiny, shared
from tests.support.samples import Stream
from tests.support.scenario import quiet_trainer
from tests.support.sweeps import draws


class SizedStream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))

    def __len__(self):
        return self.count


LOADERS = [
    lambda count: DataLoader(range(count)),
    lambda count: DataLoader(SizedStream(count)),
    lambda count: Stream(DataLoader(range(count))),
]


class Gathering(Tiny):
    def on_validation_start(self):
        self.all_gather(torch.zeros(1))

    def validation_step(self, ids, batch_idx):
        self(ids)
        self.seen.append(self.all_gather(ids).flatten().tolist())

    test_step = predict_step = validation_step
    on_test_start = on_predict_start = on_validation_start


def evaluate(transport, stage, placement, loaders):
    words = shared()
    models = {name: Gathering(words) for name in placement}
    trainer = quiet_trainer(3, {"transport": transport, "placement": placement}, use_distributed_sampler=False)
    getattr(trainer, stage)(
        JointModule(models), {name: LOADERS[kind](count) for name, (kind, count) in loaders.items()}
    )
    return {name: model.seen for name, model in models.items()}


@pytest.mark.sweep
def test_any_placement_evaluates_every_batch_of_loaders_with_and_without_a_length(ranks):
    for seed in range(draws(8, 150)):
        draw = random.Random(seed)
        placement = {name: sorted(draw.sample(range(3), draw.randint(1, 3))) for name in "abc"}
        placement["c"] = sorted({*placement["c"], *({0, 1, 2} - {*placement["a"], *placement["b"]})})
        loaders = {name: (draw.randrange(len(LOADERS)), draw.randint(1, 3)) for name in placement}
        case = draw.choice(["shared_memory", "collective"]), draw.choice(["validate", "test", "predict"])
        for number, seen in enumerate(ranks(3).run(evaluate, *case, placement, loaders)):
            for name, group in placement.items():
                expected = [[index] * len(group) for index in range(loaders[name][1])] if number in group else []
                assert seen[name] == expected, seed


def evaluate_with_an_empty_last_loader():
    words = shared()
    models = {name: Tiny(words, validation_step=lambda self, ids, *_: self.seen.append(int(ids))) for name in "ab"}
    empty = DataLoader(range(4), sampler=SubsetRandomSampler([]))
    trainer = quiet_trainer(2, {"placement": {"a": [0], "b": [0, 1]}})
    trainer.validate(JointModule(models), {"a": LOADERS[2](2), "b": [DataLoader(range(4)), empty]}, verbose=False)
    return [model.seen for model in models.values()]


def test_ranks_stay_in_step_if_only_some_start_an_empty_last_loader(ranks):
    assert ranks(2).run(evaluate_with_an_empty_last_loader) == [[[0, 1], [0, 2]], [[], [1, 3]]]
