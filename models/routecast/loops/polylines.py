"""Chains of lane pieces as evenly spaced polylines, in each target's frame."""

import numpy as np
from torch import Tensor

from models.routecast.chains import Chains
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from models.routecast.loops.chains import point_along
from models.routecast.loops.compiler import compiled, on_tensors
from models.routecast.loops.lane_graph import Graph, graph_of
from models.routecast.loops.maths import as_points, unit
from models.routecast.polylines import Polylines
from models.routecast.routes import POINTS


def polylines_in_loops(
    graph: LaneGraph, chains: Chains, ahead_m: Tensor, free_xy: Tensor, now: Tensor, to_view: Tensor
) -> Polylines:
    shape = (now.shape[0], 1 + chains.pieces.shape[1], POINTS)
    lines = Polylines(now.new_empty(*shape, 2), now.new_empty(*shape, 2), chains.pieces.new_full(shape, NO_PIECE))
    turn = to_view[:, 0]  # as a complex factor, it does what the whole matrix does
    inputs = [chains.pieces, chains.start_m, chains.is_real, ahead_m, free_xy[:, 0], now, turn]
    fill_polylines([*inputs, *graph.geometry_and_links], list(lines))
    return lines


@on_tensors
def fill_polylines(*arrays: np.ndarray) -> None:
    chain, start_m, is_real, ahead_m, free_xy, now, turn, *graph, xy, course, pieces = arrays
    targets = (ahead_m, as_points(free_xy), as_points(now), as_points(turn))
    _draw_all(graph_of(*graph), (chain, start_m, is_real), targets, (as_points(xy), as_points(course), pieces))


@compiled
def _draw_all(
    graph: Graph, chains: tuple[np.ndarray, ...], targets: tuple[np.ndarray, ...], lines: tuple[np.ndarray, ...]
) -> None:
    """Fills `lines`. Route 0 is the free one, and an absent route is a copy of it."""
    chain, start_m, is_real = chains
    ahead_m, free_xy, now, turn = targets
    xy, course, pieces = lines
    line = np.empty(POINTS, np.complex64)
    for target in range(xy.shape[0]):
        for route in range(xy.shape[1]):
            if route == 0 or not is_real[target, route - 1]:
                _smooth(free_xy[target], xy[target, route], course[target, route])
                continue
            for point in range(POINTS):
                along_m = start_m[target, route - 1] + ahead_m[target, point]
                in_scene, pieces[target, route, point] = point_along(graph, chain[target, route - 1], along_m)
                line[point] = (in_scene - now[target]) * turn[target]
            _smooth(line, xy[target, route], course[target, route])


@compiled
def _smooth(line: np.ndarray, xy: np.ndarray, course: np.ndarray) -> None:
    """Fills in the line with its corners rounded, and its direction at each point."""
    xy[0], xy[-1] = line[0], line[-1]
    for point in range(1, POINTS - 1):
        xy[point] = 0.25 * (line[point - 1] + 2 * line[point] + line[point + 1])
    for point in range(1, POINTS - 1):
        course[point] = unit(xy[point + 1] - xy[point - 1])
    course[0], course[-1] = course[1], course[-2]
