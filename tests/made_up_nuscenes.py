"""Made-up files in the layout of nuScenes' download, with all that the real ones have. The devkit opens them."""

import json
import math

import numpy as np
from PIL import Image

CITY = "singapore-onenorth"
GAPS_S = [0.5, 0.45, 0.55, 0.5, 0.4, 0.6] * 4  # between key frames
NOW = 5  # the first key frame with targets; the next has them too
# By instance: its category, start, velocity and the frames that it is in.
AGENTS = {
    "car": ("vehicle.car", (100.0, 200.0), (4.0, 0.0), range(20)),
    "bus": ("vehicle.bus.rigid", (130.0, 203.5), (-1.0, 0.5), range(3, 20)),
    "walker": ("human.pedestrian.adult", (120.0, 190.0), (0.0, 1.0), range(12)),
    "cone": ("movable_object.trafficcone", (110.0, 197.0), (0.0, 0.0), range(20)),
}
TARGETS = ("car", "bus")
LANES = {  # by token: its layer, start pose, shape, radius and lengths
    "first": ("lane", [90, 200, 0], "LSL", 999.0, [0, 50, 0]),
    "turn": ("lane_connector", [140, 200, 0], "LSR", 10.0, [5 * math.pi, 2, 0]),
}
ROAD = [(80, 194), (160.03, 193.27), (163, 230), (143.4, 228.8), (139, 207), (80, 206.5)]
ISLAND = [(124, 198.5), (128.2, 199), (127, 201.7)]


def times_s(frames=20):
    return np.cumsum([0, *GAPS_S * 2])[:frames]


def write_download(root, drives=(3, 4, 400), version="v1.0-trainval", change=lambda tables: None):
    """Every drive shows the same agents. `change` may edit the tables before they are written."""
    tables = {name: [] for name in ("scene", "sample", "instance", "sample_annotation", "sample_data", "ego_pose")}
    tables |= {"attribute": [], "visibility": [], "log": [{"token": "log", "location": CITY}]}
    tables["map"] = [{"token": "map", "log_tokens": ["log"], "filename": "maps/map.png", "category": "semantic_prior"}]
    tables["category"] = [{"token": name, "name": name} for name, *_ in AGENTS.values()]
    sensors = {"LIDAR_TOP": "lidar", "CAM_FRONT": "camera"}
    tables["sensor"] = [{"token": name, "channel": name, "modality": kind} for name, kind in sensors.items()]
    tables["calibrated_sensor"] = [{"token": name, "sensor_token": name} for name in sensors]
    listed = {"scene-0916": ["absent_absent"]} if version == "v1.0-mini" and 916 not in drives else {}
    for drive in drives:
        add_drive(tables, drive)
        listed[f"scene-{drive:04}"] = [f"{name}{drive}_d{drive}f{now}" for now in (NOW, NOW + 1) for name in TARGETS]
    change(tables)
    files = {f"{version}/{name}.json": rows for name, rows in tables.items()}
    files |= {"maps/prediction/prediction_scenes.json": listed, f"maps/expansion/{CITY}.json": city_map()}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps(content))
    Image.new("L", (1, 1)).save(root / "maps" / "map.png")
    return root


def linked(rows):
    tokens = ["", *(row["token"] for row in rows), ""]
    return [row | {"prev": tokens[place], "next": tokens[place + 2]} for place, row in enumerate(rows)]


