"""Who writes and checks which part of a checkpoint, and what a failure leaves."""

import errno
import os
import random
import resource
import signal
import threading
import time
import zipfile
from collections import Counter
from contextlib import ExitStack
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.files import access, paths, replacing
from lightning_sharedemb.files.checkpoint import checksum, page_cache, reader, together, writer
from lightning_sharedemb.transport import sharded
from tests.support.models import IDS, Tiny, rank, shared
from tests.support.ranks import Exited, Raised, Ranks
from tests.support.scenario import Loader, assert_same, quiet_trainer
from tests.support.sweeps import draws
from tests.support.versions import needs_lightning_2_6

ROWS = 30_001
KEYS = torch.randint(-(2**63), 2**63 - 1, (3000,), generator=torch.Generator().manual_seed(0))


class Mixed(L.LightningModule):
    """Dense and sparse optimizer state, and a keyed table with stored and waiting keys."""

    def __init__(self, rows=ROWS):
        super().__init__()
        torch.manual_seed(0)
        self.fixed = SharedEmbedding(rows, 8)
        self.moving = SharedEmbedding(500, 3, optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9))
        self.keyed = KeyedEmbedding(8, admit_after=1)
        self.lone = SharedEmbedding(1, 2)

    def training_step(self, batch, index):
        rows = self.fixed(batch % self.fixed.num_embeddings), self.moving(batch % 400), self.keyed(batch)
        return sum(some.double().square().sum() for some in rows) / 2**12

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


