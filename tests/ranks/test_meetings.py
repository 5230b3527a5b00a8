"""What meetings compute, and what they cost."""

import math
import random
from collections import defaultdict, deque
from functools import reduce

import pytest

from lightning_sharedemb.ranks import meetings
from tests.support import traffic
from tests.support.ranks import Ranks


def meet(values):
    """Follow every rank's hops with a queue between each two. Returns the results, and each rank's messages."""
    size, queues, sent = len(values), defaultdict(deque), [0] * len(values)

    def follow(rank, value):
        for targets, sources in meetings.hops(rank, size):
            for target in targets:
                assert rank in meetings.partners(target, size)
                queues[rank, target].append(value)
                sent[rank] += 1
            while not all(source == rank or queues[source, rank] for source in sources):
                yield
            found = [value if source == rank else queues[source, rank].popleft() for source in sources]
            value = reduce(meetings.merge, found)
        results[rank] = value

    results, running = [None] * size, [follow(rank, value) for rank, value in enumerate(values)]
    for _ in range(size + 2):
        for each in running:
            next(each, None)
    assert not any(queues.values())
    return results, sent


@pytest.mark.parametrize("size", [*range(1, 20), 33, 100, 512])
def test_every_rank_gets_the_same_value_from_few_messages(size):
    draw = random.Random(size)
    values = [({rank}, draw.randrange(1000), draw.gauss(0, 1)) for rank in range(size)]
    results, sent = meet(values)
    _, numbers, floats = zip(*values)
    assert results[0] == (set(range(size)), max(numbers), pytest.approx(sum(floats)))
    assert results == [results[0]] * size  # to the last bit, or replicas would drift apart
    assert max(sent) <= math.log2(size) + 1


@pytest.mark.parametrize("lookups", [1, 3])
@pytest.mark.parametrize(("transport", "hosts"), [("shared_memory", 1), ("collective", 1), ("collective", 2)])
def test_a_step_has_four_meetings_and_one_for_each_collective_lookup(ranks, transport, hosts, lookups):
    for counts in ranks(2, hosts).run(traffic.of_a_step, 2, hosts, transport, lookups):
        assert counts["meetings"] == 4 + lookups * (transport == "collective")


def test_a_meetings_bytes_grow_with_the_logarithm_of_the_ranks(ranks):
    (two, *_) = ranks(2, 2).run(traffic.of_a_step, 2, 2, "collective")
    with Ranks(8, 8) as own:
        for eight in own.run(traffic.of_a_step, 8, 8, "collective"):
            assert eight["messages"] == 3 * two["messages"] and eight["bytes"] <= 3 * two["bytes"]
