"""The scenes that an evaluation covers: from a feature store, the published labels, or both."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from data.scene import Scene
from data.spec import AV2
from data.store import Store
from data.tracks import with_pair_as_targets
from data.vocabulary import Horizon, Role
from data.window import crop
from evaluation.labels import LabelFile
from evaluation.path_table import PathTable
from evaluation.truth import Truth, truth_of
from utils.errors import UserError, some

_MISSING = "missing from"


class Split:
    """`horizon` crops the scenes. Without a store they are Argoverse 2's, whose labels are the only published ones.

    `interactive` says whether each scene's pair of interest is scored, together. By default the store does.
    """

    def __init__(
        self,
        store: Store | None,
        labels: Path | None,
        agents: str | None,
        allow_partial: bool = False,
        horizon: Horizon | None = None,
        interactive: bool | None = None,
    ) -> None:
        self.store, self.allow_partial = store, allow_partial
        self.whole_spec = store.spec if store else AV2
        if store and interactive not in (None, store.spec.interactive):
            self.whole_spec = replace(store.spec, interactive=bool(interactive))
            store.read_whole_map()  # which names the pairs
        self.spec = self.whole_spec.cropped(*horizon or self.whole_spec.horizon)
        self.agents = agents or self.spec.agents
        self.data_ver, self.steps = self.spec.name, self.spec.pred_len
        self.labels = LabelFile(labels) if labels else None
        self.labelled = bool(self.labels or (store and store.labelled))
        self.notes: list[str] = list(store.notes) if store else []
        if self.spec != self.whole_spec:
            self.notes.append(f"these scores are for {self.spec}, which is shorter than the data set's own")
        self.left_out: dict[str, list[str]] = {}
        if store:
            self.scene_ids = dict.fromkeys(store.positions)
            if len(self.scene_ids) < len(store):
                twice = [name for i, name in enumerate(store.column("id")) if store.positions[name] != i]
                raise UserError(
                    f"{store.folder} holds scenes {some(twice)} twice. Remove the copies and preprocess again."
                )
            self.notes += store.gaps
            if self.labels:
                self.match(self.labels)
        elif self.labels:
            self.scene_ids = dict.fromkeys(self.labels.scenes)
        else:
            raise UserError("name the scenes with --features_dir, or for the av2 test split with --labels.")

    def match(self, file: PathTable) -> None:
        """A file must hold these scenes and no others. With `allow_partial`, the difference is named and left out."""
        if file.steps != (self.whole_spec.pred_len if file is self.labels else self.steps):
            raise UserError(f"{file.path} has paths of {file.steps} steps, but these scenes are {self.spec}.")
        faults = {
            _MISSING: [name for name in self.scene_ids if name not in file.scenes],
            "surplus in": [name for name in file.scenes if name not in self.scene_ids],
        }
        found = {f"{fault} {file.path}": names for fault, names in faults.items() if names}
        messages = [f"{len(names)} scenes are {where}: {some(names)}" for where, names in found.items()]
        self.scene_ids = {name: None for name in self.scene_ids if name in file.scenes}
        if messages and not (self.allow_partial and self.scene_ids):
            way_out = "Add --allow_partial to score the rest" if self.scene_ids else "Is --mode the right split?"
            raise UserError(f"{'; '.join(messages)}. {way_out}")
        self.notes += messages + getattr(file, "notes", [])
        self.left_out |= found

    @property
    def is_whole(self) -> bool:
        """Whether nothing that the split should hold is known to be missing."""
        has_gaps = self.store is not None and self.store.gaps
        return not has_gaps and not any(where.startswith(_MISSING) for where in self.left_out)

    def scene(self, scene_id: str) -> Scene:
        assert self.store is not None
        scene = crop(self.store.find(scene_id), *self.spec.horizon)
        return with_pair_as_targets(scene) if self.spec.interactive and not scene.spec.interactive else scene

    def truth(self, scene_id: str) -> Truth:
        if self.store is None:
            assert self.labels is not None
            return self.labels.truth(scene_id, self.steps, self.agents)
        scene = self.scene(scene_id)
        known = truth_of(scene, self.agents)
        if (raster := self.store.drivable_raster(scene.city)) is not None:
            known = replace(known, drivable_raster=raster)
        if self.labels is None:
            return known
        paths = self.labels.paths(scene_id, self.steps)
        if missing := [
            t for t, role in zip(known.track_ids, known.role, strict=True) if role <= Role.SCORED and t not in paths
        ]:
            raise UserError(
                f"{self.labels.path} has no label for track {some(missing)} of scene {scene_id}. "
                "--agents scored needs the multi-agent labels."
            )
        xy = np.array([paths.get(track, np.zeros((self.steps, 2))) for track in known.track_ids])
        valid = np.repeat([[track in paths] for track in known.track_ids], self.steps, 1)
        return replace(known, xy=xy, valid=valid)
