"""Writing a feature store, so that any number of workers and any interruption give the same bytes.

Shard n always holds the same slice of the source. A journal lists the shards that are done, each with a checksum and
a fingerprint of the files that it came from; a later run keeps those for which both still hold.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow as pa
from tqdm import tqdm

from data.readers.source import CityReader, Reader, Source, whole_count
from data.spec import Spec, find_spec
from data.store import FORMAT, MANIFEST, UNFINISHED, VERSION, Entry, map_file, map_table
from data.store.format import details_of, encode, encode_city, pack, to_table
from data.vocabulary import RECORDINGS, SYNTHETIC_CITY
from utils.errors import UserError, some
from utils.files import file_name, only_writer, put_in_place, remove_leftovers, scratch_beside, write_json, writing
from utils.processes import map_in_order
from utils.trust import remember

SHARD_SCENES = 1024
_TASK_SCENES = 32
_Shard = dict[str, Any]  # what the journal knows of one; `_write_shard` lists the keys


class Written(NamedTuple):
    scenes: int
    broken: list[str]  # one message a scene
    finished: bool


def write_store(
    source: Source,
    folder: Path,
    workers: int = 1,
    skip_bad: bool = False,
    progress: bool = False,
    shard_scenes: int = SHARD_SCENES,
    overwrite: bool = False,
    origin: Sequence[str] = (),
) -> Written:
    """Write a source's scenes to a folder. `origin` names what they are read from, and `overwrite` allows a loss."""
    folder.mkdir(parents=True, exist_ok=True)
    with only_writer(folder, "preprocess", "--save_dir"):
        check_folder(source, folder, overwrite, origin)
        remove_leftovers(folder, [".arrow", ".json"])
        for name in find_spec(source.data_ver).class_names:
            remember(name)
        is_anew = overwrite or getattr(source, "reads_other_files", False)
        shards = _write_shards(source, folder, workers, progress, shard_scenes, origin, is_anew)
        return _finish(source, folder, shards, skip_bad)


def check_folder(source: Source, folder: Path, overwrite: bool, origin: Sequence[str]) -> None:
    """Refuse a folder that `write_store` would refuse. Nothing is written."""
    refuse_other_files(folder, _header(source))
    if not overwrite:
        refuse_loss(folder, source, origin)


def _header(source: Source) -> dict[str, Any]:
    spec = find_spec(source.data_ver)
    variant = getattr(source, "variant", "")
    return {"format": FORMAT, "version": VERSION, "data_ver": spec.name, "spec": spec.stored(), "variant": variant}


def _write_shards(
    source: Source, folder: Path, workers: int, progress: bool, size: int, origin: Sequence[str], is_anew: bool
) -> list[_Shard]:
    items = source.items
    slices = {f"shard-{number:05d}.arrow": part for number, part in enumerate(_in_parts(items, size))}
    inputs = {name: source.fingerprint(part) for name, part in slices.items()}
    done = _done_before(folder, find_spec(source.data_ver), is_anew)
    journal = _header(source) | {"origin": list(origin), "shards": done}
    write_json(folder / JOURNAL, journal)

    # A sound shard that lacks only its details is left as it is, and its store stays usable meanwhile.
    same_input = [name for name in slices if name in done and done[name]["input"] == inputs[name]]
    sound = {name for name in same_input if holds(folder, done[name]["entry"])}
    todo = [name for name in slices if name not in sound or not holds(folder, done[name].get("details"))]
    if len(sound) < len(slices):
        _mark_unfinished(folder)

    scenes_at_once = getattr(source, "scenes_at_once", None)
    tasks = {name: _in_parts(slices[name], scenes_at_once or _TASK_SCENES) for name in todo}
    all_tasks = [task for name in todo for task in tasks[name]]
    read = partial(read_task, source.reader(), find_spec(source.data_ver))
    kept = len(items) - sum(len(task) for task in all_tasks)
    workers = min(workers, len(all_tasks), getattr(source, "most_workers", workers))
    bar = tqdm(total=len(items), initial=kept, desc=folder.name, unit="scene", disable=not progress)
    with bar, closing(map_in_order(read, all_tasks, workers)) as results:
        for name in todo:
            parts = _counted(itertools.islice(results, len(tasks[name])), bar)
            batches = ([part] for part in parts) if scenes_at_once else iter([list(parts)])
            done[name] = _write_shard(folder / name, batches, done[name] if name in sound else None)
            done[name]["input"] = inputs[name]
            write_json(folder / JOURNAL, journal)
    for name in done.keys() - slices.keys():  # ours, from a run over more scenes
        _mark_unfinished(folder)
        path = folder / Path(name).name
        path.unlink(missing_ok=True)
        _details_path(path).unlink(missing_ok=True)
    return [done[name] for name in slices]


