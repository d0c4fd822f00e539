"""Forecasts from other code."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch

from data.batch import Batch
from data.collate import batch_of
from data.scene import Scene
from data.scene_list import SceneList
from data.spec import Spec
from data.vocabulary import Horizon
from data.window import crop
from evaluation.forecast import Forecast
from evaluation.from_batch import split_scenes
from loader.loader import Loader
from loader.pipeline import Pipeline, require_finite, run_network
from utils.devices import choose_device, without_tf32
from utils.errors import UserError
from utils.moved import current_name
from utils.runtime import keep_freed_memory

if TYPE_CHECKING:
    from data.recordings.recording import Recording

_OUR_DATASET = "data.dataset:SceneDataset"
BATCH_SIZE = 16


class Predictor:
    """`Predictor.from_checkpoint("best.tar").predict(Scene.from_path("2645.csv"))`

    With the `loader` that built the network, it knows the model's data set, and makes batches as training did.
    """

    def __init__(
        self, net: Any, horizon: Horizon, device: torch.device | str = "cpu", loader: Loader | None = None
    ) -> None:
        self.net, self.horizon = net.eval(), horizon
        self.spec: Spec | None = loader.spec if loader else None
        self._whole_map = loader.reads_whole_map if loader else getattr(net, "whole_map", False)
        has_own_dataset = loader is not None and current_name(str(loader.config["dataset"]["dataset"])) != _OUR_DATASET
        self._loader = loader if has_own_dataset else None
        self._pipeline = Pipeline(net, torch.device(device))

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        device: torch.device | str | None = None,
        adv_cfg_path: str | None = None,
        shipped_only: bool = False,
        num_modes: int | None = None,
    ) -> "Predictor":
        """Ours, or one that the code of SIMPL, QCNet, EMP or HiVT wrote. By default it runs on CUDA, if there is any.

        `shipped_only` refuses a checkpoint that names any class but Lanecast's. Use it for a downloaded file.
        `num_modes` asks for another K than training had, which Routecast can give.
        """
        changes = [] if num_modes is None else [f"net.g_num_modes={num_modes}"]
        args = Namespace(adv_cfg_path=adv_cfg_path, shipped_only=shipped_only, set=changes)
        loader = Loader(args, device or choose_device(None), verbose=False)
        loader.set_resume(path)
        return cls(loader.get_model(), loader.spec.horizon, loader.device, loader)

    @overload
    def predict(self, scene: Scene, agents: str = ...) -> Forecast: ...

    @overload
    def predict(self, scene: Iterable[Scene], agents: str = ..., batch_size: int = ...) -> list[Forecast]: ...

    def predict(
        self, scene: Scene | Iterable[Scene], agents: str = "all", batch_size: int = BATCH_SIZE
    ) -> Forecast | list[Forecast]:
        """In the city frame, the focal agent first. `agents` is `focal`, `scored`, `complete` or `all`.

        Many scenes, such as a list or a whole `Store`, give a list in their order, and are read a batch at a time.
        """
        if isinstance(scene, Scene):
            return self.predict_batch([scene], agents)[0]
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}. It must be at least 1.")
        forecasts: list[Forecast] = []
        waiting = iter(scene)
        while scenes := list(itertools.islice(waiting, batch_size)):
            forecasts += self.predict_batch(scenes, agents)
        return forecasts

    __call__ = predict

    def predict_along(
        self, recording: "Recording", agents: str = "all", stride: int = 1
    ) -> Iterator[tuple[Scene, Forecast]]:
        """A scene and its forecast at every `stride` steps of the model's rate, from the recording's start to its end.

        The map is prepared once, and no forecast reads a later row. A step at which nobody is seen gives nothing.
        """
        if self.spec is None:
            raise UserError("this Predictor does not know its model's rate. Make it with Predictor.from_checkpoint.")
        if stride < 1:
            raise UserError(f"stride is {stride}. It must be at least 1.")
        keep_freed_memory()
        windows = recording.windows(self.spec)
        scenes = (windows.scene(now) for now in range(0, len(windows), stride) if windows.has_agents(now))
        predict = torch.inference_mode()(self.predict)
        return ((scene, predict(scene, agents)) for scene in scenes)

    @torch.no_grad()
    def predict_batch(self, scenes: Sequence[Scene], agents: str = "all") -> list[Forecast]:
        """All in one batch."""
        if not scenes:
            return []
        return split_scenes(require_finite(self._pipeline(self._batch(scenes, agents))))

    @torch.no_grad()
    def log_likelihood(self, scene: Scene, xy: np.ndarray, agents: str = "all") -> np.ndarray:
        """How likely each agent is to take each of some paths: [agents, paths, steps, 2] -> [agents, paths].

        `xy` is laid out as in the forecast for the same `agents`. A path may end early, with NaN from there on.
        """
        if not hasattr(self.net, "log_likelihood"):
            raise UserError(f"{type(self.net).__name__} gives no likelihood of a path. Routecast does.")
        batch = self._batch([scene], agents)
        expected = (len(batch.targets), self.horizon.pred_len, 2)
        shape = np.shape(xy)
        if len(shape) != 4 or (shape[0], *shape[2:]) != expected or not shape[1]:
            raise UserError(
                f"the paths for scene {scene.id} have the shape {list(shape)}. With agents={agents!r} it must be "
                f"[{expected[0]}, paths, {expected[1]}, 2]."
            )
        device = self.net.device
        paths = torch.tensor(xy - scene.origin, dtype=torch.float32, device=device)
        valid = paths.isfinite().all(3).cummin(2).values
        paths = torch.where(valid[..., None], paths, 0.0)
        with without_tf32():
            out = run_network(self.net, batch, device, "fp32")
            columns = [self.net.log_likelihood(out, paths[:, path], valid[:, path]) for path in range(shape[1])]
        return torch.stack(columns, 1).double().cpu().numpy()

    def _batch(self, scenes: Sequence[Scene], agents: str) -> Batch:
        scene_list = SceneList([self._fitted(scene) for scene in scenes])
        if self._whole_map:
            scene_list.read_whole_map()
        batch = self._batch_as_in_training(scene_list, agents)
        return batch_of([scene_list[i] for i in range(len(scenes))], agents) if batch is None else batch

    def _fitted(self, scene: Scene) -> Scene:
        if not isinstance(scene, Scene):
            raise UserError(f"a Predictor takes scenes, not a {type(scene).__name__}. Scene.from_path reads a file.")
        if not (scene.spec.serves(self.spec) if self.spec else scene.spec.horizon == self.horizon):
            model = self.spec or f"{self.horizon.obs_len} steps observed and {self.horizon.pred_len} predicted"
            raise UserError(
                f"scene {scene.id} is of {scene.spec}, but the model is for {model}. Use a checkpoint of that data set."
            )
        return crop(scene, *self.horizon)

    def _batch_as_in_training(self, scenes: SceneList, agents: str) -> Batch | None:
        """From the config's own data set class, so that the batch has whatever fields the user added to it.

        None if a plain batch is to be used.
        """
        if self._loader is None:
            return None
        try:
            dataset = self._loader.get_scenes(scenes, agents)
            batch = dataset.collate_fn([dataset[i] for i in range(len(scenes))])
            if isinstance(batch, Batch) and list(batch.ids) == scenes.column("id").tolist():
                return batch
            fault = "it did not give a Batch of them"
        except Exception as error:  # it is the user's class, which may need its folder, or not be here at all
            fault = f"{type(error).__name__}: {error}"
        name = self._loader.config["dataset"]["dataset"]
        warnings.warn(f"{name} cannot take scenes in memory ({fault}), so the network gets a plain Batch", stacklevel=3)
        return None
