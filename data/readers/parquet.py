"""Reading Parquet within a bound on memory. A small file can stand for a huge table, by repeating one long value."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data import limits

_BATCH_BYTES = limits.UNPACKED_BYTES // 4
_BUFFER_BYTES = 2**20
_NUMBER_BYTES = 8


def read_batches(source: Any, metadata: pq.FileMetaData, names: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
    """These columns, at most `rows` at a time. Text comes as dictionaries, which hold each distinct value once."""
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
    """Its size with each dictionary written out, which is found without writing any out."""
    total = batch.nbytes
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            lengths = pc.binary_length(column.dictionary.cast(pa.large_binary()))
            total += pc.sum(lengths.take(column.indices)).as_py() or 0
    return total
