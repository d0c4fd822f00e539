"""The routes that each target could take: the lane graph, a beam search through it, and a route's own coordinates.

A CPU mostly runs the graph, the search and the polylines in routes_cpu.py. Change the two files together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.road_map import Signal
from data.vocabulary import PIECE_POINTS, Flag
from models.layers import LOG2_E, rows_of, soft_weight
from utils.geometry import along_and_left, at_step, dot, length, stack_last, unit

# --- The lanes of a whole batch as one graph, in tables that a search can step through ---


NO_PIECE = 0  # the graph's first row is empty, and leads only to itself
MOST_SUCCESSORS = 4
MOST_PREDECESSORS = 3


class LaneBatch(NamedTuple):
    """The lane pieces of a `Batch`."""

    xy: Tensor  # [scenes, pieces, 11, 2]
    flags: Tensor  # [scenes, pieces, Flag]
    valid: Tensor  # [scenes, pieces]
    links: Tensor  # [scenes, links, 2]; -1 is padding
    signal: Tensor | None = None  # [scenes, pieces] of Signal


class LaneGraph(NamedTuple):
    """The lanes of all scenes, with one row a piece, scene after scene."""

    xy: Tensor  # [rows, 11, 2]
    flags: Tensor  # [rows, Flag]
    length_m: Tensor  # [rows]
    direction: Tensor  # [rows, 2]: its direction from end to end
    end_direction: Tensor  # [rows, 2]: its direction where it ends
    successors: Tensor  # [rows, 4], filled up with NO_PIECE
    predecessors: Tensor  # [rows, 3]
    signal: Tensor | None = None  # [rows]

    @property
    def geometry_and_links(self) -> list[Tensor]:
        return [self.xy, self.length_m, self.direction, self.end_direction, self.successors, self.predecessors]


def graph_row(scene: Tensor, piece: Tensor, is_real: Tensor, lanes: LaneBatch) -> Tensor:
    return (piece + (1 + scene * lanes.xy.shape[1])) * is_real  # or NO_PIECE, which is 0


def build_graph(lanes: LaneBatch) -> LaneGraph:
    xy = as_rows(lanes.xy)
    scene = torch.arange(lanes.links.shape[0], device=xy.device)[:, None, None]
    links = graph_row(scene, lanes.links, lanes.links >= 0, lanes).flatten(0, 1)  # [links, 2]
    successors, predecessors = _link_tables(links, xy.shape[0])
    first_and_last_but_one = xy[:, :: PIECE_POINTS - 2]
    direction, end_direction = unit(xy[:, -1:] - first_and_last_but_one).unbind(1)
    return LaneGraph(
        xy=xy,
        flags=as_rows(lanes.flags),
        length_m=length(xy[:, 1:] - xy[:, :-1]).sum(1),
        direction=direction,
        end_direction=end_direction,
        successors=successors,
        predecessors=predecessors[:, :MOST_PREDECESSORS],
        signal=None if lanes.signal is None else as_rows(lanes.signal),
    )


def as_rows(values: Tensor) -> Tensor:
    """Flatten scenes, after a row of zeros: [scenes, items, ...] -> [1 + scenes x items, ...]."""
    return torch.cat([values.new_zeros(1, *values.shape[2:]), values.flatten(0, 1)])


def _link_tables(links: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return where each row's links lead, forwards and backwards: each [rows, 4].

    Each column takes the highest destination that is not yet taken. The backward table's rows follow the forward one's.
    """
    before, after = links.unbind(1)
    source, destination = torch.cat([before, after + rows]), torch.cat([after, before])
    no_links = destination.new_full((2 * rows,), NO_PIECE)
    columns = [no_links.scatter_reduce(0, source, destination, "amax")]
    while len(columns) < MOST_SUCCESSORS:
        destination = destination.masked_fill(destination == rows_of(columns[-1], source), NO_PIECE)
        columns.append(no_links.scatter_reduce(0, source, destination, "amax"))
    table = torch.stack(columns, 1)
    return table[:rows], table[rows:]


# --- Routes as chains of lane pieces, and the points at given distances along them ---


SEGMENTS = PIECE_POINTS - 1
IMPOSSIBLE = 1e6  # the cost from which a route counts as missing
SHORTEST_PIECE_M = 1e-3


