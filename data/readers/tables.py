"""A user's table, from a file or a data frame: its cells, its columns by what they mean, and its numbers."""

import io
import itertools
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import duckdb
import numpy as np
import pandas as pd

from data.readers.files import encoding_of, require_distinct
from utils.errors import UserError, some

TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True)
class Meaning:
    """The names that a column may have. Only letters and digits count, so `Track ID` and `trackId` are `track_id`."""

    names: str = ""  # with spaces between. Those after a ">" count only if there is none of those before it
    units: Mapping[str, float] = field(default_factory=dict)  # that may end a name, each with its size in our unit

    def rank(self, name: str) -> tuple[int, str] | None:
        """Return how well a name fits, where 0 is the best, and the unit that ends it. A plural's s is no unit."""
        for rank, aliases in enumerate(self.names.split(">")):
            for alias in filter(letters(name).startswith, map(letters, aliases.split())):
                unit = letters(name).removeprefix(alias)
                if not unit or unit in self.units:
                    return rank, "" if unit == "s" and re.search(r"[^\W_]s$", name.lower()) else unit
        return None

    def size(self, unit: str) -> float:
        """Return the size in our unit of `ft`, `-ft`, `0.3048` or `1/30`."""
        with suppress(ValueError, ZeroDivisionError):
            return float(Fraction(unit))
        if letters(unit) not in self.units:
            raise UserError(f"{unit!r} is no unit of that column. Give a number, or one of: {some(self.units, 20)}")
        return self.units[letters(unit)] * (-1 if unit.startswith("-") else 1)


class TableColumn(NamedTuple):
    name: str  # as the table has it
    cells: pd.Series
    unit: str  # "" if none is stated
    size: float  # of that unit, in ours


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame  # its index is the number by which a message names each row
    delimiter: str | None = None  # of a text file, whose cells are all text
    units: Mapping[str, str] = field(default_factory=dict)  # by column, from a row of units under the header

    def find(self, meanings: Mapping[str, Meaning], stated: Mapping[str, str]) -> dict[str, TableColumn]:
        """Find columns by their meanings: those `stated` as COLUMN or COLUMN:UNIT, and the rest by their names."""
        names, found = list(map(str, self.frame.columns)), {}
        for key, text in stated.items():
            name, unit = (text, "") if text in names or ":" not in text else text.rsplit(":", 1)
            places = [place for place, own in enumerate(names) if name and letters(own) == letters(name)]
            if places := places or [place for place in range(len(names)) if name == str(place + 1)]:
                ending = letters(re.split(r"[\s_(\[]", names[places[0]])[-1])
                found[key] = places, unit or (ending if ending in meanings[key].units else "")
        free = set(range(len(names))).difference(*(places for places, _ in found.values()))
        for key in [key for key in meanings if key not in found and stated.get(key) != ""]:
            if fits := {place: fit for place in sorted(free) if (fit := meanings[key].rank(names[place]))}:
                rank, unit = min(fits.values())
                found[key] = [place for place in fits if fits[place][0] == rank], unit
        columns = {}
        for key, (places, unit) in found.items():
            require_distinct([names[place] for place in places], [key] * len(places))
            name = names[places[0]]
            unit = unit or (self.units.get(name, "") if meanings[key].units else "")
            columns[key] = TableColumn(name, self.frame.iloc[:, places[0]], unit, meanings[key].size(unit or "1"))
        return columns

    def refuse(self, is_wrong: Any, column: TableColumn, fault: str) -> None:
        """Refuse the first row for which `is_wrong`, [rows], holds."""
        if np.any(is_wrong):
            row = self.frame.index[np.argmax(is_wrong)]
            place = f"{'line' if self.delimiter else 'row'} {row}"
            cell = texts(column)[row]
            raise UserError(f"{place}: {column.name} is {repr(cell) if cell else 'empty'}{fault}")