def _done_before(folder: Path, spec: Spec, is_anew: bool) -> dict[str, _Shard]:
    """Return the journal's shards. One that cannot be kept, such as one of another `Spec`, has no `input`.

    With `is_anew`, shards are kept only from a run that was stopped on its way.
    """
    journal, is_same_spec = read_json(folder / JOURNAL), False
    with suppress(UserError):
        is_same_spec = find_spec(journal.get("spec", journal.get("data_ver", ""))) == spec
    was_stopped = read_json(folder / UNFINISHED).get("broken") == []
    is_kept = is_same_spec and (was_stopped or not is_anew)
    return {name: shard if is_kept else shard | {"input": None} for name, shard in journal.get("shards", {}).items()}


def _counted(parts: Iterator[TaskResult], bar: tqdm) -> Iterator[TaskResult]:
    for part in parts:
        bar.update(len(part.scenes) + len(part.broken))
        yield part


def _write_shard(path: Path, batches: Iterator[list[TaskResult]], sound: _Shard | None) -> _Shard:
    """Write one shard and its details, with only one of the batches in memory at a time.

    `sound` describes the shard that is already there, if it came from the same files and is undamaged.
    """
    broken: list[str] = []
    cities: set[str] = set()
    mapped_cities: set[str] = set()
    labelled = 0
    with table_file(path) as scenes, table_file(_details_path(path)) as details:
        for parts in batches:
            scenes.add([part.scenes for part in parts])
            details.add([part.details for part in parts])
            for part in parts:
                broken += part.broken
                cities |= part.cities
                mapped_cities |= part.mapped_cities
                labelled += sum(part.scenes["labelled"].to_pylist())
        if sound is not None and sound["entry"]["scenes"] == scenes.rows:
            entry = sound["entry"]
        else:
            _mark_unfinished(path.parent)
            entry = scenes.keep() | {"scenes": scenes.rows}
        return {
            "entry": entry,
            "details": details.keep(),
            "broken": broken,
            "cities": sorted(cities),
            "mapped_cities": sorted(mapped_cities),
            "labelled": labelled,
        }


def _finish(source: Source, folder: Path, shards: list[_Shard], skip_bad: bool) -> Written:
    broken = [message for shard in shards for message in shard["broken"]]
    entries = [shard["entry"] for shard in shards]
    scenes = sum(entry["scenes"] for entry in entries)
    if not scenes or (broken and not skip_bad):
        write_json(folder / UNFINISHED, {"broken": broken})
        return Written(scenes, broken, finished=False)

    reader = cast(CityReader, source.reader())
    details = {shard["entry"]["file"]: shard["details"] for shard in shards}
    cities, rasters = {}, {}
    of_owner: dict[str, Entry] = {}
    for city in sorted({city for shard in shards for city in shard["cities"]}):
        owner = reader.map_owner(city) if hasattr(reader, "map_owner") else city
        if owner in of_owner:
            cities[city] = of_owner[owner]
            continue
        path = folder / f"city-{file_name(owner)}.arrow"
        cities[city] = of_owner[owner] = write_table(path, encode_city(reader.city_lanes(city)))
        if any(city in shard["mapped_cities"] for shard in shards):
            details[path.name] = write_table(_details_path(path), pack([reader.city_road_map(city)]))
        if hasattr(reader, "city_raster") and (raster := reader.city_raster(city)) is not None:
            rasters[city] = write_table(path.with_name(f"raster-{path.name}"), pack([raster]))
    manifest = _header(source) | {
        "scenes": scenes,
        "split_scenes": whole_count(source),
        "labelled": sum(shard["labelled"] for shard in shards),
        # Without the details, so that adding them to a store does not make it other data to a run that resumes.
        "fingerprint": hashlib.sha256(json.dumps([entries, cities]).encode()).hexdigest()[:16],
        "skipped": broken,
        "notes": list(getattr(source, "notes", [])),
        "gaps": list(getattr(source, "gaps", [])),
        **{key: dict(getattr(source, key)) for key in ("groups", "metres_per_pixel") if hasattr(source, key)},
        "shards": entries,
        "cities": cities,
        "details": details,
        "rasters": rasters,
    }
    write_json(folder / MANIFEST, manifest)
    (folder / UNFINISHED).unlink(missing_ok=True)
    return Written(scenes, broken, finished=True)