class Chains(NamedTuple):
    """Each target's routes, the cheapest first."""

    pieces: Tensor  # [targets, routes, chain], rows of the graph. NO_PIECE fills up either end
    start_m: Tensor  # [targets, routes]: how far along its chain the target is
    cost: Tensor  # [targets, routes]

    @property
    def is_real(self) -> Tensor:
        return self.cost < IMPOSSIBLE

    def take(self, route: Tensor, cost: Tensor) -> Chains:
        """Keep these routes, at this cost. Both are [targets, kept routes]."""
        pieces = self.pieces.gather(1, route[..., None].expand(-1, -1, self.pieces.shape[2]))
        return Chains(pieces, self.start_m.gather(1, route), cost)

    def cheapest(self, count: int) -> Chains:
        cost, route = self.cost.topk(count, largest=False)
        return self.take(route, cost)


class ChainPoints(NamedTuple):
    xy: Tensor  # [targets, routes, points, 2]
    piece: Tensor  # [targets, routes, points]: the one that holds each point, or else the first or the last
    along_m: Tensor  # [targets, routes, points], from the chain's beginning
    chain_m: Tensor  # [targets, routes, 1]: the length of the chain

    def pieces_within_chain(self) -> Tensor:
        """Return each point's piece, or NO_PIECE for the points past either end."""
        return self.piece.masked_fill((self.along_m < 0) | (self.along_m > self.chain_m), NO_PIECE)


def points_on_chains(graph: LaneGraph, chains: Chains, ahead_m: Tensor) -> ChainPoints:
    """Find the points `ahead_m` of each target, [targets, points]. Past either end, a route goes straight on."""
    lengths_m = rows_of(graph.length_m, chains.pieces)  # [targets, routes, chain]
    ends_m = lengths_m.cumsum(2)
    along_m = chains.start_m[..., None] + ahead_m[:, None]

    # Find the piece that holds each point, or else the first or the last one.
    pieces_so_far = (chains.pieces != NO_PIECE).cumsum(2)
    first = (pieces_so_far == 0).sum(2, keepdim=True)
    last = pieces_so_far.argmax(2, keepdim=True)  # which takes the first of equal values
    passed = (along_m[:, :, None] > ends_m[..., None]).sum(2, dtype=torch.int32)
    link = passed.maximum(first).minimum(last)
    piece = chains.pieces.gather(2, link)

    # A piece's points are evenly spaced, so the share of its length leads straight to the segment.
    piece_m = lengths_m.clamp_min(SHORTEST_PIECE_M).gather(2, link)
    place = SEGMENTS * (1 + (along_m - ends_m.gather(2, link)) / piece_m)
    segment = place.clamp(0, SEGMENTS - 1).long()
    point = segment.add(piece, alpha=PIECE_POINTS)
    every_point = graph.xy.flatten(0, 1)
    before, after = rows_of(every_point[:-1], point), rows_of(every_point[1:], point)
    xy = torch.addcmul(before, after - before, (place - segment)[..., None])
    return ChainPoints(xy, piece, along_m, ends_m[..., -1:])


# --- The beam search, for all targets at once, with a fixed number of hops ---


FARTHEST_START_M = 5.5  # which takes in the lanes on either side
LEAST_ALIGNMENT = 0.3  # the cosine of about 70 degrees
OVERLAP_M = 1.0  # a piece that begins so little ahead is still beside the target, as it may be outside a bend
HOPS_BACK = 2
_SPARE_ROUTES = 3  # the beam's routes beyond those that are kept, since near copies are dropped
SAME_ROUTE_M = 1.0

# A route's cost, in metres: its distance from the target, and these.
ASKEW_COST = 4.0  # times one minus the cosine of its angle to the heading
BRANCH_COST = 0.3  # for each fork at which it does not take the straightest way
BRANCH_TIE_COST = BRANCH_COST / 50
TIE_COST = 1e-3  # more than rounding, so that routes that are equally good come in the same order after any motion


class SearchState(NamedTuple):
    """What the search needs to know of the targets, in the scene's frame."""

    now: Tensor  # [targets, 2]
    heading: Tensor  # [targets, 2]
    direction_so_far: Tensor  # [targets, 2]: its direction over the whole past
    reach_m: Tensor  # [targets]: how far it may get


def beam_width(routes: int) -> int:
    return routes + _SPARE_ROUTES


