"""From data sets to batches on the device. Each scene's randomness comes from the seed, the epoch and its index."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from data.batch import Batch
from data.dataset import SceneDataset
from data.spec import Spec
from data.store import Store
from loader.data_workers import from_workers
from loader.prefetch import CudaFetcher
from loader.sampler import Share
from utils.distributed import World
from utils.errors import UserError
from utils.runtime import keep_freed_memory, usable_cores
from utils.tensors import to_device


def seed_everything(*keys: int) -> None:
    """Seeding afresh at every step leaves the generators no state for a checkpoint to lose."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def share_cores(world: World, workers: int | None) -> int:
    """Divide this process's cores between its threads and its data workers. Returns the number of workers."""
    keep_freed_memory()
    cores = max(1, usable_cores() // world.local_size)
    cuda = world.device.type == "cuda"
    default = min(8, cores - 1) if cuda else cores // 8
    asked = os.environ.get("OMP_NUM_THREADS")
    if not asked or (asked == "1" and world.local_size > 1):  # the launcher sets that 1 whatever the machine
        torch.set_num_threads(1 if cuda else cores - default)
    return default if workers is None else workers


def spec_of(dataset: Any) -> Spec | None:
    """The data set that a PyTorch data set gives scenes of, if it says, or has a store that does."""
    candidates = (getattr(owner, "spec", None) for owner in (dataset, getattr(dataset, "store", None)))
    return next((spec for spec in candidates if isinstance(spec, Spec)), None)


def scene_store(dataset: Any) -> Store | None:
    """The store of a data set whose batches are a `Batch`, or a subclass. Its forecasts can be written and drawn."""
    store = getattr(dataset, "store", None)
    return store if isinstance(store, Store) and isinstance(dataset.collate_fn([dataset[0]]), Batch) else None


class Batches(Dataset[Any]):
    """One or more data sets end to end, indexed by a rank's share of a step."""

    def __init__(self, datasets: Sequence[Any], seed: int) -> None:
        self.datasets, self.seed = datasets, seed
        self._starts = np.cumsum([0, *(len(dataset) for dataset in datasets)])
        if not len(self):
            raise UserError(f"the {type(datasets[0]).__name__} has no scenes. Check --features_dir.")
        # Any other data set may draw from the global generators, which a thread would share with dropout.
        self.thread_safe = type(datasets[0]).__getitem__ is SceneDataset.__getitem__

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sizes(self) -> np.ndarray:
        return np.concatenate(
            [d.sizes() if callable(getattr(d, "sizes", None)) else np.ones(len(d)) for d in self.datasets]
        )

    def in_order(self, batch_size: int, world: World) -> list[Share]:
        """This rank's turns of one pass: no scene is dropped, and none is repeated to even out the ranks."""
        starts = range(world.rank * batch_size, len(self), world.size * batch_size)
        return [Share([list(range(i, min(i + batch_size, len(self))))], [1.0], 0, i / len(self)) for i in starts]

    def __getitem__(self, share: Share) -> tuple[Share, list[Any]] | UserError:
        try:
            collate = self.datasets[0].collate_fn
            samples = [[self._sample(index, share.epoch) for index in scenes] for scenes in share.micro_batches]
            return share, [collate(micro_batch) for micro_batch in samples]
        except UserError as error:
            return error  # raised in a worker, it would come back buried in a traceback

    def _sample(self, index: int, epoch: int) -> Any:
        part = int(np.searchsorted(self._starts, index, "right")) - 1
        dataset, within = self.datasets[part], index - int(self._starts[part])
        if self.thread_safe:
            return dataset.sample(within, np.random.default_rng([self.seed, epoch, index]) if dataset.aug else None)
        seed_everything(self.seed, epoch, index)
        return dataset[within]

    @contextmanager
    def stream(
        self, shares: Iterable[Share], device: torch.device, workers: int
    ) -> Iterator[Iterator[tuple[Share, list[Any]]]]:
        source: Any = (self[share] for share in shares)
        with ExitStack() as stack:
            if workers:
                source = stack.enter_context(from_workers(self, shares, workers))
            if workers or self.thread_safe:
                source = stack.enter_context(CudaFetcher(source, device))
            else:
                source = (to_device(item, device) for item in source)
            yield map(_unless_refused, source)


def _unless_refused(item: Any) -> Any:
    if isinstance(item, UserError):
        raise item
    return item
