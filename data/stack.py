"""Several scenes in one set of arrays, the form in which they are read and augmented, and how to cut their steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from data.road_map import RoadMap
from data.scene import DETAILS, SERIES, Lanes, Scene, Tracks
from data.spec import Spec
from data.vocabulary import Role


class Runs:
    """Says whose each row is, in arrays that hold one scene's rows after another's."""

    def __init__(self, counts: Iterable[int]) -> None:
        self.counts = np.fromiter(counts, np.int64)  # [scenes]
        self.first = self.counts.cumsum() - self.counts  # [scenes]: each one's first row
        self.slices = list(map(slice, self.first.tolist(), (self.first + self.counts).tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self.counts.tolist(),)

    @cached_property
    def scene(self) -> np.ndarray:
        """The scene of each row."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def place(self) -> np.ndarray:
        """Each row's place in its scene."""
        return np.arange(len(self.scene)) - self.first[self.scene]

    def joined(self, arrays: Sequence[np.ndarray | None]) -> Any:
        """Join the scenes' arrays, with zeros or empty texts for None. If all are None, so is the result."""
        if (example := next((array for array in arrays if array is not None), None)) is None:
            return None
        fill, shape = "" if example.dtype.kind in "OU" else 0, example.shape[1:]
        given = zip(arrays, self.counts.tolist(), strict=True)
        parts = [np.full((count, *shape), fill, example.dtype) if one is None else one for one, count in given]
        return np.ascontiguousarray(np.concatenate(parts))

    def padded(self, values: np.ndarray, fill: int = 0) -> np.ndarray:
        """Pad rows: [rows, ...] -> [scenes, most rows, ...]. There is always a row, so that no reduction is empty."""
        most = max(1, self.counts.max())
        result = _filled((len(self.counts) * most, *values.shape[1:]), fill, values.dtype)
        result[self.scene * most + self.place] = values
        return result.reshape(len(self.counts), most, *values.shape[1:])


def _filled(shape: tuple[int, ...], fill: float, dtype: np.dtype) -> np.ndarray:
    return np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)  # the second is twice as fast


class Setting(NamedTuple):
    """What a stack keeps of each scene apart. `Scene` and `Lanes` explain the fields."""

    id: str
    city: str
    core_pieces: int
    links: np.ndarray
    polygon_sizes: Sequence[int]  # in points: the drivable areas, and then the crossings
    areas: int  # how many of the polygons are drivable areas
    city_pieces: np.ndarray | None
    map: RoadMap | None = None


@dataclass(frozen=True)
class Stack(Sequence[Scene]):
    """Scenes with the same steps, whose tracks, lane pieces and polygons' points lie end to end."""

    spec: Spec
    settings: list[Setting]
    origin: np.ndarray  # [scenes, 2]
    agents: Runs
    tracks: Tracks
    pieces: Runs
    lanes: Lanes  # without links or core, which are in the settings
    points: Runs
    polygon_xy: np.ndarray  # [points, 2]
    timestamps_s: np.ndarray | None = None  # [scenes, steps]

    @staticmethod
    def of(scenes: Sequence[Scene]) -> Stack:
        """Stack copies of scenes. A field that only some of them have is zero in the others."""
        agents, settings = Runs(len(scene.tracks.ids) for scene in scenes), [_setting_of(scene) for scene in scenes]
        tracks = {one.name: agents.joined([getattr(s.tracks, one.name) for s in scenes]) for one in fields(Tracks)}
        polygons = [polygon for scene in scenes for polygon in scene.drivable + scene.crossings]
        return Stack(
            *(scenes[0].spec, settings, np.array([scene.origin for scene in scenes]), agents, Tracks(**tracks)),
            *joined_lanes([scene.lanes for scene in scenes]),
            Runs(sum(own.polygon_sizes) for own in settings),
            np.ascontiguousarray(np.concatenate([np.zeros((0, 2), np.float32), *polygons])),
            joined_times([scene.timestamps_s for scene in scenes], scenes[0].spec),
        )

    def __len__(self) -> int:
        return len(self.settings)

    def __getitem__(self, place: int) -> Scene:  # type: ignore[override]
        """Return one scene. Its arrays are views of the stack's."""
        own, lanes, pieces = self.settings[place], self.lanes, self.pieces.slices[place]
        ends = itertools.accumulate(own.polygon_sizes, initial=self.points.slices[place].start)
        polygons = [self.polygon_xy[start:stop] for start, stop in itertools.pairwise(ends)]
        signal, element = (None if values is None else values[pieces] for values in (lanes.signal, lanes.element))
        return Scene(
            *(own.id, self.spec.name, own.city, self.origin[place], self.tracks.take(self.agents.slices[place])),
            Lanes(lanes.xy[pieces], lanes.flags[pieces], own.links, own.core_pieces, signal, element),
            *(polygons[: own.areas], polygons[own.areas :], own.city_pieces, self.spec, own.map),
            None if self.timestamps_s is None else self.timestamps_s[place],
        )

    @property
    def has_maps(self) -> bool:
        return all(own.map is not None for own in self.settings)

    def with_tracks(self, **values: Any) -> Stack:
        return replace(self, tracks=replace(self.tracks, **values))

    def without_map(self) -> Stack:
        """Drop the whole maps and the details that come with them. The lane pieces and the polygons stay."""
        if all(own.map is None for own in self.settings):
            return self
        settings, lanes = [own._replace(map=None) for own in self.settings], replace(self.lanes, element=None)
        return replace(self.with_tracks(**dict.fromkeys(DETAILS)), settings=settings, lanes=lanes, timestamps_s=None)


