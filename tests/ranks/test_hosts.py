"""Ranks on hosts that only a network joins."""

import os
import signal
import threading
import time
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from lightning_sharedemb.ranks.wires import gloo
from tests.support.hosts import Hosts, Unavailable
from tests.support.models import IDS, Tiny, rank, same_everywhere
from tests.support.oracle import reference
from tests.support.ranks import Exited, Raised, Ranks
from tests.support.scenario import Case, Model, Table, assert_same, quiet_trainer
from tests.support.training import train


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            yield stack.enter_context(Hosts(3))
        except Unavailable as reason:
            pytest.skip(str(reason))


@pytest.mark.parametrize(("size", "count"), [(4, 2), (3, 3)])
def test_hosts_give_the_result_of_one_process(hosts, size, count):
    placed = {
        "a": Model(optimizer="adagrad", ranks=(0, 2)),
        "b": Model(optimizer="momentum", ranks=tuple(range(1, size))),
    }
    cases = [
        Case(size, hosts=count, accumulate=2, clip=0.3),
        Case(size, hosts=count, erratic=True, shared_layer=True, tables=(Table(plain=True),), like_nccl=True),
        Case(size, hosts=count, models=placed, erratic=True, shared_layer=True, clip=0.3, like_nccl=True),
    ]
    with Ranks(size, count, hosts.environment) as ranks:
        for case in cases:
            assert_same(ranks.run(train, case), reference(case))


def fit(size, **hooks):
    model = Tiny(**hooks)
    quiet_trainer(1, num_nodes=size).fit(model, IDS)
    return model.weights()


def test_the_first_host_may_call_itself_localhost(hosts):
    def environment(rank, host, local):
        return hosts.environment(rank, host, local) | ({} if host else {"MASTER_ADDR": "localhost"})

    with Ranks(2, 2, environment) as ranks:
        assert_same(ranks.run(fit, 2), same_everywhere())


def fit_in_a_group_from_a_file(path):
    dist.init_process_group("gloo", init_method=path.as_uri(), rank=int(os.environ["NODE_RANK"]), world_size=2)
    del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    return fit(2)


def test_hosts_connect_through_a_process_group_that_was_made_without_an_address(hosts, tmp_path):
    with Ranks(2, 2, hosts.environment) as ranks:
        assert_same(ranks.run(fit_in_a_group_from_a_file, tmp_path / "store"), same_everywhere())


def fit_until_cut(hosts, silent_seconds, victim, what):
    def step(self, batch, batch_idx):
        if batch_idx == 2 and rank() == victim:
            hosts.cut(victim)
            if what == "loses power":
                os.kill(os.getpid(), signal.SIGKILL)
            if what == "comes back":
                threading.Timer(2, hosts.mend, [victim]).start()
        return self.loss(batch)

    gloo.SILENT_SECONDS = silent_seconds
    return fit(3, training_step=step)


@pytest.mark.parametrize(("victim", "what"), [(1, "stays up"), (0, "loses power")])
def test_all_ranks_give_up_on_a_host_that_is_cut_off(hosts, victim, what):
    with Ranks(3, 3, hosts.environment) as ranks:
        results = ranks.attempt(fit_until_cut, hosts, 4, victim, what, seconds=60)
    if what == "loses power":
        assert results.pop(victim) == Exited(-9)
    for result in results:
        assert isinstance(result, Raised) and "host is down or cut off" in result.message, result


def test_a_short_outage_of_the_network_does_no_harm(hosts):
    with Ranks(3, 3, hosts.environment) as ranks:
        assert_same(ranks.run(fit_until_cut, hosts, gloo.SILENT_SECONDS, 1, "comes back"), same_everywhere())


def fit_until_killed(victim, others_are_busy):
    def step(self, batch, batch_idx):
        if batch_idx == 2 and rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if batch_idx == 2 and others_are_busy else 0)
        return self.loss(batch)

    fit(3, training_step=step)


@pytest.mark.parametrize(("victim", "others_are_busy"), [(0, False), (2, False), (1, True)])
def test_the_others_name_the_rank_of_a_host_that_is_killed(hosts, victim, others_are_busy, tmp_path):
    with Ranks(3, 3, hosts.environment, logs=tmp_path) as ranks:
        ranks.run(fit, 3)
        results = dict(enumerate(ranks.attempt(fit_until_killed, victim, others_are_busy, seconds=10)))
    assert results.pop(victim) == Exited(-9)
    for number, result in results.items():
        if others_are_busy:
            assert result == Exited(1) and f"rank {victim} died" in (tmp_path / f"rank{number}.log").read_text()
        else:
            assert f"rank {victim} has exited or died" in result.message
