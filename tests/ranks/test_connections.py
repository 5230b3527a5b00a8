"""The ranks connect wherever DDP's do, and by the same means."""

import ctypes
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_sharedemb import JointModule, SharedEmbedding, broadcast
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks import control, groups
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.runs import layout, leaving
from tests.support.models import IDS, Tiny, plain, rank, same_everywhere
from tests.support.ranks import Raised, Ranks
from tests.support.scenario import assert_same, quiet_trainer


def fit(devices=2, strategy=None, model=None, **options):
    model = model or Tiny()
    quiet_trainer(devices, strategy, **options).fit(model, IDS)
    return model.weights()


class OtherSystem:
    """Stands in for `sys`."""

    platform = "win32"


def fit_without_sockets(where):
    """gloo's own sockets are not Python's."""

    def refuse(*_, **__):
        raise AssertionError("a socket was opened")

    system = OtherSystem if where == "off Linux" else sys
    with patched(socket.socket, __init__=refuse), patched(control, sys=system), patched(layout, sys=system):
        return fit(1, num_nodes=2) if where == "across hosts" else fit()


@pytest.mark.parametrize(("where", "hosts"), [("across hosts", 2), ("off Linux", 1)])
def test_across_hosts_and_off_linux_the_package_opens_no_socket(where, hosts):
    with Ranks(2, hosts) as own:
        assert_same(own.run(fit_without_sockets, where), same_everywhere())


def fit_after_ddp():
    def step(self, batch, _):
        return self.loss(broadcast(batch))

    fit(2, "ddp", Tiny(plain(), training_step=step))
    return fit(2, {"transport": "shared_memory"})


def test_shared_memory_works_after_a_broadcast_under_ddp():
    with Ranks(2) as own:
        assert_same(own.run(fit_after_ddp), same_everywhere())


def fit_in_the_users_group(backend):
    dist.init_process_group(backend, rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    return fit(2, {"transport": "collective"})


@pytest.mark.parametrize("backend", [None, "cpu:gloo", "cuda:gloo"])
def test_a_run_uses_a_process_group_that_the_user_has_made(backend):
    """The last takes no CPU tensors, as NCCL takes none."""
    with Ranks(2) as own:
        assert_same(own.run(fit_in_the_users_group, backend), same_everywhere())


def interfaces_given_to_gloo(wanted):
    def new_group(*args, original=dist.new_group, **kwargs):
        seen.append(os.environ.get("GLOO_SOCKET_IFNAME"))
        return original(*args, **kwargs)

    seen, os.environ["NCCL_SOCKET_IFNAME"] = [], wanted
    with patched(groups, _backends=lambda: {"cuda": "nccl"}), patched(dist, new_group=new_group):
        fit()
    return seen, os.environ.get("GLOO_SOCKET_IFNAME")


def test_gloo_takes_the_interface_of_nccl():
    with Ranks(2) as own:
        assert own.run(interfaces_given_to_gloo, "=lo") == [(["lo"], None)] * 2


def wait_in_a_subgroup():
    def sync(flat, group):
        time.sleep(8 * (rank() == 1))
        dist.all_reduce(flat, group=group)

    strategy = {"placement": {"a": [0, 1], "b": [2]}, "gradient_sync": sync, "timeout": timedelta(seconds=2)}
    quiet_trainer(3, strategy).fit(JointModule({"a": Tiny(), "b": Tiny()}), IDS)


def test_the_process_group_of_a_placed_model_has_the_strategys_timeout():
    with Ranks(3) as own:
        own.run(fit, 3)
        first, *_ = own.attempt(wait_in_a_subgroup, seconds=30)
    assert isinstance(first, Raised) and "Timed out waiting 4000ms" in first.message


def fail_in_gradient_sync():
    def sync(flat, group):
        raise ZeroDivisionError("my own bug")

    with pytest.raises(ZeroDivisionError, match="my own bug"):
        fit(2, {"gradient_sync": sync})
    fit()


def test_an_error_in_the_users_gradient_sync_parts_the_ranks():
    with Ranks(2) as own:
        own.fails(RuntimeError, ["has parted them", "my own bug"], fail_in_gradient_sync, seconds=30)


def fit_without_memfd_create():
    vars(os).pop("memfd_create", None)
    return fit(2, {"transport": "shared_memory"})


def test_shared_memory_works_on_a_python_without_memfd_create():
    with Ranks(2) as own:
        assert_same(own.run(fit_without_memfd_create), same_everywhere())


def fit_with_no_descriptor_left(victim):
    def setup(self, stage):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with suppress(OSError):
            while rank() == victim:
                os.dup(0)

    fit(2, {"transport": "shared_memory"}, Tiny(setup=setup))


@pytest.mark.parametrize("victim", [0, 1])
def test_running_out_of_descriptors_is_named_on_every_rank(victim):
    with Ranks(2) as own:
        own.run(fit)
        for result in own.attempt(fit_with_no_descriptor_left, victim, seconds=30):
            assert isinstance(result, Raised) and "open files" in result.message, result


def fit_and_save_without_privileges(size, path):
    """Root may have any number of descriptors on their way to other processes. This gives up its capabilities."""
    version, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version, none) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    trainer = quiet_trainer(size, {"transport": "shared_memory"})
    trainer.fit(Tiny(), IDS)
    trainer.save_checkpoint(path)


