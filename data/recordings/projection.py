"""From longitudes and latitudes to metres, and the optional packages that maps need."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from utils.errors import UserError

_NEAR_ZERO_DEG = 0.1  # INTERACTION and SinD put their maps here, in the sea, and measure from (0, 0)
_UTM_NORTH, _UTM_SOUTH, _ZONE_AT_ZERO = 32600, 32700, 31  # a zone's EPSG code is its hemisphere's and its number


def optional_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"reading it needs {name}. Run `pip install {name}`, or install lanecast[maps]") from error


class Projection(NamedTuple):
    """A zone of UTM, and the point in it that positions are measured from."""

    epsg: int | None = None  # by default, the zone of the points themselves
    origin: tuple[float, float] = (0.0, 0.0)

    @staticmethod
    def around(degrees: Any) -> "Projection":
        """Choose the zone for longitudes and latitudes, [points, 2]."""
        longitude, latitude = np.median(degrees, 0)
        if max(abs(longitude), abs(latitude)) < _NEAR_ZERO_DEG:
            zone = Projection(_UTM_NORTH + _ZONE_AT_ZERO)
            return zone._replace(origin=tuple(zone.to_metres(np.zeros((1, 2)))[0]))
        return Projection((_UTM_NORTH if latitude >= 0 else _UTM_SOUTH) + int((longitude + 180) % 360 // 6) + 1)

    def to_metres(self, degrees: np.ndarray) -> np.ndarray:
        """Project longitudes and latitudes: [points, 2] -> [points, 2]."""
        if not (np.abs(degrees) <= (180, 90)).all():
            raise UserError("it has a longitude beyond 180 degrees, or a latitude beyond 90. Are the two swapped?")
        if self.epsg is None:
            return self.around(degrees).to_metres(degrees) - self.origin
        transformer = optional_package("pyproj").Transformer.from_crs(4326, self.epsg, always_xy=True)
        return np.array(transformer.transform(*degrees.T.tolist())).T - self.origin
