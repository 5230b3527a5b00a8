"""Whole runs on one GPU. Its modules need nothing but torch, Lightning, numba, Triton and pytest."""

import copy
import math
import re
from dataclasses import replace
from functools import partial
from itertools import chain

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from lightning_sharedemb import JointModule, SharedEmbedding, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.queries import search
from lightning_sharedemb.sync import overlap
from lightning_sharedemb.weight.views import matrix
from tests.embedding.test_collection import check_in_a_run
from tests.queries import test_search
from tests.queries.test_cross_entropy import HALF_PRECISIONS, check_half_precision
from tests.support import loops
from tests.support.gpu_layouts import alone, layout, on_gpu, uses_nccl  # noqa: F401 - the first two are fixtures
from tests.support.models import IDS, Tiny, by_hand, largest_copy, plain, rank, same_everywhere, shared
from tests.support.oracle import reference
from tests.support.ranks import Ranks
from tests.support.scenario import Case, Loader, Model, Table, Use, assert_same, quiet_trainer
from tests.support.training import train
from tests.support.versions import needs_lightning_2_6
from tests.sync.test_batchnorm import WAYS, check_joined_batch, check_ways, fit_norms
from tests.sync.test_overlap import TWICE, Uneven, uneven_by_hand
from tests.table.test_errors import check_late_errors
from tests.trainer.test_lightning import check_precision
from tests.weight.test_differential import draw_program, fault_of

# ruff: noqa: F811 - arguments that are fixtures

pytestmark = pytest.mark.gpu


def backend():
    return torch.distributed.get_backend() if torch.distributed.is_initialized() else None


def test_training_on_a_gpu_gives_the_result_of_one_cpu_process(layout):
    ranks, base = layout
    tables = (
        Table(padding=1),
        Table(count=11, width=3, plain=True),
        Table(count=6, width=3, sparse=False),
        Table(count=7),
    )
    uses = (
        Use(table=0, mode="rows"),
        Use(table=1, mode="mean"),
        Use(table=2, mode="rows"),
        Use(table=0, mode="weighted"),
        Use(table=0, mode="max"),
        Use(table=1, mode="learned"),
    )
    for number, name in enumerate(["sgd", "adagrad", "rowwise", "adamw", "amsgrad", "momentum"]):
        calls = "mapping" if number % 2 else "one by one"
        columns = Model(
            optimizer="momentum", uses=(Use(table=0, mode="sum"), Use(table=3, mode="sum")), calls="columns"
        )
        models = {
            "a": Model(optimizer=name, uses=(*uses, Use(table=3, mode="rows")), scheduler=True, calls=calls),
            "b": columns,
        }
        case = replace(
            base, tables=tables, models=models, accumulate=2, clip=0.3, erratic=name != "sgd", shared_layer=True
        )
        assert_same(ranks.run(train, case, **on_gpu(case)), reference(case))
    assert ranks.run(backend)[0] == ("nccl" if uses_nccl(base) else "gloo" if base.size > 1 else None)


def test_a_loop_under_fabric_gives_the_result_of_one_cpu_process(layout):
    ranks, base = layout
    tables = Table(padding=1), Table(plain=True), Table(keyed=True, optimizer="adagrad"), Table(count=1500, used=30)
    uses = [Use(table=number, mode=mode) for number, mode in enumerate(["rows", "mean", "rows", "sum"])]
    models = {"a": Model(optimizer="adagrad", uses=tuple(uses)), "b": Model(uses=tuple(uses[:2]), scores="bare")}
    for seed, limit in [(1, None), (2, 20_000)]:
        case = replace(base, tables=tables, models=models, accumulate=2, clip=0.3, erratic=True, seed=seed)
        case = replace(case, device_memory=limit)
        assert_same(ranks.run(loops.train, case, **on_gpu(case)), reference(case))


def test_an_output_layer_trains_as_in_one_cpu_process(layout):
    ranks, base = layout
    for optimizer in ("adam", "sparse_adam"):
        models = {"a": Model(scores="bias"), "b": Model(ranks=(0,), scores="bare")}
        case = replace(base, tables=(Table(optimizer=optimizer),), models=models, accumulate=2, clip=0.3, erratic=True)
        assert_same(ranks.run(train, case, **on_gpu(case)), reference(case))


