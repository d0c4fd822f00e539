"""Running a trained network: `Predictor` takes scenes, and `Pipeline` takes a batch."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import nn

from data.batch import Batch, blank_future
from data.collate import batch_of
from data.convert import convert
from data.dataset import SceneDataset, SceneList
from data.past import without_future
from data.scene import Scene, select_agents
from data.spec import Spec
from data.stack import Stack, crop
from data.vocabulary import Horizon, Sketch
from evaluation.forecast import Forecast, Rows, split_scenes, target_rows
from loader.loader import Loader
from models.base import makes_forecasts, with_future
from utils.devices import choose_device, chosen_kernels
from utils.errors import UserError, nearest
from utils.tensors import to_device

if TYPE_CHECKING:
    from data.recordings import Recording

BATCH_SIZE = 16
Agents = str | Sequence[object]  # `focal`, `scored`, `complete` or `all`, or a list of track ids


class Predictor:
    """Forecasts scenes: `Predictor.from_checkpoint("best.tar").predict(Scene.from_path("2645.csv"))`.

    With the `loader` that built the network, it knows the model's data set, and makes batches as training did.
    """

    def __init__(
        self, net: Any, horizon: Horizon, device: torch.device | str = "cpu", loader: Loader | None = None
    ) -> None:
        if not makes_forecasts(net):
            raise UserError(f"{type(net).__name__} forecasts nothing. Fine-tune from it, with --partial_weights.")
        self.net, self.horizon = net.eval(), horizon
        self.spec: Spec | None = loader.spec if loader else None
        self._whole_map = loader.reads_whole_map if loader else getattr(net, "whole_map", False)
        self._loader = loader if loader and _changes_batches(loader.config.named_class("dataset")) else None
        self._pipeline = Pipeline(net, torch.device(device))

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        device: torch.device | str | None = None,
        adv_cfg_path: str | None = None,
        shipped_only: bool = False,
        num_modes: int | None = None,
        trust_code: bool = False,
    ) -> "Predictor":
        """Load a checkpoint of ours, SIMPL's, QCNet's, EMP's or HiVT's, by default onto a GPU if there is one.

        It may name Lanecast's classes, and those that you have named before. `trust_code` lets it import any, and
        `shipped_only` none but Lanecast's.
        `num_modes` asks for another K than training had, which Routecast can give.
        """
        changes = [] if num_modes is None else [f"net.g_num_modes={num_modes}"]
        args = Namespace(adv_cfg_path=adv_cfg_path, shipped_only=shipped_only, trust_code=trust_code, set=changes)
        loader = Loader(args, device or choose_device(None), verbose=False)
        loader.set_resume(path)
        return cls(loader.get_model(), loader.spec.horizon, loader.device, loader)

    @overload
    def predict(self, scene: Scene, agents: Agents = ...) -> Forecast: ...

    @overload
    def predict(self, scene: Iterable[Scene], agents: Agents = ..., batch_size: int = ...) -> list[Forecast]: ...

    def predict(
        self, scene: Scene | Iterable[Scene], agents: Agents = "all", batch_size: int = BATCH_SIZE
    ) -> Forecast | list[Forecast]:
        """Forecast the `focal`, `scored`, `complete` or `all` agents, in the city frame, the focal one first.

        A list of track ids gives those agents, in its order.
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
        """Yield a scene and its forecast at every `stride` steps of the model's rate, along a recording.

        The map is prepared once, and no forecast reads a later row. A step at which nobody is seen gives nothing.
        """
        if self.spec is None:
            raise UserError("this Predictor does not know its model's rate. Make it with Predictor.from_checkpoint.")
        if stride < 1:
            raise UserError(f"stride is {stride}. It must be at least 1.")
        windows = recording.windows(self.spec)
        scenes = (windows.scene(now) for now in range(0, len(windows), stride) if windows.has_agents(now))
        predict = torch.inference_mode()(self.predict)
        return ((scene, predict(scene, agents)) for scene in scenes)

    @torch.no_grad()
    def predict_batch(self, scenes: Sequence[Scene], agents: Agents = "all") -> list[Forecast]:
        """Forecast scenes in one batch, or in one for each run of scenes of one data set."""
        forecasts = []
        for _, alike in itertools.groupby(map(_require_scene, scenes), lambda scene: scene.spec):
            cropped, pasts = zip(*map(self._fitted, alike), strict=True)
            found = split_scenes(require_finite(self._pipeline(self._batch(pasts, agents))))
            keep = Forecast.offered if isinstance(agents, str) else Forecast.take
            forecasts += [keep(one, _wanted(scene, agents)) for one, scene in zip(found, cropped, strict=True)]
        return forecasts

    @torch.no_grad()
    def log_likelihood(self, scene: Scene, xy: np.ndarray, agents: Agents = "all") -> np.ndarray:
        """Return each agent's log-likelihood of some paths: [agents, paths, steps, 2] -> [agents, paths].

        `xy` has the agents of the forecast for the same `agents`, and the model's own steps. A path may end early, with
        NaN from there on.
        """
        if not hasattr(self.net, "log_likelihood"):
            raise UserError(f"{type(self.net).__name__} gives no likelihood of a path. Routecast does.")
        scene, past = self._fitted(_require_scene(scene))
        batch, wanted = self._batch([past], agents), _wanted(scene, agents)
        expected = (len(wanted), self.horizon.pred_len, 2)
        shape = np.shape(xy)
        if len(shape) != 4 or (shape[0], *shape[2:]) != expected or not shape[1]:
            raise UserError(
                f"the paths for scene {scene.id} have the shape {list(shape)}. With agents={agents!r} it must be "
                f"[{expected[0]}, paths, {expected[1]}, 2]."
            )
        device, asked = self.net.device, _asked(batch)
        rows = [asked.index(track) for track in wanted]
        paths = torch.full((len(asked), *shape[1:]), torch.nan, device=device)
        paths[rows] = torch.tensor(xy - batch.origin[0].numpy(), dtype=torch.float32, device=device)
        valid = paths.isfinite().all(3).cummin(2).values
        paths = torch.where(valid[..., None], paths, 0.0)
        with chosen_kernels():
            out = run_network(self.net, batch, device, "fp32")
            columns = [self.net.log_likelihood(out, paths[:, path], valid[:, path]) for path in range(shape[1])]
        return torch.stack(columns, 1)[rows].double().cpu().numpy()

    @torch.no_grad()
    def sketch(self, scene: Scene, track_id: str) -> Sketch:
        """Return the routes and the mixture from which Routecast chooses an agent's modes."""
        if not hasattr(self.net, "sketch"):
            raise UserError(f"{type(self.net).__name__} has no routes and no mixture to draw. Routecast does.")
        batch = self._batch([self._fitted(_require_scene(scene))[1]], "all")
        asked = _asked(batch)
        if track_id not in asked:
            raise UserError(f"scene {scene.id} has no track {track_id} that is seen now. {nearest(track_id, asked)}")
        with chosen_kernels():
            return self.net.sketch(batch, asked.index(track_id))

    def _batch(self, scenes: Sequence[Scene], agents: Agents) -> Batch:
        """Collate scenes that have no futures, by the config's own data set class if it has one."""
        pasts, agents = SceneList(scenes), agents if isinstance(agents, str) else "all"
        if self._whole_map:
            pasts.read_whole_map()
        if self._loader is None:
            return batch_of([pasts[i] for i in range(len(scenes))], agents)
        try:
            dataset = self._loader.get_scenes(pasts, agents)
            batch = dataset.collate_fn([dataset[i] for i in range(len(scenes))])
            if not isinstance(batch, Batch) or list(batch.ids) != pasts.column("id").tolist():
                raise TypeError("it did not give a Batch of them")
        except Exception as error:  # it is the user's class, which may need its folder
            raise UserError(
                f"{self._loader.config['dataset']['dataset']} made this model's batches, and cannot take scenes in "
                f"memory ({type(error).__name__}: {error}). Let its `dir` be a SceneList. Or if a plain Batch will "
                "do, give adv_cfg_path a config that names data.dataset:SceneDataset."
            ) from error
        return blank_future(batch)

    def _fitted(self, scene: Scene) -> tuple[Scene, Scene]:
        """Return the scene as far as the model reaches, and its past at the model's steps."""
        if self.spec and (not scene.spec.serves(self.spec) or scene.spec.lacks_motion_for(self.spec)):
            spec = scene.spec.converted_for(self.spec)
            return crop(scene, *spec.source.horizon), convert(without_future(Stack.of([scene])), spec)[0]
        if not self.spec and scene.spec.horizon != self.horizon:
            raise UserError(
                f"scene {scene.id} is of {scene.spec}, but the model is for {self.horizon.obs_len} steps observed and "
                f"{self.horizon.pred_len} predicted, at a rate that it does not know. Use Predictor.from_checkpoint."
            )
        scene = crop(scene, *self.horizon)
        return scene, without_future(Stack.of([scene]))[0]


