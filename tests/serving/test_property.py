"""Whatever happens to a model, a served copy that follows its folder is equal to it."""

import random

import pytest
import torch

from lightning_sharedemb import load_published, publish
from tests.serving.support import (
    ALL_KEYS,
    ROWS,
    Ranker,
    assert_serves,
    batch_of,
    contents,
    files_in,
    give_keys,
    manifest_of,
    small_parts,
)
from tests.support.models import rank
from tests.support.scenario import Loader, quiet_trainer
from tests.support.sweeps import draws


class Changing(Ranker):
    """Some steps write to its weights, and some publish it."""

    def __init__(self, rows, seed, folder, bits):
        super().__init__(rows)
        self.chance, self.folder, self.bits = random.Random(seed), folder, bits

    def on_train_batch_end(self, *_):
        self.write()
        if self.chance.random() < 0.3:
            publish(self, self.folder, bits=self.bits)
            assert_serves(load_published(Ranker(), self.folder), self.of_first_rank())

    @torch.no_grad()
    def write(self):
        row, value = self.chance.randrange(ROWS), self.chance.random()
        match self.chance.randrange(8):
            case 0:
                self.items.weight[row] = value
            case 1:
                self.narrow.weight.data[row] = value
            case 2:
                self.bags.weight.mul_(value)
            case 3:
                torch.manual_seed(row)
                give_keys(self.narrow_users, ALL_KEYS[torch.randperm(len(ALL_KEYS))[: 2 * row]])

    def of_first_rank(self):
        return self.trainer.strategy.broadcast(contents(self, self.bits))


def one_day(seed, day, size, transport, rows, bits, folder, checkpoint):
    torch.manual_seed(seed)
    model = Changing(rows, f"{seed} {day}", folder, bits)
    trainer = quiet_trainer(size, {"transport": transport}, max_epochs=day + 1)
    steps = random.Random(f"{seed} {day}").choice([1, 2, 5])
    loader = Loader(*[batch_of(hash((seed, day, step, rank())), samples=4) for step in range(steps)])
    with small_parts(150 + 100 * (seed % 4)):
        trainer.fit(model, loader, ckpt_path=checkpoint if day else None)
        trainer.save_checkpoint(checkpoint)
        model.write()
        publish(model, folder, bits=bits)
    return model.of_first_rank()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(draws(3, 60)))
def test_a_served_model_follows_training_writes_growth_eviction_and_other_ranks(ranks, tmp_path, seed):
    chance, folder = random.Random(seed), tmp_path / "published"
    follower, laggard, rows, bits = Ranker(), Ranker(), ROWS, [None, 8, 4][seed % 3]
    for day in range(6):
        size, transport = chance.choice([1, 2, 3]), chance.choice(["shared_memory", "collective"])
        rows += chance.choice([0, 0, 1, 11])
        bits = chance.choice([None, 8, 4]) if chance.random() < 0.15 else bits
        expected = ranks(size).run(one_day, seed, day, size, transport, rows, bits, folder, tmp_path / "last.ckpt")[0]
        for served in [follower, Ranker(rows), *[laggard] * (day % 2)]:
            assert load_published(served, folder) is served
            assert_serves(served, expected)
        tables = manifest_of(folder)["tables"]
        named = [file for table in tables for part in table["parts"] for file in part["files"]]
        assert len(files_in(folder)) == len(named) + 2


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(draws(6, 300)))
def test_a_served_table_follows_any_coming_and_going_of_keys(tmp_path, seed):
    chance, bits = random.Random(seed), [None, 8, 4][seed % 3]
    torch.manual_seed(seed)
    model, follower, laggard, rows = Ranker(), Ranker(), Ranker(), {}
    model.narrow.weight.data.zero_()
    for _ in range(12):
        for key in chance.sample(sorted(rows), min(len(rows), chance.choice([0, 0, 1, 3, 60]))):
            del rows[key]
        for key in chance.sample(ALL_KEYS.tolist(), chance.choice([0, 1, 3, 70])):
            rows[key] = torch.randn(6)
        if chance.random() < 0.2:
            model.users.load_state_dict({**model.users.state_dict(), "seed": torch.tensor(chance.randrange(99))})
        give_keys(model.users, torch.tensor([*rows], dtype=torch.int64), torch.stack([*rows.values(), torch.zeros(6)]))
        with small_parts(400):
            publish(model, tmp_path, bits=bits)
        for served in [follower, *[laggard] * (chance.random() < 0.3)]:
            assert_serves(load_published(served, tmp_path), contents(model, bits))
