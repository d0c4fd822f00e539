"""Changes to a scene that leave it a plausible one. The lane pieces and the whole map move with the tracks."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from data.road_map import Link, Part, RoadMap
from data.scene import Lanes, Scene, Tracks
from data.vocabulary import OTHER_SIDE, other_side
from data.window import window

Move = Callable[[np.ndarray], np.ndarray]  # [..., 2] -> [..., 2], in metres from the scene's origin
_OTHER_PART = np.array(other_side(Part), np.uint8)
_OTHER_LINK = np.array(other_side(Link), np.uint8)


def mirror(scene: Scene) -> Scene:
    """Reflect the whole scene in the x axis through its origin; turns, marks and neighbours change sides."""
    tracks, lanes, road_map = scene.tracks, scene.lanes, scene.map
    changed: dict[str, Any] = {"xy": _flip(tracks.xy)}
    if tracks.heading is not None and tracks.velocity is not None:
        changed |= {"heading": -tracks.heading, "velocity": _flip(tracks.velocity)}
    if tracks.xy_remainder is not None:
        changed["xy_remainder"] = _flip(tracks.xy_remainder)
    if road_map is not None:
        road_map = _change_sides(_move_map(road_map, scene.origin, _flip))
    lanes = replace(lanes, xy=_flip(lanes.xy), flags=lanes.flags.take(OTHER_SIDE, 1))
    return _rebuilt(scene, _flip, replace(tracks, **changed), lanes, road_map)


def shift_time(scene: Scene, steps: int) -> Scene:
    """Make "now" so many steps later, or earlier if negative. The steps that this uncovers are not valid."""
    focal_is_seen = scene.tracks.valid[0, max(steps, 0) : scene.obs_len + steps].any()
    return window(scene, steps, scene.spec) if steps and focal_is_seen else scene


def warp(scene: Scene, zoom: float, bend: complex) -> Scene:
    """Scale the scene and curve its roads, by p -> zoom p + bend p² / 2, where a point p is x + iy.

    This keeps angles, so lanes still meet. Heights, sizes and speed limits grow with the zoom.
    """
    scale, curve = np.complex64(zoom), np.complex64(bend)

    def move(xy: np.ndarray) -> np.ndarray:
        point = _as_complex(xy)
        return (point * (scale + point * (curve / 2))).view(xy.dtype)

    tracks, road_map = scene.tracks, scene.map
    changed: dict[str, Any] = {"xy": move(tracks.xy)}
    if tracks.heading is not None and tracks.velocity is not None:
        slope = scale + _as_complex(tracks.xy) * curve  # how the warp turns and stretches what lies at each position
        changed["velocity"] = (_as_complex(tracks.velocity) * slope).view(np.float32)
        changed["heading"] = tracks.heading + np.angle(slope[..., 0])
    if tracks.z is not None:
        changed["z"] = tracks.z * np.float32(zoom)
    if tracks.size is not None:
        changed["size"] = tracks.size * np.float32(zoom)
    if tracks.xy_remainder is not None:
        changed["xy_remainder"] = np.zeros_like(tracks.xy)  # the warp is no finer than float32
    if road_map is not None:
        road_map = _move_map(road_map, scene.origin, move, zoom)
    return _rebuilt(scene, move, replace(tracks, **changed), replace(scene.lanes, xy=move(scene.lanes.xy)), road_map)


def add_noise(scene: Scene, deviation_m: float, random: np.random.Generator) -> Scene:
    """Disturb every position of every track, as a coarser sensor or annotator would. The map stays where it is."""
    tracks = scene.tracks
    noise = deviation_m * random.standard_normal(tracks.xy.shape, np.float32) * tracks.valid[..., None]
    return replace(scene, tracks=replace(tracks, xy=tracks.xy + noise))


def _rebuilt(scene: Scene, move: Move, tracks: Tracks, lanes: Lanes, road_map: RoadMap | None) -> Scene:
    """The scene with these parts, and with its polygons moved. Its lanes are then no longer its city's."""
    polygons = scene.drivable + scene.crossings
    if polygons:  # in one call, which is quicker than one a polygon
        points, ends = move(np.concatenate(polygons)), itertools.accumulate(map(len, polygons), initial=0)
        polygons = [points[start:stop] for start, stop in itertools.pairwise(ends)]
    drivable, crossings = polygons[: len(scene.drivable)], polygons[len(scene.drivable) :]
    return replace(
        scene, tracks=tracks, lanes=lanes, drivable=drivable, crossings=crossings, city_pieces=None, map=road_map
    )


def _move_map(road_map: RoadMap, origin: np.ndarray, move: Move, zoom: float = 1.0) -> RoadMap:
    def moved(xyz: np.ndarray) -> np.ndarray:
        return np.column_stack([move(xyz[:, :2] - origin) + origin, xyz[:, 2] * zoom])

    return replace(
        road_map,
        elements=replace(road_map.elements, speed_limit_m_s=road_map.elements.speed_limit_m_s * zoom),
        lines=replace(road_map.lines, xyz=moved(road_map.lines.xyz)),
        signals=replace(road_map.signals, stop_xyz=moved(road_map.signals.stop_xyz)),
        city_elements=None,
    )


def _change_sides(road_map: RoadMap) -> RoadMap:
    return replace(
        road_map,
        elements=replace(road_map.elements, flags=road_map.elements.flags.take(OTHER_SIDE, 1)),
        lines=replace(road_map.lines, part=_OTHER_PART[road_map.lines.part]),
        links=replace(road_map.links, kind=_OTHER_LINK[road_map.links.kind]),
    )


def _flip(xy: np.ndarray) -> np.ndarray:
    flipped = xy.copy()
    flipped[..., 1] *= -1
    return flipped


def _as_complex(xy: np.ndarray) -> np.ndarray:
    """[..., 2] -> [..., 1], in the same precision and without a copy."""
    return np.ascontiguousarray(xy).view(np.complex64 if xy.dtype == np.float32 else np.complex128)
