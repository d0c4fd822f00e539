"""Recordings whose every position is known by a formula."""

import json

import numpy as np
import pandas as pd

CORNER = np.array([583_000.0, 4_507_000.0])  # as in UTM
START_NS = 1_700_000_000_123_456_789
SPEEDS_M_S = {"ego": 8.0, "007": 5.0, "7": 1.2}
_TYPES = {"ego": "car", "007": "Truck", "7": "pedestrian"}
_OFFSETS_M = {"ego": 0.0, "007": 3.5, "7": -6.0}


def place(track, time_s):
    """[times] -> [times, 2]. Each track weaves a little as it moves along x."""
    return CORNER + np.stack([SPEEDS_M_S[track] * time_s, _OFFSETS_M[track] + 0.3 * np.sin(time_s)], 1)


def drive(hz=10, seconds=7):
    time_s = np.arange(round(hz * seconds) + 1) / hz
    frames = []
    for track, kind in _TYPES.items():
        x, y = place(track, time_s).T
        frames.append(pd.DataFrame({"track_id": track, "time": time_s, "x": x, "y": y, "type": kind}))
    return pd.concat(frames).sort_values("time", kind="stable", ignore_index=True)


def lanes():
    """`a` leads to `b` and `turn`. `back` begins where `a` ends too, but runs the other way."""
    lines = {
        "a": [(-20, 0), (30, 0)],
        "b": [(30.2, 0), (120, 0)],
        "turn": [(30, 0), (35, 0.5), (40, 10)],
        "back": [(30, 0.3), (-20, 0.3)],
    }
    return {name: CORNER + points for name, points in lines.items()}


def write_geojson(path, **properties):
    """`properties` are by the lane."""
    features = [
        {
            "type": "Feature",
            "properties": {"id": name} | properties.get(name, {}),
            "geometry": {"type": "LineString", "coordinates": points.tolist()},
        }
        for name, points in lanes().items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_sensor_log(folder, map_file, sweeps=115):
    """The ego vehicle drives north at 5 m/s, past a car that stands at (12, 20) and points west."""
    (folder / "map").mkdir(parents=True)
    archive = json.loads(map_file.read_text())
    first = next(iter(archive["lane_segments"].values()))["left_lane_boundary"][0]

    def near_zero(item):
        return item | {"x": item["x"] - first["x"], "y": item["y"] - first["y"]} if "x" in item else item

    (folder / "map" / map_file.name).write_text(json.dumps(json.loads(map_file.read_text(), object_hook=near_zero)))
    clock = {"timestamp_ns": START_NS + 100_200_000 * np.arange(sweeps)}
    north_m = 0.5 * np.arange(sweeps)
    left_turn = {"qw": 0.5**0.5, "qx": 0.0, "qy": 0.0, "qz": 0.5**0.5}
    poses = clock | left_turn | {"tx_m": 10.0, "ty_m": north_m, "tz_m": 1.0}
    car = {"track_uuid": "car", "category": "BOX_TRUCK", "length_m": 6.0, "width_m": 2.5, "height_m": 3.0}
    boxes = clock | left_turn | car | {"tx_m": 20 - north_m, "ty_m": -2.0, "tz_m": 0.5}
    pd.DataFrame(poses).to_feather(folder / "city_SE3_egovehicle.feather")
    pd.DataFrame(boxes).to_feather(folder / "annotations.feather")
    return folder
