"""The choice of modes once more, as loops over one target at a time, which Numba compiles for a CPU.

A reader may skip this file: it gives the results of modes.py, and tests/models/test_loops.py holds it to them.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from models.routecast.jit import ONE, ZERO, as_points, compiled, on_tensors, soft_weight, vectorised
from models.routecast.mixture import ABSENT_LOGIT, Mixture
from models.routecast.modes import (
    BORDER_SOFTNESS,
    GREEDY_STRIDE,
    ITERATIONS,
    LEAST_LOG_WEIGHT,
    LEAST_SQUARE,
    LEAST_WEIGHT,
    MEDIAN_SOFTNESS,
    MOMENTUM,
    OVERSHOOT,
    Modes,
    candidates_of,
    point_pattern,
    points_per_component,
)


def choose_modes_in_loops(mixture: Mixture, modes: int, components_per_route: int) -> Modes:
    """Do what `choose_modes` does."""
    points_each = points_per_component(modes, components_per_route)
    candidates = candidates_of(mixture, points_each, modes, components_per_route)
    targets, _, waypoints, _ = mixture.mean.shape
    paths = mixture.mean.new_zeros(targets, modes, waypoints, 2)
    prob = paths.new_zeros(targets, modes)
    error = paths.new_zeros(targets, modes, waypoints)
    fill_modes([*mixture, candidates, candidates.new_full((), points_each)], [paths, prob, error])
    return Modes(paths, prob, error)


@on_tensors
def fill_modes(*arrays: np.ndarray) -> None:
    log_weight, mean, direction, scale, correlation, candidates, points_each, paths, prob, error = arrays
    everyone = Components(log_weight, as_points(mean), as_points(direction), scale, correlation)
    pattern = pattern_of(log_weight.shape[1], int(points_each))
    _choose_for_all(everyone, pattern, candidates, as_points(paths), prob, error)


@compiled
def _choose_for_all(
    everyone: Components,
    pattern: np.ndarray,
    candidates: np.ndarray,
    paths: np.ndarray,
    prob: np.ndarray,
    error: np.ndarray,
) -> None:
    """Fills the last three. All but the pattern have the targets as their first axis."""
    log_weight, mean, direction, scale, correlation = everyone
    targets, modes = prob.shape
    offered = np.empty(candidates.shape[1], np.complex64)
    for target in range(targets):
        mixture = Components(log_weight[target], mean[target], direction[target], scale[target], correlation[target])
        whole = array_cloud_of(mixture, pattern)
        for number, point in enumerate(candidates[target]):
            offered[number] = complex(whole.x[point], whole.y[point])
        starts = greedy_starts(offered, real_points(whole, mixture, 1, GREEDY_STRIDE), modes)
        shares = shares_at_medians(starts, real_points(whole, mixture, 0, 1))
        for mode in range(modes):
            prob[target, mode], end_error = _chance_and_error(shares, mode)
            _fill_path(mixture, pattern, shares.pull[mode], end_error, paths[target, mode], error[target, mode])


@vectorised
def _chance_and_error(shares: ArrayShares, mode: int) -> tuple[np.float32, np.float32]:
    """Return a mode's chance of being the nearest at the end, and the distance to expect if it is."""
    chance = weighted_distance = ZERO
    for point in range(shares.owned.shape[1]):
        chance += shares.owned[mode, point]
        weighted_distance += shares.owned[mode, point] * shares.distance[mode, point]
    return chance, weighted_distance / chance


@vectorised
def _fill_path(
    mixture: Components,
    pattern: np.ndarray,
    pull: np.ndarray,
    end_error: np.float32,
    path: np.ndarray,
    error: np.ndarray,
) -> None:
    """Fill in a mode's path and error. The path is the mean of its points' paths, as in `modes._paths`.

    pattern: [components, along and across, points]; pull: [real points]; path and error: [waypoints], zero so far.
    """
    points_each = pattern.shape[2]
    all_pull, first = ZERO, 0
    for component in range(len(pattern)):
        if is_absent(mixture, component):
            continue
        share, along, left = _weighted_sums(pull[first : first + points_each], pattern[component])
        all_pull += share
        first += points_each

        # Going back from the end, each waypoint keeps a part of the error, by the correlation.
        for waypoint in range(len(path) - 1, -1, -1):
            scale_along, scale_left = mixture.scale[component, waypoint, 0], mixture.scale[component, waypoint, 1]
            offset = mixture.direction[component, waypoint] * complex(along * scale_along, left * scale_left)
            path[waypoint] += share * mixture.mean[component, waypoint] + offset
            error[waypoint] += share * (scale_along + scale_left)
            along *= mixture.correlation[component, 0]
            left *= mixture.correlation[component, 1]

    end_spread = error[-1]
    for waypoint in range(len(path)):
        path[waypoint] *= 1 / all_pull
        error[waypoint] *= end_error / end_spread


@vectorised
def _weighted_sums(pull: np.ndarray, pattern: np.ndarray) -> tuple[np.float32, np.float32, np.float32]:
    """Sum one component's pull, and that times where its points lie along and across its direction."""
    share = along = left = ZERO
    for point in range(len(pull)):
        share += pull[point]
        along += pull[point] * pattern[0, point]
        left += pull[point] * pattern[1, point]
    return share, along, left


