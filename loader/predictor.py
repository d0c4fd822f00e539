"""Forecasts from other code."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from data.collate import Sample, collate
from data.scene import Scene, select_agents
from data.vocabulary import HORIZONS, Horizon
from evaluation.forecast import Forecast
from loader.loader import Loader
from loader.pipeline import Pipeline, require_finite, split_scenes
from utils.distributed import choose_device
from utils.errors import UserError


class Predictor:
    """`Predictor.from_checkpoint("best.tar").predict(Scene.from_path("2645.csv"))`"""

    def __init__(self, net: Any, horizon: Horizon, device: torch.device | str = "cpu") -> None:
        self.net, self.horizon = net.eval(), horizon
        self._pipeline = Pipeline(net, torch.device(device))

    @classmethod
    def from_checkpoint(
        cls, path: str | Path, device: torch.device | str | None = None, adv_cfg_path: str | None = None
    ) -> "Predictor":
        """A checkpoint in SIMPL's format needs `adv_cfg_path`. The default device is CUDA where there is one."""
        loader = Loader(Namespace(adv_cfg_path=adv_cfg_path), device or choose_device(None), verbose=False)
        loader.set_resume(path)
        cfg = loader.config["net"]
        return cls(loader.get_model(), Horizon(cfg["g_obs_len"], cfg["g_pred_len"]), loader.device)

    def predict(self, scene: Scene, agents: str = "all") -> Forecast:
        """In the city frame, the focal agent first. `agents` is `focal`, `scored` or `all`."""
        return self.predict_batch([scene], agents)[0]

    __call__ = predict

    @torch.no_grad()
    def predict_batch(self, scenes: Sequence[Scene], agents: str = "all") -> list[Forecast]:
        for scene in scenes:
            if HORIZONS[scene.data_ver] != self.horizon:
                raise UserError(
                    f"scene {scene.id} has data_ver {scene.data_ver!r}, but the model observes {self.horizon.obs_len} "
                    f"steps and predicts {self.horizon.pred_len}. Use a checkpoint of that data set."
                )
        samples = [Sample(scene, select_agents(scene, agents)) for scene in scenes]
        return split_scenes(require_finite(self._pipeline(collate(samples)))) if samples else []
