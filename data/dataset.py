"""A feature store as a PyTorch data set: which scenes it gives, how they are augmented, and who is a target."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Dataset

from data.augment import Draws, add_noise, mirror, possible_shifts, shift_time, warp
from data.collate import Sample, Samples, collate
from data.convert import convert, retime
from data.past import centred, targets_of
from data.scene import Scene
from data.spec import Converted, Spec
from data.stack import Stack, cropped
from data.store import Store
from data.store.format import count_tokens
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
        draws = Draws([np.random.randint(2**31)], [0]) if self.aug else None
        return self.samples(self.store.read([index]), draws)[0]

    def samples(self, stack: Stack, draws: Draws | None = None) -> Samples:
        """Crop some of the store's scenes and choose their targets. With `draws` and `aug`, they are augmented too."""
        stack = centred(stack)
        if not self.aug or draws is None:
            stack = convert(stack, self.converted) if self.converted else cropped(stack, *self.spec.horizon)
            return Samples(stack, targets_of(stack, self.agents))
        stack = self._augment(stack, draws)
        return Samples(stack, self._draw_targets(stack, draws))

    def _augment(self, stack: Stack, draws: Draws) -> Stack:
        if (is_mirrored := draws.uniform() < self.mirror_prob).any():
            stack = mirror(stack, is_mirrored)
        shift = draws.integers(*self.time_shift)
        if self.converted:  # the shift is in the model's steps, and a finer source also offers those in between
            shift = np.ceil((shift - draws.uniform()) * self.converted.step_s / stack.spec.step_s).astype(int)
            stack = convert(stack, self.converted, possible_shifts(stack, shift))
        else:
            if self.retime_prob:
                chosen = draws.uniform() < self.retime_prob
                stack = retime(stack, chosen * (draws.uniform() - 0.5), np.exp(chosen * self.pace * draws.normal()))
            stack = cropped(shift_time(stack, shift), *self.spec.horizon)  # a shift can then uncover real steps
        if self.zoom or self.bend:
            bend = self.bend * draws.uniform() * np.exp(2j * np.pi * draws.uniform())
            stack = warp(stack, np.exp(self.zoom * draws.normal()), bend)
        if self.position_noise_m:
            chosen = draws.uniform() < self.position_noise_prob
            stack = add_noise(stack, chosen * self.position_noise_m * draws.uniform(), draws)
        return stack

    def _draw_targets(self, stack: Stack, draws: Draws) -> np.ndarray:
        """Return the rows of some of the targets, and of every focal agent."""
        rows, obs_len = targets_of(stack, self.agents), stack.spec.obs_len
        scene, place, valid = stack.agents.scene[rows], stack.agents.place[rows], stack.tracks.valid[rows]
        past, future = valid[:, :obs_len], valid[:, obs_len:]
        of_past, of_future = (part @ np.ones(part.shape[1], np.float32) / part.shape[1] for part in (past, future))
        chance = of_future * np.minimum(2 * of_past, 1) if self.thin_partial else of_future > 0
        chance = chance * np.where(_has_moved(stack, rows, past.argmax(1)), 1, self.resting_prob)
        if self.targets_a_scene:
            chance = chance * self.targets_a_scene / np.maximum(np.bincount(scene, chance), self.targets_a_scene)[scene]
        return rows[(draws.uniform(scene, place) < chance) | (place == 0)]

    def sizes(self) -> np.ndarray:
        """Return each scene's number of tokens, from which the sampler forms batches of similar cost."""
        return self.store.column("tokens")


def _has_moved(stack: Stack, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Whether some agents have moved since their `first` step. Choosing targets by their futures would add a bias."""
    now, xy = stack.spec.obs_len - 1, stack.tracks.xy
    travelled_m = np.hypot(*(xy[rows, now] - xy[rows, first]).T)
    watched_s = np.maximum((now - first) * stack.spec.step_s, _SHORTEST_WATCH_S)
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

    def read(self, indices: Iterable[int]) -> Stack:
        return Stack.of([self[index] for index in indices])

    def column(self, name: str) -> np.ndarray:
        """Return the `id`, `tokens` or `labelled` of every scene."""
        return np.array([count_tokens(scene) if name == "tokens" else getattr(scene, name) for scene in self.scenes])
