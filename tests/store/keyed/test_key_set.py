"""The store of a keyed table, against plain dictionaries."""

import random

import numpy as np
import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.store.keyed.key_set import SEGMENTS, Field, KeySet
from lightning_sharedemb.transport import segments

COUNT = 1 << 17
PATTERNS = {
    "consecutive": np.arange(COUNT),
    "multiples of the ranks": np.arange(COUNT) * 24,
    "multiples of 2^32": np.arange(COUNT) << 32,
    "the highest bits": np.arange(COUNT) << 47,
    "timestamps": 1_700_000_000 * 10**9 + np.arange(COUNT) * 10**9,
}


@pytest.mark.parametrize("memory", [segments.private, segments.Segments])
def test_keys_come_and_go_with_their_columns(memory):
    for seed in range(12):
        draw, keys, steps = random.Random(seed), KeySet(memory(), 0, (), torch.int64), {}
        extra = keys.attach(Field(SEGMENTS, (2,), torch.float32), "keys", 1)
        extra.fill, pool = 7.0, [draw.getrandbits(64) - 2**63 for _ in range(draw.choice([5, 80, 900]))]
        for step in range(100, 160):
            batch = np.array(draw.sample(pool, draw.randrange(len(pool) // 2)), np.int64)
            places = keys.find(batch)
            assert (places >= 0).tolist() == [key in steps for key in batch.tolist()]
            keys.reserve(len(keys) + len(batch), "keys", 1)
            keys.touch(places[places >= 0], step)
            added, new = keys.add(batch[places < 0], step), torch.from_numpy(batch[places < 0])
            assert (keys.values(extra.field)[added] == 7).all()
            keys.values(keys.payload)[added], keys.values(extra.field)[added, 1] = ~new, (new % 99).float()
            keys.remove_until(limit := step - 1 - seed % 5)
            steps = {key: last for key, last in (steps | dict.fromkeys(batch.tolist(), step)).items() if last > limit}
            assert dict(keys.values(keys.entries).tolist()) == steps and len(keys) == len(steps)
            assert torch.equal(keys.values(keys.payload), ~keys.keys())
            assert torch.equal(keys.values(extra.field)[:, 1].long(), keys.keys() % 99)


def test_growing_copies_no_row():
    keys = KeySet(segments.private(), 0, (64,), torch.float32)
    keys.reserve(1, "keys", 1)
    keys.add(np.arange(1), 0)
    first = keys.values(keys.payload)
    keys.reserve(50_000, "keys", 1)
    keys.add(np.arange(1, 50_000), 0)
    keys.values(keys.payload).fill_(3)
    assert first.data_ptr() != keys.values(keys.payload).data_ptr() and (first == 3).all()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_keys_in_a_pattern_spread_as_random_ones_do(pattern):
    """Over the owners, and in one owner's index, where chance leaves runs of about 50 at this load."""
    for ranks in (2, 3, 8):
        owners = kernels.on_keys().owners(PATTERNS[pattern], ranks)
        assert np.abs(np.bincount(owners) - COUNT / ranks).max() < 5 * (COUNT / ranks) ** 0.5
        keys, own = KeySet(segments.private(), 0, (), torch.int64), PATTERNS[pattern][owners == 0]
        keys.reserve(len(own), "keys", 1)
        keys.add(own, 0)
        assert np.diff(np.flatnonzero(keys._index() == 0)).max() < 100
