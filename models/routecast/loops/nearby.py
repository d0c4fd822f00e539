"""The lane pieces that are closest to each target. The tensor form is `LanesAround`, in models/select.py."""

import numpy as np
import torch
from torch import Tensor

from data.vocabulary import PIECE_POINTS
from models.routecast.lane_graph import NO_PIECE, Lanes, as_rows
from models.routecast.loops.compiler import compiled, on_tensors
from models.routecast.loops.maths import along_and_left, as_points, dot, length, unit
from models.rows import rows_of
from models.select import SHORTEST_HALF_M, TIE_CYCLE, TIE_M, WRONG_WAY_M
from utils.geometry import unit as unit_tensor


def nearby_in_loops(lanes: Lanes, scene: Tensor, now: Tensor, heading: Tensor, count: int) -> Tensor:
    """The closest pieces that run each target's way, as rows of the lane graph: [targets, count]."""
    nearby = scene.new_full((scene.shape[0], count), NO_PIECE)
    fill_nearby([lanes.xy, lanes.valid, scene, now, heading], [nearby])
    return nearby


def nearest_course_in_loops(lanes: Lanes, scene: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
    """The direction of the closest piece or zero, [targets, 2], and whether there is one, [targets, 1]."""
    no_heading = torch.zeros_like(now)
    closest = nearby_in_loops(lanes, scene, now, no_heading, 1)
    chords = as_rows(lanes.xy[:, :, -1] - lanes.xy[:, :, 0])
    return unit_tensor(rows_of(chords, closest[:, 0])), closest != NO_PIECE


@on_tensors
def fill_nearby(*arrays: np.ndarray) -> None:
    lane_xy, valid, scene, now, heading, nearby = arrays
    _search_for_all(as_points(lane_xy), valid, scene, as_points(now), as_points(heading), nearby)


@compiled
def _search_for_all(
    lane_xy: np.ndarray, valid: np.ndarray, scene: np.ndarray, now: np.ndarray, heading: np.ndarray, nearby: np.ndarray
) -> None:
    """Fills `nearby`. The first two are [scenes, pieces, ...], and the others [targets, ...]."""
    targets, count = nearby.shape
    pieces_a_scene = valid.shape[1]
    for target in range(targets):
        costs = np.full(count, np.inf)
        for piece in range(pieces_a_scene):
            if valid[scene[target], piece]:
                cost = _cost_m(lane_xy[scene[target], piece], now[target], heading[target])
                row = 1 + scene[target] * pieces_a_scene + piece
                _insert(costs, nearby[target], cost + TIE_M * (piece % TIE_CYCLE), row)


@compiled
def _cost_m(xy: np.ndarray, now: complex, heading: complex) -> float:
    """How far a target is from a piece, taken as straight, and more if the piece runs another way."""
    chord = xy[-1] - xy[0]
    half_m = length(chord) / 2
    if half_m <= SHORTEST_HALF_M:
        return np.inf
    course = unit(chord)
    along, across = along_and_left(xy[PIECE_POINTS // 2] - now, course)
    return max(abs(along) - half_m, 0) + abs(across) + WRONG_WAY_M * (1 - dot(course, heading))


@compiled
def _insert(costs: np.ndarray, rows: np.ndarray, cost: float, row: int) -> None:
    """`costs` keeps the lowest, in rising order, and `rows` their rows."""
    if cost < costs[-1]:
        place = len(costs) - 1
        while place > 0 and cost < costs[place - 1]:
            costs[place], rows[place] = costs[place - 1], rows[place - 1]
            place -= 1
        costs[place], rows[place] = cost, row
