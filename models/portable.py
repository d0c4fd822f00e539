"""One scene as plain arrays, which is the form that an exported model takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.map_builder import links_of
from utils.errors import UserError

_NO_LINK = -1


def onnx_inputs(scene: Any, links: bool = False) -> dict[str, np.ndarray]:
    """Convert a `Scene` to an exported model's inputs. With `links` they are Routecast's, with any signals."""
    tracks, past = scene.tracks, np.s_[:, : scene.obs_len]
    inputs = {"xy": tracks.xy[past], "valid": tracks.valid[past], "kind": tracks.kind.astype(np.int64)}
    inputs |= {"ego": tracks.ego, "lane_xy": scene.lanes.xy, "lane_flags": scene.lanes.flags}
    if tracks.heading is not None:
        inputs |= {"heading": tracks.heading[past], "velocity": tracks.velocity[past]}
    if links:
        inputs["lane_links"] = links_of(scene.lanes.links, scene.lanes.xy).astype(np.int64)
    if links and scene.spec.has_signals:
        inputs["lane_signal"] = scene.lanes.signals_by(scene.obs_len - 1)
    return {name: np.array(values) for name, values in inputs.items()}


def axis_of(name: str) -> str:
    """Name what an input has one row for."""
    return "links" if name == "lane_links" else "pieces" if name.startswith("lane") else "agents"


def padded(inputs: dict[str, np.ndarray], agents: int, pieces: int, links: int | None = None) -> dict[str, np.ndarray]:
    """Pad `onnx_inputs` to fixed sizes, and add `lane_valid`, for a model that was exported with --masks.

    By default there is room for twice as many links as pieces.
    """
    sizes = {"agents": agents, "pieces": pieces, "links": 2 * pieces if links is None else links}
    result = {}
    for name, values in (inputs | {"lane_valid": np.ones(len(inputs["lane_xy"]), bool)}).items():
        size = sizes[axis_of(name)]
        if len(values) > size:
            raise UserError(f"{name} has {len(values)} rows, which do not fit in {size}.")
        result[name] = np.full((size, *values.shape[1:]), _NO_LINK if name == "lane_links" else 0, values.dtype)
        result[name][: len(values)] = values
    return result


def with_spare_row(values: Tensor) -> Tensor:
    """Add an empty row, which lets a scene have no lanes: [pieces, ...] -> [1, pieces + 1, ...]."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[None]
