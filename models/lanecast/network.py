"""The Lanecast network: embed each target's view once, propose its modes, then refine them along the lanes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, Paths, first_rows
from models.base import Forecaster, Tensors
from models.lanecast.features import LANE_CHANNELS, NEIGHBOUR_CHANNELS
from models.lanecast.layers import CrossAttention, Refiner
from models.lanecast.settings import LanecastSettings
from models.lanecast.views import Config, Lanes, build_views, own_channels
from models.layers import mlp
from utils.cluster import cluster
from utils.geometry import bernstein

_ERROR_ORDER = 2  # of the curve that gives the log of the expected error over time
_CURVE_M_S = 10 / 3  # an output of 1 moves a path's end as far as this speed would
_REFINING_SCALE = 0.5  # of a refining curve, against a proposing one
_ABSENT_LOGIT = -1e4


class Modes(NamedTuple):
    xy: Tensor  # [rows, modes, steps, 2]
    prob: Tensor  # [rows, modes]
    error: Tensor  # [rows, modes, steps]


class Head(nn.Module):
    """A Bézier curve to add to each mode's path."""

    basis: Tensor

    def __init__(self, cfg: Config, scale: float) -> None:
        super().__init__()
        settings = LanecastSettings.read(cfg)
        control_points, steps = settings.param_order + 1, settings.g_pred_len
        self.norm, self.curve = nn.LayerNorm(settings.d_embed), nn.Linear(settings.d_embed, 2 * control_points)
        with torch.no_grad():
            self.curve.weight.mul_(0.1)
            self.curve.bias.zero_()
        reach_m = scale * _CURVE_M_S * settings.horizon_s * torch.linspace(0.05, 1, control_points)  # later, further
        weights = bernstein(settings.param_order, torch.arange(1, steps + 1) / steps)  # [steps, control points]
        basis = (weights * reach_m).T.clone(memory_format=torch.contiguous_format)
        self.register_buffer("basis", torch.kron(basis, torch.eye(2)), persistent=False)  # for x and y at once

    def forward(self, x: Tensor) -> Tensor:
        """[targets, modes, width] -> [targets, modes, steps, 2]."""
        with torch.autocast(x.device.type, enabled=False):
            return (self.curve(self.norm(x.float())) @ self.basis).unflatten(-1, (-1, 2))


