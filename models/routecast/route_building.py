"""From a batch's lanes to each target's heading and routes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from data.vocabulary import Flag
from models.motion import Motion, travel_heading
from models.routecast.lane_graph import NO_PIECE, Lanes, build_graph, graph_row
from models.routecast.loops.compiler import can_loop
from models.routecast.loops.lane_graph import graph_in_loops
from models.routecast.loops.nearby import nearby_in_loops, nearest_course_in_loops
from models.routecast.loops.polylines import polylines_in_loops
from models.routecast.loops.route_search import routes_in_loops
from models.routecast.polylines import polylines_of, smoothed
from models.routecast.route_search import Travellers, beam_width, find_routes
from models.routecast.routes import POINTS_AHEAD, POINTS_BEHIND, ROAD_FLAGS, Routes, distances_along
from models.routecast.settings import RoutecastSettings
from models.routecast.signals import first_signals
from models.rows import rows_of
from models.select import LanesAround

_ROUTE_MARGIN = 1.25  # a route is so much longer than the reach
_SPARE_STARTS = 4  # nearby pieces that are tried, beyond the width of the beam
_PAIRS_A_BLOCK = 2**24  # of targets and lane pieces, which bounds the memory in a huge scene


def headings_and_nearby_pieces(
    lanes: Lanes, scene: Tensor, motion: Motion, settings: RoutecastSettings
) -> tuple[Tensor, Tensor]:
    """Each target's heading, or zero; and the rows of the lane graph that its routes may start on."""
    if not settings.n_routes:
        no_lane = torch.zeros_like(motion.now)
        heading = motion.facing if settings.use_heading else travel_heading(motion, no_lane, no_lane[:, :1] > 0)
        return heading, scene[:, None][:, :0]

    if can_loop(lanes.xy):
        return _search_in_loops(lanes, scene, motion, settings)
    if torch.compiler.is_compiling() or scene.shape[0] * lanes.xy.shape[1] <= _PAIRS_A_BLOCK:
        return _search(lanes, scene, motion, settings)
    blocks = torch.arange(len(scene), device=scene.device).split(max(1, _PAIRS_A_BLOCK // lanes.xy.shape[1]))
    found = [_search(lanes, scene[rows], Motion(*(values[rows] for values in motion)), settings) for rows in blocks]
    return torch.cat([heading for heading, _ in found]), torch.cat([nearby for _, nearby in found])


def _search(lanes: Lanes, scene: Tensor, motion: Motion, settings: RoutecastSettings) -> tuple[Tensor, Tensor]:
    around = LanesAround(lanes.xy, lanes.valid, scene, motion.now)
    heading = motion.facing
    if not settings.use_heading:
        course, has_lane = around.nearest_course()
        heading = travel_heading(motion, course * has_lane, has_lane)
    nearby = around.beside(heading, _starts_to_try(settings))
    return heading, graph_row(scene[:, None], nearby.item, nearby.real, lanes)


def _search_in_loops(lanes: Lanes, scene: Tensor, motion: Motion, settings: RoutecastSettings) -> tuple[Tensor, Tensor]:
    heading = motion.facing
    if not settings.use_heading:
        heading = travel_heading(motion, *nearest_course_in_loops(lanes, scene, motion.now))
    return heading, nearby_in_loops(lanes, scene, motion.now, heading, _starts_to_try(settings))


def _starts_to_try(settings: RoutecastSettings) -> int:
    return beam_width(settings.n_routes) + _SPARE_STARTS


def build_routes(
    lanes: Lanes, nearby: Tensor, targets: Travellers, to_view: Tensor, settings: RoutecastSettings
) -> Routes:
    """The free route, and after it those along the lanes."""
    spacing_m = targets.reach_m * (_ROUTE_MARGIN / POINTS_AHEAD)
    ahead_m = distances_along(spacing_m)  # [targets, POINTS]
    free_xy = F.pad(ahead_m[:, None, :, None] / settings.unit_m, (0, 1))  # [targets, 1, POINTS, 2]
    spacing = spacing_m / settings.unit_m
    if not settings.n_routes:
        pieces = free_xy.new_full(free_xy.shape[:3], NO_PIECE, dtype=torch.int64)
        no_flags = free_xy.new_zeros(1, len(Flag), dtype=torch.bool)
        return Routes(*smoothed(free_xy), spacing, *_lanes_of(pieces, no_flags), is_real=pieces[:, :, 0] == NO_PIECE)

    # Each of these steps has two forms, with the same results.
    is_looped = can_loop(lanes.xy, *targets, to_view)
    graph = (graph_in_loops if is_looped else build_graph)(lanes)
    search = routes_in_loops if is_looped else find_routes
    chains = search(graph, nearby, targets, settings.n_routes, settings.n_hops)
    draw = polylines_in_loops if is_looped else polylines_of
    xy, course, pieces = draw(graph, chains, ahead_m, free_xy, targets.now, to_view)

    signal = to_signal = None
    if settings.use_signals:
        state, distance_m = first_signals(graph, chains)
        signal, to_signal = F.pad(state, (1, 0)), F.pad(distance_m, (1, 0)) / settings.unit_m
    is_real = F.pad(chains.is_real, (1, 0), value=True)
    return Routes(xy, course, spacing, *_lanes_of(pieces, graph.flags), is_real, signal, to_signal)


def _lanes_of(pieces: Tensor, flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A route's `flags`, `start_flags` and `on_lane`. pieces: [targets, routes, POINTS]; flags: [rows, Flag]."""
    flags = flags.float()
    road_flags = flags[:, :ROAD_FLAGS].contiguous()
    return rows_of(road_flags, pieces), rows_of(flags, pieces[:, :, POINTS_BEHIND]), pieces != NO_PIECE
