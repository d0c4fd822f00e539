"""SIMPL's inputs: each core agent and lane piece in its own frame, and the poses of those frames."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch, from_host
from data.vocabulary import Flag, Kind
from models.simpl.settings import AV1_AGENT_CHANNELS, STEPS_LEFT_OUT
from utils.errors import UserError
from utils.geometry import direction, frame_of, length, unit

_LANE_FLAGS = {  # by the number of lane channels
    10: [*range(Flag.TURN_LEFT, Flag.VEHICLE_LANE), Flag.LEFT_NEIGHBOUR, Flag.RIGHT_NEIGHBOUR],
    16: [*range(Flag.INTERSECTION, len(Flag))],
}


@dataclass(frozen=True)
class Tokens:
    """Agents and pieces are each packed scene after scene, without padding."""

    agents: Tensor  # [agents, channels, steps]
    lanes: Tensor  # [pieces, 10, channels]
    pose: Tensor  # [agents + pieces, 4]: the anchor and its heading
    index: Tensor  # [agents, 2], the scene and agent of each
    agent_counts: tuple[int, ...]
    piece_counts: tuple[int, ...]


def _leading(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """(scene, i) for the first so many of each scene."""
    return from_host(np.argwhere(np.arange(max(counts)) < np.array(counts)[:, None]), device)


def build_tokens(data: Batch, agent_channels: int, lane_channels: int) -> Tokens:
    index = _leading(data.core_agents, data.kind.device)
    agents, agent_pose = _agents(data, index[:, 0], index[:, 1], measured=agent_channels != AV1_AGENT_CHANNELS)

    scene, piece = _leading(data.core_pieces, data.kind.device).unbind(1)
    points = data.lane_xy[scene, piece]
    anchor, heading = points.mean(1), unit(points[:, -1] - points[:, 0])
    local = (points - anchor[:, None]) @ frame_of(heading)
    flags = data.lane_flags[scene, piece][:, None, from_host(_LANE_FLAGS[lane_channels], scene.device)]
    lanes = torch.cat([(local[:, 1:] + local[:, :-1]) / 2, local.diff(dim=1), flags.expand(-1, 10, -1)], -1)
    pose = torch.cat([agent_pose, torch.cat([anchor, heading], 1)])
    return Tokens(agents.mT, lanes, pose, index, data.core_agents, data.core_pieces)


def _agents(data: Batch, scene: Tensor, agent: Tensor, measured: bool) -> tuple[Tensor, Tensor]:
    observed = data.observed
    seen = observed.valid[scene, agent]
    steps = torch.arange(seen.shape[1], device=seen.device)
    first = seen.byte().argmax(1, keepdim=True)
    filled = scene[:, None], agent[:, None], torch.where(seen, steps, first).cummax(1).values
    xy = observed.xy[filled]
    if measured:
        if observed.heading is None or observed.velocity is None:
            raise UserError("net.in_actor=14 needs measured headings and velocities, and these scenes have none.")
        headings = direction(observed.heading[filled])
        heading = headings[:, -1]
    else:
        heading = _travel_heading(data, xy[:, -1] - xy[:, 0], scene, agent)
    frame = frame_of(heading)
    displacement = xy.diff(dim=1, prepend=xy[:, :1]) @ frame
    pose = torch.cat([xy[:, -1], heading], 1)
    if not measured:
        return torch.cat([displacement, seen[..., None]], -1), pose
    assert observed.velocity is not None
    kind = (data.kind[scene, agent, None] == torch.arange(len(Kind), device=seen.device))[:, None] & seen[..., None]
    channels = [displacement, headings @ frame, observed.velocity[scene, agent] @ frame, kind, seen[..., None]]
    return torch.cat(channels, -1)[:, STEPS_LEFT_OUT:], pose


def _travel_heading(data: Batch, travel: Tensor, scene: Tensor, agent: Tensor) -> Tensor:
    """The way an agent has come; else the focal agent's; else that of the lane piece nearest to the focal agent."""
    focal = torch.arange(len(scene), device=scene.device) - agent
    nearest = length(data.lane_xy[:, :, 5]).masked_fill(~data.lane_valid, torch.inf).argmin(1)
    piece = data.lane_xy[scene, nearest[scene]]
    for fallback in (travel[focal], piece[:, -1] - piece[:, 0]):
        travel = torch.where(length(travel)[:, None] > 1e-6, travel, fallback)
    return unit(travel)


def relative_poses(receiver: Tensor, sender: Tensor) -> Tensor:
    """[..., receivers, 4], [..., senders, 4] -> [..., receivers, senders, 5]."""
    x, y, cos, sin = receiver[..., :, None, :].unbind(-1)
    other_x, other_y, other_cos, other_sin = sender[..., None, :, :].unbind(-1)
    dx, dy = x - other_x, y - other_y
    distance = (dx * dx + dy * dy).clamp_min(1e-24).sqrt()
    inverse = F.threshold(distance, 1e-4, torch.inf).reciprocal()  # anchors that coincide have no bearing
    turn = [cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos]
    return torch.stack([*turn, (cos * dx + sin * dy) * inverse, (cos * dy - sin * dx) * inverse, distance / 50], -1)
