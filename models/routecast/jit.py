"""Compiling Routecast's loops with Numba, calling them on tensors, and the arithmetic that they share.

On a CPU the tensor forms spend their time on operator calls and padding. A GPU, a gradient and ONNX need them still.
"""

import inspect
import os
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from models.layers import LEAST_LOGIT
from utils.devices import counts_as_a_gpu
from utils.geometry import LEAST_DIRECTION

Function = TypeVar("Function", bound=Callable[..., Any])

_are_loops_allowed = os.environ.get("LANECAST_TENSOR_FORMS") != "1"  # for trying out a change to a tensor form


def can_loop(*tensors: Tensor) -> bool:
    """Whether the loops can take these tensors: float32 on a CPU, with no gradient wanted."""
    first = tensors[0]
    is_on_a_cpu = first.is_cpu and not counts_as_a_gpu(first)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _are_loops_allowed and is_on_a_cpu and first.dtype == torch.float32 and not needs_gradient


@contextmanager
def without_loops() -> Iterator[None]:
    """Make a CPU take the tensor forms."""
    global _are_loops_allowed
    before, _are_loops_allowed = _are_loops_allowed, False
    try:
        yield
    finally:
        _are_loops_allowed = before


def compiled(function: Function) -> Function:
    """Compile a function at its first call. An index out of range raises an error, as it does in Python."""
    return _with_numba(function, boundscheck=True)


def vectorised(function: Function) -> Function:
    """Compile loops that a processor can run on several points at once. Their indices are not checked."""
    return _with_numba(function, boundscheck=False, fastmath={"reassoc", "contract", "nsz"})  # sums in any order


def on_tensors(fill: Callable[..., None]) -> Callable[[list[Tensor], list[Tensor]], None]:
    """Wrap `fill`, which takes its inputs and then its outputs as arrays, to take a list of each as tensors."""

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        fill(*(values.detach().contiguous().numpy() for values in inputs), *(values.numpy() for values in outputs))

    # As an operator, it can be a step of a graph under --compile.
    schema = "(Tensor[] inputs, Tensor(a!)[] outputs) -> ()"
    operator = torch.library.custom_op(f"lanecast::{fill.__name__}", run, mutates_args=["outputs"], schema=schema)
    return lambda inputs, outputs: (operator if torch.compiler.is_compiling() else run)(inputs, outputs)


def _with_numba(function: Function, **options: Any) -> Function:
    # Numba keeps the machine code on disk under this name. By itself it would notice an edit only in the same file.
    function.__qualname__ += f"_{_checksum(function):08x}"
    options |= {"nogil": True, "forceinline": True, "error_model": "numpy"}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher._cache = _Cache(function)  # as `cache=True` sets it
    return dispatcher


class _Cache(FunctionCache):
    """Numba's cache on disk. If it is full or damaged, that costs a compilation, and stops nothing."""

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # a pickle that was cut short may raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*args)


def _checksum(function: Callable[..., Any]) -> int:
    """Return a checksum of the function's file, and of the constants and compiled functions that it imports."""
    facts = [Path(inspect.getfile(function)).read_text("utf-8"), Path(__file__).read_text("utf-8")]
    for value in function.__globals__.values():
        if isinstance(value, Number):
            facts.append(repr(value))
        elif numba.extending.is_jitted(value):
            facts.append(value.py_func.__qualname__)
    return zlib.crc32(" ".join(facts).encode())


# --- Arithmetic. A point of the plane is the complex number x + iy, so that points add and scale ---


ZERO, ONE = np.float32(0), np.float32(1)  # a plain number would turn a sum into float64
_SQUARINGS = 6
_SHRINK = np.float32(0.5**_SQUARINGS)
_LEAST_LOGIT = np.float32(LEAST_LOGIT)
_HALF, _THIRD, _QUARTER = (np.float32(1 / number) for number in (2, 3, 4))


def as_points(xy: np.ndarray) -> np.ndarray:
    """View [..., 2] of float32 as [...] of complex numbers, in the same memory."""
    return xy.view(np.complex64)[..., 0]


@compiled
def length(vector: complex) -> float:
    return np.sqrt(vector.real * vector.real + vector.imag * vector.imag)


@compiled
def unit(vector: complex) -> complex:
    """Scale a vector to a length of 1. One of no length stays zero."""
    return vector * (1 / max(length(vector), LEAST_DIRECTION))


@compiled
def along_and_left(vector: complex, direction: complex) -> tuple[float, float]:
    """Split a vector into its parts along a direction and to its left."""
    turned = vector * direction.conjugate()
    return turned.real, turned.imag


@compiled
def dot(a: complex, b: complex) -> float:
    return a.real * b.real + a.imag * b.imag


@vectorised
def soft_weight(logit: np.float32) -> np.float32:
    """Compute `exp` of a logit up to 0, within 1e-5. The library's own would take one number at a time.

    It is exp(x / 64), from the first terms of its series, squared six times.
    """
    x = max(logit, _LEAST_LOGIT) * _SHRINK
    power = ONE + x * (ONE + x * _HALF * (ONE + x * _THIRD * (ONE + x * _QUARTER)))
    for _ in range(_SQUARINGS):
        power *= power
    return power
