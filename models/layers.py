"""Small layers that several networks use."""

import itertools

from torch import nn


def blocks(*widths: int, head: int | None = None) -> nn.Sequential:
    """Linear, LayerNorm and ReLU between each two widths; then, with `head`, a plain Linear."""
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Linear(narrow, wide), nn.LayerNorm(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([nn.Linear(widths[-1], head)] if head else []))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """The ReLU is not in place: a Linear returns a view, and changing one costs the backward pass two copies."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
