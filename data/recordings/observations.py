"""A recording's tracks as they were measured, with one row an observation, and how they are read from tables."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data import limits
from data.readers.files import errors_name_file
from data.readers.tables import TEXT, Meaning, Table, TableColumn, cell_numbers, letters, texts
from data.recordings.layouts import Layout, layouts_of
from data.recordings.projection import Projection
from utils.errors import UserError, nearest, some

# Columns of `Observations.values`.
XY, HEADING, VELOCITY, Z, SIZE = slice(0, 2), 2, slice(3, 5), 5, slice(6, 9)
VALUE_NAMES = ("x", "y", "heading", "velocity_x", "velocity_y", "z", "length", "width", "height")


@dataclass(frozen=True)
class Observations:
    """The rows of one or more recordings, in order of recording, of track and of time. `in_order` makes them."""

    ids: np.ndarray  # [tracks] of str
    recording: np.ndarray  # [tracks] of str
    track: np.ndarray  # [rows], an index into those
    time_s: np.ndarray  # [rows], from the first observation
    clock_s: np.ndarray  # [rows], by the source's own clock
    values: np.ndarray  # [rows, VALUE_NAMES] in metres, seconds and radians. All but x and y may be NaN
    type: pd.Categorical  # [rows]; "" where the source has none
    kind: np.ndarray  # [rows] of Kind, which the check of physics sets
    tick_s: float | None = 1.0  # one count of the source's clock. None if it counts steps, which are seconds till then
    projection: Projection = Projection()  # by which longitudes and latitudes come to this frame

    @cached_property
    def gap_s(self) -> float:
        return usual_gap(self.time_s, self.track)

    @cached_property
    def frames(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct times, rising; the source's clock at each; and each row's key of track and time, which rises."""
        frames_s, rows, frame = np.unique(self.time_s, return_index=True, return_inverse=True)
        return frames_s, self.clock_s[rows], self.track * len(frames_s) + frame

    @cached_property
    def is_given(self) -> np.ndarray:
        return ~np.isnan(self.values).all(0)  # [VALUE_NAMES]

    @property
    def begins_track(self) -> np.ndarray:
        """Whether each row is its track's first: [rows]."""
        return np.diff(self.track, prepend=-1) > 0

    @property
    def has_untyped(self) -> bool:
        return "" in self.type.categories

    def at_steps(self, step_s: float) -> "Observations":
        """Give a clock that counts steps their length."""
        if self.tick_s is not None:
            return self
        time_s, clock_s = self.time_s * step_s, self.clock_s * step_s
        return replace(self, time_s=time_s, clock_s=clock_s, values=self.values.copy(), tick_s=step_s)

    def take(self, rows: Any) -> "Observations":
        """Keep some rows, and the tracks that they belong to."""
        track, kept = pd.factorize(self.track[rows])
        by_row = {name: getattr(self, name)[rows] for name in ("time_s", "clock_s", "values", "type", "kind")}
        return replace(self, ids=self.ids[kept], recording=self.recording[kept], track=track, **by_row)


def in_order(rows: pd.DataFrame, **details: Any) -> Observations:
    """Sort rows of `recording`, `track_id`, `type`, `time` and values. One may be repeated, but not contradicted."""
    tracks = rows.groupby(["recording", "track_id"])
    names, track, clock_s = tracks.size().index.to_frame(), tracks.ngroup().to_numpy(), rows["time"].to_numpy()
    order = np.lexsort((clock_s, track))
    track, clock_s, values = track[order], clock_s[order], np.full((len(rows), len(VALUE_NAMES)), np.nan)
    for name in rows.columns.intersection(VALUE_NAMES):
        values[:, VALUE_NAMES.index(name)] = rows.pop(name).to_numpy()[order]
    time_s = (clock_s - clock_s.min()).round(6)  # seconds since 1970 are no finer
    ids, recording = names["track_id"].to_numpy(object), names["recording"].to_numpy(object)

    def refuse(wrong: np.ndarray, fault: str) -> None:
        if len(wrong):
            raise UserError(f"track {ids[track[wrong[0]]]} at {time_s[wrong[0]]:g} s from the start has {fault}")

    is_sane = ~((values > limits.COORDINATE_M) | (values < -limits.COORDINATE_M)).any(1) & ~np.isnan(values[:, 0])
    refuse(np.flatnonzero(~is_sane), "a value that is not finite, or out of range")
    is_new = np.append(True, (np.diff(track) != 0) | (np.diff(time_s) != 0))
    again = np.flatnonzero(~is_new)
    agrees = np.isclose(values[again], values[again - 1], rtol=0, atol=0, equal_nan=True).all(1)
    refuse(again[~agrees], "two different rows. Was the clock rounded? Or name its recordings: --columns recording=")
    types, kind = pd.Categorical(rows["type"])[order], np.zeros(len(rows), np.uint8)
    observations = Observations(ids, recording, track, time_s, clock_s, values, types, kind, **details)
    return observations.take(is_new) if len(again) else observations


