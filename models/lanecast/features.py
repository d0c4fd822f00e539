"""The input features of a target, of its neighbours and of its lane pieces, all in the target's view.

Lane points are kept as planes, [2, ...], with x and y first: arithmetic on those is vectorised, and on pairs it is not.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths, from_host
from data.vocabulary import OTHER_SIDE, PIECE_POINTS, Flag
from models.lanecast.settings import LanecastSettings
from models.motion import IDENTITY_CHANNELS, Motion
from models.select import Choice
from utils.geometry import direction, length

RANGE_M, SPEED_M_S = 10.0, 5.0  # the units in which lengths and speeds enter the network
MIDDLE_POINT = PIECE_POINTS // 2
SEGMENTS_A_PIECE = PIECE_POINTS // 2
_NEAR_M = 3.0  # the scale of the features that tell small distances apart
_FADE_M = 5.0
_OWN_SPEED_M_S = 3.0
_CHANGE_SPEED_M_S = 2.0
_NEIGHBOUR_POINTS = 5
NEIGHBOUR_CHANNELS = 3 * _NEIGHBOUR_POINTS + 12 + IDENTITY_CHANNELS
LANE_CHANNELS = 15 + len(Flag)


class Targets(NamedTuple):
    """The agents to predict, and how each sees its scene. Every tensor starts with [targets]."""

    scene: Tensor
    agent: Tensor
    motion: Motion
    view: Tensor  # [targets, 2, 2]: `offset @ view` is in its frame, scaled by any test-time augmentation
    mirrored: Tensor  # [targets]: whether that augmentation exchanges left and right
    velocity: Tensor  # [targets, 2], in its view


class Neighbours(NamedTuple):
    features: Tensor  # [targets, neighbours, NEIGHBOUR_CHANNELS]
    position: Tensor  # [targets, neighbours, 2]
    velocity: Tensor  # [targets, neighbours, 2]


def own_features(targets: Targets, observed: Paths, settings: LanecastSettings) -> Tensor:
    """[targets, channels]. The past enters as its departure from constant velocity, which is what is left to learn."""
    motion, valid = targets.motion, observed.valid[targets.scene, targets.agent]
    steps = torch.arange(valid.shape[1], device=valid.device)
    time_s = (steps - motion.last[:, None]) * settings.g_step_s  # [targets, steps], up to 0
    departure = (motion.past @ targets.view - time_s[..., None] * targets.velocity[:, None]) * valid[..., None]

    both_seen = valid[:, 1:] & valid[:, :-1]
    change = F.pad((departure[:, 1:] - departure[:, :-1]) * both_seen[..., None], (0, 0, 1, 0))
    change = change * (1 / (settings.g_step_s * _CHANGE_SPEED_M_S))
    features = [
        departure.asinh().flatten(1),
        change.asinh().flatten(1),
        valid.float() - 1,
        targets.velocity / _OWN_SPEED_M_S,
        length(targets.velocity).log1p()[:, None],
        motion.identity,
    ]
    if settings.use_heading:
        assert observed.heading is not None and observed.velocity is not None
        heading_change = direction(observed.heading[targets.scene, targets.agent]) - motion.facing[:, None]
        velocity_change = observed.velocity[targets.scene, targets.agent] - motion.velocity[:, None]
        for vectors in (heading_change, velocity_change):
            features.append((vectors @ targets.view * valid[..., None]).asinh().flatten(1))
    return torch.cat(features, 1)


def neighbour_features(targets: Targets, chosen: Choice, everyone: Motion, valid: Tensor) -> Neighbours:
    """valid: [scenes, agents, steps]. A few steps of each neighbour's past are enough."""
    steps = [point * valid.shape[2] // _NEIGHBOUR_POINTS for point in range(_NEIGHBOUR_POINTS)]
    past = torch.stack([everyone.past[:, :, step] for step in steps], 2)
    seen = torch.stack([valid[:, :, step] for step in steps], 2)
    present = [everyone.velocity / SPEED_M_S, everyone.velocity - everyone.overall, everyone.facing]
    vectors = torch.cat([past / RANGE_M, torch.stack(present, 2)], 2)  # [scenes, agents, points + 3, 2]

    vectors = chosen.rows(vectors, targets.scene)  # [targets, neighbours, points + 3, 2]
    vectors = (vectors.flatten(1, 2) @ targets.view).view_as(vectors)
    scaled_velocity = vectors[:, :, _NEIGHBOUR_POINTS]
    position = (chosen.rows(everyone.now, targets.scene) - targets.motion.now[:, None]) @ targets.view
    features = [
        vectors.flatten(2),
        position / (2 * RANGE_M),
        (position / _NEAR_M).tanh(),
        scaled_velocity - targets.velocity[:, None] / SPEED_M_S,
        chosen.rows(seen, targets.scene).float(),
        chosen.rows(everyone.identity, targets.scene),
    ]
    return Neighbours(torch.cat(features, -1), position, scaled_velocity * SPEED_M_S)


def lane_points(targets: Targets, chosen: Choice, lane_xy: Tensor) -> Tensor:
    """[scenes, all pieces, 11, 2] -> [2, 11, targets, pieces]."""
    x, y = chosen.rows(lane_xy, targets.scene).permute(3, 2, 0, 1).contiguous().unbind(0)
    now, view = targets.motion.now, targets.view
    x, y = x - now[:, :1], y - now[:, 1:]
    return torch.stack([x * view[:, :1, axis] + y * view[:, 1:, axis] for axis in (0, 1)])


def lane_features(targets: Targets, chosen: Choice, points: Tensor, lane_flags: Tensor) -> Tensor:
    """[targets, pieces, LANE_CHANNELS]: a piece's shape, where it passes the target, and its flags."""
    flags = chosen.rows(lane_flags, targets.scene).float()
    swapped = flags.index_select(2, from_host(OTHER_SIDE, flags.device))
    flags = torch.where(targets.mirrored[:, None, None], swapped, flags)

    start, middle, end = points[:, 0], points[:, MIDDLE_POINT], points[:, -1]  # each [2, targets, pieces]
    entering, leaving, chord = points[:, 1] - start, end - points[:, -2], end - start
    share = (-(start * chord).sum(0) / _norm(chord).square()).clamp(0, 1)  # of the chord, where it is nearest
    bulge = 4 * middle - 2 * (start + end)  # of the parabola through the three points
    nearest = start + share * (chord + (1 - share) * bulge)
    passing = entering + share * (leaving - entering)
    planes = [
        torch.cat([start, middle, end]) / (2 * RANGE_M),
        *(course / _norm(course) for course in (entering, leaving, passing)),
        (nearest / _NEAR_M).tanh(),
        (-_norm(nearest) / _FADE_M).exp()[None],
        flags.permute(2, 0, 1),
    ]
    return torch.cat(planes).permute(1, 2, 0)


def lane_segments(points: Tensor) -> Tensor:
    """Five short stretches a piece, as [targets, 4, 5 x pieces]: each one's middle, and its direction."""
    along = points[:, 2::2] - points[:, :-2:2]
    return torch.cat([points[:, 1::2], along / _norm(along)]).permute(2, 0, 1, 3).flatten(2)


def _norm(planes: Tensor) -> Tensor:
    return (planes[0] * planes[0] + planes[1] * planes[1]).clamp_min(1e-6).sqrt()
