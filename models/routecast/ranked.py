"""Choosing one ordered list of modes, for a scorer that takes the first 1, 5 and 10 of it, or the like.

The best ten modes are not the best five and five more. So the list is made for all its lengths together: it lowers a
weighted sum of their expected errors. Smooth paths in a fixed pattern stand for the mixture, so nothing is random.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.mixture import Mixture, radius_leaving
from models.routecast.modes import BORDER_SOFTNESS, LEAST_SQUARE, OVERSHOOT, Modes
from models.routecast.settings import RoutecastSettings
from utils.devices import prefers_few_calls
from utils.geometry import direction_of

_PATHS = 512
_CANDIDATE_STRIDE = 11  # a mode starts on one of every so many paths
_JUDGED_WAYPOINTS = 3  # that stand for a path's mean error: the middle ones of so many equal parts
_ITERATIONS = 4  # after each length of the list is filled
_MEDIAN_SOFTNESS = 0.3  # in expected errors
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 16, 512  # targets at once, which bounds the memory
_PLASTIC = 1.324717957244746  # the multiples of its inverse powers spread evenly over a square
_TIE = 1e-6


def choose_ranked_modes(mixture: Mixture, modes: int, settings: RoutecastSettings) -> Modes:
    """Choose `modes` paths for each target. Their probabilities fall along the list, since those tell its order."""
    weights: dict[int, float] = {}  # by the length of the list
    given = settings.rank_weights or [1.0] * len(settings.g_ranks)
    for rank, weight in [*zip(settings.g_ranks, given, strict=True), (modes, 0.0)]:
        weights[min(rank, modes)] = weights.get(min(rank, modes), 0.0) + weight
    weights = dict(sorted(weights.items())) | {modes: weights[modes] or min(given, default=1.0)}

    mean_path = mixture.mean_path()[:, None]  # measured from this, the sums below lose less to rounding
    mixture = mixture._replace(mean=mixture.mean - mean_path)

    def modes_of(*block: Tensor) -> Modes:
        paths = draw_paths(Mixture(*block), settings.narrowing)
        return _ordered_list(paths, weights, _judged(paths.shape[2]) if settings.g_by_mean_error else [-1])

    if torch.compiler.is_compiling():
        blocks = [tuple(mixture)]
    else:
        size = _BLOCK_ON_GPU if prefers_few_calls(mean_path) else _BLOCK_ON_CPU
        blocks = list(zip(*(part.split(size) for part in mixture), strict=True))
    waypoints, prob, error = (torch.cat(parts) for parts in zip(*(modes_of(*block) for block in blocks), strict=True))
    return Modes(mean_path + waypoints, prob, error)


def _judged(waypoints: int) -> list[int]:
    return [(2 * part + 1) * waypoints // (2 * _JUDGED_WAYPOINTS) for part in range(_JUDGED_WAYPOINTS)]


def draw_paths(mixture: Mixture, narrowing: float) -> Tensor:
    """Spread equally likely paths over the mixture: [targets, paths, waypoints, 2].

    Each has an error at its end, and at the earlier waypoints the error that is to be expected on the way there.
    """
    number = torch.arange(_PATHS, device=mixture.mean.device)
    bounds = mixture.log_weight.detach().exp().cumsum(1)[:, None, :-1]  # [targets, 1, components - 1]
    component = ((number[:, None] + 0.5) / _PATHS > bounds).sum(2)  # [targets, paths]
    index = component[..., None, None].expand(-1, -1, *mixture.mean.shape[2:])
    mean, direction, growth = (
        values.gather(1, index) for values in (mixture.mean, mixture.direction, mixture.growth())
    )

    outside = 0.01 + 0.99 * ((0.5 + number / _PLASTIC) % 1)  # the share of the Student-t that lies further out
    radius = narrowing * radius_leaving(outside)
    pattern = radius[:, None] * direction_of(2 * math.pi * ((number / _PLASTIC**2) % 1))  # [paths, along and left]
    (along, left), (cos, sin) = (growth * pattern[:, None]).unbind(-1), direction.unbind(-1)
    return mean + torch.stack([along * cos - left * sin, along * sin + left * cos], -1)


def _ordered_list(paths: Tensor, weights: dict[int, float], judged: list[int]) -> Modes:
    """Place the modes among [targets, paths, waypoints, 2]. An error is a mean over the `judged` waypoints."""
    points = torch.cat([paths.detach()[:, :, waypoint] for waypoint in judged], 2)  # [targets, paths, judged x 2]
    candidates = points[:, ::_CANDIDATE_STRIDE]
    cost = _errors(candidates, points)

    # Add the candidates that most lower the expected error, until the list has its next length. Then move them all.
    centres = points.mean(1, keepdim=True)
    for rank in weights:
        least = _errors(centres, points).amin(1, keepdim=True)  # [targets, 1, paths]
        for _ in range(rank - centres.shape[1]):
            best = cost.minimum(least).sum(2).argmin(1)[:, None, None]
            least = least.minimum(cost.gather(1, best.expand_as(least)))
            centres = torch.cat([centres, candidates.gather(1, best.expand_as(centres[:, :1]))], 1)
        so_far = {length: weight for length, weight in weights.items() if length <= rank}
        for _ in range(_ITERATIONS):
            pull, owned = _pulls(_errors(centres, points), so_far)
            centres = centres + OVERSHOOT * (pull @ points - centres)
    pull, owned = _pulls(_errors(centres, points), weights)

    # Between two scored lengths the order is free, so there the more probable modes come first.
    share = owned.sum(2) / owned.sum((1, 2))[:, None]  # [targets, modes]
    place = torch.arange(share.shape[1], device=share.device)
    stage = sum(place >= rank for rank in weights)
    order = (2 * stage - share).argsort(1)[..., None].expand_as(pull)
    pull, owned = pull.gather(1, order), owned.gather(1, order)
    waypoints = (pull @ paths.flatten(2)).unflatten(2, (-1, 2))

    # A mode's own spread gives the error to expect, as it would for a normal distribution.
    owned = owned / owned.sum(2, keepdim=True)
    mean = (owned @ paths.flatten(2)).view_as(waypoints)
    square = owned @ paths.square().sum(3) + (waypoints * (waypoints - 2 * mean)).sum(3)
    error = (2 / math.pi * square).clamp_min(LEAST_SQUARE).sqrt()
    return Modes(waypoints, share.sort(1, descending=True).values + _TIE * place.flip(0), error)


def _pulls(error: Tensor, weights: dict[int, float]) -> tuple[Tensor, Tensor]:
    """Weigh the paths for each mode, from their errors. All three are [targets, modes, paths].

    The mean by the first weights is a step towards the mode's median, as in Weiszfeld's method. The second are the
    mode's share of each path, over all the lengths of the list.
    """
    expected = error.amin(1, keepdim=True).mean(2, keepdim=True)  # [targets, 1, 1]
    owned = torch.full_like(error, 1e-9)
    for rank, weight in weights.items():
        border = BORDER_SOFTNESS * (expected + error[:, :rank].amin(1, keepdim=True))
        owned = owned + weight * F.pad((-error[:, :rank] / border).softmax(1), (0, 0, 0, error.shape[1] - rank))
    pull = owned / (error + _MEDIAN_SOFTNESS * expected)
    return pull / pull.sum(2, keepdim=True), owned


def _errors(centres: Tensor, points: Tensor) -> Tensor:
    """Return each path's mean distance from each centre, [targets, centres, paths], from [targets, n, judged x 2]."""
    offsets = centres[..., None] - points.mT.contiguous()[:, None]
    x, y = offsets.unflatten(2, (-1, 2)).unbind(3)
    return (x * x).addcmul_(y, y).clamp_min_(LEAST_SQUARE).sqrt_().mean(2)
