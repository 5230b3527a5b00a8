"""One ordinary file that holds each table whole, and resumes on any layout."""

import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharedemb import JointModule, SharedEmbedding, extract_model
from lightning_sharedemb.runs import checks
from lightning_sharedemb.transport import sharded, tensors
from tests.support.interrupted import OnAnyRanks
from tests.support.models import IDS, Scored, Tiny, by_hand, plain, rank, same_everywhere, shared
from tests.support.networks import build
from tests.support.oracle import reference
from tests.support.ranks import Ranks
from tests.support.scenario import Case, Model, Table, Use, assert_same, quiet_trainer
from tests.support.training import train, weights_of
from tests.support.versions import needs_lazy_adagrad

RELEASED = Path(__file__).parents[1] / "data" / "format1.ckpt"
RELEASED_CASE = Case(
    tables=(Table(), Table(count=7, width=2, optimizer="rowwise")),
    models={
        "a": Model(optimizer="momentum", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum")), scheduler=True),
        "b": Model(optimizer="adam", uses=(Use(table=0, mode="mean"),), scheduler=True),
    },
    batches=3,
)


def train_in_small_chunks(case, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded, "BLOCK_BYTES", 100)
        patch.setattr(tensors, "_CHUNK_BYTES", 100)
        patch.setattr(tensors, "_INLINE_BYTES", 20)
        return train(case, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "sparse"),
    [(name, True) for name in ("momentum", "adagrad", "rowwise", "sparse_adam", "amsgrad", "adamw", "custom")]
    + [("adam", False), ("rmsprop", False), ("rowwise", False)],
)
def test_a_run_on_two_ranks_resumes_on_three_from_a_moved_file(ranks, path_settings, name, sparse, tmp_path):
    table = Table(sparse=sparse, optimizer=name if name == "sparse_adam" else None)
    models = {
        "a": Model(optimizer="sgd" if table.optimizer else name, scheduler=True),
        "b": Model(optimizer="adam", uses=(Use(table=0, mode="sum"),)),
    }
    first = Case(2, tables=(table,), models=models, batches=3, clip=0.5, **path_settings)
    ranks(2).run(train_in_small_chunks, first, save=tmp_path / "a" / "half.ckpt")
    moved = (tmp_path / "a" / "half.ckpt").rename(tmp_path / "moved [1].ckpt")
    assert not list((tmp_path / "a").iterdir())
    second = replace(first, size=3, epochs=2, transport="collective" if first.transport == "shared_memory" else "auto")
    assert_same(ranks(3).run(train, second, ckpt_path=moved), reference(second, sizes=[2, 3]))


def test_a_checkpoint_resumes_under_another_placement(ranks, path_settings, tmp_path):
    def case(a, b, epochs):
        models = {
            "a": Model(optimizer="adagrad", scheduler=True, ranks=a),
            "b": Model(optimizer="adam", scheduler=True, ranks=b),
        }
        return Case(3, models=models, shared_layer=True, epochs=epochs, **path_settings)

    ranks(3).run(train, case((1, 2), (0, 1), 1), save=tmp_path / "half.ckpt")
    results = ranks(3).run(train, case((0, 2), (1,), 2), ckpt_path=tmp_path / "half.ckpt")
    groups = [{"a": (1, 2), "b": (0, 1)}, {"a": (0, 2), "b": (1,)}]
    assert_same(results, reference(case((1, 2), (0, 1), 2), groups=groups))


@pytest.mark.parametrize("size", [1, 3])
def test_a_checkpoint_of_format_1_still_resumes(ranks, size):
    case = replace(RELEASED_CASE, size=size, epochs=2)
    assert torch.load(RELEASED)["lightning_sharedemb"]["format"] == 1
    assert_same(ranks(size).run(train, case, ckpt_path=RELEASED), reference(case, sizes=[2, size]))


def with_state(self):
    return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


