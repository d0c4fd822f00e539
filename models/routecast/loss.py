"""The negative log-likelihood of the true future: of where it ends, and of the whole path."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch
from models.base import MeanLoss, Terms, local_truth
from models.routecast.mixture import PATH, counted_waypoints
from models.routecast.settings import JointLossSettings, RoutecastLossSettings
from utils.geometry import length
from utils.masks import last_seen

_FINAL_WEIGHT = 0.7  # of the lowest final error, beside the lowest mean error


class RoutecastLoss(MeanLoss):
    settings_type = RoutecastLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = self.settings_type.read(cfg)

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        truth, valid = true_waypoints(out, data)
        importance = torch.where(out["index"][:, 1] == 0, self.settings.focal_weight, 1.0)
        weight = importance * valid.any(1)
        mixture = out["mixture"]
        terms: Terms = {}

        if self.settings.best_coef:
            mean_m, final_m = _errors_m(mixture.mean, truth, valid)  # each [targets, components]
            lowest_m = mean_m.amin(1) + _FINAL_WEIGHT * final_m.amin(1)
            terms["best_loss"] = (self.settings.best_coef * (lowest_m * weight).sum(), weight.sum())
            mixture = mixture._replace(mean=mixture.mean.detach())

        counted = counted_waypoints(valid)
        of_end, of_path = mixture.log_likelihoods(truth, counted)
        terms["end_loss"] = (-(of_end * weight).sum(), weight.sum())

        # A longer path has more to get wrong, so its loss is a mean over the waypoints.
        waypoints = importance[:, None] * counted[PATH]
        terms["path_loss"] = (-self.settings.path_coef * (of_path * importance).sum(), waypoints.sum())
        return terms


class JointLoss(RoutecastLoss):
    """Adds the scene's error in its best world, which is the one with the lowest mean final error."""

    settings_type = JointLossSettings
    settings: JointLossSettings

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        truth, valid = true_waypoints(out, data)
        mean_m, final_m = _errors_m(out["worlds"], truth, valid)  # each [targets, worlds]
        is_scored = (out["in_scene"] & valid.any(1)).float()  # [scenes, targets]
        has_truth = is_scored.amax(1)
        scene_mean = is_scored / is_scored.sum(1, keepdim=True).clamp_min(1)

        best = (scene_mean @ final_m).argmin(1)
        error_m = (scene_mean @ (mean_m + final_m)).gather(1, best[:, None])
        surprise = F.cross_entropy(out["world_logit"], best, reduction="none") * has_truth
        return super().terms(out, data) | {
            "world_loss": (self.settings.world_coef * error_m.sum(), has_truth.sum()),
            "cls_loss": (self.settings.cls_coef * surprise.sum(), has_truth.sum()),
        }


def _errors_m(paths: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the final error of paths, [targets, n, waypoints, 2]: each [targets, n]. Zero without a truth."""
    error_m = length(paths - truth[:, None]) * valid[:, None]
    is_last = torch.arange(valid.shape[1], device=valid.device) == last_seen(valid)[:, None]
    return error_m.sum(2) / valid.sum(1, keepdim=True).clamp_min(1), (error_m * is_last[:, None]).sum(2)


def true_waypoints(out: dict[str, Any], data: Batch) -> tuple[Tensor, Tensor]:
    """In each target's frame, [targets, waypoints, 2], and their mask."""
    truth, valid = local_truth(out, data)
    return truth[:, out["waypoint_steps"]], valid[:, out["waypoint_steps"]]
