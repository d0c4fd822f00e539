"""The processes of one job. Started without the launcher, the job is one process and nothing is exchanged."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from utils.devices import choose_device, without_tf32
from utils.errors import UserError

T = TypeVar("T")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_POLL_S = 0.02


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    host_group: Any = None  # Gloo, so that agreeing never waits for a GPU
    store: Any = None  # the launcher's, which outlives a restart

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.device.type == "cpu" else None)
        return tensor

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.host_group)
        return items

    def collect(self, item: T) -> list[T]:
        """Every rank's item, on rank 0 alone."""
        items = [item] * self.size
        if self.size > 1:
            dist.gather_object(item, items if self.is_main else None, 0, group=self.host_group)
        return items if self.is_main else []

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its refusal."""
        box: list[Any] = [None]
        if self.is_main:
            try:
                box[0] = work()
            except UserError as error:
                box[0] = error
        if self.size > 1:
            dist.broadcast_object_list(box, 0, group=self.host_group)
        if isinstance(box[0], UserError):
            raise box[0]
        return box[0]

    def remember(self, key: str, value: str) -> None:
        if self.store is not None:
            self.store.set(f"lanecast/{key}", value)

    def recall(self, key: str) -> str | None:
        """What this job remembered before the launcher restarted it."""
        known = self.store is not None and self.store.check([f"lanecast/{key}"])
        return self.store.get(f"lanecast/{key}").decode() if known else None


@contextmanager
def join(device_name: str | None) -> Iterator[World]:
    """After an error there is no farewell: the others would never come, and must see the connection drop."""
    device = choose_device(device_name)
    is_launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    world = _meet(device) if is_launched else World(device)
    with without_tf32():
        yield world
    if is_launched:
        dist.barrier(world.host_group)
        dist.destroy_process_group()


def _meet(device: torch.device) -> World:
    __import__("torch._dynamo")  # loaded after the process group, it can abort the process at exit
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = _name_attempt(store, size) if rank == 0 else _learn_attempt(store, rank)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo")
    return World(device, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), host_group, store)


def _name_attempt(store: Any, size: int) -> str:
    """Rank 0 names this attempt, and tells each rank that asks.

    After a restart the launcher's store still holds the addresses of the dead, so each attempt needs keys of its own.
    The count of restarts cannot name them: a launcher counts only the failures on its own node.
    """
    attempt = uuid.uuid4().hex
    deadline = time.monotonic() + store.timeout.total_seconds()
    for rank in range(1, size):
        while not store.check([f"lanecast/heard/{attempt}/{rank}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} did not join the job")
            question = store.get(f"lanecast/question/{rank}").decode()  # a dead rank's, until the new one asks
            store.set(f"lanecast/answer/{question}", attempt)
            time.sleep(_POLL_S)
    return attempt


def _learn_attempt(store: Any, rank: int) -> str:
    """The question is new, so its answer cannot be left over from an earlier attempt."""
    question = uuid.uuid4().hex
    store.set(f"lanecast/question/{rank}", question)
    attempt = store.get(f"lanecast/answer/{question}").decode()
    store.set(f"lanecast/heard/{attempt}/{rank}", "")
    return attempt


class StopRequest:
    """Turns SIGTERM, SIGUSR1, Ctrl-C and the launcher's death into a flag, which the ranks act on at the same step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._signal = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait for the checkpoint
            raise KeyboardInterrupt
        self._signal = number

    def here(self) -> int:
        """The signal that this rank has had, or 0."""
        return self._signal or (signal.SIGTERM if self._launcher not in (None, os.getppid()) else 0)

    def anywhere(self) -> int:
        """The same for any rank. All must ask together."""
        number = torch.tensor(int(self.here()))
        if self._world.size > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX, self._world.host_group)
        return int(number)
