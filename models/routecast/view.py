"""What each target sees, in a frame of its own: its past, its neighbours and its routes."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths
from data.spec import steps_in
from data.vocabulary import OTHER_SIDE, Flag
from models.inputs import (
    Choice,
    LanesAround,
    Motion,
    cheapest,
    measured_motion,
    motion_of,
    search_in_blocks,
    travel_heading,
)
from models.layers import rows_of
from models.routecast.jit import can_loop
from models.routecast.mixture import Mixture
from models.routecast.routes import (
    NO_PIECE,
    POINTS_AHEAD,
    POINTS_BEHIND,
    ROAD_FLAGS,
    LaneBatch,
    Routes,
    SearchState,
    beam_width,
    build_graph,
    distances_along,
    find_routes,
    first_signals,
    graph_row,
    polylines_of,
    smoothed,
)
from models.routecast.routes_cpu import (
    graph_in_loops,
    nearby_in_loops,
    nearest_direction_in_loops,
    polylines_in_loops,
    routes_in_loops,
)
from models.routecast.settings import RoutecastSettings
from utils.geometry import at_step, dot, frame_of, length, stack_last, unit

_ACCELERATION = 2.2  # units a second squared, by which a target may outrun its present speed
_SHORTEST_REACH = 18.0  # in units
_PRESENT_S = 0.3  # an agent is a neighbour only if it was seen so recently
_DISTANCE_COST = 0.2  # of a neighbour's distance from the target, beside its distance from the target's way


class Neighbours(NamedTuple):
    """The agents that each target sees, in its frame. Each field is [targets, neighbours, ...]."""

    xy: Tensor
    velocity: Tensor  # recent
    overall: Tensor  # the velocity over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # as in `Motion`, and then the share of the steps at which it was seen
    is_real: Tensor


class View(NamedTuple):
    """What each target sees, in its own frame. Lengths are in the model's unit."""

    past: Tensor  # [targets, steps, 2]
    seen: Tensor  # [targets, steps]
    velocity: Tensor  # [targets, 2]
    lost_s: Tensor  # [targets]: the time since it was last seen
    identity: Tensor  # [targets, channels]: as in `Motion`
    is_mirrored: Tensor  # [targets]
    neighbours: Neighbours
    routes: Routes
    turned: Tensor | None = None  # [targets, steps]: the sine of its measured heading then, from the present one


class Frames(NamedTuple):
    """The targets' own frames: `local @ frame.mT + anchor` is in the scene's frame."""

    anchor: Tensor  # [targets, 2]
    frame: Tensor  # [targets, 2, 2]
    has_heading: Tensor  # [targets]; False for one that has never moved and has nothing around it


def build_view(
    observed: Paths, kind: Tensor, ego: Tensor, lanes: LaneBatch, targets: Tensor, settings: RoutecastSettings
) -> tuple[View, Frames]:
    """Build each target's view and frame. `targets` is [targets, 2]: the scene and the agent of each."""
    scene, agent = targets.unbind(1)
    if settings.reads_signals and lanes.signal is None:
        lanes = lanes._replace(signal=torch.zeros_like(lanes.valid, dtype=torch.int64))  # none is known
    everyone = motion_of(observed, kind, ego, settings.use_heading, settings.g_step_s)
    if not settings.use_focal:
        everyone = everyone._replace(identity=F.pad(everyone.identity[..., :-1], (0, 1)))
    motion = Motion(*(values[scene, agent] for values in everyone))
    reach_m = _reach_m(motion, settings)

    offsets = rows_of(everyone.now, scene) - motion.now[:, None]  # [targets, agents, 2]
    distance_m = length(offsets)
    is_other = torch.arange(kind.shape[1], device=kind.device) != agent[:, None]
    is_neighbour = rows_of(_is_present(observed, settings), scene) & is_other

    heading, nearby = headings_and_nearby_pieces(lanes, scene, motion, settings)
    if not settings.use_heading:  # a measured heading is always there
        heading = _or_towards_nearest(heading, offsets, distance_m, is_neighbour)
    frames = _frames(motion.now, heading)
    to_view = frames.frame / settings.unit_m

    local = offsets @ frames.frame
    chosen = _choose_neighbours(local, distance_m, is_neighbour, reach_m, settings.n_agents)
    share_seen = observed.valid.float().mean(2, keepdim=True)
    table = torch.cat([everyone.velocity, everyone.overall, everyone.facing, everyone.identity, share_seen], 2)
    velocity, overall, facing, identity = chosen.rows(table, scene).tensor_split([2, 4, 6], 2)
    neighbours = Neighbours(
        xy=local.gather(1, chosen.item[..., None].expand(-1, -1, 2)) / settings.unit_m,
        velocity=velocity @ to_view,
        overall=overall @ to_view,
        facing=facing @ frames.frame,
        identity=identity,
        is_real=chosen.real,
    )
    state = SearchState(motion.now, heading, unit(motion.overall + heading), reach_m)
    view = View(
        past=motion.past @ to_view,
        seen=observed.valid[scene, agent],
        velocity=(motion.velocity[:, None] @ to_view)[:, 0],
        lost_s=(settings.g_obs_len - 1 - motion.last) * settings.g_step_s,
        identity=motion.identity,
        is_mirrored=torch.zeros_like(frames.has_heading),
        neighbours=neighbours,
        routes=build_routes(lanes, nearby, state, to_view, settings),
        turned=_turned(observed, targets, motion.last) if settings.use_turning else None,
    )
    return view, frames


