"""Choosing the K paths of each target's mixture. The points of its absent routes are left out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.routecast.centres import GREEDY_STRIDE
from models.routecast.cloud import Cloud as Clouds
from models.routecast.loops.centres import Cloud, Shares, greedy_starts, shares_at_medians
from models.routecast.loops.compiler import compiled, on_tensors, vectorised
from models.routecast.loops.maths import as_points
from models.routecast.mixture import Mixture

_ZERO = np.float32(0)


class Components(NamedTuple):
    """One target's `Mixture`."""

    is_real: np.ndarray  # [components]
    mean: np.ndarray  # [components, waypoints] of points
    course: np.ndarray  # [components, waypoints] of points
    scale: np.ndarray  # [components, waypoints, along and across]
    correlation: np.ndarray  # [components, along and across]


def modes_in_loops(mixture: Mixture, cloud: Clouds, pattern: Tensor, candidates: Tensor, modes: int) -> list[Tensor]:
    """The fields of `Modes`. candidates: [targets, candidates, 2]."""
    targets, _, waypoints, _ = mixture.mean.shape
    paths = torch.zeros(targets, modes, waypoints, 2)
    prob, error = torch.zeros(targets, modes), torch.zeros(targets, modes, waypoints)
    components = [mixture.is_real, mixture.mean, mixture.course, mixture.scale, mixture.correlation]
    fill_modes([*components, *cloud, pattern.mT, candidates], [paths, prob, error])
    return [paths, prob, error]


@on_tensors
def fill_modes(*arrays: np.ndarray) -> None:
    is_real, mean, course, scale, correlation, xy, weight, pattern, candidates, paths, prob, error = arrays
    everyone = Components(is_real, as_points(mean), as_points(course), scale, correlation)
    _choose_for_all(everyone, xy, weight, pattern, as_points(candidates), as_points(paths), prob, error)


@compiled
def _choose_for_all(
    everyone: Components,
    xy: np.ndarray,
    weight: np.ndarray,
    pattern: np.ndarray,
    candidates: np.ndarray,
    paths: np.ndarray,
    prob: np.ndarray,
    error: np.ndarray,
) -> None:
    """Fills the last three. All but the pattern have the targets as their first axis."""
    is_real, mean, course, scale, correlation = everyone
    targets, modes = prob.shape
    for target in range(targets):
        mixture = Components(is_real[target], mean[target], course[target], scale[target], correlation[target])
        whole = Cloud(xy[target, 0], xy[target, 1], weight[target, 0])
        cloud = _real_points(whole, mixture.is_real, 0, 1)
        thin_cloud = _real_points(whole, mixture.is_real, 1, GREEDY_STRIDE)
        shares = shares_at_medians(greedy_starts(candidates[target], thin_cloud, modes), cloud)
        for mode in range(modes):
            prob[target, mode], end_error = _chance_and_error(shares, mode)
            _fill_path(mixture, pattern, shares.pull[mode], end_error, paths[target, mode], error[target, mode])


@vectorised
def _real_points(cloud: Cloud, is_real: np.ndarray, first: int, stride: int) -> Cloud:
    """Of the points `first::stride`, those of the real components."""
    x, y, weight = np.empty_like(cloud.x), np.empty_like(cloud.y), np.empty_like(cloud.weight)
    points_each = len(cloud.x) // len(is_real)
    point, count = first, 0
    for component in range(len(is_real)):
        while point < (component + 1) * points_each:
            if is_real[component]:
                x[count], y[count], weight[count] = cloud.x[point], cloud.y[point], cloud.weight[point]
                count += 1
            point += stride
    return Cloud(x[:count], y[:count], weight[:count])


@vectorised
def _chance_and_error(shares: Shares, mode: int) -> tuple[np.float32, np.float32]:
    """A mode's chance of being the nearest at the end, and the distance to expect if it is."""
    chance = weighted_distance = _ZERO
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
    """A mode's path is the mean of its points' paths. Each is its component's, plus the error that leads there.

    pattern: [components, along and across, points]; pull: [real points]; path and error: [waypoints], zero so far.
    """
    points_each = pattern.shape[2]
    all_pull, first = _ZERO, 0
    for component in range(len(mixture.is_real)):
        if not mixture.is_real[component]:
            continue
        share, along, left = _weighted_sums(pull[first : first + points_each], pattern[component])
        all_pull += share
        first += points_each

        # Going back from the end, each waypoint keeps a part of the error, by the correlation.
        for waypoint in range(len(path) - 1, -1, -1):
            scale_along, scale_left = mixture.scale[component, waypoint, 0], mixture.scale[component, waypoint, 1]
            offset = mixture.course[component, waypoint] * complex(along * scale_along, left * scale_left)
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
    """Over one component's points: their pull, and that times where they lie along and across its course."""
    share = along = left = _ZERO
    for point in range(len(pull)):
        share += pull[point]
        along += pull[point] * pattern[0, point]
        left += pull[point] * pattern[1, point]
    return share, along, left