@pytest.mark.parametrize(("precision", "skipped", "tolerance"), HALF_PRECISIONS)
def test_an_output_layer_in_half_precision_trains_close_to_float32(layout, precision, skipped, tolerance):
    ranks, case = layout
    check_half_precision(ranks, None, precision, skipped, tolerance, **on_gpu(case))


def search_at_random(options):
    def step(self, *_):
        with patched(search, _BLOCK_ELEMENTS=1000):
            for seed in range(4):
                test_search.compare(self.embed, rows, seed)

    for table_seed in (0, 5):
        rows = test_search.draw_rows(table_seed)
        model = Tiny(SharedEmbedding.from_pretrained(rows.clone()), validation_step=step)
        quiet_trainer(**options).validate(model, Loader(0), verbose=False)


def test_a_search_gives_the_order_of_a_stable_sort(layout):
    ranks, case = layout
    ranks.run(search_at_random, on_gpu(case))


def test_a_keyed_table_trains_as_in_one_cpu_process(layout):
    ranks, base = layout
    tables = Table(keyed=True, admit_after=1, evict_after=2), Table()
    uses = Use(table=0, mode="rows"), Use(table=0, mode="weighted"), Use(table=1, mode="mean"), Use(table=0, mode="max")
    models = {
        "a": Model(optimizer="adagrad", uses=uses, calls="mapping"),
        "b": Model(optimizer="sgd", uses=(Use(table=0, mode="mean"),)),
    }
    case = replace(base, tables=tables, models=models, accumulate=2, clip=0.3, erratic=True, batches=12)
    assert_same(ranks.run(train, case, **on_gpu(case)), reference(case))


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_rows_train_and_resume(layout, storage, tmp_path):
    """Sums in another order may tip a value to its other neighbour."""
    ranks, base = layout
    tables = Table(storage=storage), Table(keyed=True, storage=storage), Table(optimizer="momentum", storage=storage)
    models = {
        "a": Model(optimizer="adagrad", uses=(Use(table=0, mode="rows"), Use(table=1, mode="sum"))),
        "b": Model(optimizer="sgd", uses=(Use(table=2, mode="mean"), Use(table=0, mode="weighted"))),
    }
    case = replace(base, tables=tables, models=models, batches=3)
    ranks.run(train, case, save=tmp_path / "half.ckpt", **on_gpu(case))
    case = replace(case, epochs=2)
    results = ranks.run(train, case, ckpt_path=tmp_path / "half.ckpt", **on_gpu(case))
    assert_same(results, reference(case), 4 * torch.finfo(storage).eps)


def test_random_uses_of_the_weight_give_what_a_plain_weight_gives(layout):
    """A bad id would be reported late, and a random fill draws one process's numbers only on the CPU."""
    ranks, case = layout
    for seed in range(84, 88):
        program = [
            step for step in draw_program(seed) if not re.search(r"100]|uniform_|normal_|randn_|orthog", step[1])
        ]
        assert not "".join(ranks.run(fault_of, program, seed, 64, **on_gpu(case)))


def fill_at_random(options):
    def fill(self):
        torch.manual_seed(0)
        self.embed.weight.data.view(-1).uniform_(2, 3)
        self.seen.append(self.embed.full_tensor().cpu())

    model = Tiny(SharedEmbedding(1000, 3), on_train_start=fill)
    with patched(matrix, BLOCK_ELEMENTS=64):
        quiet_trainer(max_steps=1, **options).fit(model, IDS)
    return model.seen[0]


def test_a_random_fill_gives_every_rank_one_table_in_which_no_block_repeats(layout):
    ranks, case = layout
    first, *others = ranks.run(fill_at_random, on_gpu(case))
    assert all(torch.equal(first, other) for other in others) and len(first.unique(dim=0)) == 1000
    assert first.min() >= 2 and first.max() <= 3 and abs(first.mean() - 2.5) < 0.03


