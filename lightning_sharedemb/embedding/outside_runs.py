"""Keep a table that no run has from being trained in another way than a run would train it."""

import weakref

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import unfrozen
from lightning_sharedemb.weight.weight import TableWeight

_NEVER_LAZY = "never_lazy"
_hooks: weakref.WeakKeyDictionary[nn.Module, RemovableHandle] = weakref.WeakKeyDictionary()


def guard(module: nn.Module) -> None:
    """For a ``SharedEmbedding``, whenever its weight, ``sparse`` or ``optimizer`` is new.

    The refusal is a hook on the weight, so that it covers every way to use that, and only backward passes.
    """
    lift(module)
    weight = torch_compat.own_parameters(module).get("weight")
    if weight is None or (isinstance(weight, TableWeight) and weight.table.in_run):
        return
    if module.may_be_sparse and not module.sparse:
        vars(weight)[_NEVER_LAZY] = True
    if module.optimizer is not None and not weight.is_inference():
        with unfrozen(weight):
            _hooks[module] = weight.register_post_accumulate_grad_hook(_refuse_training)


def lift(module: nn.Module) -> None:
    """For a run, which steps the tables' own optimizers, and in which a weight with a hook is slower."""
    if hook := _hooks.pop(module, None):
        hook.remove()
    if (weight := torch_compat.own_parameters(module).get("weight")) is not None:
        vars(weight).pop(_NEVER_LAZY, None)


def is_never_lazy(parameter: Tensor) -> bool:
    """Whether its sparse gradient stands for a dense one, as that of a default ``SharedEmbedding`` does."""
    return getattr(parameter, _NEVER_LAZY, False)


def _refuse_training(weight: Tensor) -> None:
    if weight.requires_grad and not (isinstance(weight, TableWeight) and weight.table.in_run):
        weight.grad = None
        raise RuntimeError(
            f"A SharedEmbedding of shape {tuple(weight.shape)} has its own `optimizer=`, which only a Trainer with"
            " SharedEmbeddingStrategy steps, so it would not be trained as asked.\nUse that strategy, for which one"
            " device will do. Or leave out `optimizer=` and give the weight to your own optimizer, or freeze the table"
            " with `requires_grad_(False)`."
        )
