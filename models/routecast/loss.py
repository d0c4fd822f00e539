"""The negative log-likelihood of the true future: of where it ends, and of the whole path."""

from typing import Any

import torch
from torch import Tensor

from data.batch import Batch
from models.base import MeanLoss, Terms, local_truth
from models.routecast.mixture import unbroken
from models.routecast.settings import RoutecastLossSettings


class RoutecastLoss(MeanLoss):
    settings_type = RoutecastLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = self.settings_type.read(cfg)

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        truth, valid = true_waypoints(out, data)
        importance = torch.where(out["index"][:, 1] == 0, self.settings.focal_weight, 1.0)

        end_loss = -out["mixture"].end_log_likelihood(truth, valid)
        end_weight = importance * valid.any(1)

        # A longer path has more to get wrong, so its loss is a mean over the waypoints.
        path_loss = -self.settings.path_coef * out["mixture"].log_likelihood(truth, valid)
        waypoints = importance * unbroken(valid).sum(1)
        return {
            "end_loss": ((end_loss * end_weight).sum(), end_weight.sum()),
            "path_loss": ((path_loss * importance).sum(), waypoints.sum()),
        }


def true_waypoints(out: dict[str, Any], data: Batch) -> tuple[Tensor, Tensor]:
    """In each target's frame, [targets, waypoints, 2], and their mask."""
    truth, valid = local_truth(out, data)
    return truth[:, out["waypoint_steps"]], valid[:, out["waypoint_steps"]]
