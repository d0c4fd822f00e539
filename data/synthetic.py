"""Seeded junctions and traffic, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from data.map_builder import MapBuilder, plain_lane_flags, scene_lanes
from data.readers.av1 import map_name
from data.readers.av2 import VALUES
from data.readers.tracks import TrackRows, build_tracks, with_core
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Scene
from data.spec import AV1, AV2, DataSet, Spec, find_spec, steps_in
from data.vocabulary import STEP_S, SYNTHETIC_CITY, Flag, Horizon, Kind, Role
from utils.errors import UserError

SPLITS = ("train", "val", "test")
_GRID_M, _GRID_SIDE = 600, 32  # junctions lie apart, so that many can share one city's map


@dataclass(frozen=True)
class Synthetic:
    """A source of made-up scenes. Each depends only on the seed, the split and its number. Test has no futures."""

    count: int
    split: str = "train"
    data_ver: DataSet = "av1"
    seed: int = 0

    is_synthetic = True

    @property
    def spec(self) -> Spec:
        return find_spec(self.data_ver)

    @property
    def items(self) -> list[str]:
        return [str(1 + SPLITS.index(self.split) + len(SPLITS) * i) for i in range(self.count)]

    def fingerprint(self, items: list[str]) -> str:
        return f"synthetic {self.spec.name} {self.seed} {items[0]} {items[-1]}"

    def reader(self) -> Synthetic:
        return self

    def generate(self, item: str) -> tuple[Junction, Traffic, TrackRows]:
        random = np.random.default_rng([self.seed, int(item)])
        roads = build_roads(random, _GRID_M * complex(*divmod(int(item), _GRID_SIDE)))
        spec = self.spec
        traffic = simulate(random, roads, spec.horizon, spec.step_s)
        track, step = np.nonzero(traffic.valid[:, : spec.obs_len if self.split == "test" else None])
        values = as_xy(traffic.position[track, step])
        if spec.has_motion:
            values = np.column_stack([values, traffic.heading[track, step], as_xy(traffic.velocity[track, step])])
        kind, role = traffic.kind[track], traffic.role[track]
        if spec.only_kind is not None:  # a source that does not tell its agents apart
            kind = np.full_like(kind, spec.only_kind)
            if spec.agents == "focal":
                role = np.where(role == Role.SCORED, Role.UNSCORED, role)
        ids = ["AV" if i == 1 else f"{i:03d}" for i in range(len(traffic.kind))]
        source_type = np.array([one.name.lower() for one in Kind], object)[kind]
        return roads, traffic, TrackRows(ids, track, step, kind, role, track == 1, values, source_type)

    def read(self, item: str) -> Scene:
        spec = self.spec
        roads, _, rows = self.generate(item)
        origin, tracks = build_tracks(rows, spec.horizon)
        flags = plain_lane_flags(len(roads.lanes), spec)
        flags[:, Flag.INTERSECTION] = roads.inner
        if not spec.mark_types:  # as in Argoverse, where a map has either marks or turn directions
            flags[:, Flag.TURN_LEFT], flags[:, Flag.TURN_RIGHT] = roads.turn > 0, roads.turn < 0

        def outline(points: np.ndarray) -> np.ndarray:
            return (as_xy(points) - origin).astype(np.float32)

        return Scene(
            id=item,
            data_ver=spec.name,
            city=SYNTHETIC_CITY,
            origin=origin,
            tracks=with_core(tracks, tracks.core, spec.obs_len),
            lanes=scene_lanes(as_xy(roads.lanes) - origin, flags, roads.links, spec),
            drivable=[outline(area) for area in roads.drivable],
            crossings=[outline(np.append(near, far[::-1])) for near, far in roads.crossings],
            spec=spec,
            map=_road_map(roads, flags),
            timestamps_s=np.arange(spec.steps) * spec.step_s,
        )


def _road_map(roads: Junction, flags: np.ndarray) -> RoadMap:
    builder = MapBuilder()
    centre, left, right = (_on_the_ground(lines) for lines in (roads.lanes, *roads.boundaries))
    links = roads.links
    for lane in range(len(roads.lanes)):
        builder.add_element(lane, Element.LANE, "VEHICLE", flags[lane])
        builder.add_line(Part.CENTRE, centre[lane])
        builder.add_line(Part.LEFT_BOUNDARY, left[lane], "NONE")
        builder.add_line(Part.RIGHT_BOUNDARY, right[lane], "NONE")
        for before, after in links:
            if after == lane:
                builder.add_link(Link.PREDECESSOR, before)
            if before == lane:
                builder.add_link(Link.SUCCESSOR, after)
        if (oncoming := roads.oncoming(lane)) is not None:
            builder.add_link(Link.LEFT_NEIGHBOUR, oncoming)
    for number, (near, far) in enumerate(roads.crossings):
        builder.add_element(number, Element.CROSSING)
        builder.add_line(Part.FIRST_EDGE, _on_the_ground(near))
        builder.add_line(Part.SECOND_EDGE, _on_the_ground(far))
    for number, area in enumerate(roads.drivable):
        builder.add_element(number, Element.DRIVABLE_AREA)
        builder.add_line(Part.OUTLINE, _on_the_ground(area))
    return builder.build()


def _on_the_ground(points: np.ndarray) -> np.ndarray:
    """Convert complex points to [..., 3], with z = 0."""
    return np.stack([points.real, points.imag, np.zeros(points.shape)], -1)


def synthetic_splits(count: int, data_ver: DataSet = "av1", seed: int = 0) -> dict[str, Synthetic]:
    """Return sources of `count` training scenes, and a quarter as many each for val and test."""
    return {s: Synthetic(count if s == "train" else max(1, count // 4), s, data_ver, seed) for s in SPLITS}


# --- One junction with three or four curved arms, each with a lane in and a lane out ---


LANE_WIDTH_M = 3.6
_SEGMENTS = 4  # lanes along one arm
_POINTS = 10


@dataclass(frozen=True)
class Junction:
    """The lanes of one junction. Points are complex numbers, x + iy, in the city frame."""

    lanes: np.ndarray  # [lanes, 10] centrelines
    turn: np.ndarray  # [lanes]: 1 to the left, -1 to the right, else 0
    inner: np.ndarray  # [lanes]; whether it lies in the junction
    routes: list[list[list[int]]]  # for each arm, the ways through the junction, as lanes in order
    drivable: list[np.ndarray]
    crossings: list[np.ndarray]  # each [2 edges, 2 ends]

    @property
    def links(self) -> list[tuple[int, int]]:
        return sorted({link for arm in self.routes for route in arm for link in itertools.pairwise(route)})

    @property
    def boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the left and the right edge of each lane, both [lanes, 10]."""
        direction = np.gradient(self.lanes, axis=1)
        to_left = 0.5j * LANE_WIDTH_M * direction / np.abs(direction)
        return self.lanes + to_left, self.lanes - to_left

    def oncoming(self, lane: int) -> int | None:
        """Return the lane on a lane's left, which runs the other way. Lanes in the junction have none."""
        arm, place = divmod(lane, 2 * _SEGMENTS)
        return None if self.inner[lane] else (arm + 1) * 2 * _SEGMENTS - 1 - place

    def path(self, route: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """Return a route's points, the distance along it of each, and that of its stop line."""
        points = np.append(self.lanes[route, :-1], self.lanes[route[-1], -1])
        arc = np.append(0, np.abs(np.diff(points)).cumsum())
        return points, arc, arc[_SEGMENTS * (_POINTS - 1)]


def as_xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], -1)


