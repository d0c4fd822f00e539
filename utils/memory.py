"""Running out of memory, told by the scenes that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from utils.errors import UserError, some

_CPU_MESSAGES = ("can't allocate memory", "not enough memory", "bad_alloc")  # PyTorch has no type for these


class OutOfMemory(UserError, torch.OutOfMemoryError):
    """A program that catches PyTorch's error, to try a smaller batch, catches this too."""


@contextmanager
def naming_scenes(batch: Any) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        is_memory |= any(message in str(error) for message in _CPU_MESSAGES)
        if not is_memory or isinstance(error, OutOfMemory) or not hasattr(batch, "ids"):
            raise
        raise OutOfMemory(
            f"out of memory on scenes {some(batch.ids)}. Lower the batch size, or give a very large scene fewer "
            f"agents and lanes. The cause was: {error}"
        ) from error
