"""Choosing which of a scene's steps a model sees."""

from dataclasses import replace

import numpy as np

from data.scene import SERIES, Scene
from data.spec import Spec
from data.vocabulary import Role


def window(scene: Scene, first: int, spec: Spec) -> Scene:
    """`spec.steps` steps, starting from step `first`. Those that lie outside the scene are not valid."""
    start = min(max(-first, 0), spec.steps)
    stop = max(min(scene.spec.steps - first, spec.steps), start)
    new, old = slice(start, stop), slice(start + first, stop + first)  # the steps that both have

    def moved(values: np.ndarray) -> np.ndarray:
        """[rows, old steps, ...] -> [rows, new steps, ...]."""
        result = np.zeros((len(values), spec.steps, *values.shape[2:]), values.dtype)
        result[:, new] = values[:, old]
        return result

    series = {name: getattr(scene.tracks, name) for name in SERIES}
    tracks = replace(scene.tracks, **{name: moved(values) for name, values in series.items() if values is not None})
    timestamps_s, road_map = None, scene.map
    if scene.timestamps_s is not None:
        timestamps_s = np.full(spec.steps, np.nan)
        timestamps_s[new] = scene.timestamps_s[old]
    if road_map is not None and len(road_map.signals.state):
        road_map = replace(road_map, signals=replace(road_map.signals, state=moved(road_map.signals.state)))
    lanes = scene.lanes if scene.lanes.signal is None else replace(scene.lanes, signal=moved(scene.lanes.signal))
    return replace(scene, spec=spec, tracks=tracks, lanes=lanes, timestamps_s=timestamps_s, map=road_map)


def crop(scene: Scene, obs_len: int, pred_len: int) -> Scene:
    """A shorter history or horizon around the same present. Agents unseen in that history go, unless scored."""
    if obs_len == scene.spec.obs_len and pred_len == scene.spec.pred_len:
        return scene
    scene = window(scene, scene.obs_len - obs_len, scene.spec.cropped(obs_len, pred_len))
    tracks = scene.tracks
    kept = tracks.valid[:, :obs_len].any(1) | (tracks.role <= Role.SCORED)
    return replace(scene, tracks=tracks.take(np.flatnonzero(kept)))
