"""The optimizer step: each model's own, then one update of every table."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharedemb import torch_compat
from lightning_sharedemb.optim import clipping
from lightning_sharedemb.optim.exchange import Exchange
from lightning_sharedemb.optim.ownership import Charge, Owner
from lightning_sharedemb.optim.updates import Settings, own_step, update_shard
from lightning_sharedemb.patching import patched


class Stepper:
    """Takes over ``optimizer.step``, so that it is right whoever calls it: Lightning, a GradScaler or the user."""

    def __init__(self, exchange: Exchange, owners: Sequence[Owner], prepare: Callable[[], None]) -> None:
        """``prepare`` runs when a step is called directly, without Lightning."""
        self.exchange = exchange
        self.world = exchange.world
        self.owners = {owner.optimizer: owner for owner in owners}
        self.prepared = False
        self.collecting = False
        self.stepped: set[Owner] = set()
        """The owners that moved in the last step, whose schedulers follow."""
        self._prepare = prepare
        self._due: dict[Owner, list[Settings]] = {}
        self._clips: dict[Owner, list[clipping.Clip]] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in self.owners.values():
                stack.enter_context(patched(owner.optimizer, step=self._step_of(owner)))
                if owner.model is None or self.world.rank not in owner.ranks:
                    torch_compat.mark_stepped(owner.optimizer)
            yield

    def step_together(self, step_model: Callable[[Owner], None]) -> None:
        """Step every model that had a loss, then every table and shared parameter that has a gradient."""
        active = self.exchange.had_loss
        with patched(self, collecting=True):
            for owner in self.owners.values():
                if owner.model not in active:
                    self._mark_due(owner)
                elif self.world.rank in owner.ranks:
                    step_model(owner)
        if self.exchange.following:
            self.exchange.following.clearing()
        self._update_charges()

    def step_held_back(self) -> None:
        """Under manual optimization, step the tables that have their own optimizer. It ends each batch."""
        if owners := [owner for owner in self.owners.values() if owner.model is None]:
            self.exchange.end_step()
            self.exchange(held_back=True)
            for owner in owners if not self.exchange.overflow else ():
                self._mark_due(owner)
            self._update_charges()
        self.end_step()

    def end_step(self) -> None:
        """Drop the table gradients that no model's ``zero_grad`` will."""
        self.stepped = {
            owner
            for owner in self.owners.values()
            if owner.model in self.exchange.had_loss or (owner.model is None and any(map(_has_gradient, owner.charges)))
        }
        zeroed = {c.table for owner in self.owners.values() if owner.model is not None for c in owner.charges}
        for table in self.exchange.tables.values():
            if table not in zeroed and table.gradient is not None:
                table.gradient.clear()
        self._clips = {}
        self.exchange.end_step()

    @torch.no_grad()
    def clip(self, owner: Owner, limit: float, by_value: bool) -> None:
        """Clip one optimizer's gradients. The ranks that run its model call it."""
        tables = self.exchange.tables
        gradients = [c.table.gradient for c in owner.charges if c.table and c.table.gradient and _has_gradient(c)]
        dense = [clipping.gradient_values(p) for p in owner.parameters() if p not in tables and p.grad is not None]
        if by_value:
            clip = clipping.Clip(limit=limit)
        elif not gradients:
            clip = clipping.by_norm(dense, 0.0, limit)
        elif owner.ranks == self.world.everyone:
            local = sum(gradient.squared_norm() for gradient in gradients)
            clip = clipping.by_norm(dense, sum(self.world.meet("gradient clipping", local)), limit)
        else:  # some owners of rows are not here, so use the norms that all have just agreed on
            clip = clipping.by_norm(dense, sum(gradient.whole_squared_norm for gradient in gradients), limit)
        clip.apply([*dense, *(gradient.values() for gradient in gradients)])
        self._clips.setdefault(owner, []).append(clip)

    def _step_of(self, owner: Owner) -> Callable[..., Any]:
        original = owner.optimizer.step

        @functools.wraps(original)
        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            if self.prepared and not owner.charges:
                return original(**kwargs) if closure is None else original(closure, **kwargs)
            if not self.prepared and not owner.charges and closure is not None:
                return original(lambda: (closure(), self._prepare())[0], **kwargs)
            with torch.enable_grad():
                loss = None if closure is None else closure()
            if not self.prepared:
                self._prepare()
            self._mark_due(owner)
            with _hidden(owner.charges):
                original(**kwargs)
            if not self.collecting:
                self._update_charges()
            return loss

        del step.__wrapped__  # it is unbound, and `original` is not
        return MethodType(step, owner.optimizer)

    def _mark_due(self, owner: Owner) -> None:
        if owner.charges:
            self._due[owner] = [owner.settings(charge) for charge in owner.charges]

    @torch.no_grad()
    def _update_charges(self) -> None:
        """The first rank of each owner's model says how to update, since others do not see what its hooks do."""
        owners, due, self._due = list(self.owners.values()), self._due, {}
        if not any(owner.charges for owner in owners):
            return
        rank, everyone = self.world.rank, self.world.everyone
        orders = {n: (due.get(owner), self._clips.get(owner, [])) for n, owner in enumerate(owners) if owner.charges}
        sent = {n: order for n, order in orders.items() if owners[n].ranks != everyone and owners[n].ranks[0] == rank}
        orders = {number: order for number, order in orders.items() if owners[number].ranks == everyone}
        stepping = [number for number, (settings, _) in orders.items() if settings]
        # No rank may still be reading rows when the first one is written, nor read again before the last is.
        for posted in self.world.meet(f"the update of the tables by optimizers {stepping}", sent):
            orders.update(posted)
        for number, (settings, clips) in sorted(orders.items()):
            owner = owners[number]
            for clip in clips if rank not in owner.ranks else ():
                clip.apply(_gradient_values(charge) for charge in owner.charges if _has_gradient(charge))
            if settings:
                self._update(owner, settings)
        self.world.meet("the end of the update")

    def _update(self, owner: Owner, settings: list[Settings]) -> None:
        if len(settings) != len(owner.charges):
            raise RuntimeError(
                f"The optimizer of '{owner.model}' holds different tables on different ranks. Under `placement`, add"
                " parameter groups in `configure_optimizers` or in a Trainer callback, which run on every rank."
            )
        for charge, setting in zip(owner.charges, settings):
            if not _has_gradient(charge):
                continue
            table, parameter = charge.table, charge.parameter
            after = dict(setting)
            if table and table.gradient:
                update_shard(owner.optimizer, after, parameter, table)
            elif parameter.grad is not None:
                own_step(owner.optimizer, after, parameter, parameter.detach(), parameter.grad)
            changed = {key: value for key, value in after.items() if setting.get(key, after) is not value}
            owner.optimizer.param_groups[charge.group_index].update(changed)  # some optimizers count steps there


