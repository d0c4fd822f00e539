"""Arithmetic for the loops. A point of the plane is the complex number x + iy, so that points add and scale."""

import numpy as np

from models.routecast.loops.compiler import compiled, vectorised
from models.routecast.quick_maths import LEAST_LOGIT
from utils.geometry import LEAST_DIRECTION

ZERO, ONE = np.float32(0), np.float32(1)  # a plain number would turn a sum into float64
_SQUARINGS = 6
_SHRINK = np.float32(0.5**_SQUARINGS)
_LEAST_LOGIT = np.float32(LEAST_LOGIT)
_HALF, _THIRD, _QUARTER = (np.float32(1 / number) for number in (2, 3, 4))


def as_points(xy: np.ndarray) -> np.ndarray:
    """[..., 2] of float32 -> [...] of complex numbers, in the same memory."""
    return xy.view(np.complex64)[..., 0]


@compiled
def length(vector: complex) -> float:
    return np.sqrt(vector.real * vector.real + vector.imag * vector.imag)


@compiled
def unit(vector: complex) -> complex:
    """A vector of no length stays zero."""
    return vector * (1 / max(length(vector), LEAST_DIRECTION))


@compiled
def along_and_left(vector: complex, course: complex) -> tuple[float, float]:
    """A vector's parts along a direction and to its left."""
    turned = vector * course.conjugate()
    return turned.real, turned.imag


@compiled
def dot(a: complex, b: complex) -> float:
    return a.real * b.real + a.imag * b.imag


@vectorised
def soft_weight(logit: np.float32) -> np.float32:
    """`exp` of a logit up to 0, within 1e-5. The library's own would take one number at a time.

    It is exp(x / 64), from the first terms of its series, squared six times.
    """
    x = max(logit, _LEAST_LOGIT) * _SHRINK
    power = ONE + x * (ONE + x * _HALF * (ONE + x * _THIRD * (ONE + x * _QUARTER)))
    for _ in range(_SQUARINGS):
        power *= power
    return power
