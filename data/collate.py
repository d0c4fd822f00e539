"""From scenes to a `Batch`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.batch import Batch, Paths
from data.scene import Scene
from data.vocabulary import Role


class Sample(NamedTuple):
    scene: Scene
    targets: np.ndarray  # the agents whose futures are asked for, rising from the focal agent's 0


def _pad(arrays: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """Stack arrays that differ in their first size. There is always a row, so that no reduction is empty."""
    shape = len(arrays), max(1, *(len(array) for array in arrays)), *arrays[0].shape[1:]
    padded = np.full(shape, fill, arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)


def collate(samples: Sequence[Sample]) -> Batch:
    scenes = [sample.scene for sample in samples]
    tracks, lanes = [scene.tracks for scene in scenes], [scene.lanes for scene in scenes]

    def paths(steps: slice) -> Paths:
        names = [name for name in ("xy", "valid", "heading", "velocity") if getattr(tracks[0], name) is not None]
        return Paths(**{name: _pad([getattr(t, name)[:, steps] for t in tracks]) for name in names})

    counts = [len(sample.targets) for sample in samples]
    targets = np.stack([np.repeat(np.arange(len(samples)), counts), np.concatenate([s.targets for s in samples])], 1)
    return Batch(
        ids=tuple(scene.id for scene in scenes),
        track_ids=tuple(tuple(t.ids.tolist()) for t in tracks),
        origin=torch.from_numpy(np.array([scene.origin for scene in scenes])),
        observed=paths(slice(None, scenes[0].obs_len)),
        future=paths(slice(scenes[0].obs_len, None)),
        kind=_pad([t.kind for t in tracks]).long(),
        role=_pad([t.role for t in tracks], Role.FRAGMENT).long(),
        ego=_pad([t.ego for t in tracks]),
        lane_xy=_pad([lane.xy for lane in lanes]),
        lane_flags=_pad([lane.flags for lane in lanes]),
        lane_valid=_pad([np.ones(len(lane.xy), bool) for lane in lanes]),
        lane_links=_pad([lane.links for lane in lanes], -1),
        targets=torch.from_numpy(targets),
        target_counts=tuple(counts),
        core_agents=tuple(int(t.core.sum()) for t in tracks),
        core_pieces=tuple(lane.core for lane in lanes),
    )
