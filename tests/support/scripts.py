"""Run a Python command line in a process that forks from the preloaded server, and so skips seconds of imports.

The script is `__main__`, has a session of its own, and ends as Python does: threads are joined and `atexit` runs. Where
it starts Python again, as Lightning and torchrun do for each rank, a fork from before its first line steps in.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait

import numpy as np
import psutil
import torch
from lightning.pytorch.utilities import rank_zero_only

from tests.support.ranks import CONTEXT


class Forked:
    """Like `subprocess.Popen([sys.executable, *arguments])` with both outputs piped. Leaving it kills what is left.

    The first `spares` Pythons that the script starts are forks, and any further ones are real.
    """

    def __init__(self, *arguments, cwd=None, env=None, spares=0):
        (out, their_out), (errors, their_errors) = CONTEXT.Pipe(duplex=False), CONTEXT.Pipe(duplex=False)
        command = list(map(str, arguments)), cwd or os.getcwd(), dict(env or os.environ)
        self._process = CONTEXT.Process(target=_start, args=(command, their_out, their_errors, spares))
        self._process.start()
        their_out.close()
        their_errors.close()
        self.pid, self._printed = self._process.pid, {out: b"", errors: b""}

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout):
        """What was printed to each output, once every process has closed them."""
        deadline = time.monotonic() + timeout
        while pipes := [pipe for pipe in self._printed if not pipe.closed]:
            if not (ready := wait(pipes, max(0, deadline - time.monotonic()))):
                raise TimeoutError(f"It still runs after {timeout} s, and has printed {list(self._printed.values())}")
            for pipe in ready:
                self._printed[pipe] += (more := os.read(pipe.fileno(), 1 << 16))
                if not more:
                    pipe.close()
        self._process.join(timeout)
        return tuple(printed.decode() for printed in self._printed.values())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all(self)
        self._process.join()
        for pipe in self._printed:
            pipe.close()


def kill_all(process):
    """Kill a process that leads a session, and all that it has started."""
    if process.returncode is None:  # torchrun gives each of its workers a session
        with suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(*arguments, timeout=120, **options):
    """What the script has printed. It must succeed."""
    with Forked(*arguments, **options) as process:
        output, errors = process.communicate(timeout)
    assert process.returncode == 0, output + errors
    return output


def _start(command, out, errors, count):
    os.setsid()
    for stream, pipe in enumerate([out, errors], 1):
        os.dup2(pipe.fileno(), stream)
        pipe.close()
    spares = []
    for _ in range(count):
        spares.append(_fork_a_spare(spares))

    class Popen(subprocess.Popen):
        def __init__(self, args, *others, **options):
            self.options = options
            super().__init__(args, *others, **options)

        def _execute_child(self, args, *others):
            is_piped = any(self.options.get(stream) for stream in ("stdin", "stdout", "stderr"))
            if not spares or is_piped or args[0] != sys.executable:
                return super()._execute_child(args, *others)
            (self.pid, orders), self._child_created = spares.pop(), True
            cwd, env = self.options.get("cwd") or os.getcwd(), dict(self.options.get("env") or os.environ)
            orders.send(((args[1:], cwd, env), self.options.get("start_new_session")))

    subprocess.Popen = Popen
    _be_python(*command)


def _fork_a_spare(earlier):
    theirs, ours = multiprocessing.Pipe(duplex=False)
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        for orders in (ours, *(orders for _, orders in earlier)):
            orders.close()
        command, new_session = theirs.recv()
        if new_session:
            os.setsid()
        _be_python(*command)
    finally:
        os._exit(1)


def _be_python(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    _forget_the_server()
    try:
        _execute(*arguments)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.last_value, status = error, 1
        traceback.print_exc()
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _forget_the_server():
    """Set what a new Python would have drawn, or read from its environment."""
    torch.seed()
    np.random.seed()
    tempfile.tempdir = None
    rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
    multiprocessing.set_start_method(None, force=True)
    resource_tracker._resource_tracker.__init__()  # a tracker of its own, which cleans up when the script dies
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _execute(first, *others):
    if first == "-u":
        _execute(*others)
    elif first == "-c":
        sys.argv = [first, *others[1:]]
        exec(others[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(others)
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *others]
        sys.path.insert(0, os.path.dirname(first))
        runpy.run_path(first, run_name="__main__")
