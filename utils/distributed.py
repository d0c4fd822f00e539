"""The processes of one job. Started without the launcher, the job is one process and nothing is exchanged."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from utils.errors import UserError

T = TypeVar("T")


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


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"--device {name}: give cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) + (device.index or 0)
    if index >= torch.cuda.device_count():
        raise UserError(f"GPU {index} is asked for, but PyTorch sees {torch.cuda.device_count()}. Use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join(device_name: str | None) -> Iterator[World]:
    """After an error there is no farewell: the others would never come, and must see the connection drop."""
    device = choose_device(device_name)
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        yield World(device)
        return
    __import__("torch._dynamo")  # loaded after the process group, it can abort the process at exit
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)  # no stale addresses
    cuda = device.type == "cuda"
    dist.init_process_group("nccl" if cuda else "gloo", store=attempt, rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo")
    yield World(device, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), host_group, store)
    dist.barrier(host_group)
    dist.destroy_process_group()


class StopRequest:
    """Turns SIGTERM, SIGUSR1, Ctrl-C and the launcher's death into a flag, which the ranks act on at the same step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._signal = 0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGINT", "SIGUSR1"):
                if number := getattr(signal, name, None):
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
