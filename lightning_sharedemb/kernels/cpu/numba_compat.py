"""Every private numba name that the package uses. `tests/kernels/test_cpu.py` checks what they do."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from typing_extensions import override

from lightning_sharedemb.kernels import compiling


def cache_on_disk(compiled: Any) -> None:
    """As `compiled.enable_caching()`, but no trouble with the disk keeps the function from running."""
    try:
        compiled._cache = _OptionalCache(compiled.py_func)
    except (RuntimeError, OSError):  # There is no folder to write to.
        compiled.compile = partial(_compile_each_time, compiled.compile)
    else:
        compiled.compile = partial(compiled._cache.load_or_compile, compiled.compile)


def _compile_each_time(compile: Callable[[Any], Any], signature: Any) -> Any:
    compiling.announce("No folder can keep them for later runs. Set NUMBA_CACHE_DIR to one.")
    return compile(signature)


class _LabelledFiles:
    """A function's cache files, each of which says what it holds.

    numba numbers the files without a lock, and writes its index first. So if a process misses its turn, the index may
    name a file that holds the code for another signature, or an older kernel.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.index_path = files._index_path

    def save(self, key: Any, code: Any) -> None:
        self._files.save(key, (self._label(key), code))

    def load(self, key: Any) -> Any:
        found = self._files.load(key)
        if found is None or found[0] != self._label(key):
            return None
        return found[1]

    def flush(self) -> None:
        self._files.flush()

    def _label(self, key: Any) -> tuple[Any, ...]:
        return key, self._files._source_stamp, self._files._version


class _OptionalCache(FunctionCache):
    """A cache that forgets a function whose files it cannot read or write, as on a full disk."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _LabelledFiles(self._cache_file)
        self._turn = ExitStack()

    def load_or_compile(self, compile: Callable[[Any], Any], signature: Any) -> Any:
        """Only one thread takes turns, and a kernel's comes before those of its callees, so none waits in a circle."""
        with global_compiler_lock, self._turn:
            return compile(signature)

    @override
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (found := self._load(sig, target_context)) is not None:
            return found
        compiling.announce()
        self._turn.enter_context(compiling.in_turn(self.cache_path, self._impl.filename_base))
        return self._load(sig, target_context)

    @override
    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._remove_index()

    def _load(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file can raise anything.
            self._remove_index()
            return None

    def _remove_index(self) -> None:
        with suppress(OSError):
            os.remove(self._cache_file.index_path)