def fitted(size, transport="auto", hosts=1, rows=ROWS, **options):
    trainer = quiet_trainer(size // hosts, {"transport": transport}, num_nodes=hosts, **options)
    trainer.fit(Mixed(rows), Loader(KEYS[:2000], KEYS[1000:]))
    return trainer


def tensors_of(path):
    checkpoint = torch.load(path, weights_only=True)
    states = {
        f"{place} {number} {name}": value.to_dense()
        for place, optimizer in enumerate(checkpoint["optimizer_states"])
        for number, state in optimizer["state"].items()
        for name, value in state.items()
    }
    return {**checkpoint["state_dict"], **states}


@pytest.fixture(scope="module")
def expected(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("alone") / "a.ckpt"
    ranks(1).run(save_counting, 1, "auto", path)
    found = tensors_of(path)
    assert torch.equal(found["keyed.keys"], KEYS[1000:2000].sort().values) and len(found["keyed.waiting_keys"]) == 2000
    return found


def assert_whole(path, expected):
    reader.load(path)
    with zipfile.ZipFile(path) as opened:
        assert opened.testzip() is None
    assert_same([tensors_of(path)], expected, 1e-6)
    assert os.listdir(path.parent) == [path.name]


def save_counting(size, transport, path, elsewhere=(), file_system="ext4", loses=False):
    """The ranks `elsewhere` are on other hosts. Returns the bytes that this rank has written."""
    trainer, written = fitted(size, transport), Counter()

    def counting(file, data):
        written["bytes"] += len(data)
        if loses and rank() in elsewhere:
            return page_cache.write_through(file, memoryview(bytes(len(data))))
        return page_cache.write_through(file, data)

    with ExitStack() as stack:
        stack.enter_context(patched(sharded, BLOCK_BYTES=8000))
        if rank() in elsewhere:
            stack.enter_context(patched(access, _this_host=lambda: f"host {rank()}"))
        for module in (access, replacing, together):
            stack.enter_context(patched(module, is_shared_by_hosts=lambda path: file_system == "nfs"))
        for module in (writer, together):
            stack.enter_context(patched(module, write_through=counting))
        trainer.save_checkpoint(path)
    return written["bytes"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("elsewhere", "file_system", "writers"),
    [((), "ext4", [0, 1, 2]), ((1, 2), "nfs", [0, 1, 2]), ((1,), "ext4", [0, 2]), ((1, 2), "ext4", [0])],
)
def test_the_ranks_that_see_the_file_write_each_byte_once(
    ranks, transport, expected, elsewhere, file_system, writers, tmp_path
):
    path = tmp_path / "a.ckpt"
    written = ranks(3).run(save_counting, 3, transport, path, elsewhere, file_system)
    assert sum(written) == path.stat().st_size - len("lightning-sharedemb crc32 12345678")
    assert [place for place, some in enumerate(written) if some] == writers
    assert min(filter(None, written)) > 0.9 * sum(written) / len(writers)
    assert_whole(path, expected)


def test_a_file_system_that_loses_another_hosts_bytes_does_not_cost_the_previous_file(ranks, tmp_path):
    path = tmp_path / "a.ckpt"
    writer.save({"previous": 1}, path)
    ranks(2).fails(OSError, ["lost some of what rank 1", "unchanged"], save_counting, 2, "auto", path, [1], "nfs", True)
    assert reader.load(path) == {"previous": 1} and os.listdir(tmp_path) == ["a.ckpt"]


def save_through(kind, path):
    plugins = {"plain": [TorchCheckpointIO()], "async": [AsyncCheckpointIO()]}.get(kind)
    trainer = fitted(2, plugins=plugins)
    if kind == "new trainer":
        model, trainer = trainer.lightning_module, quiet_trainer(2)
        trainer.strategy.connect(model)
    trainer.save_checkpoint(f"memory://{path}" if kind == "remote" else path)
    if kind == "async":
        plugins[0].teardown()
    if kind == "remote" and rank() == 0:
        with paths.reading(f"memory://{path}") as remote:
            path.write_bytes(remote.read())


@pytest.mark.parametrize("kind", ["plain", pytest.param("async", marks=needs_lightning_2_6), "remote"])
def test_plugins_and_remote_paths_get_the_same_checkpoint(ranks, expected, kind, tmp_path):
    ranks(2).run(save_through, kind, tmp_path / "a.ckpt")
    assert_whole(tmp_path / "a.ckpt", expected)


def test_a_trainer_that_has_not_run_saves_the_tables_of_an_earlier_one(ranks, expected, tmp_path):
    ranks(2).run(save_through, "new trainer", tmp_path / "a.ckpt")
    assert_whole(tmp_path / "a.ckpt", {name: value for name, value in expected.items() if " " not in name})


def save_many_tables(folder):
    def step(self, batch, index):
        return sum(table(batch).sum() for table in self.embed)

    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    for name, plugins in (("own", None), ("plugin", [TorchCheckpointIO()])):
        tables = nn.ModuleList(SharedEmbedding(10, 3) for _ in range(60))
        model = Tiny(tables, training_step=step, configure_optimizers=lambda self: torch.optim.Adam(self.parameters()))
        trainer = quiet_trainer(2, plugins=plugins, max_steps=1)
        trainer.fit(model, IDS)
        trainer.save_checkpoint(folder / name)
        assert torch.equal(torch.load(folder / name)["state_dict"]["embed.59.weight"], tables[59].full_tensor())


def test_more_tables_than_file_descriptors_are_saved(tmp_path):
    with Ranks(2) as own:
        own.run(save_many_tables, tmp_path)


def drop_the_table_on_rank_1(path):
    def drop(self, checkpoint):
        if rank() == 1:
            del checkpoint["state_dict"]["embed.weight"]

    trainer = quiet_trainer(2)
    trainer.fit(Tiny(on_save_checkpoint=drop), IDS)
    trainer.save_checkpoint(path)


def test_ranks_whose_checkpoints_hold_different_tables_are_out_of_step(ranks, tmp_path):
    ranks(2).fails(RuntimeError, "out of step", drop_the_table_on_rank_1, tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)


def reorder_on_rank_0(path):
    def reorder(self, checkpoint):
        if rank() == 0:
            checkpoint["state_dict"] = checkpoint.pop("state_dict")

    model = Tiny(on_save_checkpoint=reorder, configure_optimizers=lambda self: torch.optim.Adagrad(self.parameters()))
    trainer = quiet_trainer(2, {"transport": "collective"})
    trainer.fit(model, IDS)
    trainer.save_checkpoint(path)


def test_one_ranks_weights_are_never_mixed_with_anothers_optimizer_state(ranks, tmp_path):
    ranks(2).fails(RuntimeError, ["out of step", "(sum)", "(weight)"], reorder_on_rank_0, tmp_path / "a.ckpt")


def save_onto_links(folder):
    saver = ModelCheckpoint(folder, "best", save_last="link")
    trainer = quiet_trainer(2, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(Tiny(), IDS)
    assert (folder / "last.ckpt").is_symlink()
    trainer = quiet_trainer(2, max_epochs=2)
    trainer.fit(Tiny(), IDS)
    for name in ("last.ckpt", "link.ckpt"):
        trainer.save_checkpoint(folder / name)


def test_a_link_is_followed_unless_it_is_model_checkpoints_last(ranks, tmp_path):
    (tmp_path / "link.ckpt").symlink_to("real.ckpt")
    ranks(2).run(save_onto_links, tmp_path)
    steps = {name: torch.load(tmp_path / f"{name}.ckpt")["global_step"] for name in ("best", "last", "real")}
    assert steps == {"best": 4, "last": 8, "real": 8} and (tmp_path / "link.ckpt").is_symlink()


def save_until_it_fails(path, transport, how, victims, share):
    """Each save writes its number into all rows. The failure comes after a `share` of one save's time or bytes."""
    trainer = fitted(2, transport, rows=100_000)
    for number in range(1000):
        trainer.lightning_module.fixed.weight.data.fill_(number)
        started = time.monotonic()
        trainer.save_checkpoint(path)
        if number == 1 and rank() in victims and how == "killed":
            threading.Timer(share * (time.monotonic() - started), os.kill, (os.getpid(), signal.SIGKILL)).start()
        elif number == 1 and rank() in victims:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * 0.8 * path.stat().st_size),) * 2)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(draws(8, 134)))
