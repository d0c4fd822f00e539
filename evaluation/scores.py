"""Scoring a stream of forecasts. Only the metrics' rows are kept: a few numbers an agent and a scene."""

import math
from collections.abc import Sequence

import numpy as np

from data.spec import DataSet, find_spec
from evaluation.forecast import Forecast
from evaluation.metrics.base import MISS_M, AgentMetric, Columns, Metric, Resampler, Rules
from evaluation.score_table import ScoreTable
from evaluation.truth import MANOEUVRES, Truth, manoeuvre
from utils.errors import UserError, some
from utils.stored_names import resolve_role

Totals = dict[str, tuple[np.ndarray, np.ndarray]]  # for each metric, every scene's sum and count
# What stands beside the metrics in scenes.csv, metrics.json and a run's history.
_RESERVED = ("scene", "kind", "role", "manoeuvre", "headline", "scenes", "agents", "k", "loss", "epoch", "step", "best")


class Scores:
    """The headline metrics cover the agents that the data set scores. `joint` adds the multi-agent metrics.

    Those are over the scored agents; with `agents="complete"`, over the agents that are seen at every step.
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
            metric_types = [resolve_role(reference, Metric) for reference in self.spec.metrics]
        self.metrics = [build(self.rules) for build in metric_types if joint or not build.multi_agent]
        _leave_spare_names(self.metrics)
        self.metric_names = [name for metric in self.metrics for name in metric.names]
        if unnamed := [type(metric).__name__ for metric in self.metrics if not (metric.names or metric.spare_names)]:
            raise UserError(f"the metric {some(unnamed)} has no `names`. List the keys that it gives.")
        taken = [*self.metric_names, *_RESERVED]
        if twice := {name for name in self.metric_names if taken.count(name) > 1}:
            raise UserError(f"a metric gives {some(sorted(twice))}, a name that is already in use. Rename it.")
        self.table = ScoreTable()

    @property
    def scene_ids(self) -> list[str]:
        return self.table.scene_ids

    @property
    def track_ids(self) -> list[str]:
        return self.table.track_ids

    @property
    def unlabelled(self) -> list[str]:
        return self.table.unlabelled

    @property
    def higher_is_better(self) -> list[str]:
        """The keys for which that is so."""
        return [name for metric in self.metrics if metric.higher_is_better for name in metric.names]

    def add(self, truth: Truth, forecast: Forecast) -> None:
        """The focal and scored agents must have forecasts. Others count if they have one, and are seen to the end."""
        if not truth.valid[0].any() and not truth.valid[truth.chosen(self.spec.agents)].any():
            self.table.unlabelled.append(truth.scene_id)
            return
        if not forecast.is_finite:
            self.table.not_finite.append(truth.scene_id)
            return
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
            "kind": scored.kind,
            "role": scored.role,
            "manoeuvre": np.array([MANOEUVRES.index(name) for name in manoeuvres]),
            "headline": headline[counted],
        }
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
        self.table.add(truth.scene_id, scored.track_ids, by_agent, by_metric)

    def column(self, name: str) -> np.ndarray:
        """One value a scored agent: a metric, or its `scene`, `kind`, `role`, `manoeuvre` or `headline`."""
        return self.table.agent_column(name)

    @property
    def names(self) -> list[str]:
        """The metrics that have a value for some agent."""
        names = [name for metric in self.metrics if isinstance(metric, AgentMetric) for name in metric.names]
        return [name for name in names if np.isfinite(self.column(name)).any()]

    def totals(self, chosen: np.ndarray, names: list[str]) -> Totals:
        """Over the chosen agents."""
        return self._totals(self._agent_rows(chosen, names))

    def headline(self) -> Totals:
        """Of the metrics that are means."""
        totals: Totals = {}
        for metric in self.metrics:
            if metric.is_mean:
                totals |= self._totals(self._headline_rows(metric))
        return totals

    def reduced(self, metric: Metric, times: np.ndarray | None = None) -> dict[str, float]:
        """One metric's values. `times`, [scenes], counts each scene so often, as a bootstrap does."""
        return self.resampler(metric)(times)

    def resampler(self, metric: Metric) -> Resampler:
        columns = self._headline_rows(metric)
        rows = {name: values for name, (values, _) in columns.items()}
        return metric.resampler(rows, {name: scene for name, (_, scene) in columns.items()})

    def notes(self) -> list[str]:
        notes = []
        for metric in self.metrics:
            notes += metric.notes({name: values for name, (values, _) in self._headline_rows(metric).items()})
        return notes

    def values(self) -> dict[str, float]:
        """Every metric. If any forecast was not finite, none of them is."""
        if self.table.not_finite:
            return dict.fromkeys(self.metric_names, math.nan)
        return {name: float(value) for metric in self.metrics for name, value in self.reduced(metric).items()}

    @property
    def agent_count(self) -> int:
        """How many agents the headline metrics cover."""
        return int(self.column("headline").sum()) or len(self.track_ids)

    def worst(self, count: int) -> dict[str, float]:
        """The scenes with the highest `minfde_k`, or `world_minfde` where the focal agents are unknown."""
        totals = self.headline()
        if not (found := totals.get("minfde_k") or totals.get("world_minfde")):
            return {}
        errors = found[0] / np.maximum(found[1], 1)
        return {self.scene_ids[i]: float(errors[i]) for i in np.argsort(-errors, kind="stable")[:count]}

    def _headline_rows(self, metric: Metric) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each column, and the scene of each of its rows."""
        if not isinstance(metric, AgentMetric):
            return self.table.metric_columns(self.metrics.index(metric))
        return self._agent_rows(self.column("headline") > 0, metric.names)

    def _agent_rows(self, chosen: np.ndarray, names: Sequence[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        scene = self.column("scene").astype(int)[chosen]
        return {name: (self.column(name)[chosen], scene) for name in names}

    def _totals(self, columns: dict[str, tuple[np.ndarray, np.ndarray]]) -> Totals:
        totals, scenes = {}, len(self.scene_ids)
        for name, (values, scene) in columns.items():
            known = np.isfinite(values)
            if known.any():
                sums = np.bincount(scene[known], values[known], scenes)
                totals[name] = sums, np.bincount(scene[known], minlength=scenes)
        return totals


def _leave_spare_names(metrics: list[Metric]) -> None:
    """A user's own metric keeps its key, even if a later release ships one of that name."""
    claimed = {name for metric in metrics for name in metric.names if name not in metric.spare_names}
    for metric in metrics:
        if metric.spare_names:
            left = claimed.intersection(metric.spare_names)
            metric.names = tuple(name for name in dict.fromkeys(metric.names) if name not in left)


def _checked_rows(metric: Metric, truth: Truth, forecast: Forecast) -> Columns:
    rows, agents = metric.rows(truth, forecast), len(truth.track_ids)
    columns = {name: np.asarray(values, np.float64) for name, values in rows.items()}
    per_agent = isinstance(metric, AgentMetric)
    for name, values in columns.items():
        if values.ndim != 1 or (per_agent and len(values) != agents):
            wanted = f"one value for each of {agents} agents" if per_agent else "a vector"
            raise UserError(f"{type(metric).__name__} gave {name} the shape {values.shape}, not {wanted}.")
        if (per_agent or metric.is_mean) and name not in metric.names:
            raise UserError(f"{type(metric).__name__} gave {name}, which is not among its `names`.")
    return columns
