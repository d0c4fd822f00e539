"""Files of paths, one a row, by scene. The paths wait on disk, so a file of any size and order needs little memory."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data import limits
from data.readers.parquet import read_batches, unpacked_bytes
from data.readers.reading import require_columns, truths
from data.spec import AV1
from evaluation.forecast import FOCAL
from utils.errors import UserError, some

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


class _Spool:
    """Bytes that wait in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> None:
        try:
            while content:  # a disk that is filling up takes only a part
                content = content[self._file.write(content) :]
        except OSError as error:
            raise UserError(
                f"its paths cannot be put in the temporary folder {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or name another folder in TMPDIR."
            ) from error

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


class PathTable:
    """`columns` names a Parquet file's x and y, then its probability if it has one. An HDF5 file has no names.

    FOCAL_COLUMN may stand in the probability's place. It is read as 0 or 1, and a file without it has 0 throughout.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.steps = path, 0
        self._spool = _Spool()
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
        """Each track's paths, [rows, steps, 2], and their probabilities, in the file's order."""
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
    """[rows]: the probabilities, or what stands in their place."""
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
