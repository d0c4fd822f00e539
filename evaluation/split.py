"""The scenes that an evaluation covers: from a feature store, the published labels, or both."""

from pathlib import Path

import numpy as np

from data.scene import Scene, select_agents
from data.store import Store
from data.vocabulary import HORIZONS, Kind, Role
from evaluation.path_table import PathTable
from evaluation.truth import Truth
from utils.errors import UserError, some


def truth_of(scene: Scene, agents: str) -> Truth:
    tracks, future = scene.tracks.take(select_agents(scene, agents)), slice(scene.obs_len, None)
    xy, drivable = tracks.xy[:, future] + scene.origin, [area + scene.origin for area in scene.drivable]
    return Truth(scene.id, tracks.ids.tolist(), tracks.kind, tracks.role, xy, tracks.valid[:, future], drivable)


class Split:
    def __init__(self, store: Store | None, labels: Path | None, agents: str, allow_partial: bool = False) -> None:
        self.store, self.agents, self.allow_partial = store, agents, allow_partial
        self.data_ver = store.data_ver if store else "av2"
        self.steps = HORIZONS[self.data_ver].pred_len
        self.labels = PathTable(labels, ("gt_trajectory_x", "gt_trajectory_y")) if labels else None
        self.labelled = bool(self.labels or (store and store.labelled))
        self.notes: list[str] = []
        self.left_out: dict[str, list[str]] = {}
        if store:
            self.scene_ids = dict.fromkeys(store.positions)
            if len(self.scene_ids) < len(store):
                twice = [name for i, name in enumerate(store.column("id")) if store.positions[name] != i]
                raise UserError(
                    f"{store.folder} holds scenes {some(twice)} twice. Remove the copies and preprocess again."
                )
            if store.skipped:
                self.notes.append(
                    f"{len(store.skipped)} broken scenes were skipped in preprocessing: {some(store.skipped, 3)}"
                )
            if self.labels:
                self.match(self.labels)
        elif self.labels:
            self.scene_ids = dict.fromkeys(self.labels.scenes)
        else:
            raise UserError("name the scenes with --features_dir, or for the av2 test split with --labels.")

    def match(self, file: PathTable) -> None:
        """A file must hold these scenes and no others. With `allow_partial`, the difference is named and left out."""
        if file.steps != self.steps:
            raise UserError(f"{file.path} has paths of {file.steps} steps, but {self.data_ver} has {self.steps}.")
        faults = {
            "missing from": [name for name in self.scene_ids if name not in file.scenes],
            "surplus in": [name for name in file.scenes if name not in self.scene_ids],
        }
        found = {f"{fault} {file.path}": names for fault, names in faults.items() if names}
        messages = [f"{len(names)} scenes are {where}: {some(names)}" for where, names in found.items()]
        self.scene_ids = {name: None for name in self.scene_ids if name in file.scenes}
        if messages and not (self.allow_partial and self.scene_ids):
            way_out = "Add --allow_partial to score the rest" if self.scene_ids else "Is --mode the right split?"
            raise UserError(f"{'; '.join(messages)}. {way_out}")
        self.notes += messages
        self.left_out |= found

    def truth(self, scene_id: str) -> Truth:
        known = truth_of(self.store.find(scene_id), self.agents) if self.store else None
        if self.labels is None:
            assert known is not None
            return known
        paths = {track: rows[0] for track, (rows, _) in self.labels.read(scene_id).items()}
        if known is None:
            return self._from_labels(scene_id, paths)
        if missing := [
            t for t, role in zip(known.track_ids, known.role, strict=True) if role <= Role.SCORED and t not in paths
        ]:
            raise UserError(
                f"{self.labels.path} has no label for track {some(missing)} of scene {scene_id}. "
                "--agents scored needs the multi-agent labels."
            )
        xy = np.array([paths.get(track, np.zeros((self.steps, 2))) for track in known.track_ids])
        valid = np.repeat([[track in paths] for track in known.track_ids], self.steps, 1)
        return Truth(scene_id, known.track_ids, known.kind, known.role, xy, valid, known.drivable)

    def _from_labels(self, scene_id: str, paths: dict[str, np.ndarray]) -> Truth:
        if self.agents == "focal" and len(paths) > 1:
            raise UserError(
                f"the labels have several tracks in scene {scene_id}, and do not say which is focal. "
                "Add --features_dir, or --agents scored."
            )
        role = np.full(len(paths), Role.FOCAL if self.agents == "focal" else Role.SCORED)
        xy = np.array(list(paths.values()))
        return Truth(scene_id, list(paths), np.full(len(paths), Kind.UNKNOWN), role, xy, np.ones(xy.shape[:2], bool))
