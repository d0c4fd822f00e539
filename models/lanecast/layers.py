"""The two things that a mode does: read the tokens, and feel for the lanes along its own path."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.vocabulary import STEP_S
from models.base import Tensors
from models.lanecast.views import RANGE_M, SPEED_M_S
from models.layers import mlp

_PROBES = 3
_ALIGNMENT_M2 = 12.0  # what a lane's direction is worth, against its squared distance
_SOFTNESS_M2 = 2.0


class Reader(nn.Module):
    """Attention with the key and value projections folded onto the queries: there are fewer modes than tokens."""

    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        width, folded = cfg["d_embed"], cfg["n_head"] * cfg["d_token"]
        self.dropout: float = cfg["dropout"]
        self.read_norm, self.think_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.out = nn.Linear(width, folded), nn.Linear(folded, width)
        self.share = nn.Linear(width, width)
        self.think = mlp(width, 2 * width, width)

    def forward(self, x: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
        """x: [targets, modes, width]; tokens: [targets, tokens, width]; bias: [targets, 1 or modes x heads, tokens]."""
        normed, width = self.read_norm(x), tokens.shape[-1]
        queries = self.query(normed).flatten(1).unflatten(1, (-1, width))
        weights = torch.baddbmm(bias, queries, tokens.mT, alpha=width**-0.5).softmax(-1)
        read = (weights @ tokens).flatten(1).unflatten(1, (x.shape[1], -1))
        x = x + self.out(read) + self.share(normed.mean(1, keepdim=True))
        return x + F.dropout(self.think(self.think_norm(x)), self.dropout, self.training)


class Refiner(nn.Module):
    """Tells each mode how its path lies against the lanes, and turns its attention to where that path ends."""

    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        self.probe = mlp(10 * _PROBES, cfg["d_embed"], cfg["d_embed"])
        self.focus = nn.Parameter(torch.linspace(-3.6, -0.6, cfg["n_head"]))  # log of the logits lost a metre
        self.reader = Reader(cfg)

    def forward(self, x: Tensor, xy: Tensor, tokens: Tensor, bias: Tensor, views: Tensors) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            felt = feel_lanes(xy, views)
            gap_x, gap_y = (xy[:, :, -1].permute(2, 0, 1)[..., None] - views["places"][:, :, None]).unbind(0)
            distance = F.pad((gap_x * gap_x + gap_y * gap_y + 1e-6).sqrt(), (1, 0), value=RANGE_M)
            nearness = -(distance[:, :, None] * self.focus.exp()[:, None]).flatten(1, 2)
        return self.reader(x + self.probe(felt), tokens, (bias + nearness).clamp_min(-40))


def feel_lanes(xy: Tensor, views: Tensors) -> Tensor:
    """At three points of each path: its state, and the offset and turn to the nearest lane that runs its way.

    The nearest is a soft choice, so that rounding cannot flip it. [targets, modes, steps, 2] -> [targets, modes, 30].
    """
    steps, segments = xy.shape[2], views["segments"]
    stride = steps // _PROBES
    here, before = (xy[:, :, steps - 1 - lag - (_PROBES - 1) * stride :: stride].flatten(1, 2).mT for lag in (0, 2))
    velocity = (here - before) / (2 * STEP_S)
    ahead_x, ahead_y = velocity[:, :1] + 0.5, velocity[:, 1:]  # a path at rest faces forward
    course = torch.cat([ahead_x, ahead_y], 1) * (ahead_x * ahead_x + ahead_y * ahead_y + 0.01).rsqrt()

    seen = views["seen"][:, -(segments.shape[2] // 5) :]
    base = torch.where(seen.repeat(1, 5), -segments[:, 0].square() - segments[:, 1].square(), -1e9)
    query, sharpness = torch.cat([2 * here, _ALIGNMENT_M2 * course], 1).mT, 1 / _SOFTNESS_M2
    score = torch.baddbmm(base[:, None], query, segments, beta=sharpness, alpha=sharpness)
    weights = score.sub_(score.detach().amax(-1, keepdim=True)).clamp_min_(-40).exp_()  # denormals would be slow
    x, y, cos, sin = (segments @ weights.mT / weights.sum(-1)[:, None]).unbind(1)
    x, y = x - here[:, 0], y - here[:, 1]
    aside, turn = y * cos - x * sin, course[:, 0] * sin - course[:, 1] * cos
    lane = torch.stack([aside.asinh(), (-aside * sin).asinh(), 3 * turn, cos, sin, (x * x + y * y).log1p() / 2], 1)
    felt = torch.cat([here / RANGE_M, velocity / SPEED_M_S, lane * seen.any(1)[:, None, None]], 1)
    return felt.mT.unflatten(1, (xy.shape[1], _PROBES)).flatten(2)
