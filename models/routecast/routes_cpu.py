"""The search for routes once more, as loops over one target at a time, which Numba compiles for a CPU.

A reader may skip this file: it gives the results of routes.py, and tests/models/test_loops.py holds it to them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.vocabulary import PIECE_POINTS
from models.inputs import SHORTEST_HALF_M, TIE_CYCLE, TIE_M, WRONG_WAY_M
from models.layers import rows_of
from models.routecast.jit import along_and_left, as_points, compiled, dot, length, on_tensors, unit
from models.routecast.routes import (
    ASKEW_COST,
    BRANCH_COST,
    BRANCH_TIE_COST,
    FARTHEST_START_M,
    HOPS_BACK,
    IMPOSSIBLE,
    LEAST_ALIGNMENT,
    MOST_PREDECESSORS,
    MOST_SUCCESSORS,
    NO_PIECE,
    OVERLAP_M,
    POINTS,
    SAME_ROUTE_M,
    SEGMENTS,
    SHORTEST_PIECE_M,
    TIE_COST,
    Chains,
    LaneBatch,
    LaneGraph,
    RouteLines,
    SearchState,
    as_rows,
    beam_width,
)
from utils.geometry import unit as unit_tensor

# --- The lane graph ---


class ArrayGraph(NamedTuple):
    """The geometry and the links of a `LaneGraph`, one row a piece."""

    xy: np.ndarray  # [rows, 11] of points
    length_m: np.ndarray  # [rows]
    direction: np.ndarray  # [rows] of points
    end_direction: np.ndarray  # [rows] of points
    successors: np.ndarray  # [rows, 4], filled up with NO_PIECE
    predecessors: np.ndarray  # [rows, 3]


def graph_of(*arrays: np.ndarray) -> ArrayGraph:
    """Make the graph from the arrays of `LaneGraph.geometry_and_links`."""
    xy, length_m, direction, end_direction, successors, predecessors = arrays
    return ArrayGraph(as_points(xy), length_m, as_points(direction), as_points(end_direction), successors, predecessors)


def graph_in_loops(lanes: LaneBatch) -> LaneGraph:
    xy = as_rows(lanes.xy)
    rows = xy.shape[0]
    graph = LaneGraph(
        xy=xy,
        flags=as_rows(lanes.flags),
        length_m=xy.new_zeros(rows),
        direction=xy.new_empty(rows, 2),
        end_direction=xy.new_empty(rows, 2),
        successors=torch.full((rows, MOST_SUCCESSORS), NO_PIECE, device=xy.device),
        predecessors=torch.full((rows, MOST_PREDECESSORS), NO_PIECE, device=xy.device),
        signal=None if lanes.signal is None else as_rows(lanes.signal),
    )
    _, *tables = graph.geometry_and_links
    fill_graph([lanes.links, xy], tables)
    return graph


@on_tensors
def fill_graph(links: np.ndarray, *arrays: np.ndarray) -> None:
    _fill_tables(graph_of(*arrays), links)


@compiled
def _fill_tables(graph: ArrayGraph, links: np.ndarray) -> None:
    """Fill the graph's lengths, directions and links. links: [scenes, links, 2]; -1 is padding."""
    rows, points = graph.xy.shape
    for row in range(rows):
        xy = graph.xy[row]
        for point in range(1, points):
            graph.length_m[row] += length(xy[point] - xy[point - 1])
        graph.direction[row] = unit(xy[-1] - xy[0])
        graph.end_direction[row] = unit(xy[-1] - xy[-2])

    pieces_per_scene = (rows - 1) // len(links)
    for scene in range(len(links)):
        first_row = 1 + scene * pieces_per_scene
        for link in range(links.shape[1]):
            before, after = links[scene, link, 0], links[scene, link, 1]
            if before >= 0 and after >= 0:
                _insert_link(graph.successors[first_row + before], first_row + after)
                _insert_link(graph.predecessors[first_row + after], first_row + before)


@compiled
def _insert_link(linked: np.ndarray, row: int) -> None:
    """Insert a row into `linked`, which keeps the highest rows, in falling order, and each only once."""
    for place in range(len(linked)):
        if linked[place] == row:
            return
        if linked[place] < row:
            linked[place], row = row, linked[place]


# --- The pieces closest to each target. The tensor form is `LanesAround`, in models/inputs.py ---


def nearby_in_loops(lanes: LaneBatch, scene: Tensor, now: Tensor, heading: Tensor, count: int) -> Tensor:
    """Find the closest pieces that run each target's way, as rows of the lane graph: [targets, count]."""
    nearby = scene.new_full((scene.shape[0], count), NO_PIECE)
    fill_nearby([lanes.xy, lanes.valid, scene, now, heading], [nearby])
    return nearby


