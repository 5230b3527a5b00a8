"""Refuse, with one clear error, a library that lacks a name which the package needs."""

from collections.abc import Iterable
from types import ModuleType
from typing import NoReturn


def missing_from_object(owner: object, label: str, names: Iterable[str]) -> list[str]:
    """The attributes that it lacks, each after ``label``."""
    return [f"{label}.{name}" for name in names if not hasattr(owner, name)]


def refuse_missing(library: ModuleType, missing: list[str], requirement: str) -> None:
    """``requirement`` tells pip the versions that have been tested."""
    if missing:
        raise ImportError(
            f"{library.__name__} {library.__version__} lacks what lightning_sharedemb needs: {', '.join(missing)}."
            f" Install a tested version with `pip install '{requirement}'`, or upgrade lightning_sharedemb."
        )


def without_lightning(name: str, cause: ImportError) -> type:
    """A stand-in for a public name that needs ``lightning``. Tools such as jsonargparse can still look at it."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ImportError(
            f"{name} needs the `lightning` package, which cannot be imported: {cause}. Install it, or for"
            f" `pytorch_lightning` use `from lightning_sharedemb.pytorch_lightning import {name}`."
        ) from cause

    return type(name, (), {"__new__": refuse})