def usual_gap(times: np.ndarray, track: np.ndarray) -> float:
    """Return the median of each track's own median gap, or 0. So one track at a high rate does not decide it."""
    order = np.lexsort((times, track))
    gaps, owner = np.diff(times[order]), track[order]
    counts = (np.diff(owner) == 0) & (gaps > 0)
    return float(pd.Series(gaps[counts]).groupby(owner[1:][counts]).median().median()) if counts.any() else 0.0


# --- What columns may be called ---


_LENGTHS = {"m": 1.0, "meters": 1.0, "metres": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
_SPEEDS = {"ms": 1.0, "mps": 1.0, "kmh": 1 / 3.6, "kph": 1 / 3.6, "mph": 0.44704, "fts": 0.3048}
_ANGLES = {"rad": 1.0, "radians": 1.0, "deg": math.pi / 180, "degrees": math.pi / 180, "compass": -math.pi / 180}
_TICKS_S = {"s sec secs seconds": 1.0, "ms msec millis milliseconds": 1e-3, "us usec micros microseconds": 1e-6}
_TICKS_S |= {"ns nsec nanos nanoseconds": 1e-9}
_TIMES = {name: size for names, size in _TICKS_S.items() for name in names.split()} | {"min": 60.0}
_AXIS = "{0} position_{0} > pos_{0} center_{0} centre_{0} {0}_position {0}_pos {0}_center {0}_centre > {1}"
PLACE = {
    "x": Meaning(_AXIS.format("x", "easting east utm_x"), _LENGTHS),
    "y": Meaning(_AXIS.format("y", "northing north utm_y"), _LENGTHS),
    "z": Meaning(_AXIS.format("z", ""), _LENGTHS),
    "longitude": Meaning("longitude lon lng", {"deg": 1.0, "degrees": 1.0}),
    "latitude": Meaning("latitude lat", {"deg": 1.0, "degrees": 1.0}),
}
MEANINGS = PLACE | {
    "track_id": Meaning("track_id > track_uuid > object_id agent_id vehicle_id actor_id pedestrian_id track > id uuid"),
    "time": Meaning("timestamp time t stamp datetime global_time", _TIMES),
    "step": Meaning("timestep > step", _TIMES),
    "frame": Meaning("frame > frame_id > frame_index > frame_number > frame_no > tick", _TIMES),
    "heading": Meaning("heading > yaw > psi theta orientation", _ANGLES),
    **{f"velocity_{a}": Meaning(f"velocity_{a} > v{a} vel_{a} {a}_velocity {a}_vel", _SPEEDS) for a in "xy"},
    **{name: Meaning(name, _LENGTHS) for name in VALUE_NAMES[SIZE]},
    "type": Meaning("object_type > agent_type > type class category kind > label"),
    "recording": Meaning("recording_id > scenario_id > scene_id > case_id > log_id"),
    **{f"{axis}_max": Meaning("", _LENGTHS) for axis in "xy"},  # a box's other corner
    "lost": Meaning(),  # set where a road user is not seen
}
_CLOCKS, _TEXTS = ("time", "step", "frame"), ["recording", "track_id", "type"]


def positions_in(columns: dict[str, TableColumn], stated: Mapping[str, str]) -> bool:
    """Keep either x and y, or longitudes and latitudes in their place. Returns whether it is the latter."""
    in_degrees = {axis: columns.pop(key) for axis, key in (("x", "longitude"), ("y", "latitude")) if key in columns}
    if is_geographic := len(in_degrees) == 2 and ("x" not in columns or "longitude" in stated):
        columns |= in_degrees
    return is_geographic


# --- From the tables of one recording ---


@dataclass(frozen=True)
class _Part:
    """What one layout gives of one file."""

    file: str
    layout: Layout
    columns: dict[str, TableColumn]  # without their cells
    unread: list[str]  # the names of the others
    is_geographic: bool
    rows: pd.DataFrame


def read_observations(files: Mapping[str, Iterable[Table]], given: Layout) -> tuple[Observations, Layout, list[str]]:
    """Read the tables of one recording, by file. Also returns their layout, and lines on how each was read."""
    if wrong := [key for key in given.columns if key not in MEANINGS]:
        raise UserError(f"--columns: {wrong[0]} is nothing that a column holds. {nearest(wrong[0], MEANINGS)}")
    parts: list[_Part] = []
    for file, tables in files.items():
        with errors_name_file(file) if len(files) > 1 else nullcontext():
            parts += _parts(file, tables, given, may_be_facts=len(files) > 1)
    for key, text in given.columns.items():
        key = {"longitude": "x", "latitude": "y"}.get(key, key)
        names = {letters(part.columns[key].name) for part in parts if key in part.columns}
        is_numbered = text[:1].isdigit() and names
        if text and not is_numbered and not names & {letters(text), letters(text.rsplit(":", 1)[0])}:
            raise UserError(f"it has no column {text.rsplit(':', 1)[0]}, which --columns names")
    tracks = [part for part in parts if "x" in part.columns and len(part.rows)]
    if not tracks:
        raise UserError("it has no rows with a position")
    projection = Projection.around(tracks[0].rows[["x", "y"]]) if tracks[0].is_geographic else Projection()
    ticks_s = [
        _finish(part, [other.rows for other in parts if "x" not in other.columns], projection) for part in tracks
    ]
    if len({tick_s is None for tick_s in ticks_s}) > 1:
        raise UserError("one clock counts steps, and another does not. Give the steps' rate with --clock_hz")
    lines = [_described(part, tick_s) for part, tick_s in zip(tracks, ticks_s, strict=True)]
    rows, layout = _joined(tracks), tracks[0].layout
    del parts, tracks  # a long recording is held only once
    return in_order(rows, tick_s=ticks_s[0], projection=projection), layout, lines


def _parts(file: str, tables: Iterable[Table], given: Layout, may_be_facts: bool) -> Iterator[_Part]:
    """Read a file's columns under our names. One without positions may hold facts on each track, such as its type."""
    chunks = defaultdict(list)
    for table in tables:
        for layout in layouts_of(table, given):
            columns = table.find(MEANINGS, layout.columns)
            is_geographic = positions_in(columns, layout.columns)
            ids = columns.get("track_id")
            if "x" in columns or not (may_be_facts and ids and ids.cells.is_unique):
                _require_tracks(table, columns, layout)
            rows = _typed(table, columns, {"recording": "", "track_id": Path(file).stem, "type": ""})
            rows = rows[rows["x"].ne(0) | rows["y"].ne(0)] if is_geographic else rows  # a receiver without a fix
            columns = {key: column._replace(cells=None) for key, column in columns.items()}
            unread = [name for name in map(str, table.frame) if name not in {one.name for one in columns.values()}]
            chunks[layout.name].append(_Part(file, layout, columns, unread, is_geographic, rows))
    return (replace(one[0], rows=pd.concat([part.rows for part in one], ignore_index=True)) for one in chunks.values())


def _require_tracks(table: Table, columns: Mapping[str, TableColumn], layout: Layout) -> None:
    absent = [key for key in ("x", "y") if key not in columns] + ["time"] * columns.keys().isdisjoint(_CLOCKS)
    absent += ["track_id"] * ("track_id" not in columns and layout.columns.get("track_id") != "")
    if absent:
        raise UserError(
            f"no column for {some(absent)} among {some(table.frame, 20)}. Say which it is, as in --columns "
            f"{absent[0]}=NAME{'; or track_id= if the file is one track' * ('track_id' in absent)}"
        )


def _typed(table: Table, columns: Mapping[str, TableColumn], defaults: Mapping[str, str]) -> pd.DataFrame:
    """Return the rows that have a position, as numbers and text. The best of the clocks is named `time`."""
    clocks = [columns[key] for key in _CLOCKS if key in columns]
    clock = clocks[0] if clocks else None
    found = {key: texts(columns[key]) if key in columns else defaults[key] for key in _TEXTS}
    numeric = {key: column for key, column in columns.items() if key not in (*_TEXTS, *_CLOCKS, "lost")}
    if clock is not None and (clock.cells.dtype.kind in "mM" or clock.cells[:100].astype(TEXT).str.contains(":").any()):
        found["time"] = texts(clock).replace("", None) if clock.cells.dtype.kind == "O" else clock.cells
    elif clock is not None:
        numeric |= {"time": clock._replace(size=1.0), **({"frame": clocks[-1]} if clocks[1:] else {})}
    found |= cell_numbers(table, numeric, spare=("frame", "z", *VALUE_NAMES[SIZE]))  # these may mean something else
    rows = pd.DataFrame(found, table.frame.index).astype(dict.fromkeys(_TEXTS, TEXT))
    if "type" in columns:
        rows["type"] = rows["type"].replace("", "unknown")
    if "x" not in columns or clock is None:  # facts on each track
        return rows
    is_seen = rows["x"].notna() | rows["y"].notna()
    if "lost" in columns:
        is_seen &= texts(columns["lost"]).str.fullmatch(r"(|0\.?0*|false|no)", case=False).astype(bool)
    for key, column in (("x", columns["x"]), ("y", columns["y"]), ("time", clock)):
        table.refuse(is_seen & rows[key].isna(), column, ". Is the file truncated?")
    if "track_id" in columns:
        table.refuse(is_seen & (rows["track_id"] == ""), columns["track_id"], ", so the row lacks its track_id")
    return rows[is_seen]


def _finish(part: _Part, facts: Sequence[pd.DataFrame], projection: Projection) -> float | None:
    """Bring a part's rows to metres, seconds and our types, in place. Returns the seconds of its clock's count."""
    rows, layout = part.rows, part.layout
    for frame in (rows, *facts):
        for key in _TEXTS:
            frame[key] = _spelt_alike(frame[key])
    for frame in facts:
        for key in ("type", "length", "width"):
            if key not in part.columns and key in frame and (key != "type" or frame[key].ne("").any()):
                rows[key] = rows["track_id"].map(frame.groupby("track_id")[key].first())
    ours = {name.lower(): kind for name, kind in layout.types.items()}
    names = {name: ours.get(name.lower(), ours.get("*", name)) for name in rows["type"].dropna().unique()}
    rows["type"] = rows["type"].astype("category").map(names).astype(TEXT).fillna("unknown")
    if layout.needs_types and "" in names.values():
        raise UserError(f"{layout.name} has its types in NN_tracksMeta.csv, which is missing. Or give --types '*=car'")
    x, y = part.columns["x"], part.columns["y"]
    if abs(x.size) != abs(y.size) and not (x.unit and y.unit):
        raise UserError(f"only one of {x.name} and {y.name} has a unit. Give both with --columns")
    for axis in "xy":
        rows[axis] = (rows[axis] + rows.pop(f"{axis}_max")) / 2 if f"{axis}_max" in rows else rows[axis]
    if "heading" in part.columns and part.columns["heading"].unit == "compass":
        rows["heading"] += math.pi / 2
    if part.is_geographic:
        rows[["x", "y"]] = projection.to_metres(rows[["x", "y"]].to_numpy())
    tick_s = _tick_s(part) if rows["time"].dtype.kind == "f" else 1.0
    rows["time"] = seconds_of(rows["time"], tick_s)
    if "frame" in rows and layout.has_periods:
        period = (rows["time"] - 0.1 * rows["frame"]).round(1).groupby(rows["recording"]).rank("dense").astype(int)
        rows["recording"] += period.map("_{}".format) if period.max() > 1 else ""
    elif "frame" in rows:
        starts = rows.groupby(["recording", "track_id"])[["time", "frame"]].min()
        if starts["time"].nunique() == 1 < starts["frame"].nunique():
            name = part.columns.get("frame") or part.columns["step"]
            raise UserError(f"its time starts again for each track. Give --columns time={name.name} and --clock_hz")
    return tick_s


def _spelt_alike(names: pd.Series) -> pd.Series:
    """Write ids that were saved as floats as whole numbers, and one that is seen once as its look-alike is."""
    counts = names.value_counts()
    if counts.index.str.fullmatch(r"(\d+\.0+|\d\.\d+e\+\d+)").all():
        return names.map({name: f"{float(name):.15g}" for name in counts.index}).astype(TEXT)
    plain = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in counts.index}
    usual = {plain[name]: name for name in counts.index[counts > 1]}
    return names.replace({name: usual[plain[name]] for name in counts.index[counts == 1] if plain[name] in usual})