def _require_scene(scene: Scene) -> Scene:
    if not isinstance(scene, Scene):
        raise UserError(f"a Predictor takes scenes, not a {type(scene).__name__}. Scene.from_path reads a file.")
    return scene


def _asked(batch: Batch) -> list[str]:
    """Return the ids of the targets in a batch of one scene."""
    return [batch.track_ids[0][agent] for agent in batch.targets[:, 1].tolist()]


def _wanted(scene: Scene, agents: Agents) -> list[str]:
    known = scene.tracks.ids[select_agents(scene, agents if isinstance(agents, str) else "all")].tolist()
    wanted = known if isinstance(agents, str) else list(map(str, agents))
    if unknown := [track for track in wanted if track not in known]:
        raise UserError(f"scene {scene.id} has no track {unknown[0]} that is seen now. {nearest(unknown[0], known)}")
    return wanted


def _changes_batches(dataset: type) -> bool:
    """Whether a data set class makes other batches of the same scenes than ours does."""
    methods = ("__getitem__", "samples", "collate_fn")
    return issubclass(dataset, SceneDataset) and any(
        getattr(dataset, m) is not getattr(SceneDataset, m) for m in methods
    )


_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision in _DTYPES else nullcontext()


def run_network(net: Any, batch: Any, device: torch.device, precision: str, for_loss: bool = False) -> Any:
    """Build the inputs in full precision, and run the network in the precision that is asked for.

    No forecast may be taken from a pass `for_loss`, since a network that `reads_future` is then given it.
    """
    with _quickest_mode(net, device):
        with chosen_kernels():
            inputs = net.pre_process(batch)
        with autocast(device, precision):
            return net(inputs, *with_future(net, batch)) if for_loss else net(inputs)


