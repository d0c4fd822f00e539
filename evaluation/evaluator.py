"""The evaluator that the shipped configs name. It holds the metrics that validation and eval.py both use."""

from dataclasses import dataclass
from typing import Any

from data.batch import Batch
from data.shared_keys import SharedKeys
from data.spec import AV1, Spec
from evaluation.forecast import Forecast
from evaluation.from_batch import split_scenes, target_rows, truths_of
from evaluation.metrics.base import MISS_M, Metric
from evaluation.metrics.road import DrivableAreaCompliance, OffRoad
from evaluation.scores import Scores
from evaluation.simpl_batch import focal_futures, truths_and_forecasts
from evaluation.truth import Truth
from utils.errors import UserError
from utils.settings import NotNegative
from utils.stored_names import resolve_role
from utils.tensors import to_device


@dataclass(frozen=True)
class EvalSettings(SharedKeys):
    section = "eval"

    data_ver: str = AV1.name  # the name of the data set that the config is for
    miss_thres: NotNegative = MISS_M  # in metres
    extra_metrics: tuple[str, ...] = ()  # each a "module:Class" that derives from `Metric`


class TrajPredictionEvaluator:
    """`traj_pred` is in the batch's frame: metres from each scene's origin. It also reads SIMPL's own batches."""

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

    def new_scores(self, spec: Spec, agents: str, k: int | None = None) -> Scores:
        """Empty scores for the data set's metrics and the config's. `agents` says whose futures are predicted."""
        metric_types = self._metric_types(spec)
        return Scores(spec, agents != "focal", self.miss_thres, k=k, agents=agents, metric_types=metric_types)

    def scored(self, data: Batch) -> int:
        """How many agents the means of `evaluate` are over: those that are scored, and whose future is known."""
        if (futures := focal_futures(data)) is not None:
            return len(futures)
        truths = truths_of(data, self._spec_of(data).agents)
        return sum(int(truth.valid.any(1).sum()) for truth in truths)

    def evaluate(self, post_out: dict[str, Any], data: Batch) -> dict[str, float]:
        """One batch's values of the metrics in `metric_names`."""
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
        """Finding a class reads the disk, and `evaluate` asks at every batch, so each list is found once."""
        if spec.metrics not in self._found_types:
            references = dict.fromkeys([*spec.metrics, *self._extra_metrics])
            self._found_types[spec.metrics] = [resolve_role(name, Metric, self._folder) for name in references]
        return self._found_types[spec.metrics]

    def _batch_scores(self, spec: Spec) -> Scores:
        """For the single-agent metrics that need no more of a scene than a batch holds."""
        on_road = (OffRoad, DrivableAreaCompliance)
        metric_types = [build for build in self._metric_types(spec) if build not in on_road and not build.whole_map]
        k = self.modes if spec.modes == self.spec.modes else spec.modes
        return Scores(spec, False, self.miss_thres, k=k, agents=spec.agents, metric_types=metric_types)


def has_own_evaluate(evaluator: object) -> bool:
    """Whether an evaluator is the user's own, or changes what ours gives for a batch."""
    return getattr(type(evaluator), "evaluate", None) is not TrajPredictionEvaluator.evaluate
