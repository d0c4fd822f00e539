"""Long recordings of traffic: reading them from tables and sensor logs, and cutting them into a store's scenes."""

from __future__ import annotations

import hashlib
import math
import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from data.readers.av2 import build_road_map, centrelines, read_archive
from data.readers.files import errors_name_file, require_columns
from data.readers.source import SENSOR_LOG_FILES, fingerprint_of
from data.readers.tables import Table, read_table, table_of
from data.recordings.lanes import GivenLane, Roads, read_lanes, roads_of
from data.recordings.observations import (
    HEADING,
    MEANINGS,
    SIZE,
    VALUE_NAMES,
    XY,
    Observations,
    Z,
    in_order,
    read_observations,
    refuse_other_frame,
    unknown_types,
)
from data.recordings.windows import Windows
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import AV2, DataSet, Spec, find_spec
from data.vocabulary import RECORDINGS
from utils.arrays import described
from utils.errors import UserError, some

LanesGiven = str | Path | Sequence[Any]  # a file, or centrelines of [points, 2] in the direction of travel


@dataclass(frozen=True)
class Recording:
    """A long stretch of traffic with its map, at its own rate. `windows` resamples it to a data set's."""

    id: str
    observations: Observations
    roads: Roads = field(default_factory=Roads)
    notes: Sequence[str] = ()  # on how it was read

    def __repr__(self) -> str:
        observations = self.observations
        rate = f", at about {1 / observations.gap_s:.3g} Hz" if observations.gap_s else ""
        tracks = f"{len(observations.ids)} tracks over {observations.frames_s[-1]:.1f} s{rate}"
        return described(self, f"{self.id}: {tracks}; {len(self.roads.centres)} lanes", list(self.notes))

    def windows(self, data_ver: DataSet) -> Windows:
        """Prepare the map for a data set, once. `.scene(now)` then gives the scene whose present is that step."""
        return Windows(self.id, self.observations, self.roads, find_spec(data_ver))

    @staticmethod
    def from_path(path: str | Path, lanes: LanesGiven = (), *, clock_hz: float | None = None) -> Recording:
        """Read an Argoverse 2 sensor log's folder, or a CSV or Parquet file of tracks.

        `clock_hz` is how much the table's clock counts in a second, where its name and its values do not tell.
        """
        return _warned(read_recording(Path(path), lanes, clock_hz))

    @staticmethod
    def from_dataframe(
        tracks: Any, lanes: LanesGiven = (), *, clock_hz: float | None = None, recording_id: str = "recording"
    ) -> Recording:
        """Read a table in memory, as `from_path` reads a file."""
        frame = tracks.to_pandas() if hasattr(tracks, "to_pandas") else pd.DataFrame(tracks)
        return _warned(_from_table(recording_id, table_of(frame), roads_from(lanes), clock_hz, None))


def read_recording(
    path: Path, lanes: LanesGiven = (), clock_hz: float | None = None, step_s: float | None = None
) -> Recording:
    """Read like `Recording.from_path`, but leave the notes to the caller. A clock may count steps of `step_s`."""
    if not path.is_dir():
        roads = roads_from(lanes)
        with errors_name_file(path):
            return _from_table(path.stem, read_table(path, MEANINGS), roads, clock_hz, step_s)
    if not is_log(path):
        raise UserError(f"{path} is a folder, but no Argoverse 2 sensor log: it has no {POSES}.")
    if isinstance(lanes, str | Path) or len(lanes) or clock_hz is not None:
        raise UserError(f"{path} is a sensor log, which has its own lanes and its own clock. Leave those out.")
    observations = read_log_observations(path)
    return Recording(path.absolute().name, observations, read_log_roads(path), unknown_types(observations))


def roads_from(lanes: LanesGiven) -> tuple[Roads, list[str]]:
    if isinstance(lanes, str | Path):
        return read_lanes(Path(lanes))
    return roads_of([GivenLane(str(number), np.asarray(line, np.float64)) for number, line in enumerate(lanes)])


def _from_table(
    recording_id: str, table: Table, lanes: tuple[Roads, list[str]], clock_hz: float | None, step_s: float | None
) -> Recording:
    if clock_hz is not None and not 0 < clock_hz < math.inf:
        raise UserError(f"clock_hz is {clock_hz}. It must be above 0")
    roads, lane_notes = lanes
    observations, notes = read_observations(table, clock_hz, step_s)
    if len(roads.centres):
        refuse_other_frame(observations, np.concatenate(list(roads.centres)))
    return Recording(recording_id, observations, roads, notes + lane_notes)


