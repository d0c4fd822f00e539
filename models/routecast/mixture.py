"""A target's future as a probability distribution: a mixture of Student-t distributions over its waypoints.

A component is a mean path. Its errors along and across that path each have a scale at every waypoint, and carry over
from one waypoint to the next with a correlation. The heavy tails of Student's t suit drivers who do the unexpected.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.geometry import to_axes
from utils.masks import last_seen

DEGREES_OF_FREEDOM = 4.0
ABSENT_LOGIT = -1e4  # of the components of a route that does not exist


class Mixture(NamedTuple):
    """In each target's frame, in metres. An axis of 2 holds x and y, or along and across."""

    log_weight: Tensor  # [targets, components]
    mean: Tensor  # [targets, components, waypoints, 2]
    course: Tensor  # [targets, components, waypoints, 2]: the direction that counts as "along"
    scale: Tensor  # [targets, components, waypoints, 2]
    correlation: Tensor  # [targets, components, 2]

    @property
    def is_real(self) -> Tensor:
        """[targets, components]. One whose weight is NaN counts, so that the fault is passed on."""
        return ~(self.log_weight < ABSENT_LOGIT / 2)

    def mean_path(self) -> Tensor:
        """[targets, waypoints, 2]."""
        weight = self.log_weight.exp()[:, None]
        return (weight @ self.mean.flatten(2)).view_as(self.mean[:, 0])

    def standardised(self, waypoints: Tensor) -> Tensor:
        """A path's errors from each component, in scales: [targets, waypoints, 2] -> the shape of `mean`."""
        return to_axes(waypoints[:, None] - self.mean, self.course) / self.scale

    def end_log_likelihood(self, waypoints: Tensor, valid: Tensor) -> Tensor:
        """The log density, a square metre, of the last valid waypoint alone: [targets]."""
        last = last_seen(valid)[:, None, None, None]

        def at_last(values: Tensor) -> Tensor:
            return values.gather(2, last.expand(-1, values.shape[1], 1, 2))

        end = self._replace(mean=at_last(self.mean), course=at_last(self.course), scale=at_last(self.scale))
        return end.log_likelihood(at_last(waypoints[:, None])[:, 0], torch.ones_like(valid[:, :1]))

    def log_likelihood(self, waypoints: Tensor, valid: Tensor) -> Tensor:
        """The joint log density of a path's waypoints, up to the first that is not valid: [targets].

        waypoints: [targets, waypoints, 2]; valid: [targets, waypoints].
        """
        counted = unbroken(valid).float()
        error = self.standardised(waypoints)

        # What is new at a waypoint is its error, less the part that carried over. At the first, all of it is new.
        is_later = torch.arange(valid.shape[1], device=valid.device)[:, None] > 0
        carried = self.correlation[:, :, None] * is_later
        new_share = (1 - carried.square()).sqrt()
        innovation = (error - carried * F.pad(error[:, :, :-1], (0, 0, 1, 0))) / new_share

        weight = counted[:, None, :, None]
        squared_distance = (innovation.square() * weight).flatten(2).sum(2)  # [targets, components]
        log_volume = ((self.scale * new_share).log() * weight).flatten(2).sum(2)
        points = counted.sum(1, keepdim=True)  # half the number of dimensions
        half = DEGREES_OF_FREEDOM / 2
        constant = (half + points).lgamma() - math.lgamma(half) - points * math.log(DEGREES_OF_FREEDOM * math.pi)
        log_density = constant - log_volume - (half + points) * (squared_distance / DEGREES_OF_FREEDOM).log1p()
        return (self.log_weight + log_density).logsumexp(1)

    def growth(self) -> Tensor:
        """The error to expect at each waypoint, for an error of one scale at the end: the shape of `scale`."""
        steps_to_go = torch.arange(self.scale.shape[2] - 1, -1, -1, device=self.scale.device)
        carried = (self.correlation.clamp_min(1e-6).log()[..., None] * steps_to_go).exp()  # a quicker power
        return carried.mT * self.scale


def unbroken(valid: Tensor) -> Tensor:
    """[targets, waypoints] -> the same, False from the first False on."""
    return (~valid).long().cumsum(1) == 0
