"""Running out of memory, told by the scenes or the keys that caused it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from utils.errors import UserError, some

_CPU_MESSAGES = ("can't allocate memory", "not enough memory", "bad_alloc")  # PyTorch has no type for these


class OutOfMemory(UserError, torch.OutOfMemoryError):
    """A program that catches PyTorch's error, to try a smaller batch, catches this too."""


@contextmanager
def explaining_memory(explanation: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        is_memory |= any(message in str(error) for message in _CPU_MESSAGES)
        if not is_memory or isinstance(error, OutOfMemory):
            raise
        raise OutOfMemory(f"out of memory {explanation()} The cause was: {error}") from error


def naming_scenes(batch: Any) -> AbstractContextManager[None]:
    if not hasattr(batch, "ids"):
        return nullcontext()
    advice = "Lower the batch size, or give a very large scene fewer agents and lanes."
    return explaining_memory(lambda: f"on scenes {some(batch.ids)}. {advice}")


def naming_sizes(cfg: dict[str, Any]) -> AbstractContextManager[None]:
    """While a network is built from its section of the config."""
    sizes = ", ".join(f"net.{key}={value}" for key, value in cfg.items() if type(value) is int)
    return explaining_memory(lambda: f"in building the network, with {sizes}.")
