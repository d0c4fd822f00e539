"""Small layers that several networks use."""

import itertools

from torch import Tensor, nn


def blocks(*widths: int, head: int | None = None) -> nn.Sequential:
    """Linear, LayerNorm and ReLU between each two widths; then, with `head`, a plain Linear."""
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Linear(narrow, wide), nn.LayerNorm(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([nn.Linear(widths[-1], head)] if head else []))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return _OnRows(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs))


class _OnRows(nn.Sequential):
    """Runs its layers on [rows, channels], whatever the leading axes are.

    With more axes a Linear returns a view, and a ReLU in place on a view costs the backward pass two copies.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input.reshape(-1, input.shape[-1]))
        return rows.view(*input.shape[:-1], rows.shape[-1])
