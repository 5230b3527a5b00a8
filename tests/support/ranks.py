"""Real ranks that stay up between tests, as an outside launcher would start them.

Workers fork from a server that has imported torch and Lightning and loaded the usual kernels (`preloaded.py`), so a
launch takes a fraction of a second.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
from tqdm import tqdm

from tests.support.hosts import enter

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
until_the_task_ends = ExitStack()


@dataclass
class Raised:
    kind: str
    message: str
    trace: str


@dataclass
class Exited:
    code: int


def free_port():
    """A port in TIME_WAIT: for a minute the kernel hands it to nobody else, while a store may still listen on it."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def settle():
    """Keep this process out of the way of the tests that run beside it."""
    torch.set_num_threads(1)  # On tensors this small, threads mostly spin while they wait for each other.
    tqdm.set_lock(threading.RLock())  # Its own lock would stay in /dev/shm, where a test looks for leaks.


def _serve(pipe, environment, log):
    os.environ.update(environment)
    if "TEST_HOST" in environment:
        enter(environment["TEST_HOST"])
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    settle()
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ.update(environment)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell or Lightning may have had it ignored.
        try:
            with until_the_task_ends:
                result = function(*args, **kwargs)
        except BaseException as error:
            result = Raised(type(error).__name__, str(error), traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))


class Ranks:
    def __init__(self, size, hosts=1, environment=None, logs=None, context=CONTEXT):
        self.size = size
        self.pipes, self.processes = [], []
        port = free_port()
        for rank in range(size):
            host, local = divmod(rank, size // hosts)
            own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1, "TEST_RANK": rank}
            if environment:
                own |= environment(rank, host, local)
            elif size > 1:
                own |= {"LOCAL_RANK": local, "NODE_RANK": host}
            ours, theirs = context.Pipe()
            arguments = theirs, {key: str(value) for key, value in own.items()}, logs and f"{logs}/rank{rank}.log"
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    @property
    def alive(self):
        return bool(self.processes) and all(process.is_alive() for process in self.processes)

    def attempt(self, function, *args, seconds=120, **kwargs):
        """Each rank's result, `Raised` or `Exited`."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + seconds
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                late = [self.pipes.index(pipe) for pipe in waiting]
                self.close()
                raise AssertionError(f"ranks {late} hung for {seconds} s. The others gave {list(results.values())}")
            for pipe in ready:
                try:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    process = self.processes[self.pipes.index(pipe)]
                    process.join(10)
                    results[pipe] = Exited(process.exitcode)
        return [results[pipe] for pipe in self.pipes]

    def run(self, function, *args, **kwargs):
        results = self.attempt(function, *args, **kwargs)
        failures = [(rank, result) for rank, result in enumerate(results) if isinstance(result, Raised | Exited)]
        assert not failures, "\n".join(f"rank {rank}: {getattr(bad, 'trace', bad)}" for rank, bad in failures)
        return results

    def fails(self, kind, fragments, function, *args, **kwargs):
        """Every rank must raise `kind`, with all of `fragments` in its message."""
        for rank, result in enumerate(self.attempt(function, *args, **kwargs)):
            assert isinstance(result, Raised), f"rank {rank} gave {result}"
            assert result.kind == kind.__name__, result.trace
            for fragment in [fragments] if isinstance(fragments, str) else fragments:
                assert fragment in result.message, result.trace

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        for pipe in self.pipes:
            pipe.close()
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
