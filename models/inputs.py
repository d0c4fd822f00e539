"""What several networks build their inputs from: each agent's motion, its nearest lanes and agents, and map lines."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch, MapBatch, Paths
from data.road_map import ABSENT, Part
from data.spec import steps_in
from data.vocabulary import Kind
from utils.arrays import last_seen
from utils.errors import UserError
from utils.geometry import at_step, direction_of, length, points_along, unit

# --- How each agent has moved, from its observed steps alone ---


IDENTITY_CHANNELS = len(Kind) + 2
_RECENT_S = 0.7  # without measured velocities, the time over which the present one is fitted
_HAS_TRAVELLED_M_S = 1.0  # below these speeds a direction is mostly noise, and a lane's is the better guess
_IS_TRAVELLING_M_S = 1.5
_AT_REST_M_S = 1e-3


class Motion(NamedTuple):
    """A summary of how agents have moved, in the scene's frame.

    Each field is [scenes, agents, ...] or [targets, ...].
    """

    last: Tensor  # the last step seen
    now: Tensor  # the position then
    past: Tensor  # [..., steps, 2], measured from `now`
    velocity: Tensor  # recent
    overall: Tensor  # the velocity over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # the kind; whether it is the ego vehicle; whether it is the focal agent


def measured_motion(observed: Paths, needed_by: str) -> tuple[Tensor, Tensor]:
    """Return the headings, [scenes, agents, steps], and the velocities, [scenes, agents, steps, 2]."""
    if observed.heading is None or observed.velocity is None:
        raise UserError(f"{needed_by} needs measured headings and velocities, and these scenes have none.")
    return observed.heading, observed.velocity


def seen_twice(valid: Tensor) -> Tensor:
    """Whether an agent is seen at a step and at the one before, so that its move is known: [..., steps]."""
    return F.pad(valid[..., 1:] & valid[..., :-1], (1, 0))


def motion_of(observed: Paths, kind: Tensor, ego: Tensor, use_heading: bool, step_s: float) -> Motion:
    last = last_seen(observed.valid)
    now = at_step(observed.xy, last)
    past = (observed.xy - now[:, :, None]) * observed.valid[..., None]
    if use_heading:
        headings, velocities = measured_motion(observed, needed_by="net.use_heading")
        velocity, overall = at_step(velocities, last), _fit_velocity(past, observed.valid[:, :, None], step_s)[:, :, 0]
        facing = direction_of(at_step(headings[..., None], last)[..., 0])
    else:
        recent_steps = steps_in(_RECENT_S, step_s, at_least=2)
        recent = torch.arange(past.shape[2], device=now.device) > last[..., None] - recent_steps
        steps = torch.stack([observed.valid & recent, observed.valid], 2)
        velocity, overall = _fit_velocity(past, steps, step_s).unbind(2)
        facing = torch.zeros_like(now)

    is_kind = kind[..., None] == torch.arange(len(Kind), device=kind.device)
    is_focal = (torch.arange(kind.shape[1], device=kind.device) == 0).expand_as(ego)
    identity = torch.cat([is_kind.float(), ego[..., None].float(), 2 * is_focal[..., None].float()], -1)
    return Motion(last, now, past, velocity, overall, facing, identity)


def travel_heading(motion: Motion, lane_heading: Tensor, has_lane: Tensor) -> Tensor:
    """Return the way that each agent is going; else the way it has come; else its lane's: [targets, 2].

    With none of these the heading is zero, and the agent can only stay put.
    """
    heading = lane_heading
    for velocity, least_m_s in ((motion.overall, _HAS_TRAVELLED_M_S), (motion.velocity, _IS_TRAVELLING_M_S)):
        speed = length(velocity)[:, None]
        trusted = (speed > least_m_s) | (~has_lane & (speed > _AT_REST_M_S))
        heading = torch.where(trusted, velocity / speed, heading)
    return heading


def _fit_velocity(xy: Tensor, valid: Tensor, step_s: float) -> Tensor:
    """Fit a velocity to each choice of steps, [..., choices, steps], by least squares: [..., choices, 2]."""
    weight = valid.float()
    time = torch.arange(valid.shape[-1], device=xy.device) * step_s
    mean_time = (weight * time).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp_min(1)
    centred = weight * (time - mean_time)
    spread = (centred * centred).sum(-1, keepdim=True).clamp_min(0.1 * step_s**2)  # so one step gives zero
    return centred @ xy / spread


# --- Choosing the few agents and lane pieces that each target will see ---


_ABSENT_COST = 1e9
TIE_M = 1e-4  # added for each index, and larger than rounding, so that a scene always gets the same choice
TIE_CYCLE = 2048  # more pieces than a real scene has. Without it, a high index would be worth metres in a huge one
WRONG_WAY_M = 5.0
SHORTEST_HALF_M = 0.01  # a shorter piece has no direction
_OFF_CENTRE = 0.3  # metres of cost for a metre from the middle of the corridor
_PAIRS_AT_ONCE = 2**23  # of a target and a lane piece: more than a usual batch has, and about 400 MB
_PAIRS_PER_BLOCK = 2**20


class Choice(NamedTuple):
    """The items, such as agents or lane pieces, that were chosen for each target."""

    item: Tensor  # [targets, count]
    real: Tensor  # False where a scene has too few

    def rows(self, values: Tensor, scene: Tensor) -> Tensor:
        """Look up the chosen items' values: [scenes, items, ...] -> [targets, count, ...]."""
        flat = (scene[:, None] * values.shape[1] + self.item).flatten()
        return values.flatten(0, 1).index_select(0, flat).unflatten(0, (-1, self.item.shape[1]))


