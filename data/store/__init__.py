"""Reading a feature store: a manifest, and Arrow shards that are mapped into memory."""

from __future__ import annotations

import bisect
import itertools
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data.past import order_by_past, without_future
from data.road_map import DrivableRaster, RoadMap
from data.scene import Lanes, Scene
from data.spec import find_spec
from data.stack import Stack
from data.store.format import Details, arrays_of, checksum, decode, decode_city, unpack, with_details
from data.vocabulary import RECORDINGS
from utils.errors import UserError, nearest, some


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
            self.notes: list[str] = [note for note in manifest.get("notes", []) if _OUTDATED_NOTE not in note]
            self.fingerprint: str = manifest["fingerprint"]
            self.labelled: int = manifest["labelled"]
            self.skipped: list[str] = manifest["skipped"]
            self.gaps = gaps_in(manifest)
            self.groups: dict[str, str] = manifest.get("groups", {})  # these two are as in a `Source`
            self.metres_per_pixel: dict[str, float] = manifest.get("metres_per_pixel", {})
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
        self._detail_shards: dict[str, RecordBatches] = {}
        self._lanes: dict[str, Lanes] = {}
        self._road_maps: dict[str, RoadMap] = {}
        self._rasters: dict[str, DrivableRaster] = {}
        self.whole_map = self._hides_futures = False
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

    def view(self, whole_map: bool) -> Store:
        """Return the same scenes, with or without their maps."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), whole_map=False)
        if whole_map:
            other.read_whole_map()
        return other

    def without_futures(self) -> Store:
        """Return the same scenes, as they are known at their present."""
        other = self.view(self.whole_map)
        other._hides_futures = True
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the folder's name, so that a worker maps the files again."""
        return _open_again, (self.folder, self.whole_map, self.fingerprint), {"_hides_futures": self._hides_futures}

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scene:
        return self.read([index])[0]

    def read(self, indices: Iterable[int]) -> Stack:
        """Read several scenes at once, which is far quicker than one by one."""
        every = range(len(self))
        places = [self._locate(every[index]) for index in indices]
        stack = decode([self._row(*place) for place in places], self.spec, self._city_lanes)

        def details_of(scene: int) -> Details:
            name = self._files[places[scene][0]]["file"]
            details = self._unpack(self._details[name], places[scene][1], Details)
            if details.scene_id != stack.settings[scene].id:
                raise self._damaged(f"the details of {name} are those of other scenes")
            return details

        if self.whole_map:
            stack = with_details(stack, [details_of(scene) for scene in range(len(stack))], self._city_road_map)
            if lacking := [own.id for own in stack.settings if own.map is None]:
                raise UserError(f"{self.folder}: the whole map is needed, but the reader gave scene {lacking[0]} none.")
        if self.spec.scores_who_stays and not self.variant.startswith(RECORDINGS):  # it is stored in order of role
            order = order_by_past(stack)
            if not self.whole_map:
                # Some origins will move. With the digits that float32 lost, not even the rounding tells from where.
                moves = order[stack.agents.first] != stack.agents.first
                lost = [details_of(i).tracks.get("xy_remainder") if moves[i] else None for i in range(len(stack))]
                stack = stack.with_tracks(xy_remainder=stack.agents.joined(lost))
            stack = replace(stack, tracks=stack.tracks.take(order))
        return without_future(stack) if self._hides_futures else stack

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the number of the shard that holds a scene, and its row there."""
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _row(self, number: int, within: int) -> dict[str, Any]:
        row = self._shard(number).row(within)
        if checksum(row) != row["checksum"]:
            raise self._damaged(f"scene {row['id']} in {self._files[number]['file']} fails its checksum")
        return row

    def column(self, name: str) -> np.ndarray:
        """Return the `id`, `city`, `checksum`, `tokens` or `labelled` of every scene."""
        return np.concatenate([self._shard(i).column(name) for i in range(len(self._files))])

    @cached_property
    def positions(self) -> dict[str, int]:
        return {sys.intern(scene_id): i for i, scene_id in enumerate(self.column("id"))}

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
        name = self._cities[city]["file"]  # which cities may share
        if name not in self._lanes:
            if zlib.crc32(self._contents[name]) != self._cities[city]["crc32"]:
                raise self._damaged(f"{name} fails its checksum")
            self._lanes[name] = decode_city(as_table(self._contents[name]))
        return self._lanes[name]

    def _city_road_map(self, city: str) -> RoadMap:
        name = self._cities[city]["file"]
        if name not in self._road_maps:
            self._road_maps[name] = self._unpack(self._details[name], 0, RoadMap)
        return self._road_maps[name]

    def _unpack(self, entry: Entry, row: int, record_type: type) -> Any:
        name = entry["file"]
        try:
            if name not in self._detail_shards:
                self._detail_shards[name] = RecordBatches(self._contents[name])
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


# --- The manifest, and what to tell a user whose folder has none ---


FORMAT = "lanecast-features"
VERSION = 2  # version 1 had no details, and only the two Argoverse data sets
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
SMALL_SCENES = 1024  # what --small keeps of a split
_OUTDATED_NOTE = "so intervals come out too narrow"  # in older manifests of recordings
Entry = dict[str, Any]  # a file in the manifest: its name, its size and its checksum


def read_manifest(folder: Path) -> dict[str, Any]:
    command = command_for(folder)
    if (folder / UNFINISHED).exists():
        raise UserError(
            f"{folder} is unfinished: preprocessing was stopped, or met broken scenes. Run `{command}` again; "
            "it goes on where it stopped. Add --skip_bad to do without broken scenes."
        )
    if not (folder / MANIFEST).is_file():
        if next(folder.glob("*.pkl"), None) or next(folder.parent.glob("*.pkl"), None):
            raise UserError(f"{folder} holds SIMPL's pickles, which are not read. Run `{command}` on the raw data.")
        if (folder.parent / MANIFEST).is_file():
            raise UserError(f"{folder.parent} is one split. Give the folder above it as --features_dir.")
        if folds := sorted(path.parents[1].name for path in folder.parent.glob(f"*/{folder.name}/{MANIFEST}")):
            raise UserError(
                f"no features in {folder}, but {folder.parent} holds {some(folds)}. Give one of those as "
                "--features_dir."
            )
        raise UserError(f"no features in {folder}. Write them with `{command}`.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        known, newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} is unreadable") from error
    if not known:
        raise UserError(f"{folder} is not a Lanecast feature store. Write one with `{command}`.")
    if newer:
        raise UserError(f"{folder} has format {manifest['version']}, and this release reads {VERSION}. Upgrade it.")
    return manifest


def gaps_in(manifest: dict[str, Any]) -> list[str]:
    """Return a sentence for each way in which the store holds less than its split."""
    gaps = list(manifest.get("gaps", []))
    skipped = manifest["skipped"]
    read = manifest["scenes"] + len(skipped)
    whole = manifest.get("split_scenes")  # release 0.1.0 did not record it
    if whole is None and read == SMALL_SCENES:
        gaps.append(f"this store has {read} scenes, so it may have been cut by --small. Preprocess again to be sure")
    if whole is not None and read < whole:
        gaps.append(f"this store was cut by --small: it has the first {read} of the split's {whole} scenes")
    if skipped:
        gaps.append(f"{len(skipped)} broken scenes were skipped in preprocessing: {some(skipped, 3)}")
    return gaps


def command_for(folder: Path) -> str:
    return f"python preprocess.py --data_dir RAW --save_dir {folder.parent}"


def damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"{folder} is damaged: {cause}. Run the same preprocess.py command again to mend it.")


# --- An Arrow file of a store, and the rows of one that holds scenes ---


def map_file(path: Path) -> pa.Buffer:
    """Map a file into memory. The mapping keeps these bytes, even if another file takes the name."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def map_table(path: Path) -> pa.Table:
    return as_table(map_file(path))


