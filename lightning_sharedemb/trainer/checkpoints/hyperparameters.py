"""Tables stay out of hyperparameters, and a checkpoint refuses to build its model without them.

This holds under any strategy, so importing this module changes Lightning.
"""

import dataclasses
import hashlib
import inspect
import re
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_sharedemb.embedding.base import TableModule
from lightning_sharedemb.files.checkpoint.format import KEY
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.weight import TableWeight

from ..base import compat
from ..base.private import Patches
from ..joint.module import JointModule

_LEFT_OUT = "hyperparameters_left_out"
"""The attribute in which a model or a datamodule keeps the digest of each argument that held a table, by name."""
_SCALARS = {type(None), bool, int, float, str}


def leave_out_tables(owner: Any) -> None:
    """A run calls it again when it has claimed its tables, since a plain embedding may then have become one.

    An object such as a dataclass stays in ``hparams`` for the model to read, and is left out only of checkpoints.
    """
    for name, value in list(owner.hparams.items()):
        if not _holds_table(value):
            vars(owner).get(_LEFT_OUT, {}).pop(name, None)
            continue
        vars(owner).setdefault(_LEFT_OUT, {}).setdefault(name, _digest(value))
        if type(value) in (list, tuple, dict) or isinstance(value, nn.Module | nn.Parameter):
            del owner.hparams[name]
            vars(owner).get(compat.INITIAL_HYPERPARAMETERS, {}).pop(name, None)


def _set(original: Callable[..., None], owner: Any, given: Any) -> None:
    """It runs within ``save_hyperparameters``, before that copies its values."""
    original(owner, given)
    if type(given) is dict:
        leave_out_tables(owner)


def _dump(original: Callable[..., dict[str, Any]], connector: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = original(connector, *args, **kwargs)
    root, datamodule = connector.trainer.lightning_module, connector.trainer.datamodule
    _record(root, checkpoint)
    if datamodule is not None:
        _record(datamodule, checkpoint)
    if isinstance(root, JointModule):
        for name, saved in checkpoint.get(KEY, {}).get("models", {}).items():
            _record(root[name], saved)
    return checkpoint


def _load(original: Callable[..., Any], cls: Any, checkpoint: dict[str, Any], /, *args: Any, **given: Any) -> Any:
    """What was left out must be given again, unless the constructor makes the same by itself."""
    parameters = inspect.signature(cls.__init__).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    whole = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) or ""
    if whole not in parameters or parameters[whole].kind == inspect.Parameter.VAR_KEYWORD:
        whole = ""  # Otherwise one argument holds all the hyperparameters.
    missing = {
        name: digest
        for name, digest in checkpoint.get(_key(cls), {}).items()
        if (whole or name) not in given and (whole or name in parameters or takes_any)
    }
    try:
        with Patches() as patches:
            if issubclass(cls, nn.Module):
                patches.wrap(cls, "load_state_dict", _load_weights)
            built = original(cls, checkpoint, *args, **given)
    except Exception as error:
        if missing:
            error.add_note(_remedy(cls, whole or next(iter(missing))))
        raise
    for name, digest in missing.items():
        if digest != (vars(built).get(_LEFT_OUT, {}).get(name) or _digest(built.hparams.get(name))):
            raise TypeError(_remedy(cls, whole or name))
    return built


def _load_weights(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Lightning has just called ``configure_model``, which may have given layers to FSDP."""
    with fsdp.loading(model):
        return original(model, *args, **kwargs)


def _remedy(cls: type, argument: str) -> str:
    return (
        f"The checkpoint lacks the argument {argument!r} of {cls.__name__}, because it held a table. Pass it again, as"
        f" in `{cls.__name__}.load_from_checkpoint(path, {argument}=...)`. The table's rows are then loaded into it."
    )


def _key(owner: Any) -> str:
    return f"{owner.CHECKPOINT_HYPER_PARAMS_KEY}_left_out"


def _record(owner: Any, checkpoint: dict[str, Any]) -> None:
    """Take the arguments that hold tables out of the checkpoint, and say which they are."""
    saved = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {})
    digests = dict(vars(owner).get(_LEFT_OUT, {}))
    if type(saved) is dict:
        for name in [name for name, value in saved.items() if name in digests or _holds_table(value)]:
            digests.setdefault(name, _digest(saved.pop(name)))
    if digests:
        checkpoint[_key(owner)] = digests
        if whole := getattr(owner, compat.HYPERPARAMETERS_NAME, None):
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = whole


def _digest(value: Any) -> str:
    """Tells values apart by their layers and settings, whatever their weights are."""
    settings: list[Any] = [value]
    for part in _parts(value):
        if isinstance(part, nn.Module):
            public = {name: each for name, each in vars(part).items() if not name.startswith(("_", "training"))}
            settings += [each for name, each in public.items() if type(each) in _SCALARS or name == "optimizer"]
        elif isinstance(part, nn.Parameter):
            settings += [part.dtype, part.requires_grad]
    text = re.sub(r" at 0x\w+", "", repr(settings))
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _holds_table(value: Any) -> bool:
    return any(isinstance(part, TableModule | TableWeight) for part in _parts(value))


def _parts(value: Any) -> list[Any]:
    """A value and all that it contains, each once, apart from numbers and text."""
    found = {}
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            waiting += [each for each in _contents(part) if type(each) not in _SCALARS]
    return list(found.values())


def _contents(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [*value.children(), *value.parameters(recurse=False)]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return list(vars(value).values())
    if isinstance(value, partial):
        return [*value.args, *value.keywords.values()]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


_patches = Patches()
"""They last as long as this module."""
_patches.wrap(*compat.SET_HYPERPARAMETERS, _set)
_patches.wrap(*compat.DUMP_CHECKPOINT, _dump)
_patches.wrap(*compat.BUILD_FROM_CHECKPOINT, _load)
