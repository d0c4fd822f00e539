"""Work shared among processes, with its results in order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from typing import TypeVar

from utils.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")
_AHEAD = 8  # tasks a worker that may be under way or unread


def map_in_order(work: Callable[[Task], Result], tasks: Iterable[Task], workers: int) -> Generator[Result, None, None]:
    """Unlike a pool's own `map`, this keeps only a few results in memory at once."""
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
    """A worker leaves Ctrl-C to its parent, and ends if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