def fit_tiny(size, make, epochs, load=None, save=None, validate=False):
    model = Scored(make(), configure_optimizers=with_state)
    trainer = quiet_trainer(size or 1, {} if size else "auto", max_epochs=epochs)
    trainer.fit(model, IDS, ckpt_path=load)
    if validate:
        trainer.validate(model, IDS, verbose=False)
    if save:
        trainer.save_checkpoint(save)
    return model.weights()


@pytest.mark.parametrize("make", [plain, shared])
def test_checkpoints_pass_to_and_from_stock_lightning(ranks, make, tmp_path):
    path = tmp_path / "model.ckpt"
    ranks(1).run(fit_tiny, 0, plain, 1, save=path)
    ranks(2).run(fit_tiny, 2, make, 2, load=path, save=path, validate=True)
    ranks(1).run(fit_tiny, 1, make, 3, load=path, save=path)
    assert_same(ranks(1).run(fit_tiny, 0, plain, 4, load=path), ranks(1).run(fit_tiny, 0, plain, 4)[0])


def test_a_checkpoint_is_saved_to_a_url_and_resumes_from_it(ranks):
    ranks(1).run(fit_tiny, 1, shared, 1, save="memory://runs/model.ckpt")
    resumed = ranks(1).run(fit_tiny, 1, shared, 2, load="memory://runs/model.ckpt")
    assert_same(resumed, ranks(1).run(fit_tiny, 0, plain, 2)[0])


class Keeper(Scored):
    def __init__(self, words, label="none"):
        super().__init__(words)
        self.save_hyperparameters()
        self.note = None

    def on_train_end(self):
        self.note = f"trained on {self.global_rank}"

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = self.note
        checkpoint["state_dict"]["renamed"] = checkpoint["state_dict"].pop("head.bias")

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]
        checkpoint["state_dict"]["head.bias"] = checkpoint["state_dict"].pop("renamed")

    configure_optimizers = with_state


def keepers():
    return {"a": Keeper(SharedEmbedding(20_000, 3), "first"), "b": Keeper(SharedEmbedding(20_000, 3), "second")}


def save_joint(folder):
    joint = JointModule(keepers(), share=[("a.embed", "b.embed")])
    trainer = quiet_trainer(2, {"placement": {"a": [1], "b": [0]}}, default_root_dir=folder, enable_checkpointing=True)
    trainer.fit(joint, IDS)
    trainer.save_checkpoint(folder / "joint.ckpt")
    return {name: model.weights() for name, model in joint.models.items()}, trainer.checkpoint_callback.best_model_path


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joint")
    return folder / "joint.ckpt", *ranks(2).run(save_joint, folder)[0]


def test_a_checkpoint_holds_a_table_and_its_state_once(saved):
    path, weights, default_path = saved
    for each in (path, default_path):
        checkpoint = torch.load(each, weights_only=True)
        assert torch.equal(checkpoint["state_dict"]["b.embed.weight"], weights["a"]["embed"])
        assert checkpoint["optimizer_states"][0]["state"][0]["sum"].shape == (20_000, 3)
        assert sum(entry.file_size == 240_000 for entry in zipfile.ZipFile(each).infolist()) == 2
        assert os.path.getsize(each) < 500_000


def test_a_checkpoint_loads_where_this_package_cannot_be_imported(saved):
    code = (
        "import sys; sys.modules['lightning_sharedemb'] = sys.modules['lightning'] = None; import torch;"
        "table = torch.nn.Embedding(20_000, 3); state = torch.load(sys.argv[1], weights_only=True)['state_dict'];"
        "table.load_state_dict({'weight': state['a.embed.weight']}); print(table.weight[-1].tolist())"
    )
    output = subprocess.run([sys.executable, "-c", code, saved[0]], capture_output=True, text=True, timeout=120)
    assert output.stdout.strip() == str(saved[1]["a"]["embed"][-1].tolist()), output.stderr


def test_a_joint_module_loads_its_checkpoint_into_fresh_models(saved):
    joint = JointModule.load_from_checkpoint(saved[0], models=keepers())
    assert joint["a"].embed.weight is joint["b"].embed.weight
    assert [model.note for model in joint.models.values()] == ["trained on 1", "trained on 0"]
    torch.testing.assert_close({name: model.weights() for name, model in joint.models.items()}, saved[1])
    with pytest.raises(TypeError, match="models="):
        JointModule.load_from_checkpoint(saved[0])


