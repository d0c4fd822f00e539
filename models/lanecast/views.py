"""What each target sees: its own past, its nearest agents and its nearest lane pieces, all in its own frame."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths, from_host
from data.vocabulary import OTHER_SIDE, STEP_S, Flag, Kind
from models.base import Tensors
from models.lanecast.select import LanesAround, cheapest, corridor_cost
from utils.geometry import at_step, direction, frame_of, last_seen, length, unit

Lanes = tuple[Tensor, Tensor, Tensor]  # a batch's lane_xy, lane_flags and lane_valid
RANGE_M, SPEED_M_S = 10.0, 5.0  # the units in which lengths and speeds enter the network
_RECENT_STEPS = 7
_NEIGHBOUR_POINTS = 5
_IDENTITY_CHANNELS = len(Kind) + 2
NEIGHBOUR_CHANNELS = 3 * _NEIGHBOUR_POINTS + 12 + _IDENTITY_CHANNELS
LANE_CHANNELS = 15 + len(Flag)


def own_channels(cfg: dict[str, Any]) -> int:
    return (9 if cfg["use_heading"] else 5) * cfg["g_obs_len"] + 3 + _IDENTITY_CHANNELS


class Motion(NamedTuple):
    """Each [scenes, agents, ...], in the scene's frame."""

    last: Tensor  # the last step seen
    now: Tensor  # the position then
    past: Tensor  # [..., steps, 2], measured from `now`
    velocity: Tensor  # recent
    overall: Tensor  # over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # the kind; whether it is the ego vehicle; whether it is the focal agent


