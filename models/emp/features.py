"""EMP's inputs. A view is the scene as one target sees it: from its position, with x along its heading."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch, from_host
from data.road_map import ABSENT, Element, Part
from data.vocabulary import Kind
from models.city_frame import rounded, rounded_tracks
from models.map_lines import joined, lines_of, whole_map_of
from models.motion import measured_motion, seen_twice
from models.rows import rows_by_group, rows_or_zeros
from utils.geometry import at_step, direction, frame_of, is_within, length, unit
from utils.masks import last_seen

STEP_CHANNELS = 5  # the move from the step before, the change in speed, whether it is seen, and the step's number
POINT_CHANNELS = 3  # the offset from the lane's middle, and whether it lies within the range
POSE_CHANNELS = 4  # x, y, cos and sin
OTHER_TYPE = 3
_TYPES = {Kind.VEHICLE: 0, Kind.BUS: 0, Kind.PEDESTRIAN: 1, Kind.MOTORCYCLIST: 2, Kind.CYCLIST: 2}
_RANGE_M = 150.0
_BESIDE_LANE_M = 5.0
_LANE_POINTS = 20
_BOUNDARY_POINTS = 50  # at which a lane is tested for being in range
_DISTANCES_AT_ONCE = 2**24  # between agents and lane points, which bounds the memory


class Agents(NamedTuple):
    """Packed view after view. A view's target is its first agent."""

    steps: Tensor  # [agents, steps, STEP_CHANNELS]
    seen: Tensor  # [agents, steps]
    kind: Tensor  # [agents]
    pose: Tensor  # [agents, POSE_CHANNELS]
    of_view: Tensor  # [views, most agents]: their rows, or ABSENT
    in_batch: Tensor  # [agents]: each one's number in its scene
    xy: Tensor  # [agents, 2]: where it is now, in the scene's frame


class Lanes(NamedTuple):
    points: Tensor  # [lanes, points, POINT_CHANNELS]
    pose: Tensor  # [lanes, POSE_CHANNELS]
    of_view: Tensor  # [views, most lanes]


class Views(NamedTuple):
    agents: Agents
    lanes: Lanes
    anchor: Tensor  # [views, 2]
    frame: Tensor  # [views, 2, 2]
    targets: Tensor  # [views, 2]: the scene and the agent of each one's target
    focal: Tensor  # [scenes]


def build_views(data: Batch, index: Tensor, focal: Tensor) -> Views:
    valid = data.observed.valid
    heading, velocity = measured_motion(data.observed, needed_by="EMP")
    xy = rounded_tracks(data)
    last = last_seen(valid)  # [scenes, agents]; for all but a rare target, it is now
    now_xy, facing = at_step(xy, last), direction(at_step(heading[..., None], last)[..., 0])
    scene, target = index.unbind(1)
    anchor, frame = now_xy[scene, target], frame_of(facing[scene, target])
    lanes, lane_xy = _lanes(data, scene, anchor, frame)

    # Each view takes its scene's agents in turn, from its own target on.
    turn = torch.arange(valid.shape[1], device=xy.device)
    candidate = (target[:, None] + turn) % len(turn)  # [views, agents]
    offset = (now_xy[scene[:, None], candidate] - anchor[:, None]) @ frame
    is_kept = valid[scene[:, None], candidate, -1] & (length(offset) <= _RANGE_M) & _beside_a_lane(offset, lane_xy)
    view, column = (is_kept | (turn == 0)).nonzero().unbind(1)
    chosen = scene[view], candidate[view, column]

    agents = Agents(
        steps=_steps(xy[chosen], length(velocity[chosen]), valid[chosen], frame[view]),
        seen=valid[chosen],
        kind=from_host([_TYPES.get(kind, OTHER_TYPE) for kind in Kind], xy.device)[data.kind[chosen]],
        pose=torch.cat([offset[view, column], (facing[chosen][:, None] @ frame[view])[:, 0]], 1),
        of_view=rows_by_group(view, len(index)),
        in_batch=chosen[1],
        xy=now_xy[chosen],
    )
    return Views(agents, lanes, anchor, frame, index, focal)