@torch.no_grad()
def find_routes(graph: LaneGraph, nearby: Tensor, targets: SearchState, routes: int, hops: int) -> Chains:
    """Find each target's cheapest routes. `nearby`, [targets, at least the beam's width], are their first pieces."""
    chains = _start(graph, nearby, targets).cheapest(beam_width(routes))
    for _ in range(HOPS_BACK):
        chains = _hop_back(graph, chains, targets)
    detours = _detours(graph)
    for branch_cost in _branch_costs(hops, detours):
        chains = _hop_forward(graph, detours, chains, targets.reach_m, branch_cost)
    return _without_near_copies(graph, chains, targets.reach_m).cheapest(routes)


def _start(graph: LaneGraph, nearby: Tensor, targets: SearchState) -> Chains:
    """Start a chain on each nearby piece. It is possible if the piece is beside the target and runs its way."""
    points = targets.now[:, None, None] - rows_of(graph.xy, nearby)  # [targets, nearby, 11, 2], towards the target
    befores, afters = points[:, :, :-1], points[:, :, 1:]
    segment = length(befores + afters).argmin(2)  # the one whose middle is nearest
    before, after = at_step(befores, segment), at_step(afters, segment)
    direction = unit(before - after)
    into_segment_m, aside_m = along_and_left(before, direction)
    piece_m = rows_of(graph.length_m, nearby)
    start_m = torch.addcmul(into_segment_m, piece_m, segment, value=1 / SEGMENTS)

    distance_m = aside_m.abs()
    alignment = dot(direction, targets.heading[:, None])  # 0 for NO_PIECE, which has no direction
    is_beside = (start_m > -OVERLAP_M) & (start_m < piece_m) & (distance_m < FARTHEST_START_M)
    possible = is_beside & (alignment > LEAST_ALIGNMENT)
    rank = torch.arange(nearby.shape[1], device=nearby.device)
    cost = distance_m.add(1 - alignment, alpha=ASKEW_COST).add(rank, alpha=TIE_COST)
    return Chains(nearby[..., None], start_m, cost.masked_fill(~possible, IMPOSSIBLE))


def _hop_back(graph: LaneGraph, chains: Chains, targets: SearchState) -> Chains:
    """Put the predecessor in front that best fits the way that the target came."""
    options = rows_of(graph.predecessors, chains.pieces[..., 0])  # [targets, routes, options]
    alignment = dot(rows_of(graph.direction, options), targets.direction_so_far[:, None, None])
    piece = options.gather(2, _best_option(alignment, options == NO_PIECE))
    start_m = chains.start_m + rows_of(graph.length_m, piece[..., 0])
    return Chains(torch.cat([piece, chains.pieces], 2), start_m, chains.cost)


def _detours(graph: LaneGraph) -> Tensor:
    """Return [rows, options]: 0 for each piece's straightest way on, 1 for its branches, more where there is none."""
    is_missing = graph.successors == NO_PIECE
    alignment = dot(rows_of(graph.end_direction, graph.successors), graph.end_direction[:, None])
    detours = torch.ones_like(alignment).masked_fill(is_missing, IMPOSSIBLE / BRANCH_COST)
    return detours.scatter(1, _best_option(alignment, is_missing), 0.0)


def _branch_costs(hops: int, detours: Tensor) -> tuple[Tensor, ...]:
    """Return the cost of each way on, [options], for each hop. No two forks or ways cost the same."""
    way = torch.arange(1, detours.shape[1] + 1, device=detours.device)
    fork = torch.arange(2, hops + 2, device=detours.device).sqrt()
    return (BRANCH_COST + BRANCH_TIE_COST * fork[:, None] * way).unbind(0)


def _hop_forward(graph: LaneGraph, detours: Tensor, chains: Chains, reach_m: Tensor, branch_cost: Tensor) -> Chains:
    """Extend each route the straightest way. At a fork within the target's reach, the other ways become routes."""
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
    """Choose the best aligned option: [..., options] -> [..., 1]. Without one, the first, which is NO_PIECE."""
    number = torch.arange(alignment.shape[-1], device=alignment.device)
    score = alignment.masked_fill(is_missing, -2.0).sub(number, alpha=TIE_COST)
    return score.argmax(-1, keepdim=True)


