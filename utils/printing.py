"""Short descriptions of records that hold large arrays, for a notebook or a debugger."""

import textwrap
from collections.abc import Mapping
from typing import Any

_WIDTH = 110
_NO_BREAK = "\0"  # stands for a space at which a line must not end


def shapes(values: Mapping[str, Any]) -> str:
    """Each name with its array's shape, as in `xy [3, 50, 2], valid [3, 50]`. A value of None is passed over."""
    return ", ".join(_entries(values))


def by_shapes(record: Any) -> str:
    """A `__repr__` for a dataclass of arrays."""
    entries = [entry.replace(" ", _NO_BREAK) for entry in _entries(vars(record))]
    text = f"{type(record).__name__}({', '.join(entries)})"
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ").replace(_NO_BREAK, " ")


def described(record: Any, heading: str, lines: list[str]) -> str:
    """The record's class and a heading, and under them the lines that are not empty."""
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
