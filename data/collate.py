"""From scenes to a `Batch`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.batch import Batch, Paths, collate_maps
from data.map_builder import links_of
from data.past import centred, targets_of
from data.scene import Scene, Tracks
from data.vocabulary import Role
from utils.tensors import numbered, pad


class Sample(NamedTuple):
    """A scene, and the rows of the agents to predict in it."""

    scene: Scene
    targets: np.ndarray  # the agents whose futures are asked for, rising from the focal agent's 0


def batch_of(scenes: Sequence[Scene], agents: str = "all") -> Batch:
    """Collate scenes. `agents` says whose futures are asked for."""
    return collate([Sample(centred(scene), targets_of(scene, agents)) for scene in scenes])


def collate(samples: Sequence[Sample]) -> Batch:
    """Pad samples into a `Batch`. It has the whole map, and the source's details, if every scene does."""
    scenes = [sample.scene for sample in samples]
    tracks = [scene.tracks for scene in scenes]
    lanes = [scene.lanes for scene in scenes]
    past, future = slice(None, scenes[0].obs_len), slice(scenes[0].obs_len, None)
    target_counts = [len(sample.targets) for sample in samples]
    target_scenes = np.repeat(np.arange(len(samples)), target_counts)
    target_agents = np.concatenate([sample.targets for sample in samples])
    lane_xy = pad([one.xy for one in lanes])
    piece_counts = np.array([len(one.xy) for one in lanes])
    batch = Batch(
        ids=tuple(scene.id for scene in scenes),
        track_ids=tuple(tuple(one.ids.tolist()) for one in tracks),
        origin=torch.from_numpy(np.array([scene.origin for scene in scenes])),
        observed=_paths(tracks, past),
        future=_paths(tracks, future),
        kind=pad([one.kind for one in tracks]).long(),
        role=pad([one.role for one in tracks], Role.FRAGMENT).long(),
        ego=pad([one.ego for one in tracks]),
        lane_xy=lane_xy,
        lane_flags=pad([one.flags for one in lanes]),
        lane_valid=torch.from_numpy(np.arange(lane_xy.shape[1]) < piece_counts[:, None]),
        lane_links=pad([links_of(one) for one in lanes], -1),
        targets=torch.from_numpy(np.stack([target_scenes, target_agents], 1)),
        target_counts=tuple(target_counts),
        core_agents=tuple(int(np.count_nonzero(one.core)) for one in tracks),
        core_pieces=tuple(one.core for one in lanes),
        spec=scenes[0].spec,
        lane_signal=pad([scene.present_signals() for scene in scenes]) if scenes[0].spec.has_signals else None,
    )
    maps = [scene.map for scene in scenes if scene.map is not None]
    if len(maps) < len(scenes):
        return batch
    types = [np.full(len(one.ids), "") if one.source_type is None else one.source_type for one in tracks]
    elements = [one.element for one in lanes if one.element is not None and len(one.element) == len(one.xy)]
    return replace(
        batch,
        observed=_with_details(batch.observed, scenes, past),
        future=_with_details(batch.future, scenes, future),
        source_type=pad([numbered(names, scenes[0].spec.agent_types) for names in types]),
        map=collate_maps(scenes, maps),
        lane_element=pad(elements).long() if len(elements) == len(scenes) else None,
    )


def _paths(tracks: Sequence[Tracks], steps: slice) -> Paths:
    return Paths(
        xy=pad([one.xy[:, steps] for one in tracks]),
        valid=pad([one.valid[:, steps] for one in tracks]),
        heading=_series(tracks, "heading", steps),
        velocity=_series(tracks, "velocity", steps),
    )


def _with_details(paths: Paths, scenes: Sequence[Scene], steps: slice) -> Paths:
    tracks = [scene.tracks for scene in scenes]
    size = _series(tracks, "size", steps)
    return replace(
        paths,
        xy_remainder=_series(tracks, "xy_remainder", steps),
        z=_series(tracks, "z", steps),
        size=None if size is None else size * paths.valid[..., None],
        time_s=torch.from_numpy(np.array([_seconds_from_now(scene)[steps] for scene in scenes], np.float32)),
    )


def _series(tracks: Sequence[Tracks], name: str, steps: slice) -> Tensor | None:
    """Pad one field of the tracks, with zeros for a scene that lacks it. None if no scene has it."""
    arrays = [getattr(one, name) for one in tracks]
    example = next((array for array in arrays if array is not None), None)
    if example is None:
        return None
    for scene, one in enumerate(tracks):
        if arrays[scene] is None:
            arrays[scene] = np.zeros((len(one.ids), *example.shape[1:]), example.dtype)
    return pad([array[:, steps] for array in arrays])


def _seconds_from_now(scene: Scene) -> np.ndarray:
    """Return each step's time from now, [steps], by the source's clock if known, else by the data set's rate."""
    now = scene.obs_len - 1
    by_rate = (np.arange(scene.spec.steps) - now) * scene.spec.step_s
    if scene.timestamps_s is None:
        return by_rate
    by_clock = scene.timestamps_s - scene.timestamps_s[now]
    return np.where(np.isnan(by_clock), by_rate, by_clock)