def cheapest(cost: Tensor, present: Tensor, count: int) -> Choice:
    """Choose each target's `count` present items of lowest cost, [targets, items]. Ties go by index."""
    order = torch.arange(cost.shape[1], device=cost.device) % TIE_CYCLE
    cost = F.pad(cost.detach().add(order, alpha=TIE_M).where(present, _ABSENT_COST), (0, count), value=_ABSENT_COST)
    found, index = cost.topk(count, largest=False)
    real = found < _ABSENT_COST
    return Choice(index * real, real)


def corridor_cost(x: Tensor, y: Tensor, heading: Tensor, reach: Tensor) -> Tensor:
    """Return how far offsets, [targets, items], lie from the stretch of road that a target may cover."""
    cos, sin, half = heading[:, :1], heading[:, 1:], reach[:, None] / 2
    along, across = (x * cos + y * sin - half).abs(), y * cos - x * sin
    return _OFF_CENTRE * along + ((along - half).relu().square() + across.square()).sqrt()


class LanesAround:
    """Searches all lane pieces of each target's scene, by their middles and directions."""

    def __init__(self, lane_xy: Tensor, lane_valid: Tensor, scene: Tensor, anchor: Tensor) -> None:
        lane_xy, anchor = lane_xy.detach(), anchor.detach()  # what follows leads to a choice, which has no gradient
        chord = lane_xy[:, :, -1] - lane_xy[:, :, 0]
        table = torch.cat([lane_xy[:, :, 5], unit(chord), length(chord)[..., None] / 2], -1).permute(2, 0, 1)
        x, y, self.cos, self.sin, self.half = table.contiguous().index_select(1, scene).unbind(0)
        self.x, self.y, self.present = x - anchor[:, :1], y - anchor[:, 1:], lane_valid[scene]
        self._has_direction = self.present & (self.half > SHORTEST_HALF_M)

        along = torch.addcmul(self.x * self.cos, self.y, self.sin)
        across = torch.addcmul(self.x * self.sin, self.y, self.cos, value=-1)
        self._distance_m = (along.abs() - self.half).relu() + across.abs()

    def nearest_direction(self) -> tuple[Tensor, Tensor]:
        """Return the direction of the closest piece, [targets, 2], and whether there is one."""
        closest = cheapest(self._distance_m, self._has_direction, 1)
        return torch.cat([self.cos.gather(1, closest.item), self.sin.gather(1, closest.item)], 1), closest.real

    def beside(self, heading: Tensor, count: int) -> Choice:
        """Choose the closest pieces that run each target's way."""
        return cheapest(self._distance_m + self._wrong_way_m(heading), self._has_direction, count)

    def ahead(self, heading: Tensor, reach: Tensor, count: int) -> Choice:
        """Choose the pieces closest to the stretch of road that each target may cover."""
        return cheapest(corridor_cost(self.x, self.y, heading, reach) + self._wrong_way_m(heading), self.present, count)

    def _wrong_way_m(self, heading: Tensor) -> Tensor:
        return WRONG_WAY_M * (1 - self.cos * heading[:, :1] - self.sin * heading[:, 1:])


