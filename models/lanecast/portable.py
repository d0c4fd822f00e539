"""The Lanecast model as a function of one scene's plain arrays, which is the form that ONNX can hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batch import Paths
from models.lanecast.network import Lanecast
from utils.errors import UserError

OUTPUTS = ("forecast_xy", "probability", "error_m")


def onnx_inputs(scene: Any) -> dict[str, np.ndarray]:
    """A `Scene` as the exported model's inputs, in the order of `Portable.forward`."""
    tracks, past = scene.tracks, np.s_[:, : scene.obs_len]
    inputs = {"xy": tracks.xy[past], "valid": tracks.valid[past], "kind": tracks.kind.astype(np.int64)}
    inputs |= {"ego": tracks.ego, "lane_xy": scene.lanes.xy, "lane_flags": scene.lanes.flags}
    if tracks.heading is not None:
        inputs |= {"heading": tracks.heading[past], "velocity": tracks.velocity[past]}
    return {name: np.array(values) for name, values in inputs.items()}


def padded(inputs: dict[str, np.ndarray], agents: int, pieces: int) -> dict[str, np.ndarray]:
    """`onnx_inputs` at fixed sizes, with `lane_valid`, for a model that was exported with --masks."""
    result = {}
    for name, values in (inputs | {"lane_valid": np.ones(len(inputs["lane_xy"]), bool)}).items():
        size = pieces if name.startswith("lane") else agents
        if len(values) > size:
            raise UserError(f"{name} has {len(values)} rows, which do not fit in {size}.")
        result[name] = np.zeros((size, *values.shape[1:]), values.dtype)
        result[name][: len(values)] = values
    return result


class Portable(nn.Module):
    """Every agent is a target, and the first is the focal one. The forecasts are in the frame of the inputs.

    Padding is an agent that is never `valid`, and a piece that is not `lane_valid` or whose points are all zero.
    """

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
        lanes = _with_spare_slot(lane_xy), _with_spare_slot(lane_flags), _with_spare_slot(is_real)
        agents = torch.arange(xy.shape[0])
        targets = torch.stack([0 * agents, agents], 1)
        views = self.net.look(observed, kind[None], ego[None], lanes, targets, torch.zeros(1, dtype=torch.int64))
        post = self.net.post_process(self.net(views))
        return post["agent_traj"], post["agent_prob"], post["agent_error"]


def _with_spare_slot(values: Tensor) -> Tensor:
    """[pieces, ...] -> [1, pieces + 1, ...]. The empty slot lets a scene have no lanes."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[None]
