"""One ETH/UCY text file, as downloaded or as somebody saved it again. A row is a frame, a person's id, x and y."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data import limits
from data.readers.reading import blame, decode
from utils.errors import UserError, some

FRAMES_A_STEP = 10
_COLUMNS = {  # in their usual order, each with what a header may call it
    "frame": r"frame(id|no|num|number)?|f|t|time(step|stamp)?",
    "id": r"(ped(estrian)?|person|agent|track)(id|no)?|p?id",
    "x": r"(pos(ition)?)?x(pos|m)?",
    "y": r"(pos(ition)?)?y(pos|m)?",
}
_NUMBERED_HEADER = ["0", "1", "2", "3"]  # what pandas writes above columns that have no names
_VALUE = re.compile(r"[-−+.]*\d|#N/A|#\S+[!?]$")  # what is meant as a number, or a spreadsheet's error in its place
_SEPARATORS = ";\t|,"  # a comma comes last, since beside the others it is a decimal mark


@dataclass(frozen=True)
class Sightings:
    """Sorted by frame and then by person, with no row twice."""

    frame: np.ndarray  # [rows] int64
    person: np.ndarray  # [rows] int64
    xy: np.ndarray  # [rows, 2] float64, in metres

    def take(self, rows: np.ndarray | slice) -> "Sightings":
        return Sightings(self.frame[rows], self.person[rows], self.xy[rows])

    def equals(self, other: "Sightings") -> bool:
        return all(np.array_equal(values, vars(other)[name]) for name, values in vars(self).items())


def read_sightings(*paths: Path) -> Sightings:
    """From one file, or from the parts that it was cut into."""
    tables = []
    for path in paths:
        with blame(path):
            tables.append(_parse(decode(limits.read_bytes(path, limits.SCENE_BYTES))))
    with blame(paths[0]):
        return _checked(np.unique(np.concatenate(tables), axis=0))


def _parse(text: str) -> np.ndarray:
    """[rows, 4], in the usual order of the columns."""
    rows: list[list[float]] = []
    places = list(range(-len(_COLUMNS), 0))  # counted from the right, since an index column may have no name
    widths = [len(_COLUMNS)]  # how many cells a row may have
    for number, line in enumerate(text.splitlines(), 1):
        cells = _cells(line)
        mostly_words = 2 * sum(not _VALUE.match(cell) for cell in cells) > len(cells)
        if mostly_words and (named := _header_places(cells, number)):
            names = len([cell for cell in cells if cell != "#"])
            places, widths = named, [names, names + 1]
        elif not cells or (mostly_words and (not rows or cells[0].startswith("#"))):
            continue  # a blank line, a title or a comment
        elif cells == _NUMBERED_HEADER and not rows:
            widths = [len(cells), len(cells) + 1]
        elif len(cells) not in widths:
            raise UserError(f"line {number} has {len(cells)} values, not {widths[0]}. A row is frame, id, x and y")
        else:
            widths = [len(cells)]
            rows.append([_number(cells[place], number) for place in places])
    if not rows:
        raise UserError("it has no rows")
    limits.at_most(limits.ROWS, len(rows), "rows")
    return np.array(rows)


def _cells(line: str) -> list[str]:
    """Those that are not empty."""
    separator = next((mark for mark in _SEPARATORS if line.count(mark) >= len(_COLUMNS) - 1), " ")
    if separator == " " and len(line.split()) == 1:  # a row that is too short
        separator = max(_SEPARATORS, key=line.count)
    spaced = " ".join(line.split()) if separator == " " else line
    try:
        cells = next(csv.reader([spaced], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise UserError(f"not a table of text ({error})") from error
    return [cell.strip() for cell in cells if cell.strip()]


def _number(cell: str, line: int) -> float:
    with suppress(ValueError):
        value = float(cell.replace(",", ".").replace("−", "-"))
        if abs(value) < limits.COORDINATE_M:
            return value
    raise UserError(f"line {line}: {cell!r} is not a finite number within range")


def _header_places(cells: list[str], line: int) -> list[int] | None:
    """Where the four columns are, counted from the right; None if this line is no header."""
    words = [word for word in (re.sub(r"[\W_]", "", cell.lower()) for cell in cells) if word]
    found = {name: [i for i, word in enumerate(words) if re.fullmatch(names, word)] for name, names in _COLUMNS.items()}
    if all(len(places) == 1 for places in found.values()):
        return [places[0] - len(words) for places in found.values()]
    if not (found["x"] and found["y"]):
        return None
    if len(words) == len(_COLUMNS) and all(places in ([], [usual]) for usual, places in enumerate(found.values())):
        return list(range(-len(_COLUMNS), 0))
    raise UserError(f"line {line} is a header of {some(cells)}. Name the columns frame, id, x and y")


def _checked(table: np.ndarray) -> Sightings:
    """table: [rows, 4], sorted."""
    keys = table[:, :2]
    if (fractional := keys[keys != np.floor(keys)]).size:
        raise UserError(f"{fractional[0]:g} is not a whole number, as a frame and an id are. Is a row frame, id, x, y?")
    frame, person = keys.astype(np.int64).T
    if (off_step := frame[(frame - frame[0]) % FRAMES_A_STEP != 0]).size:
        raise UserError(
            f"frames {frame[0]} and {off_step[0]} are not a multiple of {FRAMES_A_STEP} apart. The benchmark's files "
            "have a row every 10 frames; ETH's original annotation, with one every 6, gives other scores"
        )
    if (twice := np.flatnonzero((np.diff(keys, axis=0) == 0).all(1))).size:
        raise UserError(f"two positions for person {person[twice[0]]} in frame {frame[twice[0]]}")
    return Sightings(np.ascontiguousarray(frame), person, table[:, 2:])
