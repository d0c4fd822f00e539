"""Fitting a process to its machine, and sharing work among processes. Nothing here loads PyTorch."""

import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from typing import TypeVar

from utils.errors import UserError


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them to the kernel, and each step faults them in again.

    This changes the whole process, so only the scripts call it.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # 32 MB, the most that glibc took before 2.35


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


Task = TypeVar("Task")
Result = TypeVar("Result")
_AHEAD = 8  # tasks a worker that may be under way or unread


def map_in_order(work: Callable[[Task], Result], tasks: Iterable[Task], workers: int) -> Generator[Result, None, None]:
    """Yield the results of a process pool in order. Unlike its own `map`, this keeps only a few in memory."""
    if workers <= 1:
        yield from map(work, tasks)
        return
    try:
        yield from _map_in_pool(work, tasks, workers)
    except BrokenProcessPool as error:
        raise UserError(
            "a worker process was killed, most often for want of memory. What was finished is kept: "
            "run the same command again, with fewer --workers."
        ) from error


def _map_in_pool(work: Callable[[Task], Result], tasks: Iterable[Task], workers: int) -> Generator[Result, None, None]:
    with ProcessPoolExecutor(workers, initializer=_follow_parent) as pool:
        running: deque[Future[Result]] = deque()
        for task in tasks:
            running.append(pool.submit(work, task))
            if len(running) > _AHEAD * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _follow_parent() -> None:
    """Make this worker leave Ctrl-C to its parent, and end if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
