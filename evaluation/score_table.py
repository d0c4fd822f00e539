"""The rows that metrics have given, as plain numbers, so that they are small and ranks can exchange them."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from evaluation.metrics.base import Columns

_Key = tuple[int, str]  # a metric's number, and the name of one of its columns


class ScoreTable:
    def __init__(self) -> None:
        self.scene_ids: list[str] = []
        self.track_ids: list[str] = []  # one a scored agent
        self.unlabelled: list[str] = []  # scenes with no future
        self.not_finite: list[str] = []  # scenes whose forecasts could not be scored
        self._by_agent: dict[str, array] = defaultdict(partial(array, "d"))
        self._by_metric: dict[_Key, array] = defaultdict(partial(array, "d"))
        self._scene_of_row: dict[_Key, array] = defaultdict(partial(array, "i"))

    def add(self, scene_id: str, track_ids: list[str], by_agent: Columns, by_metric: Mapping[int, Columns]) -> None:
        """`by_agent` has one row a track. `by_metric` has columns of any length."""
        scene = len(self.scene_ids)
        self._add_agents(track_ids, by_agent | {"scene": np.full(len(track_ids), scene)})
        for number, columns in by_metric.items():
            for name, values in columns.items():
                self._by_metric[number, name].extend(values.tolist())
                self._scene_of_row[number, name].extend([scene] * len(values))
        self.scene_ids.append(scene_id)

    def extend(self, other: "ScoreTable") -> None:
        """Append the scenes that another rank scored."""
        first_scene = len(self.scene_ids)
        by_agent = {name: other.agent_column(name) for name in list(other._by_agent)}
        self._add_agents(other.track_ids, by_agent | {"scene": other.agent_column("scene") + first_scene})
        for key, values in other._by_metric.items():
            self._by_metric[key].extend(values)
            self._scene_of_row[key].extend(scene + first_scene for scene in other._scene_of_row[key])
        self.scene_ids += other.scene_ids
        self.unlabelled += other.unlabelled
        self.not_finite += other.not_finite

    def agent_column(self, name: str) -> np.ndarray:
        """[agents], with NaN for those that were given no value."""
        values = np.array(self._by_agent.get(name, ()), np.float64)
        return np.append(values, np.full(len(self.track_ids) - len(values), np.nan))

    def metric_columns(self, number: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each column of a metric, and the scene of each of its rows."""
        keys = [key for key in self._by_metric if key[0] == number]
        return {key[1]: (np.array(self._by_metric[key]), np.array(self._scene_of_row[key], int)) for key in keys}

    def _add_agents(self, track_ids: list[str], columns: Columns) -> None:
        for name, values in columns.items():
            column = self._by_agent[name]
            if lacking := len(self.track_ids) - len(column):  # earlier agents that had no such value
                column.fromlist([np.nan] * lacking)
            column.fromlist(values.tolist())
        self.track_ids += track_ids
