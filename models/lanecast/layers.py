"""The layers that update a target's modes from the tokens around it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.base import Tensors
from models.lanecast.features import RANGE_M
from models.lanecast.lane_relative import CHANNELS, LOWEST_LOGIT, lane_relative_features
from models.lanecast.settings import LanecastSettings
from models.lanecast.views import Config
from models.layers import mlp
from utils.moved import moved_names

__getattr__ = moved_names(__name__)


class CrossAttention(nn.Module):
    """The modes attend to the tokens, share their mean, and pass an MLP. The attributes' names are checkpoint keys.

    The tokens are their own keys and values: those projections are folded into `query` and `out`, since there are
    fewer modes than tokens. So each head of each mode is simply one more query.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        settings = LanecastSettings.read(cfg)
        width, all_heads = settings.d_embed, settings.n_head * settings.d_token
        self.dropout = settings.dropout
        self.read_norm, self.think_norm = nn.LayerNorm(width), nn.LayerNorm(width)  # before attention, and the MLP
        self.query, self.out = nn.Linear(width, all_heads), nn.Linear(all_heads, width)
        self.share = nn.Linear(width, width)
        self.think = mlp(width, 2 * width, width)

    def forward(self, x: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
        """x: [targets, modes, width]; tokens: [targets, tokens, width]; bias: [targets, 1 or modes x heads, tokens]."""
        normed = self.read_norm(x)
        tokens, bias = tokens[:, None], bias[:, None]  # to PyTorch, it is all one head
        queries = self.query(normed).flatten(1)
        queries = queries.unflatten(1, (1, -1, tokens.shape[-1]))  # [targets, 1, modes x heads, token width]
        attended = F.scaled_dot_product_attention(queries, tokens, tokens, bias)
        attended = attended.flatten(1).unflatten(1, (x.shape[1], -1))  # [targets, modes, heads x token width]
        x = x + self.out(attended) + self.share(normed.mean(1, keepdim=True))
        return x + F.dropout(self.think(self.think_norm(x)), self.dropout, self.training)


class Refiner(nn.Module):
    """Tells each mode how its path lies against the lanes, and turns its attention to where that path ends."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        settings = LanecastSettings.read(cfg)
        self.step_s = settings.g_step_s
        self.probe = mlp(CHANNELS, settings.d_embed, settings.d_embed)
        self.focus = nn.Parameter(torch.linspace(-3.6, -0.6, settings.n_head))  # log of the logits lost a metre
        self.reader = CrossAttention(settings)

    def forward(self, x: Tensor, xy: Tensor, tokens: Tensor, bias: Tensor, views: Tensors) -> Tensor:
        """xy: [targets, modes, steps, 2], the paths so far."""
        with torch.autocast(x.device.type, enabled=False):
            features = lane_relative_features(xy, views, self.step_s)
            distance = _distance_to_tokens(xy[:, :, -1], views["places"])
            penalty = distance[:, :, None] * self.focus.exp()[:, None]  # [targets, modes, heads, tokens]
        return self.reader(x + self.probe(features), tokens, (bias - penalty.flatten(1, 2)).clamp_min(LOWEST_LOGIT))


def _distance_to_tokens(ends: Tensor, places: Tensor) -> Tensor:
    """[targets, modes, 2], [2, targets, tokens] -> [targets, modes, 1 + tokens]. The blank token comes first."""
    dx, dy = (ends.permute(2, 0, 1)[..., None] - places[:, :, None]).unbind(0)
    return F.pad((dx * dx + dy * dy + 1e-6).sqrt(), (1, 0), value=RANGE_M)
