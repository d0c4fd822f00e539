"""Recordings, cut into scenes at a stride, as a source for the feature store."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from data.readers.folders import fingerprint_of
from data.readers.reading import blame
from data.recordings.recording import read_recording, roads_from
from data.recordings.sensor_log import files_of
from data.recordings.windows import Windows
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import Spec
from utils.errors import UserError, some

RECORDINGS = "recordings"  # the variant of a store that was cut from them
_BROKEN = "broken"  # in place of a step, in the one item of a recording that gives no scenes


class _Opened(NamedTuple):
    windows: Windows
    notes: Sequence[str]


@dataclass(frozen=True)
class RecordingReader:
    """An item is a recording's id and the step of the present: `drive:49`."""

    spec: Spec
    paths: Mapping[str, Path]  # by id
    lanes: Path | None
    clock_hz: float | None

    def read(self, item: str) -> Scene:
        name, _, now = item.rpartition(":")
        windows = self.open(name).windows
        with blame(f"{self.paths[name]}, step {now}"):
            return windows.scene(int(now))

    def city_lanes(self, city: str) -> Lanes:
        return self.open(city).windows.map.lanes

    def city_road_map(self, city: str) -> RoadMap:
        return self.open(city).windows.map.road_map

    def open(self, name: str) -> _Opened:
        return _open(name, self.paths[name], self.lanes, self.clock_hz, self.spec, self.fingerprint(name))

    def fingerprint(self, name: str) -> str:
        path = self.paths[name]
        files = files_of(path) if path.is_dir() else [path]
        return f"{self.clock_hz} {fingerprint_of([*files, *([self.lanes] if self.lanes else [])])}"


@lru_cache(maxsize=1)  # a recording's scenes are read one after another
def _open(name: str, path: Path, lanes: Path | None, clock_hz: float | None, spec: Spec, fingerprint: str) -> _Opened:
    recording = replace(read_recording(path, lanes or (), clock_hz, spec.step_s), id=name)
    with blame(path):
        windows = recording.windows(spec)
        if len(windows) < spec.steps:
            lasts_s, needed_s = recording.sightings.frames_s[-1], (spec.steps - 1) * spec.step_s
            hints = "".join(f"; {note}" for note in recording.notes)
            raise UserError(f"it lasts {lasts_s:.4g} s, and one scene of {spec} takes {needed_s:g} s{hints}")
    return _Opened(windows, recording.notes)


class RecordingSplit:
    variant = RECORDINGS
    scenes_at_once = 32

    def __init__(
        self, paths: Sequence[Path], spec: Spec, stride: int, lanes: Path | None = None, clock_hz: float | None = None
    ) -> None:
        """Each path is a sensor log's folder, or a table of tracks. `lanes` and `clock_hz` are for the tables."""
        if lanes is not None:
            roads_from(lanes)  # so that its fault is reported once, and not for each recording
        self.data_ver, self.stride = spec, stride
        self._reader = RecordingReader(spec, _by_id(paths), lanes, clock_hz)

    @property
    def items(self) -> list[str]:
        return self._survey[0]

    @property
    def notes(self) -> list[str]:
        return self._survey[1]

    def fingerprint(self, items: list[str]) -> str:
        names = dict.fromkeys(item.rpartition(":")[0] for item in items)
        files = [self._reader.fingerprint(name) for name in names]
        return hashlib.sha256(repr([items, files]).encode()).hexdigest()

    def reader(self) -> RecordingReader:
        return self._reader

    @cached_property
    def _survey(self) -> tuple[list[str], list[str]]:
        """The items and the notes. Every recording is read, to learn how long it is."""
        items: list[str] = []
        noted: dict[str, list[str]] = defaultdict(list)  # the recordings that each note is about
        for name in self._reader.paths:
            try:
                windows, notes = self._reader.open(name)
            except UserError:
                items.append(f"{name}:{_BROKEN}")  # reading it reports the fault
                continue
            steps = windows.whole_steps(self.stride)
            with_agents = [now for now in steps if windows.has_agents(now)]
            items += [f"{name}:{now}" for now in with_agents or steps[:1]]
            if len(with_agents) < len(steps):
                notes = [*notes, f"{len(steps) - len(with_agents)} scenes are left out, since nobody is seen then"]
            for note in notes:
                noted[note].append(name)
        notes = [f"{some(names, 3)}: {note}" for note, names in noted.items()]
        if self.stride < self.data_ver.steps and len(items) > len(self._reader.paths):
            notes.append(
                f"these scenes are cut every {self.stride} steps and overlap, so intervals come out too narrow"
            )
        return items, notes


def _by_id(paths: Sequence[Path]) -> dict[str, Path]:
    """An id is a file's name without its suffix. If two would share one, each gets the folders that it is in."""
    paths = [Path(os.path.abspath(path)) for path in paths]
    ids = [path.name if path.is_dir() else path.stem for path in paths]
    if len(set(ids)) < len(ids):
        above = os.path.commonpath([path.parent for path in paths])
        ids = ["_".join([*path.parent.relative_to(above).parts, name]) for path, name in zip(paths, ids, strict=True)]
    if twice := [path for path, name in zip(paths, ids, strict=True) if ids.count(name) > 1]:
        raise UserError(f"{some(twice)} would have the same id. Give each recording once, under a name of its own.")
    return dict(zip(ids, paths, strict=True))
