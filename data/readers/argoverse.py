"""Finding the scenes in an Argoverse 1 or 2 download."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from data.readers.av1 import ANY_MAP, CityMap, find_map, map_files, map_name, read_city, read_raster, read_sequence
from data.readers.av2 import read_scenario
from data.readers.source import Download, Source, fingerprint_of, refuse_archives, split_folders, stamp, walk
from data.road_map import DrivableRaster, RoadMap
from data.scene import Lanes, Scene
from utils.errors import UserError

_SUFFIXES = (".csv", ".parquet")


class Argoverse(Download):
    def sources(self) -> Mapping[str, Source]:
        return find_splits(self.root, self.mode, self.map_dir)


@dataclass(frozen=True)
class RawReader:
    folder: Path
    map_dir: Path

    def read(self, item: str) -> Scene:
        path = self.folder / item
        return read_sequence(path, self.city_map) if path.suffix.lower() == ".csv" else read_scenario(path)

    def city_map(self, city: str) -> CityMap:
        found = _load_city(self.map_dir, city, stamp(find_map(self.map_dir, city)))
        if isinstance(found, str):
            raise UserError(found)
        return found

    def city_lanes(self, city: str) -> Lanes:
        return self.city_map(city).lanes

    def city_road_map(self, city: str) -> RoadMap:
        road_map = self.city_map(city).road_map
        assert road_map is not None
        return road_map

    def city_raster(self, city: str) -> DrivableRaster | None:
        return read_raster(find_map(self.map_dir, city), city)


@lru_cache(maxsize=4)
def _load_city(map_dir: Path, city: str, file_stamp: tuple[int, int] | None) -> CityMap | str:
    """Read a city's map, or return its fault, so that a broken map is parsed once and not once a scene."""
    try:
        return read_city(map_dir, city)
    except UserError as error:
        return str(error)


@dataclass(frozen=True)
class RawSplit:
    """One split of a download."""

    folder: Path
    map_dir: Path
    data_ver: str
    items: list[str]

    def fingerprint(self, items: list[str]) -> str:
        files = [self.folder / item for item in items]
        if self.data_ver == "av1":
            files += map_files(self.map_dir)
        else:
            files += [f.with_name(f"log_map_archive_{f.stem.removeprefix('scenario_')}.json") for f in files]
        return fingerprint_of(files)

    def reader(self) -> RawReader:
        return RawReader(self.folder, self.map_dir)


def find_splits(root: Path, mode: str | None, map_dir: Path | None) -> dict[str, RawSplit]:
    """Find the splits under a data set's root; with `mode`, that split alone, which may be `root` itself."""
    return {split: _scan(folder, map_dir) for split, folder in split_folders(root, mode).items()}


def _scan(folder: Path, map_dir: Path | None) -> RawSplit:
    files = set(_scene_files(folder))
    scenarios = [name for name in files if name.endswith(".parquet")]
    items = sorted(scenarios or files, key=_natural)  # beside scenarios, a CSV file is somebody's notes
    if not items:
        refuse_archives(folder, "no scenes")
        raise UserError(f"{folder} holds no Argoverse 1 (*.csv) or Argoverse 2 (scenario_*.parquet) files.")
    maps = map_dir or find_maps(folder)
    if not scenarios and not any(maps.glob(ANY_MAP)):
        refuse_archives(folder.parent, "no map_files", "*map*")
        raise UserError(f"no Argoverse 1 map such as {maps / map_name('PIT')}. Name their folder with --map_dir.")
    seen: dict[str, str] = {}
    for item in items:
        if (other := seen.setdefault(os.path.splitext(os.path.basename(item))[0], item)) != item:
            raise UserError(f"{folder / other} and {folder / item} have the same id. Move one of them away.")
    return RawSplit(folder, maps, "av2" if scenarios else "av1", items)


def _scene_files(folder: Path) -> Iterator[str]:
    """Yield the scenes' files. A map stands for its scenario, so that a lost scenario is reported."""
    for path in walk(folder):
        name = os.path.basename(path)
        if name.lower().endswith(".csv") or (name.startswith("scenario_") and name.endswith(".parquet")):
            yield path
        elif name.startswith("log_map_archive_") and name.endswith(".json"):
            scenario_id = name.removeprefix("log_map_archive_").removesuffix(".json")
            yield f"{path.removesuffix(name)}scenario_{scenario_id}.parquet"


def _natural(item: str) -> tuple[int, str]:
    """Sort sequence 2 before sequence 10, whatever folders they are in."""
    name = os.path.basename(item)
    return (len(name) if re.match(r"\d+\.", name) else 0), name


def find_maps(near: Path) -> Path:
    """Find `map_files` in or just above a folder, by its own path or by where its links lead."""
    folders = [parent for path in (near.absolute(), near.resolve()) for parent in (path, *path.parents[:3])]
    return next((f / "map_files" for f in folders if (f / "map_files").is_dir()), near.parent / "map_files")


def read_path(path: Path, map_dir: str | Path | None) -> Scene:
    if path.is_dir():
        files = sorted(path.glob("scenario_*.parquet"))
        if len(files) != 1:
            raise UserError(f"{path} holds {len(files)} scenario_*.parquet files; give one scenario's folder or file.")
        path = files[0]
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{path} is not an Argoverse 1 .csv file, or an Argoverse 2 .parquet file or folder.")
    return RawReader(path.parent, Path(map_dir) if map_dir else find_maps(path.parent)).read(path.name)
