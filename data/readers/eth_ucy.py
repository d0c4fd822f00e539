"""The ETH/UCY pedestrian benchmark: eight recordings, cut into windows and shared out among five folds."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath

import numpy as np

from data.lanes import no_lanes
from data.map_builder import MapBuilder
from data.readers.eth_ucy_text import FRAMES_A_STEP, Sightings, read_sightings
from data.readers.folders import fingerprint_of, require_folder, walk
from data.readers.source import Download, Source
from data.scene import Scene
from data.spec import Spec
from data.tracks import Rows, build_tracks
from data.vocabulary import Kind, Role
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
LEAST_PEOPLE = {"A": 1, "B": 2}  # by convention: a window counts if so many are present at all its steps
TRAIN_PERCENT = 80  # of a recording's frames, in a fold that does not test on it; the rest validate
_FILE_NAME = re.compile(rf"({'|'.join(STANDARD_ROWS)})(?:_(train|val))?\.(?:txt|csv|tsv)", re.IGNORECASE)


@dataclass(frozen=True)
class Recording:
    files: tuple[Path, ...]  # one, or its train and val parts

    @property
    def sightings(self) -> Sightings:
        return _read_once(self.files, fingerprint_of(self.files))

    def frames(self, split: str) -> np.ndarray:
        """The distinct frames that a split may use. No window crosses from train into val."""
        frames = np.unique(self.sightings.frame)
        cut = len(frames) * TRAIN_PERCENT // 100
        return {"train": frames[:cut], "val": frames[cut:], "test": frames}[split]


@lru_cache(maxsize=2 * len(STANDARD_ROWS))
def _read_once(files: tuple[Path, ...], fingerprint: str) -> Sightings:
    return read_sightings(*files)


@dataclass(frozen=True)
class WindowReader:
    """An item is a recording's name and the window's first frame, as in `biwi_eth-780`."""

    spec: Spec
    recordings: dict[str, Recording]

    def read(self, item: str) -> Scene:
        name, _, number = item.partition("-")
        first_frame = int(number)
        window = _window(self.recordings[name].sightings, first_frame, self.spec)
        people, track = np.unique(window.person, return_inverse=True)
        complete = np.bincount(track) == self.spec.steps
        role = np.where(complete, Role.SCORED, Role.UNSCORED)
        role[complete.argmax()] = Role.FOCAL  # a scene needs one, though all its scored people count alike
        rows = Rows(
            ids=[str(person) for person in people],
            track=track,
            step=(window.frame - first_frame) // FRAMES_A_STEP,
            kind=np.full(len(track), Kind.PEDESTRIAN),
            role=role[track],
            ego=np.zeros(len(track), bool),
            values=window.xy,
        )
        origin, tracks = build_tracks(rows, self.spec.horizon)
        timestamps_s = (first_frame / FRAMES_A_STEP + np.arange(self.spec.steps)) * self.spec.step_s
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


def _window(sightings: Sightings, first_frame: int, spec: Spec) -> Sightings:
    """By frame numbers, not by rows: a frame with nobody in it is absent from the file."""
    start, stop = np.searchsorted(sightings.frame, [first_frame, first_frame + spec.steps * FRAMES_A_STEP])
    return sightings.take(slice(start, stop))


@dataclass(frozen=True)
class FoldSplit:
    data_ver: Spec
    fold: str
    split: str
    convention: str
    recordings: dict[str, Recording]

    @property
    def variant(self) -> str:
        return f"fold {self.fold}, convention {self.convention}"

    @property
    def notes(self) -> list[str]:
        counts = {name: len(recording.sightings.frame) for name, recording in self.recordings.items()}
        return [
            f"{name} has {count:,} rows, and the benchmark's file {STANDARD_ROWS[name]:,}, so scores are not "
            "comparable with published ones"
            for name, count in counts.items()
            if count != STANDARD_ROWS[name]
        ]

    @cached_property
    def items(self) -> list[str]:
        items = []
        for name, recording in self.recordings.items():
            sightings, frames = recording.sightings, recording.frames(self.split)
            last_frames = frames + (self.data_ver.steps - 1) * FRAMES_A_STEP
            for first_frame in frames[np.isin(last_frames, frames)].tolist():
                _, steps_seen = np.unique(_window(sightings, first_frame, self.data_ver).person, return_counts=True)
                if np.count_nonzero(steps_seen == self.data_ver.steps) >= LEAST_PEOPLE[self.convention]:
                    items.append(f"{name}-{first_frame}")
        return items

    def fingerprint(self, items: list[str]) -> str:
        files = [path for recording in self.recordings.values() for path in recording.files]
        return f"{self.variant} {items[0]} {items[-1]} {fingerprint_of(files)}"

    def reader(self) -> WindowReader:
        return WindowReader(self.data_ver, self.recordings)


class EthUcy(Download):
    conventions = tuple(LEAST_PEOPLE)

    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        return any(_FILE_NAME.fullmatch(path.name) for path in files)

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


def find_recordings(root: Path) -> dict[str, Recording]:
    """Each recording as a whole file, at any depth; else as the `_train` and `_val` parts of the usual download."""
    require_folder(root)
    copies: dict[tuple[str, str], list[Path]] = defaultdict(list)  # by the recording and its part
    for name in walk(root):
        if found := _FILE_NAME.fullmatch(PurePath(name).name):
            copies[found[1].lower(), (found[2] or "whole").lower()].append(root / name)

    recordings = {}
    for name in STANDARD_ROWS:
        parts = ["whole"] if copies[name, "whole"] else ["train", "val"]
        if all(copies[name, part] for part in parts):
            recordings[name] = Recording(tuple(_one_of(copies[name, part]) for part in parts))
    if missing := [f"{name}.txt" for name in STANDARD_ROWS if name not in recordings]:
        raise UserError(f"{root} lacks {some(missing)}. Give the folder that holds all eight ETH/UCY files.")
    return recordings


def _one_of(copies: list[Path]) -> Path:
    first, *others = copies
    for other in others:
        if other.read_bytes() != first.read_bytes() and not read_sightings(other).equals(read_sightings(first)):
            raise UserError(f"{first} and {other} should be copies, but their rows differ. Move one of them away.")
    return first