def _in_parts(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _details_path(path: Path) -> Path:
    return path.with_name(f"details-{path.name}")


def _mark_unfinished(folder: Path) -> None:
    if read_json(folder / UNFINISHED).get("broken") != []:
        write_json(folder / UNFINISHED, {"broken": []})


# --- A worker's part: from a few items of a source to the rows that will hold them ---


class TaskResult(NamedTuple):
    scenes: pa.Table
    details: pa.Table
    broken: list[str]
    cities: set[str]  # those whose lane pieces the scenes share
    mapped_cities: set[str]  # those whose whole maps they share


def read_task(reader: Reader, spec: Spec, items: list[str]) -> TaskResult:
    rows, details, broken = [], [], []
    cities, mapped_cities = set(), set()
    for item in items:
        try:
            scene = reader.read(item)
        except UserError as error:
            broken.append(str(error))
            continue
        if _layout(scene.spec) != _layout(spec):
            raise UserError(f"the reader of {spec} gave {item} as a scene of {scene.spec}. Give it the same Spec.")
        if scene.lanes.signal is not None and not spec.has_signals:
            raise UserError(f"the reader of {spec} gave {item} signals. Give its Spec has_signals=True.")
        if scene.map is not None and not hasattr(reader, "city_road_map"):  # so the scene must hold its own map
            scene = replace(scene, map=replace(scene.map, city_elements=None))
        rows.append(encode(scene))
        details.append(details_of(scene))
        if scene.city_pieces is not None:
            cities.add(scene.city)
        if details[-1].city_elements is not None:
            mapped_cities.add(scene.city)
    return TaskResult(to_table(rows, spec.has_signals), pack(details), broken, cities, mapped_cities)


def _layout(spec: Spec) -> tuple[object, ...]:
    """Return what the rows of one store must have in common."""
    return spec.horizon, spec.step_s, spec.has_signals


# --- One Arrow file, written a few rows at a time ---


class TableFile:
    """An Arrow file whose rows wait in a scratch file, which takes the name `path` only in `keep`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.rows = path, 0
        self._scratch = scratch
        self._writer: pa.RecordBatchFileWriter | None = None

    def add(self, tables: list[pa.Table]) -> None:
        """Append these tables as one record batch."""
        table = pa.concat_tables(tables).combine_chunks()
        with writing(self.path):
            self._writer = self._writer or pa.ipc.new_file(str(self._scratch), table.schema)
            self._writer.write_table(table)
        self.rows += len(table)

    def keep(self) -> Entry:
        """Give the file its name, unless one that already holds these bytes has it."""
        assert self._writer is not None
        with writing(self.path):
            self._writer.close()
            self._writer = None  # which closes its file
            content = map_file(self._scratch)
            entry = {"file": self.path.name, "bytes": len(content), "crc32": zlib.crc32(content)}
            if not holds(self.path.parent, entry):
                put_in_place(self._scratch, self.path)
        return entry


@contextmanager
def table_file(path: Path) -> Iterator[TableFile]:
    with scratch_beside(path) as scratch:
        yield TableFile(path, scratch)


def write_table(path: Path, table: pa.Table) -> Entry:
    with table_file(path) as file:
        file.add([table])
        return file.keep()


def holds(folder: Path, entry: Entry | None) -> bool:
    """Whether the folder has this file, undamaged."""
    if entry is None or not (folder / entry["file"]).is_file():
        return False
    return zlib.crc32(map_file(folder / entry["file"])) == entry["crc32"]


# --- What a folder already holds, and whether a new store may take its place ---


JOURNAL = ".journal.json"
_SCENES_COMPARED = 32
_OURS = re.compile(r"(details-|raster-)?(shard-\d{5}|city-.+)\.arrow|manifest\.json|unfinished\.json")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if the file is missing or holds none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def refuse_other_files(folder: Path, header: dict[str, Any]) -> None:
    """Refuse a folder with somebody else's files, or with the features of another data set."""
    held = read_json(folder / JOURNAL) or read_json(folder / MANIFEST)
    if held.get("format") != FORMAT:
        was_stopped = "broken" in read_json(folder / UNFINISHED) and not held  # and then copied without its journal
        taken = [path.name for path in folder.glob("*") if _OURS.fullmatch(path.name)]
        if taken and not was_stopped:
            raise UserError(f"{folder} holds {some(taken)}, not written by preprocess.py. Choose another --save_dir.")
        return
    data_ver, variant, version = held.get("data_ver"), held.get("variant", ""), held.get("version")
    if (data_ver, variant) != (header["data_ver"], header["variant"]) or version not in range(1, VERSION + 1):
        features = f"{data_ver} features ({variant})" if variant else f"{data_ver} features"
        raise UserError(
            f"{folder} holds {features} of format {version}, which these would replace. Choose another --save_dir."
        )


def refuse_loss(folder: Path, source: Source, origin: Sequence[str]) -> None:
    """Refuse to replace real scenes by synthetic ones, by a part of them, or by others from another place."""
    count, before = len(source.items), read_json(folder / JOURNAL).get("origin") or ["elsewhere"]
    before = before.split(", ") if isinstance(before, str) else before  # as an older journal has them
    is_synthetic, is_cut = getattr(source, "is_synthetic", False), count < whole_count(source)
    is_from_elsewhere = bool(origin) and not set(before) <= set(origin)
    if not (is_synthetic or is_cut or is_from_elsewhere):
        return  # the usual case, in which no shard is opened
    held = _real_scenes(folder)
    if not held:
        return
    if is_synthetic or count < len(held) or (is_from_elsewhere and not _begins_with(source, held)):
        newcomers = f"the first {count} alone" if is_cut else f"the {count} in {some(origin)}"
        together = " give --tracks all the files at once, or" if getattr(source, "variant", "") == RECORDINGS else ""
        raise UserError(
            f"{folder} holds {len(held)} real scenes from {some(before)}, which would be replaced by "
            f"{'synthetic ones' if is_synthetic else newcomers}. To keep both,{together} choose another --save_dir. "
            "To replace them, add --overwrite."
        )


def _real_scenes(folder: Path) -> list[int]:
    """Return the checksums of the real scenes in the shards themselves, so that no journal or manifest is needed."""
    checksums = []
    for path in sorted(folder.glob("shard-*.arrow")):
        with suppress(OSError, KeyError, ValueError, pa.ArrowException):  # a damaged shard has nothing left to lose
            rows = map_table(path).select(["city", "checksum"]).to_pylist()
            checksums += [row["checksum"] for row in rows if row["city"] != SYNTHETIC_CITY]
    return checksums


def _begins_with(source: Source, checksums: list[int]) -> bool:
    """Whether a source seems to hold these scenes, as a download that was moved does. A few of them are read."""
    places = [*range(0, len(checksums), 1 + len(checksums) // _SCENES_COMPARED), len(checksums) - 1]
    read = read_task(source.reader(), find_spec(source.data_ver), [source.items[place] for place in places])
    return read.scenes["checksum"].to_pylist() == [checksums[place] for place in places]