def averaged(name, settings, options):
    torch.manual_seed(0)
    model, callback = Tiny(SharedEmbedding(100, 3)), getattr(L.pytorch.callbacks, name)(**settings)
    with largest_copy() as sizes:
        for _ in range(2):
            quiet_trainer(callbacks=[copy.deepcopy(callback)], max_epochs=2, **options).fit(model, IDS)
    return model.weights(), sizes["copied"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("EMAWeightAveraging", {"decay": 0.7}, marks=needs_lightning_2_6),
        pytest.param("EMAWeightAveraging", {"decay": 0.7, "device": "cpu"}, marks=needs_lightning_2_6),
        ("StochasticWeightAveraging", {"swa_lrs": 0.05, "swa_epoch_start": 1}),
    ],
)
def test_an_average_of_the_weights_stays_sharded(layout, alone, name, settings):
    ranks, case = layout
    ((expected, _),) = alone.run(averaged, name, settings, {"strategy": "auto"})
    for weights, copied in ranks.run(averaged, name, settings, on_gpu(case)):
        assert_same([weights], expected)
        assert copied <= math.ceil(100 / case.size)


def test_dense_gradients_are_exact_when_ranks_differ_while_buckets_leave(layout):
    ranks, case = layout
    if case.size != 2:
        pytest.skip("is written for two ranks")
    assert_same(ranks.run(fit_uneven, on_gpu(case)), uneven_by_hand(Uneven))


def fit_uneven(options):
    model = Uneven(shared())
    with patched(overlap, _BUCKET_BYTES=400_000):
        quiet_trainer(**options).fit(model, TWICE)
    return {name: value.clone() for name, value in model.state_dict().items()}


def test_a_collection_gives_torchs_rows_in_and_after_a_run(layout):
    ranks, case = layout
    assert ranks.run(check_in_a_run, **on_gpu(case)) == [4] * case.size


def test_a_late_error_leaves_the_tables_as_they_were(layout, tmp_path):
    ranks, case = layout
    check_late_errors(ranks, tmp_path, **on_gpu(case))


def test_a_placed_run_resumes_to_the_result_of_one_cpu_process(layout, tmp_path):
    ranks, case = layout
    if case.size > 1:
        models = {
            "a": Model(optimizer="adagrad", ranks=(case.size - 1,)),
            "b": Model(optimizer="adam", ranks=tuple(range(case.size - 1))),
        }
        case = replace(case, models=models, shared_layer=True, clip=0.3)
    ranks.run(train, case, save=tmp_path / "half.ckpt", **on_gpu(case))
    case = replace(case, epochs=2)
    assert_same(ranks.run(train, case, ckpt_path=tmp_path / "half.ckpt", **on_gpu(case)), reference(case))


def test_placed_runs_stay_exact_when_they_alternate_between_nccl_and_the_cpu(layout):
    ranks, case = layout
    if not uses_nccl(case):
        pytest.skip("needs NCCL")
    case = replace(case, models={"a": Model(ranks=(case.size - 1,)), "b": Model(ranks=tuple(range(case.size - 1)))})
    for options in (on_gpu(case), {}, on_gpu(case)):
        assert_same(ranks.run(train, case, **options), reference(case))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true", "64-true"])
def test_each_precision_gives_the_weights_of_stock_lightning(layout, precision):
    ranks, case = layout
    check_precision(ranks, precision, **on_gpu(case))


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.words = SharedEmbedding(50, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, ids):
        return self.norm(self.words(ids))

    def training_step(self, ids, _):
        assert self.words.weight.device == self.device
        self.held_on = self.words.weight.table.rows.device.type
        return self(ids).sin().mean()

    def validation_step(self, ids, _):
        self.log("score", self(ids).sin().mean(), sync_dist=True)
        self.neighbours = self.words.nearest(ids, 3)[1].cpu()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


def evaluate(case):
    L.seed_everything(0)
    model, data = Scorer(), Loader(torch.arange(8), torch.arange(8, 20))
    trainer = quiet_trainer(**on_gpu(case), max_epochs=2)
    trainer.fit(model, data, data)
    score = trainer.validate(model, data, verbose=False)[0]["score"]
    predicted = torch.cat(trainer.predict(model, data))
    return score, predicted, to_plain(model).eval()(torch.arange(20)).detach(), model.neighbours[:, 0], model.held_on


def test_validation_prediction_and_search_agree_with_the_plain_copy(layout):
    ranks, case = layout
    for score, predicted, expected, nearest, held_on in ranks.run(evaluate, case):
        torch.testing.assert_close(predicted, expected, rtol=0, atol=2e-5)
        assert score == pytest.approx(float(expected.sin().mean()), abs=2e-5)
        assert nearest.tolist() == list(range(8, 20))
        on_host = case.transport == "shared_memory" or (
            case.transport == "auto" and case.size > 1 and not uses_nccl(case)
        )
        assert held_on == ("cpu" if on_host else "cuda")


