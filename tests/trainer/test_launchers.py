"""Start methods, outside launchers, several hosts, and several ranks on one device."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_sharedemb import JointModule, SharedEmbedding, SharedEmbeddingStrategy
from lightning_sharedemb.runs.layout import Layout
from tests.support.models import IDS, Tiny, plain, rank, same_everywhere, shared
from tests.support.oracle import reference
from tests.support.ranks import Ranks, free_port
from tests.support.scenario import Case, Loader, Model, assert_same, quiet_trainer
from tests.support.scripts import Forked, kill_all
from tests.support.sweeps import SOAK
from tests.support.training import prepare, train, weights_of

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "tests" / "support" / "launched.py"


@contextmanager
def script(folder, *arguments, before=(), spares=1, **environment):
    """The script and all that it starts, in a session of their own, with a temporary folder of their own.

    In `make soak`, each process is a new Python. Otherwise only those that multiprocessing spawns are.
    """
    (folder / "tmp").mkdir(exist_ok=True)
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(ROOT), **environment}
    command = [*before, SCRIPT, folder, *arguments]
    if not SOAK:
        with Forked(*command, env=environment, spares=spares) as process:
            yield process
        return
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *command], env=environment, **options) as process:
        try:
            yield process
        finally:
            kill_all(process)


def finish(process, folder, epochs=1):
    errors = process.communicate(timeout=180)[1]
    assert (folder / "result.pt").exists(), errors
    weights, *facts = torch.load(folder / "result.pt")
    assert_same([weights], same_everywhere(epochs))
    return *facts, errors


def leftovers(folder):
    return [path.name for path in (folder / "tmp").iterdir() if not path.name.startswith("torch")]


@pytest.mark.sweep
def test_popen_leaves_the_table_sharded_and_one_rank_alone_gets_an_error(tmp_path):
    with script(tmp_path, "auto", "collective", "alone") as process:
        transport, stride, errors = finish(process, tmp_path)
    assert (transport, stride) == ("collective", 2) and process.returncode == 1
    assert "rank 0 is at full_tensor() of 'a.embed'; rank 1 is at the end of its script" in errors


@pytest.mark.sweep
def test_spawn_leaves_every_kind_of_table_trained_in_the_parent(tmp_path):
    with script(tmp_path, "spawn", "auto", "kinds") as process:
        assert finish(process, tmp_path)[:2] == ("shared_memory", 1)
    assert process.returncode == 0 and not leftovers(tmp_path)
    halves, keys = torch.load(tmp_path / "kinds.pt")
    assert_same([halves], same_everywhere(), 0.02)
    assert keys.tolist() == [*range(10), 77]


@pytest.mark.sweep
def test_torchrun_starts_devices_times_processes_tasks(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    with script(tmp_path, "auto", "auto", before=torchrun, spares=2) as process:
        assert finish(process, tmp_path)[:2] == ("shared_memory", 2)
    assert process.returncode == 0


@pytest.mark.sweep
def test_torchrun_resumes_after_a_kill(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with script(tmp_path, "auto", "auto", "restart", before=torchrun, spares=4, **environment) as job:
        steps, _ = finish(job, tmp_path, epochs=3)
    assert steps == list(range(4, 12)) and job.returncode == 0


@pytest.mark.sweep
def test_two_hosts_train_together_under_lightnings_own_launcher(tmp_path):
    main = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = tmp_path, "auto", "auto", "hosts"
    with script(*arguments, NODE_RANK="0", **main) as first, script(*arguments, NODE_RANK="1", **main) as second:
        assert finish(first, tmp_path)[:2] == ("collective", 2)
        second.communicate(timeout=30)
        assert first.returncode == second.returncode == 0


@pytest.mark.parametrize("launcher", ["slurm", "torchrun"])
def test_two_hosts_of_two_ranks_give_the_result_of_one_process_under_slurm_and_torchrun(launcher):
    def environment(rank, host, local):
        own = {"LOCAL_RANK": local, "NODE_RANK": host}
        if launcher == "torchrun":
            return {**own, "TORCHELASTIC_RUN_ID": "job", "RANK": rank, "GROUP_RANK": host, "WORLD_SIZE": 4}
        slurm = {"NTASKS": 4, "NTASKS_PER_NODE": 2, "NNODES": 2, "PROCID": rank, "LOCALID": local, "NODEID": host}
        return {**own, "SLURM_JOB_NAME": "job", **{f"SLURM_{key}": value for key, value in slurm.items()}}

    with Ranks(4, 2, environment) as own:
        results = own.run(train_on_hosts, case := Case(4, hosts=2, accumulate=2, clip=0.3))
    assert_same([weights for weights, _ in results], reference(case))
    expected = "SLURMEnvironment" if launcher == "slurm" else "TorchElasticEnvironment"
    assert {facts for _, facts in results} == {("collective", expected)}


def test_more_tasks_than_ranks_do_not_train_apart_in_silence():
    def environment(rank, host, local):
        return {"TORCHELASTIC_RUN_ID": "job", "RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": 0, "WORLD_SIZE": 2}

    with Ranks(2, environment=environment) as own:
        own.fails(ValueError, "devices=1", train, Case(1))


def train_on_hosts(case):
    trainer, root, loaders = prepare(case)
    trainer.fit(root, loaders)
    return weights_of(root), (trainer.strategy.transport, type(trainer.strategy.cluster_environment).__name__)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "way",
    [
        ("popen", signal.SIGKILL, 0),
        ("popen", signal.SIGKILL, 1),
        ("popen", signal.SIGINT, "all"),
        ("fork", signal.SIGKILL, "parent"),
        ("fork", signal.SIGKILL, "all"),
        ("spawn", signal.SIGKILL, "parent"),
    ],
    ids=lambda way: "-".join(map(str, way)),
)
def test_nothing_is_left_after_a_kill_or_ctrl_c(tmp_path, way):
    method, number, victim = way
    shared_before = set(os.listdir("/dev/shm"))
    with script(tmp_path, method, "auto", "endless") as process:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("*.pid"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        targets = {each: int((tmp_path / f"{each}.pid").read_text()) for each in range(2)}
        os.kill({**targets, "parent": process.pid, "all": -process.pid}[victim], number)
        errors = process.communicate(timeout=10)[1]  # it ends when every process has closed its end
    assert process.returncode != 0 and (victim not in targets or f"rank {victim} died" in errors)
    assert not leftovers(tmp_path) and not what_stays(set(os.listdir("/dev/shm")) - shared_before)


def what_stays(names):
    """Those of these files in /dev/shm that do not go, as the files of a test that runs beside this one do."""
    deadline = time.monotonic() + 120
    while (names := names & set(os.listdir("/dev/shm"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return names


def in_a_notebook(make, transport, fault=None):
    def step(self, batch, batch_idx):
        if fault == "sigterm" and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.loss(batch + 10 * (fault == "id"))

    os.environ.pop("MASTER_PORT")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "ps1", ">>> ", raising=False)
        patch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
        torch.manual_seed(0)
        model = Tiny(make(), training_step=step)
        if fault != "in the parent":
            quiet_trainer(2, {"transport": transport}).fit(model, IDS)
        else:
            quiet_trainer(1).fit(model, IDS)
        assert type(model.embed.weight) is torch.nn.Parameter and not psutil.Process().children()
    return model.weights()


def unallocated():
    return SharedEmbedding(10, 3)


@pytest.mark.sweep
@pytest.mark.parametrize("make", [shared, plain, unallocated])
def test_a_notebook_forks_and_gets_the_trained_table(transport, make):
    with Ranks(1) as own:
        assert_same(
            own.run(in_a_notebook, make, transport), own.run(in_a_notebook, make, transport, "in the parent")[0]
        )


def test_a_forks_parent_hears_of_errors_and_sigterm():
    with Ranks(1) as own:
        assert "looked up id" in own.attempt(in_a_notebook, shared, "auto", "id", seconds=30)[0].message
        assert own.attempt(in_a_notebook, shared, "auto", "sigterm", seconds=30)[0].kind == "SIGTERMException"


def by_gathering(flat, group):
    parts = [torch.empty_like(flat) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, flat, group)
    flat.copy_(torch.stack(parts).mean(0))
    GROUPS.add(tuple(dist.get_process_group_ranks(group)))


GROUPS = set()


def on_one_device(case, sync):
    GROUPS.clear()
    return train(case, {"processes_per_device": 4, "gradient_sync": sync}, devices=1), GROUPS


@pytest.mark.sweep
@pytest.mark.parametrize("sync", [None, by_gathering])
@pytest.mark.parametrize("placed", [False, True])
def test_four_processes_on_one_device_give_the_result_of_one_process(ranks, transport, sync, placed):
    a, b = ((0, 1, 2), (3,)) if placed else (None, None)
    case = Case(
        4,
        transport,
        models={"a": Model(optimizer="adagrad", ranks=a), "b": Model(optimizer="momentum", ranks=b)},
        clip=0.3,
        like_nccl=True,
    )
    results = ranks(4).run(on_one_device, case, sync)
    assert_same([weights for weights, _ in results], reference(case))
    expected = [{a}] * 3 + [{b}] if placed else [{(0, 1, 2, 3)}] * 4
    assert [groups for _, groups in results] == (expected if sync else [set()] * 4)


class Wide(Tiny):
    """Has more dense parameters than one bucket holds."""

    def __init__(self):
        super().__init__()
        self.wide = torch.nn.ParameterList(torch.zeros(size) for size in (9_000_000, 70_001))

        self.turned = torch.nn.Parameter(torch.zeros(3, 5).T)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        loss = loss + (self.turned * torch.arange(15).view(5, 3)).sum() * (rank() + 1)
        return loss + sum(wide @ torch.arange(len(wide)).remainder(7).float() * (rank() + 1) for wide in self.wide)


def profiled(transport):
    profile, model = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), Wide()
    switch = L.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda *_: profile.start(), on_train_end=lambda *_: profile.stop()
    )
    quiet_trainer(3, {"transport": transport}, callbacks=[switch], gradient_clip_val=1e9).fit(
        model, Loader(IDS.batches[0])
    )
    torch.testing.assert_close(model.turned.detach(), -0.2 * torch.arange(15).view(5, 3))
    for wide in model.wide:
        torch.testing.assert_close(wide.detach(), -0.2 * torch.arange(len(wide)).remainder(7))
    return {event.key for event in profile.key_averages() if "c10d" in event.key or "gloo" in event.key}


def test_a_step_on_shared_memory_makes_no_all_reduce(ranks):
    assert ranks(3).run(profiled, "shared_memory") == [set()] * 3
    assert all("c10d::allreduce_" in calls for calls in ranks(3).run(profiled, "collective"))


@pytest.mark.parametrize(
    ("placement", "match"),
    [
        ({"a": [0], "c": [1]}, r"unknown model 'c'.*\['a', 'b'\]"),
        ({"a": [0], "b": [2]}, "rank 2, but the run has ranks 0 to 1"),
        ({"a": [0, 1]}, "no rank to the model 'b'"),
        ({"a": [0, 1], "b": []}, "no rank to the model 'b'"),
        ({"a": [0], "b": [0]}, "leaves rank 1 without a model"),
        ({"a": [0, 0], "b": [1]}, "repeats a rank"),
    ],
)
def test_a_bad_placement_is_refused_before_any_process_starts(placement, match):
    with pytest.raises(ValueError, match=match):
        quiet_trainer(2, {"placement": placement}).fit(JointModule({"a": Tiny(), "b": Tiny()}), IDS)


def test_impossible_layouts_are_refused():
    with pytest.raises(ValueError, match="Leave it out for a lone model"):
        quiet_trainer(2, {"placement": {"a": [0, 1]}}).fit(Tiny(), IDS)
    with pytest.raises(TypeError, match=r"init= of 'embed'.*functools.partial"):
        quiet_trainer(2, {"start_method": "spawn"}).fit(Tiny(shared(init=lambda rows: rows.zero_())), IDS)
    with pytest.raises(ValueError, match=r"one Linux host.*'collective'"):
        quiet_trainer(1, {"transport": "shared_memory"}, num_nodes=2).fit(Tiny(), IDS)
    for arguments in ({"transport": "tcp"}, {"processes_per_device": 0}, {"start_method": "ssh"}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            SharedEmbeddingStrategy(**arguments)
    for arguments in (
        {"shard": "embed"},
        {"timeout": 5},
        {"placement": [0]},
        {"gradient_sync": 1},
        {"static_graph": 1},
    ):
        with pytest.raises(TypeError, match=next(iter(arguments))):
            SharedEmbeddingStrategy(**arguments)


@pytest.mark.parametrize(
    ("devices", "processes", "hosts", "expected"),
    [
        (["cpu", "cpu"], 1, 1, ("shared_memory", "gloo")),
        (["cpu"], 1, 2, ("collective", "gloo")),
        (["cuda:0", "cuda:1"], 1, 1, ("collective", "nccl")),
        (["cuda:0"], 4, 1, ("shared_memory", "gloo")),
        (["cuda:0", "cuda:0"], 1, 1, ("shared_memory", "gloo")),
        (["cuda:0"], 2, 2, ("collective", "gloo")),
    ],
)
def test_the_devices_and_hosts_choose_the_transport_and_the_backend(devices, processes, hosts, expected):
    def choose(backend):
        layout = Layout(None, None, "auto", processes, "auto", backend, timedelta(1))
        return layout.choose([torch.device(device) for device in devices], hosts)

    assert choose(None) == expected
    if expected[1] == "gloo":
        with pytest.raises(ValueError, match=r"NCCL needs a GPU of its own.*'gloo'"):
            choose("nccl")


def requeue(folder):
    def step(self, batch, batch_idx):
        if batch_idx == 1 and rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return self.loss(batch)

    commands = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
        quiet_trainer(2, default_root_dir=folder).fit(Tiny(training_step=step), IDS)
    return commands


def test_slurms_requeue_signal_saves_after_the_batch(tmp_path):
    def environment(rank, host, local):
        slurm = {"JOB_NAME": "job", "JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": local}
        return {f"SLURM_{key}": value for key, value in {**slurm, "NODEID": 0}.items()}

    with Ranks(2, environment=environment) as own:
        assert own.run(requeue, tmp_path) == [[["scontrol", "requeue", "7"]], []]
    saved = torch.load(tmp_path / "hpc_ckpt_1.ckpt")["state_dict"]["embed.weight"]
    torch.testing.assert_close(saved, same_everywhere(1, IDS.batches[:2])["embed"])
