"""Keep ``torch.compile`` out of the package's own work.

It would otherwise trace whatever a compiled step calls, and it fails on the numpy and shared memory between ranks.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


def never_compiled(function: Function) -> Function:
    """``torch.compiler.disable``, which keeps the function's type. It is for each way in from users' code."""
    return cast(Function, torch.compiler.disable(function))


@never_compiled
def uncompiled(function: Callable[..., T], *arguments: Any) -> T:
    """One call that ``torch.compile`` leaves out of its graph."""
    return function(*arguments)