def nearest_direction_in_loops(lanes: LaneBatch, scene: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
    """Return the direction of the closest piece or zero, [targets, 2], and whether there is one, [targets, 1]."""
    no_heading = torch.zeros_like(now)
    closest = nearby_in_loops(lanes, scene, now, no_heading, 1)
    chords = as_rows(lanes.xy[:, :, -1] - lanes.xy[:, :, 0])
    return unit_tensor(rows_of(chords, closest[:, 0])), closest != NO_PIECE


@on_tensors
def fill_nearby(*arrays: np.ndarray) -> None:
    lane_xy, valid, scene, now, heading, nearby = arrays
    _find_nearby(as_points(lane_xy), valid, scene, as_points(now), as_points(heading), nearby)


@compiled
def _find_nearby(
    lane_xy: np.ndarray, valid: np.ndarray, scene: np.ndarray, now: np.ndarray, heading: np.ndarray, nearby: np.ndarray
) -> None:
    """Fills `nearby`. The first two are [scenes, pieces, ...], and the others [targets, ...]."""
    targets, count = nearby.shape
    pieces_per_scene = valid.shape[1]
    for target in range(targets):
        costs = np.full(count, np.inf)
        for piece in range(pieces_per_scene):
            xy = lane_xy[scene[target], piece]
            offset, chord = xy[PIECE_POINTS // 2] - now[target], xy[-1] - xy[0]
            # A piece costs at least the distance to its middle less half its chord, which rules most out at once.
            if valid[scene[target], piece] and dot(offset, offset) <= 2 * costs[-1] ** 2 + dot(chord, chord):
                cost = _cost_m(offset, chord, heading[target])
                row = 1 + scene[target] * pieces_per_scene + piece
                _insert_by_cost(costs, nearby[target], cost + TIE_M * (piece % TIE_CYCLE), row)


@compiled
def _cost_m(offset: complex, chord: complex, heading: complex) -> float:
    """Return how far a target is from a piece, taken as straight, and more if the piece runs another way."""
    half_m = length(chord) / 2
    if half_m <= SHORTEST_HALF_M:
        return np.inf
    direction = unit(chord)
    along, across = along_and_left(offset, direction)
    return max(abs(along) - half_m, 0) + abs(across) + WRONG_WAY_M * (1 - dot(direction, heading))


@compiled
def _insert_by_cost(costs: np.ndarray, rows: np.ndarray, cost: float, row: int) -> None:
    """Insert a row by its cost. `costs` keeps the lowest, in rising order, and `rows` their rows."""
    if cost < costs[-1]:
        place = len(costs) - 1
        while place > 0 and cost < costs[place - 1]:
            costs[place], rows[place] = costs[place - 1], rows[place - 1]
            place -= 1
        costs[place], rows[place] = cost, row


# --- The beam search ---


@compiled
def point_along(graph: ArrayGraph, chain: np.ndarray, along_m: float) -> tuple[complex, int]:
    """Return the point at a distance along a chain, and its piece. Past either end, that is NO_PIECE."""
    piece, end_m = NO_PIECE, 0.0
    for link in range(len(chain)):
        if chain[link] != NO_PIECE:
            piece = chain[link]
            end_m += graph.length_m[piece]
            if along_m <= end_m:
                break

    # A piece's points are evenly spaced, so the share of its length leads straight to the segment.
    place = SEGMENTS * (1 + (along_m - end_m) / max(graph.length_m[piece], SHORTEST_PIECE_M))
    segment = int(min(place, SEGMENTS - 1)) if place > 0 else 0
    before, after = graph.xy[piece, segment], graph.xy[piece, segment + 1]
    point = before + (after - before) * (place - segment)
    is_within = 0 <= along_m <= end_m
    return point, piece if is_within else NO_PIECE


class Beam(NamedTuple):
    """One target's `Chains`, the cheapest first. Its free places come last, and cost IMPOSSIBLE."""

    pieces: np.ndarray  # [routes, chain]
    start_m: np.ndarray  # [routes]
    cost: np.ndarray  # [routes]


def routes_in_loops(graph: LaneGraph, nearby: Tensor, targets: SearchState, routes: int, hops: int) -> Chains:
    """Do what `find_routes` does."""
    shape = (nearby.shape[0], routes)
    chains = Chains(
        pieces=nearby.new_full((*shape, HOPS_BACK + 1 + hops), NO_PIECE),
        start_m=graph.xy.new_zeros(shape),
        cost=graph.xy.new_full(shape, IMPOSSIBLE),
    )
    fill_chains([nearby, *targets, *graph.geometry_and_links], list(chains))
    return chains


@on_tensors
def fill_chains(*arrays: np.ndarray) -> None:
    nearby, now, heading, direction_so_far, reach_m, *graph, pieces, start_m, cost = arrays
    state = (as_points(now), as_points(heading), as_points(direction_so_far), reach_m)
    _search_for_all(graph_of(*graph), nearby, state, beam_width(cost.shape[1]), Beam(pieces, start_m, cost))


@compiled
def _search_for_all(
    graph: ArrayGraph, nearby: np.ndarray, state: tuple[np.ndarray, ...], width: int, found: Beam
) -> None:
    """Fills `found`. It, `nearby` and the state have the targets as their first axis."""
    now, heading, direction_so_far, reach_m = state
    targets, _, chain_length = found.pieces.shape
    for target in range(targets):
        beam = _empty_beam(width, chain_length)
        _start(graph, nearby[target], now[target], heading[target], beam)
        _hop_back(graph, beam, direction_so_far[target])
        for hop in range(chain_length - HOPS_BACK - 1):
            beam = _hop_forward(graph, beam, hop, reach_m[target])

        kept = Beam(found.pieces[target], found.start_m[target], found.cost[target])
        for route in range(_size(beam)):
            if not _is_near_copy(graph, beam, route, reach_m[target]):
                _offer(kept, beam.pieces[route], beam.start_m[route], beam.cost[route])


@compiled
def _start(graph: ArrayGraph, nearby: np.ndarray, now: complex, heading: complex, beam: Beam) -> None:
    """Start a chain on each nearby piece that is beside the target and runs its way."""
    chain = np.full(beam.pieces.shape[1], NO_PIECE)
    for rank, piece in enumerate(nearby):
        xy = graph.xy[piece]
        segment = _nearest_segment(xy, now)
        direction = unit(xy[segment + 1] - xy[segment])
        into_segment_m, aside_m = along_and_left(now - xy[segment], direction)
        start_m = into_segment_m + graph.length_m[piece] * segment / SEGMENTS
        alignment = dot(direction, heading)  # 0 for NO_PIECE, which has no direction
        is_beside = -OVERLAP_M < start_m < graph.length_m[piece] and abs(aside_m) < FARTHEST_START_M
        if is_beside and alignment > LEAST_ALIGNMENT:
            chain[HOPS_BACK] = piece
            _offer(beam, chain, start_m, abs(aside_m) + ASKEW_COST * (1 - alignment) + TIE_COST * rank)


@compiled
def _nearest_segment(xy: np.ndarray, point: complex) -> int:
    """Return the segment whose middle is nearest."""
    nearest, least_m = 0, np.inf
    for segment in range(SEGMENTS):
        distance_m = length(point - 0.5 * (xy[segment] + xy[segment + 1]))
        if distance_m < least_m:
            nearest, least_m = segment, distance_m
    return nearest


@compiled
def _hop_back(graph: ArrayGraph, beam: Beam, direction_so_far: complex) -> None:
    """Puts the predecessors in front that best fit the way that the target came."""
    for route in range(_size(beam)):
        for link in range(HOPS_BACK, 0, -1):
            options = graph.predecessors[beam.pieces[route, link]]
            piece = options[_best_option(options, graph.direction, direction_so_far)]
            beam.pieces[route, link - 1] = piece
            beam.start_m[route] += graph.length_m[piece]


@compiled
def _hop_forward(graph: ArrayGraph, beam: Beam, hop: int, reach_m: float) -> Beam:
    """Extend each route the straightest way. At a fork within the target's reach, the other ways become routes."""
    longer = _empty_beam(len(beam.cost), beam.pieces.shape[1])
    tip = HOPS_BACK + hop
    for route in range(_size(beam)):
        chain, start_m, cost = beam.pieces[route], beam.start_m[route], beam.cost[route]
        covered_m = -start_m
        for piece in chain:
            covered_m += graph.length_m[piece]
        options = graph.successors[chain[tip]]
        straightest = _best_option(options, graph.end_direction, graph.end_direction[chain[tip]])
        for way, piece in enumerate(options):
            chain[tip + 1] = piece
            if way == straightest:
                _offer(longer, chain, start_m, cost)
            elif piece != NO_PIECE and covered_m < reach_m:
                _offer(longer, chain, start_m, cost + BRANCH_COST + BRANCH_TIE_COST * np.sqrt(hop + 2) * (way + 1))
    return longer


@compiled
def _best_option(options: np.ndarray, directions: np.ndarray, wanted: complex) -> int:
    """Choose the option whose direction is most like the wanted one. Without one, the first, which is NO_PIECE."""
    best, best_score = 0, -np.inf
    for option, piece in enumerate(options):
        score = dot(directions[piece], wanted) - TIE_COST * option
        if piece != NO_PIECE and score > best_score:
            best, best_score = option, score
    return best


@compiled
def _is_near_copy(graph: ArrayGraph, beam: Beam, route: int, reach_m: float) -> bool:
    """Whether a cheaper route passes close by at its start, its middle and its end."""
    for other in range(route):
        apart_m = 0.0
        for share in (0.0, 0.5, 1.0):
            ours, _ = point_along(graph, beam.pieces[route], beam.start_m[route] + share * reach_m)
            theirs, _ = point_along(graph, beam.pieces[other], beam.start_m[other] + share * reach_m)
            apart_m = max(apart_m, length(ours - theirs))
        if apart_m < SAME_ROUTE_M and beam.cost[other] < beam.cost[route]:
            return True
    return False


@compiled
def _empty_beam(routes: int, chain_length: int) -> Beam:
    pieces = np.full((routes, chain_length), NO_PIECE)
    return Beam(pieces, np.zeros(routes, np.float32), np.full(routes, IMPOSSIBLE, np.float32))


@compiled
def _size(beam: Beam) -> int:
    size = 0
    while size < len(beam.cost) and beam.cost[size] < IMPOSSIBLE:
        size += 1
    return size


@compiled
def _offer(beam: Beam, chain: np.ndarray, start_m: float, cost: float) -> None:
    """Gives a route its place by its cost. The dearer ones move back, and the last of a full beam drops out."""
    place = _size(beam)
    while place > 0 and cost < beam.cost[place - 1]:
        _put(beam, place, beam.pieces[place - 1], beam.start_m[place - 1], beam.cost[place - 1])
        place -= 1
    _put(beam, place, chain, start_m, cost)


@compiled
def _put(beam: Beam, place: int, chain: np.ndarray, start_m: float, cost: float) -> None:
    if place < len(beam.cost):
        beam.start_m[place], beam.cost[place] = start_m, cost
        for link in range(len(chain)):
            beam.pieces[place, link] = chain[link]


# --- Chains as evenly spaced polylines ---


def polylines_in_loops(
    graph: LaneGraph, chains: Chains, ahead_m: Tensor, free_xy: Tensor, now: Tensor, to_view: Tensor
) -> RouteLines:
    shape = (now.shape[0], 1 + chains.pieces.shape[1], POINTS)
    lines = RouteLines(now.new_empty(*shape, 2), now.new_empty(*shape, 2), chains.pieces.new_full(shape, NO_PIECE))
    turn = to_view[:, 0]  # as a complex factor, it does what the whole matrix does
    inputs = [chains.pieces, chains.start_m, chains.is_real, ahead_m, free_xy[:, 0], now, turn]
    fill_polylines([*inputs, *graph.geometry_and_links], list(lines))
    return lines


@on_tensors
def fill_polylines(*arrays: np.ndarray) -> None:
    chain, start_m, is_real, ahead_m, free_xy, now, turn, *graph, xy, direction, pieces = arrays
    targets = (ahead_m, as_points(free_xy), as_points(now), as_points(turn))
    _draw_all(graph_of(*graph), (chain, start_m, is_real), targets, (as_points(xy), as_points(direction), pieces))


@compiled
def _draw_all(
    graph: ArrayGraph, chains: tuple[np.ndarray, ...], targets: tuple[np.ndarray, ...], lines: tuple[np.ndarray, ...]
) -> None:
    """Fills `lines`. Route 0 is the free one, and an absent route is a copy of it."""
    chain, start_m, is_real = chains
    ahead_m, free_xy, now, turn = targets
    xy, direction, pieces = lines
    line = np.empty(POINTS, np.complex64)
    for target in range(xy.shape[0]):
        for route in range(xy.shape[1]):
            if route == 0 or not is_real[target, route - 1]:
                _smooth(free_xy[target], xy[target, route], direction[target, route])
                continue
            for point in range(POINTS):
                along_m = start_m[target, route - 1] + ahead_m[target, point]
                in_scene, pieces[target, route, point] = point_along(graph, chain[target, route - 1], along_m)
                line[point] = (in_scene - now[target]) * turn[target]
            _smooth(line, xy[target, route], direction[target, route])


@compiled
def _smooth(line: np.ndarray, xy: np.ndarray, direction: np.ndarray) -> None:
    """Fills in the line with its corners rounded, and its direction at each point."""
    xy[0], xy[-1] = line[0], line[-1]
    for point in range(1, POINTS - 1):
        xy[point] = 0.25 * (line[point - 1] + 2 * line[point] + line[point + 1])
    for point in range(1, POINTS - 1):
        direction[point] = unit(xy[point + 1] - xy[point - 1])
    direction[0], direction[-1] = direction[1], direction[-2]
