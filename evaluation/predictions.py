"""Files of paths: our predictions, anyone's official Argoverse submission, and the published labels.

Ours have the columns of an Argoverse 2 submission. A file's paths wait on disk while it is open, so that one of any
size and order needs little memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data import limits
from data.readers.files import read_batches, require_columns, truths, unpacked_bytes
from data.spec import AV1, Spec
from data.vocabulary import Horizon, Kind, Role
from evaluation.forecast import FOCAL, Forecast
from evaluation.truth import Truth
from utils.errors import UserError, some
from utils.files import Spool, atomic

# --- Reading any file of paths, one a row ---


VERSION_KEY, VERSION = b"lanecast_predictions_version", 1
H5_NAME = "argoverse_forecasting"
ID_COLUMNS = ("scenario_id", "track_id")
FOCAL_COLUMN = "is_focal_track"  # of the published labels
_CHUNK_ROWS = 1024


class Chunk(NamedTuple):
    scenes: list[str]
    tracks: list[str]
    prob: np.ndarray  # [rows]
    xy: np.ndarray  # [rows, steps, 2]


class PathTable:
    """An open file of paths, by scene. `columns` names a Parquet file's x and y, then its probability if it has one.

    FOCAL_COLUMN may stand in the probability's place. It is read as 0 or 1, and a file without it has 0 throughout.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.steps = path, 0
        self._spool = Spool()
        self.metadata: dict[bytes, bytes] = {}  # of a Parquet file
        self.scenes: dict[str, int] = {}
        tracks: dict[str, int] = {}
        scene_codes, track_codes, prob = [], [], []
        try:
            for chunk in self._chunks(columns):
                self._check(chunk)
                scene_codes.append(np.array([self.scenes.setdefault(s, len(self.scenes)) for s in chunk.scenes], "i4"))
                track_codes.append(np.array([tracks.setdefault(t, len(tracks)) for t in chunk.tracks], "i4"))
                prob.append(chunk.prob.copy())
                self._spool.append(chunk.xy.tobytes())
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        except FileNotFoundError:
            raise UserError(f"{path} does not exist.") from None
        except (OSError, ValueError, TypeError, pa.ArrowException) as error:
            raise UserError(f"{path} is truncated, or not a Parquet or HDF5 file of paths ({error})") from error
        if not self.scenes:
            raise UserError(f"{path} has no rows.")
        scene = np.concatenate(scene_codes)
        self._order, self._starts = np.argsort(scene, kind="stable"), np.append(0, np.bincount(scene).cumsum())
        self._track, self._track_ids, self._prob = np.concatenate(track_codes), list(tracks), np.concatenate(prob)

    def read(self, scene_id: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each track's paths, [rows, steps, 2], and their probabilities, in the file's order."""
        by_track = self._rows_by_track(scene_id)
        return {track: (np.array([self._path(r) for r in rows]), self._prob[rows]) for track, rows in by_track.items()}

    def track_ids(self, scene_id: str) -> list[str]:
        return list(self._rows_by_track(scene_id))

    def _rows_by_track(self, scene_id: str) -> dict[str, list[int]]:
        code = self.scenes[scene_id]
        by_track: dict[str, list[int]] = {}
        for row in self._order[self._starts[code] : self._starts[code + 1]].tolist():
            by_track.setdefault(self._track_ids[self._track[row]], []).append(row)
        return by_track

    def _chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        with self.path.open("rb") as file:
            if file.read(4) == b"\x89HDF":
                return _h5_chunks(self.path)
        self.metadata = pq.read_metadata(self.path).metadata or {}
        return _parquet_chunks(self.path, columns)

    def _path(self, row: int) -> np.ndarray:
        size = self.steps * 2 * np.dtype(np.float64).itemsize
        return np.frombuffer(self._spool.read(row * size, size), np.float64).reshape(-1, 2)

    def _check(self, chunk: Chunk) -> None:
        self.steps = self.steps or chunk.xy.shape[1]
        if chunk.xy.shape[1] != self.steps:
            raise UserError(f"scene {chunk.scenes[0]} has paths of {chunk.xy.shape[1]} points, others of {self.steps}")
        sound = np.isfinite(chunk.xy).all((1, 2)) & np.isfinite(chunk.prob) & (chunk.prob >= 0)
        if not sound.all():
            raise UserError(
                f"scene {chunk.scenes[sound.argmin()]} has a value that is not finite, or a probability below 0"
            )


def _parquet_chunks(path: Path, columns: Sequence[str]) -> Iterator[Chunk]:
    schema = pq.read_schema(path)
    required = [name for name in (*ID_COLUMNS, *columns) if name != FOCAL_COLUMN]
    require_columns(schema.names, required)
    if (version := int((schema.metadata or {}).get(VERSION_KEY, VERSION))) > VERSION:
        raise UserError(f"it has format {version}, and this release reads {VERSION}. Upgrade it.")
    wanted = [name for name in (*ID_COLUMNS, *columns) if name in schema.names]
    for batch in read_batches(path, pq.read_metadata(path), wanted, _CHUNK_ROWS):
        limits.at_most(limits.UNPACKED_BYTES, unpacked_bytes(batch), f"bytes in {len(batch)} rows when unpacked")
        if empty := [name for name in required if batch[name].null_count]:
            raise UserError(f"an empty cell in {some(empty)}")
        scenes, tracks = (batch[name].cast(pa.string()).to_pylist() for name in ID_COLUMNS)
        lengths = np.array([pc.list_value_length(batch[name]) for name in columns[:2]])
        if (uneven := (lengths != lengths[0, 0]).any(0)).any():
            raise UserError(f"scene {scenes[uneven.argmax()]} has a path that is not {lengths[0, 0]} points long")
        xy = np.stack([np.asarray(batch[name].flatten(), np.float64) for name in columns[:2]], -1)
        yield Chunk(scenes, tracks, _weights(batch, columns[2:]), xy.reshape(len(batch), -1, 2))


def _weights(batch: pa.RecordBatch, columns: Sequence[str]) -> np.ndarray:
    """Return the probabilities, or what stands in their place: [rows]."""
    if not columns:
        return np.ones(len(batch))
    if columns[0] != FOCAL_COLUMN:
        return np.asarray(batch[columns[0]], np.float64)
    return (
        truths(batch, FOCAL_COLUMN).astype(np.float64) if FOCAL_COLUMN in batch.schema.names else np.zeros(len(batch))
    )


def _h5_chunks(path: Path) -> Iterator[Chunk]:
    import h5py

    steps = AV1.pred_len  # the file is Argoverse 1's, and does not say
    with h5py.File(path, "r") as file:
        if H5_NAME not in file:
            raise UserError(f"no data set {H5_NAME}; it holds {some(file)}")
        table = file[H5_NAME]
        if table.ndim != 2 or table.shape[1] not in (3, 4) or len(table) % steps:
            raise UserError(f"its shape is {table.shape}, not [modes x {steps}, 4]")
        for start in range(0, len(table), _CHUNK_ROWS * steps):
            rows = table[start : start + _CHUNK_ROWS * steps].astype(np.float64).reshape(-1, steps, table.shape[1])
            if not (rows[..., 0] == np.floor(rows[:, :1, 0])).all():
                raise UserError(f"its rows do not come in runs of {steps} with one whole sequence id")
            prob = rows[:, 0, 3] if table.shape[1] == 4 else np.ones(len(rows))  # the official writer may omit them
            yield Chunk([f"{number:.0f}" for number in rows[:, 0, 0]], [FOCAL] * len(rows), prob, rows[..., 1:3])


# --- Prediction files ---


COLUMNS = ("predicted_trajectory_x", "predicted_trajectory_y", "probability")
Writer = Callable[[Forecast], None]
_SCHEMA = pa.schema(
    [*((name, pa.string()) for name in ID_COLUMNS), ("probability", pa.float64())]
    + [(name, pa.list_(pa.float64())) for name in COLUMNS[:2]],
    {VERSION_KEY: str(VERSION)},
)
_GROUP_ROWS = 4096  # that wait to be written. A Parquet writer keeps some kilobytes for each group
_SUM_TOLERANCE = 0.01  # wide enough for probabilities that were rounded
# What our own files say of themselves, in Parquet's metadata. Each key is optional.
_JOINT, _DATA_SET, _OBS_LEN = b"lanecast_joint", b"lanecast_data_set", b"lanecast_obs_len"
_INTERACTIVE, _SEEN = b"lanecast_interactive", b"lanecast_seen"


class PredictionFile(PathTable):
    """Our predictions.parquet, or an Argoverse submission."""

    only_targets = False  # whether its format allows no agents but the scored ones
    allows_copies = False  # whether its format lets a track have the same mode twice

    def __init__(self, path: Path) -> None:
        super().__init__(path, COLUMNS)
        self.joint = {b"true": True, b"false": False}.get(self.metadata.get(_JOINT, b""))
        self.interactive = True if _INTERACTIVE in self.metadata else None  # as in a `Spec`; None if it does not say
        self.seen = int(self.metadata.get(_SEEN, 0))  # how many of its scenes its model had trained on
        self.notes: list[str] = []  # on how it was read
        self.read_as_worlds: dict[str, bool] = {}  # by scene with several tracks, if the file does not say

    def horizon(self, spec: Spec) -> Horizon:
        """Return the data set's horizon, unless the file says that it was made from a shorter one."""
        obs_len = self.metadata.get(_OBS_LEN, b"")
        if self.metadata.get(_DATA_SET) == spec.name.encode() and obs_len.isdigit():
            return Horizon(int(obs_len), self.steps)
        return spec.horizon

    def forecast(self, scene_id: str, focal_id: str = FOCAL, steps: int | None = None) -> Forecast:
        """Read one scene. A track with fewer modes than another repeats its first, with no probability."""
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
        joint = bool(self.joint)
        if self.joint is None and len(prob) > 1:  # an official submission shows its worlds by their probabilities
            joint = self.read_as_worlds[scene_id] = bool((prob == prob[0]).all())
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
def write_parquet(path: Path, spec: Spec | None = None, seen: int = 0) -> Iterator[Writer]:
    """Yield a function that adds one forecast to a Parquet file. `seen` is as in a `PredictionFile`."""
    waiting: list[Forecast] = []
    joint_values: set[bool] = set()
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
        joint_values.add(bool(forecast.joint))
        rows += forecast.prob.size
        if rows >= _GROUP_ROWS:
            flush()

    with pq.ParquetWriter(path, _SCHEMA, use_dictionary=list(ID_COLUMNS), write_statistics=False) as writer:
        yield add
        flush()
        metadata = {} if spec is None else {_DATA_SET: spec.name, _OBS_LEN: str(spec.obs_len)}
        if spec is not None and spec.interactive:
            metadata[_INTERACTIVE] = "true"
        if seen:
            metadata[_SEEN] = str(seen)
        if len(joint_values) == 1:
            metadata[_JOINT] = str(joint_values.pop()).lower()
        writer.add_key_value_metadata(metadata)


@contextmanager
def write_predictions(path: Path, spec: Spec | None = None, seen: int = 0) -> Iterator[Writer]:
    with atomic(path) as scratch, write_parquet(scratch, spec, seen) as add:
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


# --- The published labels of Argoverse 2's test split ---


class LabelFile(PathTable):
    def __init__(self, path: Path) -> None:
        super().__init__(path, ("gt_trajectory_x", "gt_trajectory_y", FOCAL_COLUMN))

    def paths(self, scene_id: str, steps: int) -> dict[str, np.ndarray]:
        """Return each track's true path, [steps, 2]. A row may be repeated, but not contradicted."""
        return self._one_path_each(scene_id, self.read(scene_id), steps)

    def truth(self, scene_id: str, steps: int, agents: str) -> Truth:
        """Return a scene's truth from the labels alone, which do not say what kind an agent is."""
        tracks = self.read(scene_id)
        paths = self._one_path_each(scene_id, tracks, steps)
        flagged = [track for track, (_, is_focal) in tracks.items() if is_focal.any()]
        focal = flagged if len(flagged) == 1 else []
        if agents == "focal" and not focal:
            if len(paths) > 1:
                raise UserError(
                    f"the labels have several tracks in scene {scene_id}, and do not say which is focal. "
                    "Add --features_dir, or --agents scored."
                )
            focal = list(paths)
        others = [] if agents == "focal" else [track for track in paths if track not in focal]
        role = np.array([Role.FOCAL] * len(focal) + [Role.SCORED] * len(others))
        xy = np.array([paths[track] for track in focal + others])
        return Truth(scene_id, focal + others, np.full(len(xy), Kind.UNKNOWN), role, xy, np.ones(xy.shape[:2], bool))

    def _one_path_each(
        self, scene_id: str, tracks: dict[str, tuple[np.ndarray, np.ndarray]], steps: int
    ) -> dict[str, np.ndarray]:
        paths = {}
        for track, (rows, _) in tracks.items():
            if (rows != rows[0]).any():
                raise UserError(f"{self.path} has different labels for track {track} of scene {scene_id}.")
            paths[track] = rows[0, :steps]
        return paths
