"""`KeyedEmbedding` as users meet it. `test_property.py` holds its training to the rule."""

import copy
import os
import pickle
import resource
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_sharedemb import (
    EmbeddingCollection,
    JointModule,
    KeyedEmbedding,
    SharedEmbedding,
    extract_model,
    kernels,
    read_tokens,
    to_plain,
)
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.store.keyed import key_set
from tests.queries.test_search import by_sorting, draw_rows
from tests.support.models import IDS, Scored, Tiny, by_hand, plain, rank, split_ids, start
from tests.support.oracle import reference
from tests.support.ranks import Ranks, until_the_task_ends
from tests.support.scenario import KEYS, MAKERS, Case, Loader, Model, Table, Use, assert_same, quiet_trainer
from tests.support.training import prepare, train, weights_of

SAMPLE = Path(__file__).parents[2] / "data" / "format2.ckpt"
LIVELY = Case(
    tables=(
        Table(count=40, keyed=True, admit_after=1, evict_after=3),
        Table(count=30, keyed=True, optimizer="amsgrad"),
    ),
    models={
        "a": Model(optimizer="adagrad", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum")), scheduler=True),
        "b": Model(optimizer="sgd", uses=(Use(table=0, mode="mean"),)),
    },
    batches=4,
)


def keyed(width=3, **options):
    torch.manual_seed(0)
    return KeyedEmbedding(width, **{"init_std": 1.0, **options})


def holding(keys, rows):
    table = keyed(rows.shape[1], dtype=rows.dtype)
    table.load_state_dict({"keys": keys, "weight": rows}, strict=False)
    return table


def twin():
    return nn.Embedding.from_pretrained(keyed()(torch.arange(10)).detach(), freeze=False, sparse=True)


def test_first_values_are_normal_and_depend_on_the_key_and_the_seed_alone():
    table, keys = keyed(67, init_std=0.5), torch.arange(-3000, 3000) << 32
    rows = table(keys).detach()
    assert len(table) == 0 and table and torch.equal(table(keys.flip(0).view(60, 100)).flatten(0, 1), rows.flip(0))
    quantiles = torch.special.ndtr(rows.flatten().sort().values / 0.5)
    assert (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max() < 0.003
    assert (torch.corrcoef(rows.T) - torch.eye(67)).abs().max() < 0.07
    assert abs((rows[1:] * rows[:-1]).mean()) < 0.002
    assert not (KeyedEmbedding(67, init_std=0.5)(keys) == rows).all(1).any()
    for dtype in (torch.float64, torch.bfloat16):
        assert torch.equal(keyed(67, init_std=0.5, dtype=dtype)(keys), rows.to(dtype))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_keyed_table_pools_bags_as_torch_does(mode):
    table, places = holding(KEYS.sort().values[::2], torch.randn(20, 3)), torch.tensor([0, 1, 2, 3, 3, 9, 8])
    for offsets, last in (([0, 2, 2], False), ([0, 3, 5], True)):
        options = {"offsets": torch.tensor(offsets), "mode": mode, "include_last_offset": last}
        expected = F.embedding_bag(places[: 5 if last else 7], table(KEYS).detach(), **options)
        torch.testing.assert_close(table.bag(KEYS[places], **options), expected)
    with pytest.raises(ValueError, match="offsets must start at 0"):
        table.bag(KEYS, torch.tensor([0, 50]), mode=mode, include_last_offset=True)


def test_outside_a_run_a_collection_with_keyed_tables_gives_what_its_members_give():
    table, other, ids = keyed(), plain(), torch.tensor([[-7, 1, 5], [2**40, 2, 5]])
    table.register_forward_hook(lambda module, arguments, rows: 2 * rows)
    tables = EmbeddingCollection([table, other, third := keyed(2)], pooling={0: "sum"})
    torch.testing.assert_close(tables(ids), torch.cat([table(ids[:, 0]), other(ids[:, 1]), third(ids[:, 2])], 1))


@pytest.mark.parametrize(
    ("kind", "match", "call"),
    [
        (TypeError, "keys of type torch.float32", lambda: keyed()(torch.ones(2))),
        (TypeError, "keys of type torch.float64", lambda: keyed().bag(torch.ones(1, 2).double())),
        (TypeError, "type torch.float32", lambda: EmbeddingCollection({"a": keyed()})({"a": torch.ones(2)})),
        (TypeError, "numpy.ndarray.*torch.as_tensor", lambda: keyed()(KEYS.numpy())),
        (TypeError, "type list.*several loaders", lambda: keyed()([KEYS, KEYS])),
        (TypeError, r"type list.*torch.tensor\(", lambda: keyed().bag([[1, 2]])),
        (TypeError, "(?s)numpy.ndarray.*as_tensor", lambda: EmbeddingCollection({"a": plain()})({"a": KEYS.numpy()})),
        (ValueError, "evict_after=0", lambda: keyed(evict_after=0)),
        (ValueError, "admit_after=0.5", lambda: keyed(admit_after=0.5)),
        (ValueError, "init_std=nan", lambda: keyed(init_std=torch.nan)),
        (ValueError, "embedding_dim=0", lambda: keyed(0)),
        (RuntimeError, "only stands for its rows", lambda: nn.init.normal_(keyed().weight)),
        (RuntimeError, "only stands for its rows", lambda: keyed().weight.data),
        (RuntimeError, "only stands for its rows", lambda: F.linear(torch.ones(3), keyed().weight)),
        (ValueError, "load_state_dict", lambda: setattr(keyed(), "weight", nn.Parameter(torch.ones(2, 3)))),
        (RuntimeError, "Only a Trainer with SharedEmbeddingStrategy", lambda: keyed()(KEYS).sum().backward()),
        (RuntimeError, "rising order", lambda: holding(torch.tensor([3, 3]), torch.ones(2, 3))),
        (RuntimeError, "`keys` holds torch.float32", lambda: holding(torch.ones(1), torch.ones(1, 3))),
        (RuntimeError, "embedding_dim", lambda: keyed(4).load_state_dict(keyed().state_dict())),
        (RuntimeError, "needs `keys` and `weight`", lambda: keyed().load_state_dict(plain().state_dict(), False)),
        (ValueError, "k=10 is outside 1 to 0", lambda: keyed().nearest(torch.ones(3))),
        (ValueError, "only 1 rows", lambda: holding(KEYS[1:3], torch.ones(2, 3)).nearest(KEYS[1], 2, exclude=[0])),
    ],
)
def test_misuse_of_a_keyed_table_raises_an_error_that_names_it(kind, match, call):
    with pytest.raises(kind, match=match):
        call()


def test_a_loaded_state_replaces_all_keys_and_leaves_earlier_copies_alone():
    table, rows = holding(torch.arange(5), torch.ones(5, 3)), torch.randn(3, 3)
    copies = [copy.deepcopy(table), pickle.loads(pickle.dumps(table)), to_plain(table)]
    (other := KeyedEmbedding(3, init_std=1.0)).load_state_dict(
        {"keys": torch.tensor([-4, 2, 9]), "weight": rows}, False
    )
    table.load_state_dict(other.state_dict())
    assert table.keys().tolist() == [-4, 2, 9] and torch.equal(table(torch.arange(-9, 10)), other(torch.arange(-9, 10)))
    for each in copies:
        assert torch.equal(each(torch.arange(7)), torch.cat([torch.ones(5, 3), keyed()(torch.tensor([5, 6]))]))
    assert table.double()(KEYS).dtype == torch.float64


def test_a_table_that_was_made_wider_loads_every_digit():
    table, rows = KeyedEmbedding(3).double(), torch.rand(4, 3, dtype=torch.float64)
    table.load_state_dict({"keys": torch.arange(4), "weight": rows}, strict=False)
    assert torch.equal(table(torch.arange(4)), rows) and torch.equal(table.state_dict()["weight"], rows)


def test_a_table_that_loads_a_state_has_its_first_values_whatever_its_own_init_std():
    saved, served = keyed(init_std=0.3), KeyedEmbedding(3)
    served.load_state_dict(saved.state_dict())
    for table in (served, copy.deepcopy(served), pickle.loads(pickle.dumps(served))):
        assert table.init_std == 0.3 and torch.equal(table(KEYS), saved(KEYS))
    earlier = {name: value for name, value in saved.state_dict().items() if name != "init_std"}
    (table := KeyedEmbedding(3, init_std=0.3)).load_state_dict(earlier)
    assert torch.equal(table(KEYS), saved(KEYS))
    with pytest.raises(RuntimeError, match="no standard deviation"):
        table.load_state_dict({**earlier, "init_std": torch.tensor(-1.0)})


def resume_with_another_init_std(path):
    (trainer := quiet_trainer(2, max_epochs=1)).fit(Tiny(keyed()), Loader(IDS.batches[0]))
    trainer.save_checkpoint(path)
    quiet_trainer(2, max_epochs=2).fit(model := Tiny(KeyedEmbedding(3)), Loader(IDS.batches[1]), ckpt_path=path)
    return {"rows": model.embed(torch.arange(10)).detach()}


def test_a_resumed_run_takes_init_std_from_the_checkpoint(ranks, tmp_path):
    expected = by_hand([[ids] for ids in IDS.batches[:2]], Tiny(twin()))["embed"]
    assert_same(ranks(2).run(resume_with_another_init_std, tmp_path / "a.ckpt"), {"rows": expected})


def test_the_key_minus_one_is_left_out_or_kept_as_meant_and_a_doubt_raises():
    table, queries = holding(torch.tensor([-1, 5, 7]), torch.tensor([[9.0], [2], [1]])), torch.ones(2, 1)
    nearest = partial(table.nearest, k=1, metric="dot")
    assert nearest(queries, exclude=[-1])[1].tolist() == [[5], [5]]
    assert nearest(queries, exclude=[[5, 5], [5, 7]])[1].tolist() == [[-1], [-1]]
    assert nearest(-queries, exclude=[[7, -1], [-1, -1]])[1].tolist() == [[5], [7]]
    for some, exclude in ((queries, [[5, -1], [5, 7]]), (queries[0], [5, -1]), (queries, [5, -1, -1])):
        with pytest.raises(ValueError, match="may mean that key or padding"):
            nearest(some, exclude=exclude)


def load_in_a_fork():
    table = holding(torch.tensor([77]), torch.ones(1, 3))
    if (child := os.fork()) == 0:
        table.load_state_dict(keyed().state_dict())
        os._exit(len(table))
    return os.waitpid(child, 0)[1], table.keys().tolist()


def test_a_fork_that_loads_leaves_its_parents_table_alone(ranks):
    assert ranks(1).run(load_in_a_fork) == [(0, [77])]


def search(transport, size):
    """Only the last rank asks."""
    for seed in range(6):
        rows, generator = draw_rows(seed), torch.Generator().manual_seed(seed)
        keys = (torch.arange(len(rows)) - len(rows) // 2) * (1 << 50)
        model, trainer = (
            Scored(holding(keys, rows), validation_step=lambda *_: None),
            quiet_trainer(size, {"transport": transport}),
        )
        trainer.validate(model, IDS, verbose=False)
        for metric in ("dot", "cosine") if rank() == size - 1 else ():
            queries, k = torch.randint(-2, 3, (4, 3), generator=generator).float(), max(1, len(rows) - 1 - seed)
            exclude = torch.randint(-1, len(rows), (4, 1), generator=generator)
            scores, places = by_sorting(rows, queries, k, metric, exclude)
            unwanted = F.pad(keys[exclude].masked_fill(exclude < 0, -1), (0, 1), value=12345)
            found = model.embed.nearest(queries, k, metric=metric, exclude=unwanted)
            torch.testing.assert_close(found, (scores, keys[places]))
        trainer.strategy.barrier()


@pytest.mark.parametrize("size", [1, 3])
def test_nearest_gives_keys_in_the_order_of_a_stable_sort(ranks, transport, size):
    ranks(size).run(search, transport, size)


def test_resuming_on_other_ranks_keeps_rows_state_counts_and_ages(ranks, tmp_path):
    path = None
    for epochs, (size, transport) in enumerate([(2, "shared_memory"), (3, "collective"), (1, "auto"), (2, "auto")], 1):
        case = replace(LIVELY, size=size, transport=transport, epochs=epochs, like_nccl=transport != "auto")
        results = ranks(size).run(train, case, ckpt_path=path, save=(path := tmp_path / f"{epochs}.ckpt"))
    assert_same(results, expected := reference(case, sizes=[2, 3, 1, 2]))

    saved = torch.load(path, weights_only=True)
    rows, state = expected["a.tables.0.weight"], saved["state_dict"]
    keys, order = KEYS[rows[:, -1] == 1].sort()
    assert saved["lightning_sharedemb"]["format"] == 2 and torch.equal(state["a.tables.0.keys"], keys)
    torch.testing.assert_close(state["a.tables.0.weight"], rows[rows[:, -1] == 1][order, :-1])
    assert state["b.tables.0.weight"].data_ptr() == state["a.tables.0.weight"].data_ptr()
    assert len(state["a.tables.0.waiting_keys"]) and set(state["a.tables.0.ages"].tolist()) == {0, 1, 2}

    served = prepare(replace(case, size=1, seed=5))[1]
    served.load_state_dict(state)
    assert_same([weights_of(served)], expected)
    extract_model(path, "b", tmp_path / "b.ckpt")
    assert torch.load(tmp_path / "b.ckpt", weights_only=True)["lightning_sharedemb"]["format"] == 2


@pytest.mark.parametrize("like_nccl", [False, True])
def test_keyed_tables_resume_under_placement_across_hosts(ranks, like_nccl, tmp_path):
    models = {name: replace(model, ranks=(1 - n,)) for n, (name, model) in enumerate(LIVELY.models.items())}
    case = replace(LIVELY, models=models, hosts=2, clip=0.3, like_nccl=like_nccl)
    ranks(2, 2).run(train, case, save=tmp_path / "half.ckpt")
    case = replace(case, epochs=2)
    assert_same(ranks(2, 2).run(train, case, ckpt_path=tmp_path / "half.ckpt"), reference(case))


def test_the_sample_of_format_2_resumes(ranks):
    """It is the first epoch of LIVELY on 2 ranks. The file must never change, and neither may what its seed gives."""
    case = replace(LIVELY, size=3, epochs=2)
    assert_same(ranks(3).run(train, case, ckpt_path=SAMPLE), reference(case, sizes=[2, 3]))


def juggle(self, optimizer, ids):
    for set_to_none in (True, False):
        self.loss(9 - ids).backward()
        optimizer.zero_grad(set_to_none)
    self.loss(ids).backward()
    self.loss(ids // 2).backward()
    grad = self.embed.weight.grad
    self.seen.append(float(grad.norm() if isinstance(self.embed, KeyedEmbedding) else grad.to_dense().norm()))
    grad.mul_(0.5)
    optimizer.step()


def use_in_every_way(transport, other_transport, folder):
    """Three runs on one model, with reads by one rank between them."""
    model = Tiny(keyed(), training_step=lambda self, ids, _: juggle(self, self.optimizers(), ids))
    model.automatic_optimization = False
    for name in (transport, transport, other_transport):
        (trainer := quiet_trainer(2, {"transport": name})).fit(model, split_ids(2))
        if rank() == 1:
            state, copied = model.embed.state_dict(), copy.deepcopy(model.embed)
            assert len(model.embed) == 10 and torch.equal(copied(state["keys"]), state["weight"])
        trainer.strategy.barrier()
    model.embed.save_vectors(folder / "rows.txt")
    model.embed.save_vectors(folder / "rows.npy")
    rows = model.embed(torch.arange(10)).detach()
    model.embed.load_state_dict(holding(torch.tensor([3, 77]), torch.ones(2, 3)).state_dict())
    assert model.embed.keys().tolist() == [3, 77] and torch.equal(model.embed(torch.tensor(4)), twin().weight[4])
    return {"rows": rows, "norms": torch.tensor(model.seen)}


def test_a_keyed_table_equals_its_plain_twin_through_manual_steps_later_runs_and_exports(ranks, transport, tmp_path):
    model = Tiny(twin())
    for ids in IDS.batches * 3:
        juggle(model, model.configure_optimizers(), ids)
    other = "collective" if transport == "shared_memory" else "shared_memory"
    expected = {"rows": model.embed.weight.detach(), "norms": torch.tensor(model.seen)}
    assert_same(ranks(2).run(use_in_every_way, transport, other, tmp_path), expected)
    assert read_tokens(tmp_path / "rows.txt") == list("0123456789")
    for name in ("rows.txt", "rows.npy"):
        torch.testing.assert_close(SharedEmbedding.from_vectors(tmp_path / name).full_tensor(), expected["rows"])


def roll_back(transport):
    """After two steps it takes a snapshot, as hooks can. It goes back there after the third, which is thus undone."""

    def at_start(self, batch, index):
        optimizer = self.trainer.optimizers[0]
        if index == 2:
            self.seen = copy.deepcopy([self.state_dict(), optimizer.state_dict()])
        elif index == 3:
            optimizer.load_state_dict(self.seen[1])
            self.load_state_dict(self.seen[0])

    model = Tiny(keyed(), on_train_batch_start=at_start, configure_optimizers=adagrad)
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return {"rows": model.embed(torch.arange(10)).detach()}


def adagrad(model):
    return MAKERS["adagrad"](model.parameters())


def test_a_hook_may_load_the_table_and_its_optimizer(ranks, transport):
    model = Tiny(twin(), configure_optimizers=adagrad)
    expected = by_hand([[IDS.batches[index]] for index in (0, 1, 3)], model)["embed"]
    assert_same(ranks(2).run(roll_back, transport), {"rows": expected})


def copy_state_while_an_owner_updates():
    """The optimizer serves two runs. Each step's state is copied when the step ends, and again after a meeting."""

    def slow_update(*arguments, original=kernels.update):
        time.sleep(0.1 * rank())
        original(*arguments)

    def at_end(self, *_):
        early = copy.deepcopy(optimizer.state[self.embed.weight]["sum"])
        self.trainer.strategy.barrier()
        torch.testing.assert_close(early, copy.deepcopy(optimizer.state[self.embed.weight]["sum"]))

    model = Tiny(keyed(), on_train_batch_end=at_end, configure_optimizers=lambda self: optimizer)
    optimizer = adagrad(model)
    with patched(kernels, update=slow_update):
        for _ in range(2):
            quiet_trainer(2, {"transport": "shared_memory"}).fit(model, IDS)


def test_a_copy_of_optimizer_state_in_a_later_run_waits_for_every_owners_update(ranks):
    ranks(2).run(copy_state_while_an_owner_updates)


def test_a_thawed_keyed_table_admits_keys_that_a_checkpoint_hook_can_copy(tmp_path):
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.embed)

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                assert len(model.embed) == 0
                self.unfreeze_and_add_param_group(model.embed, optimizer)

    def add_copies(self, checkpoint):
        checkpoint["copies"] = checkpoint["state_dict"]["embed.keys"].clone(), checkpoint["state_dict"]["embed.keys"]

    def of_head(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)

    trainer = quiet_trainer(callbacks=[Thaw()], max_epochs=2)
    trainer.fit(Tiny(keyed(), configure_optimizers=of_head, on_save_checkpoint=add_copies), IDS)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert [keys.tolist() for keys in torch.load(tmp_path / "last.ckpt")["copies"]] == [list(range(10))] * 2


def fit_under_a_limit_on_files(transport):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, resource.RLIM_INFINITY))
    until_the_task_ends.callback(resource.setrlimit, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    quiet_trainer(2, {"transport": transport}).fit(model := Tiny(keyed(), configure_optimizers=adagrad), IDS)
    return {"rows": model.embed(torch.arange(10)).detach()}


def test_a_limit_on_the_size_of_files_stops_only_shared_memory_and_is_named(ranks):
    expected = by_hand([[ids] for ids in IDS], Tiny(twin(), configure_optimizers=adagrad))["embed"]
    assert_same(ranks(2).run(fit_under_a_limit_on_files, "collective"), {"rows": expected})
    ranks(2).fails(OSError, "ulimit -f", fit_under_a_limit_on_files, "shared_memory")


def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    until_the_task_ends.callback(resource.setrlimit, kind, before)


def read_another_ranks_keys_under_a_limit():
    quiet_trainer(2).fit(model := Tiny(keyed(256), loss=lambda self, ids: self.embed(ids).sum()), IDS)
    model.embed.load_state_dict(holding(torch.arange(40_000), torch.ones(1, 256).expand(40_000, -1)).state_dict())
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit(resource.RLIMIT_AS, pages * resource.getpagesize() + (16 << 20))
    model.embed(torch.arange(10))


def test_a_table_that_outgrows_the_address_space_is_named(ranks):
    ranks(2).fails(MemoryError, ["'embed' has outgrown", "ulimit -v"], read_another_ranks_keys_under_a_limit)


def run_out_of_descriptors(in_a_run):
    """Under a limit of 0, `poll` would refuse to wait on a socket."""
    if in_a_run:
        quiet_trainer(2).fit(Tiny(on_train_start=lambda _: (limit(resource.RLIMIT_NOFILE, 2), os.pipe())), IDS)
    limit(resource.RLIMIT_NOFILE, 2)
    len(keyed())


@pytest.mark.parametrize("in_a_run", [False, True])
def test_too_many_open_files_has_a_remedy(ranks, in_a_run):
    ranks(2).fails(OSError, ["Too many open files", "ulimit -n"], run_out_of_descriptors, in_a_run)


def keep_some_entries(which, path):
    keeps = {
        "parameters": lambda model, name, value: name in dict(model.named_parameters()),
        "tensors": lambda model, name, value: torch.is_tensor(value),
        "all but the rows": lambda model, name, value: name != "embed.weight",
    }[which]

    def hook(self, checkpoint):
        checkpoint["state_dict"] = {n: v.cpu() for n, v in checkpoint["state_dict"].items() if keeps(self, n, v)}

    (trainer := quiet_trainer(2)).fit(model := Tiny(keyed(), on_save_checkpoint=hook), IDS)
    trainer.save_checkpoint(path)
    return model.embed(torch.arange(12)).detach()


@pytest.mark.parametrize("which", ["parameters", "tensors", "all but the rows"])
def test_a_checkpoint_holds_all_of_a_table_or_none_whatever_a_hook_keeps(ranks, which, tmp_path):
    rows = ranks(2).run(keep_some_entries, which, tmp_path / "a.ckpt")[0]
    state, served = torch.load(tmp_path / "a.ckpt")["state_dict"], Tiny(KeyedEmbedding(3))
    if which == "all but the rows":
        assert list(state) == ["head.weight", "head.bias"]
    else:
        served.load_state_dict(state)
        assert torch.equal(served.embed(torch.arange(12)), rows)


def fit_in(precision):
    options = {"precision": precision}
    if precision == "16-mixed":  # the first step overflows
        scaler = torch.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2**-10)
        options = {"plugins": MixedPrecision(precision, "cpu", scaler)}
    model = Tiny(keyed())
    quiet_trainer(2, **options).fit(model, IDS)
    return {"rows": model.embed(torch.arange(10)).detach().float(), "count": torch.tensor(len(model.embed))}


@pytest.mark.parametrize(("precision", "skipped", "tolerance"), [("16-mixed", 1, 2e-3), ("bf16-true", 0, 4e-2)])
def test_a_keyed_table_in_half_precision_trains_close_to_float32(ranks, precision, skipped, tolerance):
    model = Tiny(twin())
    for ids in IDS.batches[skipped:]:
        model.zero_grad()
        model.loss(ids).backward()
        model.configure_optimizers().step()
    expected = {"rows": model.embed.weight.detach(), "count": torch.tensor(10 - skipped)}
    assert_same(ranks(2).run(fit_in, precision), expected, tolerance)


def test_a_frozen_table_keeps_its_keys():
    table = keyed(evict_after=1).requires_grad_(False)
    table.load_state_dict(holding(torch.tensor([77]), torch.ones(1, 3)).state_dict())
    quiet_trainer().fit(Tiny(table), IDS)
    assert table.keys().tolist() == [77]


def test_two_models_share_a_keyed_table_by_path():
    joint = JointModule({"a": Tiny(keyed()), "b": Tiny(keyed())}, share=[("a.embed", "b.embed")])
    quiet_trainer().fit(joint, {"a": Loader(torch.tensor([1])), "b": Loader(torch.tensor([-2]))})
    assert joint["a"].embed.keys().tolist() == joint["b"].embed.keys().tolist() == [-2, 1]


def fit_in_forks():
    model = Tiny(keyed(optimizer=partial(torch.optim.Adagrad, lr=0.1)))
    model.embed.load_state_dict(holding(torch.tensor([77]), torch.ones(1, 3)).state_dict())
    quiet_trainer(2, {"start_method": "fork"}).fit(model, IDS)
    return model.embed.keys().tolist()


def test_the_parent_of_a_fork_gets_the_keys_back():
    with Ranks(1) as parent:
        assert parent.run(fit_in_forks) == [[*range(10), 77]]


def fit_wrongly(how):
    hooks = {
        "momentum": {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)},
        "read": {"on_after_backward": lambda self: self.embed.weight.grad.to_dense()},
        "hook": {"on_fit_start": lambda self: self.embed.weight.register_hook(print) and None},
        "nan": {"loss": lambda self, ids: self.embed(ids).sum() / rank() * 0},
    }
    model = Tiny(keyed(admit_after=rank() if how == "options" else 0), **hooks.get(how, {}))
    quiet_trainer(2, callbacks=[StochasticWeightAveraging(0.1)] if how == "average" else []).fit(model, IDS)


