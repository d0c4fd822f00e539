"""SIMPL's loss: the winning mode's error, a margin on its probability, and its heading."""

import torch
from torch.nn import functional as F

from data.batch import Batch
from data.vocabulary import Kind
from models.base import MeanLoss, Tensors, Terms, local_truth
from utils.geometry import at_step, direction, last_seen, length


class SimplLoss(MeanLoss):
    def terms(self, out: Tensors, data: Batch) -> Terms:
        cfg = self.cfg
        truth, valid = local_truth(out, data)
        last = last_seen(valid)
        valid = valid & (last > 0)[:, None]
        rows = torch.arange(len(last), device=last.device)
        final = length(out["xy"][rows, :, last].detach() - at_step(truth, last)[:, None])
        lowest, winner = final.min(1)

        shortfall = cfg["mgn"] - (out["prob"][rows, winner, None] - out["prob"])
        close = (last > 0) & (lowest < cfg["cls_th"])
        rivals = close[:, None] & (final - lowest[:, None] > cfg["cls_ignore"]) & (shortfall > 0)
        error = F.smooth_l1_loss(out["xy"][rows, winner], truth, reduction="none").sum(-1)
        terms = {
            "cls_loss": (cfg["cls_coef"] * (shortfall * rivals).sum(), rivals.sum()),
            "reg_loss": (cfg["reg_coef"] * (error * valid).sum(), valid.sum()),
        }
        if cfg.get("yaw_loss") and data.future.heading is not None:
            scene, agent = out["index"].unbind(1)
            kind = data.kind[scene, agent, None]
            steered = valid & (kind <= Kind.BUS) & (kind != Kind.PEDESTRIAN)
            heading = direction(data.future.heading[scene, agent]) @ out["frame"]
            cosine = F.cosine_similarity(out["velocity"][rows, winner], heading, dim=-1)
            terms["yaw_loss"] = (((1 - cosine) / 2 * steered).sum(), steered.sum())
        return terms
