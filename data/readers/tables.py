"""A user's table, from a CSV or Parquet file: its cells, its columns by what they mean, and its numbers."""

import csv
import io
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd

from data.readers.files import decode, require_distinct
from utils.errors import UserError, some

_HEADER_WITHIN_LINES = 50

_SAMPLE_LETTERS = 100_000  # from which the delimiter is found


@dataclass(frozen=True)
class Meaning:
    """The names that a column may have. Only letters and digits count, so `Track ID` and `trackId` are `track_id`."""

    names: str  # with spaces between. Those after a ">" count only if there is none of those before it
    units: Mapping[str, float] = field(default_factory=dict)  # that may end a name, each with its size in our unit


class TableColumn(NamedTuple):
    name: str  # as the table has it
    cells: pd.Series
    alias: str  # which of its meaning's names it has
    unit: float | None  # None if its name states none


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame  # its index is the number by which a message names each row
    delimiter: str | None = None  # of a text file, whose cells are all text

    def place(self, row: object) -> str:
        """Name a row for a message."""
        return f"{'line' if self.delimiter else 'row'} {row}"

    def columns(self, meanings: Mapping[str, Meaning], required: Sequence[str]) -> dict[str, TableColumn]:
        """Find the columns, by their meanings."""
        found = _find_columns(list(self.frame.columns), meanings)
        for meaning in required:
            if meaning not in found:
                names = meanings[meaning].names.replace(">", "").split()
                wanted = f"for {meaning}, such as {some(names, 5)}" if len(names) > 1 else names[0]
                raise UserError(f"no column {wanted}. Its columns are {some(self.frame, 20)}")
        return {
            meaning: TableColumn(str(self.frame.columns[place]), self.frame.iloc[:, place], alias, unit)
            for meaning, (place, alias, unit) in found.items()
        }

    def unread(self, columns: Mapping[str, TableColumn]) -> list[str]:
        """Return a note on the other columns, if there are any."""
        read = {column.name for column in columns.values()}
        others = [name for name in map(str, self.frame.columns) if name and name not in read]
        return [f"the columns {some(others, 20)} are not read"] if others else []


def table_of(frame: pd.DataFrame) -> Table:
    """Wrap a data frame. A named index, such as (time, track_id), counts as columns."""
    is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
    frame = frame.reset_index(drop=not is_named)
    return Table(frame.set_axis(frame.index + 1))


def read_table(path: Path, meanings: Mapping[str, Meaning]) -> Table:
    """Read a Parquet or CSV file."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return table_of(pd.read_parquet(path))
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".gz", ".zip"):
        raise UserError("it is a workbook or an archive. Save it as a plain CSV or Parquet file")
    return parse_table(path.read_bytes(), meanings)


def parse_table(raw: bytes, meanings: Mapping[str, Meaning]) -> Table:
    """Read a table of text. Its header is the line near its top that names the most of the `meanings`."""
    cells, delimiter = read_cells(decode(raw))
    top = cells.loc[:_HEADER_WITHIN_LINES]
    named = [sum(any(_match(cell, one) for cell in row) for one in meanings.values()) for row in top.to_numpy()]
    if not any(named):
        raise UserError(f"no header with columns such as {some(meanings, 6)} in its first {_HEADER_WITHIN_LINES} lines")
    place = named.index(max(named))
    header, rows = cells.iloc[place], cells.iloc[place + 1 :]
    width = np.flatnonzero(header != "")[-1] + 1
    is_comment = rows[0].str.match(r"#\s|#$") | (rows[0].str.startswith("#") & (rows.iloc[:, 1:2] == "").all(axis=1))
    rows = rows[~is_comment & (rows != header).any(axis=1)]  # the header comes again where files were joined
    if (too_long := (rows.iloc[:, width:] != "").any(axis=1)).any():
        raise UserError(f"line {too_long.idxmax()} has more fields than the header. Are decimal commas not quoted?")
    return Table(rows.iloc[:, :width].set_axis(header[:width].tolist(), axis=1), delimiter)


def read_cells(text: str) -> tuple[pd.DataFrame, str]:
    """Split a table into cells of text, by line number and without its empty rows, and name its delimiter."""
    if not text.strip():
        raise UserError("it is empty")
    text = io.StringIO(text, newline=None).read()
    rows: dict[int, list[str]] = {}
    try:
        with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as database:
            sample = Path(folder, "sample.csv")
            sample.write_text(text[: text.find("\n", _SAMPLE_LETTERS) + 1 or None], "utf-8")
            query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, null_padding = true, parallel = false)"
            ((delimiter,),) = database.execute(query, [str(sample)]).fetchall()
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            rows[reader.line_num] = row[0].split() if len(row) == 1 else row  # a single cell may be parted by spaces
    except (duckdb.Error, csv.Error) as error:
        raise UserError(f"it is not a table of text ({str(error).splitlines()[0]})") from error
    width = max(map(len, rows.values()))
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows.values()], list(rows), dtype=str)
    cells = cells.apply(lambda column: column.str.strip())
    return cells[(cells != "").any(axis=1)], delimiter


def _find_columns(names: Sequence[object], meanings: Mapping[str, Meaning]) -> dict[str, tuple[int, str, float | None]]:
    """Return, for each meaning that some name has, the name's place, its alias and its unit."""
    found = {}
    for key, meaning in meanings.items():
        matches = {place: match for place, name in enumerate(names) if (match := _match(name, meaning))}
        if matches:
            best_rank = min(match.rank for match in matches.values())
            best = [place for place, match in matches.items() if match.rank == best_rank]
            require_distinct([names[place] for place in best], [key] * len(best))
            found[key] = best[0], matches[best[0]].alias, matches[best[0]].unit
    return found


