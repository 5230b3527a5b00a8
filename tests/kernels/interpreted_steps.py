"""A GPU's step on a CPU: Triton's kernels under its interpreter, and no value read back from the device.

Triton reads TRITON_INTERPRET=1 when it is imported. So pytest does not find this file by its name, and `test_triton.py`
runs it in a new Python, from which the ranks fork.
"""

import multiprocessing
import sys
from contextlib import ExitStack

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_sharedemb
from lightning_sharedemb import EmbeddingCollection, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.kernels import dispatch
from tests.support.oracle import reference
from tests.support.ranks import Ranks
from tests.support.scenario import MAKERS, Case, Loader, Model, Table, Use, assert_same, code_paths, quiet_trainer
from tests.support.training import train

pytest.importorskip("triton")

FUSED = ["sgd", "adagrad", "rowwise", "sparse_adam", "adamw", "amsgrad"]
READS = ["item", "tolist", "__bool__", "__int__", "__float__", "__index__", "numpy", "nonzero", "unique"]


class Everything(L.LightningModule):
    """Rows, bags, padding, weights and a collection, in one group of tables."""

    def __init__(self, optimizer, tables):
        super().__init__()
        make = MAKERS[optimizer]
        self.tables = EmbeddingCollection(
            [SharedEmbedding(9, 4, 1, optimizer=make, sparse=True) for _ in range(tables)], pooling="sum"
        )
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, _):
        ids, offsets = batch
        bags = ids.view(3, 1, 4).expand(3, len(self.tables), 4)
        rows = [self.tables[0](ids), self.tables[1].bag(ids, offsets), self.tables((bags, bags.cos())).view(-1, 4)]
        rows += self.tables(dict.fromkeys(range(len(self.tables)), (ids, offsets))).values()
        return self.head(torch.cat(rows)).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.01)


def fit_everything(optimizer, tables, watch, **options):
    """The context manager `watch` spans two steps, once the first two have warmed everything up."""
    device = options.get("accelerator", "cpu")
    batches = [(torch.arange(12, device=device).roll(n) % 9, torch.tensor([0, 5, 5], device=device)) for n in range(10)]

    def at_batch_start(trainer, module, batch, index):
        if index == 4:
            stack.enter_context(watch)
        if index == 8:
            stack.close()

    with ExitStack() as stack:
        marks = [LambdaCallback(on_train_batch_start=at_batch_start)]
        trainer = quiet_trainer(callbacks=marks, accumulate_grad_batches=2, gradient_clip_val=0.1, **options)
        trainer.fit(Everything(optimizer, tables), Loader(*batches))


def interpreted(function, *arguments, **options):
    from lightning_sharedemb.kernels import cuda

    with patched(dispatch, _choose=lambda *_: cuda), code_paths(like_gpu=True):
        return function(*arguments, **options)


@pytest.fixture(scope="module", params=[1, 2])
def interpreters(request):
    with Ranks(request.param, context=multiprocessing.get_context("fork")) as ranks:
        yield ranks


def test_whole_steps_under_the_interpreter_give_the_one_process_result(interpreters):
    tables = Table(padding=1), Table(count=7), Table(count=5, plain=True)
    uses = Use(table=0, mode="mean"), Use(table=1, mode="weighted"), Use(table=2, mode="rows")
    models = {
        "a": Model(optimizer="adamw", uses=uses, calls="mapping"),
        "b": Model(optimizer="sgd", uses=(Use(table=0, mode="rows"), Use(table=1, mode="rows")), calls="columns"),
    }
    transport = "collective" if interpreters.size > 1 else "auto"
    case = Case(interpreters.size, transport, tables, models, batches=4, accumulate=2, clip=0.3, like_nccl=True)
    assert_same(interpreters.run(interpreted, train, case), reference(case))


def readers(optimizer, size):
    """The functions of the package that turn a tensor into Python values, once for each time."""
    found = []

    def recording(name):
        original = getattr(torch.Tensor, name)

        def read(*args, **kwargs):
            caller = sys._getframe(1).f_code
            if caller.co_filename.startswith(lightning_sharedemb.__path__[0]):
                found.append(caller.co_name)
            return original(*args, **kwargs)

        return read

    with code_paths(like_nccl=True):
        watch = patched(torch.Tensor, **{name: recording(name) for name in READS})
        fit_everything(optimizer, 3, watch, devices=size, strategy={"transport": "collective" if size > 1 else "auto"})
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["adagrad", "amsgrad"])
def test_a_step_reads_nothing_back_but_one_count_for_each_lookup_on_nccl(interpreters, optimizer):
    for found in interpreters.run(interpreted, readers, optimizer, interpreters.size):
        # These read host memory: a copy from the step before, and the counts that other ranks have sent.
        waits = [name for name in found if name not in ("numbers", "find_sizes")]
        assert found and waits == ["read"] * 4 * 4 * (interpreters.size > 1)
