"""What a table of tracks means: as a user says it, and for the public data sets that are known by their headers."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from data.readers.tables import Meaning, Table, cell_numbers, letters, read_table, table_of
from data.vocabulary import Kind, known_kind
from utils.errors import UserError, nearest, some


@dataclass(frozen=True)
class Layout:
    """What a table means. The columns that it leaves out are found by their plain names."""

    name: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)  # by meaning: COLUMN, COLUMN:UNIT, or "" for none
    types: Mapping[str, str] = field(default_factory=dict)  # our name for each of the table's. "*" is any other
    clock_hz: float | None = None  # how much its clock counts in a second
    header: str = ""  # the names that it is known by
    reference: str = "centre"  # the point of a road user that x and y give; or its "front", or its box's "corner"
    files: tuple[str, ...] = ()  # what tells apart the names of one recording's files, with the tracks' first
    has_periods: bool = False  # whether `frame` starts again with each recording, while `time` goes on
    needs_types: bool = False  # whether its types are in another of its files

    @staticmethod
    def given(columns: Any = None, types: Any = None, clock_hz: float | None = None) -> "Layout":
        """Return what a user says. `columns` and `types` are dicts, or words such as `x=east y=north`."""
        if clock_hz is not None and not 0 < clock_hz < math.inf:
            raise UserError(f"clock_hz is {clock_hz}. It must be above 0.")
        if wrong := [name for name in pairs(types or {}).values() if known_kind(name) is None]:
            raise UserError(
                f"--types: {wrong[0]} is no type. {nearest(wrong[0], [kind.name.lower() for kind in Kind])}"
            )
        return Layout("", pairs(columns or {}), pairs(types or {}), clock_hz)


def pairs(words: str | Iterable[str] | Mapping[Any, Any]) -> dict[str, str]:
    """Turn words such as `x=east y=north` into a dict."""
    if isinstance(words, Mapping):
        return {str(key): "" if value is None else str(value) for key, value in words.items()}
    words = words.split() if isinstance(words, str) else list(words)
    if wrong := [word for word in words if "=" not in word]:
        raise UserError(f"{wrong[0]!r} is no pair. Give pairs, as in --columns x=east:ft or --types 0=car.")
    return dict(word.split("=", 1) for word in words)


_LEVELX_FILES = ("_tracks.", "_tracksMeta.")
_SUMO = "time=timestep_time:s track_id={0}_id x={0}_x y={0}_y z={0}_z heading={0}_angle:compass type={0}_type"
LAYOUTS = (
    Layout(
        "SinD",
        pairs("heading=yaw_rad"),  # the body's; heading_rad is the direction of travel
        header="track_id frame_id timestamp_ms agent_type x y vx vy yaw_rad",
        files=("Veh_smoothed_tracks", "Ped_smoothed_tracks"),
    ),
    Layout(
        "INTERACTION or SinD",
        header="track_id frame_id timestamp_ms agent_type x y vx vy",
        files=("vehicle_tracks_", "pedestrian_tracks_"),
    ),
    Layout(
        "highD",
        pairs("x=x:m y=y:-m velocity_y=yVelocity:-mps length=width width=height"),
        header="frame id x y width height xVelocity yVelocity xAcceleration yAcceleration laneId",
        reference="corner",
        files=_LEVELX_FILES,
        needs_types=True,
    ),
    Layout(
        "inD, rounD or exiD",
        pairs("heading=heading:deg"),
        header="recordingId trackId frame trackLifetime xCenter yCenter heading width length xVelocity yVelocity",
        files=_LEVELX_FILES,
        needs_types=True,
    ),
    Layout(
        "NGSIM",
        pairs("time=Global_Time:ms x=Local_X:ft y=Local_Y:ft length=v_length:ft width=v_Width:ft type=v_Class")
        | {"recording": "Location"},
        pairs("1=motorcycle 2=car 3=truck"),
        header="Vehicle_ID Frame_ID Total_Frames Global_Time Local_X Local_Y Global_X Global_Y v_length v_Width "
        "v_Class v_Vel",
        reference="front",
        has_periods=True,
    ),
    Layout(
        "SUMO",
        pairs(_SUMO.format("vehicle")),
        pairs("DEFAULT_BIKETYPE=bicycle DEFAULT_VEHTYPE=car DEFAULT_TAXITYPE=taxi DEFAULT_PEDTYPE=person"),
        header="timestep_time vehicle_id vehicle_x vehicle_y",
        reference="front",
    ),
    Layout(
        "SUMO's people",
        pairs(_SUMO.format("person") + " lost=person_vehicle"),  # which names the vehicle that one rides in
        pairs("*=pedestrian"),
        header="timestep_time person_id person_x person_y",
    ),
)
_NEARLY = 0.8  # the share of a layout's names at which a table seems to be an edited copy


def layouts_of(table: Table, given: Layout) -> list[Layout]:
    """Return what a table means, with what the user has `given` on top. SUMO's has two layouts side by side."""
    names, found = set(map(letters, table.frame.columns)), list[Layout]()
    for layout in LAYOUTS:
        header = layout.header.split()
        lacking = [name for name in header if letters(name) not in names]
        is_copy = layout.reference != "centre" and len(lacking) <= (1 - _NEARLY) * len(header)
        if lacking and is_copy and "x" not in given.columns:
            raise UserError(
                f"it is like {layout.name}'s tables, whose x is {layout.columns['x']} at a vehicle's "
                f"{layout.reference}, but lacks {some(lacking)}. Say what it holds, as in --columns x=x:ft y=y:ft"
            )
        if (is_copy or not lacking) and all(other.name == "SUMO" for other in found):
            found.append(layout)
    return [
        replace(
            one, columns={**one.columns, **given.columns}, types={**one.types, **given.types}, clock_hz=given.clock_hz
        )
        for one in found or [given]
    ]


