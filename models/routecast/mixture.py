"""A target's future as a probability distribution: a mixture of Student-t distributions over its waypoints.

A component is a mean path. Its errors along and across that path each have a scale at every waypoint, and carry over
from one waypoint to the next with a correlation. The heavy tails of Student's t suit drivers who do the unexpected.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.arrays import last_seen

DEGREES_OF_FREEDOM = 4.0
ABSENT_LOGIT = -1e4  # of the components of a route that does not exist
END, PATH = 0, 1  # what a likelihood is of: the last waypoint alone, or all of them


class Mixture(NamedTuple):
    """Each target's mixture, in its frame, in metres. An axis of 2 holds x and y, or along and across."""

    log_weight: Tensor  # [targets, components]
    mean: Tensor  # [targets, components, waypoints, 2]
    direction: Tensor  # [targets, components, waypoints, 2]: the direction that counts as "along"
    scale: Tensor  # [targets, components, waypoints, 2]
    correlation: Tensor  # [targets, components, 2]

    def mean_path(self) -> Tensor:
        """Return the mixture's mean: [targets, waypoints, 2]."""
        weight = self.log_weight.exp()[:, None]
        return (weight @ self.mean.flatten(2)).view_as(self.mean[:, 0])

    def log_likelihood(self, waypoints: Tensor, valid: Tensor) -> Tensor:
        """Return the joint log density of a path's waypoints, up to the first that is not valid: [targets]."""
        return self.log_likelihoods(waypoints, counted_waypoints(valid))[PATH]

    def log_likelihoods(self, waypoints: Tensor, counted: Tensor) -> Tensor:
        """Return the log density of the last counted waypoint alone, and of the path: [END and PATH, targets].

        waypoints: [targets, waypoints, 2]; `counted` is from `counted_waypoints`.
        """
        # Each of these is [along and across, targets, components, waypoints].
        scale = self.scale.movedim(-1, 0)
        error = self._offsets(waypoints) / scale

        # What is new at a waypoint is its error, less the part that carried over. At the first, all of it is new.
        is_later = torch.arange(waypoints.shape[1], device=waypoints.device) > 0
        carried = self.correlation.movedim(-1, 0).contiguous()[..., None] * is_later
        new_share = (1 - carried * carried).sqrt()
        error_before = F.pad(error[..., :-1], (1, 0))
        innovation = (error - carried * error_before) / new_share

        # The end is judged alone, so nothing carries over to it. The sums are [END and PATH, targets, components].
        errors, scales = torch.stack([error, innovation]), torch.stack([scale, scale * new_share])
        squared_distance = ((errors * errors).sum(1) * counted[:, :, None]).sum(3)
        log_volume = (scales.log().sum(1) * counted[:, :, None]).sum(3)
        log_density = _student_t(squared_distance, points=counted.sum(2, keepdim=True)) - log_volume
        return (self.log_weight + log_density).logsumexp(2)

    def _offsets(self, waypoints: Tensor) -> Tensor:
        """Return a path's offsets from each component: [along and across, targets, components, waypoints]."""
        x, y = waypoints.movedim(-1, 0).contiguous()[:, :, None] - self.mean.movedim(-1, 0)
        cos, sin = self.direction.movedim(-1, 0)
        return torch.stack([x * cos + y * sin, y * cos - x * sin])

    def growth(self) -> Tensor:
        """Return the error to expect at each waypoint, for an error of one scale at the end, shaped as `scale`."""
        steps_to_go = torch.arange(self.scale.shape[2] - 1, -1, -1, device=self.scale.device)
        carried = (self.correlation.clamp_min(1e-6).log()[..., None] * steps_to_go).exp()  # a quicker power
        return carried.mT * self.scale


def counted_waypoints(valid: Tensor) -> Tensor:
    """Mark what each likelihood counts, as 1 or 0: [targets, waypoints] -> [END and PATH, targets, waypoints].

    The end is the last valid waypoint. The path runs up to the first that is not valid.
    """
    is_last = torch.arange(valid.shape[1], device=valid.device) == last_seen(valid)[:, None]
    is_unbroken = (~valid).long().cumsum(1) == 0
    return torch.stack([is_last, is_unbroken]).float()


def _student_t(squared_distance: Tensor, points: Tensor) -> Tensor:
    """Return a standard Student-t's log density over `points` points of the plane, at this distance from its mean."""
    half = DEGREES_OF_FREEDOM / 2
    power = half + points
    constant = power.lgamma().sub(points, alpha=math.log(DEGREES_OF_FREEDOM * math.pi)) - math.lgamma(half)
    return constant - power * (squared_distance / DEGREES_OF_FREEDOM).log1p()


def radius_leaving(outside: Tensor) -> Tensor:
    """Return the radius, in scales, beyond which this share of a Student-t in the plane lies."""
    return (DEGREES_OF_FREEDOM * (outside ** (-2 / DEGREES_OF_FREEDOM) - 1)).sqrt()