@pytest.mark.parametrize(
    ("name", "label", "strategy"),
    [("a", "first", "auto"), ("b", "second", None), pytest.param("b", "second", "auto", marks=needs_lazy_adagrad)],
)
def test_an_extracted_model_loads_and_resumes_alone(saved, name, label, strategy, tmp_path):
    extract_model(saved[0], name, tmp_path / "one.ckpt")
    model = Keeper.load_from_checkpoint(tmp_path / "one.ckpt", words=torch.nn.Embedding(20_000, 3, sparse=True))
    assert model.hparams.label == label
    torch.testing.assert_close(model.weights(), saved[1][name])
    model.hparams.pop("words")
    trainer = quiet_trainer(strategy=strategy, max_epochs=2)
    trainer.fit(model, IDS, ckpt_path=tmp_path / "one.ckpt")
    assert trainer.optimizers[0].state[model.head.weight]["step"] == 8
    with pytest.raises(ValueError, match=r"no model 'c'.*\['a', 'b'\]"):
        extract_model(saved[0], "c", tmp_path / "none.ckpt")


def test_the_weights_of_format_1_still_load():
    joint = JointModule.load_from_checkpoint(RELEASED, models=build(RELEASED_CASE, 5, ours=True)[0])
    assert_same([weights_of(joint)], reference(RELEASED_CASE))


def keep_best(folder):
    model = Scored(on_validation_epoch_end=lambda self: self.log("own", -self.current_epoch - 10.0 * rank()))
    saver = ModelCheckpoint(folder, "{own:.0f}", "own", save_top_k=2, save_last=True)
    trainer = quiet_trainer(2, callbacks=[saver], enable_checkpointing=True, max_epochs=3)
    trainer.fit(model, IDS, IDS)
    model.embed.load_state_dict({"weight": torch.zeros(10, 3)})
    trainer.test(model, IDS, ckpt_path="best", verbose=False)
    return model.weights()


def test_the_best_checkpoints_have_rank_zeros_names_where_the_ranks_metrics_differ(ranks, tmp_path):
    assert_same(ranks(2).run(keep_best, tmp_path), same_everywhere(3))
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "own=-1.ckpt", "own=-2.ckpt"]


@pytest.mark.parametrize("damage", ["cut", "flipped", "future"])
def test_a_damaged_file_is_refused_by_name_on_every_rank(ranks, damage, tmp_path):
    path = tmp_path / "model.ckpt"
    ranks(2).run(fit_tiny, 2, shared, 1, save=path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data if damage == "flipped" else path.read_bytes()[:-100])
    if damage == "future":
        torch.save({"lightning_sharedemb": {"format": 3}}, path)
    ranks(2).fails(ValueError, str(path), fit_tiny, 2, shared, 2, load=path)


def too_big(transport, rows, optimizer, free):
    table = SharedEmbedding(rows, 64, optimizer=optimizer)
    with pytest.MonkeyPatch.context() as patch:
        if free:
            patch.setattr(checks, "available_bytes", lambda device: free)
        model = Tiny(table, training_step=lambda self, batch, _: self.embed(batch).sum())
        try:
            quiet_trainer(2, {"transport": transport}).fit(model, IDS)
        except MemoryError:
            assert "not allocated" in repr(table.weight)
            raise


def test_a_table_that_cannot_fit_is_refused_before_allocation(ranks, transport):
    remedies = ["is available", "RowWiseAdagrad"]
    ranks(2).fails(MemoryError, ["need 51.2 TB", *remedies], too_big, transport, 10**11, torch.optim.Adagrad, None)
    ranks(2).fails(MemoryError, ["768,000 bytes", *remedies], too_big, transport, 1000, torch.optim.Adam, 600_000)
    ranks(2).run(too_big, transport, 1000, torch.optim.Adagrad, 600_000)


