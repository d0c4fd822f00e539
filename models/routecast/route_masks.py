"""Which of a target's routes exist, in the forms that every layer needs. Its absent routes are alike, and come last."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.mixture import ABSENT_LOGIT
from models.rows import rows_of
from utils.devices import prefers_few_calls


class Packing(NamedTuple):
    needed: Tensor  # [needed routes]: the real ones and each target's first absent one, numbered over all targets
    stand_in: Tensor  # [targets, routes]: which of those stands for each route


class RouteMasks(NamedTuple):
    penalty: Tensor  # [targets, routes, 1]: 0 for a real route. Added to an absent one, it loses every comparison
    share: Tensor  # [targets, routes, 1]: of a mean over the real routes
    packing: Packing | None

    def for_each_route(self, part: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`part(*inputs)`, each [targets, routes, ...]."""
        if self.packing is None:
            return part(*inputs)
        packed = part(*(rows_of(values.flatten(0, 1), self.packing.needed) for values in inputs))
        return rows_of(packed, self.packing.stand_in)


def masks_of(is_real: Tensor, packing: Packing | None) -> RouteMasks:
    """is_real: [targets, routes]."""
    counts = is_real[..., None].float()
    return RouteMasks(ABSENT_LOGIT * (1 - counts), counts / counts.sum(1, keepdim=True), packing)


def packing_of(is_real: Tensor) -> Packing | None:
    """A CPU works out only one absent route a target.

    A GPU would have to wait to learn which that is, and a compiled graph cannot find a size of its own.
    """
    if is_real.shape[1] == 1 or prefers_few_calls(is_real) or torch.compiler.is_compiling():
        return None
    is_needed = (torch.arange(is_real.shape[1]) <= is_real.sum(1, keepdim=True)).flatten()
    return Packing(is_needed.nonzero()[:, 0], is_needed.cumsum(0).view_as(is_real) - 1)