def _setting_of(scene: Scene) -> Setting:
    lanes, sizes = scene.lanes, [len(polygon) for polygon in scene.drivable + scene.crossings]
    return Setting(
        scene.id, scene.city, lanes.core, lanes.links, sizes, len(scene.drivable), scene.city_pieces, scene.map
    )


def joined_lanes(lanes: Sequence[Lanes]) -> tuple[Runs, Lanes]:
    pieces = Runs(len(one.xy) for one in lanes)
    xy, flags, signal = (pieces.joined([getattr(one, name) for one in lanes]) for name in ("xy", "flags", "signal"))
    has_elements = all(one.element is not None and len(one.element) == len(one.xy) for one in lanes)
    element = pieces.joined([one.element for one in lanes]) if has_elements else None
    return pieces, Lanes(xy, flags, lanes[0].links[:0], 0, signal, element)


def joined_times(timestamps_s: Sequence[np.ndarray | None], spec: Spec) -> np.ndarray | None:
    if all(one is None for one in timestamps_s):
        return None
    return np.array([np.full(spec.steps, np.nan) if one is None else one for one in timestamps_s])


# --- Choosing which of the scenes' steps a model sees ---


Steps = slice | np.ndarray


def window(stack: Stack, first: int, spec: Spec, known_steps: int | None = None) -> Stack:
    """Cut `spec.steps` steps from step `first` on. Any outside the scenes or their first `known_steps` is not valid."""
    start = min(max(-first, 0), spec.steps)
    stop = max(min((known_steps or stack.spec.steps) - first, spec.steps), start)
    return with_steps(stack, spec, [slice(start, stop)] * len(stack), [slice(start + first, stop + first)] * len(stack))


def with_steps(stack: Stack, spec: Spec, new: Sequence[Steps], old: Sequence[Steps]) -> Stack:
    """Return scenes of `spec`, each of whose `new` steps are its `old` ones. Its other steps are not valid."""

    def moved(values: np.ndarray, rows: Iterable[tuple[int, slice]], fill: float = 0) -> np.ndarray:
        """Move the steps of each scene's rows: [rows, old steps, ...] -> [rows, new steps, ...]."""
        result = _filled((len(values), spec.steps, *values.shape[2:]), fill, values.dtype)
        for scene, own in rows:
            result[own, new[scene]] = values[own, old[scene]]
        return result

    settings, lanes, times_s = list(stack.settings), stack.lanes, stack.timestamps_s
    for scene, own in enumerate(settings):
        if own.map is not None and len(own.map.signals.state):
            signals = replace(own.map.signals, state=moved(own.map.signals.state, [(scene, slice(None))]))
            settings[scene] = own._replace(map=replace(own.map, signals=signals))
    if lanes.signal is not None:
        lanes = replace(lanes, signal=moved(lanes.signal, enumerate(stack.pieces.slices)))
    if times_s is not None:
        times_s = moved(times_s, enumerate(Runs([1] * len(stack)).slices), np.nan)
    series = {name: values for name in SERIES if (values := getattr(stack.tracks, name)) is not None}
    stack = stack.with_tracks(**{name: moved(one, enumerate(stack.agents.slices)) for name, one in series.items()})
    return replace(stack, spec=spec, settings=settings, lanes=lanes, timestamps_s=times_s)


def cropped(stack: Stack, obs_len: int, pred_len: int) -> Stack:
    """Shorten the history or the horizon around the same present. Agents unseen in that history go, unless scored."""
    if (obs_len, pred_len) == stack.spec.horizon:
        return stack
    return without_unseen(window(stack, stack.spec.obs_len - obs_len, stack.spec.cropped(obs_len, pred_len)))


def crop(scene: Scene, obs_len: int, pred_len: int) -> Scene:
    """Do what `cropped` does, to one scene."""
    return scene if (obs_len, pred_len) == scene.spec.horizon else cropped(Stack.of([scene]), obs_len, pred_len)[0]


def without_unseen(stack: Stack) -> Stack:
    """Drop the agents that are seen at no observed step, unless they are scored."""
    kept = stack.tracks.valid[:, : stack.spec.obs_len].any(1) | (stack.tracks.role <= Role.SCORED.value)
    agents = Runs(np.bincount(stack.agents.scene[kept], minlength=len(stack)))
    return replace(stack, agents=agents, tracks=stack.tracks.take(np.flatnonzero(kept)))
