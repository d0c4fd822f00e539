"""The Lanecast model as a function of one scene's plain arrays, which is the form that ONNX can hold."""

import torch
from torch import Tensor, nn

from data.batch import Paths
from models.lanecast import Lanecast
from models.portable import onnx_inputs as onnx_inputs
from models.portable import padded as padded
from models.portable import with_spare_row

OUTPUTS = ("forecast_xy", "probability", "error_m")


class PortableLanecast(nn.Module):
    """Forecasts every agent of one scene, the first as the focal one, in the frame of the inputs.

    Padding is an agent that is never `valid`, and a piece that is not `lane_valid` or whose points are all zero.
    """

    outputs = OUTPUTS

    def __init__(self, net: Lanecast) -> None:
        super().__init__()
        self.net = net

    def forward(
        self,
        xy: Tensor,
        valid: Tensor,
        kind: Tensor,
        ego: Tensor,
        lane_xy: Tensor,
        lane_flags: Tensor,
        heading: Tensor | None = None,
        velocity: Tensor | None = None,
        lane_valid: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        observed = Paths(xy[None], valid[None], *(values[None] for values in (heading, velocity) if values is not None))
        is_real = lane_xy.abs().flatten(1).sum(1) > 0 if lane_valid is None else lane_valid
        lane_xy = torch.where(is_real[:, None, None], lane_xy, 0.0)
        lanes = with_spare_row(lane_xy), with_spare_row(lane_flags), with_spare_row(is_real)
        agents = torch.arange(xy.shape[0])
        targets = torch.stack([0 * agents, agents], 1)
        views = self.net.look(observed, kind[None], ego[None], lanes, targets, torch.zeros(1, dtype=torch.int64))
        post = self.net.post_process(self.net(views))
        return post["agent_traj"], post["agent_prob"], post["agent_error"]