def _quickest_mode(net: Any, device: torch.device) -> AbstractContextManager[Any]:
    """Return inference mode where a network allows it on a CPU. It has not been tried on a GPU."""
    is_allowed = getattr(net, "allows_inference_mode", False) and not net.training and device.type == "cpu"
    return torch.inference_mode() if is_allowed and not torch.is_grad_enabled() else nullcontext()


def forecast_rows(net: Any, post_out: dict[str, Any], batch: Batch) -> Rows:
    return target_rows(post_out, batch, bool(getattr(net, "joint", False)))


class Pipeline(nn.Module):
    """A network as one call: a batch in, and forecasts in the city frame out."""

    def __init__(self, net: Any, device: torch.device | None = None, precision: str = "fp32") -> None:
        """Without a `device`, the pipeline works wherever the batch already is."""
        super().__init__()
        self.net, self.device, self.precision = net, device, precision

    def forward(self, batch: Batch) -> Rows:
        """Forecast the batch's targets, or those of them that the network offers. The batch must hold no future."""
        batch = to_device(batch, self.device) if self.device else batch
        with chosen_kernels():
            out = run_network(self.net, batch, batch.origin.device, self.precision)
            return forecast_rows(self.net, self.net.post_process(out), batch)


def require_finite(rows: Rows) -> Rows:
    sound = rows["xy"].isfinite().flatten(1).all(1) & rows["prob"].isfinite().all(1)
    if not sound.all():
        scene = rows["scene_id"][int(sound.byte().argmin())]
        raise UserError(f"the forecast for scene {scene} is not finite. Check the checkpoint, or use --precision fp32.")
    return rows