def test_sync_batchnorm_uses_the_statistics_of_the_joined_batch(layout):
    ranks, case = layout
    for sizes in [(5, 0, 2), (5, 3, 2)]:  # torch's own kernels serve only the second
        check_joined_batch(ranks, sizes[: case.size], 1, {}, **on_gpu(case))


def test_every_way_to_call_batch_norm_is_synchronized(layout):
    ranks, case = layout
    check_ways(ranks, list(WAYS), [[4], [3, 1], [2, 1, 1]][case.size - 1], **on_gpu(case))


def fit_after_other_backward_passes(options):
    """Autograd numbers its nodes on each thread apart, and runs those with higher numbers first."""
    leaf = torch.ones(1, device="cuda", requires_grad=True)

    @torch.enable_grad()
    def make_nodes(*_):
        for _ in range(2000):
            leaf.sin()

    if rank() == 0:
        leaf.register_hook(make_nodes)
        leaf.sin().backward()
    else:
        make_nodes()
    return fit_norms(["imported by name", "gradient penalty"], [3, 1], **options)


def test_second_derivatives_of_batch_norm_run_in_one_order_whatever_each_rank_has_done_before():
    with Ranks(2) as own:
        first, second = own.run(fit_after_other_backward_passes, on_gpu(Case(2)))
    torch.testing.assert_close(first, second)


def placed_tensor_rate(size, options):
    def configure(self):
        return torch.optim.SGD(self.parameters(), lr=torch.tensor(0.1, device="cuda"), fused=True)

    model = Tiny(configure_optimizers=configure)
    options["strategy"]["placement"] = {"a": [0], "b": list(range(1, size))}
    quiet_trainer(**options).fit(JointModule({"a": model, "b": Tiny(model.embed)}, loss_weights={"b": 0}), IDS)
    return model.weights()


def test_a_learning_rate_on_the_gpu_is_exact_under_placement(layout):
    ranks, case = layout
    if case.size == 1:
        pytest.skip("needs a second rank")
    assert_same(ranks.run(placed_tensor_rate, case.size, on_gpu(case)), same_everywhere())


def half_precision_statistics(size, options):
    """The last rank has no samples."""
    model = Tiny(training_step=lambda self, batch, _: self.norm(self.head(self.embed(batch))).float().sin().sum())
    model.norm, last = nn.BatchNorm1d(1), size - 1

    class Uneven:
        def __iter__(self):
            yield IDS.batches[0][: 0 if rank() == last else 4]

    quiet_trainer(precision="16-mixed", sync_batchnorm=True, **options).fit(model, Uneven())
    return model.norm.running_mean


def test_half_precision_sync_batchnorm_has_the_right_mean_with_an_empty_rank(layout):
    ranks, case = layout
    if case.size == 1:
        pytest.skip("needs a second rank")
    for mean in ranks.run(half_precision_statistics, case.size, on_gpu(case)):
        torch.testing.assert_close(mean, 0.1 * Tiny()(IDS.batches[0]).mean(0).detach(), rtol=0, atol=1e-3)


def overflow_once(options):
    def step(self, batch, batch_idx):
        with torch.autocast("cuda", enabled=False):
            spoiled = batch_idx == 1 and rank() == self.trainer.world_size - 1
            return self.loss(batch) + (self.embed(batch[:1]).sum() * torch.inf if spoiled else 0)

    model, scaler = Tiny(training_step=step), torch.GradScaler("cuda", init_scale=64)
    quiet_trainer(plugins=[MixedPrecision("16-mixed", "cuda", scaler)], **options).fit(model, IDS)
    assert scaler.get_scale() == 32
    return model.weights()


def test_an_overflow_on_one_rank_skips_the_step_on_all(layout):
    ranks, case = layout
    assert_same(ranks.run(overflow_once, on_gpu(case)), same_everywhere(1, (IDS.batches[0], *IDS.batches[2:])))


def resume_dense_table(setting, path, options):
    def configure(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4, **{setting: True})

    for epochs in (1, 2):
        model, trainer = (
            Tiny(shared(sparse=False), configure_optimizers=configure),
            quiet_trainer(max_epochs=epochs, **options),
        )
        trainer.fit(model, IDS, ckpt_path=path if epochs == 2 else None)
        trainer.save_checkpoint(path)
    return model.weights()