def add_drive(tables, drive):
    samples = [f"d{drive}f{frame}" for frame in range(20)]
    scene = {"token": f"d{drive}", "name": f"scene-{drive:04}", "log_token": "log", "first_sample_token": samples[0]}
    tables["scene"].append(scene)
    stamps = [1_530_000_000_000_000 + 10**8 * drive + round(1e6 * time) for time in times_s()]
    rows = [{"token": a, "timestamp": b, "scene_token": f"d{drive}"} for a, b in zip(samples, stamps, strict=True)]
    tables["sample"] += linked(rows)
    for name, (category, start, velocity, frames) in AGENTS.items():
        instance, half_yaw = f"{name}{drive}", math.atan2(velocity[1], velocity[0]) / 2
        tables["instance"].append({"token": instance, "category_token": category})
        box = {"instance_token": instance, "size": [2.0, 4.5, 1.5], "attribute_tokens": []}
        box["rotation"] = [math.cos(half_yaw), 0, 0, math.sin(half_yaw)]
        places = {samples[frame]: [*np.add(start, times_s()[frame] * np.array(velocity)), 0.7] for frame in frames}
        rows = [box | {"token": instance + at, "sample_token": at, "translation": xyz} for at, xyz in places.items()]
        tables["sample_annotation"] += linked(rows)
    for sample, time in zip(samples, times_s(), strict=True):  # the camera and the sweeps have poses of their own
        for sensor, is_key_frame, late_s in (
            ("LIDAR_TOP", True, 0),
            ("CAM_FRONT", True, 0.1),
            ("LIDAR_TOP", False, 0.2),
        ):
            token = f"{sample}+{late_s}"
            links = {"sample_token": sample, "ego_pose_token": token, "calibrated_sensor_token": sensor}
            tables["sample_data"].append({"token": token, "is_key_frame": is_key_frame} | links)
            pose = {"translation": [90 + 3 * (time + late_s), 200, 0], "rotation": [1, 0, 0, 0]}
            tables["ego_pose"].append({"token": token} | pose)


def city_map():
    empty = ("node", "line", "polygon", "lane", "lane_connector", "road_segment", "road_block", "walkway")
    layers = {name: [] for name in (*empty, "carpark_area", "traffic_light")}

    def nodes(points):
        first = len(layers["node"])
        layers["node"] += [{"token": f"n{first + i}", "x": x, "y": y} for i, (x, y) in enumerate(points)]
        return [node["token"] for node in layers["node"][first:]]

    def line(points):
        layers["line"].append({"token": f"l{len(layers['line'])}", "node_tokens": nodes(points)})
        return layers["line"][-1]["token"]

    def polygon(points, *holes):
        rings = {"exterior_node_tokens": nodes(points), "holes": [{"node_tokens": nodes(hole)} for hole in holes]}
        layers["polygon"].append({"token": f"p{len(layers['polygon'])}"} | rings)
        return layers["polygon"][-1]["token"]

    def box(left, right):
        return polygon([(left, 198.25), (right, 198.25), (right, 201.75), (left, 201.75)])

    def segments(y, mark):
        return [{"node_token": token, "segment_type": mark} for token in nodes([(90, y), (140, y)])]

    sides = {"left_lane_divider_segments": segments(201.75, "DOUBLE_DASHED_WHITE"), "right_lane_divider_segments": []}
    layers["lane"].append({"token": "first", "polygon_token": box(90, 140), "lane_type": "CAR"} | sides)
    layers["lane_connector"].append({"token": "turn", "polygon_token": box(140, 152)})
    keys = ("start_pose", "shape", "radius", "segment_length")
    stop = {"stop_line_type": "STOP_SIGN", "ped_crossing_tokens": [], "traffic_light_tokens": []}
    divider = {"lane_divider_segments": segments(201.75, "DOUBLE_DASHED_WHITE")}
    return layers | {
        "version": "1.3",
        "canvas_edge": [300.0, 300.0],
        "arcline_path_3": {token: [dict(zip(keys, lane[1:], strict=True))] for token, lane in LANES.items()},
        "connectivity": {
            "first": {"incoming": ["not there"], "outgoing": ["turn"]},
            "turn": {"incoming": ["first"], "outgoing": []},
        },
        "drivable_area": [{"token": "area", "polygon_tokens": [polygon(ROAD, ISLAND)]}],
        "stop_line": [{"token": "stop", "polygon_token": box(134, 135)} | stop],
        "ped_crossing": [{"token": "crossing", "polygon_token": box(136, 139)}],
        "road_divider": [{"token": "middle", "line_token": line([(90, 205), (140, 205)])}],
        "lane_divider": [{"token": "paint", "line_token": line([(90, 201.75), (140, 201.75)])} | divider],
    }