@pytest.mark.parametrize(
    ("how", "kind", "fragment"),
    [
        ("momentum", ValueError, "SGD with momentum cannot step the keyed table 'embed'"),
        ("read", RuntimeError, "its gradient is no tensor"),
        ("hook", RuntimeError, "its gradient is no tensor"),
        ("nan", RuntimeError, "is not finite"),
        ("options", ValueError, "The ranks disagree"),
        ("average", ValueError, "cannot average a KeyedEmbedding"),
    ],
)
def test_a_run_refuses_what_a_keyed_table_cannot_do(ranks, how, kind, fragment):
    ranks(2).fails(kind, fragment, fit_wrongly, how)


def outgrow_memory(transport, folder):
    model, saver = Tiny(keyed()), ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
    trainer = quiet_trainer(2, {"transport": transport}, callbacks=[saver], enable_checkpointing=True)
    with patched(key_set, available_bytes=lambda device: 1 << (20 if rank() else 40)):
        trainer.fit(model, Loader(*IDS.batches[:2], torch.arange(100_000)))


def test_a_table_that_outgrows_memory_leaves_the_last_checkpoint_whole(ranks, transport, tmp_path):
    ranks(2).fails(MemoryError, ["'embed' has outgrown", "evict_after"], outgrow_memory, transport, tmp_path)
    assert Tiny.load_from_checkpoint(tmp_path / "last.ckpt", embed=keyed()).embed.keys().tolist() == [0, 1, 2, 3, 7]