@lru_cache(maxsize=4096)
def letters(name: object) -> str:
    return re.sub(r"[\W_]", "", re.sub("[µμ]", "u", str(name).lower()).replace("°", "deg"))


def table_of(given: Any) -> Table:
    """Wrap a pandas or polars frame, or an Arrow table. A named index, such as (time, track_id), counts as columns."""
    frame = given.to_pandas() if hasattr(given, "to_pandas") else pd.DataFrame(given)
    frame = frame.reset_index(drop=all(name is None or name in frame.columns for name in frame.index.names))
    return Table(frame.set_axis(frame.index + 1))


# --- A file, some rows at a time ---


_CHUNK_CELLS = 10**6
_SAMPLE_LETTERS = 100_000  # from which the delimiter is found
_HEADER_WITHIN_ROWS = 50
_NUMBER = r"[-+−]?\d[\d.,e+-]*"


def read_table(path: Path, meanings: Mapping[str, Meaning], stated: Collection[str] = ()) -> Iterator[Table]:
    """Read a Parquet or CSV file."""
    if path.suffix.lower() in (".parquet", ".pq"):
        yield table_of(pd.read_parquet(path))
    else:
        with path.open(encoding=encoding_of(path.read_bytes())) as file:
            yield from parse_table(file, meanings, stated)


def as_one(chunks: Iterator[Table]) -> Table:
    first = next(chunks)
    return replace(first, frame=pd.concat([first.frame, *(chunk.frame for chunk in chunks)]))


def parse_table(file: TextIO, meanings: Mapping[str, Meaning], stated: Collection[str] = ()) -> Iterator[Table]:
    """Read a table of text. Its header is the top row that names the most `meanings` and `stated` columns."""
    names = {letters(name) for text in stated for name in (text, text.rpartition(":")[0])} - {""}

    def is_name(cell: str) -> bool:
        return not letters(cell).isdigit() and (letters(cell) in names or any(m.rank(cell) for m in meanings.values()))

    chunks = read_cells(file)
    first = next(chunks)
    top = first.frame[:_HEADER_WITHIN_ROWS]
    named, numbers = top.map(is_name).sum(axis=1), top.apply(lambda cells: cells.str.fullmatch(_NUMBER)).sum(axis=1)
    if named.max() > 1:
        header, start = top.loc[named.idxmax()], named.idxmax() + 1
    elif any(map(str.isdigit, names)):
        header, start = pd.Series([str(place + 1) for place in top.columns]), (numbers > 2).idxmax()
    else:
        raise UserError(f"no header with columns such as {some(meanings, 6)}. For tracks, give --columns time=1 x=3")
    width, units = np.flatnonzero(header != "")[-1] + 1, {}
    for line, row in top.loc[start:][:1].iterrows():
        has_unit = any(letters(cell) in one.units for cell in row for one in meanings.values())
        if not numbers[line] and (has_unit or not any(map(letters, row))):
            units, start = {name: letters(cell) for name, cell in zip(header, row, strict=True)}, line + 1
    for rows in (chunk.frame.loc[start:] for chunk in itertools.chain([first], chunks)):
        is_comment = rows[0].str.match(r"#\s|#$") | (rows[0].str.startswith("#") & (rows[1] == ""))
        rows = rows[~is_comment & (rows != header).any(axis=1)]  # the header comes again where files were joined
        if (is_long := (rows.iloc[:, width:] != "").any(axis=1)).any():
            raise UserError(f"line {is_long.idxmax()} has more fields than the header. Are decimal commas bare?")
        yield Table(rows.iloc[:, :width].set_axis(list(header[:width]), axis=1), first.delimiter, units)


