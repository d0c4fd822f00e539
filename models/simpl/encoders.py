"""One token an agent, and one a lane piece."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.layers import LayerNorm, blocks


def _norm(kind: str, width: int) -> nn.Module:
    return nn.BatchNorm1d(width) if kind == "BN" else nn.GroupNorm(1, width)


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, norm: str, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv1d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = _norm(norm, width), _norm(norm, width)
        self.downsample: nn.Module = nn.Identity()
        if (inputs, stride) != (width, 1):
            self.downsample = nn.Sequential(nn.Conv1d(inputs, width, 1, stride, bias=False), _norm(norm, width))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class Lateral(nn.Module):
    def __init__(self, inputs: int, width: int, norm: str) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, width, 3, 1, 1, bias=False)
        self.norm = _norm(norm, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class AgentEncoder(nn.Module):
    """A feature pyramid over time: [agents, channels, steps] -> [agents, width]."""

    def __init__(self, channels: int, width: int, scales: int, norm: str) -> None:
        super().__init__()
        widths = [32 * 2**scale for scale in range(scales)]
        self.groups = nn.ModuleList(
            nn.Sequential(Residual(inputs, outputs, norm, 2 if scale else 1), Residual(outputs, outputs, norm))
            for scale, (inputs, outputs) in enumerate(zip([channels, *widths], widths, strict=False))
        )
        self.lateral = nn.ModuleList(Lateral(inputs, width, norm) for inputs in widths)
        self.output = Residual(width, width, norm)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = []
        for group, lateral in zip(self.groups, self.lateral, strict=True):
            x = group(x)
            pyramid.append(lateral(x))
        x = pyramid.pop()
        for finer in reversed(pyramid):
            x = finer + F.interpolate(x, finer.shape[-1], mode="linear")
        return self.output(x)[:, :, -1]


class Aggregate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = blocks(width, width, width)
        self.fc2: Any = blocks(2 * width, width, width)
        self.norm = LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc1(x)
        joint, *rest = self.fc2
        own, pooled = joint.weight.chunk(2, 1)  # the pooled half is projected once, not once a node
        z = F.linear(y, own).add_(F.linear(y.amax(1, keepdim=True), pooled, joint.bias))
        for layer in rest:
            z = layer(z)
        return self.norm(x + z)


class LaneEncoder(nn.Module):
    """[pieces, nodes, channels] -> [pieces, width]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj = blocks(channels, width)
        self.aggre1, self.aggre2 = Aggregate(width), Aggregate(width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.amax(self.aggre2(self.aggre1(self.proj(x))), 1)
