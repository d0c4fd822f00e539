"""The ETH/UCY pedestrian benchmark: eight recordings, cut into windows and shared out among five folds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath

import numpy as np

from data import limits
from data.map_builder import MapBuilder, no_lanes
from data.readers.files import decode, errors_name_file
from data.readers.source import Download, Source, fingerprint_of, require_folder, walk
from data.readers.tracks import TrackRows, build_tracks
from data.scene import Scene
from data.spec import Spec
from data.vocabulary import FOLD, Kind, Role
from utils.errors import UserError, some

STANDARD_ROWS = {  # of each recording, in the files that published scores are for
    "biwi_eth": 5_492,
    "biwi_hotel": 6_543,
    "students001": 21_813,
    "students003": 17_953,
    "crowds_zara01": 5_153,
    "crowds_zara02": 9_722,
    "crowds_zara03": 5_005,
    "uni_examples": 2_747,
}
TEST_RECORDINGS = {
    "eth": ("biwi_eth",),
    "hotel": ("biwi_hotel",),
    "univ": ("students001", "students003"),
    "zara1": ("crowds_zara01",),
    "zara2": ("crowds_zara02",),
}
LEAST_PEOPLE = {"A": 1, "B": 2}  # by convention: the people who must be present throughout a window
TRAIN_PERCENT = 80  # of a recording's frames, in a fold that does not test on it; the rest validate
FRAMES_PER_STEP = 10
_FILE_NAME = re.compile(rf"({'|'.join(STANDARD_ROWS)})(?:_(train|val))?\.(?:txt|csv|tsv)", re.IGNORECASE)
_TRANSPOSED = "true_pos_.csv"  # the name of each recording, as STAR and SR-LSTM ship them


@dataclass(frozen=True)
class RecordingFiles:
    files: tuple[Path, ...]  # one, or its train and val parts
    frames_per_step: int = FRAMES_PER_STEP

    @property
    def observations(self) -> PedestrianRows:
        return _read_once(self, fingerprint_of(self.files))

    def frames(self, split: str) -> np.ndarray:
        """Return the distinct frames that a split may use. No window crosses from train into val."""
        frames = np.unique(self.observations.frame)
        cut = len(frames) * TRAIN_PERCENT // 100
        return {"train": frames[:cut], "val": frames[cut:], "test": frames}[split]

    def window(self, first_frame: int, spec: Spec) -> PedestrianRows:
        """Cut a window by frame numbers, not by rows, since a frame with nobody in it is absent from the file."""
        rows, stop_frame = self.observations, first_frame + spec.steps * self.frames_per_step
        return rows.take(slice(*np.searchsorted(rows.frame, [first_frame, stop_frame])))

    def starts(self, frames: np.ndarray, spec: Spec, least_people: int = 1) -> list[int]:
        """Return the first frame of each window within `frames` in which so many people are present throughout."""
        starts = frames[np.isin(frames + (spec.steps - 1) * self.frames_per_step, frames)].tolist()
        steps_seen = (np.unique(self.window(start, spec).person, return_counts=True)[1] for start in starts)
        return [
            start for start, seen in zip(starts, steps_seen, strict=True) if (seen == spec.steps).sum() >= least_people
        ]


@lru_cache(maxsize=64)  # more than Stanford Drone has videos
def _read_once(recording: RecordingFiles, fingerprint: str) -> PedestrianRows:
    return read_rows(*recording.files, frames_per_step=recording.frames_per_step)


@dataclass(frozen=True)
class WindowReader:
    """Reads windows. An item is a recording's name and the window's first frame, as in `biwi_eth-780`."""

    spec: Spec
    recordings: dict[str, RecordingFiles]

    def read(self, item: str) -> Scene:
        name, _, number = item.partition("-")
        first_frame, frames_per_step = int(number), self.recordings[name].frames_per_step
        window = self.recordings[name].window(first_frame, self.spec)
        people, track = np.unique(window.person, return_inverse=True)
        complete = np.bincount(track) == self.spec.steps
        role = np.where(complete, Role.SCORED, Role.UNSCORED)  # `past.py` keeps these, and their order, from a model
        role[complete.argmax()] = Role.FOCAL  # a scene needs one, though all its scored people count alike
        rows = TrackRows(
            ids=[str(person) for person in people],
            track=track,
            step=(window.frame - first_frame) // frames_per_step,
            kind=np.full(len(track), Kind.PEDESTRIAN),
            role=role[track],
            ego=np.zeros(len(track), bool),
            values=window.xy,
        )
        origin, tracks = build_tracks(rows, self.spec.horizon)
        timestamps_s = (first_frame / frames_per_step + np.arange(self.spec.steps)) * self.spec.step_s
        return Scene(
            id=item,
            data_ver=self.spec.name,
            city=name,
            origin=origin,
            tracks=tracks,
            lanes=no_lanes(),
            spec=self.spec,
            map=MapBuilder().build(),
            timestamps_s=timestamps_s,
        )


@dataclass(frozen=True)
class FoldSplit:
    data_ver: Spec
    fold: str
    split: str
    convention: str
    recordings: dict[str, RecordingFiles]

    @property
    def variant(self) -> str:
        return f"{FOLD}{self.fold}, convention {self.convention}"

    @property
    def notes(self) -> list[str]:
        counts = {name: len(recording.observations.frame) for name, recording in self.recordings.items()}
        return [
            f"{name} has {count:,} rows, and the benchmark's file {STANDARD_ROWS[name]:,}, so scores are not "
            "comparable with published ones"
            for name, count in counts.items()
            if count != STANDARD_ROWS[name]
        ]

    @cached_property
    def items(self) -> list[str]:
        least = LEAST_PEOPLE[self.convention]
        starts = {
            name: one.starts(one.frames(self.split), self.data_ver, least) for name, one in self.recordings.items()
        }
        return [f"{name}-{frame}" for name in starts for frame in starts[name]]

    def fingerprint(self, items: list[str]) -> str:
        files = [path for recording in self.recordings.values() for path in recording.files]
        return f"{self.variant} {items[0]} {items[-1]} {fingerprint_of(files)}"

    def reader(self) -> WindowReader:
        return WindowReader(self.data_ver, self.recordings)


class EthUcyDownload(Download):
    conventions = tuple(LEAST_PEOPLE)

    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        return any(_FILE_NAME.fullmatch(path.name) or path.name.lower() == _TRANSPOSED for path in files)

    def sources(self) -> Mapping[str, Source]:
        recordings = find_recordings(self.root)
        sources = {}
        for fold, tested in TEST_RECORDINGS.items():
            for split in [self.mode] if self.mode else ["train", "val", "test"]:
                used = {name: one for name, one in recordings.items() if (name in tested) == (split == "test")}
                source = FoldSplit(self.spec, fold, split, self.convention or self.conventions[0], used)
                if not source.items:
                    raise UserError(f"{self.root}: {some(used)} hold no {split} window for {source.variant}.")
                sources[f"{fold}/{split}"] = source
        return sources


def find_recordings(root: Path) -> dict[str, RecordingFiles]:
    """Find each recording as a whole file, at any depth, or else as its `_train` and `_val` parts."""
    require_folder(root)
    copies: dict[tuple[str, str], list[Path]] = defaultdict(list)  # by the recording and its part
    for name in walk(root):
        if found := _FILE_NAME.fullmatch(PurePath(name).name):
            copies[found[1].lower(), (found[2] or "whole").lower()].append(root / name)

    recordings = {}
    for name in STANDARD_ROWS:
        parts = ["whole"] if copies[name, "whole"] else ["train", "val"]
        if all(copies[name, part] for part in parts):
            recordings[name] = RecordingFiles(tuple(_one_of(copies[name, part]) for part in parts))
    if missing := [f"{name}.txt" for name in STANDARD_ROWS if name not in recordings]:
        if any(PurePath(name).name.lower() == _TRANSPOSED for name in walk(root)):
            raise UserError(
                f"{root} holds ETH/UCY as STAR and SR-LSTM ship it: transposed, in files named {_TRANSPOSED}. Its ETH "
                "is another version, with a row every 6 frames, whose scores do not compare with the benchmark's. "
                "Give the eight text files, such as biwi_eth.txt, that Social-GAN and AgentFormer ship."
            )
        raise UserError(f"{root} lacks {some(missing)}. Give the folder that holds all eight ETH/UCY files.")
    return recordings


def _one_of(copies: list[Path]) -> Path:
    first, *others = copies
    for other in others:
        if other.read_bytes() != first.read_bytes() and not read_rows(other).equals(read_rows(first)):
            raise UserError(f"{first} and {other} should be copies, but their rows differ. Move one of them away.")
    return first


# --- One text file, as downloaded or as somebody saved it again. A row is a frame, a person's id, x and y ---


_COLUMNS = {  # in their usual order, each with what a header may call it
    "frame": r"frame(id|no|num|number)?|f|t|time(step|stamp)?",
    "id": r"(ped(estrian)?|person|agent|track)(id|no)?|p?id",
    "x": r"(pos(ition)?)?x(pos|m)?",
    "y": r"(pos(ition)?)?y(pos|m)?",
}
_NUMBERED_HEADER = ["0", "1", "2", "3"]  # what pandas writes above columns that have no names
_AGENTFORMER_WIDTH, _AGENTFORMER_PLACES = 17, (0, 1, 13, 15)  # its rows have a step in place of the frame
_VALUE = re.compile(r"[-−+.]*\d|#N/A|#\S+[!?]$")  # what is meant as a number, or a spreadsheet's error in its place

_NOT_BY_COMMAS = re.compile(r"^([^;\t|\r\n]*[;\t|]){3}.*", re.MULTILINE)  # a line whose commas are decimal marks


@dataclass(frozen=True)
class PedestrianRows:
    """A file's rows, sorted by frame and then by person, with none twice."""

    frame: np.ndarray  # [rows] int64
    person: np.ndarray  # [rows] int64
    xy: np.ndarray  # [rows, 2] float64, in metres

    def take(self, rows: np.ndarray | slice) -> PedestrianRows:
        return PedestrianRows(self.frame[rows], self.person[rows], self.xy[rows])

    def equals(self, other: PedestrianRows) -> bool:
        return all(np.array_equal(values, vars(other)[name]) for name, values in vars(self).items())


