"""Waymo's preprocessing against merely parsing its records; the store's size; and memory by a shard's length."""

import itertools
import struct
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.data_rows import size_kb
from benchmarks.scale import measure
from benchmarks.timing import Timer, show
from data.readers.waymo import WaymoSplit
from data.readers.waymo_format import FIELDS, Field, Scenario, check_of, declare, read_record, record_starts
from data.spec import WAYMO
from data.store.writer import write_store
from utils.errors import UserError

SHORT, LONG = 64, 640  # scenarios in a shard
_SHARD = "validation.tfrecord"


def whole_scenario_type() -> Any:
    """With each state and each point as a message of its own, as in Waymo's classes."""

    def as_waymo_has_it(message: str, field: Field) -> Field:
        if message in ("States", "Points"):
            return field._replace(repeated=False)
        if field.type == "bytes":
            return field._replace(type="States" if field.name == "states" else "Points")
        return field

    declared = {name: [as_waymo_has_it(name, field) for field in fields] for name, fields in FIELDS.items()}
    return declare(declared)["Scenario"]


def write_shard(folder: Path, contents: list[bytes], count: int) -> None:
    """The scenarios are repeated under new ids. Of a field that is given twice, the last counts."""
    folder.mkdir()
    with (folder / _SHARD).open("wb") as file:
        for number, content in zip(range(count), itertools.cycle(contents)):
            renamed = content + Scenario(id=str(number)).SerializeToString()
            for part in (struct.pack("<Q", len(renamed)), renamed):
                file.write(part + struct.pack("<I", check_of(part)))


def parse(scenario_type: Any, contents: list[bytes]) -> None:
    for content in itertools.islice(itertools.cycle(contents), SHORT):
        scenario_type.FromString(content)


def preprocess(folder: Path) -> None:
    """All of it: reading, the checksums, and the last synced file."""
    with tempfile.TemporaryDirectory() as features:
        write_store(WaymoSplit(WAYMO, folder, [_SHARD]), Path(features))


def run(folder: Path, timer: Timer) -> None:
    records = ((path, start) for path in sorted(folder.glob("*.tfrecord*")) for start in record_starts(path))
    contents = [read_record(*record) for record in itertools.islice(records, SHORT)]
    if not contents:
        raise UserError(f"--waymo_dir {folder} holds no .tfrecord files. Give one split's own folder.")
    with tempfile.TemporaryDirectory() as scratch:
        peaks_mb = []
        for count in (SHORT, LONG):
            raw = Path(scratch, str(count))
            write_shard(raw, contents, count)
            _, peak_mb = measure("preprocess.py", "--data_dir", raw, "--save_dir", f"{raw}-features", "--workers", 1)
            peaks_mb.append(peak_mb)

        raw = Path(scratch, str(SHORT))
        bare_parse = partial(parse, whole_scenario_type(), contents)
        timer.compare("waymo, against parsing:", bare_parse, {"preprocessing": partial(preprocess, raw)}, SHORT, True)
        raw_kb, own_kb = size_kb(raw, _SHARD) / SHORT, size_kb(Path(f"{raw}-features", "val"), "*") / SHORT
        show("waymo store size", f"{own_kb / raw_kb:.2f} x the raw files", f"{own_kb:.0f} against {raw_kb:.0f} KB")
        short_mb, long_mb = peaks_mb
        detail = f"{short_mb:.0f} to {long_mb:.0f} MB"
        show("waymo, a shard 10 x as long", f"{long_mb / short_mb:.2f} x memory", detail)
