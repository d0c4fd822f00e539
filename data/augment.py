"""Changes to a scene that leave it a plausible one."""

from dataclasses import replace

import numpy as np

from data.scene import Scene
from data.vocabulary import OTHER_SIDE


def _flip(xy: np.ndarray) -> np.ndarray:
    flipped = xy.copy()
    flipped[..., 1] *= -1
    return flipped


def mirror(scene: Scene) -> Scene:
    """Reflect the whole scene in the x axis through its origin; turns, marks and neighbours change sides."""
    tracks = replace(scene.tracks, xy=_flip(scene.tracks.xy))
    if tracks.heading is not None and tracks.velocity is not None:
        tracks = replace(tracks, heading=-tracks.heading, velocity=_flip(tracks.velocity))
    return replace(
        scene,
        tracks=tracks,
        lanes=replace(scene.lanes, xy=_flip(scene.lanes.xy), flags=scene.lanes.flags.take(OTHER_SIDE, 1)),
        drivable=[_flip(polygon) for polygon in scene.drivable],
        crossings=[_flip(polygon) for polygon in scene.crossings],
        city_pieces=None,
    )


def shift_time(scene: Scene, steps: int) -> Scene:
    """Make "now" so many steps later, or earlier if negative. The steps that this uncovers are not valid."""
    tracks = scene.tracks
    if not steps or not tracks.valid[0, max(steps, 0) : scene.obs_len + steps].any():
        return scene

    def shifted(values: np.ndarray) -> np.ndarray:
        moved = np.zeros_like(values)
        if steps > 0:
            moved[:, :-steps] = values[:, steps:]
        else:
            moved[:, -steps:] = values[:, :steps]
        return moved

    series = {name: getattr(tracks, name) for name in ("valid", "xy", "heading", "velocity")}
    return replace(scene, tracks=replace(tracks, **{n: shifted(v) for n, v in series.items() if v is not None}))


def warp(scene: Scene, zoom: float, bend: complex) -> Scene:
    """Scale the scene and curve its roads, by z -> zoom z + bend z² / 2. The map keeps angles, so lanes still meet."""
    scale, curve = np.complex64(zoom), np.complex64(bend)

    def points(xy: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(xy).view(np.complex64)

    def moved(xy: np.ndarray) -> np.ndarray:
        return (points(xy) * (scale + points(xy) * (curve / 2))).view(np.float32)

    tracks = replace(scene.tracks, xy=moved(scene.tracks.xy))
    if tracks.heading is not None and tracks.velocity is not None:
        slope = scale + points(scene.tracks.xy) * curve
        velocity = (points(tracks.velocity) * slope).view(np.float32)
        tracks = replace(tracks, heading=tracks.heading + np.angle(slope[..., 0]), velocity=velocity)
    areas = {name: [moved(polygon) for polygon in getattr(scene, name)] for name in ("drivable", "crossings")}
    lanes = replace(scene.lanes, xy=moved(scene.lanes.xy))
    return replace(
        scene, tracks=tracks, lanes=lanes, drivable=areas["drivable"], crossings=areas["crossings"], city_pieces=None
    )