def _steps(xy: Tensor, speed: Tensor, seen: Tensor, frame: Tensor) -> Tensor:
    """xy: [agents, steps, 2]; speed, seen: [agents, steps]; frame: [agents, 2, 2]."""
    change = torch.cat([xy.diff(dim=1) @ frame, speed.diff(dim=1)[..., None]], 2)
    change = F.pad(change, (0, 0, 1, 0)) * seen_twice(seen)[..., None]
    number = torch.arange(seen.shape[1], device=seen.device).expand_as(seen)
    return torch.cat([change, seen[..., None], number[..., None]], 2)


def _lanes(data: Batch, scene: Tensor, anchor: Tensor, frame: Tensor) -> tuple[Lanes, Tensor]:
    """Also each view's lane points, [views, most lanes × points, 2], with infinity for padding."""
    centre, boundaries, of_scene = _whole_lanes(data)
    rows = of_scene[scene]  # [views, lanes]
    along_city = rows_or_zeros(boundaries, rows) - anchor[:, None, None]
    in_range = (along_city.abs() < _RANGE_M).all(3).any(2) & (rows != ABSENT)

    xy = (rows_or_zeros(centre, rows) - anchor[:, None, None]) @ frame[:, None]  # [views, lanes, points, 2]
    is_inside = (xy.abs() <= _RANGE_M).all(3, keepdim=True)
    is_kept = in_range & is_inside.flatten(2).any(2)
    view, column = is_kept.nonzero().unbind(1)
    xy, is_inside = xy[view, column], is_inside[view, column]
    before, after = xy[:, _LANE_POINTS // 2 - 1], xy[:, _LANE_POINTS // 2]
    middle = (before + after) / 2

    xy = xy * is_inside  # a point outside the range moves to the target, as in the authors' code
    lanes = Lanes(
        points=torch.cat([xy - middle[:, None], is_inside], 2),
        pose=torch.cat([middle, unit(after - before)], 1),
        of_view=rows_by_group(view, len(scene)),
    )
    padded_xy = rows_or_zeros(xy, lanes.of_view).masked_fill((lanes.of_view == ABSENT)[..., None, None], torch.inf)
    return lanes, padded_xy.flatten(1, 2)


def _whole_lanes(data: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Each lane's centre points and boundary points, [lanes, points, 2] in its scene's frame, and each scene's rows."""
    road_map = whole_map_of(data)
    scene, element = (road_map.element_kind == Element.LANE).nonzero().unbind(1)
    left, right = (lines_of(road_map, scene, element, part) for part in (Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY))
    has_both = (left.vertices > 0) & (right.vertices > 0)
    if not has_both.all():
        given_centre = lines_of(road_map, scene, element, Part.CENTRE)
        left, right = left.where(has_both, given_centre), right.where(has_both, given_centre)

    sides = joined([left, right])
    centre = sides.resampled(_LANE_POINTS, axes=3).xyz[..., :2].unflatten(0, (2, len(scene))).mean(0)
    boundaries = torch.cat(sides.resampled(_BOUNDARY_POINTS, axes=2).xyz[..., :2].tensor_split(2), 1)
    origin = data.origin[scene, None]
    return rounded(centre, origin), rounded(boundaries, origin), rows_by_group(scene, len(data))


@torch.no_grad()
def _beside_a_lane(agent_xy: Tensor, lane_xy: Tensor) -> Tensor:
    """[views, agents, 2], [views, points, 2] -> [views, agents]."""
    views_at_once = max(1, _DISTANCES_AT_ONCE // (agent_xy.shape[1] * lane_xy.shape[1]))
    found = []
    for agents, points in zip(agent_xy.split(views_at_once), lane_xy.split(views_at_once), strict=True):
        found.append(is_within(agents[:, :, None], points[:, None], _BESIDE_LANE_M).any(2))
    return torch.cat(found)
