"""The numbers of a table: each group's mean and spread over its runs, and its difference from the first group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evaluation.comparison.columns import Column
from evaluation.comparison.result import Result
from evaluation.intervals import interval, resampled_means


@dataclass(frozen=True)
class Cell:
    mean: float
    std: float | None  # the sample standard deviation; None for a single run
    difference: float | None  # this mean minus the first group's; None in the first group
    interval: tuple[float, float] | None  # of the difference; None also for a metric that has no totals by scene


@dataclass(frozen=True)
class Row:
    group: str
    runs: int
    cells: list[Cell]  # one a column


@dataclass(frozen=True)
class Summary:
    columns: list[Column]
    rows: list[Row]
    scenes: int
    k: int


def summarise(groups: Mapping[str, Sequence[Result]], columns: list[Column]) -> Summary:
    """The results must be comparable."""
    keys = [column.key for column in columns]
    drawn = {name: _drawn_means(runs, keys) for name, runs in groups.items()} if len(groups) > 1 else {}
    first = next(iter(groups))
    rows = []
    for name, runs in groups.items():
        cells = []
        for key in keys:
            values = _values(runs, key)
            std = float(values.std(ddof=1)) if len(runs) > 1 else None
            difference, bounds = None, None
            if name != first:
                difference = float(values.mean() - _values(groups[first], key).mean())
                if key in drawn[name] and key in drawn[first]:
                    bounds = interval(drawn[name][key] - drawn[first][key])
            cells.append(Cell(float(values.mean()), std, difference, bounds))
        rows.append(Row(name, len(runs), cells))
    any_run = groups[first][0]
    return Summary(columns, rows, len(any_run.scenes.scene_ids), any_run.k)


def _values(runs: Sequence[Result], key: str) -> np.ndarray:
    """[runs]."""
    return np.array([run.values[key] for run in runs])


def _drawn_means(runs: Sequence[Result], keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Each metric's mean over the runs, at each draw of the scenes: [draws].

    Every call draws the same scenes, which is what pairs one group with another.
    """
    keys = [key for key in keys if all(key in run.scenes.totals for run in runs)]
    if not keys:
        return {}
    totals = [run.scenes.totals[key] for key in keys for run in runs]
    means = resampled_means(totals).reshape(-1, len(keys), len(runs))  # [draws, metrics, runs]
    return dict(zip(keys, means.mean(2).T, strict=True))
