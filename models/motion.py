"""A summary of how each agent has moved, from its observed steps alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths
from data.spec import steps_in
from data.vocabulary import Kind
from utils.errors import UserError
from utils.geometry import at_step, direction, length, unit
from utils.masks import last_seen

IDENTITY_CHANNELS = len(Kind) + 2
_RECENT_S = 0.7  # without measured velocities, the present one is fitted over so long
_HAS_TRAVELLED_M_S = 1.0  # below these speeds a course is mostly noise, and a lane's is the better guess
_IS_TRAVELLING_M_S = 1.5
_AT_REST_M_S = 1e-3


class Motion(NamedTuple):
    """Each [scenes, agents, ...], or [targets, ...], in the scene's frame."""

    last: Tensor  # the last step seen
    now: Tensor  # the position then
    past: Tensor  # [..., steps, 2], measured from `now`
    velocity: Tensor  # recent
    overall: Tensor  # the velocity over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # the kind; whether it is the ego vehicle; whether it is the focal agent


def measured_motion(observed: Paths, needed_by: str) -> tuple[Tensor, Tensor]:
    """The headings, [scenes, agents, steps], and the velocities, [scenes, agents, steps, 2]."""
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
        velocity = at_step(velocities, last)
        facing = direction(at_step(headings[..., None], last)[..., 0])
    else:
        recent_steps = steps_in(_RECENT_S, step_s, at_least=2)
        recent = torch.arange(past.shape[2], device=now.device) > last[..., None] - recent_steps
        velocity = _fit_velocity(past, observed.valid & recent, step_s)
        facing = torch.zeros_like(now)
    overall = _fit_velocity(past, observed.valid, step_s)

    is_kind = kind[..., None] == torch.arange(len(Kind), device=kind.device)
    is_focal = (torch.arange(kind.shape[1], device=kind.device) == 0).expand_as(ego)
    identity = torch.cat([is_kind.float(), ego[..., None].float(), 2 * is_focal[..., None].float()], -1)
    return Motion(last, now, past, velocity, overall, facing, identity)


def travel_heading(motion: Motion, lane_heading: Tensor, has_lane: Tensor) -> Tensor:
    """The way it is going; else the way it has come; else its lane's. With none of these, it can only stay put."""
    heading = lane_heading
    for velocity, least_m_s in ((motion.overall, _HAS_TRAVELLED_M_S), (motion.velocity, _IS_TRAVELLING_M_S)):
        speed = length(velocity)[:, None]
        trusted = (speed > least_m_s) | (~has_lane & (speed > _AT_REST_M_S))
        heading = torch.where(trusted, unit(velocity), heading)
    return heading


def _fit_velocity(xy: Tensor, valid: Tensor, step_s: float) -> Tensor:
    """The least-squares velocity over the valid steps, or zero from one step: [..., steps, 2] -> [..., 2]."""
    weight = valid.float()
    time = torch.arange(valid.shape[-1], device=xy.device) * step_s
    mean_time = (weight * time).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp_min(1)
    centred = weight * (time - mean_time)
    spread = (centred * centred).sum(-1, keepdim=True).clamp_min(0.1 * step_s**2)
    return (centred[..., None, :] @ xy).squeeze(-2) / spread
