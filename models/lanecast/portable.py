"""The Lanecast model as a function of one scene's plain arrays, which is the form that ONNX can hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batch import Paths
from models.lanecast.network import Lanecast

OUTPUTS = ("forecast_xy", "probability", "error_m")


def onnx_inputs(scene: Any) -> dict[str, np.ndarray]:
    """A `Scene` as the exported model's inputs, in the order of `Portable.forward`."""
    tracks, past = scene.tracks, np.s_[:, : scene.obs_len]
    inputs = {"xy": tracks.xy[past], "valid": tracks.valid[past], "kind": tracks.kind.astype(np.int64)}
    inputs |= {"ego": tracks.ego, "lane_xy": scene.lanes.xy, "lane_flags": scene.lanes.flags}
    if tracks.heading is not None:
        inputs |= {"heading": tracks.heading[past], "velocity": tracks.velocity[past]}
    return {name: np.array(values) for name, values in inputs.items()}


class Portable(nn.Module):
    """Every agent is a target, and the first is the focal one. The forecasts are in the frame of the inputs."""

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
    ) -> tuple[Tensor, Tensor, Tensor]:
        observed = Paths(xy[None], valid[None], *(values[None] for values in (heading, velocity) if values is not None))
        lane_xy, lane_flags = (torch.cat([v, v.new_zeros(1, *v.shape[1:])])[None] for v in (lane_xy, lane_flags))
        slots = torch.arange(lane_xy.shape[1])  # the spare one lets a scene have no lanes
        agents = torch.arange(xy.shape[0])
        lanes, targets = (lane_xy, lane_flags, (slots < slots[-1])[None]), torch.stack([0 * agents, agents], 1)
        views = self.net.look(observed, kind[None], ego[None], lanes, targets, torch.zeros(1, dtype=torch.int64))
        post = self.net.post_process(self.net(views))
        return post["agent_traj"], post["agent_prob"], post["agent_error"]