def build_roads(random: np.random.Generator, centre: complex) -> Junction:
    bearings = random.uniform(0, 2 * np.pi) + np.arange(4) * np.pi / 2 + random.uniform(-0.2, 0.2, 4)
    bearings = bearings[: random.integers(3, 5)]
    radius = random.uniform(10, 14)
    along = np.linspace(0, random.uniform(100, 130), _SEGMENTS * (_POINTS - 1) + 1)
    cuts = np.arange(_SEGMENTS)[:, None] * (_POINTS - 1) + np.arange(_POINTS)
    lanes, drivable, crossings, mouths = [], [], [], []
    for bearing in bearings:
        bend = random.uniform(-0.6, 0.6) * np.sin(along / random.uniform(18, 45)) * np.minimum(along / 25, 1)
        direction = np.exp(1j * (bearing + bend))
        spine = centre + radius * direction[0] + np.append(0, (direction[:-1] * along[1]).cumsum())
        left = 0.5j * LANE_WIDTH_M * direction
        lanes += [*(spine + left)[::-1][cuts], *(spine - left)[cuts]]
        drivable.append(np.append(spine + 3.4 * left, (spine - 3.4 * left)[::-1]))
        crossings.append(spine[0] + np.array([[-3.5], [-0.5]]) * direction[0] + np.array([-3.4, 3.4]) * left[0])
        mouths += [spine[0] + direction[0] - 3.4 * left[0], spine[0] + direction[0] + 3.4 * left[0]]

    turn = [0] * len(lanes)
    routes: list[list[list[int]]] = [[] for _ in bearings]
    t = np.linspace(0, 1, _POINTS)
    for start, end in itertools.permutations(range(len(bearings)), 2):
        inward, outward = 2 * _SEGMENTS * start + np.arange(_SEGMENTS), _SEGMENTS * (2 * end + 1) + np.arange(_SEGMENTS)
        first, last = lanes[inward[-1]][-1], lanes[outward[0]][0]
        way_in, way_out = -np.exp(1j * bearings[start]), np.exp(1j * bearings[end])
        pull = 0.38 * abs(last - first)
        middle = 3 * t * (1 - t) * ((1 - t) * (first + pull * way_in) + t * (last - pull * way_out))
        routes[start].append([*inward.tolist(), len(lanes), *outward.tolist()])
        lanes.append((1 - t) ** 3 * first + middle + t**3 * last)
        turn.append(round(np.angle(way_out / way_in) / (np.pi / 2)))
    inner = np.arange(len(lanes)) >= 2 * _SEGMENTS * len(bearings)
    return Junction(np.array(lanes), np.array(turn), inner, routes, [*drivable, np.array(mouths)], crossings)


