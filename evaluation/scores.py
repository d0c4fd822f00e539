"""Scoring a stream of forecasts. Only a few numbers an agent and a scene are kept."""

from array import array
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from data.vocabulary import Role
from evaluation.forecast import Forecast
from evaluation.metrics.displacement import MISS_M, MODES, agent_metrics, metric_names, most_probable
from evaluation.truth import MANOEUVRES, Truth, leaves_area, manoeuvre
from evaluation.worlds import form_worlds, world_metrics

Totals = dict[str, tuple[np.ndarray, np.ndarray]]  # for each metric, every scene's sum and count


class Scores:
    def __init__(self, data_ver: str, joint: bool, miss_m: float = MISS_M) -> None:
        self.data_ver, self.joint, self.miss_m = data_ver, joint, miss_m
        self.scene_ids: list[str] = []
        self.unlabelled: list[str] = []
        self.track_ids: list[str] = []
        self._agents: dict[str, array] = defaultdict(partial(array, "d"))
        self._worlds: dict[str, array] = defaultdict(partial(array, "d"))

    def add(self, truth: Truth, forecast: Forecast) -> None:
        """The focal and scored agents must have forecasts. Others count if they have one, and are seen to the end."""
        required = truth.role <= Role.SCORED
        if not truth.valid[0].any():
            self.unlabelled.append(truth.scene_id)
            return
        offered = np.array([track in forecast.track_ids for track in truth.track_ids])
        rows = np.flatnonzero(np.where(required, truth.valid.any(1), truth.valid[:, -1] & offered))
        chosen = forecast.take([truth.track_ids[row] for row in rows])
        values = agent_metrics(
            chosen.xy, chosen.prob, truth.xy[rows], truth.valid[rows], self.data_ver, MODES, self.miss_m
        )
        off_road = np.full(len(rows), np.nan)
        if truth.drivable:
            off_road = leaves_area(most_probable(chosen.xy, chosen.prob, MODES)[0], truth.drivable).mean(1)
        moves = [MANOEUVRES.index(manoeuvre(truth.xy[row, truth.valid[row]])) for row in rows]
        facts: dict[str, Any] = {
            "scene": [len(self.scene_ids)] * len(rows),
            "kind": truth.kind[rows],
            "role": truth.role[rows],
        }
        facts |= {"off_road": off_road, "manoeuvre": moves}
        for name, column in (facts | values).items():
            self._agents[name].extend(column)
        self.track_ids += chosen.track_ids
        self.scene_ids.append(truth.scene_id)
        if self.joint:
            actors = forecast.take([truth.track_ids[row] for row in np.flatnonzero(required)])
            worlds, prob = form_worlds(actors.xy, actors.prob)
            for name, pair in world_metrics(
                worlds, prob, truth.xy[required], truth.valid[required], self.miss_m
            ).items():
                self._worlds[name].extend(pair)

    def column(self, name: str) -> np.ndarray:
        """One value a scored agent: a metric, or its `scene`, `kind`, `role` or `manoeuvre`."""
        return np.array(self._agents[name])

    @property
    def names(self) -> list[str]:
        return metric_names(self.data_ver) + (["off_road"] if np.isfinite(self.column("off_road")).any() else [])

    def totals(self, chosen: np.ndarray, names: list[str]) -> Totals:
        """Over the chosen agents."""
        by_scene = partial(np.bincount, self.column("scene").astype(int), minlength=len(self.scene_ids))
        totals = {}
        for name in names:
            values = self.column(name)
            counted = chosen & np.isfinite(values)
            if counted.any():
                totals[name] = by_scene(np.where(counted, values, 0)), by_scene(counted)
        return totals

    def headline(self) -> Totals:
        """The single-agent metrics of the focal agents, and the multi-agent ones."""
        joint = {name: (np.array(pairs[0::2]), np.array(pairs[1::2])) for name, pairs in self._worlds.items()}
        return self.totals(self.column("role") == Role.FOCAL, self.names) | joint

    def worst(self, count: int) -> dict[str, float]:
        """The scenes with the highest `minfde_k`, or `world_minfde` where the focal agents are unknown."""
        totals = self.headline()
        errors, _ = totals.get("minfde_k") or totals["world_minfde"]
        return {self.scene_ids[i]: float(errors[i]) for i in np.argsort(-errors, kind="stable")[:count]}
