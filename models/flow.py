"""A generative baseline: flow matching (Lipman et al., ICLR 2023) on Routecast's encoder.

A future is a vector of moves, one a step. Training draws a point on the straight line from noise to the true future,
and the network learns the line's slope there. A forecast follows those slopes from fresh noise, once for each mode.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch
from models.base import LossWithoutKeys, MeanLoss, Tensors, Terms, local_truth
from models.layers import mlp
from models.routecast.encoder import RoutecastEncoder, RoutecastInputs
from models.routecast.settings import RoutecastSettings
from utils.settings import Positive, SomeDepth, Width


@dataclass(frozen=True)
class FlowSettings(RoutecastSettings):
    d_flow: Width = 128  # the width of the layers that give the slope
    n_flow_layers: SomeDepth = 3
    n_draws: SomeDepth = 4  # points on the line that each target trains on
    n_euler_steps: SomeDepth = 10  # from noise to a future
    typical_change: Positive = 1.5  # of a target's velocity, in the model's unit a second: the size of the noise
    noise_scale: Positive = 1.0  # above 1, a forecast's samples spread further than the training futures do


class Flow(RoutecastEncoder):
    """Forecasts independent samples, all equally likely."""

    settings_type = FlowSettings
    settings: FlowSettings
    reads_future = True
    uses_every_parameter = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings, width = self.settings, self.settings.d_flow
        self.move_m = settings.typical_change * settings.unit_m * self.step_s
        self.context = nn.Sequential(nn.LayerNorm(settings.d_embed), nn.Linear(settings.d_embed, width))
        self.point = nn.Linear(2 * self.pred_len + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width)) for _ in range(settings.n_flow_layers)
        )
        self.output = nn.Linear(width, 2 * self.pred_len)

    def forward(self, inputs: RoutecastInputs, labelled: Batch | None = None) -> Tensors:
        tokens, masks = self.encode(inputs)
        context = self.context((tokens * masks.share).sum(1))  # [targets, width]: the mean over its routes
        speed = inputs.features.speed[:, :1] * self.settings.unit_m  # [targets, 1], along its heading
        steady = F.pad(speed * self.step_s, (0, 1))[:, None]  # [targets, 1, 2]: the move at constant velocity
        out = inputs.placing()

        if labelled is not None:  # for the loss
            truth, valid = local_truth(out, labelled)
            is_known = valid.long().cumprod(1)[:, None, :, None]  # [targets, 1, steps, 1]: up to its first hole
            moves = F.pad(truth, (0, 0, 1, 0)).diff(dim=1)
            end = ((moves - steady) / self.move_m)[:, None] * is_known
            start = self.noise(len(context), self.settings.n_draws)
            time = torch.rand_like(start[..., :1, :1])
            slope = self.slope(start.lerp(end, time), time, context)
            return out | {"slope": slope, "true_slope": end - start, "is_known": is_known}

        point, steps = self.settings.noise_scale * self.noise(len(context), self.num_modes), self.settings.n_euler_steps
        for step in range(steps):
            point = point + self.slope(point, torch.full_like(point[..., :1, :1], step / steps), context) / steps
        xy = (point * self.move_m + steady[:, None]).cumsum(2) * out["has_heading"][:, None, None, None]
        return out | {"xy": xy, "prob": torch.full_like(xy[:, :, 0, 0], 1 / self.num_modes)}

    def noise(self, targets: int, samples: int) -> Tensor:
        return torch.randn(targets, samples, self.pred_len, 2, device=self.device)

    def slope(self, point: Tensor, time: Tensor, context: Tensor) -> Tensor:
        """Predict the slope at points, [targets, samples, steps, 2], and times in [0, 1], [targets, samples, 1, 1]."""
        hidden = self.point(torch.cat([point.flatten(2), time.flatten(2)], 2)) + context[:, None]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.output(hidden).float().view_as(point)


class FlowLoss(MeanLoss):
    """The squared error of the slope, as a mean over the known steps."""

    settings_type = LossWithoutKeys

    def terms(self, out: Tensors, data: Batch) -> Terms:
        squared_error = (out["slope"] - out["true_slope"]).square().mean((1, 3), keepdim=True)
        return {"flow_loss": ((squared_error * out["is_known"]).sum(), out["is_known"].sum())}