def _without_near_copies(graph: LaneGraph, chains: Chains, reach_m: Tensor) -> Chains:
    """Rule out each route that a cheaper one passes close by at its start, its middle and its end."""
    shares = torch.linspace(0, 1, 3, device=reach_m.device)
    probes = points_on_chains(graph, chains, reach_m[:, None] * shares).xy  # [targets, routes, 3, 2]
    apart_m = length(probes[:, :, None] - probes[:, None]).amax(3)  # [targets, routes, routes]
    is_cheaper = chains.cost[:, None] < chains.cost[:, :, None]
    is_copy = ((apart_m < SAME_ROUTE_M) & is_cheaper).any(2)
    return chains._replace(cost=chains.cost.masked_fill(is_copy, IMPOSSIBLE))


# --- Chains as evenly spaced polylines, in each target's frame ---


class RouteLines(NamedTuple):
    """The lines of the free route, and then of those along the lanes. An absent route copies the free one."""

    xy: Tensor  # [targets, routes, POINTS, 2]
    direction: Tensor  # [targets, routes, POINTS, 2]
    pieces: Tensor  # [targets, routes, POINTS]: the row of the lane graph that holds each point, or NO_PIECE


def polylines_of(
    graph: LaneGraph, chains: Chains, ahead_m: Tensor, free_xy: Tensor, now: Tensor, to_view: Tensor
) -> RouteLines:
    """Lay out the chains as points. `(xy - now) @ to_view` is in a target's frame.

    ahead_m: [targets, POINTS]; free_xy: [targets, 1, POINTS, 2].
    """
    is_real = chains.is_real[..., None]
    points = points_on_chains(graph, chains, ahead_m)
    local = ((points.xy.flatten(1, 2) - now[:, None]) @ to_view).view_as(points.xy)
    xy = torch.cat([free_xy, torch.where(is_real[..., None], local, free_xy)], 1)
    pieces = F.pad(points.pieces_within_chain() * is_real, (0, 0, 1, 0), value=NO_PIECE)
    return RouteLines(*smoothed(xy), pieces)


def smoothed(xy: Tensor) -> tuple[Tensor, Tensor]:
    """Round a polyline's corners, and return it with its direction at each point. All are [..., points, 2]."""
    inner = (xy[..., :-2, :].add(xy[..., 1:-1, :], alpha=2) + xy[..., 2:, :]) / 4
    xy = torch.cat([xy[..., :1, :], inner, xy[..., -1:, :]], -2)
    direction = unit(xy[..., 2:, :] - xy[..., :-2, :])
    return xy, torch.cat([direction[..., :1, :], direction, direction[..., -1:, :]], -2)


# --- A route's coordinates: the distance along it, from the point beside the target, and the offset to its left ---


POINTS_BEHIND = 10
POINTS_AHEAD = 29
POINTS = POINTS_BEHIND + 1 + POINTS_AHEAD
ROAD_FLAGS = Flag.INTERSECTION + 1  # the first four flags: the turns, traffic control and intersections


class Routes(NamedTuple):
    """Each target's routes, in its frame. Route 0 is the free one, straight along the heading, which all have."""

    xy: Tensor  # [targets, routes, POINTS, 2]
    direction: Tensor  # [targets, routes, POINTS, 2]: the direction there
    spacing: Tensor  # [targets]: from one point to the next
    flags: Tensor  # [targets, routes, POINTS, ROAD_FLAGS], as 1 or 0: compiled code is slow to store a bool
    start_flags: Tensor  # [targets, routes, Flag]: all those of the lane beside the target
    pieces: Tensor  # [targets, routes, POINTS]: the rows of the lane graph; NO_PIECE where it goes on without a lane
    is_real: Tensor  # [targets, routes]
    signal: Tensor | None = None  # [targets, routes] of Signal: the first ahead, for a network that reads signals
    to_signal: Tensor | None = None  # [targets, routes]: the distance to its stop line

    def along(self, values: Tensor) -> Tensor:
        """Look up lane pieces' values, or 0 off the lanes: [scenes, pieces, ...] -> [targets, routes, POINTS, ...]."""
        return rows_of(as_rows(values), self.pieces)


def distances_along(spacing: Tensor) -> Tensor:
    """Return the distance of each of a route's points from the target: [targets] -> [targets, POINTS]."""
    return spacing[:, None] * torch.arange(-POINTS_BEHIND, POINTS_AHEAD + 1, device=spacing.device)


