"""A feature store as a PyTorch data set."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import Dataset

from data.augment import mirror, shift_time, warp
from data.collate import Sample, collate
from data.scene import Scene, select_agents
from data.store import Store
from data.vocabulary import HORIZONS, STEP_S
from utils.errors import UserError

_RESTING_M_S = 1.0


class SceneDataset(Dataset[Sample]):
    """Scenes and the agents to predict in them.

    With `aug`, each scene is drawn afresh:

    mirror_prob   the chance that it is mirrored
    time_shift    the range of steps by which its present moves, both ends included
    zoom          the standard deviation of the log of its scale
    bend          the most curvature, a metre, that is added to its roads
    resting_prob  the chance that an agent at rest stays a target: most are parked, and little is learnt from each
    thin_partial  keep a target only as often as it is seen, which costs less than weighting its loss
    """

    collate_fn = staticmethod(collate)

    def __init__(
        self,
        dir: str,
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
    ) -> None:
        self.store = store = Store(dir)
        horizon = HORIZONS[store.data_ver]
        if (obs_len or horizon.obs_len, pred_len or horizon.pred_len) != horizon:
            raise UserError(
                f"{store.folder} holds {store.data_ver} features ({horizon.obs_len} steps observed, "
                f"{horizon.pred_len} predicted), but the config is for {obs_len} and {pred_len}. Use an "
                f"{store.data_ver} config, or run preprocess.py on the other data set."
            )
        if mode != "test" and not store.labelled:
            raise UserError(
                f"{store.folder} has no labels: its scenes end at the present. Run eval.py with --mode test, or "
                "run preprocess.py on a split that has futures."
            )
        self.aug, self.agents = aug, agents
        self.mirror_prob, self.time_shift, self.resting_prob = mirror_prob, time_shift, resting_prob
        self.zoom, self.bend, self.thin_partial = zoom, bend, thin_partial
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
            return Sample(scene, select_agents(scene, self.agents))
        if random.random() < self.mirror_prob:
            scene = mirror(scene)
        scene = shift_time(scene, int(random.integers(self.time_shift[0], self.time_shift[1] + 1)))
        if self.zoom or self.bend:
            bend = self.bend * random.random() * np.exp(2j * np.pi * random.random())
            scene = warp(scene, np.exp(self.zoom * random.normal()), bend)
        targets = select_agents(scene, self.agents)
        past, future = np.split(scene.tracks.valid[targets], [scene.obs_len], 1)
        chance = future.mean(1) * np.minimum(2 * past.mean(1), 1) if self.thin_partial else future.any(1)
        keep = random.random(len(targets)) < chance * np.where(_has_moved(scene)[targets], 1, self.resting_prob)
        keep[0] = True
        return Sample(scene, targets[keep])

    def sizes(self) -> np.ndarray:
        """Tokens a scene, from which the sampler forms batches of similar cost."""
        return self.store.column("tokens")


def _has_moved(scene: Scene) -> np.ndarray:
    """Judged from observed steps alone: choosing targets by their futures would bias the probabilities."""
    valid, xy = scene.tracks.valid[:, : scene.obs_len], scene.tracks.xy
    first = valid.argmax(1)
    travelled = np.hypot(*(xy[:, scene.obs_len - 1] - xy[np.arange(len(xy)), first]).T)
    return travelled > _RESTING_M_S * np.maximum((scene.obs_len - 1 - first) * STEP_S, 1.5)
