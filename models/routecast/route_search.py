"""Candidate routes for all targets at once: a beam search of a fixed number of hops through the lane graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from data.vocabulary import PIECE_POINTS
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from models.rows import rows_of
from utils.geometry import at_step, dot, length, unit

_SEGMENTS = PIECE_POINTS - 1
_FARTHEST_START_M = 5.5  # which takes in the lanes on either side
_LEAST_ALIGNMENT = 0.3  # the cosine of about 70 degrees
_OVERLAP_M = 1.0  # a piece that begins so little ahead is still beside the target, as it may be outside a bend
_HOPS_BACK = 2
_SPARE_ROUTES = 3  # the beam is so much wider than what is kept, since near copies are dropped
_SAME_ROUTE_M = 1.0

# A route's cost, in metres: its distance from the target, and these.
_ASKEW_COST = 4.0  # times one minus the cosine of its angle to the heading
_BRANCH_COST = 0.3  # for each fork at which it does not take the straightest way
_TIE_COST = 1e-3  # more than rounding, so that routes that are equally good come in the same order after any motion
_IMPOSSIBLE = 1e6


class Chains(NamedTuple):
    """Each target's routes as chains of lane pieces, the cheapest first."""

    pieces: Tensor  # [targets, routes, chain], rows of the graph. NO_PIECE fills up either end
    start_m: Tensor  # [targets, routes]: how far along its chain the target is
    cost: Tensor  # [targets, routes]

    @property
    def is_real(self) -> Tensor:
        return self.cost < _IMPOSSIBLE

    def take(self, route: Tensor) -> "Chains":
        """route: [targets, kept routes]."""
        pieces = self.pieces.gather(1, route[..., None].expand(-1, -1, self.pieces.shape[2]))
        return Chains(pieces, self.start_m.gather(1, route), self.cost.gather(1, route))

    def cheapest(self, count: int) -> "Chains":
        return self.take(self.cost.topk(count, largest=False).indices)


class Travellers(NamedTuple):
    """What the search needs to know of the targets, in the scene's frame."""

    now: Tensor  # [targets, 2]
    heading: Tensor  # [targets, 2]
    course_so_far: Tensor  # [targets, 2]: its direction over the whole past
    reach_m: Tensor  # [targets]: how far it may get


def beam_width(routes: int) -> int:
    return routes + _SPARE_ROUTES


@torch.no_grad()
def find_routes(graph: LaneGraph, nearby: Tensor, targets: Travellers, routes: int, hops: int) -> Chains:
    """nearby: [targets, at least `beam_width(routes)`], the pieces that a route may start on."""
    chains = _start(graph, nearby, targets).cheapest(beam_width(routes))
    for _ in range(_HOPS_BACK):
        chains = _hop_back(graph, chains, targets)
    is_straightest = _straightest_ways(graph)
    for hop in range(hops):
        chains = _hop_forward(graph, is_straightest, chains, targets.reach_m, hop)
    return _without_near_copies(graph, chains, targets.reach_m).cheapest(routes)


def points_along(graph: LaneGraph, chains: Chains, ahead_m: Tensor) -> tuple[Tensor, Tensor]:
    """The points at distances from each target, [targets, points], along each of its routes; and their pieces.

    The results are [targets, routes, points, 2] and [targets, routes, points]. Past either end of its chain a route
    goes straight on, and its piece is NO_PIECE.
    """
    lengths_m = rows_of(graph.length_m, chains.pieces)  # [targets, routes, chain]
    ends_m = lengths_m.cumsum(2)
    wanted_m = chains.start_m[..., None] + ahead_m[:, None]  # [targets, routes, points], from the chain's beginning

    # Find the piece that holds each point, or else the first or the last one.
    is_piece = chains.pieces != NO_PIECE
    first = is_piece.long().argmax(2, keepdim=True)
    last = first + (is_piece.sum(2, keepdim=True) - 1).clamp_min(0)
    passed = (wanted_m[:, :, None] > ends_m[..., None]).sum(2, dtype=torch.int32)
    link = torch.where(passed < first, first, passed.long().minimum(last))
    piece = chains.pieces.gather(2, link)

    # A piece's points are evenly spaced, so the share of its length leads straight to the segment.
    piece_m = lengths_m.gather(2, link).clamp_min(1e-3)
    place = _SEGMENTS * (1 + (wanted_m - ends_m.gather(2, link)) / piece_m)
    segment = place.floor().clamp(0, _SEGMENTS - 1)
    point = piece * PIECE_POINTS + segment.long()
    every_point = graph.xy.flatten(0, 1)
    before, after = rows_of(every_point, point), rows_of(every_point, point + 1)
    xy = before + (after - before) * (place - segment)[..., None]
    on_the_map = (wanted_m >= 0) & (wanted_m <= ends_m[..., -1:])
    return xy, torch.where(on_the_map, piece, NO_PIECE)


