"""Waymo's official metrics. A cell is a type of agent and a horizon, as in `vehicle_3s/min_ade`."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from data.scene import select_agents
from evaluation.forecast import Forecast
from evaluation.metrics.base import Columns, Metric, Resampler, Rules
from evaluation.truth import Truth
from evaluation.waymo.groups import SIDEWAYS_M, Groups
from evaluation.waymo.precision import Ranking, outcomes
from evaluation.waymo.targets import NO_SHAPE, NO_TYPE, TYPES
from utils.errors import some

ERRORS = ("min_ade", "min_fde", "miss_rate", "overlap_rate")
PRECISIONS = ("mean_average_precision", "soft_mean_average_precision")
Measure = Callable[[np.ndarray], dict[str, float]]  # from how often each scene counts to one cell's values, or NaN


class Cell(NamedTuple):
    type: int  # a place in TYPES
    seconds: int

    def key(self, name: str) -> str:
        return f"{TYPES[self.type]}_{self.seconds}s/{name}"


CELLS = [Cell(*pair) for pair in itertools.product(range(len(TYPES)), SIDEWAYS_M)]
CELL_KEYS = {cell.key(name) for cell in CELLS for name in (*ERRORS, *PRECISIONS)}


def _names(bare: tuple[str, ...]) -> tuple[str, ...]:
    return bare + tuple(cell.key(name) for cell in CELLS for name in bare)


class _ByCell(Metric):
    """A bare name is the mean of its cells. Like Waymo's scorer, it gives 0 for a cell whose groups are all skipped."""

    whole_map = True  # for the sizes, and the positions to the last digit
    needs_future = False

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        predicted_s = round(rules.spec.pred_len * rules.spec.step_s, 6)
        self.horizons_s = [seconds for seconds in SIDEWAYS_M if seconds <= predicted_s]

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        lacks_partner = self.rules.spec.interactive and len(truth.track_ids) != 2
        if truth.scene is None or lacks_partner or not self.horizons_s:
            return {}
        return self.group_rows(Groups(truth, forecast, self.rules))

    def group_rows(self, groups: Groups) -> Columns:
        """They include `type`, and the columns that `measure` reads."""
        raise NotImplementedError

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        """From the rows of one type."""
        raise NotImplementedError

    def reduce(self, rows: Columns) -> dict[str, float]:
        one_scene = {name: np.zeros(len(values), int) for name, values in rows.items()}
        return self.resampler(rows, one_scene)(None)

    def resampler(self, rows: Columns, scenes: Columns) -> Resampler:
        if "type" not in rows:
            return lambda times: {}
        measures = self._measures(rows, scenes["type"])
        once_each = np.ones(scenes["type"].max() + 1, int)
        whole = {cell: measure(once_each) for cell, measure in measures.items()}

        def values(times: np.ndarray | None) -> dict[str, float]:
            by_cell: dict[str, float] = {}
            by_name: dict[str, list[float]] = {}
            for cell, measure in measures.items():
                for name, value in (whole[cell] if times is None else measure(times)).items():
                    is_empty = math.isnan(whole[cell][name])
                    by_cell[cell.key(name)] = 0.0 if is_empty else value
                    # A draw may miss a rare cell. The mean then has that cell's own value, so it stays a mean of all.
                    known = 0.0 if is_empty else whole[cell][name] if math.isnan(value) else value
                    by_name.setdefault(name, []).append(known)
            return {name: sum(cells) / len(cells) for name, cells in by_name.items()} | by_cell

        return values

    def _measures(self, rows: Columns, scene: np.ndarray) -> dict[Cell, Measure]:
        """For the types that occur."""
        measures = {}
        for number in np.unique(rows["type"][rows["type"] != NO_TYPE]).astype(int).tolist():
            chosen = rows["type"] == number
            of_type = {name: values[chosen] for name, values in rows.items() if not name.startswith("scene_")}
            for seconds in self.horizons_s:
                measures[Cell(number, seconds)] = self.measure(of_type, scene[chosen], seconds)
        return measures


