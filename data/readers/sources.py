"""Finding the scenes in a download, however it was unpacked."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from data import limits
from data.readers.av1 import read_sequence
from data.readers.av1_map import CITY_CODES, CityMap, map_name, read_city
from data.readers.av2 import read_scenario
from data.scene import Lanes, Scene
from utils.errors import UserError

SPLIT_FOLDERS = {"train": ("train",), "val": ("val",), "test": ("test", "test_obs")}
_SUFFIXES = (".csv", ".parquet")


class Source(Protocol):
    """What the store is written from. A third data set is one more of these."""

    @property
    def data_ver(self) -> str: ...

    @property
    def items(self) -> list[str]:
        """The name of each scene, in the store's order."""

    def fingerprint(self, items: list[str]) -> str:
        """Text that changes when these scenes would be read differently."""

    def reader(self) -> "Reader": ...


class Reader(Protocol):
    """The part of a source that is sent to worker processes."""

    def read(self, item: str) -> Scene: ...

    def city_lanes(self, city: str) -> Lanes:
        """The map that a scene's `city_pieces` index."""


@dataclass(frozen=True)
class RawReader:
    folder: Path
    map_dir: Path

    def read(self, item: str) -> Scene:
        path = self.folder / item
        return read_sequence(path, self.city_map) if path.suffix.lower() == ".csv" else read_scenario(path)

    def city_map(self, city: str) -> CityMap:
        found = _load_city(self.map_dir, city, _stamp(self.map_dir / map_name(city)))
        if isinstance(found, str):
            raise UserError(found)
        return found

    def city_lanes(self, city: str) -> Lanes:
        return self.city_map(city).lanes


@lru_cache(maxsize=4)
def _load_city(map_dir: Path, city: str, stamp: tuple[int, int] | None) -> CityMap | str:
    """The map or its fault: a broken map is parsed once, not once a scene."""
    try:
        return read_city(map_dir, city)
    except UserError as error:
        return str(error)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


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
            files += sorted(path for code in CITY_CODES.values() for path in self.map_dir.glob(f"*{code}*"))
        else:
            files += [f.with_name(f"log_map_archive_{f.stem.removeprefix('scenario_')}.json") for f in files]
        return hashlib.sha256(repr([(file.name, _stamp(file)) for file in files]).encode()).hexdigest()

    def reader(self) -> RawReader:
        return RawReader(self.folder, self.map_dir)


def find_splits(root: Path, mode: str | None, map_dir: Path | None) -> dict[str, RawSplit]:
    """The splits under a data set's root; with `mode`, that split alone, which may be `root` itself."""
    if not root.is_dir():
        raise UserError(f"--data_dir {root} is not a folder. Give the folder that the download was unpacked in.")
    children = {child.name.lower(): child for child in root.iterdir() if child.is_dir()}
    folders = {}
    for split, names in SPLIT_FOLDERS.items():
        found = {children[name].resolve(): children[name] for name in names if name in children}
        if len(found) > 1 and mode in (None, split):
            raise UserError(f"{root} has both test and test_obs. Give one of them as --data_dir, with --mode test.")
        if found:
            folders[split] = next(iter(found.values()))
    if mode and folders and mode not in folders:
        raise UserError(f"{root} has no {mode} split, only {' and '.join(folders)}.")
    if mode:
        folders = {mode: folders.get(mode, root)}
    if not folders:
        raise UserError(f"{root} has no train, val or test folder. If it is one split, say which with --mode.")
    return {split: _scan(folder, map_dir) for split, folder in folders.items()}


def _scan(folder: Path, map_dir: Path | None) -> RawSplit:
    files = set(_walk(str(folder), "", set()))
    scenarios = [name for name in files if name.endswith(".parquet")]
    items = sorted(scenarios or files, key=_natural)  # beside scenarios, a CSV file is somebody's notes
    if not items:
        raise UserError(f"{folder} holds no Argoverse 1 (*.csv) or Argoverse 2 (scenario_*.parquet) files.")
    maps = map_dir or find_maps(folder)
    if not scenarios and not any((maps / map_name(city)).is_file() for city in CITY_CODES):
        raise UserError(f"no Argoverse 1 map such as {maps / map_name('PIT')}. Name their folder with --map_dir.")
    seen: dict[str, str] = {}
    for item in items:
        if (other := seen.setdefault(os.path.splitext(os.path.basename(item))[0], item)) != item:
            raise UserError(f"{folder / other} and {folder / item} have the same id. Move one of them away.")
    return RawSplit(folder, maps, "av2" if scenarios else "av1", items)


def _walk(folder: str, prefix: str, visited: set[tuple[int, int]]) -> Iterator[str]:
    """Scene files at any depth, through links but not in circles. A map stands for its scenario, lost or not."""
    status = os.stat(folder)
    if (status.st_dev, status.st_ino) in visited:
        return
    visited.add((status.st_dev, status.st_ino))
    limits.at_most(limits.FOLDER_DEPTH, prefix.count("/"), f"levels of folders at {folder}")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        name = entry.name
        if name.startswith((".", "~$", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{name}/", visited)
        elif name.lower().endswith(".csv") or (name.startswith("scenario_") and name.endswith(".parquet")):
            yield prefix + name
        elif name.startswith("log_map_archive_") and name.endswith(".json"):
            yield f"{prefix}scenario_{name.removeprefix('log_map_archive_').removesuffix('.json')}.parquet"


def _natural(item: str) -> tuple[int, str]:
    """Sequence 2 before sequence 10, whatever folders they are in."""
    name = os.path.basename(item)
    return (len(name) if re.match(r"\d+\.", name) else 0), name


def find_maps(near: Path) -> Path:
    """`map_files` in or just above a folder, by its own path or by where its links lead."""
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
