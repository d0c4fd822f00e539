"""An Arrow file of a store, mapped into memory, and the rows of one that holds scenes."""

import bisect
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data.store.record import TEXTS, arrays_of


def map_file(path: Path) -> pa.Buffer:
    """The mapping keeps these bytes, even if another file takes the name."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def map_table(path: Path) -> pa.Table:
    return as_table(map_file(path))


def as_table(content: pa.Buffer) -> pa.Table:
    table = pa.ipc.open_file(content).read_all()
    table.validate(full=True)
    return table


class Batches:
    """A file's record batches. Most files have one. A large data set has too many to keep open, so none is."""

    def __init__(self, content: pa.Buffer) -> None:
        self._file = pa.ipc.open_file(content)
        lengths = []
        for number in range(self._file.num_record_batches):
            batch = self._file.get_batch(number)
            batch.validate(full=True)
            lengths.append(len(batch))
        self._starts = [0, *itertools.accumulate(lengths)]

    def locate(self, row: int) -> tuple[int, int]:
        """The number of the batch that holds a row, and the row's place in it."""
        number = bisect.bisect_right(self._starts, row) - 1
        return number, row - self._starts[number]

    def batch(self, number: int) -> pa.RecordBatch:
        return self._file.get_batch(number)

    def column(self, name: str) -> np.ndarray:
        return self._file.read_all()[name].to_numpy()


class Shard(Batches):
    def __init__(self, content: pa.Buffer, has_signals: bool) -> None:
        super().__init__(content)
        self._arrays = arrays_of(has_signals)
        self._latest = 0, _Rows(self.batch(0), self._arrays)

    def row(self, row: int) -> dict[str, Any]:
        number, within = self.locate(row)
        latest_number, rows = self._latest
        if number != latest_number:
            rows = _Rows(self.batch(number), self._arrays)
            self._latest = number, rows
        return rows.row(within)


class _Rows:
    """One batch's columns, ready to be sliced."""

    def __init__(self, batch: pa.RecordBatch, arrays: dict[str, Any]) -> None:
        self._texts = {name: batch[name] for name in (*TEXTS, "checksum")}
        lists = {name: batch[name] for name in arrays}
        self._values = {name: column.values.to_numpy() for name, column in lists.items()}
        self._offsets = np.stack([column.offsets.to_numpy() for column in lists.values()], 1)  # [scenes + 1, columns]

    def row(self, i: int) -> dict[str, Any]:
        row = {name: column[i].as_py() for name, column in self._texts.items()}
        starts, stops = self._offsets[i : i + 2].tolist()
        for (name, values), start, stop in zip(self._values.items(), starts, stops, strict=True):
            row[name] = values[start:stop]
        return row
