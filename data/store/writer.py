"""Writing a feature store, so that any number of workers and any interruption give the same bytes.

Shard n always holds the same slice of the source. A journal lists the shards that are done, each with a checksum and
a fingerprint of the files that it came from; a later run keeps those for which both still hold.
"""

import hashlib
import json
import multiprocessing
import os
import re
import signal
import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock, Timeout
from tqdm import tqdm

from data.readers.sources import Reader, Source
from data.store import FORMAT, MANIFEST, UNFINISHED, VERSION, record
from utils.errors import UserError, some
from utils.files import atomic, write_json

SHARD_SCENES = 1024
_TASK_SCENES = 32
_JOURNAL = ".journal.json"
_LOCK = ".lock"
_OURS = re.compile(r"shard-\d{5}\.arrow|city-\w+\.arrow|manifest\.json|unfinished\.json")


class Written(NamedTuple):
    scenes: int
    broken: list[str]  # one message a scene
    finished: bool


class _Task(NamedTuple):
    table: pa.Table
    broken: list[str]
    cities: set[str]


def write_store(
    source: Source,
    folder: Path,
    workers: int = 1,
    skip_bad: bool = False,
    progress: bool = False,
    shard_scenes: int = SHARD_SCENES,
) -> Written:
    folder.mkdir(parents=True, exist_ok=True)
    _refuse_foreign_files(folder, source.data_ver)
    try:
        with FileLock(folder / _LOCK, blocking=False):
            shards = _write_shards(source, folder, workers, progress, shard_scenes)
            return _finish(source, folder, shards, skip_bad)
    except Timeout:
        raise UserError(
            f"another preprocess.py is writing {folder}. Wait for it, or choose another --save_dir."
        ) from None


def _refuse_foreign_files(folder: Path, data_ver: str) -> None:
    state = _read_json(folder / _JOURNAL) or _read_json(folder / MANIFEST)
    if state.get("format") != FORMAT:
        if taken := [path.name for path in folder.iterdir() if _OURS.fullmatch(path.name)]:
            raise UserError(f"{folder} holds {some(taken)}, not written by preprocess.py. Choose another --save_dir.")
    elif state.get("data_ver") != data_ver or state.get("version") != VERSION:
        held = f"{state.get('data_ver')} features of format {state.get('version')}"
        raise UserError(f"{folder} holds {held}, which these would replace. Choose another --save_dir.")


def _write_shards(source: Source, folder: Path, workers: int, progress: bool, size: int) -> list[dict[str, Any]]:
    slices = {f"shard-{i // size:05d}.arrow": source.items[i : i + size] for i in range(0, len(source.items), size)}
    inputs = {name: source.fingerprint(items) for name, items in slices.items()}
    journal = _header(source) | {"shards": _read_json(folder / _JOURNAL).get("shards", {})}
    done = journal["shards"]
    todo = [name for name in slices if not _holds(folder / name, done.get(name), inputs[name])]
    write_json(folder / _JOURNAL, journal)
    if todo:
        write_json(folder / UNFINISHED, {"broken": []})

    tasks = {n: [slices[n][i : i + _TASK_SCENES] for i in range(0, len(slices[n]), _TASK_SCENES)] for n in todo}
    kept = len(source.items) - sum(len(slices[name]) for name in todo)
    bar = tqdm(total=len(source.items), initial=kept, desc=folder.name, unit="scene", disable=not progress)
    all_tasks = [task for name in todo for task in tasks[name]]
    with bar, closing(_run(source.reader(), all_tasks, min(workers, len(all_tasks)))) as results:
        for name in todo:
            parts = []
            for task in tasks[name]:
                parts.append(next(results))
                bar.update(len(task))
            table = pa.concat_tables([part.table for part in parts]).combine_chunks()
            done[name] = {
                "input": inputs[name],
                "broken": [message for part in parts for message in part.broken],
                "cities": sorted(set().union(*(part.cities for part in parts))),
                "labelled": int(table["labelled"].to_numpy().sum()),
                "entry": _write_table(folder / name, table) | {"scenes": len(table)},
            }
            write_json(folder / _JOURNAL, journal)
    for name in done.keys() - slices.keys():  # ours, from a run over more scenes
        write_json(folder / UNFINISHED, {"broken": []})
        (folder / Path(name).name).unlink(missing_ok=True)
    return [done[name] for name in slices]


def _finish(source: Source, folder: Path, shards: list[dict[str, Any]], skip_bad: bool) -> Written:
    broken = [message for shard in shards for message in shard["broken"]]
    scenes = sum(shard["entry"]["scenes"] for shard in shards)
    if not scenes or (broken and not skip_bad):
        write_json(folder / UNFINISHED, {"broken": broken})
        return Written(scenes, broken, finished=False)
    cities = {}
    for city in sorted({city for shard in shards for city in shard["cities"]}):
        lanes = source.reader().city_lanes(city)
        cities[city] = _write_table(folder / f"city-{city}.arrow", record.encode_city(lanes))
    entries = [shard["entry"] for shard in shards]
    manifest = _header(source) | {
        "scenes": scenes,
        "labelled": sum(shard["labelled"] for shard in shards),
        "fingerprint": hashlib.sha256(json.dumps([entries, cities]).encode()).hexdigest()[:16],
        "skipped": broken,
        "shards": entries,
        "cities": cities,
    }
    write_json(folder / MANIFEST, manifest)
    (folder / UNFINISHED).unlink(missing_ok=True)
    return Written(scenes, broken, finished=True)


def _header(source: Source) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "data_ver": source.data_ver}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _holds(path: Path, done: dict[str, Any] | None, fingerprint: str) -> bool:
    if not done or done["input"] != fingerprint or not path.is_file():
        return False
    return zlib.crc32(path.read_bytes()) == done["entry"]["crc32"]


def _write_table(path: Path, table: pa.Table) -> dict[str, Any]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    content = sink.getvalue()
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return {"file": path.name, "bytes": len(content), "crc32": zlib.crc32(content)}


def _read_task(reader: Reader, items: list[str]) -> _Task:
    rows, broken, cities = [], [], set()
    for item in items:
        try:
            scene = reader.read(item)
        except UserError as error:
            broken.append(str(error))
            continue
        rows.append(record.encode(scene))
        if scene.city_pieces is not None:
            cities.add(scene.city)
    return _Task(record.to_table(rows), broken, cities)


def _run(reader: Reader, tasks: Iterable[list[str]], workers: int) -> Generator[_Task, None, None]:
    """The tasks' results in order, with only a few in memory at once."""
    if workers <= 1:
        yield from (_read_task(reader, task) for task in tasks)
        return
    with ProcessPoolExecutor(workers, initializer=_follow_parent) as pool:
        running: deque[Future[_Task]] = deque()
        for task in tasks:
            running.append(pool.submit(_read_task, reader, task))
            if len(running) > 8 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and ends if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
