"""Plane geometry on tensors. A direction is a unit vector, not an angle."""

import math

import torch
from torch import Tensor

from utils.moved import moved_names

__getattr__ = moved_names(__name__)


def length(vector: Tensor) -> Tensor:
    """[..., 2] -> [...], with a finite gradient at zero."""
    x, y = vector.unbind(-1)
    return (x * x + y * y).clamp_min(1e-24).sqrt()


def unit(vector: Tensor) -> Tensor:
    """[..., 2]; a vector of no length stays zero."""
    return vector / length(vector).clamp_min(1e-6)[..., None]


def direction(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def frame_of(heading: Tensor) -> Tensor:
    """[..., 2] -> [..., 2, 2]. `xy @ frame` is in the frame headed that way, and `local @ frame.mT` is back."""
    x, y = heading.unbind(-1)
    return torch.stack([x, -y, y, x], -1).unflatten(-1, (2, 2))


def at_step(values: Tensor, step: Tensor) -> Tensor:
    """[..., steps, channels], [...] -> [..., channels]."""
    return values.gather(-2, step[..., None, None].expand(*step.shape, 1, values.shape[-1])).squeeze(-2)


def bernstein(order: int, t: Tensor) -> Tensor:
    """The weights of a Bézier curve's control points: [times] -> [times, order + 1]."""
    return torch.stack([math.comb(order, i) * t**i * (1 - t) ** (order - i) for i in range(order + 1)], -1)
