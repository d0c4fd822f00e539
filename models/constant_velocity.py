"""The baseline without weights, and the shortest example of a network and a loss."""

from dataclasses import dataclass
from typing import Any

import torch

from data.batch import Batch, first_rows
from models.base import Forecaster, MeanLoss, Tensors, Terms, local_truth
from models.inputs import measured_motion
from utils.arrays import last_seen
from utils.geometry import at_step, direction_of, length
from utils.settings import Count, Settings


@dataclass(frozen=True)
class ConstantVelocitySettings(Settings):
    section = "net"

    window: Count = 5  # in steps; 1 repeats the last step
    along_heading: bool = False  # take the scene's own latest speed instead, and go along its heading


@dataclass(frozen=True)
class DistanceLossSettings(Settings):
    section = "loss"  # it has no keys


class ConstantVelocity(Forecaster):
    """Predicts that every agent keeps its mean velocity of the last `window` steps, in every mode."""

    settings_type = ConstantVelocitySettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings = ConstantVelocitySettings.read(cfg)
        self.window, self.along_heading = settings.window, settings.along_heading

    def build_inputs(self, data: Batch) -> Tensors:
        scene, agent = data.targets.unbind(1)
        xy, valid = data.observed.xy[scene, agent], data.observed.valid[scene, agent]
        last = last_seen(valid)
        in_window = torch.arange(self.obs_len, device=self.device) >= last[:, None] - self.window
        first = (valid & in_window).byte().argmax(1)
        stride = (at_step(xy, last) - at_step(xy, first)) / (last - first).clamp_min(1)[:, None]
        if self.along_heading:
            heading, velocity = measured_motion(data.observed, "net.along_heading")
            speed = length(velocity[scene, agent, last])
            stride = self.step_s * speed[:, None] * direction_of(heading[scene, agent, last])
        anchor = at_step(xy, last) + stride * (self.obs_len - 1 - last)[:, None]
        focal = first_rows(data.target_counts, self.device)
        return {"stride": stride, "anchor": anchor, "index": data.targets, "focal": focal}

    def forward(self, inputs: Tensors) -> Tensors:
        targets = len(inputs["stride"])
        path = inputs["stride"][:, None] * torch.arange(1, self.pred_len + 1, device=self.device)[:, None]
        return inputs | {
            "xy": path[:, None].repeat(1, self.num_modes, 1, 1),
            "prob": path.new_full((targets, self.num_modes), 1 / self.num_modes),
            "frame": torch.eye(2, device=self.device).expand(targets, 2, 2),
        }


class DistanceLoss(MeanLoss):
    """The first mode's mean distance from the truth."""

    settings_type = DistanceLossSettings

    def terms(self, out: Tensors, data: Batch) -> Terms:
        truth, valid = local_truth(out, data)
        return {"reg_loss": ((length(out["xy"][:, 0] - truth) * valid).sum(), valid.sum())}
