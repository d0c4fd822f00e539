"""Choosing each target's frame, and the few agents and lane pieces that it will see."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.geometry import length, unit

_ABSENT = 1e9
TIE_M = 1e-4  # an index is worth so much, which is more than rounding: the same scene always gets the same choice
TIE_CYCLE = 2048  # more pieces than a real scene has. Without it, a high index would be worth metres in a huge one
WRONG_WAY_M = 5.0
SHORTEST_HALF_M = 0.01  # a shorter piece has no direction
_OFF_CENTRE = 0.3  # metres of cost for a metre from the middle of the corridor


class Choice(NamedTuple):
    item: Tensor  # [targets, count]
    real: Tensor  # False where a scene has too few

    def rows(self, values: Tensor, scene: Tensor) -> Tensor:
        """[scenes, items, ...] -> [targets, count, ...], as one flat look-up."""
        flat = (scene[:, None] * values.shape[1] + self.item).flatten()
        return values.flatten(0, 1).index_select(0, flat).unflatten(0, (-1, self.item.shape[1]))


def cheapest(cost: Tensor, present: Tensor, count: int) -> Choice:
    order = torch.arange(cost.shape[1], device=cost.device) % TIE_CYCLE
    cost = F.pad(torch.where(present, cost.detach() + TIE_M * order, _ABSENT), (0, count), value=_ABSENT)
    found, index = cost.topk(count, largest=False)
    real = found < _ABSENT
    return Choice(index * real, real)


def corridor_cost(x: Tensor, y: Tensor, heading: Tensor, reach: Tensor) -> Tensor:
    """How far offsets, [targets, items], lie from the stretch of road that a target may cover."""
    cos, sin, half = heading[:, :1], heading[:, 1:], reach[:, None] / 2
    along, across = (x * cos + y * sin - half).abs(), y * cos - x * sin
    return _OFF_CENTRE * along + ((along - half).relu().square() + across.square()).sqrt()


class LanesAround:
    """Every piece of each target's scene, by its middle and its course. This search is the only all-pairs work."""

    def __init__(self, lane_xy: Tensor, lane_valid: Tensor, scene: Tensor, anchor: Tensor) -> None:
        lane_xy, anchor = lane_xy.detach(), anchor.detach()  # what follows leads to a choice, which has no gradient
        chord = lane_xy[:, :, -1] - lane_xy[:, :, 0]
        table = torch.cat([lane_xy[:, :, 5], unit(chord), length(chord)[..., None] / 2], -1).permute(2, 0, 1)
        x, y, self.cos, self.sin, self.half = table.contiguous().index_select(1, scene).unbind(0)
        self.x, self.y, self.present = x - anchor[:, :1], y - anchor[:, 1:], lane_valid[scene]
        self._has_course = self.present & (self.half > SHORTEST_HALF_M)

        along = torch.addcmul(self.x * self.cos, self.y, self.sin)
        across = torch.addcmul(self.x * self.sin, self.y, self.cos, value=-1)
        self._distance_m = (along.abs() - self.half).relu() + across.abs()

    def nearest_course(self) -> tuple[Tensor, Tensor]:
        """The direction of the closest piece, [targets, 2], and whether there is one."""
        closest = cheapest(self._distance_m, self._has_course, 1)
        return torch.cat([self.cos.gather(1, closest.item), self.sin.gather(1, closest.item)], 1), closest.real

    def beside(self, heading: Tensor, count: int) -> Choice:
        """The closest pieces that run each target's way."""
        return cheapest(self._distance_m + self._wrong_way_m(heading), self._has_course, count)

    def ahead(self, heading: Tensor, reach: Tensor, count: int) -> Choice:
        return cheapest(corridor_cost(self.x, self.y, heading, reach) + self._wrong_way_m(heading), self.present, count)

    def _wrong_way_m(self, heading: Tensor) -> Tensor:
        return WRONG_WAY_M * (1 - self.cos * heading[:, :1] - self.sin * heading[:, 1:])