def _joined(parts: Sequence[_Part]) -> pd.DataFrame:
    """Stack the parts. If two use one id at one time, each id that they share gets its part's number in front."""
    if len(parts) > 1:
        spans = pd.concat([part.rows.groupby(["recording", "track_id"])["time"].agg(["min", "max"]) for part in parts])
        shared = spans[spans.index.duplicated(keep=False)].groupby(level=[0, 1]).agg({"min": "max", "max": "min"})
        for number, part in enumerate(parts if (shared["min"] < shared["max"]).any() else [], 1):
            ids = part.rows["track_id"]
            part.rows["track_id"] = ids.mask(ids.isin(shared.index.get_level_values(1)), f"{number}/" + ids)
    return pd.concat([part.rows for part in parts], ignore_index=True)


def _described(part: _Part, tick_s: float | None) -> str:
    said = {key: column.name + f":{column.unit}" * bool(column.unit) for key, column in part.columns.items()}
    clock = [said.pop(key) for key in _CLOCKS if key in said][0]
    columns = " ".join(f"{key}={name}" for key, name in said.items()) + ", in degrees" * part.is_geographic
    counts = {None: "the data set's steps"} | {size: names.split()[-1] for names, size in _TICKS_S.items()}
    lines = [f"{part.file} is read{f' as {part.layout.name}' * bool(part.layout.name)}: {columns}"]
    lines.append(f"its clock, {clock}, counts {counts.get(tick_s) or f'{1 / (tick_s or 1):g} a second'}")
    return "; ".join(
        lines + [f"not read: {some(filter(None, part.unread))}"] * (any(part.unread) and not part.layout.name)
    )


