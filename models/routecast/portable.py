"""Routecast as a function of one scene's plain arrays, which is the form that ONNX can hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Paths
from models import portable
from models.portable import padded as padded
from models.routecast.jit import without_loops
from models.routecast.network import Routecast
from models.routecast.routes import LaneBatch

_OUTPUTS = {"forecast_xy": "agent_traj", "probability": "agent_prob", "error_m": "agent_error"}


def onnx_inputs(scene: Any) -> dict[str, np.ndarray]:
    """Convert a `Scene` to the exported model's inputs."""
    return portable.onnx_inputs(scene, links=True)


class PortableRoutecast(nn.Module):
    """Forecasts every agent of one scene, the first as the focal one, in the frame of the inputs.

    Padding is an agent that is never `valid`, a link of -1, and a piece that is not `lane_valid` or whose points are
    all zero.
    """

    def __init__(self, net: Routecast) -> None:
        super().__init__()
        self.net = net
        self.outputs = [name for name in _OUTPUTS if not (net.joint and name == "error_m")]

    def forward(
        self,
        xy: Tensor,
        valid: Tensor,
        kind: Tensor,
        ego: Tensor,
        lane_xy: Tensor,
        lane_flags: Tensor,
        lane_links: Tensor,
        heading: Tensor | None = None,
        velocity: Tensor | None = None,
        lane_valid: Tensor | None = None,
        lane_signal: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        observed = Paths(xy[None], valid[None], *(values[None] for values in (heading, velocity) if values is not None))
        is_real = lane_xy.abs().flatten(1).sum(1) > 0 if lane_valid is None else lane_valid
        lane_xy = torch.where(is_real[:, None, None], lane_xy, 0.0)

        # One more piece and one more link, both padding, let a scene have none.
        is_real = portable.with_spare_row(is_real)
        lane_links = F.pad(lane_links, (0, 0, 0, 1), value=-1)
        lane_links = torch.where(is_real[0][lane_links], lane_links, -1)
        lanes = LaneBatch(
            portable.with_spare_row(lane_xy), portable.with_spare_row(lane_flags), is_real, lane_links[None]
        )
        if lane_signal is not None:
            lanes = lanes._replace(signal=portable.with_spare_row(lane_signal))

        agents = torch.arange(xy.shape[0])
        targets = torch.stack([0 * agents, agents], 1)
        focal = torch.zeros(1, dtype=torch.int64)
        with without_loops():  # ONNX holds only tensor operations
            inputs = self.net.inputs_from(observed, kind[None], ego[None], lanes, targets, focal)
            post = self.net.post_process(self.net(inputs))
        return tuple(post[_OUTPUTS[name]] for name in self.outputs)
