"""Helpers for arrays and tensors alike. Preprocessing uses them, so importing this does not load PyTorch."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np


def last_seen(valid: Any) -> Any:
    """Return the index of the last True along the last axis, or 0 without one: [..., steps] -> [...]."""
    if isinstance(valid, np.ndarray):
        return (valid * np.arange(valid.shape[-1])).max(-1)
    import torch

    return (valid * torch.arange(valid.shape[-1], device=valid.device)).amax(-1)


def numbered(names: Iterable[str], known: Sequence[str]) -> np.ndarray:
    """Return each name's place among the known ones. Any other name gets `len(known)`."""
    place = {name: number for number, name in enumerate(known)}
    return np.array([place.get(name, len(known)) for name in names], np.int64)


# --- Short descriptions of records that hold large arrays, for a notebook or a debugger ---


_WIDTH = 110
_NO_BREAK = "\0"  # stands for a space at which a line must not end


def shapes(values: Mapping[str, Any]) -> str:
    """List each name with its array's shape, as in `xy [3, 50, 2], valid [3, 50]`. None is passed over."""
    return ", ".join(_entries(values))


def by_shapes(record: Any) -> str:
    """Describe a dataclass of arrays by their shapes. It serves as a `__repr__`."""
    entries = [entry.replace(" ", _NO_BREAK) for entry in _entries(vars(record))]
    text = f"{type(record).__name__}({', '.join(entries)})"
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ").replace(_NO_BREAK, " ")


def described(record: Any, heading: str, lines: list[str]) -> str:
    """Format the record's class and a heading, and under them the lines that are not empty."""
    return "\n  ".join([f"{type(record).__name__} {heading}", *filter(None, lines)])


def _entries(values: Mapping[str, Any]) -> list[str]:
    entries = []
    for name, value in values.items():
        if hasattr(value, "shape"):
            entries.append(f"{name} {list(value.shape)}")
        elif isinstance(value, int | float):
            entries.append(f"{name}={value}")
        elif value is not None:
            entries.append(f"{name} ({type(value).__name__})")
    return entries