# --- A table's clock, in any unit, as seconds ---


_USUAL_GAPS_S = (0.0025, 2.0)  # less than a thousandfold, so that only one unit can fit
_SPARSEST_STEPS, _SPARSEST_FRAMES = 5, 20  # whole numbers that are usually further apart are taken for a time


def _tick_s(part: _Part) -> float | None:
    """Return the seconds of one count of a clock of numbers, or None if it counts the data set's steps."""
    key = next(key for key in _CLOCKS if key in part.columns)
    column, clock_hz, ticks = part.columns[key], part.layout.clock_hz, part.rows["time"].to_numpy()
    if column.unit and clock_hz is not None and not math.isclose(column.size * clock_hz, 1):
        raise UserError(f"{column.name} counts {1 / column.size:g} a second, and --clock_hz says {clock_hz:g}")
    if column.unit or clock_hz is not None:
        return column.size if clock_hz is None else 1 / clock_hz
    gap = usual_gap(ticks, part.rows.groupby(["recording", "track_id"]).ngroup().to_numpy())
    if (ticks == np.floor(ticks)).all():
        if key == "step" and gap <= _SPARSEST_STEPS:
            return None
        if key == "frame" or gap <= (2 if key == "time" and key not in part.layout.columns else _SPARSEST_FRAMES):
            what = "counts frames" if key == "frame" else f"usually moves by {gap:g}, which may be seconds or frames"
            raise UserError(f"{column.name} {what}. Say how much it counts in a second with --clock_hz")
    for tick_s in _TICKS_S.values():
        if not gap or _USUAL_GAPS_S[0] <= gap * tick_s <= _USUAL_GAPS_S[1]:
            return tick_s
    raise UserError(f"{column.name} usually moves by {gap:g}, which is no usual rate in any unit. Give --clock_hz")


