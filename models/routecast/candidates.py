"""The points of a mixture's cloud that a centre may start from."""

import math

import torch
from torch import Tensor

from models.routecast.cloud import LEAST_LOG_WEIGHT, Cloud
from models.routecast.mixture import Mixture

_OFFERED_A_MODE = 3  # on each route,
_INNER_SHARE = 0.75  # from this inner share of each component's points
_KEPT_A_MODE = 12  # of all that are offered
_CLAIM_POWER = 6.0  # a component's nth offer counts as its weight over n to this power
_TIE = 1e-4  # more than rounding, so that equal claims always come in the same order


@torch.no_grad()
def candidates_of(cloud: Cloud, mixture: Mixture, modes: int, components_a_route: int) -> Tensor:
    """[targets, candidates, 2]. Every component offers as many, and the heavier ones have more of theirs kept."""
    components, device = mixture.log_weight.shape[1], cloud.xy.device
    by_component = cloud.xy.unflatten(2, (components, -1))  # [targets, 2, components, points]
    count = math.ceil(_OFFERED_A_MODE * modes / components_a_route)
    stride = max(1, int(_INNER_SHARE * by_component.shape[3] / count))
    offered = by_component[..., : stride * count : stride].flatten(2)  # [targets, 2, components x count]

    nth = torch.arange(1, count + 1, device=device)
    claim = mixture.log_weight.clamp_min(LEAST_LOG_WEIGHT)[..., None] - _CLAIM_POWER * nth.log()
    claim = claim.flatten(1) - _TIE * torch.arange(components * count, device=device)
    kept = claim.topk(min(_KEPT_A_MODE * modes, components * count)).indices  # [targets, candidates]
    return offered.gather(2, kept[:, None].expand(-1, 2, -1)).mT
