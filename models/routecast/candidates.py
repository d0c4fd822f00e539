"""The points of a mixture's cloud that a centre may start from."""

import math

import torch
from torch import Tensor

from models.routecast.cloud import LEAST_LOG_WEIGHT
from models.routecast.mixture import Mixture
from models.rows import rows_of

_OFFERED_A_MODE = 3  # on each route,
_INNER_SHARE = 0.75  # from this inner share of each component's points
_KEPT_A_MODE = 12  # of all that are offered
_CLAIM_POWER = 6.0  # a component's nth offer counts as its weight over n to this power
_TIE = 1e-4  # more than rounding, so that equal claims always come in the same order


@torch.no_grad()
def candidates_of(mixture: Mixture, points_each: int, modes: int, components_a_route: int) -> Tensor:
    """By number: [targets, candidates]. Every component offers as many, and the heavier have more of theirs kept."""
    components, device = mixture.log_weight.shape[1], mixture.log_weight.device
    count = math.ceil(_OFFERED_A_MODE * modes / components_a_route)
    stride = max(1, int(_INNER_SHARE * points_each / count))
    numbers = torch.arange(components * points_each, device=device).view(components, points_each)
    offered = numbers[:, : stride * count : stride].flatten()  # [components x count]

    nth = torch.arange(1, count + 1, device=device)
    claim = mixture.log_weight.clamp_min(LEAST_LOG_WEIGHT)[..., None] - _CLAIM_POWER * nth.log()
    claim = claim.flatten(1) - _TIE * torch.arange(components * count, device=device)
    kept = claim.topk(min(_KEPT_A_MODE * modes, components * count)).indices
    return rows_of(offered, kept)
