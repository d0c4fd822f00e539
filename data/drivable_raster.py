"""A city's drivable area as a picture, which is how Argoverse 1 gives it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DrivableRaster:
    drivable: np.ndarray  # [rows, columns] of bool
    city_to_cell: np.ndarray  # [3, 3]: takes a city's (x, y, 1) to a cell's (column, row, 1)

    def contains(self, xy: np.ndarray) -> np.ndarray:
        """[..., 2] in the city frame -> [...].

        As in the official scorer, points are first rounded to whole metres, and row 0 and column 0 lie outside.
        """
        cell = np.trunc(np.round(xy) @ self.city_to_cell[:2, :2].T + self.city_to_cell[:2, 2])
        column, row = cell[..., 0], cell[..., 1]
        rows, columns = self.drivable.shape
        inside = (row > 0) & (row < rows) & (column > 0) & (column < columns)
        inside[inside.copy()] = self.drivable[row[inside].astype(int), column[inside].astype(int)]
        return inside
