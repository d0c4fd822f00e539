"""From data sets to batches on the device: the order of the scenes, reading them, and the worker processes.

The order depends on the seed and the epoch alone, and a scene's augmentation on those and the scene's index.
"""

import copy
import io
import itertools
import math
import os
import pickle
import random
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from data.augment import Draws
from data.batch import Batch
from data.collate import Samples, collate
from data.dataset import SceneDataset
from data.spec import Spec
from data.store import Store
from loader.prefetch import CudaFetcher
from models.base import Forecaster
from utils.devices import as_on_a_gpu, counts_as_a_gpu
from utils.distributed import STOP_SIGNALS, Ranks
from utils.errors import UserError
from utils.processes import keep_freed_memory
from utils.tensors import to_device

# --- Which scenes each rank trains on at each step ---


_POOL_STEPS = 8  # the steps within which scenes are sorted by size: little padding, and still well mixed


@dataclass(frozen=True)
class Progress:
    """How far a run has come.

    `batch_size_history` lists (scenes per step, steps taken) within the epoch, since a resume may change the first.
    """

    epoch: int = 0
    step: int = 0  # since the run began
    batch_size_history: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        return f"step {self.step}, after {self.epoch} whole epochs"

    def after_step(self, batch: int) -> "Progress":
        *earlier, (size, steps) = self.batch_size_history or ((batch, 0),)
        latest = [(size, steps + 1)] if size == batch else [(size, steps), (batch, 1)]
        return replace(self, step=self.step + 1, batch_size_history=(*earlier, *latest))

    def next_epoch(self) -> "Progress":
        return Progress(self.epoch + 1, self.step)


class RankBatch(NamedTuple):
    """The scenes that one rank takes in one step."""

    micro_batches: list[list[int]]  # the scenes' indices
    weights: list[float]  # each micro-batch's share of the step's scenes; 0 for a filler, which keeps ranks in step
    epoch: int
    fraction: float  # of the epoch, before this step


class Sampler:
    """Deals the scenes of each epoch to steps and ranks. A step's scenes do not depend on the number of ranks.

    `sizes` has one entry a scene. `scenes_of` says which of them an epoch takes, always as many; by default, all.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        seed: int,
        batch_size: int,
        accumulate: int = 1,
        rank: int = 0,
        world_size: int = 1,
        scenes_of: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        self.sizes, self.seed, self.accumulate, self.rank, self.world_size = sizes, seed, accumulate, rank, world_size
        self.scenes_per_step = batch_size * accumulate * world_size
        self.scenes_of = scenes_of or (lambda _: np.arange(len(sizes)))
        self.scenes_per_epoch = len(self.scenes_of(0))

    def steps(self, progress: Progress) -> list[np.ndarray]:
        """Return the scenes of each step that is left in the epoch.

        A resume may have changed the batch size. So the epoch is played again: at each change the scenes not yet used
        are grouped afresh, and the steps that were taken are struck off.
        """
        seed = [self.seed, progress.epoch]
        shuffled = np.random.default_rng(seed).permutation(self.scenes_of(progress.epoch))
        steps_left, grouped_by = [shuffled], None
        for scenes_per_step, steps_taken in (*progress.batch_size_history, (self.scenes_per_step, 0)):
            if steps_left and scenes_per_step != grouped_by:
                unused = np.concatenate(steps_left)
                steps_left = self._group(unused, scenes_per_step, np.random.default_rng([*seed, 1]))
                grouped_by = scenes_per_step
            steps_left = steps_left[steps_taken:]
        return steps_left

    def total_steps(self, progress: Progress, epochs: int) -> int:
        """Count the steps of the whole run: those taken, and those left."""
        if progress.epoch >= epochs:
            return progress.step
        steps_per_epoch = math.ceil(self.scenes_per_epoch / self.scenes_per_step)
        later_epochs = epochs - progress.epoch - 1
        return progress.step + len(self.steps(progress)) + later_epochs * steps_per_epoch

    def rank_batches(self, progress: Progress, epochs: int) -> Iterator[RankBatch]:
        """Yield this rank's part of every step, from here to the end of the run."""
        while progress.epoch < epochs:
            steps = self.steps(progress)
            scenes_left = sum(len(scenes) for scenes in steps)
            for scenes in steps:
                yield self._rank_batch(scenes, progress.epoch, 1 - scenes_left / self.scenes_per_epoch)
                scenes_left -= len(scenes)
            progress = progress.next_epoch()

    def _rank_batch(self, scenes: np.ndarray, epoch: int, fraction: float) -> RankBatch:
        own_parts = split_evenly(scenes, self.world_size * self.accumulate)[self.rank :: self.world_size]
        weights = [len(part) / len(scenes) for part in own_parts]
        filler = [int(scenes[-1])]  # the smallest scene, for a part that got none
        return RankBatch([part.tolist() or filler for part in own_parts], weights, epoch, fraction)

    def _group(self, scenes: np.ndarray, scenes_per_step: int, random: np.random.Generator) -> list[np.ndarray]:
        """Group scenes into steps of similar ones, each sorted from its largest down, in a random order."""
        unsorted_steps = np.array_split(scenes, math.ceil(len(scenes) / scenes_per_step))  # no tiny last step
        steps = []
        for start in range(0, len(unsorted_steps), _POOL_STEPS):
            pooled_steps = unsorted_steps[start : start + _POOL_STEPS]
            pool = np.concatenate(pooled_steps)
            largest_first = pool[np.argsort(-self.sizes[pool], kind="stable")]
            steps += np.array_split(largest_first, len(pooled_steps))
        return [steps[i] for i in random.permutation(len(steps))]


