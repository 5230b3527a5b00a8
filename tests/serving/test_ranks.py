"""`publish` on several ranks: who writes, whose values count, and what a failure or a kill leaves."""

import itertools
import random
import threading
import time

import pytest
import torch

from lightning_sharedemb import JointModule, KeyedEmbedding, SharedEmbedding, load_published, publish, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.serving.folder import Folder
from tests.serving.support import Ranker, assert_serves, batch_of, contents, files_in, filled, give_keys, small_parts
from tests.support.models import IDS, Tiny, largest_copy, plain, rank, shared
from tests.support.ranks import Ranks
from tests.support.scenario import Loader, quiet_trainer
from tests.support.sweeps import draws


def trained(transport, size=2):
    model = filled().train().requires_grad_()
    trainer = quiet_trainer(size, {"transport": transport})
    trainer.fit(model, Loader(batch_of(rank())))
    return model, trainer


def publish_twice(transport, folders):
    (model, trainer), written, write = trained(transport, 3), [], Folder.write
    noting = patched(Folder, write=lambda *arguments: written.append(1) or write(*arguments))
    with small_parts(), noting, largest_copy() as sizes:
        publish(model, folders[rank()], bits=8)
        model.items.weight.data[7] = 1
        publish(model, folders[rank()], bits=8)
    assert sizes["copied"] == 0
    return bool(written), trainer.strategy.broadcast(contents(model, 8))


def test_the_ranks_that_see_the_folder_write_its_parts(ranks, transport, tmp_path):
    folders = [tmp_path / "shared", tmp_path / "of another host", tmp_path / "shared"]
    results = ranks(3).run(publish_twice, transport, folders)
    assert [has_written for has_written, _ in results] == [True, False, True] and not folders[1].exists()
    assert_serves(load_published(Ranker(), folders[0]), results[0][1])


def fail_on_a_row(transport, folder):
    model, trainer = trained(transport)
    with small_parts():
        publish(model, folder)
        files, write = files_in(folder), Folder.write
        for row in (0, 13, 39):
            slowly = patched(Folder, write=lambda *arguments: time.sleep(0.05 * rank()) or write(*arguments))
            model.items.weight.data.add_(1)
            model.narrow.weight.data.add_(1)
            model.narrow.weight.data[row] = torch.nan
            with slowly, pytest.raises(ValueError, match=f"Row {row} of 'narrow.weight' is not finite"):
                publish(model, folder)
            model.narrow.weight.data[row] = 0
            trainer.strategy.barrier()
            assert files_in(folder) == files
        publish(model, folder)
        with pytest.raises(ValueError, match="holds another model"):
            publish(model.items, folder)
        with pytest.raises(ValueError, match="different bits"):
            publish(model, folder, bits=[8, 4][rank()])
    assert_serves(load_published(Ranker(), folder), trainer.strategy.broadcast(contents(model)))


def test_an_error_on_one_rank_is_one_on_all_and_leaves_the_folder_as_it_was(ranks, transport, tmp_path):
    ranks(2).run(fail_on_a_row, transport, tmp_path)


def joint_of(make):
    return JointModule({"a": Tiny(make()), "b": Tiny(make())}, share=[("a.embed", "b.embed")])


def publish_in_a_placed_run(transport, make, folder):
    joint, copies = joint_of(make), []

    def publish_and_copy():
        if make is shared:  # Either call would bring the weights for the other.
            copies.append(to_plain(joint))
        publish(joint, folder)

    joint.on_train_epoch_end = publish_and_copy
    quiet_trainer(2, {"transport": transport, "placement": {"a": [0], "b": [1]}}).fit(joint, IDS)
    served, ids = load_published(joint_of(make), folder), torch.arange(10)
    assert served["a"].embed.weight is served["b"].embed.weight
    assert not torch.equal(joint["b"].head.weight, Tiny().head.weight)
    for name, other in itertools.product("ab", (served, *copies)):
        assert torch.equal(other[name](ids), joint[name](ids))


@pytest.mark.parametrize("make", [shared, plain])
def test_under_placement_each_model_is_published_as_its_own_ranks_have_it(ranks, transport, make, tmp_path):
    ranks(2).run(publish_in_a_placed_run, transport, make, tmp_path)


def publish_after_ddp(folder):
    model = Tiny(plain(sparse=False))
    trainer = quiet_trainer(2, "ddp")
    trainer.fit(model, IDS)
    publish(model, folder)
    trainer.strategy.barrier()
    assert torch.equal(load_published(Tiny(plain()), folder).embed.weight, model.embed.weight)


def test_under_another_strategy_rank_0_publishes_alone(tmp_path):
    with Ranks(2) as own:
        own.run(publish_after_ddp, tmp_path)


def test_a_model_that_a_run_holds_is_not_served(tmp_path):
    publish(Tiny(), tmp_path)
    model = Tiny(on_train_start=lambda self: load_published(self, tmp_path))
    with pytest.raises(RuntimeError, match="is in use by a run"):
        quiet_trainer().fit(model, IDS)


# Killing the writer


def counting():
    """Everything in it follows from the number of its version, which the bias of its head holds."""
    model = Tiny(SharedEmbedding(60, 3), training_step=lambda self, batch, _: self.loss(batch) * 0)
    model.users = KeyedEmbedding(2)
    return model


def rows_of(version):
    """A version changes a tenth of the rows, so parts start afresh now and then."""
    return (version - (version - torch.arange(60)) % 10).float()[:, None].expand(60, 3)


def keys_of(version):
    return torch.arange(3 * version, 3 * version + 50)


def publish_until_killed(transport, folder, first):
    model = counting()
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    with small_parts(300), torch.no_grad():
        for version in itertools.count(first):
            model.embed.weight.copy_(rows_of(version))
            give_keys(model.users, keys_of(version), rows_of(version)[keys_of(version) % 60, :2])
            model.head.bias.fill_(version)
            publish(model, folder)


def whole_version(served):
    version = int(served.head.bias)
    assert torch.equal(served.embed.weight, rows_of(version)) and torch.equal(served.users.keys(), keys_of(version))
    assert torch.equal(served.users(keys_of(version)), rows_of(version)[keys_of(version) % 60, :2])
    return version


@pytest.mark.sweep
def test_a_reader_sees_only_whole_versions_while_writers_are_killed(tmp_path):
    chance, served, seen = random.Random(0), counting(), 0
    for _ in range(draws(4, 200)):
        with Ranks(2) as writer:
            arguments = publish_until_killed, chance.choice(["shared_memory", "collective"]), tmp_path, seen + 1
            results = []
            thread = threading.Thread(target=lambda: results.extend(writer.attempt(*arguments)))  # noqa: B023
            thread.start()
            first, kill_at = seen, None
            while thread.is_alive():
                if (tmp_path / "manifest.json").exists():
                    version = whole_version(load_published(chance.choice([served, counting()]), tmp_path))
                    assert version >= seen
                    seen = version
                if kill_at is None and seen > first + 1:
                    kill_at = time.monotonic() + chance.uniform(0, 0.4)
                if kill_at is not None and time.monotonic() > kill_at:
                    for process in chance.sample(writer.processes, chance.choice([1, 2])):
                        process.kill()
                    kill_at = float("inf")
            assert kill_at == float("inf"), results
        seen = whole_version(load_published(served, tmp_path))
    publish(counting(), tmp_path, bits=8)
    assert len(files_in(tmp_path)) == 4
