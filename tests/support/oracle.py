"""A case, run by plain torch in one process. Any layout must give its result."""

import math

import torch

from lightning_sharedemb.kernels import rounding
from tests.support.networks import batch_of, build, with_scheduler
from tests.support.scenario import KEYS, LAZY, MAKERS


class Lifetimes:
    """What a keyed table knows of its keys, in plain dictionaries beside its plain twin."""

    def __init__(self, spec, weight):
        self.spec, self.weight, self.first_values = spec, weight, weight.detach().clone()
        self.counts, self.ages = {}, {}

    def stored(self):
        return torch.tensor([self.counts.get(row, 0) > self.spec.admit_after for row in range(len(KEYS))])

    def admit(self):
        self.ages = {row: age + 1 for row, age in self.ages.items()}
        if (grad := self.weight.grad) is not None:
            for row in (rows := grad.indices()[0]).tolist():
                self.counts[row], self.ages[row] = self.counts.get(row, 0) + 1, 0
            kept = self.stored()[rows]
            parts = rows[None, kept], grad.values()[kept], grad.shape
            self.weight.grad = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()

    @torch.no_grad()
    def evict(self, optimizer):
        for row in [row for row, age in self.ages.items() if age == self.spec.evict_after]:
            del self.counts[row], self.ages[row]
            self.weight[row] = self.first_values[row]
            for name, value in optimizer.state[self.weight].items():
                if name != "step":
                    value[row] = optimizer.defaults.get("initial_accumulator_value", 0)


class StochasticRounding:
    """What a 16-bit table does to its plain twin after each update."""

    def __init__(self, precision, ids):
        self.seed, self.dtype, self.ids, self.updates = precision.seed, precision.dtype, ids, 0

    @torch.no_grad()
    def __call__(self, weight):
        self.updates += 1
        weight.copy_(rounding.round_rows(weight, self.ids, rounding.salt(self.seed, self.updates), self.dtype))


def reference(case, sizes=None, groups=None):
    """The rule, in plain torch. For a run that resumes, `sizes` or `groups` give each epoch's ranks or placement."""
    models, tables = build(case, None, ours=False)
    for model in models.values():
        model.to(case.dtype)
    used = {use.table for model in case.models.values() for use in model.uses}
    keyed = {table.weight: Lifetimes(spec, table.weight) for spec, table in zip(case.tables, tables) if spec.keyed}
    rounded = {
        table.weight: StochasticRounding(table.twins_precision, KEYS if spec.keyed else torch.arange(spec.count))
        for spec, table in zip(case.tables, tables)
        if table.twins_precision
    }
    owners, taken = [], set()
    for number, (spec, table) in enumerate(zip(case.tables, tables)):
        if spec.optimizer and not spec.plain and number in used:
            owners.append((None, spec.optimizer, True, [table.weight]))
            taken.add(table.weight)
    for name, model in models.items():
        owners.append(
            (name, model.spec.optimizer, model.spec.scheduler, [p for p in model.parameters() if p not in taken])
        )
        taken.update(model.parameters())
    optimizers = [MAKERS[kind](parameters) for _, kind, _, parameters in owners]
    schedulers = [
        with_scheduler(o)["lr_scheduler"]["scheduler"] if owner[2] else None for o, owner in zip(optimizers, owners)
    ]
    for epoch in range(case.epochs):
        for batches in case.steps():
            active = set()
            for name, index in batches:
                model = models[name]
                group = case.models[name].ranks or range(sizes[epoch] if sizes else case.size)
                group = groups[epoch][name] if groups else group
                for rank in (rank for rank in group if index < case.length(name, rank)):
                    if (loss := model.training_step(batch_of(case, name, rank, index), index)) is not None:
                        weight = model.spec.weight if len(models) > 1 else 1
                        (loss * weight / len(group) / case.accumulate).backward()
                        active.add(name)
            for (name, kind, _, parameters), optimizer, scheduler in zip(owners, optimizers, schedulers):
                moved = name in active if name else parameters[0].grad is not None
                _clip(parameters, case)
                for lifetimes in (own := [keyed[parameter] for parameter in parameters if parameter in keyed]):
                    lifetimes.admit()
                updated = [p for p in parameters if p in rounded and p.grad is not None]
                _step(optimizer, kind, parameters)
                for weight in updated:
                    rounded[weight](weight)
                for lifetimes in own:
                    lifetimes.evict(optimizer)
                if scheduler and (moved or (name and len(models) == 1)):
                    scheduler.step()
    return {
        f"{name}.{key}": torch.cat([p.detach(), keyed[p].stored()[:, None]], 1) if p in keyed else p.detach()
        for name, model in models.items()
        for key, p in model.named_parameters()
    }


def _clip(parameters, case):
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    grads = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    norm = math.sqrt(sum(float(grad.square().sum()) for grad in grads))
    for grad in grads if case.clip else ():
        if case.clip_by == "value":
            grad.clamp_(-case.clip, case.clip)
        else:
            grad.mul_(min(1.0, case.clip / (norm + 1e-6)))


@torch.no_grad()
def _step(optimizer, kind, parameters):
    """A lazy update is torch's dense one, undone for the rows that were not touched."""
    kept = []
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        if kind == "sparse_adam" and parameter.grad is not None and not parameter.grad.is_sparse:  # it was scored
            parameter.grad = torch.sparse_coo_tensor(
                torch.arange(len(parameter))[None], parameter.grad, check_invariants=True
            )
        if parameter.grad is not None and "momentum_buffer" in state:  # torch cannot mix layouts from step to step
            state["momentum_buffer"] = state["momentum_buffer"].to_dense()
            parameter.grad = parameter.grad.to_dense() if kind == "nesterov" else parameter.grad
        if parameter.grad is not None and parameter.grad.is_sparse and kind in (*LAZY, "momentum_decay"):
            untouched = torch.ones(len(parameter), dtype=torch.bool).index_fill(0, parameter.grad.indices()[0], False)
            parameter.grad = parameter.grad.to_dense()
            if kind == "momentum_decay":  # only the decay is lazy: this cancels it for the other rows
                parameter.grad[untouched] -= optimizer.defaults["weight_decay"] * parameter[untouched]
                continue
            state = {k: v.clone() for k, v in optimizer.state[parameter].items() if k != "step"}
            kept.append((parameter, untouched, parameter.clone(), state))
    optimizer.step()
    optimizer.zero_grad()
    for parameter, untouched, before, state in kept:
        parameter[untouched] = before[untouched]
        for key, value in optimizer.state[parameter].items():
            if key != "step":
                value[untouched] = state[key][untouched] if key in state else 0
