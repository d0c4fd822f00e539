"""What every reader needs: errors that name the file, text from bytes, and Arrow columns of any type."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data import limits
from utils.errors import UserError, some

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


@contextmanager
def errors_name_file(path: Path | str) -> Iterator[None]:
    """Report whatever goes wrong in the block as a fault of this file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{path}: the file is missing") from error
    except RecursionError as error:
        raise UserError(f"{path}: nested too deeply") from error
    except (OSError, ValueError, OverflowError, pa.ArrowException, ParseError) as error:
        raise UserError(f"{path}: unreadable, truncated or damaged ({str(error).strip()})") from error


def encoding_of(raw: bytes) -> str:
    fits = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1)  # the best first
    found = max(fits, key=lambda fit: fit.encoding == "utf_8" and not raw.isascii(), default=None)  # seldom by chance
    if found is None:
        raise UserError("it is not text in UTF-8, UTF-16 or Windows' Western encoding")
    return found.encoding


def decode(raw: bytes) -> str:
    """Turn a file's bytes into text."""
    return raw.decode(encoding_of(raw)).removeprefix("\ufeff")


def require_columns(found: Iterable[str], wanted: Iterable[str]) -> None:
    found = list(found)
    if missing := [name for name in wanted if name not in found]:
        raise UserError(f"no column {some(missing)}; its columns are {some(found, 20)}")


def require_distinct(found: Sequence[object], meanings: Sequence[str]) -> None:
    """Refuse two columns that stand for the same thing. `meanings` says what each of those `found` does."""
    for meaning in meanings:
        rivals = [str(name) for name, its_meaning in zip(found, meanings, strict=True) if its_meaning == meaning]
        if len(rivals) > 1:
            raise UserError(f"the columns {' and '.join(map(repr, rivals))} each give {meaning}. Keep one of them")


def numbers(table: pa.Table, name: str) -> np.ndarray:
    """Return a column as float64, however it was stored. An empty cell is NaN."""
    column = table[name]
    return (column if column.type == pa.float64() else column.cast(pa.float64())).to_numpy()


def truths(table: pa.Table | pa.RecordBatch, name: str) -> np.ndarray:
    """Return a column as bool, whether it was stored as such, as numbers or as text. An empty cell is False."""
    column = table[name]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return np.asarray(column.cast(pa.bool_()).fill_null(False))


def labels(table: pa.Table, name: str) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct texts, and each row's index among them. An empty cell is ''."""
    column = table[name].combine_chunks()
    if not _is_tidy_dictionary(column):
        column = column.cast(pa.string()).fill_null("").dictionary_encode()
    return column.dictionary.to_pylist(), column.indices.to_numpy()


def _is_tidy_dictionary(column: pa.Array) -> bool:
    """Whether it is a dictionary of texts, with no empty cell and no text that is never used."""
    if not pa.types.is_dictionary(column.type) or column.type.value_type != pa.string():
        return False
    if column.null_count or column.dictionary.null_count:
        return False
    return bool(np.bincount(column.indices.to_numpy(), minlength=len(column.dictionary)).all())


# --- Parquet within a bound on memory. A small file can stand for a huge table, by repeating one long value ---


_BATCH_BYTES = limits.UNPACKED_BYTES // 4
_BUFFER_BYTES = 2**20
_NUMBER_BYTES = 8


def read_batches(source: Any, metadata: pq.FileMetaData, names: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield these columns, at most `rows` at a time. Text comes as dictionaries, which hold each value once."""
    dictionaries, row_bytes = [], 0
    for number in range(metadata.num_columns):
        column = metadata.schema.column(number)
        if column.path not in names and column.path.partition(".")[0] not in names:
            continue
        chunks = [metadata.row_group(group).column(number) for group in range(metadata.num_row_groups)]
        is_text = column.physical_type == "BYTE_ARRAY"
        is_delta = is_text and any(name.startswith("DELTA") for chunk in chunks for name in chunk.encodings)
        if is_text and not is_delta and not column.max_repetition_level:
            dictionaries.append(column.path)
            continue
        # Other text may repeat one value that is as long as all that the file holds of its column.
        longest = max((chunk.total_uncompressed_size for chunk in chunks), default=0) if is_text else column.length
        values_a_row = sum(chunk.num_values for chunk in chunks) // max(metadata.num_rows, 1)  # a list has many
        row_bytes += max(longest, _NUMBER_BYTES) * values_a_row
    limits.at_most(limits.UNPACKED_BYTES, row_bytes, "bytes in one row when unpacked")
    rows = max(1, min(rows, _BATCH_BYTES // max(row_bytes, 1)))
    options = {"read_dictionary": dictionaries, "pre_buffer": False, "buffer_size": _BUFFER_BYTES}
    with pq.ParquetFile(source, metadata=metadata, **options) as file:
        yield from file.iter_batches(rows, columns=list(names), use_threads=False)


def unpacked_bytes(batch: pa.RecordBatch) -> int:
    """Return a batch's size with each dictionary written out, without writing any out."""
    total = batch.nbytes
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            lengths = pc.binary_length(column.dictionary.cast(pa.large_binary()))
            total += pc.sum(lengths.take(column.indices)).as_py() or 0
    return total
