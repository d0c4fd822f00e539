"""The Lanecast network: embed each target's view once, propose its modes, then refine them along the lanes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, Paths, first_rows
from evaluation.ensemble import cluster
from models.base import Forecaster, Tensors
from models.lanecast.layers import Reader, Refiner
from models.lanecast.views import LANE_CHANNELS, NEIGHBOUR_CHANNELS, Lanes, build_views, own_channels
from models.layers import mlp
from utils.geometry import bernstein

_ERROR_ORDER = 2


class Head(nn.Module):
    """A Bézier curve to add to each mode's path."""

    basis: Tensor

    def __init__(self, cfg: dict[str, Any], scale: float) -> None:
        super().__init__()
        order, steps = cfg["param_order"], cfg["g_pred_len"]
        self.norm, self.curve = nn.LayerNorm(cfg["d_embed"]), nn.Linear(cfg["d_embed"], 2 * (order + 1))
        with torch.no_grad():
            self.curve.weight.mul_(0.1)
            self.curve.bias.zero_()
        reach_m = scale * steps / 3 * torch.linspace(0.05, 1, order + 1)  # later control points move further
        basis = (bernstein(order, torch.arange(1, steps + 1) / steps) * reach_m).T.contiguous()
        self.register_buffer("basis", torch.kron(basis, torch.eye(2)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return (self.curve(self.norm(x.float())) @ self.basis).unflatten(-1, (-1, 2))


class Lanecast(Forecaster):
    """Beyond a `Forecaster`'s outputs it gives `error`, the expected distance at each step of the best mode.

    The loss reads `stages` (the paths after each pass), `logit` and `spread` (that error), all of the plain view.
    """

    uses_every_parameter = True
    error_basis: Tensor
    lenses: Tensor

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.cfg = cfg
        width, token = cfg["d_embed"], cfg["d_token"]
        self.own = mlp(own_channels(cfg), 2 * width, width)
        self.neighbour = mlp(NEIGHBOUR_CHANNELS, cfg["d_hidden"], token)
        self.lane = mlp(LANE_CHANNELS, cfg["d_hidden"], token)
        self.blank = nn.Parameter(0.1 * torch.randn(token))  # a token to attend to when nothing else matters
        self.spread = nn.Linear(width, width * self.num_modes)
        nn.init.normal_(self.spread.bias, std=0.5)
        self.propose = nn.ModuleList(Reader(cfg) for _ in range(cfg["n_propose"]))
        self.refine = nn.ModuleList(Refiner(cfg) for _ in range(cfg["n_refine"]))
        self.heads = nn.ModuleList(Head(cfg, 0.5 if stage else 1.0) for stage in range(cfg["n_refine"] + 1))
        self.confidence = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1 + _ERROR_ORDER + 1))
        time = torch.arange(1, self.pred_len + 1) / self.pred_len
        self.register_buffer("error_basis", bernstein(_ERROR_ORDER, time).T.contiguous(), persistent=False)
        self.register_buffer("lenses", torch.tensor(cfg["lenses"]).float().view(-1, 2), persistent=False)

    def build_inputs(self, data: Batch) -> Tensors:
        lanes, focal = (data.lane_xy, data.lane_flags, data.lane_valid), first_rows(data.target_counts, self.device)
        return self.look(data.observed, data.kind, data.ego, lanes, data.targets, focal)

    def look(self, observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, focal: Tensor) -> Tensors:
        """One view a target. Outside training, each focal agent's views through the extra lenses follow them."""
        lenses = self.lenses[:0] if self.training else self.lenses
        again = targets[focal][:, None].expand(-1, len(lenses), -1).flatten(0, 1)
        lens = torch.cat([lenses.new_ones(targets.shape), lenses.repeat(focal.shape[0], 1)])
        views = build_views(observed, kind, ego, lanes, torch.cat([targets, again]), lens, self.cfg)
        return views | {"focal": focal, "index": targets}

    def forward(self, views: Tensors) -> dict[str, Any]:
        own = self.own(views["own"]).float()
        blank = self.blank.expand(own.shape[0], 1, -1)
        tokens = torch.cat([blank, self.neighbour(views["neighbours"]), self.lane(views["lanes"])], 1)
        tokens = F.layer_norm(tokens, self.blank.shape)
        bias = torch.where(F.pad(views["seen"], (1, 0), value=True), 0.0, -1e4)[:, None]

        x = own[:, None] + self.spread(F.layer_norm(own, own.shape[1:])).unflatten(1, (self.num_modes, -1))
        for reader in self.propose:
            x = reader(x, tokens, bias)
        stages = [views["coasting"][:, None] + self.heads[0](x)]
        for stage, refiner in enumerate(self.refine, 1):
            xy = stages[-1].detach() if self.training else stages[-1]  # each pass has its own loss
            x = refiner(x, xy, tokens, bias, views)
            stages.append(xy + self.heads[stage](x))

        with torch.autocast(x.device.type, enabled=False):
            confidence = self.confidence(x)
            logit, error = confidence[..., 0], (confidence[..., 1:] @ self.error_basis).exp()
            count, focal = views["index"].shape[0], views["focal"]
            modes = {"xy": stages[-1] / views["lens"][:, None, None], "prob": logit.softmax(1), "error": error}
            if not self.training and len(self.lenses):
                modes = _merge_looks(modes, focal, count, self.num_modes)
            modes["prob"] = ((modes["prob"] + 1e-12).log() / self.cfg["temperature"]).softmax(1)
        rows = modes | {"logit": logit, "spread": error, "anchor": views["anchor"], "frame": views["frame"]}
        outputs = {name: values[:count] for name, values in rows.items()}
        return outputs | {"stages": [xy[:count] for xy in stages], "index": views["index"], "focal": focal}


def _merge_looks(modes: Tensors, focal: Tensor, count: int, keep: int) -> Tensors:
    """Replace each focal agent's modes with the clusters of those from all its views, which lie after row `count`."""
    looks = {
        name: torch.cat([values[focal], values[count:].reshape(focal.shape[0], -1, *values.shape[2:])], 1)
        for name, values in modes.items()
    }
    shares, prob = cluster(looks["xy"][:, :, -1], looks["prob"], keep)
    xy = (shares @ looks["xy"].flatten(2)).unflatten(2, (-1, 2))
    merged = {"xy": xy, "prob": prob, "error": shares @ looks["error"]}
    return {name: values.index_put((focal,), merged[name]) for name, values in modes.items()}
