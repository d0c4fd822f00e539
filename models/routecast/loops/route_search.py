"""Candidate routes for one target after another: a beam search through the lane graph."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from models.routecast.chains import IMPOSSIBLE, SEGMENTS, Chains
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from models.routecast.loops.chains import point_along
from models.routecast.loops.compiler import compiled, on_tensors
from models.routecast.loops.lane_graph import Graph, graph_of
from models.routecast.loops.maths import along_and_left, as_points, dot, length, unit
from models.routecast.route_search import (
    ASKEW_COST,
    BRANCH_COST,
    BRANCH_TIE_COST,
    FARTHEST_START_M,
    HOPS_BACK,
    LEAST_ALIGNMENT,
    OVERLAP_M,
    SAME_ROUTE_M,
    TIE_COST,
    Travellers,
    beam_width,
)


class Beam(NamedTuple):
    """One target's `Chains`, the cheapest first. Its free places come last, and cost IMPOSSIBLE."""

    pieces: np.ndarray  # [routes, chain]
    start_m: np.ndarray  # [routes]
    cost: np.ndarray  # [routes]


def routes_in_loops(graph: LaneGraph, nearby: Tensor, targets: Travellers, routes: int, hops: int) -> Chains:
    """nearby: [targets, pieces], those that a route may start on."""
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
    nearby, now, heading, course_so_far, reach_m, *graph, pieces, start_m, cost = arrays
    travellers = (as_points(now), as_points(heading), as_points(course_so_far), reach_m)
    _search_for_all(graph_of(*graph), nearby, travellers, beam_width(cost.shape[1]), Beam(pieces, start_m, cost))


@compiled
def _search_for_all(
    graph: Graph, nearby: np.ndarray, travellers: tuple[np.ndarray, ...], width: int, found: Beam
) -> None:
    """Fills `found`. It, `nearby` and the travellers have the targets as their first axis."""
    now, heading, course_so_far, reach_m = travellers
    targets, _, chain_length = found.pieces.shape
    for target in range(targets):
        beam = _empty_beam(width, chain_length)
        _start(graph, nearby[target], now[target], heading[target], beam)
        _hop_back(graph, beam, course_so_far[target])
        for hop in range(chain_length - HOPS_BACK - 1):
            beam = _hop_forward(graph, beam, hop, reach_m[target])

        kept = Beam(found.pieces[target], found.start_m[target], found.cost[target])
        for route in range(_size(beam)):
            if not _is_near_copy(graph, beam, route, reach_m[target]):
                _offer(kept, beam.pieces[route], beam.start_m[route], beam.cost[route])


@compiled
def _start(graph: Graph, nearby: np.ndarray, now: complex, heading: complex, beam: Beam) -> None:
    """A chain of one piece for each nearby piece that is beside the target and runs its way."""
    chain = np.full(beam.pieces.shape[1], NO_PIECE)
    for rank, piece in enumerate(nearby):
        xy = graph.xy[piece]
        segment = _nearest_segment(xy, now)
        course = unit(xy[segment + 1] - xy[segment])
        into_segment_m, aside_m = along_and_left(now - xy[segment], course)
        start_m = into_segment_m + graph.length_m[piece] * segment / SEGMENTS
        alignment = dot(course, heading)  # 0 for NO_PIECE, which has no course
        is_beside = -OVERLAP_M < start_m < graph.length_m[piece] and abs(aside_m) < FARTHEST_START_M
        if is_beside and alignment > LEAST_ALIGNMENT:
            chain[HOPS_BACK] = piece
            _offer(beam, chain, start_m, abs(aside_m) + ASKEW_COST * (1 - alignment) + TIE_COST * rank)


@compiled
def _nearest_segment(xy: np.ndarray, point: complex) -> int:
    """The one whose middle is nearest."""
    nearest, least_m = 0, np.inf
    for segment in range(SEGMENTS):
        distance_m = length(point - 0.5 * (xy[segment] + xy[segment + 1]))
        if distance_m < least_m:
            nearest, least_m = segment, distance_m
    return nearest


@compiled
def _hop_back(graph: Graph, beam: Beam, course_so_far: complex) -> None:
    """Puts the predecessors in front that best fit the way that the target came."""
    for route in range(_size(beam)):
        for link in range(HOPS_BACK, 0, -1):
            options = graph.predecessors[beam.pieces[route, link]]
            piece = options[_best_option(options, graph.course, course_so_far)]
            beam.pieces[route, link - 1] = piece
            beam.start_m[route] += graph.length_m[piece]


@compiled
def _hop_forward(graph: Graph, beam: Beam, hop: int, reach_m: float) -> Beam:
    """Every route takes the straightest way on. At a fork within the target's reach, the other ways become routes."""
    longer = _empty_beam(len(beam.cost), beam.pieces.shape[1])
    tip = HOPS_BACK + hop
    for route in range(_size(beam)):
        chain, start_m, cost = beam.pieces[route], beam.start_m[route], beam.cost[route]
        covered_m = -start_m
        for piece in chain:
            covered_m += graph.length_m[piece]
        options = graph.successors[chain[tip]]
        straightest = _best_option(options, graph.end_course, graph.end_course[chain[tip]])
        for way, piece in enumerate(options):
            chain[tip + 1] = piece
            if way == straightest:
                _offer(longer, chain, start_m, cost)
            elif piece != NO_PIECE and covered_m < reach_m:
                _offer(longer, chain, start_m, cost + BRANCH_COST + BRANCH_TIE_COST * np.sqrt(hop + 2) * (way + 1))
    return longer


@compiled
def _best_option(options: np.ndarray, courses: np.ndarray, wanted: complex) -> int:
    """The one whose course is most like the wanted one. Where there is no option, the first, which is NO_PIECE."""
    best, best_score = 0, -np.inf
    for option, piece in enumerate(options):
        score = dot(courses[piece], wanted) - TIE_COST * option
        if piece != NO_PIECE and score > best_score:
            best, best_score = option, score
    return best


@compiled
def _is_near_copy(graph: Graph, beam: Beam, route: int, reach_m: float) -> bool:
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
