"""What each target sees, in a frame of its own: its past, its neighbours and its routes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths
from data.spec import steps_in
from data.vocabulary import OTHER_SIDE, Flag
from models.motion import Motion, motion_of, travel_heading
from models.routecast.lane_graph import NO_PIECE, Lanes, build_graph, graph_row, look_up
from models.routecast.route_search import Travellers, beam_width, find_routes, points_along
from models.routecast.routes import POINTS, POINTS_AHEAD, Routes, distances_along, smoothed
from models.routecast.settings import RoutecastSettings
from models.select import Choice, LanesAround, cheapest
from utils.geometry import frame_of, length, unit

_ACCELERATION = 2.2  # units a second squared, by which a target may outrun its present speed
_SHORTEST_REACH = 18.0  # in units
_ROUTE_MARGIN = 1.25  # a route is so much longer than the reach
_SPARE_STARTS = 4  # nearby pieces that are tried, beyond the width of the beam
_PRESENT_S = 0.3  # an agent is a neighbour only if it was seen so recently
_DISTANCE_COST = 0.2  # of a neighbour's distance from the target, beside its distance from the target's way
_PAIRS_A_BLOCK = 2**24  # of targets and lane pieces, which bounds the memory in a huge scene


class Neighbours(NamedTuple):
    """Each [targets, neighbours, ...]."""

    xy: Tensor
    velocity: Tensor  # recent
    overall: Tensor  # the velocity over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # as in `Motion`, and then the share of the steps at which it was seen
    is_real: Tensor


class View(NamedTuple):
    """Lengths are in the model's unit."""

    past: Tensor  # [targets, steps, 2]
    seen: Tensor  # [targets, steps]
    velocity: Tensor  # [targets, 2]
    lost_s: Tensor  # [targets]: the time since it was last seen
    identity: Tensor  # [targets, channels]
    neighbours: Neighbours
    routes: Routes


class Frames(NamedTuple):
    """`local @ frame.mT + anchor` is in the scene's frame."""

    anchor: Tensor  # [targets, 2]
    frame: Tensor  # [targets, 2, 2]
    has_heading: Tensor  # [targets]; False for one that has never moved and has nothing around it


def build_view(
    observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, settings: RoutecastSettings
) -> tuple[View, Frames]:
    """targets: [targets, 2], the scene and the agent of each."""
    scene, agent = targets.unbind(1)
    everyone = motion_of(observed, kind, ego, settings.use_heading, settings.g_step_s)
    if not settings.use_focal:
        everyone = everyone._replace(identity=F.pad(everyone.identity[..., :-1], (0, 1)))
    motion = Motion(*(values[scene, agent] for values in everyone))
    speeding_up_m = settings.unit_m * _ACCELERATION * settings.horizon_s**2 / 2
    reach_m = length(motion.velocity.detach()) * settings.horizon_s + speeding_up_m
    reach_m = reach_m.clamp_min(settings.unit_m * _SHORTEST_REACH)

    # Each target's frame. One that has no heading of its own, and no lane, faces the nearest agent.
    offsets = everyone.now[scene] - motion.now[:, None]  # [targets, agents, 2]
    is_neighbour = _is_present(observed, settings)[scene] & (torch.arange(kind.shape[1], device=kind.device) != agent[:, None])
    heading, nearby = _headings_and_nearby_pieces(lanes, scene, motion, settings)
    nearest = cheapest(length(offsets), is_neighbour, 1)
    towards_nearest = unit(nearest.rows(everyone.now, scene)[:, 0] - motion.now) * nearest.real
    heading = torch.where(length(heading)[:, None] > 0.5, heading, towards_nearest)
    has_heading = length(heading) > 0.5
    x_axis = (torch.arange(2, device=heading.device) == 0).float()
    frames = Frames(motion.now, frame_of(torch.where(has_heading[:, None], heading, x_axis)), has_heading)
    to_view = frames.frame / settings.unit_m

    chosen = _choose_neighbours(offsets @ frames.frame, is_neighbour, reach_m, settings.n_agents)
    identity = torch.cat([everyone.identity, observed.valid.float().mean(2, keepdim=True)], 2)
    neighbours = Neighbours(
        xy=(chosen.rows(everyone.now, scene) - motion.now[:, None]) @ to_view,
        velocity=chosen.rows(everyone.velocity, scene) @ to_view,
        overall=chosen.rows(everyone.overall, scene) @ to_view,
        facing=chosen.rows(everyone.facing, scene) @ frames.frame,
        identity=chosen.rows(identity, scene),
        is_real=chosen.real,
    )
    travellers = Travellers(motion.now, heading, unit(motion.overall + heading), reach_m)
    view = View(
        past=motion.past @ to_view,
        seen=observed.valid[scene, agent],
        velocity=(motion.velocity[:, None] @ to_view)[:, 0],
        lost_s=(settings.g_obs_len - 1 - motion.last) * settings.g_step_s,
        identity=motion.identity,
        neighbours=neighbours,
        routes=_build_routes(lanes, nearby, travellers, to_view, settings),
    )
    return view, frames


