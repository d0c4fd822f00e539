"""Scoring a stream of forecasts. Only the metrics' rows are kept: a few numbers an agent."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from data.spec import DataSet, find_spec
from evaluation.forecast import Forecast
from evaluation.metrics.base import MISS_M, AgentMetric, Metric, Resampler, Rules
from evaluation.truth import CIRCUMSTANCES, MANOEUVRES, Truth, circumstances, future_checksum, manoeuvre
from utils.errors import UserError, some
from utils.files import Spool
from utils.trust import resolve_subclass

Totals = dict[str, tuple[np.ndarray, np.ndarray]]  # for each metric, every scene's sum and count
LazyColumns = Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]  # one at a time: a name, its values and their scenes
# What stands beside the metrics in scenes.csv and metrics.json, and in a run's history.
_RESERVED = ("scene", "kind", "role", "manoeuvre", "headline", "scenes", "agents", "k", "seen", *CIRCUMSTANCES)
_RESERVED_IN_HISTORY = ("loss", "epoch", "step", "best")
_AGENTS_IN_MEMORY = 4096  # the rows of earlier ones wait on disk


class SceneRows(NamedTuple):
    """What the metrics gave for one scene, as plain lists, which ranks exchange quickly."""

    scene_id: str
    status: Literal["scored", "unlabelled", "not_finite"]
    track_ids: list[str] = []  # of the scored agents
    by_agent: dict[str, list[float]] = {}  # each column has one value a scored agent
    by_metric: dict[int, dict[str, list[float]]] = {}  # by the metric's number: columns of any length


class Scores:
    """The rows that a data set's metrics have given for the scenes so far, and their values.

    The headline metrics cover the agents that the data set scores. `joint` adds the multi-agent metrics, which are over
    the scored agents, or with `agents="complete"` over those that are seen at every step.
    """

    def __init__(
        self,
        data_ver: DataSet,
        joint: bool,
        miss_m: float = MISS_M,
        *,
        k: int | None = None,
        agents: str = "scored",
        metric_types: Sequence[type[Metric]] | None = None,
    ) -> None:
        self.spec = find_spec(data_ver)
        self.data_ver, self.joint, self.miss_m, self.agents = self.spec.name, joint, miss_m, agents
        self.rules = Rules(self.spec, k or self.spec.modes, miss_m)
        if metric_types is None:
            metric_types = [resolve_subclass(reference, Metric) for reference in self.spec.metrics]
        self.metrics = [build(self.rules) for build in metric_types if joint or not build.multi_agent]
        self.metric_names = [name for metric in self.metrics for name in metric.names]
        if unnamed := [type(metric).__name__ for metric in self.metrics if not metric.names]:
            raise UserError(f"the metric {some(unnamed)} has no `names`. List the keys that it gives.")
        taken = [*self.metric_names, *_RESERVED, *_RESERVED_IN_HISTORY]
        if twice := {name for name in self.metric_names if taken.count(name) > 1}:
            raise UserError(f"a metric gives {some(sorted(twice))}, a name that is already in use. Rename it.")
        self.scene_ids: list[str] = []
        self.track_ids: list[str] = []  # one a scored agent
        self.unlabelled: list[str] = []  # scenes with no future
        self.not_finite: list[str] = []  # scenes whose forecasts could not be scored
        # The agents' columns. The rows from `_spooled` on are in `_latest`, and earlier ones in parts of the spool.
        self._latest: dict[str, array] = defaultdict(partial(array, "d"))
        self._spool, self._spooled = Spool(), 0
        self._spans: dict[str, list[tuple[int, int, int]]] = defaultdict(list)  # each part's first row, start and size
        # For each other metric's number and column: its values, and the scene of each.
        self._by_metric: dict[tuple[int, str], tuple[array, array]] = defaultdict(lambda: (array("d"), array("i")))

    @property
    def higher_is_better(self) -> list[str]:
        """The keys for which a higher value is better."""
        return [name for metric in self.metrics if metric.higher_is_better for name in metric.names]

    def rows(self, truth: Truth, forecast: Forecast) -> SceneRows:
        """Score one scene, without keeping the result.

        The focal and scored agents must have forecasts. Others count if they have one, and are seen to the end.
        """
        if not truth.valid[0].any() and not truth.valid[truth.chosen(self.spec.agents)].any():
            return SceneRows(truth.scene_id, "unlabelled")
        if not forecast.is_finite:
            return SceneRows(truth.scene_id, "not_finite")
        together = truth.chosen("complete" if self.agents == "complete" else "scored")
        required = together | truth.chosen("focal")
        predicted = set(forecast.track_ids)
        offered = np.array([track in predicted for track in truth.track_ids])
        counted = np.where(required, truth.valid.any(1), truth.valid[:, -1] & offered)
        headline = truth.chosen(self.spec.agents) & counted

        def only(agents: np.ndarray) -> tuple[Truth, Forecast]:
            part = truth if agents.all() else truth.take(np.flatnonzero(agents))
            return part, forecast if part.track_ids == forecast.track_ids else forecast.take(part.track_ids)

        scored, scored_forecast = only(counted)
        manoeuvres = [manoeuvre(xy[valid]) for xy, valid in zip(scored.xy, scored.valid, strict=True)]
        by_agent = {
            "kind": scored.kind.tolist(),
            "role": scored.role.tolist(),
            "manoeuvre": [MANOEUVRES.index(name) for name in manoeuvres],
            "headline": headline[counted].tolist(),
        } | {name: values.tolist() for name, values in circumstances(scored).items()}
        by_metric = {}
        for number, metric in enumerate(self.metrics):
            if isinstance(metric, AgentMetric):
                by_agent |= _checked_rows(metric, scored, scored_forecast)
                continue
            agents = together if metric.multi_agent else headline
            if not metric.needs_future:
                agents = agents | (truth.chosen(self.spec.agents) & required)
            if truth.valid[agents].any():
                by_metric[number] = _checked_rows(metric, *only(agents))
        return SceneRows(truth.scene_id, "scored", scored.track_ids, by_agent, by_metric)

    def keep(self, rows: SceneRows) -> None:
        """Append a scene's rows, which any rank may have computed."""
        if rows.status != "scored":
            (self.unlabelled if rows.status == "unlabelled" else self.not_finite).append(rows.scene_id)
            return
        scene = len(self.scene_ids)
        if len(self.track_ids) - self._spooled >= _AGENTS_IN_MEMORY:
            for name, column in self._latest.items():
                self._spans[name].append((self._spooled, self._spool.append(column.tobytes()), 8 * len(column)))
            self._latest.clear()
            self._spooled = len(self.track_ids)
        for name, values in (rows.by_agent | {"scene": [scene] * len(rows.track_ids)}).items():
            lacking = len(self.track_ids) - self._spooled - len(self._latest[name])  # earlier agents may have none
            self._latest[name].fromlist([math.nan] * lacking + values)
        for number, columns in rows.by_metric.items():
            for name, values in columns.items():
                column, scene_of_row = self._by_metric[number, name]
                column.fromlist(values)
                scene_of_row.fromlist([scene] * len(values))
        self.scene_ids.append(sys.intern(str(rows.scene_id)))  # one copy of each text, however often it comes
        self.track_ids += map(sys.intern, map(str, rows.track_ids))

    def add(self, truth: Truth, forecast: Forecast) -> None:
        self.keep(self.rows(truth, forecast))

    def column(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Return one value a scored agent, or NaN: a metric, or a fact such as `scene`, `kind` or `speed_m_s`.

        Only the parts of the spool that hold these consecutive `rows` are read.
        """
        start, stop, _ = rows.indices(len(self.track_ids))
        values = np.full(stop - start, np.nan)
        spans = [(first, at, size) for first, at, size in self._spans.get(name, ()) if start - size // 8 < first < stop]
        parts = [(first, np.frombuffer(self._spool.read(*span))) for first, *span in spans]
        for first, part in (*parts, (self._spooled, np.array(self._latest.get(name, ())))):
            wanted = part[max(start - first, 0) : max(stop - first, 0)]
            values[max(first - start, 0) :][: len(wanted)] = wanted
        return values

    @property
    def names(self) -> list[str]:
        """The metrics that have a value for some agent."""
        names = [name for metric in self.metrics if isinstance(metric, AgentMetric) for name in metric.names]
        return [name for name in names if np.isfinite(self.column(name)).any()]

    def totals(self, chosen: np.ndarray, names: list[str]) -> Totals:
        """Return each scene's sum and count of these metrics, over the `chosen` agents."""
        return self._totals(self._agent_rows(chosen, names))

    def headline(self) -> Totals:
        """Return each scene's sum and count of the headline metrics that are means."""
        totals: Totals = {}
        for metric in self.metrics:
            if metric.is_mean:
                totals |= self._totals(self._headline_rows(metric))
        return totals

    def resampler(self, metric: Metric) -> Resampler:
        columns = dict(self._headline_rows(metric))
        rows = {name: values for name, (values, _) in columns.items()}
        return metric.resampler(rows, {name: scene for name, (_, scene) in columns.items()})

    def notes(self) -> list[str]:
        notes = []
        for metric in (one for one in self.metrics if type(one).notes is not Metric.notes):
            notes += metric.notes({name: values for name, (values, _) in self._headline_rows(metric)})
        return notes

    def values(self) -> dict[str, float]:
        """Return every metric's value. If any forecast was not finite, all are NaN."""
        if self.not_finite:
            return dict.fromkeys(self.metric_names, math.nan)
        return {name: float(value) for metric in self.metrics for name, value in self.resampler(metric)(None).items()}

    @property
    def agents_by_scene(self) -> np.ndarray:
        """How many of each scene's agents the headline metrics cover: [scenes]."""
        is_headline = self.column("headline") > 0
        scene = self.column("scene").astype(int)
        return np.bincount(scene[is_headline] if is_headline.any() else scene, minlength=len(self.scene_ids))

    def worst(self, count: int) -> dict[str, float]:
        """Return the scenes with the highest `minfde_k`, or `world_minfde` where the focal agents are unknown."""
        totals = self.headline()
        if not (found := totals.get("minfde_k") or totals.get("world_minfde")):
            return {}
        errors = found[0] / np.maximum(found[1], 1)
        return {self.scene_ids[i]: float(errors[i]) for i in np.argsort(-errors, kind="stable")[:count]}

    def _headline_rows(self, metric: Metric) -> LazyColumns:
        if not isinstance(metric, AgentMetric):
            own = {name: kept for (number, name), kept in self._by_metric.items() if self.metrics[number] is metric}
            return ((name, (np.array(values), np.array(scene, int))) for name, (values, scene) in own.items())
        return self._agent_rows(self.column("headline") > 0, metric.names)

    def _agent_rows(self, chosen: np.ndarray, names: Sequence[str]) -> LazyColumns:
        scene = self.column("scene").astype(int)[chosen]
        return ((name, (self.column(name)[chosen], scene)) for name in names)

    def _totals(self, columns: LazyColumns) -> Totals:
        totals, scenes, counts = {}, len(self.scene_ids), np.zeros(0, int)
        for name, (values, scene) in columns:
            known = np.isfinite(values)
            if known.any():
                own_counts = np.bincount(scene[known], minlength=scenes)
                counts = counts if np.array_equal(counts, own_counts) else own_counts  # most metrics share theirs
                totals[name] = np.bincount(scene[known], values[known], scenes), counts
        return totals


def _checked_rows(metric: Metric, truth: Truth, forecast: Forecast) -> dict[str, list[float]]:
    rows, agents = metric.rows(truth, forecast), len(truth.track_ids)
    columns = {name: np.asarray(values, np.float64) for name, values in rows.items()}
    per_agent = isinstance(metric, AgentMetric)
    for name, values in columns.items():
        if values.ndim != 1 or (per_agent and len(values) != agents):
            wanted = f"one value for each of {agents} agents" if per_agent else "a vector"
            raise UserError(f"{type(metric).__name__} gave {name} the shape {values.shape}, not {wanted}.")
        if (per_agent or metric.is_mean) and name not in metric.names:
            raise UserError(f"{type(metric).__name__} gave {name}, which is not among its `names`.")
    return {name: values.tolist() for name, values in columns.items()}


# --- A whole split: what the scoring loop adds up ---

MAIN = ""  # the label of the forecasts under test, among variants such as "baseline" and "attack"
DRAW = "draw "  # how the labels of a sampler's further draws begin
Mean = tuple[str, Any, Any]  # a name, a sum and a count. As in a `MeanLoss`, vectors of them stand for a sum of means


class BatchForecasts(NamedTuple):
    """What a model, or a file, gave for one batch."""

    scenes: list[tuple[Truth, dict[str, Forecast]]]  # each scene's truth, and its forecasts by variant
    losses: Sequence[Mean] = ()
    evaluated: Sequence[Mean] = ()  # from an `evaluate` of the user's own


class ScoredScene(NamedTuple):
    """What a rank sends to rank 0 of one scene."""

    forecast: Forecast
    rows: dict[str, SceneRows]  # by variant; empty without labels
    asked: dict[str, int]  # the `Role` of each track whose forecast was asked for
    future_checksum: int


class Means:
    """Named means, kept as sums and counts, so that batches and ranks do not change them."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, Any] = defaultdict(float)

    def add(self, means: Sequence[Mean]) -> None:
        for name, total, count in means:
            self._sums[name] += np.asarray(total, float)
            self._counts[name] += np.asarray(count, float)

    def values(self) -> dict[str, float]:
        counts = {name: np.where(count != 0, count, np.inf) for name, count in self._counts.items()}
        return {name: float(np.sum(total / counts[name])) for name, total in self._sums.items()}


class ScoreAccumulator:
    """The scores of one pass over a split. Any rank calls `score`, and rank 0 `keep`s the results of all.

    `new_scores` makes the empty `Scores` of a variant, and is None without labels. With `focal_fallback`, a network
    that leaves scored agents out is scored on the focal one alone, and not refused.
    """

    def __init__(self, new_scores: Callable[[], Scores] | None, focal_fallback: bool = False) -> None:
        self.by_variant: dict[str, Scores] = defaultdict(new_scores)
        self.labelled, self._focal_fallback = new_scores is not None, focal_fallback
        self.losses, self.evaluated = Means(), Means()
        self.future_checksums = array("q")  # of the scenes that are scored
        self.without_forecast: list[str] = []  # each "scene/track"
        self._agents_asked, self._most_modes, self._any_joint = 0, 0, False

    def score(self, truth: Truth, forecasts: dict[str, Forecast]) -> ScoredScene:
        asked = dict(zip(truth.track_ids, truth.role.tolist(), strict=True))
        if self._focal_fallback and not asked.keys() <= set(forecasts[MAIN].track_ids):
            truth = truth.take(np.array([0]))
        rows = {label: self.by_variant[label].rows(truth, forecasts[label]) for label in forecasts if self.labelled}
        return ScoredScene(forecasts[MAIN], rows, asked, future_checksum(truth))

    def keep(self, scene: ScoredScene) -> None:
        forecast, predicted = scene.forecast, set(scene.forecast.track_ids)
        for label, rows in scene.rows.items():
            self.by_variant[label].keep(rows)
        if MAIN in scene.rows and scene.rows[MAIN].status == "scored":
            self.future_checksums.append(scene.future_checksum)
        self.without_forecast += [f"{forecast.scene_id}/{track}" for track in scene.asked if track not in predicted]
        self._agents_asked += len(scene.asked)
        self._most_modes = max(self._most_modes, forecast.prob.shape[1])
        self._any_joint |= bool(forecast.joint) and len(predicted) > 1

    def notes(self) -> list[str]:
        """Say what the forecasts leave out, or hold beyond what is scored."""
        notes = []
        if self._any_joint:
            notes.append("these are joint worlds, so the single-agent metrics are of each scored agent alone in them")
        if self.without_forecast:
            counts = f"{len(self.without_forecast)} of the {self._agents_asked} agents that were asked for"
            notes.append(f"{counts} have no forecast: {some(self.without_forecast)}")
        if self.labelled and self._most_modes > (k := self.by_variant[MAIN].rules.k):
            notes.append(
                f"the forecasts have {self._most_modes} modes, and only the {k} most probable are scored. "
                f"--top_k {self._most_modes} scores them all"
            )
        return notes