def test_a_save_that_fails_at_a_random_moment_leaves_a_whole_checkpoint(seed, tmp_path):
    draw, path = random.Random(seed), tmp_path / "a.ckpt"
    how, victims = "full" if seed % 4 == 3 else "killed", draw.choice([[0], [1], [0, 1]])
    with Ranks(2) as own:
        own.run(use_small_blocks)
        arguments = path, draw.choice(["shared_memory", "collective"]), how, victims, draw.random()
        results = own.attempt(save_until_it_fails, *arguments, seconds=60)
    rows = reader.load(path)["state_dict"]["fixed.weight"]
    assert rows.min() == rows.max() >= 1
    if how == "full":
        assert all(isinstance(each, Raised) and os.strerror(errno.EFBIG) in each.message for each in results), results
        assert all("unchanged" in each.message for each in results)
        assert rows.max() == 1 and os.listdir(tmp_path) == ["a.ckpt"]
    else:
        assert Exited(-signal.SIGKILL) in results and None not in results


def use_small_blocks():
    sharded.BLOCK_BYTES = 100_000


def resume_counting(size, hosts, path, own_folders=False):
    """Returns the bytes that this rank has checked."""
    read, counts = checksum.read, Counter()

    def counting(file, span):
        counts["bytes"] += len(span)
        return read(file, span)

    trainer = quiet_trainer(size // hosts, num_nodes=hosts, max_epochs=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksum, "read", counting)
        if own_folders:
            patch.chdir(path.parent / os.environ["NODE_RANK"])
        trainer.fit(Mixed(), Loader(KEYS), ckpt_path=path.name if own_folders else path)
    return counts["bytes"]


def flip(path, share):
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("saved_by", ["ours", "torch"])
def test_the_ranks_share_the_check_and_each_share_counts(ranks, saved_by, tmp_path):
    path = tmp_path / "a.ckpt"
    ranks(1).run(save_counting, 1, "auto", path)
    if saved_by == "torch":
        torch.save(torch.load(path), path)
    checked = ranks(3).run(resume_counting, 3, 1, path)
    assert all(0.32 < some / path.stat().st_size < 0.34 for some in checked)
    for share in (0.1, 0.25, 0.4, 0.6, 0.9):
        flip(path, share)
        ranks(3).fails(ValueError, [str(path), "damaged"], resume_counting, 3, 1, path)
        flip(path, share)


def test_a_host_with_a_copy_of_its_own_checks_all_of_it(ranks, tmp_path):
    first, second = tmp_path / "0" / "a.ckpt", tmp_path / "1" / "a.ckpt"
    arguments = resume_counting, 2, 2, tmp_path / "a.ckpt", True
    ranks(1).run(save_counting, 1, "auto", first)
    second.parent.mkdir()
    second.write_bytes(first.read_bytes())
    assert min(ranks(2, 2).run(*arguments)) > 0.99 * first.stat().st_size
    flip(second, 0.1)
    ranks(2, 2).fails(ValueError, "damaged", *arguments)
    writer.save({**torch.load(first), "epoch": 7}, second)
    ranks(2, 2).fails(ValueError, "different files", *arguments)


def resume_with_little_memory(path, spare):
    """Linux counts a private mapping that can be written against this limit, as it does with strict overcommit."""

    def pad(self, checkpoint):
        checkpoint.update(ballast=torch.zeros(2 * spare, dtype=torch.uint8), count=torch.zeros(1))

    trainer = quiet_trainer(2)
    trainer.fit(Tiny(on_save_checkpoint=pad), IDS)
    trainer.save_checkpoint(path)
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + spare,) * 2)
    with pytest.raises(RuntimeError, match="mmap"):
        torch.load(path, mmap=True)
    model = Tiny(on_load_checkpoint=lambda self, checkpoint: self.seen.append(checkpoint["count"].add_(1)))
    quiet_trainer(2, max_epochs=2).fit(model, IDS, ckpt_path=path)
    assert model.seen == [1]
    return model.weights()


