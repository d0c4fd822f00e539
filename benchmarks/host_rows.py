"""What the host does beside the network: receiving a batch from a worker, and scoring and writing forecasts."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from benchmarks import scoring_rows
from benchmarks.scenes import Corpus
from benchmarks.timing import Timer, show, spread
from data.dataset import SceneDataset
from loader.batches import Batches, Progress, Sampler, from_workers

_BATCH_SIZE = 32
_BATCHES = 30  # that are timed, in each repeat


def run(corpora: dict[str, Corpus], timer: Timer) -> None:
    for name, corpus in corpora.items():
        receiving(name, corpus, timer)
        scoring_rows.run(name, corpus, timer)


def receiving(name: str, corpus: Corpus, timer: Timer) -> None:
    """Against PyTorch's own way, in which each tensor travels by itself."""
    data = Batches([SceneDataset(str(corpus.store.folder))] * -(-_BATCH_SIZE // len(corpus.store)), 0)
    endless = partial(Sampler(data.sizes(), 0, _BATCH_SIZE).rank_batches, Progress(), 10**6)
    theirs = iter(DataLoader(data, batch_size=None, sampler=endless(), num_workers=1, collate_fn=tuple))
    with from_workers(data, endless(), workers=1) as ours:
        _, *turns = [(_cpu_ms(theirs), _cpu_ms(ours)) for _ in range(1 + timer.repeats)]
    their_ms, our_ms = np.array(turns).T
    figure = f"{spread(our_ms / their_ms)} x the CPU time"
    show(f"{name} receiving a batch", figure, f"{np.median(our_ms):.2f} against {np.median(their_ms):.2f} ms")


def _cpu_ms(batches: Iterator[Any]) -> float:
    started = time.process_time()
    for _ in range(_BATCHES):
        next(batches)
    return 1e3 * (time.process_time() - started) / _BATCHES
