"""Calls functions side by side, each in a process on this machine or on a cluster.

A process that dies takes only its own call with it.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle

from fedsim.errors import FedsimError
from fedsim.garbage import collect_rarely
from fedsim.learning.objects import call_users
from fedsim.runtime.workers.pool import core_count
from fedsim.scenario.run import RunTable

_MAIN_MODULE = threading.Lock()


def _call(packed: bytes) -> Any:
    """`packed` is what the parent of this process made of a function and its arguments."""
    try:
        function, arguments = cloudpickle.loads(packed)
        return function(*arguments)
    except FedsimError:
        raise
    except Exception as error:  # it may be of a class that the parent cannot import
        raise FedsimError(f"{type(error).__name__}: {error}") from None


def _call_interruptibly(packed: bytes) -> Any:
    """Between calls Ctrl-C is ignored, so that a waiting process prints no traceback."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _call(packed)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _start_process() -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_rarely()
    threading.Thread(target=end_with_parent, daemon=True).start()


def _started_process() -> ProcessPoolExecutor:
    """With the main module hidden: a new process would run it, and a user's script would then start again."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_process)
    with _MAIN_MODULE:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            process.submit(int)
        finally:
            sys.modules["__main__"] = main
    return process


class _Processes(ExitStack):
    """One for each calling thread, kept between calls."""

    def __init__(self) -> None:
        super().__init__()
        self._own: dict[int, ProcessPoolExecutor] = {}

    def call(self, packed: bytes) -> Any:
        thread = threading.get_ident()
        if thread not in self._own:
            self._own[thread] = self.enter_context(_started_process())
        try:
            return self._own[thread].submit(_call_interruptibly, packed).result()
        except BrokenProcessPool:
            del self._own[thread]
            raise FedsimError(
                "a worker process died, perhaps for want of memory; the same command goes on from here"
            ) from None


@dataclass(frozen=True)
class Workers:
    threads: ThreadPoolExecutor
    """As many as there are workers. Each may wait for one `call`."""
    cores_each: int
    _call_packed: Callable[[bytes], Any]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with _MAIN_MODULE:  # pickling looks at it
            packed = call_users(
                "cannot send your objects to a process", cloudpickle.dumps, (function, arguments)
            )
        return self._call_packed(packed)


@contextmanager
def start_workers(settings: RunTable, jobs: int) -> Iterator[Workers]:
    with ExitStack() as stack:
        if settings.cluster is None:
            call = stack.enter_context(_Processes()).call
            cores = settings.workers or core_count()
            threads = stack.enter_context(ThreadPoolExecutor(min(cores, jobs)))
            workers = Workers(threads, max(1, cores // jobs), call)
        else:
            from fedsim.runtime.workers.cluster import Cluster

            cluster = stack.enter_context(Cluster(settings))
            threads = stack.enter_context(ThreadPoolExecutor(settings.workers or cluster.slots))
            workers = Workers(threads, 1, lambda packed: cluster.run(_call, packed))
            stack.callback(cluster.cancel)  # Ctrl-C reaches only this machine's processes
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        yield workers