def read_cells(file: TextIO) -> Iterator[Table]:
    """Split text into cells, by line number and without its empty rows."""
    sample = file.read(_SAMPLE_LETTERS) + file.readline()
    if not (lines := [line for line in sample.splitlines() if line.strip()]):
        raise UserError("it is empty")
    file.seek(0)
    try:
        with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as database:
            Path(folder, "sample.csv").write_text(sample, "utf-8")
            query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, null_padding = true, parallel = false)"
            ((delimiter,),) = database.execute(query, [f"{folder}/sample.csv"]).fetchall()
    except duckdb.Error as error:
        raise UserError(f"it is not a table of text ({str(error).splitlines()[0]})") from error
    if 2 * sum(delimiter in line for line in lines) <= len(lines):
        delimiter = None  # spaces
    width = 2 * max(len(line.split(delimiter)) for line in lines)  # with room for a row that is too long
    options: dict[str, Any] = {"sep": delimiter or r"\s+", "names": range(width), "index_col": False, "dtype": TEXT}
    options |= {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    for cells in pd.read_csv(file, chunksize=_CHUNK_CELLS // width + 1, **options):
        cells = cells.apply(lambda column: column.str.strip()).set_axis(cells.index + 1)
        yield Table(cells[(cells != "").any(axis=1)], delimiter or " ")


def cells_of(text: str) -> Iterator[tuple[Any, ...]]:
    """Yield each row of a short table: its line's number, and then its cells."""
    return (row for chunk in read_cells(io.StringIO(text, newline=None)) for row in chunk.frame.itertuples(name=None))


# --- Cells as numbers and as text, however they were written ---


_EMPTY = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?")
_WITH_POINT = r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?"  # as in 1,234.5
_WITH_COMMA = r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"  # as in 1.234,5


def texts(column: TableColumn) -> pd.Series:
    """Return a column as text, with "" for an empty cell. A whole number has no decimals."""
    cells = column.cells.convert_dtypes() if column.cells.dtype.kind == "f" else column.cells
    return cells.astype(TEXT).str.strip().fillna("")


def cell_numbers(table: Table, columns: Mapping[str, TableColumn], spare: Collection[str] = ()) -> dict[str, Any]:
    """Return each column in float64 and our unit, [rows]. An empty cell is NaN, as are words in the `spare` ones."""
    as_text = {key: _tidy(column) for key, column in columns.items() if column.cells.dtype.kind in "OSU"}
    is_comma = _has_decimal_comma(table, [(columns[key], cells) for key, cells in as_text.items()])
    found = {key: column.cells for key, column in columns.items()}
    for key, cells in as_text.items():
        cells = cells.str.replace("." if is_comma else ",", "").str.replace(",", ".")
        is_number = cells.str.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
        table.refuse(~is_number & (cells != "") & (key not in spare), columns[key], ", not a number")
        found[key] = cells.where(is_number).astype("float64[pyarrow]")
    return {key: cells.to_numpy(np.float64, na_value=np.nan) * columns[key].size for key, cells in found.items()}


def _tidy(column: TableColumn) -> pd.Series:
    """Remove the spaces and apostrophes that group digits."""
    cells = texts(column).str.lower().str.replace("[ \u00a0\u202f'’]", "", regex=True).str.replace("−", "-")
    return cells.mask(cells.isin(_EMPTY), "")


def _has_decimal_comma(table: Table, columns: list[tuple[TableColumn, pd.Series]]) -> bool:
    """Whether the table's decimal mark is a comma. One table has one decimal mark."""
    if not any(cells.str.contains(",", regex=False).any() for _, cells in columns):
        return False
    forms = [(column, cells.str.fullmatch(_WITH_POINT), cells.str.fullmatch(_WITH_COMMA)) for column, cells in columns]
    has_point = any((point & ~comma).any() for _, point, comma in forms)
    has_comma = any((comma & ~point).any() for _, point, comma in forms)
    for (column, point, comma), (_, cells) in zip(forms, columns, strict=True):
        if has_point:
            table.refuse(comma & ~point, column, ", with a decimal comma, and other cells have decimal points")
        elif not has_comma and table.delimiter != ";":
            table.refuse(comma & cells.str.contains(","), column, ", whose comma may group digits or be decimal")
    return not has_point
