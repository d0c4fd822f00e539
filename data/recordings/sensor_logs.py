"""A log of the Argoverse 2 sensor data set: its boxes, moved from the ego vehicle's frame to the city's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from data.readers.av2 import build_road_map, centrelines, read_archive
from data.readers.files import errors_name_file, require_columns
from data.readers.source import SENSOR_LOG_FILES
from data.recordings.lanes import Roads
from data.recordings.observations import SIZE, VALUE_NAMES, Observations, in_order
from data.spec import AV2
from utils.errors import UserError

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
        rows = pd.DataFrame(np.hstack([xyz, boxes[_SIZE]]), columns=[*"xyz", *VALUE_NAMES[SIZE]])
        rows["heading"] = np.arctan2(forward[:, 1], forward[:, 0])
        rows["type"] = [_TYPE_OF.get(name, name.lower()) for name in boxes["category"].astype(str)]

        sweeps_ns, sweep = np.unique(boxes["timestamp_ns"], return_inverse=True)
        step = np.append(0, np.maximum(1, np.round(np.diff(sweeps_ns) / 1e9 / AV2.step_s)).cumsum())
        ids = boxes["track_uuid"].to_numpy(str)
        seen = in_order(rows.assign(recording="", track_id=ids, time=step[sweep] * AV2.step_s))
        return replace(seen, clock_s=np.interp(seen.time_s, step * AV2.step_s, sweeps_ns / 1e9))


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