# --- The cloud ---


class Components(NamedTuple):
    """One target's `Mixture`."""

    log_weight: np.ndarray  # [components]
    mean: np.ndarray  # [components, waypoints] of points
    direction: np.ndarray  # [components, waypoints] of points
    scale: np.ndarray  # [components, waypoints, along and across]
    correlation: np.ndarray  # [components, along and across]


class ArrayCloud(NamedTuple):
    """One target's `Cloud`. Each field is [points]."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray


@cache
def pattern_of(components: int, points: int) -> np.ndarray:
    """Return `point_pattern` as [components, along and across, points]."""
    return point_pattern(components, points, torch.device("cpu")).mT.contiguous().numpy()


@vectorised
def is_absent(mixture: Components, component: int) -> bool:
    """Whether a component is of an absent route. One whose weight is NaN is not, so the fault is passed on."""
    return mixture.log_weight[component] < ABSENT_LOGIT / 2


@vectorised
def array_cloud_of(mixture: Components, pattern: np.ndarray) -> ArrayCloud:
    """Place the points of all the components, one after another."""
    components, _, points_each = pattern.shape
    shape = (components, points_each)
    x, y, weight = np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, np.float32)
    for component in range(components):
        end, direction = mixture.mean[component, -1], mixture.direction[component, -1]
        scale_along, scale_left = mixture.scale[component, -1, 0], mixture.scale[component, -1, 1]
        point_weight = np.exp(max(mixture.log_weight[component], LEAST_LOG_WEIGHT)) / points_each + LEAST_WEIGHT
        for point in range(points_each):
            along, left = scale_along * pattern[component, 0, point], scale_left * pattern[component, 1, point]
            x[component, point] = end.real + (along * direction.real - left * direction.imag)
            y[component, point] = end.imag + (along * direction.imag + left * direction.real)
            weight[component, point] = point_weight
    return ArrayCloud(x.ravel(), y.ravel(), weight.ravel())


@vectorised
def real_points(cloud: ArrayCloud, mixture: Components, first: int, stride: int) -> ArrayCloud:
    """Keep those of the points `first::stride` that are not of an absent route."""
    x, y, weight = np.empty_like(cloud.x), np.empty_like(cloud.y), np.empty_like(cloud.weight)
    components = len(mixture.log_weight)
    points_each = len(cloud.x) // components
    point, count = first, 0
    for component in range(components):
        is_real = not is_absent(mixture, component)
        while point < (component + 1) * points_each:
            if is_real:
                x[count], y[count], weight[count] = cloud.x[point], cloud.y[point], cloud.weight[point]
                count += 1
            point += stride
    return ArrayCloud(x[:count], y[:count], weight[:count])


# --- Placing the centres. The inner loops run over the points, in float32, so a processor takes several at once ---


class ArrayShares(NamedTuple):
    """How one target's points are shared among its centres. Each field is [modes, points]."""

    distance: np.ndarray  # from the mode's centre
    owned: np.ndarray  # the part of the point's weight that the centre owns
    pull: np.ndarray  # the weights whose mean is a step towards the centre's median


@vectorised
def greedy_starts(candidates: np.ndarray, cloud: ArrayCloud, modes: int) -> np.ndarray:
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
def shares_at_medians(centres: np.ndarray, cloud: ArrayCloud) -> ArrayShares:
    """Moves each centre to the median of the points that it owns, by Weiszfeld's steps."""
    shape = (len(centres), len(cloud.x))
    shares = ArrayShares(np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, np.float32))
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
def _share_out(centres: np.ndarray, cloud: ArrayCloud, shares: ArrayShares) -> None:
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

    weight_per_closeness = np.empty(points, np.float32)
    for point in range(points):
        weight_per_closeness[point] = cloud.weight[point] / all_closeness[point]
    softening = np.float32(MEDIAN_SOFTNESS) * expected
    for mode in range(modes):
        for point in range(points):
            owned[mode, point] *= weight_per_closeness[point]
            pull[mode, point] = owned[mode, point] / (distance[mode, point] + softening)


@vectorised
def _measure(cloud: ArrayCloud, centre: complex, distance: np.ndarray) -> None:
    """Fills `distance` with each point's from the centre."""
    for point in range(len(distance)):
        x, y = cloud.x[point] - centre.real, cloud.y[point] - centre.imag
        distance[point] = np.sqrt(x * x + y * y + np.float32(LEAST_SQUARE))


@vectorised
def _lower(nearest: np.ndarray, distance: np.ndarray) -> None:
    for point in range(len(nearest)):
        nearest[point] = np.minimum(nearest[point], distance[point])  # `min` would become a slow, masked store


@vectorised
def _mean(cloud: ArrayCloud, weight: np.ndarray) -> complex:
    x = y = total = ZERO
    for point in range(len(weight)):
        x += weight[point] * cloud.x[point]
        y += weight[point] * cloud.y[point]
        total += weight[point]
    return complex(x / total, y / total)
