"""Which tokens a forecast depends on. A token is one agent at one step, if it was also seen at the step before.

The decoder reads only the latest tokens of its targets, and the present ones of their neighbours. Walking the edges
back from those finds what each layer must update, and the rest is never computed.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.motion import seen_twice


class Stage(NamedTuple):
    """How many tokens one layer of the encoder updates. They are always the first ones."""

    alone: int  # from their agent's past and from the map
    together: int  # and then from the other agents


class Needs(NamedTuple):
    """The tokens that are needed. The longer one is needed, the earlier it is listed."""

    scene: Tensor  # [tokens]
    agent: Tensor
    step: Tensor
    stages: list[Stage]  # from the first layer to the last


def walk_back(is_read: Tensor, valid: Tensor, is_near: Tensor, time_span: int, layers: int) -> Needs:
    """is_read, valid: [scenes, agents, steps]; is_near: [scenes, receiver, sender, steps]."""
    has_token = seen_twice(valid)
    needed = [is_read & has_token]
    for _ in range(layers):
        neighbours = (is_near & needed[-1][:, :, None]).any(1)
        needed.append(needed[-1] | (neighbours & has_token))
        now_or_soon = F.pad(needed[-1], (0, time_span)).unfold(2, time_span + 1, 1).any(3)
        needed.append(now_or_soon & has_token)

    masks = torch.stack(needed).flatten(1)  # each holds the one before
    counts = masks.sum(1).tolist()
    order = masks.sum(0).argsort(descending=True, stable=True)[: counts[-1]]
    _, agents, steps = valid.shape
    stages = [Stage(alone=counts[2 * layer + 1], together=counts[2 * layer]) for layer in reversed(range(layers))]
    return Needs(order // (agents * steps), order // steps % agents, order % steps, stages)