def _turned(observed: Paths, targets: Tensor, last: Tensor) -> Tensor:
    heading = measured_motion(observed, needed_by="net.use_turning")[0][targets.unbind(1)]  # [targets, steps]
    return (heading - at_step(heading[..., None], last)).sin() * observed.valid[targets.unbind(1)]


def _reach_m(motion: Motion, settings: RoutecastSettings) -> Tensor:
    """Return how far each target may get within the horizon."""
    steady_m = length(motion.velocity.detach()) * settings.horizon_s
    speeding_up_m = settings.unit_m * _ACCELERATION * settings.horizon_s**2 / 2
    return (steady_m + speeding_up_m).clamp_min(settings.unit_m * _SHORTEST_REACH)


def _or_towards_nearest(heading: Tensor, offsets: Tensor, distance_m: Tensor, is_neighbour: Tensor) -> Tensor:
    """Turn a target that has no heading of its own, and no lane, towards the nearest agent."""
    nearest = cheapest(distance_m, is_neighbour, 1)
    towards_nearest = unit(at_step(offsets, nearest.item[:, 0])) * nearest.real
    return torch.where(_is_direction(heading)[:, None], heading, towards_nearest)


def _is_direction(heading: Tensor) -> Tensor:
    """Whether a heading is a unit vector, and not zero."""
    return dot(heading, heading) > 0.25


def _frames(anchor: Tensor, heading: Tensor) -> Frames:
    has_heading = _is_direction(heading)
    x_axis = torch.eye(2, device=heading.device)[0]
    return Frames(anchor, frame_of(torch.where(has_heading[:, None], heading, x_axis)), has_heading)


def _is_present(observed: Paths, settings: RoutecastSettings) -> Tensor:
    """Whether each agent was seen recently enough to be a neighbour: [scenes, agents]."""
    return observed.valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(2)


def _choose_neighbours(local: Tensor, distance_m: Tensor, is_neighbour: Tensor, reach_m: Tensor, count: int) -> Choice:
    """Choose the agents nearest to the target and to the way ahead of it. local: [targets, agents, 2]."""
    along, left = local.unbind(-1)
    beyond = along - along.relu().minimum(reach_m[:, None])  # either end of the way
    off_the_way_m = length(stack_last([beyond, left]))
    return cheapest(off_the_way_m.add(distance_m, alpha=_DISTANCE_COST), is_neighbour, count)


# --- Each target's heading and routes ---


_ROUTE_MARGIN = 1.25  # a route's length, as a multiple of the reach
_SPARE_STARTS = 4  # nearby pieces that are tried, beyond the width of the beam


def headings_and_nearby_pieces(
    lanes: LaneBatch, scene: Tensor, motion: Motion, settings: RoutecastSettings
) -> tuple[Tensor, Tensor]:
    """Return each target's heading, or zero; and the rows of the lane graph that its routes may start on."""
    if not settings.n_routes:
        no_lane = torch.zeros_like(motion.now)
        heading = motion.facing if settings.use_heading else travel_heading(motion, no_lane, no_lane[:, :1] > 0)
        return heading, scene[:, None][:, :0]

    if can_loop(lanes.xy):
        return _search_in_loops(lanes, scene, motion, settings)
    heading, nearby = search_in_blocks(partial(_search, lanes, settings), scene, motion, lanes.xy.shape[1])
    return heading, nearby


def _search(lanes: LaneBatch, settings: RoutecastSettings, scene: Tensor, motion: Motion) -> tuple[Tensor, Tensor]:
    around = LanesAround(lanes.xy, lanes.valid, scene, motion.now)
    heading = motion.facing
    if not settings.use_heading:
        direction, has_lane = around.nearest_direction()
        heading = travel_heading(motion, direction * has_lane, has_lane)
    nearby = around.beside(heading, _starts_to_try(settings))
    return heading, graph_row(scene[:, None], nearby.item, nearby.real, lanes)


def _search_in_loops(
    lanes: LaneBatch, scene: Tensor, motion: Motion, settings: RoutecastSettings
) -> tuple[Tensor, Tensor]:
    heading = motion.facing
    if not settings.use_heading:
        heading = travel_heading(motion, *nearest_direction_in_loops(lanes, scene, motion.now))
    return heading, nearby_in_loops(lanes, scene, motion.now, heading, _starts_to_try(settings))


def _starts_to_try(settings: RoutecastSettings) -> int:
    return beam_width(settings.n_routes) + _SPARE_STARTS


