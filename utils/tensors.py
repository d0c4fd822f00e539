"""Operations on nested data, such as a batch. Containers keep their types; strings, bytes and None are left alone."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def map_leaves(
    function: Callable[[Any], Any],
    item: Any,
    ignore_keys: Collection[Any] = (),
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Apply `function` to every leaf. PyTorch's pytree would need each dataclass and dict subclass registered."""

    def visit(node: Any) -> Any:
        if node is None or isinstance(node, str | bytes):
            return node
        if isinstance(node, Tensor) or (is_leaf and is_leaf(node)):
            return function(node)
        if isinstance(node, MutableMapping):
            mapping = copy.copy(node)
            for key, value in node.items():
                mapping[key] = value if key in ignore_keys else visit(value)
            return mapping
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            pairs = zip(node._fields, node, strict=True)
            return type(node)(*(value if key in ignore_keys else visit(value) for key, value in pairs))
        if type(node) is tuple and set(map(type, node)) == {str}:  # such as a scene's track ids, which are many
            return node
        if isinstance(node, list | tuple):
            return type(node)([visit(value) for value in node])
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            record = copy.copy(node)
            for field in dataclasses.fields(node):
                if field.name not in ignore_keys:
                    object.__setattr__(record, field.name, visit(getattr(node, field.name)))
            return record
        return function(node)

    return visit(item)


def map_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, item)


def to_device(item: Any, device: torch.device | str | int, ignore_keys: Collection[Any] = ()) -> Any:
    """Move tensors and modules; numbers and arrays stay."""
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor | nn.Module) else leaf, item, ignore_keys)


def to_dtype(item: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype), item)


def _is_numbers(node: Any) -> bool:
    """Whether it is a list of numbers, or a rectangular nest of such lists."""
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(value, Number | np.bool_) for value in node):
        return True
    return all(_is_numbers(row) for row in node) and len({np.shape(row) for row in node}) == 1


def to_tensor(
    item: Any, dtype: torch.dtype | None = None, ignore_keys: Collection[Any] = (), transform_scalar: bool = True
) -> Any:
    """Convert arrays and lists of numbers to tensors, and lone numbers too if `transform_scalar`. A bool stays."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if dtype is None else leaf.to(dtype)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            shareable = leaf.flags.writeable and leaf.flags.c_contiguous
            return torch.as_tensor(leaf if shareable else leaf.copy(), dtype=dtype)
        if isinstance(leaf, list) or (transform_scalar and isinstance(leaf, Number) and not isinstance(leaf, bool)):
            return torch.as_tensor(np.array(leaf), dtype=dtype)  # through NumPy, since a Python float is a float64
        return leaf

    return map_leaves(convert, item, ignore_keys, _is_numbers)


def to_ndarray(item: Any, dtype: Any = None) -> Any:
    """Convert tensors and lists of numbers to arrays. NumPy has no bfloat16, so that becomes float32."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        elif isinstance(leaf, bool) or not isinstance(leaf, np.ndarray | list | Number):
            return leaf
        return np.asarray(leaf, dtype)

    return map_leaves(convert, item, is_leaf=_is_numbers)


def to_list(item: Any) -> Any:
    return map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, Tensor | np.ndarray | np.generic) else leaf, item)


def tensor_to_list(item: Any) -> Any:
    return map_tensors(Tensor.tolist, item)


def same_shape(items: Sequence[Any]) -> bool:
    return len({tuple(item.shape) for item in items}) <= 1


def get_tensor_data(item: Any) -> Any:
    """Replace every tensor by a detached copy."""
    return map_tensors(lambda tensor: tensor.detach().clone(), item)


class LogDict(dict):
    """A dict that stores tensors as Python values, however they are put in."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.update(*args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, tensor_to_list(value))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(key, tensor_to_list(default))

    def copy(self) -> "LogDict":
        return LogDict(self)

    def __ior__(self, other: Iterable) -> "LogDict":  # type: ignore[override,misc]
        self.update(other)
        return self

    def __or__(self, other: dict) -> "LogDict":  # type: ignore[override]
        return LogDict(super().__or__(other))


def build_log_buffer() -> LogDict:
    return LogDict()
