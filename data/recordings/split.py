"""Recordings, cut into scenes at a stride, as a source for the feature store.

Each file is read once. What it gave waits in a temporary folder, from which the workers map it into memory.
"""

import hashlib
import os
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import joblib

from data.readers.files import errors_name_file
from data.readers.source import fingerprint_of
from data.recordings import Recording, read_recording
from data.recordings.lanes import PreparedMap, roads_from
from data.recordings.layouts import Layout, facts_file, files_with
from data.recordings.sensor_logs import files_of
from data.recordings.windows import Windows
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import Spec
from data.vocabulary import RECORDINGS
from utils.errors import UserError, some

_BROKEN = "broken"  # in place of a step, in the one item of a recording that gives no scenes


@dataclass(frozen=True)
class RecordingReader:
    """Cuts scenes from recordings. An item is a recording's id and the step of the present: `drive:49`."""

    spec: Spec
    folder: Path

    def read(self, item: str) -> Scene:
        name, _, now = item.rpartition(":")
        source, _, windows = _open(self, name)
        with errors_name_file(f"{source}, step {now}"):
            return windows.scene(int(now))

    def city_lanes(self, city: str) -> Lanes:
        return _open(self, city)[2].map.lanes

    def city_road_map(self, city: str) -> RoadMap:
        return _open(self, city)[2].map.road_map

    def map_owner(self, city: str) -> str:
        return _open(self, city)[1]

    def file(self, what: str, name: str) -> Path:
        return self.folder / f"{what}-{hashlib.sha256(name.encode()).hexdigest()}"


@lru_cache(maxsize=1)  # a recording's scenes are read one after another
def _open(reader: RecordingReader, name: str) -> tuple[str, str, Windows]:
    """Return a recording's files, the first recording that has the same map, and its windows."""
    kept = joblib.load(reader.file("tracks", name), mmap_mode="r")
    if isinstance(kept, UserError):
        raise kept
    source, owner, observations = kept
    return source, owner, Windows(name, observations, _open_map(reader.file("map", owner)), reader.spec)


@lru_cache(maxsize=1)
def _open_map(path: Path) -> PreparedMap:
    return joblib.load(path)


@dataclass
class _Survey:
    items: list[str] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)  # by recording
    noted: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by note: the files it is about
    reading: list[str] = field(default_factory=list)
    latest_map: tuple[str, Any] = ("", None)  # its owner, and itself


