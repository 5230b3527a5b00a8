"""Loops under Fabric, on real ranks."""

from contextlib import ExitStack

import lightning as L
import torch
from torch import nn

from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from lightning_sharedemb.runs.strategy import RankStrategy
from tests.support.models import plain
from tests.support.networks import batch_of, build, with_scheduler
from tests.support.oracle import reference
from tests.support.ranks import until_the_task_ends
from tests.support.scenario import MAKERS, assert_same, code_paths
from tests.support.training import weights_of


class Net(nn.Module):
    """A head on one table or two."""

    def __init__(self, embed, other=None):
        super().__init__()
        self.embed, self.other, self.norm, self.head = embed, other, nn.Identity(), nn.Linear(3, 1)
        with torch.no_grad():
            self.head.weight.copy_(torch.tensor([[0.5, -1.0, 2.0]]))
            self.head.bias.fill_(0.1)

    def forward(self, ids, scale=1):
        rows = self.embed(ids) if self.other is None else self.embed(ids) * self.other(9 - ids)
        return self.head(self.norm(rows * scale))


def squared_error(model, ids):
    return (model(ids) - 1).square().mean()


class OnRanks(L.Fabric):
    """A loop that uses `table` and `loss` runs both on ranks and in `OneProcess`."""

    def table(self, make):
        return make()

    def loss(self, model, ids, function=squared_error):
        return function(model, ids[self.global_rank :: self.world_size])


class OneProcess(OnRanks):
    """Fabric on one device, with plain torch's tables."""

    def table(self, make):
        return plain(sparse=False)


def result_of(*models):
    """Their parameters, whole. Those of a keyed table are the rows of the keys 0 to 9."""
    result = {}
    for number, model in enumerate(getattr(model, "module", model) for model in models):
        for name, parameter in model.named_parameters():
            values = parameter if parameter.numel() else model.get_submodule(name[:-7])(torch.arange(10))
            result[f"{number}.{name}"] = torch.empty(values.shape, dtype=values.dtype).copy_(values.detach())
    return result


def on_ranks(size, transport, loop, *arguments, **options):
    fabric = launched(size, transport, **options)
    result = loop(fabric, *arguments)
    fabric.barrier()
    return result


def compare(ranks, transport, loop, *arguments, size=2, tolerance=2e-5, **options):
    """The loop takes a Fabric and the `arguments`, and returns a dict of tensors."""
    results = ranks(size).run(on_ranks, size, transport, loop, *arguments, **options)
    expected = loop(OneProcess(accelerator="cpu", devices=1, **options), *arguments)
    assert_same(results, expected, tolerance)
    return expected


def launched(devices=2, transport="auto", strategy=None, **options):
    """In a rank of `ranks(devices)`. Its run ends with the task, so that the next test finds nothing of it."""
    strategy = SharedEmbeddingStrategy(**{"transport": transport, **(strategy or {})})
    fabric = OnRanks(**{"accelerator": "cpu", **options}, devices=devices, strategy=strategy)
    until_the_task_ends.callback(RankStrategy.until_next_run.close)
    fabric.launch()
    return fabric


def train(case, **options):
    """The loop that `oracle.reference` runs in one process. The seed picks the way in which it is set up."""
    with code_paths(case.like_nccl, case.like_gpu):
        precision = "64-true" if case.double else "32-true"
        strategy = {"device_memory": case.device_memory, **options.pop("strategy", {})}
        fabric = launched(
            **{"devices": case.size, **options}, transport=case.transport, strategy=strategy, precision=precision
        )
        models, tables = build(case, fabric.global_rank, ours=True)
        owners, taken = [], set()
        used = {use.table for model in case.models.values() for use in model.uses}
        for number, (spec, table) in enumerate(zip(case.tables, tables)):
            if spec.optimizer and not spec.plain and number in used:
                table.optimizer = None
                owners.append((None, spec.optimizer, True, [table.weight]))
                taken.add(table.weight)
        for name, model in models.items():
            parameters = [each for each in model.to(case.dtype).parameters() if each not in taken]
            owners.append((name, model.spec.optimizer, model.spec.scheduler, parameters))
            taken.update(parameters)
        optimizers = []
        if case.seed % 2:
            wrapped = {name: fabric.setup_module(model) for name, model in models.items()}
            optimizers = [fabric.setup_optimizers(MAKERS[kind](parameters)) for _, kind, _, parameters in owners]
        else:
            wrapped, built = {}, [MAKERS[kind](parameters) for _, kind, _, parameters in owners]
            for (name, *_), optimizer in zip(owners, built):
                if name:
                    wrapped[name], optimizer = fabric.setup(models[name], optimizer)
                optimizers.append(optimizer if name else fabric.setup_optimizers(optimizer))
        schedulers = [
            owner[2] and with_scheduler(optimizer)["lr_scheduler"]["scheduler"]
            for owner, optimizer in zip(owners, optimizers)
        ]
        for batches in case.steps() * case.epochs:
            active = _accumulate(fabric, case, wrapped, batches)
            for (name, _, _, parameters), optimizer, scheduler in zip(owners, optimizers, schedulers):
                if case.clip:
                    limit = {"max_norm" if case.clip_by == "norm" else "clip_val": case.clip}
                    fabric.clip_gradients(next(iter(wrapped.values())), optimizer, **limit)
                optimizer.step()
                moved = name in active if name else parameters[0].grad is not None
                optimizer.zero_grad()
                if scheduler and (moved or (name and len(models) == 1)):
                    scheduler.step()
        weights = {}
        for name, model in models.items():
            weights |= {f"{name}{key[1:]}": value for key, value in weights_of(model).items()}
        fabric.barrier()
        return weights


def _accumulate(fabric, case, models, batches):
    """Returns the models that have had a loss on any rank."""
    active = set()
    for place, (name, index) in enumerate(batches):
        present = [rank for rank in range(case.size) if index < case.length(name, rank)]
        if not all(batch_of(case, name, rank, index)["skip"] for rank in present):
            active.add(name)
        with ExitStack() as stack:
            for model in models.values():
                stack.enter_context(fabric.no_backward_sync(model, case.seed % 3 > 0 and place < len(batches) - 1))
            batch = fabric.to_device(batch_of(case, name, fabric.global_rank, index))
            if fabric.global_rank in present and (loss := models[name].training_step(batch, index)) is not None:
                weight = case.models[name].weight if len(models) > 1 else 1
                fabric.backward(loss * weight / case.accumulate)
    return active


def check(ranks, case, **options):
    results = ranks(case.size, case.hosts).run(train, case, **options)
    assert_same(results, reference(case), 1e-9 if case.double else 2e-5)
