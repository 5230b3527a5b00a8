"""What an optimizer remembers besides its parameters' state, such as a count of steps in an attribute."""

import dis
import functools
import inspect
import io
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_ABSENT = object()
_ALL = object()
_DEPTH = 5
_MOST_NUMBERS = 1 << 16
_LIBRARIES = {"builtins", "logging", "threading", "torch", "lightning", "pytorch_lightning", "lightning_sharedemb"}
"""Their objects hold nothing that a step counts, and lead to much else."""


class _Binding(NamedTuple):
    """The value of a key, a class's or a cell's attribute, or a function's global, or ``_ALL`` of a container."""

    holder: Any
    key: Any
    value: Any

    def put(self) -> None:
        holder, key, value = self
        if isinstance(holder, FunctionType):
            holder = holder.__globals__
        if isinstance(holder, type | CellType) and value is _ABSENT:
            delattr(holder, key)
        elif isinstance(holder, type | CellType):
            setattr(holder, key, value)
        elif value is _ABSENT:
            holder.pop(key, None)
        elif isinstance(holder, dict):
            holder[key] = value
        elif isinstance(holder, Tensor | np.ndarray):
            with torch.no_grad():
                holder[...] = value
        else:
            holder.clear()
            fill = holder.update if isinstance(holder, set) else holder.extend
            fill(value)


class Snapshot:
    """An optimizer's attributes and settings at one moment, and the variables outside it that its methods use.

    A run calls ``step`` once for the replicated parameters and once more for each table. Each call has to start from
    the same moment, or an optimizer that counts its calls would run ahead.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.obstacle: str | None = None
        """Why the optimizer cannot be taken back to this moment, if so."""
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._optimizer = optimizer
        for holder in (vars(optimizer), *(cls for cls in type(optimizer).__mro__ if _is_users(cls.__module__))):
            self._save(holder, _DEPTH)

    def restore(self) -> None:
        for old, _ in self._changes():
            old.put()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """In the block, what has changed since the snapshot has its old value. Other changes made there last."""
        changes = self._changes()
        for old, _ in changes:
            old.put()
        try:
            yield
        finally:
            for _, new in changes:
                new.put()

    def substitute(self, parameters: Mapping[int, Tensor]) -> None:
        """Wherever the optimizer refers to a parameter or has its ``id``, put the one that is listed under that id."""

        def replaced(value: Any) -> Any:
            if type(value) in (tuple, frozenset) and any(replaced(part) is not part for part in value):
                return type(value)(map(replaced, value))
            if type(value) is int and value in parameters:
                return id(parameters[value])
            return parameters.get(id(value), value)

        for holder, saved in self._saved.values():
            if isinstance(saved, list) and any(replaced(value) is not value for value in saved):
                _Binding(holder, _ALL, list(map(replaced, saved))).put()
            elif isinstance(holder, dict) and holder is not self._optimizer.state:
                for key, value in saved.items():
                    if replaced(key) is not key or replaced(value) is not value:
                        holder[replaced(key)] = replaced(holder.pop(key))

    def counts(self) -> list[int]:
        """The present values of the integers that have changed since the snapshot."""
        return [new.value for _, new in self._changes() if type(new.value) is int]

    def has_changed_attributes(self) -> bool:
        """Whether anything has changed, apart from new values in parameter groups and the parameters' state."""
        groups = set(map(id, self._optimizer.param_groups))
        return any(id(new.holder) not in groups and not isinstance(new.key, Tensor) for _, new in self._changes())

    def _changes(self) -> list[tuple[_Binding, _Binding]]:
        """Each with its old and its present value."""
        changes = []
        for holder, saved in self._saved.values():
            now = _contents(holder)
            if isinstance(saved, dict):
                for key in saved | now:
                    old, new = saved.get(key, _ABSENT), now.get(key, _ABSENT)
                    if old is not new:
                        changes.append((_Binding(holder, key, old), _Binding(holder, key, new)))
            elif _differ(saved, now):
                changes.append((_Binding(holder, _ALL, saved), _Binding(holder, _ALL, now)))
        return changes

    def _save(self, holder: Any, depth: int) -> None:
        if id(holder) in self._saved:
            return
        contents = _contents(holder)
        self._saved[id(holder)] = holder, contents
        if holder is self._optimizer.state:
            contents = [value for key, value in contents.items() if not isinstance(key, Tensor)]
        elif holder is vars(self._optimizer):  # torch's hooks are no part of the step
            contents = [value for name, value in contents.items() if not name.endswith("_hooks")]
        if isinstance(contents, dict | list):
            for value in contents.values() if isinstance(contents, dict) else contents:
                self._visit(value, depth - 1)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or value is self._optimizer or isinstance(value, nn.Parameter | nn.Module | type | io.IOBase):
            return
        if isinstance(value, FunctionType):
            if _is_users(value.__globals__.get("__name__", "")):
                for holder in (value, *(value.__closure__ or ())):
                    self._save(holder, depth)
            else:
                self._visit(getattr(value, "__wrapped__", None), depth)
        elif isinstance(value, Optimizer):
            self.obstacle = f"it wraps another optimizer, {type(value).__name__}"
        elif isinstance(value, Iterator):
            self.obstacle = "it keeps an iterator, which each call of its step would advance"
        elif isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) > _MOST_NUMBERS:
            self.obstacle = f"it keeps a tensor of shape {tuple(value.shape)} outside `optimizer.state`"
        elif isinstance(value, dict | list | set | deque | np.ndarray) or type(value) is Tensor:
            self._save(value, depth)
        elif isinstance(value, tuple):
            for part in value:
                self._visit(part, depth - 1)
        elif hasattr(value, "__dict__") and _is_users(type(value).__module__) and not inspect.isroutine(value):
            self._save(vars(value), depth)


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def _differ(saved: Any, now: Any) -> bool:
    return list(map(id, saved)) != list(map(id, now)) if isinstance(saved, list) else bool((saved != now).any())


def _contents(holder: Any) -> Any:
    """A shallow copy."""
    if isinstance(holder, type):
        return {name: value for name, value in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, FunctionType):
        return {name: holder.__globals__.get(name, _ABSENT) for name in _global_names(holder.__code__)}
    if isinstance(holder, CellType):
        return {} if holder == CellType() else {"cell_contents": holder.cell_contents}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, Tensor):
        return holder.detach().clone()
    return holder.copy() if isinstance(holder, np.ndarray) else list(holder)


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    return sorted({each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")})
