"""Choosing the K paths of each target's mixture. The points of its absent routes are left out."""

import numpy as np
from torch import Tensor

from models.routecast.centres import GREEDY_STRIDE
from models.routecast.loops.centres import Shares, greedy_starts, shares_at_medians
from models.routecast.loops.cloud import Components, cloud_of, is_absent, pattern_of, real_points
from models.routecast.loops.compiler import compiled, on_tensors, vectorised
from models.routecast.loops.maths import ZERO, as_points
from models.routecast.mixture import Mixture


def modes_in_loops(mixture: Mixture, candidates: Tensor, points_each: int, modes: int) -> list[Tensor]:
    """The fields of `Modes`. candidates: [targets, candidates], the numbers of points in the cloud."""
    targets, _, waypoints, _ = mixture.mean.shape
    paths = mixture.mean.new_zeros(targets, modes, waypoints, 2)
    prob = paths.new_zeros(targets, modes)
    error = paths.new_zeros(targets, modes, waypoints)
    fill_modes([*mixture, candidates, candidates.new_full((), points_each)], [paths, prob, error])
    return [paths, prob, error]


@on_tensors
def fill_modes(*arrays: np.ndarray) -> None:
    log_weight, mean, course, scale, correlation, candidates, points_each, paths, prob, error = arrays
    everyone = Components(log_weight, as_points(mean), as_points(course), scale, correlation)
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
    log_weight, mean, course, scale, correlation = everyone
    targets, modes = prob.shape
    offered = np.empty(candidates.shape[1], np.complex64)
    for target in range(targets):
        mixture = Components(log_weight[target], mean[target], course[target], scale[target], correlation[target])
        whole = cloud_of(mixture, pattern)
        for number, point in enumerate(candidates[target]):
            offered[number] = complex(whole.x[point], whole.y[point])
        starts = greedy_starts(offered, real_points(whole, mixture, 1, GREEDY_STRIDE), modes)
        shares = shares_at_medians(starts, real_points(whole, mixture, 0, 1))
        for mode in range(modes):
            prob[target, mode], end_error = _chance_and_error(shares, mode)
            _fill_path(mixture, pattern, shares.pull[mode], end_error, paths[target, mode], error[target, mode])


@vectorised
def _chance_and_error(shares: Shares, mode: int) -> tuple[np.float32, np.float32]:
    """A mode's chance of being the nearest at the end, and the distance to expect if it is."""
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
    """A mode's path is the mean of its points' paths. Each is its component's, plus the error that leads there.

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
    share = along = left = ZERO
    for point in range(len(pull)):
        share += pull[point]
        along += pull[point] * pattern[0, point]
        left += pull[point] * pattern[1, point]
    return share, along, left