class WaymoErrors(_ByCell):
    """One row a group. `scene_left_out` has one a scene."""

    names = _names(ERRORS)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        rows = super().rows(truth, forecast)
        if truth.scene is None:
            return rows
        judged = len(truth.track_ids) if rows else 0
        return rows | {"scene_left_out": np.array([len(select_agents(truth.scene, "scored")) - judged])}

    def group_rows(self, groups: Groups) -> Columns:
        rows = {"type": groups.types}
        has_sizes = groups.states.size is not None
        overlap_s = groups.first_overlap_s() if has_sizes else np.full(len(groups.types), np.nan)
        for seconds in self.horizons_s:
            rows[f"{seconds}s/min_ade"] = groups.min_ade(seconds)
            rows[f"{seconds}s/min_fde"] = groups.min_fde(seconds)
            rows[f"{seconds}s/miss_rate"] = groups.missed(seconds)
            rows[f"{seconds}s/overlap_rate"] = np.where(has_sizes, overlap_s <= seconds, np.nan)
        return rows

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        has_sizes = np.isfinite(rows[f"{seconds}s/overlap_rate"]).any()
        names = [name for name in ERRORS if has_sizes or name != "overlap_rate"]
        table = np.array([rows[f"{seconds}s/{name}"] for name in names])  # [names, groups]
        values, counts = np.nan_to_num(table), np.isfinite(table).astype(float)

        def means(times: np.ndarray) -> dict[str, float]:
            weight = times[scene].astype(float)
            with np.errstate(invalid="ignore"):
                return dict(zip(names, (values @ weight / (counts @ weight)).tolist(), strict=True))

        return means

    def notes(self, rows: Columns) -> list[str]:
        notes = []
        if left_out := int(np.sum(rows.get("scene_left_out", 0))):
            notes.append(f"Waymo's metrics leave out {left_out} targets. They need --agents scored, and 3 s or more")
        if "type" not in rows:
            return notes
        if untyped := np.count_nonzero(rows["type"] == NO_TYPE):
            notes.append(f"Waymo's metrics leave out {untyped} targets that are none of: {some(TYPES)}")
        if without_size := np.count_nonzero(np.isnan(rows[f"{self.horizons_s[0]}s/overlap_rate"])):
            notes.append(f"overlap_rate leaves out {without_size} targets, whose scenes give no sizes")
        cells = [cell for cell in CELLS if cell.seconds in self.horizons_s and cell.type in rows["type"]]
        if len(cells) < len(CELLS):
            notes.append(f"Waymo's means are of {len(cells)} cells, not 9: a type or a horizon does not occur here")
        for cell in cells:
            if np.isnan(rows[f"{cell.seconds}s/min_fde"][rows["type"] == cell.type]).all():
                notes.append(f"{cell.key('min_fde')} is 0, as Waymo's scorer has it: no true path there is so long")
        return notes


class WaymoPrecision(_ByCell):
    """One row a mode."""

    names = _names(PRECISIONS)
    higher_is_better = True

    def group_rows(self, groups: Groups) -> Columns:
        is_mode, shapes = groups.entry.is_mode, groups.shapes()
        group, mode = np.nonzero(is_mode)
        rows = {
            "type": groups.types[group],
            "shape": shapes[group],
            "leads": mode == 0,
            "confidence": groups.entry.confidence[is_mode],
        }
        for seconds in self.horizons_s:
            counts = groups.is_judged(seconds) & (shapes != NO_SHAPE)
            rows[f"{seconds}s/outcome"] = np.where(counts[group], outcomes(groups.matches(seconds))[is_mode], np.nan)
        return rows

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        outcome = rows[f"{seconds}s/outcome"]
        rankings = []
        for shape in np.unique(rows["shape"]):
            chosen = (rows["shape"] == shape) & np.isfinite(outcome)
            rankings.append(
                Ranking(rows["confidence"][chosen], outcome[chosen], rows["leads"][chosen] > 0, scene[chosen])
            )

        def means(times: np.ndarray) -> dict[str, float]:
            of_shapes = [found for ranking in rankings if (found := ranking.average_precisions(times))]
            values = np.mean(of_shapes, 0).tolist() if of_shapes else [math.nan] * len(PRECISIONS)
            return dict(zip(PRECISIONS, values, strict=True))

        return means