# --- Drivers who follow lanes, slow for turns, and queue at a red light: the intelligent driver model ---


_WARM_UP_S = 1.0
_ACCELERATION, _BRAKING = 1.8, 2.5  # m/s²
_HEADWAY_S, _SPACING_M = 1.1, 6.5
_NOISE_M = 0.02


@dataclass(frozen=True)
class Traffic:
    """The tracks of one scene, as complex points in the city frame. Track 0 is the focal agent, and 1 the ego."""

    position: np.ndarray  # [tracks, steps]
    velocity: np.ndarray
    heading: np.ndarray
    valid: np.ndarray
    kind: np.ndarray  # [tracks]
    role: np.ndarray


def simulate(random: np.random.Generator, roads: Junction, horizon: Horizon, step_s: float = STEP_S) -> Traffic:
    steps, now = sum(horizon), horizon.obs_len - 1
    paths = _drive(random, roads, steps, step_s)
    to_junction = np.abs(paths[:, now] - roads.lanes[roads.inner].mean())
    moves = np.abs(paths[:, -1] - paths[:, now]) > 5
    paths = paths[np.argsort(to_junction * random.uniform(0.5, 2, len(paths)) + 1e3 * ~moves)]
    velocity = np.gradient(paths, step_s, axis=1)
    heading = np.angle(velocity)

    lane = roads.lanes[random.choice(np.flatnonzero(~roads.inner), 3, replace=False)]
    direction = (lane[:, 5] - lane[:, 4]) / np.abs(lane[:, 5] - lane[:, 4])
    # Two are parked, and one walks.
    drift = (direction * np.array([0, 0, random.uniform(0.8, 1.6)]))[:, None] + np.zeros(steps)
    beside = (lane[:, 4] - 1j * direction * np.array([3, 3, 5.5]))[:, None] + drift * np.arange(steps) * step_s

    count = len(paths) + 3
    role = np.full(count, Role.UNSCORED)
    role[0], role[2:4] = Role.FOCAL, Role.SCORED
    first = random.integers(-2 * steps, now + 5, count) * (np.arange(count) > 3)
    last = np.where(np.arange(count) > 3, random.integers(now - 5, 3 * steps, count), steps)
    noise = random.normal(0, _NOISE_M, (count, steps, 2)) @ np.array([1, 1j])
    return Traffic(
        position=np.concatenate([paths, beside]) + noise,
        velocity=np.concatenate([velocity, drift]),
        heading=np.concatenate([heading, np.angle(direction)[:, None] + np.zeros(steps)]),
        valid=(np.arange(steps) >= first[:, None]) & (np.arange(steps) <= last[:, None]),
        kind=np.array([Kind.VEHICLE] * (count - 1) + [Kind.PEDESTRIAN]),
        role=role,
    )


