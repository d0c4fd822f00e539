"""Where a mixture's paths end, as a cloud of weighted points.

A CPU mostly runs loops/cloud.py instead. Change the two together.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.mixture import DEGREES_OF_FREEDOM, Mixture
from utils.geometry import direction

LEAST_LOG_WEIGHT = -30.0  # less would make slow denormals
LEAST_WEIGHT = 1e-12  # of a point, so that every centre owns something
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Cloud(NamedTuple):
    xy: Tensor  # [targets, 2, components x points]
    weight: Tensor  # [targets, 1, components x points]


def cloud_of(mixture: Mixture, pattern: Tensor) -> Cloud:
    """pattern: [components, points, 2], from the component's mean, along and across, in its scales."""
    along, left = pattern.movedim(2, 0).contiguous()  # each [components, points]

    # Where a step of one scale leads, along each component's course and to its left: [targets, 2, components, 1].
    scale_along, scale_left = mixture.scale[:, None, :, -1:].unbind(-1)
    cos, sin = mixture.course[:, :, -1:].unbind(-1)
    step_along = scale_along * torch.stack([cos, sin], 1)
    step_left = scale_left * torch.stack([-sin, cos], 1)

    end = torch.stack(mixture.mean[:, :, -1:].unbind(-1), 1)
    ends = (step_along * along).addcmul_(step_left, left).add_(end)  # [targets, 2, components, points]
    weight = mixture.log_weight.clamp_min(LEAST_LOG_WEIGHT).exp() / pattern.shape[1] + LEAST_WEIGHT
    return Cloud(ends.flatten(2), weight[..., None].expand(-1, -1, pattern.shape[1]).flatten(1)[:, None])


def point_pattern(components: int, points: int, device: torch.device) -> Tensor:
    """Points that are evenly spread over a standard Student-t, from its middle outwards: [components, points, 2].

    They lie on a sunflower's spiral, which each component enters at another place.
    """
    number = torch.arange(components, device=device)[:, None]
    point = torch.arange(points, device=device)
    entry = 0.2 + 0.6 * ((0.5 + number * _GOLDEN_RATIO) % 1)
    outside = 1 - (point + entry) / points  # the share of the distribution that lies further out
    radius = (DEGREES_OF_FREEDOM * (outside ** (-2 / DEGREES_OF_FREEDOM) - 1)).sqrt()
    turns = (point / _GOLDEN_RATIO + number * 2**0.5) % 1
    return radius[..., None] * direction(2 * math.pi * turns)
