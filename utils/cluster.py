"""Merging weighted points into fewer."""

import torch
from torch import Tensor


def cluster(ends: Tensor, weight: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """Ward's method on end points: merge the pair of modes that adds the least spread, until few enough are left.

    [agents, many, 2], [agents, many] -> each old mode's share in each new one, [agents, modes, many], and the new
    probabilities. No shape depends on a value, so that a network can do this on the device, and be exported.
    """
    many, weight = weight.shape[1], weight + 1e-9
    slots = torch.arange(many, device=weight.device)
    mass, place, owner = weight.detach(), ends.detach(), slots.expand(weight.shape)
    for _ in range(many - modes):
        x, y = (place[:, :, None] - place[:, None]).unbind(-1)
        joint = mass[:, :, None] * mass[:, None]
        cost = (x * x + y * y) * joint / (mass[:, :, None] + mass[:, None])
        pair = torch.where((joint > 0) & (slots[:, None] < slots), cost, torch.inf).flatten(1).argmin(1, keepdim=True)
        kept, merged = pair // many, pair % many
        both = mass * ((slots == kept) | (slots == merged))
        total = both.sum(1, keepdim=True)
        place = torch.where((slots == kept)[..., None], (both / total)[:, None] @ place, place)
        mass = torch.where(slots == kept, total, mass * (slots != merged))
        owner = torch.where(owner == merged, kept, owner)
    number = ((mass > 0).long().cumsum(1) - 1).gather(1, owner)
    parts = (number[:, None] == slots[:modes, None]) * weight[:, None]
    return parts / parts.sum(2, keepdim=True), parts.sum(2) / weight.sum(1, keepdim=True)
