"""Scenes as padded tensors: what every shipped network takes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from utils.tensors import map_leaves


@dataclass(frozen=True)
class Paths:
    """Agents' states over some steps, in metres from each scene's origin. All are zero where not valid."""

    xy: Tensor  # [scenes, agents, steps, 2]
    valid: Tensor  # [scenes, agents, steps]
    heading: Tensor | None = None  # [scenes, agents, steps]; None in Argoverse 1
    velocity: Tensor | None = None  # [scenes, agents, steps, 2]; likewise


@dataclass(frozen=True)
class Batch:
    """Agent 0 of each scene is its focal agent. The tuples stay on the host, so that reading them never waits."""

    ids: tuple[str, ...]
    track_ids: tuple[tuple[str, ...], ...]
    origin: Tensor  # [scenes, 2] float64, in the city frame
    observed: Paths
    future: Paths  # for the loss and the evaluator alone
    kind: Tensor  # [scenes, agents]
    role: Tensor  # [scenes, agents]
    ego: Tensor  # [scenes, agents]
    lane_xy: Tensor  # [scenes, pieces, 11, 2]
    lane_flags: Tensor  # [scenes, pieces, Flag]
    lane_valid: Tensor  # [scenes, pieces]
    lane_links: Tensor  # [scenes, links, 2]; -1 is padding
    targets: Tensor  # [targets, 2]: the scene and the agent of each future that is asked for, in order
    target_counts: tuple[int, ...]
    core_agents: tuple[int, ...]  # the first so many agents and pieces of each scene are its core
    core_pieces: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def split(self, parts: int) -> list[Batch]:
        """Up to `parts` batches of consecutive scenes."""
        edges = sorted({len(self) * i // parts for i in range(parts + 1)})
        return [self._slice(start, stop) for start, stop in itertools.pairwise(edges)]

    def _slice(self, start: int, stop: int) -> Batch:
        def cut(value: Any) -> Any:
            if isinstance(value, Paths):
                return map_leaves(cut, value)
            return None if value is None else value[start:stop]

        values = {field.name: cut(getattr(self, field.name)) for field in fields(self)}
        scene, agent = self.targets[sum(self.target_counts[:start]) : sum(self.target_counts[:stop])].unbind(1)
        values["targets"] = torch.stack([scene - start, agent], 1)
        return Batch(**values)


def from_host(values: Any, device: torch.device) -> Tensor:
    """Whole numbers known on the host, as a tensor that the device need not be waited for."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def first_rows(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each scene starts among rows that are packed scene after scene."""
    return from_host([0, *itertools.accumulate(counts[:-1])], device)