def _warned(recording: Recording) -> Recording:
    for note in recording.notes:
        warnings.warn(f"{recording.id}: {note}", stacklevel=3)
    return recording


# --- Recordings, cut into scenes at a stride, as a source for the feature store ---


_BROKEN = "broken"  # in place of a step, in the one item of a recording that gives no scenes


class _Opened(NamedTuple):
    windows: Windows
    notes: Sequence[str]


@dataclass(frozen=True)
class RecordingReader:
    """Cuts scenes from recordings. An item is a recording's id and the step of the present: `drive:49`."""

    spec: Spec
    paths: Mapping[str, Path]  # by id
    lanes: Path | None
    clock_hz: float | None

    def read(self, item: str) -> Scene:
        name, _, now = item.rpartition(":")
        windows = self.open(name).windows
        with errors_name_file(f"{self.paths[name]}, step {now}"):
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
    with errors_name_file(path):
        windows = recording.windows(spec)
        if len(windows) < spec.steps:
            lasts_s, needed_s = recording.observations.frames_s[-1], (spec.steps - 1) * spec.step_s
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

    def divide(self, items: list[str], count: int) -> tuple[list[str], list[str]]:
        """Divide scenes in two that share no row. The second part has `count`: whole recordings, and the end of one."""
        presents = {item: (item.rpartition(":")[0], int(item.rpartition(":")[2])) for item in items if _is_scene(item)}
        in_order = sorted(presents, key=lambda item: (zlib.crc32(presents[item][0].encode()), presents[item]))
        aside = set(in_order[-count:])
        cut, first = presents[in_order[-count:][0]] if presents else ("", 0)
        reach = self._reader.open(cut).windows.reach if presents else 0
        touching = {item for item, (name, now) in presents.items() if name == cut and first - now <= reach}
        return [item for item in items if item not in aside and item not in touching], [i for i in items if i in aside]

    @cached_property
    def _survey(self) -> tuple[list[str], list[str]]:
        """The items and the notes, for which every recording is read, to learn how long it is."""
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
        return items, [f"{some(names, 3)}: {note}" for note, names in noted.items()]


def _is_scene(item: str) -> bool:
    return not item.endswith(_BROKEN)