def build_routes(
    lanes: LaneBatch, nearby: Tensor, targets: SearchState, to_view: Tensor, settings: RoutecastSettings
) -> Routes:
    """Build the free route, and after it those along the lanes."""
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
    xy, direction, pieces = draw(graph, chains, ahead_m, free_xy, targets.now, to_view)

    signal = to_signal = None
    if settings.use_signals:
        state, distance_m = first_signals(graph, chains)
        signal, to_signal = F.pad(state, (1, 0)), F.pad(distance_m, (1, 0)) / settings.unit_m
    is_real = F.pad(chains.is_real, (1, 0), value=True)
    return Routes(xy, direction, spacing, *_lanes_of(pieces, graph.flags), is_real, signal, to_signal)


def _lanes_of(pieces: Tensor, flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return routes' `flags`, `start_flags` and `pieces`. pieces: [targets, routes, POINTS]; flags: [rows, Flag]."""
    flags = flags.float()
    road_flags = flags[:, :ROAD_FLAGS].contiguous()
    return rows_of(road_flags, pieces), rows_of(flags, pieces[:, :, POINTS_BEHIND]), pieces


# --- Mirrored views: left and right exchanged, which doubles the training data and steadies a forecast ---
# The network is told which views are mirrored, so that it can still learn on which side of the road people drive.


def randomly_mirrored(view: View) -> View:
    """Mirror about half of the targets, for training."""
    return _mirrored(view, torch.rand_like(view.lost_s) < 0.5)


def with_mirror_image(view: View) -> View:
    """Double the rows for a forecast: the targets as they are, and then mirrored."""
    return _joined(view, _mirrored(view, ~view.is_mirrored))


def with_flipped(xy: Tensor) -> Tensor:
    """Double points in the same way: [targets, ..., 2] -> [2 x targets, ..., 2]."""
    x, y = xy.unbind(-1)
    return stack_last([torch.cat([x, x]), torch.cat([y, -y])])


def mirrored_back(mixture: Mixture, is_mirrored: Tensor) -> Mixture:
    """Undo the mirroring in a mixture. is_mirrored: [targets]."""
    signs = _signs(is_mirrored)
    return mixture._replace(mean=_flip(mixture.mean, signs), direction=_flip(mixture.direction, signs))


def pooled(both: Mixture) -> Mixture:
    """Join the two rows a target of `with_mirror_image` into one, with twice the components."""
    halves = (values.unflatten(0, (2, -1)).unbind(0) for values in both)
    mixture = Mixture._make(torch.cat(pair, 1) for pair in halves)
    return mixture._replace(log_weight=mixture.log_weight.log_softmax(1))


def _mirrored(view: View, is_mirrored: Tensor) -> View:
    """Mirror the targets that `is_mirrored` marks, [targets]. No target may be mirrored yet."""
    others, routes, signs = view.neighbours, view.routes, _signs(is_mirrored)
    return view._replace(
        past=_flip(view.past, signs),
        velocity=_flip(view.velocity, signs),
        is_mirrored=is_mirrored,
        turned=None if view.turned is None else view.turned * signs[:, 1:],
        neighbours=others._replace(
            xy=_flip(others.xy, signs),
            velocity=_flip(others.velocity, signs),
            overall=_flip(others.overall, signs),
            facing=_flip(others.facing, signs),
        ),
        routes=routes._replace(
            xy=_flip(routes.xy, signs),
            direction=_flip(routes.direction, signs),
            flags=_exchanged(routes.flags, is_mirrored),
            start_flags=_exchanged(routes.start_flags, is_mirrored),
        ),
    )


def _exchanged(flags: Tensor, is_mirrored: Tensor) -> Tensor:
    """Exchange left and right in the mirrored targets' flags: [targets, ..., all flags or the first few]."""
    planes = flags.unbind(-1)
    other_side = [planes[flag] for flag in OTHER_SIDE[: len(planes)]]
    plain, image = torch.stack([*planes, *other_side]).chunk(2)
    is_mirrored = is_mirrored.view(-1, *[1] * (flags.ndim - 2))
    return plain.lerp(image, is_mirrored.float()).movedim(0, -1)


def _signs(is_mirrored: Tensor) -> Tensor:
    """Return what x and y are multiplied by: [targets] -> [targets, 2]."""
    return F.pad(1 - 2.0 * is_mirrored[None], (0, 0, 1, 0), value=1.0).T


def _flip(xy: Tensor, signs: Tensor) -> Tensor:
    """Multiply points, [targets, ..., 2], by their target's signs."""
    axes_between = [1] * (xy.ndim - 2)
    return xy * signs.view(-1, *axes_between, 2)


def _joined(plain: Any, image: Any) -> Any:
    """Concatenate two views, tensor by tensor. A view holds tensors, records of them, and None."""
    if isinstance(plain, Tensor):
        return torch.cat([plain, image])
    if plain is None:
        return None
    return type(plain)(*(_joined(*pair) for pair in zip(plain, image, strict=True)))
