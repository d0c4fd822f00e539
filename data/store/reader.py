"""Reading a feature store: a manifest, and Arrow shards that are mapped into memory when first needed."""

import bisect
import itertools
import json
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data.scene import Lanes, Scene
from data.store import record
from utils.errors import UserError, nearest

FORMAT = "lanecast-features"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    table.validate(full=True)
    return table


class _Shard:
    def __init__(self, path: Path) -> None:
        self.table = map_table(path)
        self._texts = {name: self.table[name].chunk(0) for name in (*record.TEXTS, "checksum")}
        lists = {name: self.table[name].chunk(0) for name in record.ARRAYS}
        self._arrays = {name: (column.offsets.to_numpy(), column.values.to_numpy()) for name, column in lists.items()}

    def row(self, i: int) -> dict[str, Any]:
        row = {name: column[i].as_py() for name, column in self._texts.items()}
        return row | {name: values[offsets[i] : offsets[i + 1]] for name, (offsets, values) in self._arrays.items()}


class Store:
    """One split's scenes, by position or by id."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        manifest = self._read_manifest()
        try:
            self.data_ver: str = manifest["data_ver"]
            self.fingerprint: str = manifest["fingerprint"]
            self.labelled: int = manifest["labelled"]
            self.skipped: list[str] = manifest["skipped"]
            self._cities: dict[str, dict[str, Any]] = manifest["cities"]
            self._files = [shard for shard in manifest["shards"] if shard["scenes"]]
            self._starts = [0, *itertools.accumulate(shard["scenes"] for shard in self._files)]
            for entry in (*self._files, *self._cities.values()):
                path = self.folder / entry["file"]
                if not path.is_file() or path.stat().st_size != entry["bytes"]:
                    raise self._damaged(f"{path.name} is missing or has the wrong size")
        except (KeyError, TypeError) as error:
            raise self._damaged(f"{MANIFEST} lacks {error}") from error
        self._shards: dict[int, _Shard] = {}
        self._lanes: dict[str, Lanes] = {}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)  # a worker maps the files again; it is not sent their content

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Scene:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        row = self._shard(number).row(index - self._starts[number])
        if record.checksum(row) != row["checksum"]:
            raise self._damaged(f"scene {row['id']} in {self._files[number]['file']} fails its checksum")
        return record.decode(row, self.data_ver, self._city_lanes)

    def column(self, name: str) -> np.ndarray:
        """`id`, `tokens` or `labelled`, for every scene."""
        return np.concatenate([self._shard(i).table[name].to_numpy() for i in range(len(self._files))])

    @cached_property
    def positions(self) -> dict[str, int]:
        return {scene_id: i for i, scene_id in enumerate(self.column("id"))}

    def find(self, scene_id: str) -> Scene:
        if scene_id not in self.positions:
            raise UserError(f"{self.folder} has no scene {scene_id}. {nearest(scene_id, self.positions)}")
        return self[self.positions[scene_id]]

    def _shard(self, number: int) -> _Shard:
        if number not in self._shards:
            name = self._files[number]["file"]
            try:
                self._shards[number] = _Shard(self.folder / name)
            except (OSError, KeyError, ValueError, pa.ArrowException) as error:
                raise self._damaged(f"{name} is unreadable ({error})") from error
        return self._shards[number]

    def _city_lanes(self, city: str) -> Lanes:
        if city not in self._lanes:
            path = self.folder / self._cities[city]["file"]
            if zlib.crc32(path.read_bytes()) != self._cities[city]["crc32"]:
                raise self._damaged(f"{path.name} fails its checksum")
            self._lanes[city] = record.decode_city(map_table(path))
        return self._lanes[city]

    def _read_manifest(self) -> dict[str, Any]:
        folder = self.folder
        command = f"python preprocess.py --data_dir RAW --save_dir {folder.parent}"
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
            raise UserError(f"no features in {folder}. Write them with `{command}`.")
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            known, newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{MANIFEST} is unreadable") from error
        if not known:
            raise UserError(f"{folder} is not a Lanecast feature store. Write one with `{command}`.")
        if newer:
            raise UserError(f"{folder} has format {manifest['version']}, and this release reads {VERSION}. Upgrade it.")
        return manifest

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.folder} is damaged: {cause}. Run the same preprocess.py command again to mend it.")