def as_table(content: pa.Buffer) -> pa.Table:
    table = pa.ipc.open_file(content).read_all()
    table.validate(full=True)
    return table


class RecordBatches:
    """A file's record batches. Most files have one. A large data set has too many to keep open, so none is."""

    def __init__(self, content: pa.Buffer) -> None:
        self._file = pa.ipc.open_file(content)
        lengths = []
        for number in range(self._file.num_record_batches):
            batch = self._file.get_batch(number)
            batch.validate(full=True)
            lengths.append(len(batch))
        self._starts = [0, *itertools.accumulate(lengths)]

    def locate(self, row: int) -> tuple[int, int]:
        """Return the number of the batch that holds a row, and the row's place in it."""
        number = bisect.bisect_right(self._starts, row) - 1
        return number, row - self._starts[number]

    def batch(self, number: int) -> pa.RecordBatch:
        return self._file.get_batch(number)

    def column(self, name: str) -> np.ndarray:
        return self._file.read_all()[name].to_numpy()


class Shard(RecordBatches):
    def __init__(self, content: pa.Buffer, has_signals: bool) -> None:
        super().__init__(content)
        self._arrays = arrays_of(has_signals)
        self._latest = 0, _Rows(self.batch(0), self._arrays)

    def row(self, row: int) -> dict[str, Any]:
        number, within = self.locate(row)
        latest_number, rows = self._latest
        if number != latest_number:
            rows = _Rows(self.batch(number), self._arrays)
            self._latest = number, rows
        return rows.row(within)


class _Rows:
    """One batch's columns, ready to be sliced."""

    def __init__(self, batch: pa.RecordBatch, arrays: dict[str, Any]) -> None:
        self._ids, self._cities, self._checksums = batch["id"], batch["city"], batch["checksum"].to_numpy()
        lists = [(name, batch[name], memoryview(batch[name].offsets.to_numpy())) for name in ("track_ids", *arrays)]
        self._lists = [
            (name, one.values.to_numpy() if name in arrays else one.values, ends) for name, one, ends in lists
        ]

    def row(self, i: int) -> dict[str, Any]:
        row = {name: values[ends[i] : ends[i + 1]] for name, values, ends in self._lists}
        row["track_ids"] = row["track_ids"].to_pylist()
        row.update(id=self._ids[i].as_py(), city=self._cities[i].as_py(), checksum=self._checksums.item(i))
        return row