def with_mirror_image(view: View) -> View:
    """Twice the rows: the targets as they are, and then with left and right exchanged."""

    def twice(values: Tensor) -> Tensor:
        return torch.cat([values, values])

    def flipped(xy: Tensor) -> Tensor:
        return torch.cat([xy, flip(xy)])

    others, routes = view.neighbours, view.routes
    other_side = torch.stack([routes.flags[..., flag] for flag in OTHER_SIDE], -1)
    return View(
        past=flipped(view.past),
        seen=twice(view.seen),
        velocity=flipped(view.velocity),
        lost_s=twice(view.lost_s),
        identity=twice(view.identity),
        neighbours=Neighbours(
            xy=flipped(others.xy),
            velocity=flipped(others.velocity),
            overall=flipped(others.overall),
            facing=flipped(others.facing),
            identity=twice(others.identity),
            is_real=twice(others.is_real),
        ),
        routes=Routes(
            xy=flipped(routes.xy),
            course=flipped(routes.course),
            spacing=twice(routes.spacing),
            flags=torch.cat([routes.flags, other_side]),
            on_lane=twice(routes.on_lane),
            is_real=twice(routes.is_real),
        ),
    )


def flip(xy: Tensor) -> Tensor:
    return torch.stack([xy[..., 0], -xy[..., 1]], -1)


def _is_present(observed: Paths, settings: RoutecastSettings) -> Tensor:
    """[scenes, agents]."""
    return observed.valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(2)


def _choose_neighbours(offsets: Tensor, is_neighbour: Tensor, reach_m: Tensor, count: int) -> Choice:
    """Those nearest to the target and to the way ahead of it. offsets: [targets, agents, 2], in its frame."""
    along, left = offsets.unbind(-1)
    off_the_way = torch.stack([along - along.clamp_min(0).minimum(reach_m[:, None]), left], -1)
    return cheapest(length(off_the_way) + _DISTANCE_COST * length(offsets), is_neighbour, count)


def _headings_and_nearby_pieces(
    lanes: Lanes, scene: Tensor, motion: Motion, settings: RoutecastSettings
) -> tuple[Tensor, Tensor]:
    """Each target's heading, or zero; and the rows of the lane graph that its routes may start on."""
    if not settings.n_routes:
        no_lane = torch.zeros_like(motion.now)
        heading = motion.facing if settings.use_heading else travel_heading(motion, no_lane, no_lane[:, :1] > 0)
        return heading, scene[:, None][:, :0]

    def search(scene: Tensor, motion: Motion) -> tuple[Tensor, Tensor]:
        spare_xy, spare_valid = F.pad(lanes.xy, (0, 0, 0, 0, 0, 1)), F.pad(lanes.valid, (0, 1))  # for want of any lane
        around = LanesAround(spare_xy, spare_valid, scene, motion.now)
        course, has_lane = around.nearest_course()
        heading = motion.facing if settings.use_heading else travel_heading(motion, course * has_lane, has_lane)
        nearby = around.beside(heading, beam_width(settings.n_routes) + _SPARE_STARTS)
        return heading, graph_row(scene[:, None], nearby.item, nearby.real, lanes)

    if torch.compiler.is_compiling() or scene.shape[0] * lanes.xy.shape[1] <= _PAIRS_A_BLOCK:
        return search(scene, motion)
    blocks = torch.arange(len(scene), device=scene.device).split(max(1, _PAIRS_A_BLOCK // lanes.xy.shape[1]))
    found = [search(scene[rows], Motion(*(values[rows] for values in motion))) for rows in blocks]
    return torch.cat([heading for heading, _ in found]), torch.cat([nearby for _, nearby in found])


def _build_routes(
    lanes: Lanes, nearby: Tensor, targets: Travellers, to_view: Tensor, settings: RoutecastSettings
) -> Routes:
    """The free route, and after it those along the lanes."""
    spacing_m = _ROUTE_MARGIN * targets.reach_m / POINTS_AHEAD
    ahead_m = distances_along(spacing_m)  # [targets, POINTS]
    xy = F.pad(ahead_m[:, None, :, None], (0, 1)) / settings.unit_m  # [targets, 1, POINTS, 2]
    is_real = torch.ones_like(xy[:, :, 0, 0], dtype=torch.bool)
    on_lane = ~is_real[..., None].expand(-1, -1, POINTS)
    flags = on_lane[..., None].expand(-1, -1, -1, len(Flag))
    if settings.n_routes:
        graph = build_graph(lanes)
        chains = find_routes(graph, nearby, targets, settings.n_routes, settings.n_hops)
        points, pieces = points_along(graph, chains, ahead_m)
        local = ((points.flatten(1, 2) - targets.now[:, None]) @ to_view).view_as(points)
        xy = torch.cat([xy, torch.where(chains.is_real[..., None, None], local, xy)], 1)
        pieces = F.pad(pieces * chains.is_real[..., None], (0, 0, 1, 0), value=NO_PIECE)
        flags, on_lane = look_up(graph.flags, pieces), pieces != NO_PIECE
        is_real = torch.cat([is_real, chains.is_real], 1)
    return Routes(*smoothed(xy), spacing_m / settings.unit_m, flags, on_lane, is_real)