def split_evenly(scenes: np.ndarray, count: int) -> list[np.ndarray]:
    """Split scenes, sorted by size, into parts of similar cost. Three parts take them in the order 0 1 2 2 1 0 0."""
    turn = np.arange(len(scenes)) % (2 * count)
    part = np.minimum(turn, 2 * count - 1 - turn)
    return [scenes[part == number] for number in range(count)]


# --- Reading batches ---


def seed_everything(*keys: int) -> None:
    """Seed every global generator. Doing so at each step leaves them no state for a checkpoint to lose."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def random_state() -> bytes:
    """Return the state of the global generators, which changes whenever anything is drawn."""
    of_torch = [one.get_state().numpy() for one in (torch.default_generator, *torch.cuda.default_generators)]
    return pickle.dumps([random.getstate(), np.random.get_state(), of_torch])


def share_cores(ranks: Ranks, workers: int | None) -> int:
    """Divide this process's cores between its threads and its data workers. Returns the number of workers."""
    keep_freed_memory()
    cores = max(1, cpu_count() // ranks.local_size)
    cuda = ranks.device.type == "cuda"
    default = min(8, cores - 1) if cuda else cores // 8
    asked = os.environ.get("OMP_NUM_THREADS")
    if not asked or (asked == "1" and ranks.local_size > 1):  # the launcher sets that 1 whatever the machine
        torch.set_num_threads(1 if cuda else cores - default)
    return default if workers is None else workers


def spec_of(dataset: Any) -> Spec | None:
    """Return the `Spec` of a PyTorch data set, if it has one, or has a store that does."""
    candidates = (getattr(owner, "spec", None) for owner in (dataset, getattr(dataset, "store", None)))
    return next((spec for spec in candidates if isinstance(spec, Spec)), None)


def without_futures(dataset: Any) -> Any:
    """Copy a data set, with a store whose scenes end at the present. One that has no store is returned as it is."""
    if not isinstance(getattr(dataset, "store", None), Store):
        return dataset
    other = copy.copy(dataset)
    caches = {name: copy.copy(value) for name, value in vars(dataset).items() if isinstance(value, dict | list)}
    vars(other).update(caches, store=dataset.store.without_futures())
    return other


def example_batch(dataset: Any) -> Any:
    """Collate the first scene, to see what the batches are. No future is read, which a cache might keep."""
    dataset = without_futures(dataset)
    return dataset.collate_fn([dataset[0]])


def scene_store(dataset: Any) -> Store | None:
    """Return a data set's store, if its batches are a `Batch` of those scenes. Its forecasts can then be written."""
    store = getattr(dataset, "store", None)
    if not isinstance(store, Store):
        return None
    batch = example_batch(dataset)
    return store if isinstance(batch, Batch) and batch.ids[0] in store.column("id") else None


class Batches(Dataset[Any]):
    """One or more data sets end to end. Indexed by a `RankBatch`, it reads and collates those scenes."""

    host_builder: Callable[[Batch], Any] | None = None  # that of a network on a GPU, whose inputs join the batches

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

    def __getitem__(self, rank_batch: RankBatch) -> Any:
        try:
            return self.read(rank_batch, to_send=get_worker_info() is not None)
        except UserError as error:
            return error  # raised in a worker, it would come back buried in a traceback

    def read(self, rank_batch: RankBatch, to_send: bool = False) -> tuple[Any, ...]:
        """Return the `rank_batch` with a collated batch for each of its micro-batches."""
        to_send &= self.host_builder is None
        batches = [self._collated(part, rank_batch.epoch, to_send) for part in rank_batch.micro_batches]
        if self.host_builder:
            with as_on_a_gpu():
                batches = [batch.changed(inputs=self.host_builder(batch)) for batch in batches]
        return rank_batch, batches

    def feed(self, net: Any) -> None:
        """Have the batches bring the inputs of a network that trains on a GPU, if it can build them on the host."""
        if isinstance(net, Forecaster) and counts_as_a_gpu(torch.empty(0, device=net.device)):
            self.host_builder = net.host_builder()

    def _collated(self, indices: list[int], epoch: int, to_send: bool) -> Any:
        parts = np.searchsorted(self._starts, indices, "right") - 1
        datasets, within = [self.datasets[part] for part in parts], indices - self._starts[parts]
        if not self.thread_safe:
            samples = []
            for dataset, own_index, index in zip(datasets, within.tolist(), indices, strict=True):
                seed_everything(self.seed, epoch, index)
                samples.append(dataset[own_index])
            return self.datasets[0].collate_fn(samples)
        groups = []
        for dataset in {id(dataset): dataset for dataset in datasets}.values():
            is_its = np.array([one is dataset for one in datasets])
            draws = Draws([self.seed, epoch], np.array(indices)[is_its])
            groups.append(dataset.samples(dataset.store.read(within[is_its].tolist()), draws))
        return self.collate(*groups, to_send=to_send)

    def collate(self, *groups: Samples, to_send: bool) -> Any:
        """Collate samples. They stay in their stack, unless there are several or the `collate_fn` is a user's."""
        collate_fn = self.datasets[0].collate_fn
        samples = groups[0] if collate_fn is collate and len(groups) == 1 else list(itertools.chain(*groups))
        return collate(samples, to_send) if collate_fn is collate else collate_fn(samples)

    @contextmanager
    def stream(self, rank_batches: Iterable[RankBatch], device: torch.device, workers: int) -> Iterator[Iterator[Any]]:
        """Yield an iterator over what `read` gives for each `RankBatch`, read ahead and moved to the device."""
        source: Any = (self[rank_batch] for rank_batch in rank_batches)
        with ExitStack() as stack:
            if workers:
                source = stack.enter_context(from_workers(self, rank_batches, workers))
            if workers or self.thread_safe:
                source = stack.enter_context(CudaFetcher(source, device))
            else:
                source = (to_device(item, device) for item in source)
            yield map(_unless_refused, source)


def _unless_refused(item: Any) -> Any:
    if isinstance(item, UserError):
        raise item
    return item


# --- Worker processes. They outlive a request to stop, so that the trainer can finish its step and save ---


@contextmanager
def from_workers(dataset: Dataset[Any], keys: Iterable[Any], workers: int) -> Iterator[Iterator[Any]]:
    """Yield an iterator over `dataset[key]` for each key, in order, read by worker processes."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=partial(pack, blocks=deque(maxlen=_BLOCKS)),  # each worker gets a deque of its own
        prefetch_factor=_AHEAD,
        worker_init_fn=_set_up_worker,
        generator=torch.Generator(),  # so that starting workers draws nothing from the global one
    )
    with _stop_signals_held_back():
        items: Any = iter(loader)
    try:
        yield map(partial(unpack, blocks=deque(maxlen=_BLOCKS * workers)), items)
    except (RuntimeError, OSError) as error:  # PyTorch reports a worker's death wherever this process happens to be
        if all(worker.is_alive() for worker in items._workers):
            raise
        raise UserError(
            "a data worker was killed, most often for want of memory or of shared memory. Give fewer --workers, or "
            "--workers 0. In Docker, raise --shm-size."
        ) from error
    finally:
        items._shutdown_workers()
        for worker in items._workers:
            worker.kill()  # PyTorch ends one that is stuck with SIGTERM, which ours ignore


def _set_up_worker(_: int) -> None:
    """Make this worker ignore the stop signals, since a terminal or a scheduler may send them to every process."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    torch.multiprocessing.set_sharing_strategy("file_system")  # the trainer then needs no handshake for a block


@contextmanager
def _stop_signals_held_back() -> Iterator[None]:
    """Block the signals for now. A new process inherits this, until it has chosen to ignore them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# --- A batch travels from its worker in one block of shared memory, which is then filled again ---
# PyTorch would give each tensor a block of its own, and the trainer would have to map every one.


_AHEAD = 2  # batches that a worker may make before the trainer takes one
_BLOCKS = _AHEAD + 2  # that a worker fills in turn. By then the trainer has copied the oldest
_ALIGNMENT = 64  # bytes, as for any new tensor


class Parcel(NamedTuple):
    pickled: bytes  # everything but the tensors' values
    block: Tensor | np.ndarray  # those, as bytes: in shared memory, or if that is full, in a plain array
    spans: list[slice]  # where each one's lie in the block


class _Packer(pickle.Pickler):
    """Sends the bytes of a tensor to the `buffer_callback`. Nothing that is unpickled keeps a view of them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.__reduce__()  # with its bytes inside
        if not _is_plain_tensor(value):
            return NotImplemented
        content = value.contiguous().as_strided([value.numel()], [1]).view(torch.uint8).numpy()
        return _tensor_in, (pickle.PickleBuffer(content), value.dtype, tuple(value.shape))


def _tensor_in(content: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape).clone()


def pack(item: Any, blocks: deque[Tensor]) -> Parcel:
    """Put an item's tensors in the oldest of this worker's `blocks`, or in a new one if that is too small."""
    file, spans, size = io.BytesIO(), [], 0
    buffers: list[pickle.PickleBuffer] = []
    _Packer(file, protocol=5, buffer_callback=buffers.append).dump(item)
    for buffer in buffers:
        spans.append(slice(size, size + len(buffer.raw())))
        size = _ALIGNMENT * math.ceil(spans[-1].stop / _ALIGNMENT)
    if len(blocks) == blocks.maxlen and len(blocks[0]) >= size:
        blocks.append(block := blocks[0])
    else:
        room = max([size + size // 4 + _ALIGNMENT, *map(len, blocks)])
        block = torch.empty(room, dtype=torch.uint8)
        with suppress(RuntimeError):  # /dev/shm is full, as Docker's 64 MB soon are
            blocks.append(block.set_(torch.UntypedStorage._new_shared(room)))  # `share_memory_` would copy it there
    content = block.numpy()
    for buffer, span in zip(buffers, spans, strict=True):
        content[span] = buffer.raw()
    return Parcel(file.getvalue(), block[:size] if block.is_shared() else content[:size], spans)


def unpack(parcel: Parcel, blocks: deque[Any]) -> Any:
    """Copy an item out of its block. The latest `blocks` are kept, so that PyTorch need not map them again."""
    blocks.append(parcel.block)
    content = np.asarray(parcel.block)
    return pickle.loads(parcel.pickled, buffers=[content[span] for span in parcel.spans])


def _is_plain_tensor(value: Any) -> bool:
    """Whether a value can travel in the block. Any other is pickled whole."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    return value.is_cpu and value.numel() > 0 and not value.requires_grad
