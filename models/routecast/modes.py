"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a fixed pattern of weighted points, so nothing is random. Every choice
is a soft one, so that rounding cannot make the modes jump.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.mixture import DEGREES_OF_FREEDOM, Mixture
from models.routecast.routes import from_axes

_MOST_COMPONENTS = 48  # the lighter ones are left out
_FADING_POWER = 4
_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_CANDIDATES_A_MODE = 3  # on each route: the points that a mode may start from
_GREEDY_STRIDE = 3  # the modes' starts are judged on every third point
_ITERATIONS = 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_TAIL_POWER = 2
_WIDEN = 1.0
_CAND_TOP = 0.75
_GREEDY_SOFTNESS = 0.02  # as a share of the best gain
_BORDER_SOFTNESS = 0.1  # as a share of the expected error
_MEDIAN_SOFTNESS = 0.3  # likewise


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    mixture, number = _heaviest(mixture)
    targets, components = number.shape
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    pattern, weight = _pattern(number, points, mixture)
    offsets = from_axes(pattern * mixture.scale[:, :, -1:], mixture.course[:, :, -1:])
    ends = mixture.mean[:, :, -1:] + offsets  # [targets, components, points, 2]

    with torch.no_grad():
        cloud = ends.flatten(1, 2).mT.contiguous()  # [targets, 2, all points]
        candidates = math.ceil(_CANDIDATES_A_MODE * modes / components_a_route)
        few = cloud[:, :, 1::_GREEDY_STRIDE].contiguous()
        few_weight = weight[:, :, 1::_GREEDY_STRIDE]
        few_weight = few_weight / few_weight.sum(2, keepdim=True)
        stride = max(1, int(_CAND_TOP * points / candidates))
        centres = _greedy_centres(ends[:, :, : stride * candidates : stride].flatten(1, 2), few, few_weight, modes)
        for _ in range(_ITERATIONS):
            centres = _shares(centres, cloud, weight).pull @ cloud.mT
    shares = _shares(centres, cloud, weight)

    # A mode's path is the mean of its points' paths. Each is its component's, and the error that leads to that point.
    pull = shares.pull.view(targets, modes, components, points)
    of_component = pull.sum(3)
    mean_pattern = torch.einsum("tkcp,tcpa->tkca", pull, pattern)
    along, left = (mixture.growth() * axis for axis in torch.eye(2, device=pull.device))
    basis = torch.cat([mixture.mean, from_axes(along, mixture.course), from_axes(left, mixture.course)], 1)
    waypoints = torch.cat([of_component, *mean_pattern.unbind(-1)], 2) @ basis.flatten(2)

    spread = of_component @ mixture.scale.sum(3)  # [targets, modes, waypoints]
    error = shares.error[..., None] * spread / spread[..., -1:]
    return Modes(waypoints.unflatten(2, (-1, 2)), shares.prob, error)


def _heaviest(mixture: Mixture) -> tuple[Mixture, Tensor]:
    """The heaviest components, and their numbers. A weight fades to nothing as its component nears the cut."""
    targets, components = mixture.log_weight.shape
    if components <= _MOST_COMPONENTS:
        return mixture, torch.arange(components, device=mixture.mean.device).expand(targets, -1)
    log_weight, number = mixture.log_weight.topk(_MOST_COMPONENTS + 1)
    fading = 1 - (_FADING_POWER * (log_weight[:, -1:] - log_weight[:, :-1])).exp()
    number = number[:, :-1]
    rows = torch.arange(targets, device=number.device)[:, None]
    kept = Mixture(*(values[rows, number] for values in mixture))
    return kept._replace(log_weight=(kept.log_weight + (fading + 1e-6).log()).log_softmax(1)), number


def _pattern(component: Tensor, points: int, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Points that are evenly spread over a standard Student-t, from its middle outwards: [..., points, 2].

    They lie on a sunflower's spiral, which each component, given by its number, enters at another place.
    """
    component = component[..., None]
    point = torch.arange(points, device=component.device)
    outside = 1 - (point + 0.2 + 0.6 * ((0.5 + component * _GOLDEN_RATIO) % 1)) / points
    radius = _WIDEN * (DEGREES_OF_FREEDOM * (outside ** (-2 * _TAIL_POWER / DEGREES_OF_FREEDOM) - 1)).sqrt()
    angle = 2 * math.pi * ((point / _GOLDEN_RATIO + component * 2**0.5) % 1)
    share = outside ** (_TAIL_POWER - 1)
    weight = mixture.log_weight.clamp_min(-30).exp()[..., None] * share / share.sum(2, keepdim=True)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1), weight.flatten(1)[:, None]


def _distances(centres: Tensor, cloud: Tensor) -> Tensor:
    """[targets, centres, 2], [targets, 2, points] -> [targets, centres, points]."""
    x, y = centres[..., :1] - cloud[:, :1], centres[..., 1:] - cloud[:, 1:]
    return torch.addcmul(x * x, y, y).sqrt()


def _greedy_centres(candidates: Tensor, cloud: Tensor, weight: Tensor, modes: int) -> Tensor:
    """Start at the mean. Then add, one at a time, the candidate that most lowers the expected distance."""
    distance = _distances(candidates, cloud)
    centres = [weight @ cloud.mT]
    nearest = _distances(centres[0], cloud)  # [targets, 1, points]
    for _ in range(modes - 1):
        gain = weight @ (nearest - torch.minimum(distance, nearest)).mT  # [targets, 1, candidates]
        choice = (gain / (_GREEDY_SOFTNESS * gain.amax(2, keepdim=True) + 1e-9)).softmax(2)
        centres.append(choice @ candidates)
        nearest = torch.minimum(nearest, _distances(centres[-1], cloud))
    return torch.cat(centres, 1)


class _Shares(NamedTuple):
    pull: Tensor  # [targets, modes, points]: the weights whose mean is a step towards each mode's median
    prob: Tensor  # [targets, modes]
    error: Tensor  # [targets, modes]


def _shares(centres: Tensor, cloud: Tensor, weight: Tensor) -> _Shares:
    """Give each point to its nearest centre. Weighting points by 1 / distance is Weiszfeld's step towards a median."""
    distance = _distances(centres, cloud)
    nearest = distance.amin(1, keepdim=True)
    expected = (weight * nearest).sum(2, keepdim=True) + 1e-6
    closeness = ((nearest - distance) / (_BORDER_SOFTNESS * expected)).clamp_min(-30).exp()
    owned = closeness * ((weight + 1e-12) / closeness.sum(1, keepdim=True))
    pull = owned / (distance + _MEDIAN_SOFTNESS * expected)
    prob = owned.sum(2)
    return _Shares(pull / pull.sum(2, keepdim=True), prob, (owned * distance).sum(2) / prob)
