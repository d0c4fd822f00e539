"""A city's files in Argoverse 1's `map_files`: finding its map, and reading the tables that lie beside it."""

import json
import re
from pathlib import Path

import numpy as np

from data import limits
from data.drivable_raster import DrivableRaster
from data.readers.reading import blame
from utils.errors import UserError, some

CITY_CODES = {"MIA": "MIA_10316", "PIT": "PIT_10314"}
ANY_MAP = "pruned_*_vector_map.xml"
_RASTER = "driveable_area_mat_2019_05_28.npy"
_RASTER_FRAME = "npyimage_to_city_se2_2019_05_28.npy"


def map_name(city: str) -> str:
    """Of one of Argoverse's own cities."""
    return f"pruned_argoverse_{CITY_CODES[city]}_vector_map.xml"


def find_map(map_dir: Path, city: str) -> Path:
    """Any city may have one, named as Argoverse's are: pruned_SOURCE_CITY_NUMBER_vector_map.xml."""
    if city in CITY_CODES and (map_dir / map_name(city)).is_file():
        return map_dir / map_name(city)
    maps = sorted(map_dir.glob(ANY_MAP))
    found = [path for path in maps if _code_in(path, city)]
    if len(found) > 1:
        raise UserError(f"the city {city} has several maps: {some(found)}. Move all but one away")
    if found:
        return found[0]
    if city in CITY_CODES:
        raise UserError(f"the map {map_dir / map_name(city)} is missing; --map_dir names the folder that holds it")
    raise UserError(
        f"CITY_NAME is {city!r}, but {map_dir} has no map such as pruned_own_{city}_1_vector_map.xml. "
        f"Its maps are: {some(path.name for path in maps)}"
    )


def _code_in(map_path: Path, city: str) -> str | None:
    """Such as PIT_10314, with which the names of the city's other files begin."""
    found = re.fullmatch(rf"pruned_(?:.*_)?({re.escape(city)}_\d+)_vector_map\.xml", map_path.name, re.IGNORECASE)
    return found[1] if found else None


def _beside(map_path: Path, city: str, name: str) -> Path:
    return map_path.with_name(f"{_code_in(map_path, city)}_{name}")


def map_files(map_dir: Path) -> list[Path]:
    """Every file that a scene's lanes may depend on."""
    official = sorted(path for code in CITY_CODES.values() for path in map_dir.glob(f"*{code}*"))
    patterns = (ANY_MAP, "*_halluc_bbox_table.npy", "*_tableidx_to_laneid_map.json")
    return official + sorted(path for pattern in patterns for path in map_dir.glob(pattern) if path not in official)


def read_boxes(map_path: Path, city: str) -> dict[str, np.ndarray]:
    """The official (xmin, ymin, xmax, ymax) of each lane, by its id. Empty without those files."""
    table = _beside(map_path, city, "halluc_bbox_table.npy")
    index = _beside(map_path, city, "tableidx_to_laneid_map.json")
    if not (table.is_file() and index.is_file()):
        return {}
    with blame(table):
        boxes = np.array(_open_array(table), np.float64).reshape(-1, 4)
    with blame(index):
        rows = json.loads(limits.read_bytes(index, limits.CITY_BYTES))
        if not isinstance(rows, dict) or any(not 0 <= int(row) < len(boxes) for row in rows):
            raise UserError(f"it does not index the {len(boxes)} rows of {table.name}")
        return {str(lane): boxes[int(row)] for row, lane in rows.items()}


def read_raster(map_path: Path, city: str) -> DrivableRaster | None:
    """None if the city has none."""
    picture, frame = _beside(map_path, city, _RASTER), _beside(map_path, city, _RASTER_FRAME)
    if not picture.is_file():
        return None
    with blame(picture):
        drivable = np.asarray(_open_array(picture) == 1)
        if drivable.ndim != 2:
            raise UserError(f"its shape is {drivable.shape}, not [rows, columns]")
    with blame(frame):
        city_to_cell = np.array(_open_array(frame), np.float64)  # the file's name has the direction backwards
        if city_to_cell.shape != (3, 3):
            raise UserError(f"its shape is {city_to_cell.shape}, not (3, 3)")
    return DrivableRaster(drivable, city_to_cell)


def _open_array(path: Path) -> np.ndarray:
    limits.at_most(limits.CITY_BYTES, path.stat().st_size, "bytes")
    return np.lib.format.open_memmap(path, "r")
