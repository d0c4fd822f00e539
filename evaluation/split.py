"""The scenes that an evaluation covers, with their truths, and the forecasts that prediction files hold for them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data.readers.tracks import with_pair_as_targets
from data.scene import Scene, select_agents
from data.spec import AV2
from data.stack import crop
from data.store import Store
from data.vocabulary import Horizon, Role
from evaluation.forecast import Forecast, ensemble
from evaluation.nuscenes_submission import NuScenesFile, NuScenesSubmission
from evaluation.predictions import LabelFile, PathTable, PredictionFile
from evaluation.scores import MAIN, BatchForecasts
from evaluation.truth import Truth, truth_of
from evaluation.waymo_submission import WaymoFile, is_waymo_file
from utils.errors import UserError, some

_MISSING = "missing from"


class Split:
    """The scenes to score, from a feature store, the published labels of Argoverse 2, or both.

    `horizon` crops them. `interactive` says whether each scene's pair of interest is scored, together; by default the
    store says so.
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
        if self.spec.pred_len == self.whole_spec.pred_len and self.spec.obs_len < self.whole_spec.obs_len:
            self.notes.append(f"the forecasts saw {self.spec.obs_len} of the {self.whole_spec.obs_len} observed steps")
        elif self.spec != self.whole_spec:
            self.notes.append(f"these scores are for {self.spec}, which is shorter than the data set's own")
        self.left_out: dict[str, list[str]] = {}
        self.seen = 0  # how many of the scenes the model has trained on
        if store:
            self.scene_ids: Collection[str] = store.positions
            self.notes += store.gaps
            if self.labels:
                self.match(self.labels)
        elif self.labels:
            self.scene_ids = dict.fromkeys(self.labels.scenes)
        else:
            raise UserError("name the scenes with --features_dir, or for the av2 test split with --labels.")

    def match(self, file: PathTable) -> None:
        """Refuse a file that holds other scenes. With `allow_partial`, name the difference and leave it out."""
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

    def require_unique_ids(self) -> None:
        """Refuse a store in which two scenes share an id, since their forecasts could not be told apart in a file."""
        store = self.store
        if store and len(store.positions) < len(store):
            twice = [name for i, name in enumerate(store.column("id")) if store.positions[name] != i]
            raise UserError(f"{store.folder} holds scenes {some(twice)} twice. Remove the copies and preprocess again.")

    @property
    def is_whole(self) -> bool:
        """Whether nothing that the split should hold is known to be missing."""
        has_gaps = self.store is not None and self.store.gaps
        return not has_gaps and not any(where.startswith(_MISSING) for where in self.left_out)

    def truth(self, scene_id: str, scene: Scene | None = None) -> Truth:
        """Return a scene's truth. `scene` is the store's own, if the caller has already decoded it."""
        if self.store is None:
            assert self.labels is not None
            return self.labels.truth(scene_id, self.steps, self.agents)
        scene = crop(scene or self.store.find(scene_id), *self.spec.horizon)
        if self.spec.interactive and not scene.spec.interactive:
            scene = with_pair_as_targets(scene)
        known = truth_of(scene, self.agents, self.store.drivable_raster(scene.city))
        if scene.city in self.store.metres_per_pixel:
            known = replace(known, metres_per_pixel=self.store.metres_per_pixel[scene.city])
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


# --- Forecasts from files ---


def open_predictions(path: Path) -> PredictionFile:
    """Open a prediction file of ours, or an official submission."""
    if path.suffix.lower() in NuScenesSubmission.suffixes:
        return NuScenesFile(path)
    return WaymoFile(path) if is_waymo_file(path) else PredictionFile(path)


def is_interactive(files: Sequence[PredictionFile]) -> bool | None:
    """Whether the files are for each scene's interacting pair. None if none of them says."""
    stated = {file.interactive: file.path for file in files if file.interactive is not None}
    if len(stated) > 1:
        raise UserError(f"{stated[True]} is for the interactive challenge, and {stated[False]} is not. Give one kind.")
    return next(iter(stated), None)


def read_forecast(file: PredictionFile, truth: Truth) -> Forecast:
    """Read a file's forecasts for the agents that were asked for."""
    forecast = file.forecast(truth.scene_id, truth.track_ids[0])
    if truth.track_ids[0] not in forecast.track_ids:
        raise UserError(f"{file.path} has no forecast for track {truth.track_ids[0]} of scene {truth.scene_id}.")
    return forecast.offered(truth.track_ids)


def how_it_was_read(file: PredictionFile) -> list[str]:
    """Return a note on a file that does not say whether it is joint, once its forecasts have been read."""
    worlds, others = (list(file.read_as_worlds.values()).count(is_joint) for is_joint in (True, False))
    ways = [f"{worlds} scenes as joint worlds, since their tracks share their probabilities"] if worlds else []
    ways += [f"{others} scenes as marginal, each agent's modes apart"] if others else []
    return [f"{file.path} does not say what its modes are. It was read with {', and '.join(ways)}"] if ways else []


class FilePredictor:
    """Reads the forecasts of one prediction file, or the ensemble of several, as `score_split` asks for them."""

    def __init__(self, files: list[PredictionFile], split: Split) -> None:
        self.files, self.split = files, split
        self._surplus: list[str] = []  # each "scene/track"

    def __call__(self, scene_id: str) -> BatchForecasts:
        truth = self.split.truth(scene_id)
        members = [read_forecast(file, truth) for file in self.files]
        if not self.split.allow_partial:
            _require_same_agents(self.files, members)
        self._surplus += [track for file in self.files if file.only_targets for track in _not_targets(file, truth)]
        return BatchForecasts([(truth, {MAIN: ensemble(members, self.split.spec.modes)})])

    def notes(self) -> list[str]:
        note = (
            f"the official scorer would refuse {len(self._surplus)} tracks that are no targets: {some(self._surplus)}"
        )
        return ([note] if self._surplus else []) + [note for file in self.files for note in how_it_was_read(file)]


def _not_targets(file: PredictionFile, truth: Truth) -> list[str]:
    if truth.scene is None:
        return []
    targets = truth.scene.tracks.ids[select_agents(truth.scene, "scored")].tolist()
    return [f"{truth.scene_id}/{track}" for track in file.track_ids(truth.scene_id) if track not in targets]


def _require_same_agents(files: list[PredictionFile], members: list[Forecast]) -> None:
    """Refuse files that predict different agents, since an ensemble keeps only those of all its members."""
    predicted = dict.fromkeys(track for member in members for track in member.track_ids)
    for file, member in zip(files, members, strict=True):
        if missing := sorted(predicted.keys() - set(member.track_ids)):
            raise UserError(
                f"{len(missing)} agents of scene {member.scene_id} are missing from {file.path}: {some(missing)}. "
                "Choose fewer --agents, or add --allow_partial to score those that every file has."
            )
