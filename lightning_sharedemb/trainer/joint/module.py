"""Several unmodified LightningModules as one."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partialmethod
from typing import Any, Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.embedding.sharing import share_tables
from lightning_sharedemb.files.checkpoint.format import KEY, read
from lightning_sharedemb.ranks.points import Point

from ..base import compat
from ..base.framework import pl, refuse_other_namespace
from ..models.model import call_hook
from . import checkpoint as joint_checkpoint
from .callbacks import adopt
from .routing import SEEING_GRADIENTS, PerModel, Router, run_of

_ENDS_LOGGING = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


class _IfAModelHasIt:
    """A hook that counts as overridden only if some model overrides it. Lightning acts on the difference."""

    def __init__(self, method: Any, name: str | None = None) -> None:
        self.method, self.name = method, name or method.__name__

    def __get__(self, joint: "JointModule | None", owner: type) -> Any:
        if joint is None or joint._overriding(self.name):
            return self.method.__get__(joint, owner)
        return getattr(pl.LightningModule, self.name).__get__(joint, owner)


class JointModule(pl.LightningModule):
    """Trains two or more LightningModules together under ``SharedEmbeddingStrategy``.

    Each keeps its own steps, hooks, optimizers, schedulers, callbacks and loaders, and logs under its name, as
    ``lm/loss``. Whatever they share gets the sum of their gradients and is stepped once.

    Args:
        models: The models by name. ``joint[name]`` gives one back.
        share: Groups of embedding paths, such as ``[("lm.embed", "tag.encoder.embed")]``. Each group becomes one
            table, with the first one's values.
        loss_weights: Factors for some models' losses. They apply to backward, not to logging.
        turns: Train one model in each step, in this cycle. By default every step trains all. A model's loader
            moves only on its turn.
    """

    def __init__(
        self,
        models: Mapping[str, pl.LightningModule],
        *,
        share: Sequence[Sequence[str]] = (),
        loss_weights: Mapping[str, float] | None = None,
        turns: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        _check_arguments(models, share, loss_weights or {}, turns)
        self._names = list(models)
        self._share = [list(paths) for paths in share]
        self._loss_weights = {name: float(weight) for name, weight in (loss_weights or {}).items()}
        self.turns = None if turns is None else list(turns)
        self._overrides: dict[str, list[str]] = {}
        self._losses: dict[str, Tensor] = {}
        self._total: Tensor | None = None
        for name, model in models.items():
            if not isinstance(name, str) or name in ("", "loss", *dir(self)) or set(name) & set("./"):
                raise ValueError(
                    f"{name!r} cannot name a model: a name is text without '.' or '/', and is neither 'loss' nor an"
                    " attribute of LightningModule. Choose another."
                )
            if not isinstance(model, pl.LightningModule):
                model = pl.utilities.compile.from_compiled(model)
            self.add_module(name, model)
        self._check_optimization()
        if not (self._overriding("configure_model") or self._overriding("setup")) or self._share_paths_exist():
            share_tables(self, self._share)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"There is no model {name!r}. Choose from {self._names}.")
        return self.get_submodule(name)

    @property
    def models(self) -> dict[str, pl.LightningModule]:
        return {name: self[name] for name in self._names}

    @classmethod
    @override
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build a JointModule of ``models={...}`` and load its weights, on the CPU or the device ``map_location``.

        ``share``, ``loss_weights`` and ``turns`` default to those that were saved.
        """
        if cls is JointModule and "models" not in kwargs:
            raise TypeError("A checkpoint holds no model classes. Pass fresh models: `models={'lm': ..., 'tag': ...}`.")
        checkpoint = read(checkpoint_path, weights_only)
        saved = checkpoint.get(KEY, {}).get("arguments", {}) if "models" in kwargs else {}
        joint = cls(**{**saved, **kwargs})
        joint.configure_model()
        joint.on_load_checkpoint(checkpoint)
        joint.load_state_dict(checkpoint["state_dict"], strict=strict)
        return joint if map_location is None else joint.to(map_location)

    # Set-up. These hooks run on every rank, since every rank holds every model.

    @override
    def configure_callbacks(self) -> list[pl.Callback]:
        if not hasattr(self.trainer.strategy, "last_run"):
            raise ValueError("A JointModule needs `Trainer(strategy=SharedEmbeddingStrategy())`, on one device too.")
        if compat.is_overridden("configure_optimizers", self, JointModule):
            raise ValueError("A JointModule uses its models' optimizers. Configure them there, not on the JointModule.")
        self._overrides = {}
        self._check_optimization()
        self._log_hyperparameters()
        adopted = []
        for name, callbacks in self._on_all("configure_callbacks").items():
            if not callbacks:
                continue
            if not isinstance(callbacks, Sequence):
                callbacks = [callbacks]
            adopted += [adopt(callback, name, self.models) for callback in callbacks]
        return adopted

    @_IfAModelHasIt
    @override
    def prepare_data(self) -> None:
        for name in self._overriding("prepare_data"):
            if self[name].prepare_data_per_node or self.trainer.is_global_zero:
                call_hook(self[name], "prepare_data")

    @override
    def setup(self, stage: str) -> None:
        self._on_all("setup", stage=stage)

    @override
    def configure_model(self) -> None:
        self._on_all("configure_model")
        share_tables(self, self._share)

    @override
    def configure_optimizers(self) -> None:
        """The strategy asks each model instead."""

    @override
    def teardown(self, stage: str) -> None:
        self._on_all("teardown", stage=stage)

    # Training

    @_IfAModelHasIt
    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        ends_epoch = -1 in self._forward("on_train_batch_start", batch, batch_idx)
        return -1 if any(self.router.run.models.control.agree(Point.BATCH_START, ends_epoch)) else None

    @_IfAModelHasIt
    @override
    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Callbacks get each model's output under its name, and the weighted sum as ``loss``."""
        router = self.router
        outputs: dict[str, Any] = {}
        router.outputs, self._losses = outputs, {}
        total = torch.zeros((), dtype=torch.float32, device=self.device)
        for model, own in router.batches("train", batch):
            output = router.step(model, "training_step", own, batch_idx)
            if not self.automatic_optimization:
                outputs[model.name] = compat.ManualResult.from_training_step_output(output).asdict()
                continue
            result = compat.ClosureResult.from_training_step_output(output, self.trainer.accumulate_grad_batches)
            outputs[model.name] = {} if result.loss is None else result.asdict()
            if result.loss is not None:
                loss = output if isinstance(output, Tensor) else output["loss"]
                self._losses[model.name] = loss
                total = total + self._loss_weights.get(model.name, 1.0) * loss.detach().reshape(())
        if not self.automatic_optimization:
            steps = compat.manual_steps(self.trainer)  # The models' optimizers do not count theirs.
            steps.increment_ready()
            steps.increment_completed()
            return dict(outputs)
        router.run.step.record_losses(self._losses)
        self._total = total.requires_grad_()
        return {"loss": self._total, **outputs}

    @override
    def on_before_backward(self, loss: Tensor) -> None:
        if not self.automatic_optimization:
            self._forward("on_before_backward", loss)

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Each model runs its own backward. The stand-in loss tells how Lightning has scaled it."""
        models = self.router.run.models
        if not self.automatic_optimization:
            model = next(model for model in models if model.is_running)
            weight = self._loss_weights.get(model.name, 1.0)
            model.call("backward", loss if weight == 1 else loss * weight, *args, **kwargs)
            return
        (factor,) = torch.autograd.grad(loss, self._total)  # type: ignore[arg-type]
        for model in models:
            if model.name in self._losses:
                scaled = self._losses.pop(model.name) * (factor * self._loss_weights.get(model.name, 1.0))
                model.call("on_before_backward", scaled)
                model.call("backward", scaled, *args, **kwargs)

    @override
    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        run = self.router.run
        with_own_hook = self._overriding("optimizer_zero_grad")
        for model in run.models:
            if model.runs_here:
                model.call("optimizer_zero_grad", epoch, batch_idx, model.optimizers[0])
            elif model.name not in with_own_hook:
                model.optimizers[0].zero_grad()  # it may own a table, of which this rank has rows
        if with_own_hook:
            run.step.follow_hooks()

    @override
    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        run = self.router.run
        options: dict[str, Any] = {
            "gradient_clip_val": gradient_clip_val,
            "gradient_clip_algorithm": gradient_clip_algorithm,
        }
        managing = {managed.model for managed in run.optimizers if managed.manages_any}
        models = [model for model in run.models if model.name in managing or model.name in run.step.models_with_loss]
        in_turn = self._overriding("configure_gradient_clipping")
        for together in [[model] for model in models] if in_turn else [models]:
            with run.step.following() if in_turn or gradient_clip_val else nullcontext():
                for model in together:
                    if model.runs_here:
                        model.call("configure_gradient_clipping", model.optimizers[0], **options)

    @override
    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        for model in self.router.run.models:
            if any(config.scheduler is scheduler for config in model.schedulers):
                return call_hook(model.module, "lr_scheduler_step", scheduler, metric)
        return super().lr_scheduler_step(scheduler, metric)

    # Evaluation

    @_IfAModelHasIt
    @override
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate("val", "validation_step", batch, batch_idx, dataloader_idx)

    @_IfAModelHasIt
    @override
    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate("test", "test_step", batch, batch_idx, dataloader_idx)

    @override
    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """A loader that feeds one model gives its outputs. One that feeds all gives dicts of outputs, by name."""
        return self._evaluate("predict", "predict_step", batch, batch_idx, dataloader_idx)

    # Checkpoints

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        arguments = {"share": self._share, "loss_weights": self._loss_weights, "turns": self.turns}
        joint_checkpoint.add_models(checkpoint, self.models, arguments, run_of(self))

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        joint_checkpoint.restore_models(checkpoint, self.models)

    # Forwarding

    @property
    def router(self) -> Router:
        return self.trainer.strategy.run.router  # type: ignore[attr-defined]

    def _overriding(self, hook: str) -> list[str]:
        if hook not in self._overrides:
            self._overrides[hook] = [name for name, model in self.models.items() if compat.is_overridden(hook, model)]
        return self._overrides[hook]

    def _on_all(self, hook: str, **kwargs: Any) -> dict[str, Any]:
        models = {name: self[name] for name in self._overriding(hook)}
        if not compat.trainer_of(self):
            return {name: getattr(model, hook)(**kwargs) for name, model in models.items()}
        return {name: call_hook(model, hook, **kwargs) for name, model in models.items()}

    def _forward(self, hook: str, *args: Any) -> list[Any]:
        names = self._overriding(hook)
        calls = self.router.route(hook, *args) if names else []
        results = [model.call(hook, *own) for model, own in calls if model.name in names]
        if hook.endswith("_batch_end"):
            self.router.end_batch()
        if hook in _ENDS_LOGGING:
            self.router.run.logs.share()
        return results

    def _notify(self, hook: str, *args: Any, **kwargs: Any) -> None:
        self._forward(hook, *args, *kwargs.values())

    def _notify_in_turn(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for name in self._overriding(hook):
            with self.router.run.step.following():
                for model, own in self.router.route(hook, *args, *kwargs.values()):
                    if model.name == name:
                        model.call(hook, *own)

    def _set_mode(self, hook: str) -> None:
        """Unless a model has its own hook for the return to training, Lightning restores the modes it had."""
        if hook.endswith("_train"):
            compat.earlier_modes(compat.evaluation_loop(self.trainer)).restore(self)
        for model in self.router.run.models:
            if model.runs_here and (model.name in self._overriding(hook) or not hook.endswith("_train")):
                model.call(hook)

    def _transform(self, hook: str, batch: Any, *args: Any, **kwargs: Any) -> PerModel:
        *device, loader = *args, *kwargs.values()
        stage = self.trainer.state.stage
        assert stage is not None
        found = self.router.batches(str(stage.dataloader_prefix), batch, loader)
        return PerModel({model.name: model.call(hook, own, *device, model.loader_index or 0) for model, own in found})

    def _evaluate(self, stage: str, hook: str, batch: Any, index: int, loader: int) -> Any:
        router = self.router
        outputs = PerModel()
        for model, own in router.batches(stage, batch, loader):
            outputs[model.name] = router.step(model, hook, own, index)
        if router.run.loaders.routes[stage][loader].keyed:  # it feeds one model
            return next(iter(outputs.values()), None)
        return outputs

    def _log_hyperparameters(self) -> None:
        """Give loggers those of each model, as ``lm/lr``."""
        logging = {name: model for name, model in self.models.items() if compat.logs_hyperparameters(model)}
        values = {f"{name}/{key}": value for name in logging for key, value in logging[name].hparams_initial.items()}
        setattr(self, compat.INITIAL_HYPERPARAMETERS, values)
        compat.logs_hyperparameters.set(self, bool(values))

    def _check_optimization(self) -> None:
        manual = [name for name, model in self.models.items() if not model.automatic_optimization]
        if manual and len(manual) < len(self._names):
            raise ValueError(
                f"{manual} use manual optimization and the other models automatic. Use one kind in all of them."
            )
        self.automatic_optimization = not manual

    def _share_paths_exist(self) -> bool:
        known = {path for path, _ in self.named_modules(remove_duplicate=False)}
        return all(path in known for paths in self._share for path in paths if path.partition(".")[0] in self._names)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_total": None, "_losses": {}}


# The hooks that the class does not spell out go to the models, in one of five ways.
for _hook in (*vars(pl.core.hooks.ModelHooks), *vars(pl.core.hooks.DataHooks)):
    if _hook.endswith("_dataloader"):
        setattr(JointModule, _hook, _IfAModelHasIt(partialmethod(JointModule._on_all, _hook), _hook))
    elif "transfer" in _hook:
        setattr(JointModule, _hook, _IfAModelHasIt(partialmethod(JointModule._transform, _hook), _hook))
    elif "_model_" in _hook:
        setattr(JointModule, _hook, partialmethod(JointModule._set_mode, _hook))
    elif _hook in SEEING_GRADIENTS:
        setattr(JointModule, _hook, partialmethod(JointModule._notify_in_turn, _hook))
    elif _hook.startswith("on_") and _hook not in vars(JointModule):
        setattr(JointModule, _hook, partialmethod(JointModule._notify, _hook))


def _check_arguments(
    models: Mapping[str, Any],
    share: Sequence[Sequence[str]],
    loss_weights: Mapping[str, float],
    turns: Sequence[str] | None,
) -> None:
    if not isinstance(models, Mapping | nn.ModuleDict) or len(models) < 2:
        raise ValueError("JointModule takes a dict of two or more models. Pass a lone model to the Trainer as it is.")
    for name, model in models.items():
        refuse_other_namespace(_uncompiled(model), repr(name), "JointModule")
        if isinstance(model, JointModule) or not isinstance(_uncompiled(model), pl.LightningModule):
            raise TypeError(f"{name!r} is a {type(model).__name__}. Each model must be a plain LightningModule.")
    if len({id(model) for model in models.values()}) < len(models):
        raise ValueError("One LightningModule stands under two names. Build two, and let them share their layers.")
    if any(isinstance(paths, str) or len(paths) < 2 for paths in share):
        raise ValueError(f"share takes groups of paths, such as [('lm.embed', 'tag.embed')], not {share!r}.")
    if isinstance(turns, str) or (turns is not None and not turns):
        raise ValueError(f"turns takes a list of model names, such as {list(models)}, not {turns!r}.")
    for argument, names in (("loss_weights", loss_weights), ("turns", turns or ())):
        if unknown := [name for name in names if name not in models]:
            raise ValueError(f"{argument} names the unknown model {unknown[0]!r}. Choose from {list(models)}.")
    if not all(math.isfinite(weight) for weight in loss_weights.values()):
        raise ValueError(f"loss_weights must be finite numbers, not {dict(loss_weights)}.")


def _uncompiled(model: Any) -> Any:
    """The module inside a ``torch.compile`` wrapper."""
    return getattr(model, compat.COMPILED_MODULE, model)
