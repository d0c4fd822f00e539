"""Synthetic scenes as a source for the feature store."""

from dataclasses import dataclass

import numpy as np

from data.lanes import scene_lanes
from data.scene import Lanes, Scene
from data.synthetic.roads import Roads, as_xy, build_roads
from data.synthetic.traffic import Traffic, simulate
from data.tracks import Rows, build_tracks, with_core
from data.vocabulary import HORIZONS, Flag, Kind, Role

SPLITS = ("train", "val", "test")
_GRID_M, _GRID_SIDE = 600, 32  # junctions lie apart, so that many can share one city's map


@dataclass(frozen=True)
class Synthetic:
    """A scene depends only on the seed, the split and its number. Test scenes end at the present."""

    count: int
    split: str = "train"
    data_ver: str = "av1"
    seed: int = 0

    @property
    def items(self) -> list[str]:
        return [str(1 + SPLITS.index(self.split) + len(SPLITS) * i) for i in range(self.count)]

    def fingerprint(self, items: list[str]) -> str:
        return f"synthetic {self.data_ver} {self.seed} {items[0]} {items[-1]}"

    def reader(self) -> "Synthetic":
        return self

    def city_lanes(self, city: str) -> Lanes:
        raise LookupError("synthetic scenes carry their own lanes")

    def generate(self, item: str) -> tuple[Roads, Traffic, Rows]:
        random = np.random.default_rng([self.seed, int(item)])
        roads = build_roads(random, _GRID_M * complex(*divmod(int(item), _GRID_SIDE)))
        horizon = HORIZONS[self.data_ver]
        traffic = simulate(random, roads, horizon)
        track, step = np.nonzero(traffic.valid[:, : horizon.obs_len if self.split == "test" else None])
        position, velocity = traffic.position[track, step], traffic.velocity[track, step]
        values = np.column_stack([as_xy(position), traffic.heading[track, step], as_xy(velocity)])
        kind, role = traffic.kind[track], traffic.role[track]
        if self.data_ver == "av1":  # which has no types, scored tracks, headings or velocities
            kind, values = np.full_like(kind, Kind.VEHICLE), values[:, :2]
            role = np.where(role == Role.SCORED, Role.UNSCORED, role)
        ids = ["AV" if i == 1 else f"{i:03d}" for i in range(len(traffic.kind))]
        return roads, traffic, Rows(ids, track, step, kind, role, track == 1, values)

    def read(self, item: str) -> Scene:
        roads, _, rows = self.generate(item)
        horizon = HORIZONS[self.data_ver]
        origin, tracks = build_tracks(rows, horizon)
        flags = np.zeros((len(roads.lanes), len(Flag)), bool)
        flags[:, Flag.INTERSECTION] = roads.inner
        if self.data_ver == "av1":
            flags[:, Flag.TURN_LEFT], flags[:, Flag.TURN_RIGHT] = roads.turn > 0, roads.turn < 0
        else:
            flags[:, [Flag.VEHICLE_LANE, Flag.LEFT_OTHER, Flag.RIGHT_OTHER]] = True

        def outline(points: np.ndarray) -> np.ndarray:
            return (as_xy(points) - origin).astype(np.float32)

        return Scene(
            *(item, self.data_ver, "synthetic", origin, with_core(tracks, tracks.core, horizon.obs_len)),
            lanes=scene_lanes(as_xy(roads.lanes) - origin, flags, roads.links, self.data_ver),
            drivable=[outline(area) for area in roads.drivable],
            crossings=[outline(np.append(near, far[::-1])) for near, far in roads.crossings],
        )


def synthetic_splits(count: int, data_ver: str = "av1", seed: int = 0) -> dict[str, Synthetic]:
    """`count` training scenes, and a quarter as many each for val and test."""
    return {s: Synthetic(count if s == "train" else max(1, count // 4), s, data_ver, seed) for s in SPLITS}
