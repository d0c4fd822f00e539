"""Scenes in memory, in place of a store. With it, the data set that fed a model in training also feeds a Predictor."""

from collections.abc import Sequence

import numpy as np

from data.scene import Scene
from data.store.record import count_tokens
from utils.errors import UserError


class SceneList:
    """It offers what a `SceneDataset` reads of a `Store`. The scenes are of one data set, and there is at least one."""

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
        """`id`, `tokens` or `labelled`, for every scene."""
        return np.array([count_tokens(scene) if name == "tokens" else getattr(scene, name) for scene in self.scenes])
