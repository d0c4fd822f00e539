"""A user's table, from a CSV or Parquet file, with its columns found by what they mean."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from data.readers.reading import decode, require_distinct
from utils.errors import UserError, some

_HEADER_WITHIN_LINES = 50
_HEADER_LETTERS = 20_000
_DELIMITERS = ",;\t| "


@dataclass(frozen=True)
class Meaning:
    """Names are compared by their letters and digits alone, so `Track ID` and `trackId` are both `track_id`."""

    names: str  # with spaces between. Those after a ">" count only if there is none of those before it
    units: Mapping[str, float] = field(default_factory=dict)  # that may end a name, each with its size in our unit


class Column(NamedTuple):
    name: str  # as the table has it
    cells: pd.Series
    alias: str  # which of its meaning's names it has
    unit: float | None  # None if its name states none


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame  # its index is the number by which a message names each row
    delimiter: str | None = None  # of a text file, whose cells are all text

    def place(self, row: object) -> str:
        return f"{'line' if self.delimiter else 'row'} {row}"

    def columns(self, meanings: Mapping[str, Meaning], required: Sequence[str]) -> dict[str, Column]:
        """By their meanings."""
        found = _find_columns(list(self.frame.columns), meanings)
        for meaning in required:
            if meaning not in found:
                names = some(meanings[meaning].names.replace(">", "").split(), 5)
                raise UserError(f"no column for {meaning}, such as {names}. Its columns are {some(self.frame, 20)}")
        return {
            meaning: Column(str(self.frame.columns[place]), self.frame.iloc[:, place], alias, unit)
            for meaning, (place, alias, unit) in found.items()
        }

    def unread(self, columns: Mapping[str, Column]) -> list[str]:
        """A note on the other columns, if there are any."""
        read = {column.name for column in columns.values()}
        others = [name for name in map(str, self.frame.columns) if name and name not in read]
        return [f"the columns {some(others, 20)} are not read"] if others else []


def table_of(frame: pd.DataFrame) -> Table:
    """A named index, such as (time, track_id), counts as columns."""
    is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
    frame = frame.reset_index(drop=not is_named)
    return Table(frame.set_axis(frame.index + 1))


def read_table(path: Path, meanings: Mapping[str, Meaning]) -> Table:
    """A text file's header is the line near its top that names the most of the `meanings`."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return table_of(pd.read_parquet(path))
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".gz", ".zip"):
        raise UserError("it is a workbook or an archive. Save it as a plain CSV or Parquet file")
    lines = io.StringIO(decode(path.read_bytes()), newline=None).read().split("\n", _HEADER_WITHIN_LINES)
    _, header_line, delimiter, names = _find_header(lines[:_HEADER_WITHIN_LINES], meanings)
    separator = r"\s+" if delimiter == " " else delimiter

    # Every line up to the header becomes an empty one, so that the parser's line numbers are the file's.
    text = io.StringIO("\n" * header_line + "\n".join(lines[header_line:]))
    spare = len(names)  # a column for what follows a delimiter at the end of a line
    options = {"keep_default_na": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        frame = pd.read_csv(text, sep=separator, names=range(spare + 1), dtype=str, **options)
    except pd.errors.ParserError as error:
        raise UserError(f"a line does not fit the header: {str(error).strip()}") from error
    frame = frame.fillna("").apply(lambda cells: cells.str.strip()).set_axis(frame.index + 1)

    is_comment = frame[0].str.match(r"#\s") | (frame[0].str.startswith("#") & (frame[1] == ""))
    is_header = (frame[0] == names[0]) & (frame[1] == names[1])  # again, where files were joined
    frame = frame[(frame != "").any(axis=1) & ~is_comment & ~is_header]
    if (too_long := frame[spare] != "").any():
        raise UserError(f"line {too_long.idxmax()} has more fields than the header. Are decimal commas not quoted?")
    return Table(frame.drop(columns=spare).set_axis(names, axis=1), delimiter)


class _Header(NamedTuple):
    meanings: int  # how many it names
    line: int
    delimiter: str
    names: list[str]


def _find_header(lines: list[str], meanings: Mapping[str, Meaning]) -> _Header:
    candidates = []
    for line, text in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = csv.reader([text.strip(" ")[:_HEADER_LETTERS]], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(cells, [])]
            known = sum(any(_match(name, meaning) for name in names) for meaning in meanings.values())
            candidates.append(_Header(known if len(names) > 1 else 0, line, delimiter, names))
    best = max(candidates, key=lambda header: (header.meanings, header.delimiter != " "))
    if not best.meanings:
        raise UserError(f"no header with columns such as {some(meanings, 4)} in its first {_HEADER_WITHIN_LINES} lines")
    return best


def _find_columns(names: Sequence[object], meanings: Mapping[str, Meaning]) -> dict[str, tuple[int, str, float | None]]:
    """For each meaning that some name has: the name's place, its alias and its unit."""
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
