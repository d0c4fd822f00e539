"""The winning mode's error after each pass, and proper scores for its probability and its uncertainty."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch
from models.base import MeanLoss, Terms, local_truth
from models.lanecast.settings import LanecastLossSettings
from utils.geometry import at_step, length
from utils.masks import last_seen


class LanecastLoss(MeanLoss):
    settings_type = LanecastLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self._read_settings()  # which refuses a wrong value now

    def _read_settings(self) -> LanecastLossSettings:
        """Read afresh, since a program may change `cfg` as training goes on."""
        return LanecastLossSettings.read(self.cfg)

    def counts(self, data: Batch) -> Tensor:
        return self._weights(data).sum().repeat(3)

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        settings, weight = self._read_settings(), self._weights(data)
        truth, valid = local_truth(out, data)
        last, share = last_seen(valid), valid / valid.sum(1, keepdim=True).clamp_min(1)
        rows, end = torch.arange(len(last), device=last.device), at_step(truth, last)
        regression = torch.zeros_like(weight)
        for xy in out["stages"]:
            winner = length(xy.detach()[rows, :, last] - end[:, None]).argmin(1)
            distance = length(xy[rows, winner] - truth)
            error = (distance * share).sum(1) + settings.final_coef * distance[rows, last]
            regression = regression + error * (1 if xy is out["stages"][-1] else settings.early_coef)

        expected = out["spread"][rows, winner]  # the likelihood below is highest when this is the mean distance
        losses = {
            "reg_loss": regression,
            "cls_loss": settings.cls_coef * F.cross_entropy(out["logit"], winner, reduction="none"),
            "error_loss": settings.error_coef * ((distance.detach() / expected + expected.log()) * share).sum(1),
        }
        return {name: ((loss * weight).sum(), weight.sum()) for name, loss in losses.items()}

    def _weights(self, data: Batch) -> Tensor:
        scene, agent = data.targets.unbind(1)
        return data.future.valid[scene, agent].any(1) * torch.where(agent == 0, self._read_settings().focal_weight, 1.0)
