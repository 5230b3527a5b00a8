"""Reach the names that Lightning does not promise to keep, and refuse a Lightning that lacks any with one error.

Each name is declared once, in ``compat.py`` or as a method that overrides it. Declaring it is what gets it checked.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.base.required import refuse_missing

from .framework import REQUIREMENT, pl

Class = TypeVar("Class", bound=type)
_attributes: list["Attribute"] = []
_not_found: list[str] = []


def find(path: str, library: Any = pl) -> Any:
    """A class or function of the library. If there is none, :func:`check_found` says so."""
    try:
        return pkgutil.resolve_name(f"{library.__name__}.{path}")
    except (ImportError, AttributeError):
        _not_found.append(f"{library.__name__}.{path}")
        return object


def find_place(path: str, library: Any = pl) -> tuple[Any, str]:
    """The class or module that has a function, and its name there."""
    find(path, library)
    holder, _, name = path.rpartition(".")
    return find(holder, library), name


def check_found() -> None:
    refuse_missing(pl, _not_found, REQUIREMENT)


def overrides(cls: Class) -> Class:
    """Check that the base class has the methods that ``cls`` marks with ``@override``. Else nobody would call them."""
    base = cls.__bases__[-1]
    marked = [name for name, method in vars(cls).items() if hasattr(method, "__override__")]
    refuse_missing(pl, [f"{base.__name__}.{name}" for name in marked if not hasattr(base, name)], REQUIREMENT)
    return cls


class Attribute:
    """What every object of some kind has at a dotted path. Called with such an object, it gives the value."""

    def __init__(self, kind: type | tuple[type, ...], path: str) -> None:
        self.kind, self.path = kind, path
        self._get = attrgetter(path)
        *self._steps, self.name = path.split(".")
        _attributes.append(self)

    def __call__(self, start: Any) -> Any:
        return self._get(start)

    def holder(self, start: Any) -> Any:
        """The last object on the path before the value."""
        for step in self._steps:
            start = getattr(start, step)
        return start

    def set(self, start: Any, value: Any) -> None:
        setattr(self.holder(start), self.name, value)

    def patched(self, start: Any, value: Any) -> AbstractContextManager[None]:
        return patched(self.holder(start), **{self.name: value})


def missing_attributes(objects: Iterable[object]) -> list[str]:
    """Those that have been declared for the objects' kinds, and that they lack."""
    missing = []
    for each in objects:
        for attribute in _attributes:
            try:
                kinds = attribute.kind if isinstance(attribute.kind, tuple) else (attribute.kind,)
                if not set(kinds).isdisjoint(type(each).__mro__):  # A strategy also poses as one of other kinds.
                    inspect.getattr_static(attribute.holder(each), attribute.name)  # which runs no property
            except AttributeError:
                missing.append(f"{type(each).__name__}.{attribute.path}")
    return missing


class Patches(ExitStack):
    """Changes to Lightning's objects, which last until it is closed."""

    def set(self, target: Any, **values: Any) -> None:
        self.enter_context(patched(target, **values))

    def wrap(self, start: Any, method: Attribute | str, wrapper: Callable[..., Any]) -> None:
        """Call ``wrapper(original, ...)`` in place of a method. That of a class gets the object as an argument."""
        holder, name = (start, method) if isinstance(method, str) else (method.holder(start), method.name)
        call = partial(wrapper, getattr(holder, name))
        self.set(holder, **{name: (lambda *args, **named: call(*args, **named)) if isinstance(holder, type) else call})