def seconds_of(clock: pd.Series, tick_s: float | None) -> np.ndarray:
    """Convert numbers, dates, times of day or durations to seconds, [rows]."""
    if clock.dtype.kind in "iuf":
        return clock.to_numpy(np.float64) * (tick_s or 1)
    place, distinct = pd.factorize(clock)
    times = pd.Series(distinct) if clock.dtype.kind in "mM" else _dates(pd.Series(distinct, dtype=str))
    start = pd.Timedelta(0) if times.dtype.kind == "m" else pd.Timestamp(0, tz=times.dt.tz)
    return (times - start).dt.total_seconds().to_numpy(np.float64)[place]


def _dates(given: pd.Series) -> pd.Series:
    """Parse dates or times of day. Day or month comes first, whichever makes the recording the shorter."""
    text = given.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    if text.str.fullmatch(r"(\d+ days )?[\d:.]+").all():
        times = pd.to_timedelta(text.str.replace(r"^(\d+:\d+\.\d+)$", r"0:\1", regex=True), errors="coerce")
        hour = times // pd.Timedelta(hours=1)
        passes_midnight = hour.min() == 0 and hour.max() == 23 and not hour.eq(12).any()
        times += pd.to_timedelta(((hour < 12) & passes_midnight).astype(int), "D")
    else:
        orders = [False, True] if text.str.match(r"\d\d?\D").any() else [False]
        found = [pd.to_datetime(text, format="mixed", dayfirst=first, utc=True, errors="coerce") for first in orders]
        spans = [one.max() - one.min() for one in found]
        times = found[int(spans[-1] < spans[0])]
        if spans[0] == spans[-1] and not found[0].equals(found[-1]):  # only the date is in doubt, so it is left out
            times -= times.min().normalize()
    if times.isna().any():
        raise UserError(f"its clock has {given[times.isna().idxmax()]!r}, not as in 2024-05-31 14:02:07.25")
    return times
