"""Prediction files: ours, which have the columns of an Argoverse 2 submission, and anyone's official submission."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data.spec import AV1, Spec
from data.vocabulary import Horizon
from evaluation.forecast import FOCAL, Forecast
from evaluation.path_table import ID_COLUMNS, VERSION, VERSION_KEY, PathTable
from evaluation.worlds import are_worlds
from utils.errors import UserError
from utils.files import atomic

COLUMNS = ("predicted_trajectory_x", "predicted_trajectory_y", "probability")
Writer = Callable[[Forecast], None]
_SCHEMA = pa.schema(
    [*((name, pa.string()) for name in ID_COLUMNS), ("probability", pa.float64())]
    + [(name, pa.list_(pa.float64())) for name in COLUMNS[:2]],
    {VERSION_KEY: str(VERSION)},
)
_GROUP_ROWS = 1024
_SUM_TOLERANCE = 0.01  # wide enough for probabilities that were rounded
# What our own files say of themselves, in Parquet's metadata. Each key is optional.
_JOINT, _DATA_SET, _OBS_LEN = b"lanecast_joint", b"lanecast_data_set", b"lanecast_obs_len"
_INTERACTIVE = b"lanecast_interactive"


class PredictionFile(PathTable):
    only_targets = False  # whether its format allows no agents but the scored ones
    allows_copies = False  # whether its format lets a track have the same mode twice

    def __init__(self, path: Path) -> None:
        super().__init__(path, COLUMNS)
        self.joint = {b"true": True, b"false": False}.get(self.metadata.get(_JOINT, b""))
        self.interactive = True if _INTERACTIVE in self.metadata else None  # as in a `Spec`; None if it does not say
        self.notes: list[str] = []  # on how it was read

    def horizon(self, spec: Spec) -> Horizon:
        """The data set's own, unless the file says that it was made from a shorter one."""
        obs_len = self.metadata.get(_OBS_LEN, b"")
        if self.metadata.get(_DATA_SET) == spec.name.encode() and obs_len.isdigit():
            return Horizon(int(obs_len), self.steps)
        return spec.horizon

    def forecast(self, scene_id: str, focal_id: str = FOCAL, steps: int | None = None) -> Forecast:
        """A track with fewer modes than another repeats its first, with no probability."""
        if steps not in (None, self.steps):
            raise UserError(f"{self.path} predicts {self.steps} steps, not {steps}. Is it for the other data set?")
        if scene_id not in self.scenes:
            raise UserError(f"{self.path} has no scene {scene_id}. Is it for another split?")
        tracks = self.read(scene_id)
        for track, (paths, chances) in tracks.items():
            if not self.allows_copies and _has_copies(paths, chances):
                raise UserError(
                    f"{self.path} repeats rows of track {track or focal_id} in scene {scene_id}: its {len(chances)} "
                    f"probabilities sum to {chances.sum():g}. The copies would push other modes out. Remove them."
                )
        modes = np.arange(max(len(prob) for _, prob in tracks.values()))
        xy = np.array([paths[modes * (modes < len(paths))] for paths, _ in tracks.values()])
        prob = np.array([np.append(p, np.zeros(len(modes) - len(p))) for _, p in tracks.values()])
        if not prob.any(1).all():
            raise UserError(f"{self.path}: the probabilities of a track in scene {scene_id} are all zero.")
        # An official submission has no way to say that it is joint, but for its tracks' shared probabilities.
        joint = len(prob) > 1 and are_worlds(prob) if self.joint is None else self.joint
        return Forecast(scene_id, [track or focal_id for track in tracks], xy, prob, joint=joint)


def _has_copies(paths: np.ndarray, prob: np.ndarray) -> bool:
    """Whether one track's rows were written twice. A model may repeat a mode too, but its probabilities sum to 1."""
    if abs(prob.sum() - 1) < _SUM_TOLERANCE:
        return False
    if len(prob) == AV1.modes and (prob == 1).all():  # six guesses with no probabilities, as Argoverse 1 allows
        return False
    rows = np.column_stack([prob, paths.reshape(len(paths), -1)])[prob > 0]
    return len({row.tobytes() for row in rows}) < len(rows)


@contextmanager
def write_parquet(path: Path, spec: Spec | None = None) -> Iterator[Writer]:
    waiting: list[Forecast] = []
    joint_values: set[bool | None] = set()
    rows = 0

    def flush() -> None:
        nonlocal rows
        if waiting:
            writer.write_table(_table(waiting))
        waiting.clear()
        rows = 0

    def add(forecast: Forecast) -> None:
        nonlocal rows
        xy, prob = forecast.xy.copy(), forecast.prob.copy()  # which lets its batch go
        waiting.append(Forecast(forecast.scene_id, forecast.track_ids, xy, prob))
        joint_values.add(forecast.joint)
        rows += forecast.prob.size
        if rows >= _GROUP_ROWS:
            flush()

    with pq.ParquetWriter(path, _SCHEMA, use_dictionary=list(ID_COLUMNS), write_statistics=False) as writer:
        yield add
        flush()
        metadata = {} if spec is None else {_DATA_SET: spec.name, _OBS_LEN: str(spec.obs_len)}
        if spec is not None and spec.interactive:
            metadata[_INTERACTIVE] = "true"
        if joint_values in ({True}, {False}):
            metadata[_JOINT] = str(joint_values.pop()).lower()
        writer.add_key_value_metadata(metadata)


@contextmanager
def write_predictions(path: Path, spec: Spec | None = None) -> Iterator[Writer]:
    with atomic(path) as scratch, write_parquet(scratch, spec) as add:
        yield add


def _table(forecasts: list[Forecast]) -> pa.Table:
    xy = np.concatenate([forecast.xy.reshape(-1, *forecast.xy.shape[2:]) for forecast in forecasts])
    offsets = np.arange(len(xy) + 1, dtype=np.int32) * xy.shape[1]
    columns = [
        [forecast.scene_id for forecast in forecasts for _ in range(forecast.prob.size)],
        [track for forecast in forecasts for track in forecast.track_ids for _ in range(forecast.prob.shape[1])],
        np.concatenate([forecast.prob.ravel() for forecast in forecasts]),
        *(pa.ListArray.from_arrays(offsets, xy[..., axis].ravel()) for axis in (0, 1)),
    ]
    return pa.table(columns, schema=_SCHEMA)
