"""A table's cells as numbers and as text, however they were written."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from data.recordings.table import Column, Table
from utils.errors import UserError

LENGTH_UNITS = {"m": 1.0, "meters": 1.0, "metres": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_WITH_POINT = r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?"  # as in 1,234.5
_WITH_COMMA = r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"  # as in 1.234,5


def is_text(column: Column) -> bool:
    return column.cells.dtype.kind in "OSU"


def texts(column: Column) -> np.ndarray:
    """[rows] of str, with "" for an empty cell. A whole number has no decimals."""
    cells = column.cells.convert_dtypes() if column.cells.dtype.kind == "f" else column.cells
    return cells.astype(str).str.strip().where(cells.notna(), "").to_numpy(object)


def numbers(table: Table, columns: Mapping[str, Column]) -> dict[str, np.ndarray]:
    """Each [rows] in float64, in our unit where its name states one. An empty cell is NaN."""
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


def _tidy(column: Column) -> pd.Series:
    """Without the spaces and apostrophes that group digits."""
    cells = pd.Series(texts(column), column.cells.index, str).str.lower()
    cells = cells.str.replace("[ \u00a0\u202f'’]", "", regex=True).str.replace("−", "-")
    return cells.mask(cells.isin(_EMPTY), "")


def _has_decimal_comma(table: Table, columns: list[tuple[str, pd.Series]]) -> bool:
    """One table has one decimal mark."""

    def first(fits: str, but_not: str | None = None) -> str | None:
        """Names a cell of one form, which is not also of the other."""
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