class Lanecast(Forecaster):
    """Beyond a `Forecaster`'s outputs it gives `error`, the expected distance at each step of the best mode.

    The loss reads `stages` (the paths after each pass), `logit` and `spread` (that error). No test-time augmentation
    reaches those.
    """

    settings_type = LanecastSettings
    uses_every_parameter = True
    joint = False
    error_basis: Tensor
    lenses: Tensor

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.cfg = cfg
        self.settings = settings = LanecastSettings.read(cfg)
        width, token = settings.d_embed, settings.d_token
        self.own = mlp(own_channels(settings), 2 * width, width)
        self.neighbour = mlp(NEIGHBOUR_CHANNELS, settings.d_hidden, token)
        self.lane = mlp(LANE_CHANNELS, settings.d_hidden, token)
        self.blank = nn.Parameter(0.1 * torch.randn(token))  # a token to attend to when nothing else matters
        self.spread = nn.Linear(width, width * self.num_modes)  # sets the modes apart
        nn.init.normal_(self.spread.bias, std=0.5)
        self.propose = nn.ModuleList(CrossAttention(settings) for _ in range(settings.n_propose))
        self.refine = nn.ModuleList(Refiner(settings) for _ in range(settings.n_refine))
        self.heads = nn.ModuleList(Head(settings, scale) for scale in [1.0] + [_REFINING_SCALE] * settings.n_refine)
        self.confidence = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1 + _ERROR_ORDER + 1))
        time = torch.arange(1, self.pred_len + 1) / self.pred_len
        self.register_buffer("error_basis", bernstein(_ERROR_ORDER, time).T.contiguous(), persistent=False)
        self.register_buffer("lenses", torch.tensor(settings.lenses).float().view(-1, 2), persistent=False)

    def build_inputs(self, data: Batch) -> Tensors:
        self.settings = LanecastSettings.read(self.cfg)  # a program may have changed the dict, say its temperature
        lanes = data.lane_xy, data.lane_flags, data.lane_valid
        focal = first_rows(data.target_counts, self.device)
        return self.look(data.observed, data.kind, data.ego, lanes, data.targets, focal)

    def look(self, observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, focal: Tensor) -> Tensors:
        """The inputs from plain tensors: one row a target, then one for each focal agent and test-time augmentation.

        targets: [targets, 2]; focal: [scenes], the row of each scene's focal agent.
        """
        all_targets, all_factors = targets, self.lenses.new_ones(targets.shape)
        if not self.training and len(self.lenses):
            extra_targets = targets[focal][:, None].expand(-1, len(self.lenses), -1).flatten(0, 1)
            all_targets = torch.cat([targets, extra_targets])
            all_factors = torch.cat([all_factors, self.lenses.repeat(focal.shape[0], 1)])
        views = build_views(observed, kind, ego, lanes, all_targets, all_factors, self.settings)
        return views | {"focal": focal, "index": targets}

    def forward(self, views: Tensors) -> dict[str, Any]:
        own = self.own(views["own"]).float()  # [rows, width]
        tokens, bias = self._embed_tokens(views)

        # Propose: the modes start from the target's own past, and add a curve to the constant-velocity prior.
        differences = self.spread(F.layer_norm(own, own.shape[1:])).unflatten(1, (self.num_modes, -1))
        x = own[:, None] + differences  # [rows, modes, width]
        for layer in self.propose:
            x = layer(x, tokens, bias)
        stages = [views["coasting"][:, None] + self.heads[0](x)]

        # Refine: each pass sees how the paths lie against the lanes, and adds another curve.
        for stage, refiner in enumerate(self.refine, 1):
            xy = stages[-1].detach() if self.training else stages[-1]  # each pass has its own loss
            x = refiner(x, xy, tokens, bias, views)
            stages.append(xy + self.heads[stage](x))

        with torch.autocast(x.device.type, enabled=False):
            confidence = self.confidence(x)
            logit = confidence[..., 0]
            error = (confidence[..., 1:] @ self.error_basis).exp()
            final = self._final_modes(Modes(stages[-1], logit.softmax(1), error), views)

        targets = views["index"].shape[0]  # the rows after these are the test-time augmentations
        return {
            "xy": final.xy[:targets],
            "prob": final.prob[:targets],
            "error": final.error[:targets],
            "anchor": views["anchor"][:targets],
            "frame": views["frame"][:targets],
            "index": views["index"],
            "focal": views["focal"],
            "stages": [xy[:targets] for xy in stages],
            "logit": logit[:targets],
            "spread": error[:targets],
        }

    def _embed_tokens(self, views: Tensors) -> tuple[Tensor, Tensor]:
        """The blank, the neighbours and the lane pieces, [rows, tokens, width]; and a bias that hides absent ones."""
        blank = self.blank.expand(views["own"].shape[0], 1, -1)
        neighbours, lanes = self.neighbour(views["neighbours"]), self.lane(views["lanes"])
        tokens = F.layer_norm(torch.cat([blank, neighbours, lanes], 1), self.blank.shape)
        tokens = tokens.to(lanes.dtype)  # under autocast, each attention would otherwise keep its own two copies
        present = F.pad(views["seen"], (1, 0), value=True)
        return tokens, torch.where(present, 0.0, _ABSENT_LOGIT)[:, None]

    def _final_modes(self, modes: Modes, views: Tensors) -> Modes:
        """Undo the test-time augmentations, merge them into the focal agents' modes, and apply the temperature."""
        modes = modes._replace(xy=modes.xy / views["lens"][:, None, None])
        if not self.training and len(self.lenses):
            modes = _merge_augmented(modes, views["focal"], views["index"].shape[0])
        return modes._replace(prob=((modes.prob + 1e-12).log() / self.settings.temperature).softmax(1))


def _merge_augmented(modes: Modes, focal: Tensor, targets: int) -> Modes:
    """Replace each focal agent's modes with the clusters of its own and those of its rows after the first `targets`."""

    def pooled(values: Tensor) -> Tensor:
        """[rows, modes, ...] -> [scenes, modes x (1 + augmentations), ...]."""
        augmented = values[targets:].reshape(focal.shape[0], -1, *values.shape[2:])
        return torch.cat([values[focal], augmented], 1)

    pool = Modes(*map(pooled, modes))
    shares, prob = cluster(pool.xy[:, :, -1], pool.prob, modes.prob.shape[1])  # shares: [scenes, modes, pooled modes]
    xy = (shares @ pool.xy.flatten(2)).unflatten(2, (-1, 2))
    merged = Modes(xy, prob, shares @ pool.error)
    return Modes(*(old.index_put((focal,), new) for old, new in zip(modes, merged, strict=True)))
