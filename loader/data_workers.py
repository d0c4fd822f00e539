"""Processes that build batches. They outlive a request to stop, so that the trainer can finish its step and save."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from loader.parcel import pack, unpack
from loader.shared_blocks import TrainerBlocks, WorkerBlocks
from utils.distributed import STOP_SIGNALS


@contextmanager
def from_workers(dataset: Dataset[Any], keys: Iterable[Any], workers: int) -> Iterator[Iterator[Any]]:
    """`dataset[key]` for each key, in order."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=partial(pack, WorkerBlocks()),  # each worker gets a copy of its own
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # so that starting workers draws nothing from the global one
    )
    with _stop_signals_held_back():
        items: Any = iter(loader)
    try:
        yield map(partial(unpack, TrainerBlocks()), items)
    finally:
        items._shutdown_workers()
        for worker in items._workers:
            worker.kill()  # PyTorch ends one that is stuck with SIGTERM, which ours ignore


def _ignore_stop_signals(_: int) -> None:
    """A terminal signals the whole process group, and a scheduler may signal every process of the job."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _stop_signals_held_back() -> Iterator[None]:
    """A new process inherits this, which covers the moment before it has chosen to ignore them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