# --- The files of one recording ---


_FACTS = "_recordingMeta."
_FACT_NAMES = "frameRate xUtmOrigin yUtmOrigin upperLaneMarkings lowerLaneMarkings recordingId id"


def files_with(path: Path) -> tuple[Path, ...]:
    """Return the tables of the recording that a file belongs to: those beside it that a layout names."""
    for parts in (layout.files for layout in LAYOUTS):
        for part in (*parts, *([_FACTS] if parts == _LEVELX_FILES else [])):
            if part in path.name and path.exists():
                others = (path.with_name(path.name.replace(part, other)) for other in parts)
                return tuple(filter(Path.exists, others)) or (path,)
    return (path,)


def facts_file(tracks: Path) -> Path:
    return tracks.with_name(tracks.name.replace(_LEVELX_FILES[0], _FACTS))


def read_facts(path: Path) -> dict[str, list[float]]:
    """Read the one row that highD and inD have on a recording. A cell holds numbers, with semicolons between."""
    meanings = {name: Meaning(name) for name in _FACT_NAMES.split()}
    table, facts = next(read_table(path, meanings)), {}
    for name, column in table.find(meanings, {}).items():
        cells = column.cells[:1].astype(str).str.split(";").explode(ignore_index=True)
        numbers = cell_numbers(Table(cells.to_frame(), ";"), {name: column._replace(cells=cells)})[name]
        facts[name] = numbers[~pd.isna(numbers)].tolist()
    return {name: numbers for name, numbers in facts.items() if numbers}


# --- Files that are no plain tables ---


_ONE_ROW_EACH = "Write it as a table with one row an observation"
_NOT_READ = {  # by a pattern in a file's first bytes
    rb"^version https://git-lfs": "a pointer that Git LFS left in place of the file. Run `git lfs pull`",
    rb"^(PK\x03\x04|\x1f\x8b|\xd0\xcf\x11\xe0)": "a workbook or an archive. Unpack it, or save it as CSV or Parquet",
    rb"<OpenDRIVE": "an OpenDRIVE map. Convert it with SUMO's `netconvert --opendrive-files road.xodr "
    "--offset.disable-normalization --no-turnarounds --output-file road.net.xml`",
    rb"traveled_d\W+avg_speed\W+lat\W+lon": f"pNEUMA's format, with one row a vehicle. {_ONE_ROW_EACH}",
    rb'^\W*\{"(scene|track)"': f"TrajNet++'s format, with lines of JSON. {_ONE_ROW_EACH}: their f, p, x and y",
}
_HEAD_BYTES = 2**14  # SUMO begins with a comment that holds all its settings
_SUMO_ROWS = 100_000


def xml_root(path: Path) -> str | None:
    """Return the name of an XML file's root, or None for another file. Refuse the formats that we know and lack."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # so that UTF-16 reads as ASCII does
    for pattern, what in _NOT_READ.items():
        if re.search(pattern, head):
            raise UserError(f"it is {what}")
    return next(ElementTree.iterparse(path, ["start"]))[1].tag if re.match(rb"\W{0,9}<[?!\w]", head) else None


def tables_in(path: Path, meanings: Mapping[str, Meaning], given: Layout) -> Iterator[Table]:
    """Read a file of tracks, some rows at a time. SUMO's XML gets the columns that its own converter writes."""
    if (root := xml_root(path)) is None:
        names = [name for layout in LAYOUTS for name in layout.header.split()]
        yield from read_table(path, meanings, [*given.columns.values(), *names])
        return
    if root != "fcd-export":
        raise UserError(f"it is XML with the root <{root}>. Of tracks in XML, we read only SUMO's --fcd-output")
    names = [f"{tag}_{key}" for tag in ("vehicle", "person") for key in ("id", "x", "y", "z", "angle", "type")]
    rows = _sumo_rows(path)
    while chunk := list(itertools.islice(rows, _SUMO_ROWS)):
        yield table_of(pd.DataFrame(chunk, columns=["timestep_time", *names, "person_vehicle"]))


def _sumo_rows(path: Path) -> Iterator[dict[str, str | None]]:
    for _, step in ElementTree.iterparse(path):
        if step.tag == "timestep":
            for one in step:
                yield {"timestep_time": step.get("time")} | {f"{one.tag}_{key}": text for key, text in one.items()}
            step.clear()