class _Match(NamedTuple):
    rank: int  # 0 is the best
    alias: str
    unit: float | None


def _match(name: object, meaning: Meaning) -> _Match | None:
    letters = _letters(name)
    for rank, aliases in enumerate(meaning.names.split(">")):
        for alias in aliases.split():
            unit = letters.removeprefix(_letters(alias))
            if letters.startswith(_letters(alias)) and (not unit or unit in meaning.units):
                return _Match(rank, alias, meaning.units.get(unit))
    return None


def _letters(name: object) -> str:
    spelt_out = str(name).lower().replace("µ", "u").replace("μ", "u").replace("°", "deg")
    return re.sub(r"[\W_]", "", spelt_out)


# --- Cells as numbers and as text, however they were written ---


LENGTH_UNITS = {"m": 1.0, "meters": 1.0, "metres": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_WITH_POINT = r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?"  # as in 1,234.5
_WITH_COMMA = r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"  # as in 1.234,5


def is_text(column: TableColumn) -> bool:
    return column.cells.dtype.kind in "OSU"


def texts(column: TableColumn) -> np.ndarray:
    """Return a column as text, [rows], with "" for an empty cell. A whole number has no decimals."""
    cells = column.cells.convert_dtypes() if column.cells.dtype.kind == "f" else column.cells
    return cells.astype(str).str.strip().where(cells.notna(), "").to_numpy(object)


def cell_numbers(table: Table, columns: Mapping[str, TableColumn]) -> dict[str, np.ndarray]:
    """Return each column in float64, [rows], in our unit where its name states one. An empty cell is NaN."""
    as_text = {key: _tidy(column) for key, column in columns.items() if is_text(column)}
    has_decimal_comma = _has_decimal_comma(table, [(columns[key].name, cells) for key, cells in as_text.items()])
    found = {}
    for key, column in columns.items():
        cells = column.cells
        if key in as_text:
            cells = as_text[key].str.replace("." if has_decimal_comma else ",", "").str.replace(",", ".")
            is_wrong = pd.to_numeric(cells, errors="coerce").isna() & (cells != "")
            if is_wrong.any():
                row = is_wrong.idxmax()
                raise UserError(f"{table.place(row)}: {column.name} is {column.cells[row]!r}, not a number")
            cells = cells.replace("", "nan")
        found[key] = cells.astype("float64").to_numpy() * (column.unit or 1)
    return found


def _tidy(column: TableColumn) -> pd.Series:
    """Remove the spaces and apostrophes that group digits."""
    cells = pd.Series(texts(column), column.cells.index, str).str.lower()
    cells = cells.str.replace("[ \u00a0\u202f'’]", "", regex=True).str.replace("−", "-")
    return cells.mask(cells.isin(_EMPTY), "")


def _has_decimal_comma(table: Table, columns: list[tuple[str, pd.Series]]) -> bool:
    """Whether the table's decimal mark is a comma. One table has one decimal mark."""

    def first(fits: str, but_not: str | None = None) -> str | None:
        """Name a cell of one form, which is not also of the other."""
        for name, cells in columns:
            found = cells.str.fullmatch(fits) & (but_not is None or ~cells.str.fullmatch(but_not))
            if found.any():
                return f"{table.place(found.idxmax())}: {name} is {cells[found.idxmax()]!r}"
        return None

    if not any(cells.str.contains(",", regex=False).any() for _, cells in columns):
        return False
    point, comma = first(_WITH_POINT, _WITH_COMMA), first(_WITH_COMMA, _WITH_POINT)
    if point and comma:
        raise UserError(f"it has both decimal points ({point}) and decimal commas ({comma}). Use one of them")
    if not point and not comma and table.delimiter != ";":
        raise UserError(f"{first('.*,.*')}, in which the comma may group digits or be decimal. Write plain numbers")
    return not point


def require_cells(table: Table, is_sound: np.ndarray, column: TableColumn) -> None:
    """Refuse the first row for which `is_sound`, [rows], is False."""
    if not is_sound.all():
        row = table.frame.index[is_sound.argmin()]
        raise UserError(f"{table.place(row)}: {column.name} is empty, or not finite. Is the file truncated?")