def search_in_blocks(
    search: Callable[[Tensor, Motion], Sequence[Tensor]], scene: Tensor, motion: Motion, pieces: int
) -> Sequence[Tensor]:
    """Return `search(scene, motion)`, each [targets, ...]. A huge scene is searched in blocks, to bound the memory."""
    if torch.compiler.is_compiling() or len(scene) * pieces <= _PAIRS_AT_ONCE:  # an exported graph has no loop
        return search(scene, motion)
    found: list[Tensor] = []
    for rows in torch.arange(len(scene), device=scene.device).split(max(1, _PAIRS_PER_BLOCK // pieces)):
        parts = search(scene[rows], Motion(*(values[rows] for values in motion)))
        # These are made once: small results kept between the blocks' large tensors would fragment the heap.
        found = found or [part.new_empty(len(scene), *part.shape[1:]) for part in parts]
        for whole, part in zip(found, parts, strict=True):
            whole[rows] = part
    return found


# --- Some of the whole map's lines, each as a row of vertices ---


class MapLines(NamedTuple):
    xyz: Tensor  # [lines, vertices, 3] float64, in the city frame; a shorter line repeats its last vertex
    vertices: Tensor  # [lines]: its own number of them, or 0 if the map lacks it
    mark: Tensor  # [lines]: a place in `spec.mark_types`

    def travelled(self, axes: int) -> Tensor:
        """Return the distance to each vertex, [lines, vertices]: on the ground with 2 axes, in space with 3."""
        points = self.xyz[..., :axes]
        return points.diff(dim=1, prepend=points[:, :1]).norm(dim=2).cumsum(1)

    def resampled(self, count: Tensor | int, axes: int) -> "MapLines":
        """Give each line `count` evenly spaced vertices. A tensor gives each line a number of its own."""
        most = count if isinstance(count, int) else _most_vertices(count)
        count = torch.zeros_like(self.vertices) + count
        share = torch.arange(most, dtype=torch.float64, device=count.device) / (count[:, None] - 1).clamp_min(1)
        travelled = self.travelled(axes)
        return self._replace(xyz=points_along(self.xyz, travelled, share * travelled[:, -1:]), vertices=count)

    def reversed(self) -> "MapLines":
        backwards = self.vertices[:, None] - 1 - torch.arange(self.xyz.shape[1], device=self.vertices.device)
        return self._replace(xyz=self.xyz.take_along_dim(backwards.clamp_min(0)[..., None], 1))

    def where(self, keep: Tensor, other: "MapLines") -> "MapLines":
        """Take these lines where `keep` is True, and the other's elsewhere."""
        row = torch.arange(len(keep), device=keep.device) + len(keep) * ~keep
        return MapLines(*(values[row] for values in joined([self, other])))


def joined(groups: Sequence[MapLines]) -> MapLines:
    vertex = torch.arange(max(group.xyz.shape[1] for group in groups), device=groups[0].xyz.device)
    return MapLines(
        xyz=torch.cat([group.xyz[:, vertex.clamp_max(group.xyz.shape[1] - 1)] for group in groups]),
        vertices=torch.cat([group.vertices for group in groups]),
        mark=torch.cat([group.mark for group in groups]),
    )


def lines_of(road_map: MapBatch, scene: Tensor, element: Tensor, part: Part) -> MapLines:
    """Return one part, such as the left boundary, of each of some elements. `scene` and `element` are [lines]."""
    is_part = road_map.line_part == part
    number = torch.where(is_part, torch.arange(is_part.shape[1], device=scene.device), ABSENT)
    line_of_element = torch.full_like(road_map.element_kind, ABSENT)
    line_of_element.scatter_reduce_(1, road_map.line_element.clamp_min(0), number, "amax")

    line = line_of_element[scene, element]
    count = road_map.line_count[scene, line] * (line != ABSENT)
    vertex = torch.arange(_most_vertices(count), device=scene.device).minimum((count[:, None] - 1).clamp_min(0))
    point = road_map.line_start[scene, line, None] + vertex
    return MapLines(road_map.city_xyz[scene[:, None], point], count, road_map.line_mark[scene, line])


def whole_map_of(data: Batch) -> MapBatch:
    if data.map is None:
        raise UserError(
            f"the model reads the whole map, which the batch of scene {data.ids[0]} lacks. Take the scenes from their "
            "raw files, or from Store(folder, whole_map=True)."
        )
    return data.map


def _most_vertices(count: Tensor) -> int:
    """Return the largest count, but at least two, so that every row has a direction to read."""
    return max(2, int(count.max())) if len(count) else 2


# --- Positions as the code of QCNet, EMP and HiVT sees them: rounded to float32 in the city frame ---
# A parked car moves by less than that rounding, so its direction of travel is the rounding's. The published weights
# were trained on those directions.


# Argoverse's cities lie within half of this from their origins. Coordinates that are further out, such as UTM's, are
# rounded from the nearest multiple of it, so that they lose millimetres and not decimetres.
_TILE_M = 2.0**16


def rounded(city_xy: Tensor, origin: Tensor) -> Tensor:
    """Round float64 city positions to float32, and measure them from the origin, rounded too. Both are [..., 2]."""
    tile = (origin / _TILE_M).round() * _TILE_M
    return (city_xy - tile).float() - (origin - tile).float()


def rounded_tracks(data: Batch) -> Tensor:
    """Return the observed positions, rounded in that way: [scenes, agents, steps, 2]."""
    origin = data.origin[:, None, None]
    city_xy = origin + data.observed.xy
    if data.observed.xy_remainder is not None:
        city_xy = city_xy + data.observed.xy_remainder
    return torch.where(data.observed.valid[..., None], rounded(city_xy, origin), 0.0)