def test_32_ranks_on_a_host_stay_within_the_usual_limit_on_descriptors(tmp_path):
    with Ranks(32) as own:
        own.run(fit_and_save_without_privileges, 32, tmp_path / "a.ckpt", seconds=300)
    saved = torch.load(tmp_path / "a.ckpt")["state_dict"]["embed.weight"]
    torch.testing.assert_close(saved, same_everywhere()["embed"])


def fit_a_table_too_large(folder):
    options = {"callbacks": [OnExceptionCheckpoint(folder)], "enable_checkpointing": True}
    fit(model=Tiny(SharedEmbedding(10**13, 3)), **options)


def test_a_rescue_that_fails_does_not_hide_the_error(ranks, tmp_path):
    ranks(2).fails(MemoryError, "is available", fit_a_table_too_large, tmp_path)


def look_up_long_after_the_other_has_ended(hosts):
    model = Tiny()
    quiet_trainer(2 // hosts, {"transport": "collective"}, num_nodes=hosts).fit(model, IDS)
    leaving._LINGER_SECONDS, rows = 0.1, None
    if rank() == 0:
        time.sleep(1)
        rows = model.embed(torch.arange(10)).detach()
    leaving.answer_until_all_exit(Control.current)
    return rows


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_rank_whose_script_has_ended_still_answers_late_lookups(hosts):
    with Ranks(2, hosts) as own:
        rows, _ = own.run(look_up_long_after_the_other_has_ended, hosts, seconds=60)
    torch.testing.assert_close(rows, same_everywhere()["embed"])


def wait_for_a_rank_that_has_ended(in_a_new_group):
    model = Tiny()
    quiet_trainer(2, {"transport": "collective"}).fit(model, IDS)
    leaving._LINGER_SECONDS, group = 0.1, dist.new_group() if in_a_new_group else None
    if rank() == 0:
        with pytest.raises(RuntimeError):
            dist.barrier(group) if in_a_new_group else dist.all_reduce(torch.ones(1))
    leaving.answer_until_all_exit(Control.current)


@pytest.mark.parametrize("in_a_new_group", [False, True])
def test_a_rank_whose_script_has_ended_does_not_leave_the_users_collectives_waiting(in_a_new_group):
    with Ranks(2) as own:
        own.run(wait_for_a_rank_that_has_ended, in_a_new_group, seconds=30)


def barrier_after_the_other_has_ended():
    quiet_trainer(2, {"transport": "collective"}).fit(model := Tiny(), IDS)
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"out of step.*torch.distributed.barrier"):
            dist.barrier()
    else:
        leaving.answer_until_all_exit(model.embed.weight.table.control)


def test_torchs_barrier_names_a_rank_whose_script_has_ended():
    with Ranks(2) as own:
        own.run(barrier_after_the_other_has_ended, seconds=30)