def project(routes: Routes, xy: Tensor) -> tuple[Tensor, Tensor]:
    """Return points, [targets, n, 2], in each route's coordinates, and its direction there: [targets, routes, n, 2].

    The nearest point of the route is a soft choice, so that a small move never makes the coordinates jump.
    """
    line_x, line_y = routes.xy.unbind(-1)  # each [targets, routes, POINTS]
    # Minus the squared distance, expanded into one product. The term |point|² is the same all along a route.
    line_terms = torch.stack([line_x, line_y, dot(routes.xy, routes.xy)], 2)
    bits_per_square = 2 * LOG2_E / routes.spacing.square()
    point_terms = F.pad(xy, (0, 1), value=-0.5) * bits_per_square[:, None, None]
    closeness = point_terms[:, None] @ line_terms  # [targets, routes, n, POINTS]
    weight = soft_weight(closeness.sub_(closeness.detach().amax(3, keepdim=True)))

    # The route's position, direction and distance along, each as a mean by those weights.
    along = distances_along(routes.spacing)[:, None].expand_as(line_x)
    table = torch.stack([line_x, line_y, *routes.direction.unbind(-1), along, torch.ones_like(line_x)], 2)
    sums, total = (table @ weight.mT).movedim(2, 0).contiguous().split(5)  # [5 and 1, targets, routes, n]
    foot, direction, foot_along = (sums / total).movedim(0, -1).split(2, -1)

    direction = unit(direction)
    ahead, left = along_and_left(-foot + xy[:, None], direction)
    return stack_last([foot_along[..., 0] + ahead, left]), direction


def lay_on(routes: Routes, along: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `project`: from coordinates, [targets, routes, n], to points and directions, [targets, routes, n, 2]."""
    place = along / routes.spacing[:, None, None] + POINTS_BEHIND
    segment = place.detach().nan_to_num().clamp(0, POINTS - 2).long()
    share = place - segment  # outside 0 to 1 beyond the route's ends

    def interpolated(values: Tensor, share: Tensor) -> Tensor:
        """[targets, routes, POINTS, 2] -> [2, targets, routes, n]."""
        planes, index = values.movedim(-1, 0), segment.expand(2, -1, -1, -1)
        return torch.lerp(planes[..., :-1].gather(3, index), planes[..., 1:].gather(3, index), share)

    direction = unit(interpolated(routes.direction, share.detach().clamp(0, 1)).movedim(0, -1))
    cos, sin = direction.unbind(-1)
    xy = interpolated(routes.xy, share) + left * torch.stack([-sin, cos])
    return xy.movedim(0, -1), direction


# --- The first traffic signal ahead on each route ---


_PASSED_M = 2.0  # how far behind a target a signal still counts, since some drivers stop over the line
_MEANINGS = (
    (Signal.STOP, Signal.ARROW_STOP),
    (Signal.CAUTION, Signal.ARROW_CAUTION),
    (Signal.GO, Signal.ARROW_GO),
    (Signal.FLASHING_STOP, Signal.FLASHING_CAUTION),
)


def first_signals(graph: LaneGraph, chains: Chains) -> tuple[Tensor, Tensor]:
    """Return the first signal's state, or UNKNOWN, and the metres to its stop line: both [targets, routes]."""
    assert graph.signal is not None
    state = rows_of(graph.signal, chains.pieces)  # [targets, routes, chain]
    lengths_m = rows_of(graph.length_m, chains.pieces)
    ahead_m = lengths_m.cumsum(2) - lengths_m - chains.start_m[..., None]  # a stop line is where its piece begins
    counts = (state != Signal.UNKNOWN.value) & (ahead_m > -_PASSED_M) & chains.is_real[..., None]
    is_first = counts & (counts.long().cumsum(2) == 1)
    return (state * is_first).sum(2), (ahead_m * is_first).sum(2)


def signal_features(state: Tensor, nearness: Tensor, braking: Tensor) -> Tensor:
    """Describe the signals: each [targets, routes] -> [targets, routes, channels], or 0 if unknown."""
    means = torch.stack([(state == one.value) | (state == other.value) for one, other in _MEANINGS], 2).float()
    is_arrow = (state >= Signal.ARROW_STOP.value) & (state <= Signal.ARROW_GO.value)
    return torch.cat([means, means * nearness[..., None], means * braking[..., None], is_arrow[..., None].float()], 2)
