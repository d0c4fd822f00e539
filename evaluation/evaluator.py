"""The evaluator that the shipped configs name. It holds the metrics that validation and eval.py both use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from data.batch import Batch
from data.shared_keys import SharedKeys
from data.spec import AV1, Spec
from data.vocabulary import Kind, Role
from evaluation.forecast import FOCAL, Forecast, split_scenes, target_rows
from evaluation.metrics.base import MISS_M, Metric, Nll
from evaluation.metrics.displacement import DrivableAreaCompliance, OffRoad
from evaluation.scores import Scores
from evaluation.truth import Truth, truths_of
from utils.errors import UserError
from utils.settings import NotNegative
from utils.tensors import to_device, to_ndarray
from utils.trust import resolve_subclass


@dataclass(frozen=True)
class EvalSettings(SharedKeys):
    section = "eval"

    data_ver: str = AV1.name  # the name of the data set that the config is for
    miss_thres: NotNegative = MISS_M  # in metres
    extra_metrics: tuple[str, ...] = ()  # each a "module:Class" that derives from `Metric`


class TrajPredictionEvaluator:
    """Scores a `Batch`, or one of SIMPL's. `traj_pred` is in metres from each scene's origin."""

    settings_type = EvalSettings

    def __init__(self, config: dict[str, Any]) -> None:
        settings = EvalSettings.read(config)
        self.data_ver, self.miss_thres = settings.data_ver, settings.miss_thres
        self.spec = settings.spec(settings.data_ver)  # for a batch that does not say which data set it is of
        self.modes = min(config.get("g_num_modes", self.spec.modes), self.spec.modes)
        self._folder = config.get("config_folder")  # where the user's metrics are looked for first
        self._extra_metrics = settings.extra_metrics
        self._found_types: dict[tuple[str, ...], list[type[Metric]]] = {}
        self.metric_names = self._batch_scores(self.spec).metric_names

    def new_scores(self, spec: Spec, agents: str, k: int | None = None, density: bool = False) -> Scores:
        """Make empty scores for the data set's metrics and the config's. `agents` says who is predicted.

        For a network with a `density`, they gain `nll`, unless a metric of the user's has that name.
        """
        metric_types = self._metric_types(spec)
        if density and not any("nll" in build.names for build in metric_types):
            metric_types = [*metric_types, Nll]
        return Scores(spec, agents != "focal", self.miss_thres, k=k, agents=agents, metric_types=metric_types)

    def scored(self, data: Batch) -> int:
        """Count the agents that the means of `evaluate` are over: the scored ones whose future is known."""
        if (futures := focal_futures(data)) is not None:
            return len(futures)
        truths = truths_of(data, self._spec_of(data).agents)
        return sum(int(truth.valid.any(1).sum()) for truth in truths)

    def evaluate(self, post_out: dict[str, Any], data: Batch) -> dict[str, float]:
        """Return one batch's values of the metrics in `metric_names`."""
        spec = self._spec_of(data)
        scores = self._batch_scores(spec)
        for truth, forecast in self._truths_and_forecasts(post_out, data, spec):
            scores.add(truth, forecast)
        return scores.values()

    def _truths_and_forecasts(self, post_out: dict[str, Any], data: Batch, spec: Spec) -> list[tuple[Truth, Forecast]]:
        if (futures := focal_futures(data)) is not None:
            return truths_and_forecasts(futures, post_out)
        if spec.agents == "focal":
            post_out = {name: post_out[name] for name in ("traj_pred", "prob_pred")}
        forecasts = split_scenes(target_rows(to_device(post_out, data.origin.device), data))
        return list(zip(truths_of(data, spec.agents), forecasts, strict=True))

    def _spec_of(self, data: Batch) -> Spec:
        if not hasattr(data, "track_ids") and focal_futures(data) is None:
            raise UserError(
                "eval.evaluator leads to Lanecast's own evaluator, which reads a Batch or a batch of SIMPL's. The "
                f"data set gives a {type(data).__name__} that is neither. Name an evaluator of your own that reads it, "
                "and run from the folder that holds its module."
            )
        return getattr(data, "spec", None) or self.spec

    def _metric_types(self, spec: Spec) -> list[type[Metric]]:
        """Return the metrics' classes. They are found once, since `evaluate` asks at every batch."""
        if spec.metrics not in self._found_types:
            references = dict.fromkeys([*spec.metrics, *self._extra_metrics])
            self._found_types[spec.metrics] = [resolve_subclass(name, Metric, self._folder) for name in references]
        return self._found_types[spec.metrics]

    def _batch_scores(self, spec: Spec) -> Scores:
        """Make empty scores for the single-agent metrics that need no more than a batch holds."""
        on_road = (OffRoad, DrivableAreaCompliance)
        metric_types = [build for build in self._metric_types(spec) if build not in on_road and not build.whole_map]
        k = self.modes if spec.modes == self.spec.modes else spec.modes
        return Scores(spec, False, self.miss_thres, k=k, agents=spec.agents, metric_types=metric_types)


def has_own_evaluate(evaluator: object) -> bool:
    """Whether an evaluator is the user's own, or changes what ours gives for a batch."""
    return getattr(type(evaluator), "evaluate", None) is not TrajPredictionEvaluator.evaluate


# --- The batches of SIMPL's own data sets: dicts of lists, with each scene in its focal agent's frame ---


def focal_futures(data: object) -> list[Tensor] | None:
    """Return each scene's true future of the focal agent, [steps, 2], or None if this is no batch of SIMPL's."""
    if not isinstance(data, Mapping):
        return None
    if "TRAJS_FUT" in data:  # Argoverse 1
        return [futures[0, :, :2] for futures in data["TRAJS_FUT"]]
    scenes = data.get("TRAJS")
    if isinstance(scenes, list) and all(isinstance(one, Mapping) and "TRAJS_POS_FUT" in one for one in scenes):
        return [one["TRAJS_POS_FUT"][0] for one in scenes]
    return None


def truths_and_forecasts(futures: list[Tensor], post_out: dict[str, Any]) -> list[tuple[Truth, Forecast]]:
    """Pair each scene's truth and forecast. Both stay in the focal agent's frame, which changes no distance."""
    xy = to_ndarray(post_out["traj_pred"], np.float64)[..., :2]
    prob = to_ndarray(post_out["prob_pred"], np.float64)
    pairs = []
    for number, future in enumerate(futures):
        truth = Truth(
            scene_id=str(number),
            track_ids=[FOCAL],
            kind=np.array([Kind.UNKNOWN]),
            role=np.array([Role.FOCAL]),
            xy=to_ndarray(future, np.float64)[None],
            valid=np.ones((1, len(future)), bool),
        )
        pairs.append((truth, Forecast(truth.scene_id, [FOCAL], xy[number, None], prob[number, None])))
    return pairs
