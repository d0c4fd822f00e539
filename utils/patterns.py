"""Choosing a network's tensors by their names, as in `encoder.*`."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from utils.errors import UserError, nearest


def matches(name: str, pattern: str) -> bool:
    """`*` stands for any text, dots included. A pattern that fits a part of the network fits all that it holds."""
    return any(fnmatchcase(owner, pattern) for owner in _with_owners(name))


def matching_parameters(model: nn.Module, pattern: str, given_by: str) -> list[nn.Parameter]:
    """A pattern that fits nothing is refused. A parameter that two layers share is found by either name."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [parameter for name, parameter in named.items() if matches(name, pattern)]
    if not found:
        advice = _advice(pattern, named)
        raise UserError(f"{given_by} is {pattern!r}, which fits no parameter of {type(model).__name__}. {advice}")
    return list(dict.fromkeys(found))


def _with_owners(name: str) -> Iterator[str]:
    """For `a.b.c`, that is `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _advice(pattern: str, names: Iterable[str]) -> str:
    stem = pattern.strip("*.")
    as_deep = {owner for name in names for owner in _with_owners(name) if owner.count(".") <= stem.count(".")}
    return nearest(stem, as_deep)
