"""Synthetic scenes as the files of an Argoverse download."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from data.readers.av1_map import map_name
from data.readers.av2 import VALUES
from data.spec import AV1, AV2
from data.synthetic.roads import Roads
from data.synthetic.source import Synthetic
from data.tracks import Rows
from data.vocabulary import Kind, Role
from utils.errors import UserError

_CLOCK_S = 315_970_000.0


def write_raw(root: Path, sources: Iterable[Synthetic]) -> None:
    city = ElementTree.Element("ArgoverseVectorMap")
    for source in sources:
        if source.spec not in (AV1, AV2):
            raise UserError(f"raw files can be written for av1 and av2, not for {source.spec.name}.")
        for item in source.items:
            roads, _, rows = source.generate(item)
            if source.spec == AV1:
                _write_sequence(root / source.split.replace("test", "test_obs") / "data" / f"{item}.csv", rows)
                _add_to_city(city, roads, 100 * int(item))
            else:
                _write_scenario(root / source.split / item, rows, roads)
    if len(city):
        (root / "map_files").mkdir(exist_ok=True)
        ElementTree.ElementTree(city).write(root / "map_files" / map_name("PIT"))


def _write_sequence(path: Path, rows: Rows) -> None:
    columns = {
        "TIMESTAMP": _CLOCK_S + rows.step * AV1.step_s,
        "TRACK_ID": np.array(rows.ids)[rows.track],
        "OBJECT_TYPE": np.select([rows.role == Role.FOCAL, rows.ego], ["AGENT", "AV"], "OTHERS"),
        "X": rows.values[:, 0],
        "Y": rows.values[:, 1],
        "CITY_NAME": "PIT",
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).sort_values("TIMESTAMP", kind="stable").to_csv(path, index=False)


def _add_to_city(city: ElementTree.Element, roads: Roads, first_id: int) -> None:
    links = roads.links
    for lane, points in enumerate(roads.lanes.tolist()):
        nodes = [str(100 * (first_id + lane) + i) for i in range(len(points))]
        for node, point in zip(nodes, points, strict=True):
            ElementTree.SubElement(city, "node", id=node, x=repr(point.real), y=repr(point.imag))
        way = ElementTree.SubElement(city, "way", lane_id=str(first_id + lane))
        way.extend([ElementTree.Element("nd", ref=node) for node in nodes])
        tags = [("turn_direction", ("NONE", "LEFT", "RIGHT")[roads.turn[lane]]), ("is_intersection", roads.inner[lane])]
        tags += [("successor", first_id + after) for before, after in links if before == lane]
        way.extend([ElementTree.Element("tag", k=key, v=str(value)) for key, value in tags])


def _write_scenario(folder: Path, rows: Rows, roads: Roads) -> None:
    columns = {
        "observed": rows.step < AV2.obs_len,
        "track_id": np.array(rows.ids)[rows.track],
        "object_type": np.array([kind.name.lower() for kind in Kind])[rows.kind],
        "object_category": Role.FRAGMENT - rows.role,
        "timestep": rows.step,
        **dict(zip(VALUES, rows.values.T, strict=True)),
        "scenario_id": folder.name,
        "start_timestamp": _CLOCK_S * 1e9,
        "end_timestamp": (_CLOCK_S + (AV2.steps - 1) * AV2.step_s) * 1e9,
        "num_timestamps": AV2.steps,
        "focal_track_id": rows.ids[0],
        "city": "synthetic",
    }
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_parquet(folder / f"scenario_{folder.name}.parquet")
    (folder / f"log_map_archive_{folder.name}.json").write_text(json.dumps(_archive(roads)))


def _archive(roads: Roads) -> dict[str, Any]:
    def line(points: np.ndarray) -> list[dict[str, float]]:
        return [{"x": point.real, "y": point.imag, "z": 0.0} for point in points.tolist()]

    (left, right), links = roads.boundaries, roads.links
    segments = [
        {
            "is_intersection": bool(roads.inner[lane]),
            "lane_type": "VEHICLE",
            "left_lane_boundary": line(left[lane]),
            "right_lane_boundary": line(right[lane]),
            **{f"{side}_lane_mark_type": "NONE" for side in ("left", "right")},
            **{f"{side}_neighbor_id": None for side in ("left", "right")},
            "predecessors": [before for before, after in links if after == lane],
            "successors": [after for before, after in links if before == lane],
        }
        for lane in range(len(roads.lanes))
    ]
    parts: dict[str, list[Any]] = {
        "lane_segments": segments,
        "drivable_areas": [{"area_boundary": line(area)} for area in roads.drivable],
        "pedestrian_crossings": [{"edge1": line(near), "edge2": line(far)} for near, far in roads.crossings],
    }
    return {name: {str(i): entry | {"id": i} for i, entry in enumerate(part)} for name, part in parts.items()}
