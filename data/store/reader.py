"""Reading a feature store: a manifest, and Arrow shards that are mapped into memory."""

import bisect
import itertools
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data.drivable_raster import DrivableRaster
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import find_spec
from data.store.details import Details, unpack, with_details
from data.store.manifest import MANIFEST, Entry, command_for, damaged, gaps_in, read_manifest
from data.store.record import checksum, decode, decode_city
from data.store.shard import Batches, Shard, as_table, map_file
from utils.errors import UserError, nearest
from utils.moved import moved_names

__getattr__ = moved_names(__name__)


class Store:
    """One split's scenes, by position or by id. With `whole_map`, they have their maps and their source's details.

    All its files are mapped at once, so it goes on giving the same scenes if the folder is written again.
    """

    def __init__(self, folder: str | Path, whole_map: bool = False) -> None:
        self.folder = Path(folder)
        manifest = read_manifest(self.folder)
        try:
            self.spec = find_spec(manifest.get("spec") or manifest["data_ver"])
            self.data_ver = self.spec.name
            self.variant: str = manifest.get("variant", "")
            self.notes: list[str] = manifest.get("notes", [])
            self.fingerprint: str = manifest["fingerprint"]
            self.labelled: int = manifest["labelled"]
            self.skipped: list[str] = manifest["skipped"]
            self.gaps = gaps_in(manifest)
            self._cities: dict[str, Entry] = manifest["cities"]
            self._files = [shard for shard in manifest["shards"] if shard["scenes"]]
            self._details: dict[str, Entry] = manifest.get("details", {})  # by the name of the file that each adds to
            self._raster_files: dict[str, Entry] = manifest.get("rasters", {})  # by city
            self._starts = [0, *itertools.accumulate(shard["scenes"] for shard in self._files)]
            core = [*self._files, *self._cities.values(), *self._raster_files.values()]
            paths = {entry["file"]: self.folder / entry["file"] for entry in [*core, *self._details.values()]}
            self._contents = {name: map_file(path) for name, path in paths.items() if path.is_file()}
            _require_unchanged(self.folder, self.fingerprint)
            self._check_sizes(core)
        except (KeyError, TypeError) as error:
            raise self._damaged(f"{MANIFEST} lacks {error}") from error
        self._shards: dict[int, Shard] = {}
        self._detail_shards: dict[str, Batches] = {}
        self._lanes: dict[str, Lanes] = {}
        self._road_maps: dict[str, RoadMap] = {}
        self._rasters: dict[str, DrivableRaster] = {}
        self.whole_map = False
        if whole_map:
            self.read_whole_map()

    def read_whole_map(self) -> None:
        """From now on, give each scene its whole map."""
        if not self._details:
            command = command_for(self.folder)
            raise UserError(
                f"{self.folder} was written without the whole map, which is needed here. Run `{command}` again, "
                "with the flags that wrote it. That adds only what is missing, and runs on this store still resume."
            )
        self._check_sizes(self._details.values())
        self.whole_map = True

    def view(self, whole_map: bool) -> "Store":
        """The same scenes, with or without their maps."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), whole_map=False)
        if whole_map:
            other.read_whole_map()
        return other

    def __reduce__(self) -> tuple[Any, tuple[Path, bool, str]]:
        """A worker maps the files again; it is not sent their content."""
        return _open_again, (self.folder, self.whole_map, self.fingerprint)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scene:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        name, within = self._files[number]["file"], index - self._starts[number]
        row = self._shard(number).row(within)
        if checksum(row) != row["checksum"]:
            raise self._damaged(f"scene {row['id']} in {name} fails its checksum")
        scene = decode(row, self.spec, self._city_lanes)
        if not self.whole_map:
            return scene
        details = self._unpack(self._details[name], within, Details)
        if details.scene_id != scene.id:
            raise self._damaged(f"the details of {name} are those of other scenes")
        scene = with_details(scene, details, self._city_road_map)
        if scene.map is None:
            raise UserError(f"{self.folder}: the whole map is needed here, but the reader gave scene {scene.id} none.")
        return scene

    def column(self, name: str) -> np.ndarray:
        """`id`, `tokens` or `labelled`, for every scene."""
        return np.concatenate([self._shard(i).column(name) for i in range(len(self._files))])

    @cached_property
    def positions(self) -> dict[str, int]:
        return {scene_id: i for i, scene_id in enumerate(self.column("id"))}

    def find(self, scene_id: str) -> Scene:
        if scene_id not in self.positions:
            raise UserError(f"{self.folder} has no scene {scene_id}. {nearest(scene_id, self.positions)}")
        return self[self.positions[scene_id]]

    def drivable_raster(self, city: str) -> DrivableRaster | None:
        if city in self._raster_files and city not in self._rasters:
            self._rasters[city] = self._unpack(self._raster_files[city], 0, DrivableRaster)
        return self._rasters.get(city)

    def _shard(self, number: int) -> Shard:
        if number not in self._shards:
            name = self._files[number]["file"]
            try:
                self._shards[number] = Shard(self._contents[name], self.spec.has_signals)
            except (OSError, KeyError, ValueError, pa.ArrowException) as error:
                raise self._damaged(f"{name} is unreadable ({error})") from error
        return self._shards[number]

    def _city_lanes(self, city: str) -> Lanes:
        if city not in self._lanes:
            name = self._cities[city]["file"]
            if zlib.crc32(self._contents[name]) != self._cities[city]["crc32"]:
                raise self._damaged(f"{name} fails its checksum")
            self._lanes[city] = decode_city(as_table(self._contents[name]))
        return self._lanes[city]

    def _city_road_map(self, city: str) -> RoadMap:
        if city not in self._road_maps:
            self._road_maps[city] = self._unpack(self._details[self._cities[city]["file"]], 0, RoadMap)
        return self._road_maps[city]

    def _unpack(self, entry: Entry, row: int, record_type: type) -> Any:
        name = entry["file"]
        try:
            if name not in self._detail_shards:
                self._detail_shards[name] = Batches(self._contents[name])
            number, within = self._detail_shards[name].locate(row)
            return unpack(self._detail_shards[name].batch(number), within, record_type)
        except (OSError, LookupError, TypeError, ValueError, pa.ArrowException) as error:
            raise self._damaged(f"{name} is unreadable ({error})") from error

    def _check_sizes(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            name = entry["file"]
            if name not in self._contents or len(self._contents[name]) != entry["bytes"]:
                raise self._damaged(f"{name} is missing or has the wrong size")

    def _damaged(self, cause: str) -> UserError:
        return damaged(self.folder, cause)


def _require_unchanged(folder: Path, fingerprint: str) -> None:
    if read_manifest(folder)["fingerprint"] != fingerprint:
        raise UserError(f"{folder} was written again while this program was using it. Start the program again.")


def _open_again(folder: Path, whole_map: bool, fingerprint: str) -> Store:
    store = Store(folder, whole_map)
    _require_unchanged(folder, fingerprint)
    return store
