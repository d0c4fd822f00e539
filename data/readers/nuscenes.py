"""nuScenes prediction, from the download's JSON tables, with no devkit and no sensor file.

What nuScenes calls a scene is a drive of 20 s, and a sample is one of its key frames. Our scene is a sample that has
targets, and its id is the sample's token. Tracks are named by their instance tokens.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np

from data.map_builder import CORE_RANGE_M
from data.readers.files import errors_name_file
from data.readers.nuscenes_map import CityMap
from data.readers.source import Download, Source, fingerprint_of, refuse_archives, require_folder
from data.readers.tracks import TrackRows, build_tracks, with_core
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import Spec
from data.vocabulary import Kind, Role
from utils.errors import UserError, some

# --- The splits, by the numbers of the drives ---


VERSIONS = ("v1.0-trainval", "v1.0-mini")
_TARGETS_FILE = "maps/prediction/prediction_scenes.json"
_WHERE = "It comes with the map expansion, version 1.3, from nuscenes.org/download. Unpack that into the folder maps."
_THEIR_VAL = (
    "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775 "
    "777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073"
)
_TEST_DRIVES = {n for run in _THEIR_VAL.split() for n in range(int(run.split("-")[0]), 1 + int(run.split("-")[-1]))}
_LAST_VAL_DRIVE = 300
_MINI_DRIVES = {"mini_train": (61, 553, 655, 757, 796, 1077, 1094, 1100), "mini_val": (103, 916)}
_THEIR_NAMES = {
    "v1.0-trainval": {"train": "train", "val": "train_val", "test": "val"},
    "v1.0-mini": {"train": "mini_train", "val": "mini_val", "test": "mini_val"},
}


def _is_in(their_split: str, drive: str) -> bool:
    number = int(drive.rpartition("-")[2])
    if their_split in _MINI_DRIVES:
        return number in _MINI_DRIVES[their_split]
    return their_split == ("val" if number in _TEST_DRIVES else "train_val" if number <= _LAST_VAL_DRIVE else "train")


class NuScenesDownload(Download):
    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        """Its maps come first, and its tables only after a million sensor files."""
        names = ("prediction_scenes.json", "sample_annotation.json", "boston-seaport.json")
        return any(path.name in names or path.parts[0] in ("samples", "sweeps") for path in files)

    def sources(self) -> Mapping[str, Source]:
        require_folder(self.root)
        root = self.root.resolve().parent if self.root.resolve().name in VERSIONS else self.root
        named = [self.root.resolve().name] if root != self.root else VERSIONS
        version = next((name for name in named if (root / name).is_dir()), None)
        if version is None:
            refuse_archives(root, f"no folder {VERSIONS[0]}")
            raise UserError(
                f"{root} has no folder {' or '.join(VERSIONS)}. Get its metadata from nuscenes.org/download."
            )
        if not (root / _TARGETS_FILE).is_file():
            raise UserError(f"{root} lacks {_TARGETS_FILE}, which names the targets. {_WHERE}")
        reader = SampleReader(self.spec, root, version, self.map_dir or root / "maps" / "expansion")
        if missing := [path for path in reader.map_files.values() if not path.is_file()]:
            raise UserError(f"{missing[0]} is missing. {_WHERE}")
        names = {split: name for split, name in _THEIR_NAMES[version].items() if self.mode in (None, split)}
        sources = {split: SampleSplit(reader, split, name) for split, name in names.items()}
        if empty := [source.their_name for source in sources.values() if not source.items]:
            raise UserError(f"{root / version} has no target of nuScenes' {some(empty)}. Choose a split with --mode.")
        reader.prepare()
        return sources


@dataclass(frozen=True)
class SampleSplit:
    samples: SampleReader
    split: str
    their_name: str

    most_workers = 1  # each would need the tables, and reading those is most of the work

    @property
    def data_ver(self) -> Spec:
        return self.samples.spec

    @property
    def variant(self) -> str:
        return self.samples.version

    @cached_property
    def groups(self) -> dict[str, str]:
        """The drive of each sample that has targets, in the order of the split file."""
        drives = [drive for drive in self.samples.listed if drive in self.samples.drives]
        chosen = [drive for drive in sorted(drives) if _is_in(self.their_name, drive)]
        return {name.partition("_")[2]: drive for drive in chosen for name in self.samples.listed[drive]}

    @property
    def items(self) -> list[str]:
        return list(self.groups)

    @property
    def notes(self) -> list[str]:
        targets = sum(len(self.samples.targets[sample]) for sample in self.groups)
        notes = [f"{self.split} is nuScenes' {self.their_name}, with {targets:,} targets"]
        if not self.samples.has_poses:
            notes.append("these tables lack the recording car, so they are a copy with poorer inputs than the download")
        return notes

    @property
    def gaps(self) -> list[str]:
        listed = [drive for drive, names in self.samples.listed.items() if names and _is_in(self.their_name, drive)]
        missing = sorted(set(listed) - self.samples.drives.keys())
        return [f"the tables lack {len(missing)} of this split's drives: {some(missing)}"] if missing else []

    def fingerprint(self, items: list[str]) -> str:
        reader = self.samples
        files = [*sorted((reader.root / reader.version).glob("*.json")), reader.root / _TARGETS_FILE]
        return hashlib.sha256(repr(items).encode()).hexdigest() + fingerprint_of([*files, *reader.map_files.values()])

    def reader(self) -> SampleReader:
        return self.samples


# --- The tables. Only the fields that are declared here are read, which keeps gigabytes of JSON within memory ---


class _Sample(msgspec.Struct, gc=False):
    token: str
    timestamp: int  # in microseconds
    scene_token: str


class _Annotation(msgspec.Struct, gc=False):
    sample_token: str
    instance_token: str
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]  # w, x, y, z
    size: tuple[float, float, float]  # width, length, height


class _SensorFrame(msgspec.Struct, gc=False):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    is_key_frame: bool


class _Pose(msgspec.Struct, gc=False):
    token: str
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]


_EGO, _EGO_TYPE, _EGO_SIZE_M = "AV", "vehicle.ego", (1.73, 4.084, 1.562)
_SLACK_S = 0.15  # by which a scene's first or last point may lie further from the present than its steps say
_LONGEST_GAP_S = 1.5  # over which a velocity is taken
_XY, _Z, _HEADING, _SIZE = slice(0, 2), 2, 3, slice(4, 7)  # the columns of `Boxes.values`


@dataclass(frozen=True)
class Boxes:
    """Every annotation, and the recording car at each key frame, in order of frame."""

    frame: np.ndarray  # [rows]: a place among all the samples, which are in order of drive and time
    track: np.ndarray  # [rows]: a place in `ids`
    values: np.ndarray  # [rows, 7]: x, y, z, heading, length, width and height
    ids: np.ndarray  # [tracks] of str
    types: np.ndarray  # [tracks] of str


@dataclass
class SampleReader:
    """Reads a sample as a scene. Each table is parsed when it is first needed, and only once."""

    spec: Spec
    root: Path
    version: str
    map_dir: Path

    def __post_init__(self) -> None:
        places = {log["token"]: log["location"] for log in self._table("log")}
        with self._linking("scene"):
            scenes = {scene["token"]: (scene["name"], places[scene["log_token"]]) for scene in self._table("scene")}
        self.drives: dict[str, str] = dict(scenes.values())  # the city of each
        self.map_files = {city: self.map_dir / f"{city}.json" for city in sorted(set(self.drives.values()))}
        with self._linking("sample"):
            samples = sorted(
                (scenes[one.scene_token][0], one.timestamp, one.token) for one in self._table("sample", _Sample)
            )
        self._frame_of = {token: frame for frame, (_, _, token) in enumerate(samples)}
        self._drive = np.array([drive for drive, _, _ in samples], object)  # [frames]
        self._time_us = np.array([time_us for _, time_us, _ in samples], np.int64)  # [frames]

        with errors_name_file(self.root / _TARGETS_FILE):
            self.listed = msgspec.json.decode((self.root / _TARGETS_FILE).read_bytes(), type=dict[str, list[str]])
        self.targets: dict[str, list[str]] = defaultdict(list)  # by sample
        for instance, _, sample in (name.partition("_") for names in self.listed.values() for name in names):
            self.targets[sample].append(instance)
        self._cities: dict[str, CityMap] = {}

    def _table(self, name: str, record: Any = dict) -> list[Any]:
        path = self.root / self.version / f"{name}.json"
        with errors_name_file(path):
            return msgspec.json.decode(path.read_bytes(), type=list[record])

    @contextmanager
    def _linking(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            path = self.root / self.version / f"{name}.json"
            raise UserError(f"{path} lacks the field {error}, or leads to that token and no record has it.") from error

    @cached_property
    def _poses(self) -> list[_Annotation]:
        """The recording car at each sample, where its lidar was, as if it were annotated."""
        with self._linking("calibrated_sensor"):
            lidars = {sensor["token"] for sensor in self._table("sensor") if sensor["channel"] == "LIDAR_TOP"}
            mounts = {mount["token"] for mount in self._table("calibrated_sensor") if mount["sensor_token"] in lidars}
        sample_of = {
            one.ego_pose_token: one.sample_token
            for one in self._table("sample_data", _SensorFrame)
            if one.is_key_frame and one.calibrated_sensor_token in mounts
        }
        poses = [pose for pose in self._table("ego_pose", _Pose) if pose.token in sample_of]
        return [_Annotation(sample_of[one.token], _EGO, one.translation, one.rotation, _EGO_SIZE_M) for one in poses]

    @property
    def has_poses(self) -> bool:
        return bool(self._poses)

    @cached_property
    def boxes(self) -> Boxes:
        with self._linking("instance"):
            names = {category["token"]: category["name"] for category in self._table("category")}
            types = {one["token"]: names[one["category_token"]] for one in self._table("instance")} | {_EGO: _EGO_TYPE}
        rows = self._poses + self._table("sample_annotation", _Annotation)
        track_of = {token: track for track, token in enumerate(types)}
        with self._linking("sample_annotation"):
            frame = np.array([self._frame_of[row.sample_token] for row in rows], np.int64)
            track = np.array([track_of[row.instance_token] for row in rows], np.int64)
        w, x, y, z = np.reshape([row.rotation for row in rows], (-1, 4)).T
        heading = np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
        size = np.reshape([row.size for row in rows], (-1, 3))[:, [1, 0, 2]]
        values = np.column_stack([np.reshape([row.translation for row in rows], (-1, 3)), heading, size])
        order = np.argsort(frame, kind="stable")
        ids, type_names = np.array([*types], object), np.array([*types.values()], object)
        return Boxes(frame[order], track[order], values[order], ids, type_names)

    def city(self, name: str) -> CityMap:
        if name not in self._cities:
            self._cities[name] = CityMap(self.map_files[name], self.spec)
        return self._cities[name]

    def city_lanes(self, city: str) -> Lanes:
        return self.city(city).lanes

    def city_road_map(self, city: str) -> RoadMap:
        return self.city(city).road_map

    def prepare(self) -> None:
        """Read all that the scenes share, so that a fault in it is reported once, and not for each scene."""
        for name in self.map_files if len(self.boxes.frame) else ():
            self.city(name)

    def read(self, item: str) -> Scene:
        spec, now = self.spec, self._frame_of.get(item)
        with errors_name_file(f"{self.root / self.version}, sample {item}"):
            if now is None:
                raise UserError(f"{_TARGETS_FILE} names it, and sample.json does not")
            origin, tracks = build_tracks(self._rows(now, self.targets[item]), spec.horizon)
        wanted = now + np.arange(1 - spec.obs_len, 1 + spec.pred_len)
        frames = wanted.clip(0, len(self._drive) - 1)
        is_inside = (frames == wanted) & (self._drive[frames] == self._drive[now])
        last_xy = tracks.last_seen(spec.obs_len)
        city = self.drives[self._drive[now]]
        return Scene(
            id=item,
            data_ver=spec.name,
            city=city,
            origin=origin,
            tracks=with_core(tracks, np.hypot(*last_xy.T) < CORE_RANGE_M, spec.obs_len),
            spec=spec,
            timestamps_s=np.where(is_inside, self._time_us[frames] / 1e6, np.nan),
            **self.city(city).around(origin, last_xy[tracks.valid[:, spec.obs_len - 1]]),
        )

    def _rows(self, now: int, targets: list[str]) -> TrackRows:
        """Cut a sample's rows. A step is a key frame, however long it lasted."""
        boxes, spec = self.boxes, self.spec
        rows = np.arange(*np.searchsorted(boxes.frame, [now + 1 - spec.obs_len, now + 2 * spec.pred_len]))
        rows = rows[np.argsort(boxes.track[rows], kind="stable")]  # each track's, in order of time
        time_s = (self._time_us[boxes.frame[rows]] - self._time_us[now]) / 1e6
        earliest_s, latest_s = (1 - spec.obs_len) * spec.step_s - _SLACK_S, spec.pred_len * spec.step_s + _SLACK_S
        is_kept = (earliest_s < time_s) & (time_s < latest_s) & (self._drive[boxes.frame[rows]] == self._drive[now])
        rows, time_s = rows[is_kept], time_s[is_kept]
        known, first, track = np.unique(boxes.track[rows], return_index=True, return_inverse=True)
        ids, values = boxes.ids[known].tolist(), boxes.values[rows]

        # A target's true future is its next 12 boxes, as the official scorer has it, even if it skips a key frame.
        step, role = boxes.frame[rows] - now + spec.obs_len - 1, np.full(len(ids), Role.UNSCORED.value)
        for target in targets:
            own = np.flatnonzero(track == (ids.index(target) if target in ids else -1))
            if 0 not in time_s[own]:
                raise UserError(f"its target {target} has no annotation there")
            later = own[time_s[own] > 0]
            step[later], role[track[own[0]]] = spec.obs_len + np.arange(len(later)), Role.SCORED.value
        role[ids.index(targets[0])] = Role.FOCAL.value

        # The tables have no velocities. Each is taken from the box before, over the true time between them. It is
        # taken from the box after, unless that is in the future, where there is none before or only the oldest step's.
        gap_s = np.diff(time_s, prepend=0.0)
        follows = (np.arange(len(rows)) != first[track]) & (gap_s <= _LONGEST_GAP_S)
        since = np.diff(values[:, _XY], axis=0, prepend=0.0) / np.where(follows, gap_s, np.inf)[:, None]
        until = np.roll(since * (step < spec.obs_len)[:, None], -1, 0)
        velocity = np.where((follows & (np.roll(step, 1) > 0))[:, None], since, until)

        types = boxes.types[known]
        kind, inside = np.array([Kind.parse(name) for name in types]), step < spec.steps
        track, values = track[inside], values[inside]
        return TrackRows(
            ids=ids,
            track=track,
            step=step[inside],
            kind=kind[track],
            role=role[track],
            ego=(types == _EGO_TYPE)[track],
            values=np.column_stack([values[:, _XY], values[:, _HEADING], velocity[inside]]),
            source_type=types[track],
            z=values[:, _Z],
            size=values[:, _SIZE],
        )
