"""A process that is forked after a run, as a DataLoader's worker is."""

import gc
import os
import signal

from lightning_sharedemb import SharedEmbeddingStrategy
from tests.support.models import IDS, Tiny
from tests.support.ranks import until_the_task_ends
from tests.support.scenario import quiet_trainer


def collect_garbage_in_a_fork():
    gc.disable()
    until_the_task_ends.callback(gc.enable)
    for transport in ("collective", "auto"):  # the second run leaves the first one's process groups as garbage
        quiet_trainer(1, SharedEmbeddingStrategy(transport=transport)).fit(Tiny(), IDS)
    child = os.fork()
    if child == 0:
        signal.alarm(30)
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def test_a_fork_can_collect_the_garbage_of_an_earlier_run(ranks):
    assert ranks(1).run(collect_garbage_in_a_fork) == [0]