def read_rows(*paths: Path, frames_per_step: int = FRAMES_PER_STEP) -> PedestrianRows:
    """Read one file, or the parts that it was cut into."""
    tables = []
    for path in paths:
        with errors_name_file(path):
            tables.append(_parse(decode(limits.read_bytes(path, limits.SCENE_BYTES))))
    with errors_name_file(paths[0]):
        return _checked(np.unique(np.concatenate(tables), axis=0), frames_per_step)


def _parse(text: str) -> np.ndarray:
    """Return a file's rows, [rows, 4], in the usual order of the columns."""
    from data.readers.tables import cells_of  # it needs pandas, which recognising a download does not

    rows: list[list[float]] = []
    places = list(range(-len(_COLUMNS), 0))  # counted from the right, since an index column may have no name
    widths = [len(_COLUMNS)]  # how many cells a row may have
    text = _NOT_BY_COMMAS.sub(lambda line: line[0].replace(",", "."), text)
    for number, *line in cells_of(text):
        cells = [cell for cell in line if cell]
        mostly_words = 2 * sum(not _VALUE.match(cell) for cell in cells) > len(cells)
        if mostly_words and (named := _header_places(cells, number)):
            names = len([cell for cell in cells if cell != "#"])
            places, widths = named, [names, names + 1]
        elif mostly_words and (not rows or cells[0].startswith("#")):
            continue  # a title or a comment
        elif cells == _NUMBERED_HEADER and not rows:
            widths = [len(cells), len(cells) + 1]
        elif len(cells) == _AGENTFORMER_WIDTH and cells[2].lower() == "pedestrian":
            step, *rest = (_number(cells[place], number) for place in _AGENTFORMER_PLACES)
            rows.append([step * FRAMES_PER_STEP, *rest])
        elif len(cells) not in widths:
            raise UserError(f"line {number} has {len(cells)} values, not {widths[0]}. A row is frame, id, x and y")
        else:
            widths = [len(cells)]
            rows.append([_number(cells[place], number) for place in places])
    if not rows:
        raise UserError("it has no rows")
    limits.at_most(limits.ROWS, len(rows), "rows")
    return np.array(rows)


