"""What every reader needs: errors that name the file, text in any encoding, and columns of any type."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from utils.errors import UserError, some


@contextmanager
def blame(path: Path | str) -> Iterator[None]:
    """Report whatever goes wrong in the block as a fault of this file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{path}: the file is missing") from error
    except RecursionError as error:
        raise UserError(f"{path}: nested too deeply") from error
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        raise UserError(f"{path}: unreadable, truncated or damaged ({str(error).strip()})") from error


def decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if 0 in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def require_columns(found: Iterable[str], wanted: Iterable[str]) -> None:
    found = list(found)
    if missing := [name for name in wanted if name not in found]:
        raise UserError(f"no column {some(missing)}; its columns are {some(found, 20)}")


def require_distinct(found: Sequence[object], meanings: Sequence[str]) -> None:
    """No two columns may stand for the same thing. `meanings` says what each of those `found` stands for."""
    for meaning in meanings:
        rivals = [str(name) for name, its_meaning in zip(found, meanings, strict=True) if its_meaning == meaning]
        if len(rivals) > 1:
            raise UserError(f"the columns {' and '.join(map(repr, rivals))} each give {meaning}. Keep one of them")


def numbers(table: pa.Table, name: str) -> np.ndarray:
    """A column as float64, however it was stored; an empty cell is NaN."""
    column = table[name]
    return (column if column.type == pa.float64() else column.cast(pa.float64())).to_numpy()


def truths(table: pa.Table | pa.RecordBatch, name: str) -> np.ndarray:
    """A column as bool, whether it was stored as such, as numbers or as text; an empty cell is False."""
    column = table[name]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return np.asarray(column.cast(pa.bool_()).fill_null(False))


def labels(table: pa.Table, name: str) -> tuple[list[str], np.ndarray]:
    """A column as its distinct texts, and each row's index among them; an empty cell is ''."""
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
