"""A feature store as a PyTorch data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Dataset

from data.augment import add_noise, mirror, shift_time, warp
from data.collate import Sample, collate
from data.scene import Scene, select_agents
from data.scene_list import SceneList
from data.store import Store
from data.window import crop
from utils.errors import UserError
from utils.settings import Count, NotNegative, Probability, Settings, Steps

_RESTING_M_S = 1.0
_SHORTEST_SIGHTING_S = 1.5  # a briefer one counts as this long, so that a little noise is not taken for speed


@dataclass(frozen=True)
class DatasetSettings(Settings):
    """All but `whole_map` act only with `aug`, which draws each scene afresh."""

    section = "dataset"

    mirror_prob: Probability = 0.3  # the chance that a scene is mirrored
    time_shift: tuple[Steps, Steps] = (0, 0)  # the range by which its present moves, both ends included
    resting_prob: Probability = 1.0  # the chance that an agent at rest stays a target: little is learnt from each
    zoom: NotNegative = 0.0  # the standard deviation of the log of its scale
    bend: NotNegative = 0.0  # the most curvature, a metre, that is added to its roads
    thin_partial: bool = False  # keep a target only as often as it is seen, which costs less than weighting its loss
    targets_a_scene: Count = 0  # if not 0, a crowded scene keeps about so many targets, drawn at random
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
    ) -> None:
        DatasetSettings.read(locals())  # which refuses a wrong type or range
        store = dir if isinstance(dir, SceneList) else Store(dir)
        self.store: Store | SceneList = store
        try:
            self.spec = store.spec.cropped(obs_len or store.spec.obs_len, pred_len or store.spec.pred_len)
        except UserError as error:
            raise UserError(
                f"{store.folder} holds {store.data_ver} features: {error} Lower g_obs_len or g_pred_len, use a config "
                f"for {store.data_ver}, or run preprocess.py on the other data set."
            ) from None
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
        self.targets_a_scene = targets_a_scene
        if whole_map:
            store.read_whole_map()
        if verbose:
            skipped = f"; {len(store.skipped)} broken ones were skipped" if store.skipped else ""
            print(f"{store.folder}: {len(store)} {store.data_ver} scenes{skipped}")

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(index, np.random.default_rng(np.random.randint(2**31)) if self.aug else None)

    def sample(self, index: int, random: np.random.Generator | None) -> Sample:
        """Like indexing, but drawing from `random` and never from a global generator."""
        scene = self.store[index]
        if not self.aug or random is None:
            scene = crop(scene, self.spec.obs_len, self.spec.pred_len)
            return Sample(scene, select_agents(scene, self.agents))
        scene = self._augment(scene, random)
        return Sample(scene, self._draw_targets(scene, random))

    def _augment(self, scene: Scene, random: np.random.Generator) -> Scene:
        if random.random() < self.mirror_prob:
            scene = mirror(scene)
        scene = shift_time(scene, int(random.integers(self.time_shift[0], self.time_shift[1] + 1)))
        scene = crop(scene, self.spec.obs_len, self.spec.pred_len)  # after the shift, which can then uncover real steps
        if self.zoom or self.bend:
            bend = self.bend * random.random() * np.exp(2j * np.pi * random.random())
            scene = warp(scene, np.exp(self.zoom * random.normal()), bend)
        if self.position_noise_m and random.random() < self.position_noise_prob:
            scene = add_noise(scene, self.position_noise_m * random.random(), random)
        return scene

    def _draw_targets(self, scene: Scene, random: np.random.Generator) -> np.ndarray:
        targets = select_agents(scene, self.agents)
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
        """Tokens a scene, from which the sampler forms batches of similar cost."""
        return self.store.column("tokens")


def _has_moved(scene: Scene) -> np.ndarray:
    """Judged from observed steps alone: choosing targets by their futures would bias the probabilities."""
    now, xy = scene.obs_len - 1, scene.tracks.xy
    first = scene.tracks.valid[:, : scene.obs_len].argmax(1)
    travelled_m = np.hypot(*(xy[:, now] - xy[np.arange(len(xy)), first]).T)
    watched_s = np.maximum((now - first) * scene.spec.step_s, _SHORTEST_SIGHTING_S)
    return travelled_m > _RESTING_M_S * watched_s