def load_optimizer_by_hand(size, rows):
    def load(self):
        state = self.optimizers().state_dict()
        state["state"][0] = {"step": torch.tensor(1.0), "sum": torch.arange(1.0, rows + 1)[:, None].repeat(1, 3)}
        self.optimizers().optimizer.load_state_dict(state)

    model = Tiny(plain(), configure_optimizers=with_state, on_train_start=load)
    quiet_trainer(size or 1, {} if size else "auto").fit(model, IDS)
    return model.weights()


def resume_grown(path):
    def grow(self, checkpoint):
        checkpoint["state_dict"]["embed.weight"] = torch.zeros(20, 3)

    model = Tiny(SharedEmbedding(20, 3), configure_optimizers=with_state, on_load_checkpoint=grow)
    quiet_trainer(2, max_epochs=2).fit(model, IDS, ckpt_path=path)


def test_optimizer_state_of_any_length_is_right_or_refused(ranks, tmp_path):
    assert_same(ranks(2).run(load_optimizer_by_hand, 2, 10), ranks(1).run(load_optimizer_by_hand, 0, 10)[0])
    ranks(2).fails(ValueError, ["'sum' has 3 rows", "new optimizer"], load_optimizer_by_hand, 2, 3)
    ranks(2).run(fit_tiny, 2, shared, 1, save=tmp_path / "small.ckpt")
    ranks(2).fails(ValueError, "'sum' has 10 rows, and 'embed' has 20", resume_grown, tmp_path / "small.ckpt")


def save_in_the_parent(path):
    os.environ.pop("MASTER_PORT")
    joint = JointModule(keepers(), share=[("a.embed", "b.embed")])
    trainer = quiet_trainer(2, {"start_method": "fork"})
    trainer.fit(joint, IDS)
    trainer.save_checkpoint(path)
    return joint["b"].weights()


def test_the_parent_of_a_fork_can_save(tmp_path):
    with Ranks(1) as own:
        weights = own.run(save_in_the_parent, tmp_path / "joint.ckpt")
    assert_same(weights, JointModule.load_from_checkpoint(tmp_path / "joint.ckpt", models=keepers())["b"].weights())


class OwnFile:
    """Each rank streams other ids, and keeps its own position."""

    def __init__(self):
        self.position = 100 * int(os.environ.get("LOCAL_RANK", 0))

    def __len__(self):
        return 6

    def __iter__(self):
        while self.position % 100 < len(self):
            self.position += 1
            yield self.batch(self.position)

    @staticmethod
    def batch(position):
        return torch.randint(10, (4,), generator=torch.Generator().manual_seed(position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stream(size, folder, resume, callbacks=()):
    saver, model = ModelCheckpoint(folder, "half", every_n_train_steps=3), Tiny()
    options = {"callbacks": list(callbacks)}
    if not resume:
        options = {"max_steps": 3, "callbacks": [saver], "enable_checkpointing": True}
    quiet_trainer(size, **options).fit(model, OwnFile(), ckpt_path=folder / "half.ckpt" if resume else None)
    return model.weights()


def test_each_rank_resumes_at_its_own_position_in_a_stateful_loader(ranks, tmp_path):
    ranks(2).run(stream, 2, tmp_path, False)
    expected = by_hand([[OwnFile.batch(step), OwnFile.batch(100 + step)] for step in range(1, 7)])
    assert_same(ranks(2).run(stream, 2, tmp_path, True), expected)
    ranks(3).fails(ValueError, ["positions of 2 ranks", "same ranks"], stream, 3, tmp_path, True)


def test_one_position_for_all_ranks_serves_other_ranks_only_when_a_callback_says_so(ranks, tmp_path):
    ranks(1).run(stream, 1, tmp_path, False)
    ranks(2).fails(ValueError, ["positions of 1 ranks", "on_load_checkpoint"], stream, 2, tmp_path, True)
    results = ranks(2).run(stream, 2, tmp_path, True, [OnAnyRanks()])
    assert_same(results, by_hand([[OwnFile.batch(step)] for step in range(1, 7)]))