@pytest.mark.parametrize("setting", ["fused", "capturable"])
def test_a_dense_table_resumes_with_counts_on_the_device(layout, setting, tmp_path):
    ranks, case = layout
    model = Tiny(
        plain(sparse=False), configure_optimizers=lambda self: torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
    )
    expected = by_hand([[batch] for batch in IDS.batches] * 2, model)
    assert_same(ranks.run(resume_dense_table, setting, tmp_path / "dense.ckpt", on_gpu(case)), expected)


def fit_with_zero_redundancy(path, options):
    def configure(self):
        return ZeroRedundancyOptimizer(self.head.parameters(), torch.optim.Adam, lr=0.1)

    model = Tiny(shared(optimizer=partial(torch.optim.SGD, lr=0.1)), configure_optimizers=configure)
    trainer = quiet_trainer(**options)
    trainer.fit(model, IDS)
    trainer.save_checkpoint(path)
    return [state["exp_avg"].cpu() for state in trainer.optimizers[0].optim.state.values()]


def test_a_checkpoint_waits_for_consolidated_state(layout, tmp_path):
    ranks, case = layout
    if not uses_nccl(case):
        pytest.skip("needs NCCL")
    held = ranks.run(fit_with_zero_redundancy, tmp_path / "zero.ckpt", on_gpu(case))
    saved = torch.load(tmp_path / "zero.ckpt")["optimizer_states"][0]["state"]
    torch.testing.assert_close([state["exp_avg"] for state in saved.values()], list(chain(*held)))


def fit_deterministically(transport):
    torch.manual_seed(0)
    model = Tiny(SharedEmbedding(100, 3))
    trainer = quiet_trainer(1, {"transport": transport}, accelerator="cuda", deterministic=True, gradient_clip_val=0.1)
    trainer.fit(model, Loader(*torch.randint(100, (4, 200_000))))
    return model.weights()


@pytest.mark.hardware
@pytest.mark.parametrize("transport", ["auto", "shared_memory"])
def test_deterministic_runs_repeat_every_bit(transport):
    with Ranks(1, environment=lambda *_: {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}) as own:
        assert_same(own.run(fit_deterministically, transport), own.run(fit_deterministically, transport)[0], 0)


def fit_past_two_to_the_31():
    count = 2**25 + 9
    ids, losses = torch.tensor([count - 1, 2**25, 5, 5]), []
    for table, some in [
        (SharedEmbedding(count, 64, init=nn.init.ones_), ids),
        (nn.Embedding(4, 64), torch.tensor([0, 1, 2, 2])),
    ]:
        if type(table) is nn.Embedding:
            nn.init.ones_(table.weight)
        model = Tiny(
            table,
            training_step=lambda self, batch, _: (
                (self.embed(batch) * (batch == batch[0])[:, None] + self.embed(batch)).sin().sum()
            ),
            on_train_batch_end=lambda self, outputs, *_: self.seen.append(float(outputs["loss"])),
            configure_optimizers=lambda self: torch.optim.Adagrad(self.parameters(), 0.1, initial_accumulator_value=1),
        )
        quiet_trainer(accelerator="cuda").fit(model, Loader(some, some, some))
        losses.append(model.seen)
    return losses


@pytest.mark.hardware
def test_a_shard_of_more_than_two_to_the_31_elements_trains_its_last_rows():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB on the GPU")
    with Ranks(1) as own:
        ((found, expected),) = own.run(fit_past_two_to_the_31, seconds=240)
    assert found == pytest.approx(expected, rel=1e-5) and len(set(found)) == 3


def fit_with_forked_workers():
    model = Tiny(on_train_start=lambda self: self.seen.append(self.embed.weight.table.rows.is_pinned()))
    data = DataLoader(list(IDS.batches), None, num_workers=1, multiprocessing_context="fork")
    quiet_trainer(1, {"transport": "shared_memory"}, accelerator="cuda", max_epochs=2).fit(model, data)
    return model.seen, model.weights()


def test_a_table_in_host_memory_is_pinned_beside_forked_workers(alone):
    ((seen, weights),) = alone.run(fit_with_forked_workers)
    assert seen == [True]
    assert_same([weights], same_everywhere(2))