def _drive(random: np.random.Generator, roads: Junction, steps: int, step_s: float) -> np.ndarray:
    """Simulate every driver's positions: [drivers, steps]."""
    warm_up = steps_in(_WARM_UP_S, step_s)
    queues = random.integers(2, 5, len(roads.routes))
    arm = np.repeat(np.arange(len(queues)), queues)
    routes = [roads.routes[a][random.integers(len(roads.routes[a]))] for a in arm]
    paths = [roads.path(route) for route in routes]
    stop = np.array([path[2] for path in paths])
    leads = np.append(True, np.diff(arm) > 0)
    behind = np.concatenate([random.uniform(-12, 12) + random.uniform(12, 22, n).cumsum() for n in queues])
    place = stop - behind
    wish = random.uniform(8, 13, len(arm))
    corner = np.where([roads.turn[route].any() for route in routes], random.uniform(4.5, 6.5, len(arm)), wish)
    speed = np.minimum(wish * random.uniform(0.5, 1, len(arm)), np.sqrt(corner**2 + 3 * behind))
    red_until = np.where(arm % 2 == random.integers(2), random.uniform(0.3, 1.6) * (steps + warm_up), 0)
    red_until *= speed**2 < 8 * behind  # those who cannot stop go through

    places = []
    for step in range(warm_up + steps):
        limit = np.minimum(wish, np.sqrt(corner**2 + 3 * np.maximum(np.abs(stop + 8 - place) - 8, 0)))
        gap, closing = np.where(leads, 1e3, np.roll(place, 1) - place), speed - np.roll(speed, 1)
        at_light = (step < red_until) & (stop + 4 - place < gap)
        gap, closing = np.where(at_light, stop + 4 - place, gap), np.where(at_light, speed, closing)
        wanted = _SPACING_M + np.maximum(speed * (_HEADWAY_S + closing / (2 * np.sqrt(_ACCELERATION * _BRAKING))), 0)
        push = _ACCELERATION * (1 - (speed / limit) ** 4 - (wanted / np.maximum(gap, 0.1)) ** 2)
        speed = np.maximum(speed + np.maximum(push, -6) * step_s, 1e-3)  # never quite zero, so that it has a heading
        place = place + speed * step_s
        places.append(place)
    along = np.array(places[warm_up:]).T
    return np.array([np.interp(s, arc, points) for s, (points, arc, _) in zip(along, paths, strict=True)])


# --- Synthetic scenes as the files of an Argoverse download ---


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


def _write_sequence(path: Path, rows: TrackRows) -> None:
    columns = {
        "TIMESTAMP": _CLOCK_S + rows.step * AV1.step_s,
        "TRACK_ID": np.array(rows.ids)[rows.track],
        "OBJECT_TYPE": np.select([rows.role == Role.FOCAL, rows.ego], ["AGENT", "AV"], "OTHERS"),
        "X": rows.values[:, 0],
        "Y": rows.values[:, 1],
        "CITY_NAME": "PIT",
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    import pandas as pd  # it is slow to load, and only raw files need it

    pd.DataFrame(columns).sort_values("TIMESTAMP", kind="stable").to_csv(path, index=False)


def _add_to_city(city: ElementTree.Element, roads: Junction, first_id: int) -> None:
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


def _write_scenario(folder: Path, rows: TrackRows, roads: Junction) -> None:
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
    import pandas as pd  # it is slow to load, and only raw files need it

    pd.DataFrame(columns).to_parquet(folder / f"scenario_{folder.name}.parquet")
    (folder / f"log_map_archive_{folder.name}.json").write_text(json.dumps(_archive(roads)))


def _archive(roads: Junction) -> dict[str, Any]:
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