def _by_id(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each recording by its file, without the suffix. If two would share a name, add the folders above them."""
    paths = [Path(os.path.abspath(path)) for path in paths]
    ids = [path.name if path.is_dir() else path.stem for path in paths]
    if len(set(ids)) < len(ids):
        above = os.path.commonpath([path.parent for path in paths])
        ids = ["_".join([*path.parent.relative_to(above).parts, name]) for path, name in zip(paths, ids, strict=True)]
    if twice := [path for path, name in zip(paths, ids, strict=True) if ids.count(name) > 1]:
        raise UserError(f"{some(twice)} would have the same id. Give each recording once, under a name of its own.")
    return dict(zip(ids, paths, strict=True))


# --- A log of the Argoverse 2 sensor data set: its boxes, moved from the ego vehicle's frame to the city's ---


POSES, *BOXES = SENSOR_LOG_FILES
_MAPS = "map/log_map_archive_*.json"
_DEEPEST = 3  # levels of folders above a log
_QUATERNION, _TRANSLATION, _SIZE = (
    ["qw", "qx", "qy", "qz"],
    ["tx_m", "ty_m", "tz_m"],
    ["length_m", "width_m", "height_m"],
)
_EGO = "EGO_VEHICLE"
_EGO_SIZE_M = (4.877, 2.0, 1.473)

# The forecasting data set's type for those categories whose name does not say it. A rider has a box of their own.
_TYPES = {
    "ego_vehicle": _EGO,
    "vehicle": "REGULAR_VEHICLE LARGE_VEHICLE BOX_TRUCK TRUCK TRUCK_CAB VEHICULAR_TRAILER RAILED_VEHICLE",
    "bus": "SCHOOL_BUS ARTICULATED_BUS",
    "pedestrian": "OFFICIAL_SIGNALER",
    "cyclist": "BICYCLIST WHEELED_RIDER",
    "riderless_bicycle": "BICYCLE MOTORCYCLE WHEELED_DEVICE",
    "unknown": "STROLLER WHEELCHAIR DOG ANIMAL",
    "construction": "CONSTRUCTION_CONE CONSTRUCTION_BARREL MESSAGE_BOARD_TRAILER TRAFFIC_LIGHT_TRAILER",
    "static": "BOLLARD SIGN STOP_SIGN MOBILE_PEDESTRIAN_CROSSING_SIGN",
}
_TYPE_OF = {category: name for name, categories in _TYPES.items() for category in categories.split()}


def is_log(folder: Path) -> bool:
    return any((folder / name).exists() for name in (POSES, *BOXES))


def logs_in(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if is_log(folder):
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
                yield from logs_in(child, depth - 1)


def files_of(log: Path) -> list[Path]:
    return [log / POSES, *(log / name for name in BOXES), *sorted(log.glob(_MAPS))]


def read_log_observations(log: Path) -> Observations:
    """Read a log's boxes. Each sweep of the lidar is one step, although sweeps are not quite even."""
    path = next((log / name for name in BOXES if (log / name).exists()), None)
    if path is None:
        raise UserError(f"{log}: it has no {BOXES[-1]}. The logs of the test split have no tracks")
    poses = _read(log / POSES, ["timestamp_ns", *_QUATERNION, *_TRANSLATION])
    boxes = _with_ego(_read(path, ["timestamp_ns", "track_uuid", "category", *_SIZE, *_QUATERNION, *_TRANSLATION]))
    with errors_name_file(path):
        poses = poses.drop_duplicates("timestamp_ns").set_index("timestamp_ns")
        if len(unplaced := boxes["timestamp_ns"][~boxes["timestamp_ns"].isin(poses.index)]):
            raise UserError(f"{POSES} has no pose for its boxes at {unplaced.iloc[0]} ns")
        poses = poses.loc[boxes["timestamp_ns"]]  # one for each box

        ego_turn = poses[_QUATERNION].to_numpy(np.float64)
        xyz = _rotated(boxes[_TRANSLATION].to_numpy(np.float64), ego_turn) + poses[_TRANSLATION].to_numpy(np.float64)
        forward = _rotated(_rotated(np.array([1.0, 0, 0]), boxes[_QUATERNION].to_numpy(np.float64)), ego_turn)
        values = np.full((len(boxes), len(VALUE_NAMES)), np.nan)
        values[:, XY], values[:, Z], values[:, SIZE] = xyz[:, :2], xyz[:, 2], boxes[_SIZE]
        values[:, HEADING] = np.arctan2(forward[:, 1], forward[:, 0])

        sweeps_ns, sweep = np.unique(boxes["timestamp_ns"], return_inverse=True)
        step = np.append(0, np.maximum(1, np.round(np.diff(sweeps_ns) / 1e9 / AV2.step_s)).cumsum())
        types = np.array([_TYPE_OF.get(name, name.lower()) for name in boxes["category"].astype(str)], object)
        return in_order(boxes["track_uuid"].to_numpy(), step[sweep] * AV2.step_s, sweeps_ns[sweep] / 1e9, values, types)


def read_log_roads(log: Path) -> Roads:
    maps = sorted(log.glob(_MAPS))
    if len(maps) != 1:
        raise UserError(f"{log}: it has {len(maps)} files named {_MAPS}, and must have one")
    archive = read_archive(maps[0])
    with errors_name_file(maps[0]):
        road_map = build_road_map(archive)
        return Roads(road_map, list(centrelines(road_map, np.zeros(2))))


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    with errors_name_file(path):
        frame = pd.read_feather(path)
        require_columns(frame.columns, columns)
        if frame.empty:
            raise UserError("it has no rows")
        return frame[columns]


def _with_ego(boxes: pd.DataFrame) -> pd.DataFrame:
    """Add the ego vehicle, which most logs leave out. In its own frame, its box lies at the origin."""
    if (boxes["category"] == _EGO).any():
        return boxes
    box = dict(zip(_SIZE, _EGO_SIZE_M, strict=True)) | dict.fromkeys([*_QUATERNION, *_TRANSLATION], 0.0) | {"qw": 1.0}
    ego = pd.DataFrame({"timestamp_ns": boxes["timestamp_ns"].unique(), "track_uuid": "AV", "category": _EGO} | box)
    return pd.concat([boxes, ego], ignore_index=True)


def _rotated(vector: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """Turn vectors, [rows, 3] or [3], by unit quaternions with their real part first, [rows, 4] -> [rows, 3]."""
    real, axis = quaternion[:, :1], quaternion[:, 1:]
    return vector + 2 * np.cross(axis, np.cross(axis, vector) + real * vector)