def _start(graph: LaneGraph, nearby: Tensor, targets: Travellers) -> Chains:
    """A chain of one piece for each nearby piece. It is possible if the piece is beside the target and runs its way."""
    points = rows_of(graph.xy, nearby) - targets.now[:, None, None]  # [targets, nearby, 11, 2]
    segment = length(points[:, :, :-1] + points[:, :, 1:]).argmin(2)  # the one whose middle is nearest
    before, after = at_step(points, segment), at_step(points, segment + 1)
    course = unit(after - before)
    into_segment_m = -dot(before, course)
    piece_m = rows_of(graph.length_m, nearby)
    start_m = piece_m * segment / _SEGMENTS + into_segment_m

    distance_m = length(before + course * into_segment_m[..., None])
    alignment = dot(course, targets.heading[:, None])
    is_beside = (start_m > -_OVERLAP_M) & (start_m < piece_m) & (distance_m < _FARTHEST_START_M)
    possible = is_beside & (alignment > _LEAST_ALIGNMENT) & (nearby != NO_PIECE)
    rank = torch.arange(nearby.shape[1], device=nearby.device)
    cost = distance_m + _ASKEW_COST * (1 - alignment) + _TIE_COST * rank
    return Chains(nearby[..., None], start_m, torch.where(possible, cost, _IMPOSSIBLE))


def _hop_back(graph: LaneGraph, chains: Chains, targets: Travellers) -> Chains:
    """Put the predecessor in front that best fits the way that the target came."""
    options = rows_of(graph.predecessors, chains.pieces[..., 0])  # [targets, routes, options]
    chord = rows_of(graph.xy[:, -1] - graph.xy[:, 0], options)
    alignment = dot(unit(chord), targets.course_so_far[:, None, None])
    piece = options.gather(2, _best_option(alignment, options))
    start_m = chains.start_m + rows_of(graph.length_m, piece[..., 0])
    return Chains(torch.cat([piece, chains.pieces], 2), start_m, chains.cost)


def _straightest_ways(graph: LaneGraph) -> Tensor:
    """Marks one successor of each piece: [rows, options]."""
    options = graph.successors
    alignment = dot(rows_of(graph.end_course, options), graph.end_course[:, None])
    return torch.arange(options.shape[1], device=options.device) == _best_option(alignment, options)


def _hop_forward(graph: LaneGraph, is_straightest: Tensor, chains: Chains, reach_m: Tensor, hop: int) -> Chains:
    """Every route takes the straightest way on. At a fork within the target's reach, the other ways become routes."""
    tip = chains.pieces[..., -1]
    options = rows_of(graph.successors, tip)  # [targets, routes, options]
    number = torch.arange(options.shape[2], device=tip.device)

    covered_m = rows_of(graph.length_m, chains.pieces).sum(2) - chains.start_m
    is_branch = (options != NO_PIECE) & (covered_m < reach_m[:, None])[..., None]
    branch_cost = _BRANCH_COST * (1 + (number + 1) * (hop + 2) ** 0.5 / 50)  # no two forks or ways cost the same
    added = torch.where(rows_of(is_straightest, tip), 0.0, torch.where(is_branch, branch_cost, _IMPOSSIBLE))

    cost, chosen = (chains.cost[..., None] + added).flatten(1).topk(tip.shape[1], largest=False)
    parents = chains.take(chosen // options.shape[2])
    piece = options.flatten(1).gather(1, chosen)
    return Chains(torch.cat([parents.pieces, piece[..., None]], 2), parents.start_m, cost)


def _best_option(alignment: Tensor, options: Tensor) -> Tensor:
    """[..., options] -> [..., 1]. Where there is no option, the first, which is NO_PIECE."""
    number = torch.arange(options.shape[-1], device=options.device)
    score = torch.where(options == NO_PIECE, -2.0, alignment) - _TIE_COST * number
    return score.argmax(-1, keepdim=True)


def _without_near_copies(graph: LaneGraph, chains: Chains, reach_m: Tensor) -> Chains:
    """A route is a copy if a cheaper one passes close by at its start, its middle and its end."""
    shares = torch.arange(3, device=reach_m.device) / 2
    probes, _ = points_along(graph, chains, reach_m[:, None] * shares)  # [targets, routes, 3, 2]
    apart_m = length(probes[:, :, None] - probes[:, None]).amax(3)  # [targets, routes, routes]
    is_cheaper = chains.cost[:, None] < chains.cost[:, :, None]
    is_copy = ((apart_m < _SAME_ROUTE_M) & is_cheaper).any(2)
    return chains._replace(cost=torch.where(is_copy, _IMPOSSIBLE, chains.cost))
