"""Writing one Arrow file of a store, a few rows at a time, and checking one that is already there."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from data.store.manifest import Entry
from utils.files import put_in_place, scratch_beside, writing

_BLOCK_BYTES = 2**20


class TableFile:
    """The rows wait in a scratch file, which takes the name `path` only in `keep`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.rows = path, 0
        self._scratch = scratch
        self._writer: pa.RecordBatchFileWriter | None = None

    def add(self, tables: list[pa.Table]) -> None:
        """These become one record batch."""
        table = pa.concat_tables(tables).combine_chunks()
        with writing(self.path):
            self._writer = self._writer or pa.ipc.new_file(str(self._scratch), table.schema)
            self._writer.write_table(table)
        self.rows += len(table)

    def keep(self) -> Entry:
        """A file that already holds these bytes is left alone."""
        assert self._writer is not None
        with writing(self.path):
            self._writer.close()
            self._writer = None  # which closes its file
            entry = {"file": self.path.name, "bytes": self._scratch.stat().st_size, "crc32": _crc32(self._scratch)}
            if not holds(self.path.parent, entry):
                put_in_place(self._scratch, self.path)
        return entry


@contextmanager
def table_file(path: Path) -> Iterator[TableFile]:
    with scratch_beside(path) as scratch:
        yield TableFile(path, scratch)


def write_table(path: Path, table: pa.Table) -> Entry:
    with table_file(path) as file:
        file.add([table])
        return file.keep()


def holds(folder: Path, entry: Entry | None) -> bool:
    """Whether the folder has this file, undamaged."""
    if entry is None or not (folder / entry["file"]).is_file():
        return False
    return _crc32(folder / entry["file"]) == entry["crc32"]


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value
