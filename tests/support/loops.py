"""Loops under Fabric, on real ranks."""

from contextlib import ExitStack

import lightning as L

from lightning_sharedemb.fabric import SharedEmbeddingStrategy
from lightning_sharedemb.runs.member import Member
from tests.support.networks import batch_of, build, with_scheduler
from tests.support.oracle import reference
from tests.support.ranks import until_the_task_ends
from tests.support.scenario import MAKERS, assert_same, code_paths
from tests.support.training import weights_of


def launched(devices=2, transport="auto", strategy=None, **options):
    """In a rank of `ranks(devices)`. Its run ends with the task, so that the next test finds nothing of it."""
    strategy = SharedEmbeddingStrategy(transport=transport, **strategy or {})
    fabric = L.Fabric(**{"accelerator": "cpu", **options}, devices=devices, strategy=strategy)
    until_the_task_ends.callback(Member.until_next_run.close)
    fabric.launch()
    return fabric


def train(case, **options):
    """The loop that `oracle.reference` runs in one process. The seed picks the way in which it is set up."""
    with code_paths(case.like_nccl, case.like_gpu):
        precision = "64-true" if case.double else "32-true"
        strategy = {"device_memory": case.device_memory, **options.pop("strategy", {})}
        fabric = launched(case.size // case.hosts, case.transport, strategy, precision=precision, **options)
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
