"""SIMPL's loss: the winning mode's error, a margin on its probability, and its heading."""

import warnings
from typing import Any

import torch
from torch.nn import functional as F

from data.batch import Batch
from data.vocabulary import Kind
from models.base import MeanLoss, Tensors, Terms, local_truth
from models.simpl.settings import SimplLossSettings
from utils.geometry import at_step, direction, length
from utils.masks import last_seen


class SimplLoss(MeanLoss):
    settings_type = SimplLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self._read_settings()  # which refuses a wrong value now

    def _read_settings(self) -> SimplLossSettings:
        """Read afresh, since a program may change `cfg` as training goes on."""
        return SimplLossSettings.read(self.cfg)

    def terms(self, out: Tensors, data: Batch) -> Terms:
        settings = self._read_settings()
        truth, valid = local_truth(out, data)
        last = last_seen(valid)
        valid = valid & (last > 0)[:, None]
        rows = torch.arange(len(last), device=last.device)
        final = length(out["xy"][rows, :, last].detach() - at_step(truth, last)[:, None])
        lowest, winner = final.min(1)

        shortfall = settings.mgn - (out["prob"][rows, winner, None] - out["prob"])
        close = (last > 0) & (lowest < settings.cls_th)
        rivals = close[:, None] & (final - lowest[:, None] > settings.cls_ignore) & (shortfall > 0)
        error = F.smooth_l1_loss(out["xy"][rows, winner], truth, reduction="none").sum(-1)
        terms = {
            "cls_loss": (settings.cls_coef * (shortfall * rivals).sum(), rivals.sum()),
            "reg_loss": (settings.reg_coef * (error * valid).sum(), valid.sum()),
        }
        if settings.yaw_loss and data.future.heading is None:
            warnings.warn("loss.yaw_loss has no effect, since these scenes have no headings", stacklevel=1)
        if settings.yaw_loss and data.future.heading is not None:
            scene, agent = out["index"].unbind(1)
            kind = data.kind[scene, agent, None]
            steered = valid & (kind <= Kind.BUS) & (kind != Kind.PEDESTRIAN)
            heading = direction(data.future.heading[scene, agent]) @ out["frame"]
            cosine = F.cosine_similarity(out["velocity"][rows, winner], heading, dim=-1)
            terms["yaw_loss"] = (((1 - cosine) / 2 * steered).sum(), steered.sum())
        return terms
