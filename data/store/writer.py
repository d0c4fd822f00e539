"""Writing a feature store, so that any number of workers and any interruption give the same bytes.

Shard n always holds the same slice of the source. A journal lists the shards that are done, each with a checksum and
a fingerprint of the files that it came from; a later run keeps those for which both still hold.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from tqdm import tqdm

from data.readers.source import CityReader, Source, whole_count
from data.spec import find_spec
from data.store.details import pack
from data.store.manifest import FORMAT, MANIFEST, UNFINISHED, VERSION
from data.store.record import encode_city
from data.store.replacing import JOURNAL, read_json, refuse_loss, refuse_other_files
from data.store.table_file import holds, table_file, write_table
from data.store.task import TaskResult, read_task
from utils.files import file_name, remove_leftovers, write_json
from utils.locks import FolderLock
from utils.workers import map_in_order

SHARD_SCENES = 1024
_TASK_SCENES = 32
_LOCK = ".lock"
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
    origin: str | None = None,
) -> Written:
    """`origin` names the folder of the source's files. `overwrite` allows real scenes in `folder` to be lost."""
    folder.mkdir(parents=True, exist_ok=True)
    refusal = f"another preprocess.py is writing {folder}. Wait for it, or choose another --save_dir."
    with FolderLock(folder / _LOCK, refusal):
        check_folder(source, folder, overwrite, origin)
        remove_leftovers(folder, [".arrow", ".json"])
        shards = _write_shards(source, folder, workers, progress, shard_scenes, origin)
        return _finish(source, folder, shards, skip_bad)


def check_folder(source: Source, folder: Path, overwrite: bool, origin: str | None) -> None:
    """Refuse a folder that `write_store` would refuse. Nothing is written."""
    refuse_other_files(folder, _header(source))
    if not overwrite:
        refuse_loss(folder, source, origin)


def _header(source: Source) -> dict[str, Any]:
    spec = find_spec(source.data_ver)
    variant = getattr(source, "variant", "")
    return {"format": FORMAT, "version": VERSION, "data_ver": spec.name, "spec": spec.stored(), "variant": variant}


def _write_shards(
    source: Source, folder: Path, workers: int, progress: bool, size: int, origin: str | None
) -> list[_Shard]:
    items = source.items
    slices = {f"shard-{number:05d}.arrow": part for number, part in enumerate(_in_parts(items, size))}
    inputs = {name: source.fingerprint(part) for name, part in slices.items()}
    done = _done_before(folder, _header(source))
    journal = _header(source) | {"origin": origin, "shards": done}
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
    bar = tqdm(total=len(items), initial=kept, desc=folder.name, unit="scene", disable=not progress)
    with bar, closing(map_in_order(read, all_tasks, min(workers, len(all_tasks)))) as results:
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


def _done_before(folder: Path, header: dict[str, Any]) -> dict[str, _Shard]:
    """The journal's shards. If the user has changed their data set's `Spec` since, none of them can be kept."""
    journal = read_json(folder / JOURNAL)
    shards = journal.get("shards", {})
    if journal.get("spec", journal.get("data_ver")) == header["spec"]:
        return shards
    return {name: shard | {"input": None} for name, shard in shards.items()}


def _counted(parts: Iterator[TaskResult], bar: tqdm) -> Iterator[TaskResult]:
    for part in parts:
        bar.update(len(part.scenes) + len(part.broken))
        yield part


def _write_shard(path: Path, batches: Iterator[list[TaskResult]], sound: _Shard | None) -> _Shard:
    """Only one of the batches is in memory at a time.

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
    for city in sorted({city for shard in shards for city in shard["cities"]}):
        path = folder / f"city-{file_name(city)}.arrow"
        cities[city] = write_table(path, encode_city(reader.city_lanes(city)))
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
    if not (folder / UNFINISHED).exists():
        write_json(folder / UNFINISHED, {"broken": []})