def _number(cell: str, line: int) -> float:
    with suppress(ValueError):
        value = float(cell.replace(",", ".").replace("−", "-"))
        if abs(value) < limits.COORDINATE_M:
            return value
    raise UserError(f"line {line}: {cell!r} is not a finite number within range")


def _header_places(cells: list[str], line: int) -> list[int] | None:
    """Return where the four columns are, counted from the right, or None if this line is no header."""
    words = [word for word in (re.sub(r"[\W_]", "", cell.lower()) for cell in cells) if word]
    found = {name: [i for i, word in enumerate(words) if re.fullmatch(names, word)] for name, names in _COLUMNS.items()}
    if all(len(places) == 1 for places in found.values()):
        return [places[0] - len(words) for places in found.values()]
    if not (found["x"] and found["y"]):
        return None
    if len(words) == len(_COLUMNS) and all(places in ([], [usual]) for usual, places in enumerate(found.values())):
        return list(range(-len(_COLUMNS), 0))
    raise UserError(f"line {line} is a header of {some(cells)}. Name the columns frame, id, x and y")


def _checked(table: np.ndarray, frames_per_step: int) -> PedestrianRows:
    """Refuse sorted rows, [rows, 4], that the benchmark's files could not hold."""
    keys = table[:, :2]
    if (fractional := keys[keys != np.floor(keys)]).size:
        raise UserError(f"{fractional[0]:g} is not a whole number, as a frame and an id are. Is a row frame, id, x, y?")
    frame, person = keys.astype(np.int64).T
    if (off_step := frame[(frame - frame[0]) % frames_per_step != 0]).size:
        raise UserError(
            f"frames {frame[0]} and {off_step[0]} are not a multiple of {frames_per_step} apart, as the benchmark's "
            "are. Another version of the data, such as ETH's original with a row every 6 frames, gives other scores"
        )
    if (twice := np.flatnonzero((np.diff(keys, axis=0) == 0).all(1))).size:
        raise UserError(f"two positions for person {person[twice[0]]} in frame {frame[twice[0]]}")
    return PedestrianRows(np.ascontiguousarray(frame), person, table[:, 2:])