class AllOptimizers(Optimizer):
    """Every optimizer of a step, as the one that a precision plugin expects."""

    def __init__(self, stepper: Stepper, step_model: Callable[[Owner], None], device: torch.device) -> None:
        self._stepper = stepper
        self._step_model = step_model
        self._flag = torch.zeros(1, dtype=torch.float32, device=device, requires_grad=True)
        self.__setstate__({"defaults": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        groups = [group for optimizer in self._stepper.owners for group in optimizer.param_groups]
        if self._stepper.exchange.scaler is None:
            return groups
        # The scaler sees only this rank's gradients. This one makes it skip the step if any rank's overflowed.
        self._flag.grad = torch.full_like(self._flag, torch.inf if self._stepper.exchange.overflow else 0)
        return [*groups, {"params": [self._flag]}]

    @property
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        return {key: value for optimizer in self._stepper.owners for key, value in optimizer.state.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._stepper.step_together(self._step_model)
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # so that global step hooks fire for the real optimizers only


def _gradient_values(charge: Charge) -> Tensor:
    gradient = charge.table.gradient if charge.table else None
    return gradient.values() if gradient else clipping.gradient_values(charge.parameter)


def _has_gradient(charge: Charge) -> bool:
    gradient = charge.table.gradient if charge.table else None
    return (gradient.summed if gradient else charge.parameter.grad) is not None


@contextmanager
def _hidden(charges: Sequence[Charge]) -> Iterator[None]:
    """Optimizers pass over a parameter that has no gradient."""
    with ExitStack() as stack:
        for charge in charges:
            if charge.table and charge.table.gradient:
                stack.enter_context(patched(charge.table.gradient, summed=None, parcels=[]))
            else:
                stack.callback(setattr, charge.parameter, "grad", charge.parameter.grad)
                charge.parameter.grad = None
        yield