def build_views(
    observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, lens: Tensor, cfg: dict[str, Any]
) -> Tensors:
    """`lens`, [targets, 2], scales each view along and across its heading; a negative second factor mirrors it."""
    lane_xy, lane_flags, lane_valid = lanes
    scene, agent = targets.unbind(1)
    everyone = _motion(observed, kind, ego, cfg["use_heading"])
    me, valid = Motion(*(values[scene, agent] for values in everyone)), observed.valid[scene, agent]
    around = LanesAround(lane_xy, lane_valid, scene, me.now)
    heading = me.facing if cfg["use_heading"] else _travel_heading(me, *around.nearest_course())
    frame, reach = frame_of(heading), length(me.velocity) * cfg["g_pred_len"] * STEP_S + 5
    view = frame * lens[:, None]
    velocity = (me.velocity[:, None] @ view)[:, 0]
    ahead_s = (torch.arange(cfg["g_pred_len"], device=kind.device) + cfg["g_obs_len"] - me.last[:, None]) * STEP_S

    own = _own_features(me, valid, view, velocity)
    if cfg["use_heading"]:
        assert observed.heading is not None and observed.velocity is not None
        turned = direction(observed.heading[scene, agent]) - me.facing[:, None]
        hastened = observed.velocity[scene, agent] - me.velocity[:, None]
        own += [(change @ view * valid[..., None]).asinh().flatten(1) for change in (turned, hastened)]

    pieces = around.ahead(heading, reach, cfg["n_lanes"])
    x, y = pieces.rows(lane_xy, scene).permute(3, 2, 0, 1).contiguous().unbind(0)  # planes vectorise; pairs do not
    x, y = x - me.now[:, :1], y - me.now[:, 1:]
    points = torch.stack([x * view[:, :1, axis] + y * view[:, 1:, axis] for axis in (0, 1)])
    flags = pieces.rows(lane_flags, scene).float()
    flags = torch.where(lens[:, 1:, None] < 0, flags.index_select(2, from_host(OTHER_SIDE, kind.device)), flags)

    not_me = torch.arange(kind.shape[1], device=kind.device) != agent[:, None]
    x, y = (everyone.now[scene] - me.now[:, None]).unbind(-1)
    present = observed.valid[:, :, -3:].any(-1)[scene]
    near = cheapest(corridor_cost(x, y, heading, reach), present & not_me, cfg["n_agents"])
    sparse = slice(None, None, cfg["g_obs_len"] // _NEIGHBOUR_POINTS)
    single = [everyone.velocity / SPEED_M_S, everyone.velocity - everyone.overall, everyone.facing]
    vectors = near.rows(torch.cat([everyone.past[:, :, sparse] / RANGE_M, torch.stack(single, 2)], 2), scene)
    vectors = (vectors.flatten(1, 2) @ view).view_as(vectors)
    place, pace = (near.rows(everyone.now, scene) - me.now[:, None]) @ view, vectors[:, :, _NEIGHBOUR_POINTS]
    neighbours = [vectors.flatten(2), place / (2 * RANGE_M), (place / 3).tanh(), pace - velocity[:, None] / SPEED_M_S]
    neighbours += [near.rows(observed.valid[:, :, sparse], scene).float(), near.rows(everyone.identity, scene)]
    return {
        "own": torch.cat(own, 1),
        "neighbours": torch.cat(neighbours, -1),
        "lanes": _lane_features(points, flags),
        "seen": torch.cat([near.real, pieces.real], 1),
        "segments": _segments(points),
        "places": torch.cat([(place + pace * SPEED_M_S * ahead_s[:, -1:, None]).permute(2, 0, 1), points[:, 5]], 2),
        "coasting": velocity[:, None] * ahead_s[..., None],
        "lens": lens,
        "anchor": me.now,
        "frame": frame,
        "index": targets,
    }


def _motion(observed: Paths, kind: Tensor, ego: Tensor, use_heading: bool) -> Motion:
    last = last_seen(observed.valid)
    now = at_step(observed.xy, last)
    past = (observed.xy - now[:, :, None]) * observed.valid[..., None]
    if use_heading:
        assert observed.heading is not None and observed.velocity is not None
        velocity = at_step(observed.velocity, last)
        facing = direction(at_step(observed.heading[..., None], last)[..., 0])
    else:
        recent = torch.arange(past.shape[2], device=now.device) > last[..., None] - _RECENT_STEPS
        velocity, facing = _fit_velocity(past, observed.valid & recent), torch.zeros_like(now)
    focal = (torch.arange(kind.shape[1], device=kind.device) == 0).expand_as(ego)
    kinds = kind[..., None] == torch.arange(len(Kind), device=kind.device)
    identity = torch.cat([kinds.float(), ego[..., None].float(), 2 * focal[..., None].float()], -1)
    return Motion(last, now, past, velocity, _fit_velocity(past, observed.valid), facing, identity)


def _fit_velocity(xy: Tensor, valid: Tensor) -> Tensor:
    """The least-squares velocity over the valid steps, or zero from one step: [..., steps, 2] -> [..., 2]."""
    weight, time = valid.float(), torch.arange(valid.shape[-1], device=xy.device) * STEP_S
    centred = weight * (time - (weight * time).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp_min(1))
    return (centred[..., None, :] @ xy).squeeze(-2) / (centred * centred).sum(-1, keepdim=True).clamp_min(1e-3)


def _travel_heading(me: Motion, heading: Tensor, has_lane: Tensor) -> Tensor:
    """The way it is going; else the way it has come; else its lane's. With none of these, it can only stay put."""
    for velocity, least_m_s in ((me.overall, 1.0), (me.velocity, 1.5)):
        speed = length(velocity)[:, None]
        heading = torch.where((speed > least_m_s) | (~has_lane & (speed > 1e-3)), unit(velocity), heading)
    return heading


def _own_features(me: Motion, valid: Tensor, frame: Tensor, velocity: Tensor) -> list[Tensor]:
    """The past as its departure from constant velocity, which is what there is to learn from."""
    time = (torch.arange(valid.shape[1], device=valid.device) - me.last[:, None]) * STEP_S
    departure = (me.past @ frame - time[..., None] * velocity[:, None]) * valid[..., None]
    change = F.pad((departure[:, 1:] - departure[:, :-1]) * (valid[:, 1:] & valid[:, :-1])[..., None], (0, 0, 1, 0))
    summary = [velocity / 3, length(velocity).log1p()[:, None], me.identity]
    return [departure.asinh().flatten(1), (5 * change).asinh().flatten(1), valid.float() - 1, *summary]


def _norm(planes: Tensor) -> Tensor:
    return (planes[0] * planes[0] + planes[1] * planes[1]).clamp_min(1e-6).sqrt()


def _lane_features(points: Tensor, flags: Tensor) -> Tensor:
    """[2, 11, targets, pieces] -> [targets, pieces, channels]: a piece's shape, and where it passes the target."""
    start, middle, end = points[:, 0], points[:, 5], points[:, -1]
    entry, leaving, chord = points[:, 1] - start, end - points[:, -2], end - start
    share = (-(start * chord).sum(0) / _norm(chord).square()).clamp(0, 1)
    foot = start + share * (chord + (1 - share) * (4 * middle - 2 * (start + end)))
    courses = [course / _norm(course) for course in (entry, leaving, entry + share * (leaving - entry))]
    shape = torch.cat([start, middle, end]) / (2 * RANGE_M)
    planes = [shape, *courses, (foot / 3).tanh(), (-_norm(foot) / 5).exp()[None], flags.permute(2, 0, 1)]
    return torch.cat(planes).permute(1, 2, 0)


def _segments(points: Tensor) -> Tensor:
    """Five short stretches a piece, as [targets, 4, 5 x pieces]: the middle and the direction of each."""
    along = points[:, 2::2] - points[:, :-2:2]
    return torch.cat([points[:, 1::2], along / _norm(along)]).permute(2, 0, 1, 3).flatten(2)
