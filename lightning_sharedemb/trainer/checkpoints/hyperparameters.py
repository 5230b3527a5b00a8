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
from lightning_sharedemb.weight.weight import TableWeight

from ..base import compat
from ..base.framework import pl
from ..joint.module import JointModule

_LEFT_OUT = "hyperparameters_left_out"
"""The attribute in which a model or a datamodule describes what is missing from its ``hparams``, by name."""
_SCALARS = {type(None), bool, int, float, str}


def leave_out_sharded(model: pl.LightningModule) -> None:
    """When a run has claimed its tables. A plain embedding among the arguments has then become one too."""
    for name, value in list(model.hparams.items()):
        if name not in vars(model).get(_LEFT_OUT, {}) and _holds_table(value):
            _note(model, name, value)
        if _is_dropped(value):
            compat.drop_hyperparameter(model, name)


def _set(original: Callable[..., None], owner: Any, given: Any) -> None:
    """``save_hyperparameters`` passes over tables, before it copies its values."""
    if type(given) is dict:
        for name, value in given.items():
            if _holds_table(value):
                _note(owner, name, value)
            else:
                vars(owner).get(_LEFT_OUT, {}).pop(name, None)
        given = {name: value for name, value in given.items() if not _is_dropped(value)}
    original(owner, given)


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
        built = original(cls, checkpoint, *args, **given)
    except Exception as error:
        if missing:
            error.add_note(_remedy(cls, whole or next(iter(missing))))
        raise
    for name, digest in missing.items():
        if digest != _digest_in(built, name):
            raise TypeError(_remedy(cls, whole or name))
    return built


def _remedy(cls: type, argument: str) -> str:
    return (
        f"The checkpoint lacks the argument {argument!r} of {cls.__name__}, because it held a table. Pass it again, as"
        f" in `{cls.__name__}.load_from_checkpoint(path, {argument}=...)`. The table's rows are then loaded into it."
    )


def _key(owner: Any) -> str:
    return f"{owner.CHECKPOINT_HYPER_PARAMS_KEY}_left_out"


def _record(owner: Any, checkpoint: dict[str, Any]) -> None:
    """Save which arguments held tables, and the plain values that stood beside the tables in a dict."""
    saved = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {})
    notes = dict(vars(owner).get(_LEFT_OUT, {}))
    if type(saved) is dict:
        for name in [name for name, value in saved.items() if name in notes or _holds_table(value)]:
            notes.setdefault(name, _describe(saved.pop(name)))
        if rests := {name: note["rest"] for name, note in notes.items() if note["rest"]}:
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = rests | saved
    if notes:
        checkpoint[_key(owner)] = {name: note["digest"] for name, note in notes.items()}
        if (whole := compat.hyperparameters_name(owner)) is not None:
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = whole


def _note(owner: Any, name: str, value: Any) -> None:
    vars(owner).setdefault(_LEFT_OUT, {})[name] = _describe(value)


def _describe(value: Any) -> dict[str, Any]:
    """It is plain data, so a model that keeps it can be unpickled without this package."""
    return {"digest": _digest(value), "rest": _plain_entries(value) if isinstance(value, dict) else None}


def _digest_in(owner: Any, name: str) -> str:
    note = vars(owner).get(_LEFT_OUT, {}).get(name)
    return note["digest"] if note else _digest(owner.hparams.get(name))


def _digest(value: Any) -> str:
    """Tells values apart by their layers and settings, whatever their weights are."""
    settings: list[Any] = [value]
    for part in _parts(value):
        if isinstance(part, nn.Module):
            public = {name: each for name, each in vars(part).items() if not name.startswith("_")}
            settings += [_plain_entries(public | {"training": None}), public.get("optimizer")]
        elif isinstance(part, nn.Parameter):
            settings += [part.dtype, part.requires_grad]
    text = re.sub(r" at 0x\w+", "", repr(settings))
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _plain_entries(values: dict[Any, Any]) -> dict[Any, Any]:
    """Those that ``torch.load(weights_only=True)`` can read."""
    found = {}
    for name, value in values.items():
        kept = _plain_entries(value) if type(value) is dict else value
        if all(type(part) in (list, tuple, dict) for part in _parts([name, kept])):
            found[name] = kept
    return found


def _is_dropped(value: Any) -> bool:
    """Any other kind of object stays in ``hparams`` for the model to read, and is left out only of checkpoints."""
    return (type(value) in (list, tuple, dict) or isinstance(value, nn.Module | nn.Parameter)) and _holds_table(value)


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


compat.wrap_hyperparameters(setting=_set, dumping=_dump, loading=_load)
