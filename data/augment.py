"""Random changes to scenes that leave them plausible ones. The lanes and the whole map move with the tracks.

Each function changes a whole stack at once, by an amount for each of its scenes. To spare copies, it writes to the
arrays that it is given, so only the stack that it returns may be used afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from data.road_map import Link, Part, RoadMap
from data.scene import SERIES
from data.stack import Setting, Stack
from data.vocabulary import OTHER_SIDE, other_side

Move = Callable[[np.ndarray, np.ndarray], object]  # changes points, [rows, n] as x + iy, given each row's scene
_OTHER_PART = np.array(other_side(Part), np.uint8)
_OTHER_LINK = np.array(other_side(Link), np.uint8)


class Draws:
    """Random numbers for several scenes at once. A scene's depend on the `seed` and on its own number alone.

    Each is a hash of those two and of its place, by SplitMix64 (Steele, Lea and Flood, 2014). A NumPy generator for
    each scene would cost more than the augmentation.
    """

    def __init__(self, seed: Sequence[int], numbers: Sequence[int] | np.ndarray) -> None:
        self._keys = _hashed(np.random.SeedSequence(seed).generate_state(1, np.uint64), np.asarray(numbers, np.uint64))
        self._calls = 0

    def uniform(self, scene: slice | np.ndarray = slice(None), place: int | np.ndarray = 0) -> np.ndarray:
        """Draw from 0 up to 1: once for each scene, or once for each `scene` and `place` in it, which broadcast."""
        self._calls += 1
        bits = _hashed(self._keys[scene], np.array(place, np.uint64, ndmin=1) + np.uint64(self._calls << 32))
        return (bits >> 11) * 2.0**-53

    def integers(self, lowest: int, highest: int) -> np.ndarray:
        """Draw a whole number for each scene. Both ends are included."""
        return lowest + (self.uniform() * (highest - lowest + 1)).astype(int)

    def normal(self, scene: slice | np.ndarray = slice(None), place: int | np.ndarray = 0) -> np.ndarray:
        """Draw from the standard normal distribution, by the Box-Muller transform."""
        return np.sqrt(-2 * np.log1p(-self.uniform(scene, place))) * np.cos(2 * np.pi * self.uniform(scene, place))


def _hashed(key: np.ndarray, place: np.ndarray) -> np.ndarray:
    bits = key + place * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def mirror(stack: Stack, chosen: np.ndarray) -> Stack:
    """Reflect the `chosen` scenes, [scenes], in their x axes. Turns, marks and neighbours change sides."""

    def move(points: np.ndarray, scene: np.ndarray) -> None:
        np.conjugate(points, out=points, where=chosen[scene, None])

    tracks, flags, pieces = stack.tracks, stack.lanes.flags, chosen[stack.pieces.scene]
    for vectors in (tracks.velocity, tracks.xy_remainder):
        if vectors is not None:
            move(_points(vectors), stack.agents.scene)
    if tracks.heading is not None:
        tracks.heading[chosen[stack.agents.scene]] *= -1
    flags[pieces] = flags[pieces].take(OTHER_SIDE, 1)
    for scene in np.flatnonzero(chosen):
        stack.settings[scene] = _change_sides(stack.settings[scene])
    return _with_points_moved(stack, move, dict.fromkeys(np.flatnonzero(chosen).tolist(), 1.0))


def shift_time(stack: Stack, steps: np.ndarray) -> Stack:
    """Move each present some `steps` later, [scenes], or earlier. The steps that this uncovers are not valid."""
    series = [values for name in SERIES if (values := getattr(stack.tracks, name)) is not None]
    for scene, shift in enumerate(possible_shifts(stack, steps).tolist()):
        if not shift:
            continue
        own, agents = stack.settings[scene], stack.agents.slices[scene]
        for values in series:
            _shift(values[agents], shift)
        if stack.lanes.signal is not None:
            _shift(stack.lanes.signal[stack.pieces.slices[scene]], shift)
        if stack.timestamps_s is not None:
            _shift(stack.timestamps_s[scene, None], shift, np.nan)
        if own.map is not None:
            signals = replace(own.map.signals, state=_shift(own.map.signals.state.copy(), shift))
            stack.settings[scene] = own._replace(map=replace(own.map, signals=signals))
    return stack


def _shift(values: np.ndarray, shift: int, fill: float = 0) -> np.ndarray:
    """Shift [rows, steps, ...] in place: move all as one run of bytes, then blank what crossed rows."""
    if values.size:
        content, size = values.data.cast("B"), shift * values.nbytes // (len(values) * values.shape[1])
        new, old = (np.s_[:-size], np.s_[size:]) if shift > 0 else (np.s_[-size:], np.s_[:size])
        content[new] = content[old]
        values[:, np.s_[-shift:] if shift > 0 else np.s_[:-shift]] = fill
    return values


def possible_shifts(stack: Stack, steps: np.ndarray) -> np.ndarray:
    """Return the shifts, [scenes], with 0 for any after which the focal agent would not be observed."""
    new_step = np.arange(stack.spec.steps) - steps[:, None]
    return steps * (stack.tracks.valid[stack.agents.first] & (new_step >= 0) & (new_step < stack.spec.obs_len)).any(1)


def warp(stack: Stack, zoom: np.ndarray, bend: np.ndarray) -> Stack:
    """Scale scenes and curve their roads, by p -> zoom p + bend p² / 2, where a point p is x + iy. Both are [scenes].

    This keeps angles, so lanes still meet. Heights, sizes and speed limits grow with the zoom.
    """
    scale, curve, bends = zoom.astype(np.complex64)[:, None], bend.astype(np.complex64)[:, None], bend.any()

    def move(points: np.ndarray, scene: np.ndarray) -> None:
        points *= scale[scene] + points * (curve / 2)[scene] if bends else scale[scene]

    tracks, scene = stack.tracks, stack.agents.scene
    if tracks.heading is not None and tracks.velocity is not None:
        slope = scale[scene] + (_points(tracks.xy) * curve[scene] if bends else 0)  # its turn and stretch at each place
        _points(tracks.velocity)[:] *= slope
        if bends:
            tracks.heading[:] += np.angle(slope)
    for values in (tracks.z, tracks.size):
        if values is not None:
            values.T[:] *= zoom[scene]
    if tracks.xy_remainder is not None:
        tracks.xy_remainder[:] = 0  # the warp is no finer than float32
    return _with_points_moved(stack, move, dict(enumerate(zoom.tolist())))


def add_noise(stack: Stack, deviation_m: np.ndarray, draws: Draws) -> Stack:
    """Disturb every position of every track, as a coarser sensor would. deviation_m: [scenes]. The map stays."""
    xy, agents = stack.tracks.xy, stack.agents
    row, step = (stack.tracks.valid & (deviation_m > 0)[agents.scene, None]).nonzero()
    scene, place = agents.scene[row, None], (agents.place[row] * stack.spec.steps + step)[:, None]
    xy[row, step] += deviation_m[scene] * draws.normal(scene, 2 * place + [0, 1])
    return stack


def _with_points_moved(stack: Stack, move: Move, zooms: dict[int, float]) -> Stack:
    """Move the tracks, the lanes, the polygons and the maps. `zooms` has the scenes that this changes.

    Their lanes are then no longer those of a city.
    """
    for xy, rows in ((stack.tracks.xy, stack.agents), (stack.lanes.xy, stack.pieces), (stack.polygon_xy, stack.points)):
        move(_points(xy), rows.scene)
    for scene, zoom in zooms.items():
        own = stack.settings[scene]
        if own.map is not None or own.city_pieces is not None:
            road_map = own.map and _moved_map(own.map, stack.origin[scene], move, scene, zoom)
            stack.settings[scene] = own._replace(city_pieces=None, map=road_map)
    return stack


def _moved_map(road_map: RoadMap, origin: np.ndarray, move: Move, scene: int, zoom: float) -> RoadMap:
    def moved(xyz: np.ndarray) -> np.ndarray:
        xy = np.ascontiguousarray(xyz[:, :2] - origin)
        move(_points(xy[None]), np.array([scene]))
        return np.column_stack([xy + origin, xyz[:, 2] * zoom])

    return replace(
        road_map,
        elements=replace(road_map.elements, speed_limit_m_s=road_map.elements.speed_limit_m_s * zoom),
        lines=replace(road_map.lines, xyz=moved(road_map.lines.xyz)),
        signals=replace(road_map.signals, stop_xyz=moved(road_map.signals.stop_xyz)),
        city_elements=None,
    )


def _change_sides(own: Setting) -> Setting:
    if own.map is None:
        return own
    elements = replace(own.map.elements, flags=own.map.elements.flags.take(OTHER_SIDE, 1))
    lines = replace(own.map.lines, part=_OTHER_PART[own.map.lines.part])
    links = replace(own.map.links, kind=_OTHER_LINK[own.map.links.kind])
    return own._replace(map=replace(own.map, elements=elements, lines=lines, links=links))


def _points(xy: np.ndarray) -> np.ndarray:
    """View points as complex numbers, [rows, n, 2] -> [rows, n] or [rows, 2] -> [rows, 1], in the same memory."""
    points = xy.view(np.complex64 if xy.dtype == np.float32 else np.complex128)
    return points[..., 0] if xy.ndim > 2 else points
