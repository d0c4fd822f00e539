"""Compiling loops with Numba, calling them on tensors, and deciding when to."""

import inspect
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from pathlib import Path
from typing import Any, TypeVar

import numba
import torch
from torch import Tensor

from utils.devices import counts_as_a_gpu

Function = TypeVar("Function", bound=Callable[..., Any])

_are_loops_allowed = os.environ.get("LANECAST_TENSOR_FORMS") != "1"  # for trying out a change to a tensor form


def can_loop(*tensors: Tensor) -> bool:
    """Loops take float32 on a CPU, and give no gradient."""
    first = tensors[0]
    is_on_a_cpu = first.is_cpu and not counts_as_a_gpu(first)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _are_loops_allowed and is_on_a_cpu and first.dtype == torch.float32 and not needs_gradient


@contextmanager
def without_loops() -> Iterator[None]:
    """Makes a CPU take the tensor forms."""
    global _are_loops_allowed
    before, _are_loops_allowed = _are_loops_allowed, False
    try:
        yield
    finally:
        _are_loops_allowed = before


def compiled(function: Function) -> Function:
    """To machine code, at the first call. An index out of range raises an error, as it does in Python."""
    return _with_numba(function, boundscheck=True)


def vectorised(function: Function) -> Function:
    """Likewise, for loops that a processor can run on several points at once. Their indices are not checked."""
    return _with_numba(function, boundscheck=False, fastmath={"reassoc", "contract", "nsz"})  # sums in any order


def on_tensors(fill: Callable[..., None]) -> Callable[[list[Tensor], list[Tensor]], None]:
    """`fill` takes its inputs and then its outputs, as arrays. The result takes a list of each, as tensors."""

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
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return numba.njit(**options)(function)


def _checksum(function: Callable[..., Any]) -> int:
    """Of the function's file, and of the constants and the compiled functions that the file imports."""
    facts = [Path(inspect.getfile(function)).read_text("utf-8"), Path(__file__).read_text("utf-8")]
    for value in function.__globals__.values():
        if isinstance(value, Number):
            facts.append(repr(value))
        elif numba.extending.is_jitted(value):
            facts.append(value.py_func.__qualname__)
    return zlib.crc32(" ".join(facts).encode())