class RecordingSplit:
    variant = RECORDINGS
    scenes_at_once = 32

    def __init__(
        self,
        paths: Sequence[Path],
        spec: Spec,
        stride: int,
        lanes: Path | None = None,
        given: Layout = Layout(),  # noqa: B008
        join: bool = False,
    ) -> None:
        """Each path is a sensor log's folder, or a file of tracks. With `join`, all are one recording."""
        if lanes is not None:
            roads_from(lanes)  # so that its fault is reported once, and not for each recording
        groups = [files_with(Path(os.path.abspath(path))) for path in paths]
        groups = [tuple(dict.fromkeys(sum(groups, ())))] if join else list(dict.fromkeys(groups))
        self.data_ver, self.stride, self._lanes, self._given = spec, stride, lanes, given
        self._groups = dict(zip(_ids([group[0] for group in groups]), groups, strict=True))
        self._folder = tempfile.TemporaryDirectory(prefix="lanecast-recordings-")
        self._reader = RecordingReader(spec, Path(self._folder.name))

    @property
    def items(self) -> list[str]:
        return self._survey.items

    @property
    def notes(self) -> list[str]:
        return [f"{some(names, 3)}: {note}" for note, names in self._survey.noted.items()]

    @property
    def reading(self) -> list[str]:
        """Lines on how each table was read, and on the usual speed of each of its types."""
        return self._survey.reading

    def fingerprint(self, items: list[str]) -> str:
        files = [self._survey.fingerprints[name] for name in dict.fromkeys(item.rpartition(":")[0] for item in items)]
        return hashlib.sha256(repr([items, files]).encode()).hexdigest()

    def reader(self) -> RecordingReader:
        return self._reader

    def divide(self, items: list[str], count: int) -> tuple[list[str], list[str]]:
        """Divide scenes in two that share no row. The second part has `count`: whole recordings, and the end of one."""
        presents = {item: (item.rpartition(":")[0], int(item.rpartition(":")[2])) for item in items if _is_scene(item)}
        in_order = sorted(presents, key=lambda item: (zlib.crc32(presents[item][0].encode()), presents[item]))
        aside = set(in_order[-count:])
        cut, first = presents[in_order[-count:][0]] if presents else ("", 0)
        reach = _open(self._reader, cut)[2].reach if presents else 0
        touching = {item for item, (name, now) in presents.items() if name == cut and first - now <= reach}
        return [item for item in items if item not in aside and item not in touching], [i for i in items if i in aside]

    @cached_property
    def _survey(self) -> _Survey:
        """Read and check every recording, and keep it for the workers."""
        survey = _Survey()
        for name, paths in self._groups.items():
            files = files_of(paths[0]) if paths[0].is_dir() else [*paths, facts_file(paths[0])]
            fingerprint = f"{self._given} {fingerprint_of([*files, *([self._lanes] if self._lanes else [])])}"
            try:
                whole = read_recording(paths, self._lanes or (), self._given)
                survey.reading += whole.reading
                whole = replace(whole, id=name).checked(self.data_ver)
                survey.reading += [f"  {line}" for line in whole.speeds if whole.reading]
                outcomes = {part.id: self._cut(part, survey) for part in whole.parts()}
                for note in whole.notes:
                    survey.noted[note].append(name)
            except UserError as error:
                outcomes = {name: error}
            if all(isinstance(outcome, UserError) for outcome in outcomes.values()):  # so one fault speaks for all
                outcomes = dict([next(iter(outcomes.items()))])
            for key, outcome in outcomes.items():
                if key in survey.fingerprints:
                    raise UserError(f"two recordings would have the id {key}. Give {paths[0]} another name.")
                survey.fingerprints[key] = fingerprint
                if isinstance(outcome, UserError):
                    joblib.dump(outcome, self._reader.file("tracks", key))  # reading it reports the fault
                survey.items += [f"{key}:{now}" for now in ([_BROKEN] if isinstance(outcome, UserError) else outcome)]
        return survey

    def _cut(self, recording: Recording, survey: _Survey) -> list[int] | UserError:
        """Keep one recording, and return the presents of its scenes, or the reason that it has none."""
        spec, prepared = self.data_ver, recording.roads.prepared(self.data_ver)
        try:
            with errors_name_file(recording.source):
                windows = Windows(recording.id, recording.observations, prepared, spec)
                if not (steps := windows.whole_steps(self.stride)):
                    lasts_s, needed_s = recording.observations.time_s.max(), (spec.steps - 1) * spec.step_s
                    raise UserError(f"it lasts {lasts_s:.4g} s, and one scene of {spec} takes {needed_s:g} s")
                if not (presents := [now for now in steps if windows.has_agents(now)]):
                    raise UserError(f"none of its road users is of a kind that {spec.name} scores. See --types")
        except UserError as error:
            return error
        if len(presents) < len(steps):
            survey.noted[f"{len(steps) - len(presents)} scenes are left out, with nobody to score"].append(recording.id)
        if prepared is not survey.latest_map[1]:
            survey.latest_map = recording.id, prepared
            joblib.dump(prepared, self._reader.file("map", recording.id))
        kept = recording.source, survey.latest_map[0], recording.observations
        joblib.dump(kept, self._reader.file("tracks", recording.id))
        return presents


def _is_scene(item: str) -> bool:
    return not item.endswith(_BROKEN)


def _ids(paths: Sequence[Path]) -> list[str]:
    """Name each recording by its file, without the suffix. If two would share a name, add the folders above them."""
    ids = [path.name if path.is_dir() else path.stem for path in paths]
    if len(set(ids)) < len(ids):
        above = os.path.commonpath([path.parent for path in paths])
        ids = ["_".join([*path.parent.relative_to(above).parts, name]) for path, name in zip(paths, ids, strict=True)]
    if twice := [path for path, name in zip(paths, ids, strict=True) if ids.count(name) > 1]:
        raise UserError(f"{some(twice)} would have the same id. Give each recording once, under a name of its own.")
    return ids
