"""The processes (ranks) of one job, and what they share. Without the launcher, there is just one."""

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
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from utils.devices import choose_device, chosen_kernels
from utils.errors import UserError

T = TypeVar("T")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_POLL_S = 0.02


@dataclass(frozen=True)
class Ranks:
    """This process's place in its job, with the ways to exchange values with the others."""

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
        """Add a tensor up over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group if tensor.device.type == "cpu" else None)
        return tensor

    def gather(self, item: T) -> list[T]:
        """Return every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.host_group)
        return items

    def collect(self, item: T) -> list[T]:
        """Return every rank's item on rank 0, and an empty list on the others."""
        items = [item] * self.size
        if self.size > 1:
            dist.gather_object(item, items if self.is_main else None, 0, group=self.host_group)
        return items if self.is_main else []

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result, or raises its `UserError`."""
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
        """Keep a value in the launcher's store, where it outlives a restart."""
        if self.store is not None:
            self.store.set(f"lanecast/{key}", value)

    def recall(self, key: str) -> str | None:
        """Return what this job remembered before the launcher restarted it, or None."""
        known = self.store is not None and self.store.check([f"lanecast/{key}"])
        return self.store.get(f"lanecast/{key}").decode() if known else None


@contextmanager
def join(device_name: str | None) -> Iterator[Ranks]:
    """Choose the device, and join the launcher's process group if there is one. The block has `chosen_kernels`.

    After an error the group is not closed in order: the other ranks must see the connection drop, or they would wait.
    """
    device = choose_device(device_name)
    is_launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    ranks = _meet(device) if is_launched else Ranks(device)
    with chosen_kernels():
        yield ranks
    if is_launched:
        dist.barrier(ranks.host_group)
        dist.destroy_process_group()


def _meet(device: torch.device) -> Ranks:
    __import__("torch._dynamo")  # loaded after the process group, it can abort the process at exit
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = _name_attempt(store, size) if rank == 0 else _learn_attempt(store, rank)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo")
    return Ranks(device, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), host_group, store)


def _name_attempt(store: Any, size: int) -> str:
    """On rank 0, give this attempt a new name, and tell it to each rank that asks.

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
    """Ask rank 0 for this attempt's name. The question is new, so no earlier attempt can have answered it."""
    question = uuid.uuid4().hex
    store.set(f"lanecast/question/{rank}", question)
    attempt = store.get(f"lanecast/answer/{question}").decode()
    store.set(f"lanecast/heard/{attempt}/{rank}", "")
    return attempt


class StopRequest:
    """Turns SIGTERM, SIGUSR1, Ctrl-C and the launcher's death into a flag, which the ranks act on at the same step."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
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
        """Return the signal that this rank has had, or 0."""
        return self._signal or (signal.SIGTERM if self._launcher not in (None, os.getppid()) else 0)

    def anywhere(self) -> int:
        """Return the signal that any rank has had, or 0. All ranks must call this together."""
        number = torch.tensor(int(self.here()))
        if self._ranks.size > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX, self._ranks.host_group)
        return int(number)


# --- Batch norm over all ranks. PyTorch's own refuses CPU tensors ---


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(gradient, ctx.group), None


class CpuSyncBatchNorm(_BatchNorm):
    """Batch norm with the statistics of all ranks. It is no `nn.SyncBatchNorm`, which DDP refuses on a CPU."""

    process_group: Any

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"batch norm needs at least 2 dimensions, not {x.ndim}")

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not dist.is_initialized():
            return super().forward(x)
        values = x.movedim(1, -1).double()  # in float64, the variance survives the subtraction below
        flat = values.flatten(0, -2)
        local = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
        total, squares, count = _SumOverRanks.apply(local, self.process_group)
        mean = total / count.clamp_min(1)
        variance = (squares / count.clamp_min(1) - mean.square()).clamp_min(0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                self.num_batches_tracked += 1
                weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.float(), weight)
                self.running_var.lerp_((variance * count / (count - 1).clamp_min(1)).float(), weight)
        values = (values - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            values = values * self.weight + self.bias
        return values.to(x.dtype).movedim(-1, 1)


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """Replace each batch norm by one that takes its statistics over all ranks."""
    if not any(isinstance(module, _BatchNorm) for module in model.modules()):
        return model
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if device.type == "cpu":
        group = dist.new_group()  # its own, so that its exchanges cannot interleave with DDP's
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.process_group, module.__class__ = group, CpuSyncBatchNorm  # type: ignore[assignment]
    return model
