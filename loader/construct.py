"""Swapping PyTorch's tensor constructors, so that any network can be built without allocating it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import torch

Swap = tuple[Callable[..., Any], Callable[..., Any]]

_NORMAL_FACTORY = [
    *("arange", "full", "empty", "linspace", "logspace", "ones"),
    *("rand", "randn", "randint", "randperm", "zeros", "tensor"),
]
_NO_META_FACTORY = ["eye"]
_LEGACY_TENSOR_CONSTRUCTOR = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "ShortTensor": torch.int16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "BoolTensor": torch.bool,
}


class ConstructorManager:
    """Swaps functions of the `torch` module. There is one such module, so the state is the class's."""

    overwrites: dict[str, Swap] = {}
    changed = False

    @staticmethod
    def apply(overwrites: Mapping[str, Swap]) -> None:
        """Install `{name: (new, old)}` in place of any earlier set."""
        overwrites = dict(overwrites)
        for name, (new, old) in ConstructorManager.overwrites.items():
            if name in overwrites and overwrites[name][1] is new:  # the caller took our stand-in for the original
                overwrites[name] = overwrites[name][0], old
        ConstructorManager.clear()
        ConstructorManager.overwrites.update(overwrites)
        ConstructorManager.redo()

    @staticmethod
    def undo() -> None:
        ConstructorManager._switch(False, "nothing is applied")

    @staticmethod
    def redo() -> None:
        ConstructorManager._switch(True, "the constructors are already swapped")

    @staticmethod
    def _switch(on: bool, complaint: str) -> None:
        if ConstructorManager.changed == on:
            raise RuntimeError(complaint)
        for name, (new, old) in ConstructorManager.overwrites.items():
            setattr(torch, name, new if on else old)
        ConstructorManager.changed = on

    @staticmethod
    @contextmanager
    def disable() -> Iterator[None]:
        was_on = ConstructorManager.changed
        if was_on:
            ConstructorManager.undo()
        try:
            yield
        finally:
            if was_on and not ConstructorManager.changed:
                ConstructorManager.redo()

    @staticmethod
    def clear() -> None:
        if ConstructorManager.changed:
            ConstructorManager.undo()
        ConstructorManager.overwrites.clear()


def _on_meta(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return factory(*args, **kwargs | {"device": "meta"})


def _eye(n: int, m: int | None = None, **kwargs: Any) -> torch.Tensor:
    return torch.empty(n, n if m is None else m, **kwargs)


def _legacy(dtype: torch.dtype, *args: Any, **_: Any) -> torch.Tensor:
    """Stand in for `FloatTensor` and its kin, which take either sizes, as in `(2, 3)`, or values, as in `[2, 3]`."""
    if all(isinstance(arg, Integral) for arg in args):
        return torch.empty(args or (0,), dtype=dtype)
    return torch.empty(args[0] if isinstance(args[0], torch.Size) else torch.as_tensor(args[0]).shape, dtype=dtype)


@contextmanager
def without_storage() -> Iterator[None]:
    """Make new tensors have shapes and no values. Never train such a model: its buffers hold nothing."""
    __import__("torch._dynamo")  # meta kernels load it, and it must record the real constructors
    swaps: dict[str, Any] = {name: partial(_on_meta, getattr(torch, name)) for name in _NORMAL_FACTORY}
    swaps |= dict.fromkeys(_NO_META_FACTORY, _eye)
    swaps |= {name: partial(_legacy, dtype) for name, dtype in _LEGACY_TENSOR_CONSTRUCTOR.items()}
    with torch.device("meta"):
        torch.zeros(0)  # the mode lists the constructors at its first use
        ConstructorManager.apply({name: (new, getattr(torch, name)) for name, new in swaps.items()})
        try:
            yield
        finally:
            ConstructorManager.clear()
