"""Blocks of shared memory that a worker fills and the trainer empties, again and again.

To receive a new block, the trainer must open a connection to the worker, which costs more than copying a batch.
"""

import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_HEADER = 64  # bytes. The first says whether the block is free, and the others keep its contents aligned
_FREE, _TAKEN = 0, 1
_ROOM_TO_GROW = 1.25


class Ticket(NamedTuple):
    """Where the trainer finds some bytes."""

    worker: int  # its process id
    number: int  # of the block
    size: int
    new_block: Tensor | None  # which the trainer has not seen yet


class WorkerBlocks:
    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}

    def take(self, size: int) -> tuple[np.ndarray, Ticket]:
        """So many bytes to fill. They stay untouched until the trainer has redeemed the ticket."""
        free = (number for number, block in self._blocks.items() if block[0] == _FREE)
        number = next(free, len(self._blocks))
        new_block = None
        if number not in self._blocks or len(self._blocks[number]) < _HEADER + size:
            new_block = torch.empty(_HEADER + int(_ROOM_TO_GROW * size), dtype=torch.uint8).share_memory_()
            self._blocks[number] = new_block.numpy()
        self._blocks[number][0] = _TAKEN
        return self._blocks[number][_HEADER : _HEADER + size], Ticket(os.getpid(), number, size, new_block)


class TrainerBlocks:
    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], np.ndarray] = {}

    def redeem(self, ticket: Ticket) -> np.ndarray:
        """A copy of the bytes, since the worker may then fill their block again."""
        if ticket.new_block is not None:
            self._blocks[ticket.worker, ticket.number] = ticket.new_block.numpy()
        block = self._blocks[ticket.worker, ticket.number]
        copy = torch.empty(ticket.size, dtype=torch.uint8).numpy()  # aligned as a tensor is, which NumPy's own is not
        copy[:] = block[_HEADER : _HEADER + ticket.size]
        block[0] = _FREE
        return copy
