"""QCNet's inputs: the agents' tokens, the targets, and the edges that reach each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from data.batch import Batch, first_rows, from_host, is_target
from data.road_map import ABSENT
from data.spec import AV2
from data.vocabulary import Kind
from models.city_frame import rounded_tracks
from models.edges import Edges
from models.motion import measured_motion
from models.qcnet.needs import Needs, Stage, walk_back
from models.qcnet.polygons import Polygons, build_polygons
from models.qcnet.poses import Poses, connect, polar, within
from models.qcnet.settings import QcnetSettings
from utils.geometry import is_within
from utils.masks import last_seen
from utils.padding import numbered

AGENT_TYPES = len(AV2.agent_types)
_TYPE_OF_KIND = numbered(["static" if kind == Kind.OTHER else kind.name.lower() for kind in Kind], AV2.agent_types)


class Senders(NamedTuple):
    """What tokens, or targets, attend to."""

    past: Edges  # their own agent's tokens; an edge's category is its number of steps
    polygons: Edges
    agents: Edges  # the other agents' tokens of the same step


class Tokens(NamedTuple):
    scalars: Tensor  # [tokens, 4]: the length and the angle of its last move, and of its velocity
    kind: Tensor  # [tokens]
    stages: list[Stage]
    senders: Senders


class Graph(NamedTuple):
    polygons: Polygons
    tokens: Tokens
    target_senders: Senders
    target_poses: Poses  # when each was last seen, which is nearly always now
    targets: Tensor  # [targets, 2]
    focal: Tensor  # [scenes]


def build_graph(data: Batch, settings: QcnetSettings) -> Graph:
    valid = data.observed.valid
    heading, velocity = measured_motion(data.observed, needed_by="QCNet")
    device = valid.device
    polygons = build_polygons(data, settings.pl2pl_radius)
    xy = rounded_tracks(data)  # [scenes, agents, steps, 2]
    scene, agent = data.targets.unbind(1)
    last_step = last_seen(valid[scene, agent])
    targets = Poses(xy[scene, agent, last_step], heading[scene, agent, last_step])

    is_other = ~torch.eye(valid.shape[1], dtype=torch.bool, device=device)
    near_target = is_within(xy[scene, :, -1], targets.xy[:, None], settings.a2m_radius) & is_other[agent]
    near_token = is_within(xy[:, :, None], xy[:, None], settings.a2a_radius) & is_other[..., None]
    steps_read = settings.steps_of(settings.num_t2m_steps)
    is_read = _read_by_decoder(data, near_target, steps_read)
    needs = walk_back(is_read, valid, near_token, settings.steps_of(settings.time_span), settings.num_agent_layers)

    place = needs.scene, needs.agent, needs.step
    row = torch.full_like(valid, ABSENT, dtype=torch.int64)  # [scenes, agents, steps]
    row[place] = torch.arange(len(needs.step), device=device)
    poses = Poses(xy[place], heading[place])
    move = poses.xy - xy[needs.scene, needs.agent, needs.step - 1]
    facing = poses.facing()
    tokens = Tokens(
        scalars=torch.cat([polar(move, facing), polar(velocity[place], facing)], 1),
        kind=_agent_types(data)[needs.scene, needs.agent],
        stages=needs.stages,
        senders=_token_senders(needs, poses, row, near_token, polygons, settings),
    )

    steps_back = torch.arange(steps_read - 1, -1, -1, device=device)
    target_senders = Senders(
        past=connect(targets, poses, row[scene, agent, -steps_read:], category=steps_back),
        polygons=_from_polygons(targets, scene, polygons, settings.pl2m_radius),
        agents=connect(targets, poses, row[scene, :, -1], near_target),
    )
    return Graph(polygons, tokens, target_senders, targets, data.targets, first_rows(data.target_counts, device))


def _read_by_decoder(data: Batch, near_target: Tensor, steps_read: int) -> Tensor:
    """The targets' latest steps, and their neighbours' present: [scenes, agents, steps]."""
    is_read = torch.zeros_like(data.observed.valid)
    is_read[:, :, -steps_read:] = is_target(data)[..., None]
    targets_nearby = torch.zeros_like(data.kind).index_add_(0, data.targets[:, 0], near_target.long())
    is_read[:, :, -1] |= targets_nearby > 0
    return is_read


def _token_senders(
    needs: Needs, poses: Poses, row: Tensor, is_near: Tensor, polygons: Polygons, settings: QcnetSettings
) -> Senders:
    """The first layer has the most receivers. The later layers use the first so many of its edges."""
    stops = [stage.alone for stage in reversed(needs.stages)]
    receivers = poses.first(stops[-1])
    scene, agent, step = (values[: stops[-1], None] for values in (needs.scene, needs.agent, needs.step))
    steps_back = torch.arange(1, settings.steps_of(settings.time_span) + 1, device=row.device)
    earlier = row[scene, agent, (step - steps_back).clamp_min(0)]  # step 0 has no token
    from_past = connect(receivers, poses, earlier, category=steps_back, stops=stops)
    from_polygons = _from_polygons(receivers, scene[:, 0], polygons, settings.pl2a_radius, stops)

    stops = [stage.together for stage in reversed(needs.stages)]
    receivers = poses.first(stops[-1])
    scene, agent, step = (values[: stops[-1]] for values in (needs.scene, needs.agent, needs.step))
    from_agents = connect(receivers, poses, row[scene, :, step], is_near[scene, agent, :, step], stops=stops)
    return Senders(from_past, from_polygons, from_agents)


def _from_polygons(
    receivers: Poses, scene: Tensor, polygons: Polygons, radius_m: float, stops: Sequence[int] = ()
) -> Edges:
    candidates = polygons.of_scene[scene]
    is_near = within(radius_m, receivers, polygons.poses, candidates)
    return connect(receivers, polygons.poses, candidates, is_near, stops=stops)


def _agent_types(data: Batch) -> Tensor:
    """Argoverse 2's ten types, [scenes, agents]: the source's own if it is one of those, and else by its `Kind`."""
    by_kind = from_host(_TYPE_OF_KIND, data.kind.device)[data.kind]
    if data.source_type is None or data.spec is None:
        return by_kind
    type_of_name = numbered([*data.spec.agent_types, ""], AV2.agent_types)
    by_name = from_host(type_of_name, data.kind.device)[data.source_type]
    return torch.where(by_name < AGENT_TYPES, by_name, by_kind)
