"""A feature store as a PyTorch data set, and its augmentation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from data.collate import Sample, collate
from data.convert import convert, draw_shift, retime
from data.past import centred, targets_of
from data.road_map import Link, Part, RoadMap
from data.scene import Lanes, Scene, Tracks, crop, window
from data.spec import Converted, Spec
from data.store import Store
from data.store.format import count_tokens
from data.vocabulary import OTHER_SIDE, other_side
from utils.errors import UserError
from utils.settings import Count, NotNegative, Probability, Settings, Steps

WAYS_TO_FIT = (
    "Use a config for these features, or set eval.data_ver, g_obs_len, g_pred_len and g_step_s to match. To train on "
    "them at the config's steps, add --mix_weights 1."
)
_RESTING_M_S = 1.0
_SHORTEST_WATCH_S = 1.5  # a briefer one counts as this long, so that a little noise is not taken for speed


@dataclass(frozen=True)
class DatasetSettings(Settings):
    """The keys of the `dataset` section. All but `whole_map` act only with `aug`."""

    section = "dataset"

    mirror_prob: Probability = 0.3  # the chance that a scene is mirrored
    time_shift: tuple[Steps, Steps] = (0, 0)  # the range by which its present moves, both ends included
    retime_prob: Probability = 0.0  # the chance that its present moves by up to half a step, unless it is mixed in
    pace: NotNegative = 0.0  # the standard deviation of the log of the speed at which it is then played
    resting_prob: Probability = 1.0  # the chance that an agent at rest stays a target: little is learnt from each
    zoom: NotNegative = 0.0  # the standard deviation of the log of its scale
    bend: NotNegative = 0.0  # the most curvature, a metre, that is added to its roads
    thin_partial: bool = False  # keep a target only as often as it is seen, which costs less than weighting its loss
    targets_a_scene: Count = 0  # if not 0, a crowded scene keeps about this many targets, drawn at random
    position_noise_m: NotNegative = 0.0  # the highest standard deviation of the noise that is added to its positions,
    position_noise_prob: Probability = 0.2  # and the chance that any is
    whole_map: bool = False  # put the whole map, and the source's own details, in the batch

    def __post_init__(self) -> None:
        if self.time_shift[0] > self.time_shift[1]:
            raise UserError(f"dataset.time_shift is {list(self.time_shift)}. Give the lower end first.")


class SceneDataset(Dataset[Sample]):
    """Scenes and the agents to predict in them. `DatasetSettings` explains the arguments after `agents`.

    `dir` is a split's folder; from a `Predictor` it is a `SceneList`. `obs_len` and `pred_len` may be shorter than the
    store's.
    """

    settings_type = DatasetSettings
    collate_fn = staticmethod(collate)
    converted: Converted | None = None  # the steps at which its scenes are read, if they are not its own

    def __init__(
        self,
        dir: str | SceneList,
        mode: str = "train",
        obs_len: int | None = None,
        pred_len: int | None = None,
        verbose: bool = False,
        aug: bool = False,
        agents: str = "all",
        mirror_prob: float = 0.3,
        time_shift: Sequence[int] = (0, 0),
        resting_prob: float = 1.0,
        zoom: float = 0.0,
        bend: float = 0.0,
        thin_partial: bool = False,
        whole_map: bool = False,
        position_noise_m: float = 0.0,
        position_noise_prob: float = 0.2,
        targets_a_scene: int = 0,
        retime_prob: float = 0.0,
        pace: float = 0.0,
    ) -> None:
        DatasetSettings.read(locals())  # which refuses a wrong type or range
        store = dir if isinstance(dir, SceneList) else Store(dir)
        self.store: Store | SceneList = store
        try:
            self.spec = store.spec.cropped(obs_len or store.spec.obs_len, pred_len or store.spec.pred_len)
        except UserError as error:
            raise UserError(f"{store.folder} holds {store.data_ver} features: {error} {WAYS_TO_FIT}") from None
        if mode != "test" and not store.labelled:
            raise UserError(
                f"{store.folder} has no labels: its scenes end at the present. Run eval.py with --mode test, or "
                "run preprocess.py on a split that has futures."
            )
        if aug and (time_shift[0] >= store.spec.steps or time_shift[1] <= -store.spec.obs_len):
            raise UserError(f"dataset.time_shift is {list(time_shift)}, which lies wholly outside {store.spec}.")
        self.aug, self.agents = aug, agents
        self.mirror_prob, self.time_shift, self.resting_prob = mirror_prob, time_shift, resting_prob
        self.zoom, self.bend, self.thin_partial = zoom, bend, thin_partial
        self.position_noise_m, self.position_noise_prob = position_noise_m, position_noise_prob
        self.targets_a_scene, self.retime_prob, self.pace = targets_a_scene, retime_prob, pace
        if whole_map:
            store.read_whole_map()
        if verbose:
            skipped = f"; {len(store.skipped)} broken ones were skipped" if store.skipped else ""
            print(f"{store.folder}: {len(store)} {store.data_ver} scenes{skipped}")

    def convert_for(self, model: Spec) -> None:
        """From now on, read the scenes at the steps of a model that was made for another data set."""
        self.converted = self.store.spec.converted_for(model)
        self.spec = self.converted.source

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(self.store[index], np.random.default_rng(np.random.randint(2**31)) if self.aug else None)

    def sample(self, scene: Scene, random: np.random.Generator | None) -> Sample:
        """Crop one of the store's scenes and choose its targets. With `random` it is also augmented, if `aug` is on."""
        scene = centred(scene)
        if not self.aug or random is None:
            scene = convert(scene, self.converted) if self.converted else crop(scene, *self.spec.horizon)
            return Sample(scene, targets_of(scene, self.agents))
        scene = self._augment(scene, random)
        return Sample(scene, self._draw_targets(scene, random))

    def _augment(self, scene: Scene, random: np.random.Generator) -> Scene:
        if random.random() < self.mirror_prob:
            scene = mirror(scene)
        shift = int(random.integers(self.time_shift[0], self.time_shift[1] + 1))
        if self.converted:
            shift = draw_shift(self.converted, shift, random)
            scene = convert(scene, self.converted, shift if _sees_focal(scene, shift) else 0)
        else:
            if self.retime_prob and random.random() < self.retime_prob:
                scene = retime(scene, random.random() - 0.5, np.exp(self.pace * random.normal()))
            scene = crop(shift_time(scene, shift), *self.spec.horizon)  # a shift can then uncover real steps
        if self.zoom or self.bend:
            bend = self.bend * random.random() * np.exp(2j * np.pi * random.random())
            scene = warp(scene, np.exp(self.zoom * random.normal()), bend)
        if self.position_noise_m and random.random() < self.position_noise_prob:
            scene = add_noise(scene, self.position_noise_m * random.random(), random)
        return scene

    def _draw_targets(self, scene: Scene, random: np.random.Generator) -> np.ndarray:
        targets = targets_of(scene, self.agents)
        valid = scene.tracks.valid[targets]
        past, future = valid[:, : scene.obs_len], valid[:, scene.obs_len :]
        chance = future.mean(1) * np.minimum(2 * past.mean(1), 1) if self.thin_partial else future.any(1)
        chance = chance * np.where(_has_moved(scene)[targets], 1, self.resting_prob)
        if self.targets_a_scene:
            chance = chance * self.targets_a_scene / max(chance.sum(), self.targets_a_scene)
        keep = random.random(len(targets)) < chance
        keep[0] = True  # the focal agent
        return targets[keep]

    def sizes(self) -> np.ndarray:
        """Return each scene's number of tokens, from which the sampler forms batches of similar cost."""
        return self.store.column("tokens")


