"""Plane geometry on tensors: vectors, frames, curves and clusters. A direction is a unit vector, not an angle."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from utils.devices import prefers_few_calls

_GOLDEN_ANGLE = math.pi * (3 - 5**0.5)
_LEAST_LENGTH = 1e-12
LEAST_DIRECTION = 1e-6  # a shorter vector is not stretched to a length of 1


def stack_last(parts: Sequence[Tensor]) -> Tensor:
    """Stack along a new last axis, with each part in one piece of memory, which is far quicker on a CPU."""
    return torch.stack(list(parts)).movedim(0, -1)


def length(vector: Tensor, least: float = _LEAST_LENGTH) -> Tensor:
    """Return the length of vectors, [..., 2] -> [...], with a finite gradient at zero."""
    if prefers_few_calls(vector):  # a CPU is slow to sum over an axis of 2
        return torch.linalg.vector_norm(vector, dim=-1).clamp_min(least)
    x, y = vector.unbind(-1)
    return (x * x + y * y).clamp_min(least**2).sqrt()


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product: [..., 2], [..., 2] -> [...]."""
    if prefers_few_calls(a):
        return (a * b).sum(-1)
    (a_x, a_y), (b_x, b_y) = a.unbind(-1), b.unbind(-1)
    return torch.addcmul(a_x * b_x, a_y, b_y)


def unit(vector: Tensor) -> Tensor:
    """Scale vectors, [..., 2], to a length of 1. A vector of no length stays zero."""
    return vector / length(vector, LEAST_DIRECTION)[..., None]


def direction_of(angle: Tensor) -> Tensor:
    """Turn angles into unit vectors: [...] -> [..., 2]."""
    return torch.stack([angle.cos(), angle.sin()], -1)


def frame_of(heading: Tensor) -> Tensor:
    """Return the rotation into the frame of a unit vector: [..., 2] -> [..., 2, 2].

    `xy @ frame` is in that frame, and `local @ frame.mT` is back.
    """
    x, y = heading.unbind(-1)
    return torch.stack([x, -y, y, x], -1).unflatten(-1, (2, 2))


def along_and_left(vector: Tensor, heading: Tensor) -> tuple[Tensor, Tensor]:
    """Split a vector into its parts along a direction and to its left: [..., 2], [..., 2] -> [...], [...]."""
    (x, y), (cos, sin) = vector.unbind(-1), heading.unbind(-1)
    return torch.addcmul(x * cos, y, sin), torch.addcmul(y * cos, x, sin, value=-1)


def to_axes(vector: Tensor, heading: Tensor) -> Tensor:
    """Return `along_and_left` as one vector: [..., 2]."""
    return stack_last(along_and_left(vector, heading))


def from_axes(parts: Tensor, heading: Tensor) -> Tensor:
    """Undo `to_axes`."""
    (along, left), (cos, sin) = parts.unbind(-1), heading.unbind(-1)
    return stack_last([along * cos - left * sin, along * sin + left * cos])


@torch.no_grad()
def is_within(a: Tensor, b: Tensor, radius_m: float) -> Tensor:
    """Whether points are less than `radius_m` apart: [..., 2], [..., 2] -> [...]."""
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    return dx * dx + dy * dy < radius_m**2


def points_along(points: Tensor, travelled: Tensor, wanted: Tensor) -> Tensor:
    """Return the points at the `wanted` distances along each polyline, or its last: [lines, count, axes].

    points: [lines, vertices, axes]; travelled: [lines, vertices], the distance to each; wanted: [lines, count].
    """
    after = torch.searchsorted(travelled, wanted).clamp_max(points.shape[1] - 1)
    before = (after - 1).clamp_min(0)
    start, end = travelled.gather(1, before), travelled.gather(1, after)
    weight = ((wanted - start) / (end - start).clamp_min(1e-9)).clamp(0, 1)
    first, second = (points.gather(1, index[..., None].expand(-1, -1, points.shape[2])) for index in (before, after))
    return first.lerp(second, weight[..., None])


def at_step(values: Tensor, step: Tensor) -> Tensor:
    """Pick one step of each series: [..., steps, channels], [...] -> [..., channels]."""
    return values.gather(-2, step[..., None, None].expand(*step.shape, 1, values.shape[-1])).squeeze(-2)


def bernstein(order: int, t: Tensor) -> Tensor:
    """Return the weights of a Bézier curve's control points: [times] -> [times, order + 1]."""
    return torch.stack([math.comb(order, i) * t**i * (1 - t) ** (order - i) for i in range(order + 1)], -1)


def spline_weights(knot_steps: list[int]) -> Tensor:
    """Return the matrix, [steps, knots], that takes values at the knots to a natural cubic spline at every step.

    The spline starts at zero, one step before step 0, and ends at the last knot.
    """
    steps = knot_steps[-1] + 1
    knots = (np.array([-1, *knot_steps]) + 1) / steps

    def basis(time: np.ndarray) -> np.ndarray:
        """Such a spline is a line, plus multiples of the cubed distance from each knot."""
        return np.column_stack([np.abs(time[:, None] - knots) ** 3, np.ones_like(time), time])

    at_knots = basis(knots)
    straight_outside = np.pad(at_knots[:, -2:].T, ((0, 0), (0, 2)))  # the two conditions that make it natural
    coefficients = np.linalg.inv(np.vstack([at_knots, straight_outside]))[:, 1 : len(knots)]
    return torch.tensor(basis(np.arange(1, steps + 1) / steps) @ coefficients, dtype=torch.float32)


def sunflower(count: int, device: torch.device | None = None) -> Tensor:
    """Spread points evenly over the unit disc, as a sunflower's seeds are: [count, 2]."""
    number = torch.arange(count, device=device)
    radius = ((number + 0.5) / count).sqrt()
    return radius[:, None] * direction_of(_GOLDEN_ANGLE * number)


def cluster(ends: Tensor, weight: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """Merge modes by Ward's method: join the pair whose end points add the least spread, until `modes` are left.

    [agents, many, 2], [agents, many] -> each old mode's share in each new one, [agents, modes, many], and the new
    probabilities. No shape depends on a value, so that a network can do this on the device, and be exported.
    """
    many, weight = weight.shape[1], weight + 1e-9
    slots = torch.arange(many, device=weight.device)
    mass, place, owner = weight.detach(), ends.detach(), slots.expand(weight.shape)
    for _ in range(many - modes):
        x, y = (place[:, :, None] - place[:, None]).unbind(-1)
        joint = mass[:, :, None] * mass[:, None]
        cost = (x * x + y * y) * joint / (mass[:, :, None] + mass[:, None])
        pair = torch.where((joint > 0) & (slots[:, None] < slots), cost, torch.inf).flatten(1).argmin(1, keepdim=True)
        kept, merged = pair // many, pair % many
        both = mass * ((slots == kept) | (slots == merged))
        total = both.sum(1, keepdim=True)
        place = torch.where((slots == kept)[..., None], (both / total)[:, None] @ place, place)
        mass = torch.where(slots == kept, total, mass * (slots != merged))
        owner = torch.where(owner == merged, kept, owner)
    number = ((mass > 0).long().cumsum(1) - 1).gather(1, owner)
    parts = (number[:, None] == slots[:modes, None]) * weight[:, None]
    return parts / parts.sum(2, keepdim=True), parts.sum(2) / weight.sum(1, keepdim=True)
