"""EMP's transformer layers, and its encoder of a lane's points."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.attention import SequenceAttention
from models.emp.features import POINT_CHANNELS
from models.emp.settings import EmpSettings

_FEED_FORWARD_RATIO = 4
_CPU_LANES_AT_ONCE = 100  # so that their points stay in the cache
_POINT_WIDTH, _LANE_WIDTH = 128, 256


class Layer(nn.Module):
    """Self-attention and an MLP, each after a norm."""

    def __init__(self, settings: EmpSettings, drop_chance: float) -> None:
        super().__init__()
        width, hidden = settings.dim, _FEED_FORWARD_RATIO * settings.dim
        self.drop_chance = drop_chance
        self.norm1 = nn.LayerNorm(width)
        self.attn = SequenceAttention(width, settings.num_heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width)))

    def forward(
        self, x: Tensor, real: Tensor | None, queries: int | None = None, only_rows: Tensor | None = None
    ) -> Tensor:
        """x: [sequences, tokens, width]. Only the first `queries` tokens are returned.

        real: [sequences, keys] says which of the first so many tokens may be read. None allows them all.
        only_rows: the tokens that are no padding, counted through all the sequences. The MLP passes over the others.
        """
        normed = self.norm1(x)
        keys, mask = (normed, None) if real is None else (normed[:, : real.shape[1]].contiguous(), real[:, None, None])
        attended = self.attn.among(normed[:, :queries], keys, mask)
        return self.feed_forward(x[:, :queries] + self.dropped(attended), only_rows)

    def feed_forward(self, x: Tensor, only_rows: Tensor | None = None) -> Tensor:
        if only_rows is None:
            return x + self.dropped(self.mlp(self.norm2(x)))
        rows = x.flatten(0, 1)
        change = self.mlp(self.norm2(rows.index_select(0, only_rows)))
        return x + self.dropped(change.new_zeros(rows.shape).index_copy_(0, only_rows, change).view_as(x))

    def dropped(self, branch: Tensor) -> Tensor:
        """In training, a sequence may lose its whole residual branch."""
        if not self.training or not self.drop_chance:
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_chance)


class CrossLayer(Layer):
    """Queries attend to other tokens. The residual starts from the normed queries, as in the authors' code."""

    def __init__(self, settings: EmpSettings, drop_chance: float) -> None:
        super().__init__(settings, drop_chance)
        self.normk = nn.LayerNorm(settings.dim)
        self.normkv = nn.LayerNorm(settings.dim)

    def forward(self, x: Tensor, tokens: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        """x: [views, queries, width]; tokens: [views, tokens, width]; real: [views, tokens]."""
        has_any = real.any(1, keepdim=True)
        values = self.normkv(tokens)
        normed = self.norm1(x)
        attended = self.attn(normed, self.normk(tokens), values, (real | ~has_any)[:, None, None])
        attended = torch.where(has_any[..., None], attended, self.attn.out_proj.bias)  # the sum over no token is zero
        return self.feed_forward(normed + self.dropped(attended))


def stack_of(layer: type[Layer], depth: int, settings: EmpSettings) -> nn.ModuleList:
    """The chance of dropping a branch rises evenly along the stack, from zero."""
    return nn.ModuleList(layer(settings, settings.drop_path * place / max(1, depth - 1)) for place in range(depth))


class LaneEncoder(nn.Module):
    """A PointNet: each point alone, then each beside the maximum over its lane, then the maximum again."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_conv = _point_layers(POINT_CHANNELS, _POINT_WIDTH, _LANE_WIDTH)
        self.second_conv = _point_layers(2 * _LANE_WIDTH, _LANE_WIDTH, width)

    def forward(self, points: Tensor) -> Tensor:
        """[lanes, points, channels] -> [lanes, width]."""
        # The second network's first layer reads [the lane's maximum, the point], and is linear. So its first half
        # runs once a lane, and its second half is multiplied into the layer before it.
        first_out, second_in = _linear_of(self.first_conv[3]), _linear_of(self.second_conv[0])
        lane_half, point_half = second_in.weight.chunk(2, 1)
        of_lane = _Linear(lane_half, second_in.bias + point_half @ first_out.bias)
        of_hidden = point_half @ first_out.weight
        if self.training or not points.is_cpu:  # in training, batch norm needs them all at once
            return self._encode(points, of_lane, of_hidden)
        return torch.cat([self._encode(part, of_lane, of_hidden) for part in points.split(_CPU_LANES_AT_ONCE)])

    def _encode(self, points: Tensor, of_lane: "_Linear", of_hidden: Tensor) -> Tensor:
        by_lane = points.shape[:2]
        first_in, first_out = _linear_of(self.first_conv[0]), _linear_of(self.first_conv[3])
        second_out = _linear_of(self.second_conv[3])
        hidden = self.first_conv[1](F.linear(points.flatten(0, 1), *first_in)).relu_()  # [lanes × points, width]
        whole_lane = F.linear(hidden, *first_out).unflatten(0, by_lane).amax(1)
        mixed = F.linear(hidden, of_hidden).unflatten(0, by_lane) + F.linear(whole_lane, *of_lane)[:, None]
        hidden = self.second_conv[1](mixed.flatten(0, 1)).relu_()
        return F.linear(hidden, *second_out).unflatten(0, by_lane).amax(1)


class _Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor


def _point_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv1d(inputs, hidden, 1), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Conv1d(hidden, outputs, 1))


def _linear_of(convolution: Any) -> _Linear:
    """A convolution of width 1 is a Linear."""
    return _Linear(convolution.weight[..., 0], convolution.bias)
