"""Where QCNet's elements are, and what an edge between two of them measures.

An angle near ±π takes its sign from the last bit of a sine. So sines, cosines and headings are worked out in float64
and then rounded, which gives the same float32 on every device and in every batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from data.road_map import ABSENT
from models.edges import Edges, group_edges
from models.rows import rows_of
from utils.geometry import direction, is_within, length, to_axes


class Poses(NamedTuple):
    xy: Tensor  # [elements, 2]
    heading: Tensor  # [elements], in radians

    def facing(self) -> Tensor:
        """The heading as a unit vector: [elements, 2]."""
        return direction(self.heading.double()).float()

    def first(self, count: int) -> "Poses":
        return Poses(self.xy[:count], self.heading[:count])


def heading_of(vector: Tensor) -> Tensor:
    """[..., 2] -> [...]."""
    x, y = vector.double().unbind(-1)
    return torch.atan2(y, x).float()


def polar(vector: Tensor, facing: Tensor) -> Tensor:
    """Each vector's length, and its angle from `facing`: [..., 2]. A vector of no length has the angle 0."""
    ahead, left = to_axes(vector, facing).unbind(-1)
    is_zero = (ahead == 0) & (left == 0)
    return torch.stack([length(vector), torch.atan2(left, torch.where(is_zero, 1.0, ahead))], -1)


def within(radius_m: float, receivers: Poses, senders: Poses, candidates: Tensor) -> Tensor:
    """Which candidates lie near their receiver. `candidates` is [receivers, any number] of senders' rows or ABSENT."""
    xy_or_nowhere = torch.cat([senders.xy, senders.xy.new_full((1, 2), math.inf)])  # ABSENT finds the last row
    return is_within(xy_or_nowhere[candidates], receivers.xy[:, None], radius_m)


def connect(
    receivers: Poses,
    senders: Poses,
    candidates: Tensor,
    chosen: Tensor | None = None,
    category: Tensor | None = None,
    stops: Sequence[int] = (),
) -> Edges:
    """An edge from each chosen candidate, or by default from all. `category` broadcasts to the candidates' shape.

    An edge's scalars are the sender's distance, its bearing and its heading, as the receiver sees them.
    """
    is_edge = candidates != ABSENT if chosen is None else chosen & (candidates != ABSENT)
    receiver, column = is_edge.nonzero().unbind(1)
    sender = candidates[receiver, column]
    offset = rows_of(senders.xy, sender) - rows_of(receivers.xy, receiver)
    turn = rows_of(senders.heading, sender) - rows_of(receivers.heading, receiver)
    wrapped_turn = (turn + math.pi) % (2 * math.pi) - math.pi
    scalars = torch.cat([polar(offset, rows_of(receivers.facing(), receiver)), wrapped_turn[:, None]], 1)
    if category is not None:
        category = category.expand_as(candidates)[receiver, column]
    return group_edges(receiver, sender, stops or [len(candidates)], scalars, category)