def write_into_the_state(size, transport, folder):
    import torch.distributed.checkpoint as dcp

    def halve(self, *_):
        for value in self.embed.state_dict().values():
            if value.dim() == 2:
                value.mul_(0.5)[1] = 7

    model, keys = Tiny(holding(torch.arange(10), start()), on_train_batch_end=halve), torch.arange(10)
    quiet_trainer(size, {"transport": transport}).fit(model, IDS)
    trained = model.embed(keys).detach()
    dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=size == 1)
    old = model.state_dict()
    quiet_trainer(size, {"transport": transport}).fit(model, IDS)
    with pytest.raises(RuntimeError, match=r"would be lost.*load_state_dict"):
        old["embed.weight"].zero_()
    assert torch.equal(old["embed.weight"], trained) and not torch.equal(model.embed(keys), trained)
    dcp.load(model.state_dict(), checkpoint_id=folder, no_dist=size == 1)
    copy.deepcopy(model.state_dict())["embed.weight"].zero_()
    return {"embed": model.embed(keys).detach()}


def test_a_write_into_a_state_dict_changes_the_table_or_raises(ranks, transport, tmp_path):
    model = Tiny(plain())
    for batch in IDS:
        by_hand([[batch]], model)
        model.embed.weight.data.mul_(0.5)[1] = 7
    expected = {"embed": model.embed.weight.detach()}
    assert_same(ranks(2).run(write_into_the_state, 2, transport, tmp_path), expected)


def test_a_write_in_a_checkpoints_hook_changes_the_table_as_in_torch(tmp_path):
    model = Tiny(KeyedEmbedding(3), on_save_checkpoint=lambda self, saved: saved["state_dict"]["embed.weight"].zero_())
    (trainer := quiet_trainer(1)).fit(model, IDS)
    trainer.save_checkpoint(tmp_path / "zeroed.ckpt")
    saved = torch.load(tmp_path / "zeroed.ckpt")["state_dict"]["embed.weight"]
    assert saved.shape == (10, 3) and not saved.any() and not model.embed(torch.arange(10)).any()