def fit_with(size, optimizer, epochs, load=None, save=None, whole=False):
    def configure(self):
        parameters = self.parameters() if whole else self.head.parameters()
        return optimizer(parameters, lr=0.1)

    model = Tiny(shared(optimizer=None if whole else partial(torch.optim.SGD, lr=0.1)), configure_optimizers=configure)
    trainer = quiet_trainer(size, max_epochs=epochs)
    trainer.fit(model, IDS, ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return model.weights()


def test_a_file_that_is_larger_than_the_memory_allowed_resumes(ranks, tmp_path):
    with Ranks(2) as own:
        resumed = own.run(resume_with_little_memory, tmp_path / "a.ckpt", 64 << 20)
    assert_same(resumed, ranks(1).run(fit_with, 1, torch.optim.SGD, 2)[0])


def test_zero_redundancy_optimizer_saves_and_resumes(ranks, tmp_path):
    zero, path = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam), tmp_path / "a.ckpt"
    expected = ranks(1).run(fit_with, 1, torch.optim.Adam, 2)[0]
    ranks(2).run(fit_with, 2, zero, 1, save=path)
    assert_same(ranks(3).run(fit_with, 3, zero, 2, load=path), expected)
    ranks(2).fails(ValueError, ["'embed.weight'", "`optimizer=`"], fit_with, 2, zero, 1, whole=True)


@pytest.mark.parametrize("whole", [False, True], ids=["dense", "table"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam),
        (torch.optim.Adam, torch.optim.Adagrad),
        (torch.optim.Adagrad, torch.optim.SGD),
    ],
)
def test_a_checkpoint_of_another_optimizer_is_refused_by_name(ranks, first, second, whole, tmp_path):
    ranks(2).run(fit_with, 2, first, 1, save=tmp_path / "a.ckpt", whole=whole)
    message = f"another optimizer than {second.__name__}", "load_from_checkpoint"
    ranks(2).fails(ValueError, message, fit_with, 2, second, 2, load=tmp_path / "a.ckpt", whole=whole)
