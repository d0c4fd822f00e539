"""Candidate routes for all targets at once: a beam search of a fixed number of hops through the lane graph.

A CPU mostly runs loops/route_search.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.chains import IMPOSSIBLE, SEGMENTS, Chains, points_along
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from models.rows import rows_of
from utils.geometry import along_and_left, at_step, dot, length, unit

FARTHEST_START_M = 5.5  # which takes in the lanes on either side
LEAST_ALIGNMENT = 0.3  # the cosine of about 70 degrees
OVERLAP_M = 1.0  # a piece that begins so little ahead is still beside the target, as it may be outside a bend
HOPS_BACK = 2
_SPARE_ROUTES = 3  # the beam is so much wider than what is kept, since near copies are dropped
SAME_ROUTE_M = 1.0

# A route's cost, in metres: its distance from the target, and these.
ASKEW_COST = 4.0  # times one minus the cosine of its angle to the heading
BRANCH_COST = 0.3  # for each fork at which it does not take the straightest way
BRANCH_TIE_COST = BRANCH_COST / 50
TIE_COST = 1e-3  # more than rounding, so that routes that are equally good come in the same order after any motion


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
    for _ in range(HOPS_BACK):
        chains = _hop_back(graph, chains, targets)
    detours = _detours(graph)
    for branch_cost in _branch_costs(hops, detours):
        chains = _hop_forward(graph, detours, chains, targets.reach_m, branch_cost)
    return _without_near_copies(graph, chains, targets.reach_m).cheapest(routes)


def _start(graph: LaneGraph, nearby: Tensor, targets: Travellers) -> Chains:
    """A chain of one piece for each nearby piece. It is possible if the piece is beside the target and runs its way."""
    points = targets.now[:, None, None] - rows_of(graph.xy, nearby)  # [targets, nearby, 11, 2], towards the target
    befores, afters = points[:, :, :-1], points[:, :, 1:]
    segment = length(befores + afters).argmin(2)  # the one whose middle is nearest
    before, after = at_step(befores, segment), at_step(afters, segment)
    course = unit(before - after)
    into_segment_m, aside_m = along_and_left(before, course)
    piece_m = rows_of(graph.length_m, nearby)
    start_m = torch.addcmul(into_segment_m, piece_m, segment, value=1 / SEGMENTS)

    distance_m = aside_m.abs()
    alignment = dot(course, targets.heading[:, None])  # 0 for NO_PIECE, which has no course
    is_beside = (start_m > -OVERLAP_M) & (start_m < piece_m) & (distance_m < FARTHEST_START_M)
    possible = is_beside & (alignment > LEAST_ALIGNMENT)
    rank = torch.arange(nearby.shape[1], device=nearby.device)
    cost = distance_m.add(1 - alignment, alpha=ASKEW_COST).add(rank, alpha=TIE_COST)
    return Chains(nearby[..., None], start_m, cost.masked_fill(~possible, IMPOSSIBLE))


def _hop_back(graph: LaneGraph, chains: Chains, targets: Travellers) -> Chains:
    """Put the predecessor in front that best fits the way that the target came."""
    options = rows_of(graph.predecessors, chains.pieces[..., 0])  # [targets, routes, options]
    alignment = dot(rows_of(graph.course, options), targets.course_so_far[:, None, None])
    piece = options.gather(2, _best_option(alignment, options == NO_PIECE))
    start_m = chains.start_m + rows_of(graph.length_m, piece[..., 0])
    return Chains(torch.cat([piece, chains.pieces], 2), start_m, chains.cost)


def _detours(graph: LaneGraph) -> Tensor:
    """[rows, options]: 0 for each piece's straightest way on, 1 for its branches, and more where there is no way."""
    is_missing = graph.successors == NO_PIECE
    alignment = dot(rows_of(graph.end_course, graph.successors), graph.end_course[:, None])
    detours = torch.ones_like(alignment).masked_fill(is_missing, IMPOSSIBLE / BRANCH_COST)
    return detours.scatter(1, _best_option(alignment, is_missing), 0.0)


def _branch_costs(hops: int, detours: Tensor) -> tuple[Tensor, ...]:
    """For each hop, [options]. No two forks or ways cost the same."""
    way = torch.arange(1, detours.shape[1] + 1, device=detours.device)
    fork = torch.arange(2, hops + 2, device=detours.device).sqrt()
    return (BRANCH_COST + BRANCH_TIE_COST * fork[:, None] * way).unbind(0)


def _hop_forward(graph: LaneGraph, detours: Tensor, chains: Chains, reach_m: Tensor, branch_cost: Tensor) -> Chains:
    """Every route takes the straightest way on. At a fork within the target's reach, the other ways become routes."""
    tip = chains.pieces[..., -1]
    covered_m = rows_of(graph.length_m, chains.pieces).sum(2) - chains.start_m
    is_out_of_reach = covered_m >= reach_m[:, None]
    detour_cost = branch_cost.add(is_out_of_reach[..., None], alpha=IMPOSSIBLE)  # [targets, routes, options]
    costs = torch.addcmul(chains.cost[..., None], rows_of(detours, tip), detour_cost)

    cost, chosen = costs.flatten(1).topk(tip.shape[1], largest=False)
    parents = chains.take(chosen // detours.shape[1], cost)
    piece = rows_of(graph.successors, tip).flatten(1).gather(1, chosen)
    return Chains(torch.cat([parents.pieces, piece[..., None]], 2), parents.start_m, cost)


def _best_option(alignment: Tensor, is_missing: Tensor) -> Tensor:
    """[..., options] -> [..., 1]. Where there is no option, the first, which is NO_PIECE."""
    number = torch.arange(alignment.shape[-1], device=alignment.device)
    score = alignment.masked_fill(is_missing, -2.0).sub(number, alpha=TIE_COST)
    return score.argmax(-1, keepdim=True)


def _without_near_copies(graph: LaneGraph, chains: Chains, reach_m: Tensor) -> Chains:
    """A route is a copy if a cheaper one passes close by at its start, its middle and its end."""
    shares = torch.linspace(0, 1, 3, device=reach_m.device)
    probes = points_along(graph, chains, reach_m[:, None] * shares).xy  # [targets, routes, 3, 2]
    apart_m = length(probes[:, :, None] - probes[:, None]).amax(3)  # [targets, routes, routes]
    is_cheaper = chains.cost[:, None] < chains.cost[:, :, None]
    is_copy = ((apart_m < SAME_ROUTE_M) & is_cheaper).any(2)
    return chains._replace(cost=chains.cost.masked_fill(is_copy, IMPOSSIBLE))
