"""Argoverse 1 CSV files, as downloaded or as a spreadsheet or script saved them again."""

import csv
import io
import re

import pyarrow as pa
from pyarrow import csv as arrow_csv

from data import limits
from data.readers.reading import decode, require_columns
from utils.errors import UserError

_TEXT = pa.dictionary(pa.int32(), pa.string())
COLUMNS = {
    "TIMESTAMP": pa.float64(),
    "TRACK_ID": _TEXT,
    "OBJECT_TYPE": _TEXT,
    "X": pa.float64(),
    "Y": pa.float64(),
    "CITY_NAME": _TEXT,
}
_HEADER = ",".join(COLUMNS).encode() + b"\n"
_READ = arrow_csv.ReadOptions(use_threads=False)
_CONVERT = arrow_csv.ConvertOptions(column_types=COLUMNS, null_values=[])
_HEADER_WITHIN_LINES = 50


def read_table(raw: bytes) -> pa.Table:
    if len(raw) > limits.ROWS:
        limits.at_most(limits.ROWS, raw.count(b"\n"), "rows")
    if raw.startswith(_HEADER) and b" " not in raw:
        try:
            return arrow_csv.read_csv(pa.BufferReader(raw), _READ, convert_options=_CONVERT)
        except pa.ArrowInvalid:
            pass  # the careful reader mends it, or names the line
    try:
        return _read_carefully(decode(raw))
    except csv.Error as error:
        raise UserError(f"not a CSV file ({error})") from error


def _read_carefully(text: str) -> pa.Table:
    source = io.StringIO(text, newline=None)
    header_line, delimiter, names = _find_header(source)
    require_columns(names, COLUMNS)
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise UserError(f"two columns are named {twice[0]}")
    places = [names.index(name) for name in COLUMNS]
    columns: dict[str, list] = {name: [] for name in COLUMNS}
    for line, row in enumerate(csv.reader(source, delimiter=delimiter, skipinitialspace=True), header_line + 1):
        limits.at_most(limits.ROWS, line, "rows")
        if not "".join(row).strip() or (row[0].startswith("#") and len(row) < len(names)):  # a comment, not #N/A
            continue
        if len(row) <= max(places):
            raise UserError(f"line {line} has {len(row)} of {len(names)} fields: is the file truncated?")
        if any(cell.strip() for cell in row[len(names) :]):
            raise UserError(f"line {line} has more fields than the header: are there decimal commas without quotes?")
        if _name(row[places[0]]) == "TIMESTAMP":  # the header again, where files were joined
            continue
        for (name, kind), place in zip(COLUMNS.items(), places, strict=True):
            cell = row[place].strip()
            columns[name].append(cell if kind == _TEXT else _number(cell, name, line))
    return pa.table(columns, pa.schema(COLUMNS))


def _find_header(source: io.StringIO) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the names; `source` is left just after it."""
    for line in range(1, _HEADER_WITHIN_LINES + 1):
        text = source.readline()
        for delimiter in ",;\t|":
            names = [_name(cell) for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
            if len(COLUMNS.keys() & names) >= 3:
                return line, delimiter, names
    raise UserError(f"no header with {', '.join(COLUMNS)} in its first {_HEADER_WITHIN_LINES} lines")


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip()).upper()


def _number(cell: str, column: str, line: int) -> float:
    text = re.sub(r"[\s'’]", "", cell).replace("−", "-")
    if "," in text and "." in text:  # the later of the two is the decimal mark
        text = text.replace("," if text.rfind(",") < text.rfind(".") else ".", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise UserError(f"line {line}: {column} is {cell!r}, not a finite number") from None
