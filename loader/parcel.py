"""A batch on its way from a worker, with all its tensors in one block of shared memory.

PyTorch would give each tensor a block of its own, and the trainer would open a connection for every one.
"""

import io
import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loader.shared_blocks import Ticket, TrainerBlocks, WorkerBlocks

_ALIGNMENT = 64  # bytes, as for any new tensor


class Parcel(NamedTuple):
    pickled: bytes  # everything but the tensors' values
    ticket: Ticket  # for those


class _Slot(NamedTuple):
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, block: Any) -> Tensor:
        """A tensor with a storage of its own, so that none is tied to another when it is changed or saved."""
        values = torch.frombuffer(block, dtype=self.dtype, count=math.prod(self.shape), offset=self.start)
        return values.view(self.shape)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.size = 0
        self.tensors: list[tuple[_Slot, Tensor]] = []

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not _is_plain_tensor(value):
            return None
        slot = _Slot(self.size, value.dtype, tuple(value.shape))
        self.tensors.append((slot, value))
        self.size += _ALIGNMENT * math.ceil(value.nbytes / _ALIGNMENT)
        return tuple(slot)


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, block: np.ndarray) -> None:
        super().__init__(io.BytesIO(pickled))
        self._block = block

    def persistent_load(self, slot: tuple[Any, ...]) -> Tensor:
        return _Slot(*slot).within(self._block)


def pack(blocks: WorkerBlocks, item: Any) -> Parcel:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(item)
    block, ticket = blocks.take(packer.size)
    for slot, tensor in packer.tensors:
        slot.within(block).copy_(tensor)
    return Parcel(file.getvalue(), ticket)


def unpack(blocks: TrainerBlocks, parcel: Parcel) -> Any:
    return _Unpacker(parcel.pickled, blocks.redeem(parcel.ticket)).load()


def _is_plain_tensor(value: Any) -> bool:
    """Any other tensor is pickled whole."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    return value.is_cpu and value.numel() > 0 and not value.requires_grad
