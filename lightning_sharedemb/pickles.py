"""A pickled copy from ``to_plain`` names the modules that its classes had in the release that wrote it."""

import sys
from collections.abc import Mapping
from types import ModuleType


def open_old_paths(package: str, classes: Mapping[str, type]) -> None:
    """Let pickle find each class under the path that its module had within ``package`` in release 0.2.0."""
    for path, cls in classes.items():
        for name in (f"{package}.{path.rpartition('.')[0]}", f"{package}.{path}"):
            module = sys.modules.setdefault(name, ModuleType(name))
        setattr(module, cls.__name__, cls)
