"""Placing one target's K centres in its cloud of weighted points.

The inner loops run over the points, in float32 alone, so that a processor takes several at once.
"""

from typing import NamedTuple

import numpy as np

from models.routecast.centres import BORDER_SOFTNESS, ITERATIONS, LEAST_SQUARE, MEDIAN_SOFTNESS, MOMENTUM, OVERSHOOT
from models.routecast.loops.cloud import Cloud
from models.routecast.loops.compiler import vectorised
from models.routecast.loops.maths import ONE, ZERO, soft_weight


class Shares(NamedTuple):
    """Each [modes, points]."""

    distance: np.ndarray  # from the mode's centre
    owned: np.ndarray  # the part of the point's weight that the centre owns
    pull: np.ndarray  # the weights whose mean is a step towards the centre's median


@vectorised
def greedy_starts(candidates: np.ndarray, cloud: Cloud, modes: int) -> np.ndarray:
    """Start at the mean. Then add, one at a time, the candidate that most lowers the expected distance."""
    points = len(cloud.x)
    distance = np.empty((len(candidates), points), np.float32)
    for candidate in range(len(candidates)):
        _measure(cloud, candidates[candidate], distance[candidate])

    centres = np.empty(modes, np.complex64)
    centres[0] = _mean(cloud, cloud.weight)
    nearest = np.empty(points, np.float32)  # each point's distance from the centres so far
    _measure(cloud, centres[0], nearest)
    for mode in range(1, modes):
        best, least_cost = 0, np.float32(np.inf)
        for candidate in range(len(candidates)):
            cost = ZERO
            for point in range(points):
                cost += cloud.weight[point] * min(nearest[point], distance[candidate, point])
            if cost < least_cost:
                best, least_cost = candidate, cost
        centres[mode] = candidates[best]
        _lower(nearest, distance[best])
    return centres


@vectorised
def shares_at_medians(centres: np.ndarray, cloud: Cloud) -> Shares:
    """Moves each centre to the median of the points that it owns, by Weiszfeld's steps."""
    shape = (len(centres), len(cloud.x))
    shares = Shares(np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, np.float32))
    steps = np.zeros(len(centres), np.complex64)
    _share_out(centres, cloud, shares)
    for _ in range(ITERATIONS):
        for mode in range(len(centres)):
            way = _mean(cloud, shares.pull[mode]) - centres[mode]
            steps[mode] = OVERSHOOT * way + MOMENTUM * steps[mode]
            centres[mode] += steps[mode]
        _share_out(centres, cloud, shares)
    return shares


@vectorised
def _share_out(centres: np.ndarray, cloud: Cloud, shares: Shares) -> None:
    """Fills `shares`. A point's weight goes to its nearest centre, and near a border to those on either side."""
    distance, owned, pull = shares
    modes, points = distance.shape
    nearest = np.full(points, np.inf, np.float32)
    for mode in range(modes):
        _measure(cloud, centres[mode], distance[mode])
        _lower(nearest, distance[mode])
    expected = ZERO  # the mean distance from a point to its nearest centre
    for point in range(points):
        expected += cloud.weight[point] * nearest[point]

    # A centre's closeness is 1 if it is the nearest, and soon 0 if not.
    sharpness = np.empty(points, np.float32)
    for point in range(points):
        sharpness[point] = ONE / (np.float32(BORDER_SOFTNESS) * (expected + nearest[point]))
    all_closeness = np.zeros(points, np.float32)
    for mode in range(modes):
        for point in range(points):
            closeness = soft_weight((nearest[point] - distance[mode, point]) * sharpness[point])
            owned[mode, point] = closeness
            all_closeness[point] += closeness

    weight_a_closeness = np.empty(points, np.float32)
    for point in range(points):
        weight_a_closeness[point] = cloud.weight[point] / all_closeness[point]
    softening = np.float32(MEDIAN_SOFTNESS) * expected
    for mode in range(modes):
        for point in range(points):
            owned[mode, point] *= weight_a_closeness[point]
            pull[mode, point] = owned[mode, point] / (distance[mode, point] + softening)


@vectorised
def _measure(cloud: Cloud, centre: complex, distance: np.ndarray) -> None:
    """Fills `distance` with each point's from the centre."""
    for point in range(len(distance)):
        x, y = cloud.x[point] - centre.real, cloud.y[point] - centre.imag
        distance[point] = np.sqrt(x * x + y * y + np.float32(LEAST_SQUARE))


@vectorised
def _lower(nearest: np.ndarray, distance: np.ndarray) -> None:
    for point in range(len(nearest)):
        nearest[point] = np.minimum(nearest[point], distance[point])  # `min` would become a slow, masked store


@vectorised
def _mean(cloud: Cloud, weight: np.ndarray) -> complex:
    x = y = total = ZERO
    for point in range(len(weight)):
        x += weight[point] * cloud.x[point]
        y += weight[point] * cloud.y[point]
        total += weight[point]
    return complex(x / total, y / total)