def _has_moved(scene: Scene) -> np.ndarray:
    """Whether each agent has moved in its observed steps. Choosing targets by their futures would add a bias."""
    now, xy = scene.obs_len - 1, scene.tracks.xy
    first = scene.tracks.valid[:, : scene.obs_len].argmax(1)
    travelled_m = np.hypot(*(xy[:, now] - xy[np.arange(len(xy)), first]).T)
    watched_s = np.maximum((now - first) * scene.spec.step_s, _SHORTEST_WATCH_S)
    return travelled_m > _RESTING_M_S * watched_s


class SceneList:
    """Scenes of one data set in memory, at least one, which offer what a `SceneDataset` reads of a `Store`."""

    folder = "the list of scenes"
    skipped: Sequence[str] = ()

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.scenes = scenes
        self.spec = scenes[0].spec
        self.data_ver = self.spec.name
        self.labelled = sum(scene.labelled for scene in scenes)
        self.whole_map = False

    def read_whole_map(self) -> None:
        if lacking := [scene.id for scene in self.scenes if scene.map is None]:
            raise UserError(
                f"the model reads the whole map, which scene {lacking[0]} lacks. Take the scene from its raw files, "
                "or from Store(folder, whole_map=True)."
            )
        self.whole_map = True

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Scene:
        return self.scenes[index] if self.whole_map else self.scenes[index].without_map()

    def column(self, name: str) -> np.ndarray:
        """Return the `id`, `tokens` or `labelled` of every scene."""
        return np.array([count_tokens(scene) if name == "tokens" else getattr(scene, name) for scene in self.scenes])


# --- Changes to a scene that leave it a plausible one. The lanes and the whole map move with the tracks ---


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
    """Move the present `steps` later, or earlier if negative. The steps that this uncovers are not valid."""
    return window(scene, steps, scene.spec) if steps and _sees_focal(scene, steps) else scene


def _sees_focal(scene: Scene, shift: int) -> bool:
    return bool(scene.tracks.valid[0, max(shift, 0) : max(scene.obs_len + shift, 0)].any())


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
    """Return the scene with these parts, and with its polygons moved. Its lanes are then no longer its city's."""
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
    """View points as complex numbers, [..., 2] -> [..., 1], in the same precision and without a copy."""
    return np.ascontiguousarray(xy).view(np.complex64 if xy.dtype == np.float32 else np.complex128)
