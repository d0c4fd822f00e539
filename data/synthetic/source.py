"""Synthetic scenes as a source for the feature store."""

from dataclasses import dataclass

import numpy as np

from data.lanes import plain_lane_flags, scene_lanes
from data.map_builder import MapBuilder
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Lanes, Scene
from data.spec import DataSet, Spec, find_spec
from data.synthetic.roads import Roads, as_xy, build_roads
from data.synthetic.traffic import Traffic, simulate
from data.tracks import Rows, build_tracks, with_core
from data.vocabulary import SYNTHETIC_CITY, Flag, Kind, Role

SPLITS = ("train", "val", "test")
_GRID_M, _GRID_SIDE = 600, 32  # junctions lie apart, so that many can share one city's map


@dataclass(frozen=True)
class Synthetic:
    """A scene depends only on the seed, the split and its number. Test scenes end at the present."""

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

    def reader(self) -> "Synthetic":
        return self

    def city_lanes(self, city: str) -> Lanes:
        raise LookupError("synthetic scenes carry their own lanes")

    def generate(self, item: str) -> tuple[Roads, Traffic, Rows]:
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
        return roads, traffic, Rows(ids, track, step, kind, role, track == 1, values, source_type)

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


def _road_map(roads: Roads, flags: np.ndarray) -> RoadMap:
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
    """Complex points as [..., 3], with z = 0."""
    return np.stack([points.real, points.imag, np.zeros(points.shape)], -1)


def synthetic_splits(count: int, data_ver: DataSet = "av1", seed: int = 0) -> dict[str, Synthetic]:
    """`count` training scenes, and a quarter as many each for val and test."""
    return {s: Synthetic(count if s == "train" else max(1, count // 4), s, data_ver, seed) for s in SPLITS}
