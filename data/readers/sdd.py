"""Stanford Drone, in TrajNet's split: a text file of tracks for each video, cut into windows as ETH/UCY's are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np

from data import limits
from data.readers.eth_ucy import RecordingFiles, WindowReader
from data.readers.files import decode, errors_name_file
from data.readers.source import Download, Source, fingerprint_of, refuse_archives, require_folder, walk
from data.spec import Spec
from utils.errors import UserError, some

FRAMES_PER_STEP = 12
SCALES_FILE = "H_SDD.txt"
VAL_VIDEOS = ("gates_1", "hyang_4", "hyang_6", "nexus_3")  # of the training videos, since the benchmark has no val
TEST_TRACKS = 2_829  # in the files that published scores are for
_VIDEO = re.compile(
    r"((?:bookstore|coupa|deathcircle|gates|hyang|little|nexus|quad)_\d+)\.(txt|csv|tsv)", re.IGNORECASE
)
_WHERE = "It is in data/sdd of github.com/xupei0610/SocialVAE."


@dataclass(frozen=True)
class VideoSplit:
    data_ver: Spec
    split: str
    videos: dict[str, RecordingFiles]
    metres_per_pixel: dict[str, float]  # by video

    @cached_property
    def groups(self) -> dict[str, str]:
        """The video of each window."""
        starts = {name: video.starts(video.frames("test"), self.data_ver) for name, video in self.videos.items()}
        return {f"{name}-{frame}": name for name in starts for frame in starts[name]}

    @property
    def items(self) -> list[str]:
        return list(self.groups)

    @property
    def notes(self) -> list[str]:
        rows = [np.unique(video.observations.person, return_counts=True)[1] for video in self.videos.values()]
        lengths, steps = np.concatenate(rows), self.data_ver.steps
        if (lengths != steps).any() or (self.split == "test" and len(lengths) != TEST_TRACKS):
            return [
                f"these are not TrajNet's files, whose tracks have {steps} points and number {TEST_TRACKS:,} in test, "
                "so scores are not comparable with published ones"
            ]
        return [f"val is the training videos {some(self.videos)}"] if self.split == "val" else []

    def fingerprint(self, items: list[str]) -> str:
        return f"{items[0]} {items[-1]} {fingerprint_of(video.files[0] for video in self.videos.values())}"

    def reader(self) -> WindowReader:
        return WindowReader(self.data_ver, self.videos)


class SddDownload(Download):
    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        return any(_VIDEO.fullmatch(path.name) for path in files)

    def sources(self) -> Mapping[str, Source]:
        require_folder(self.root)
        paths = [self.root / name for name in walk(self.root)]
        scales = next((path for path in paths if path.name.lower() == SCALES_FILE.lower()), None)
        if scales is None:
            refuse_archives(self.root, f"no {SCALES_FILE}")
            raise UserError(f"{self.root} lacks {SCALES_FILE}, which has each video's metres a pixel. {_WHERE}")
        scale_of = read_scales(scales)

        videos: dict[str, dict[str, RecordingFiles]] = {"train": {}, "val": {}, "test": {}}
        for path in (path for path in paths if _VIDEO.fullmatch(path.name)):
            name, folder = path.stem.lower(), path.parent.name.lower()
            if folder not in videos or any(name in of_split for of_split in videos.values()):
                raise UserError(f"{path} must be in a folder named train or test, and only once. {_WHERE}")
            if name not in scale_of:
                raise UserError(f"{scales} has no row of version A for {path.stem}.")
            split = "val" if folder == "train" and name in VAL_VIDEOS else folder
            videos[split][name] = RecordingFiles((path,), FRAMES_PER_STEP)

        sources = {}
        for split in [self.mode] if self.mode else videos:
            sources[split] = VideoSplit(
                self.spec, split, videos[split], {name: scale_of[name] for name in videos[split]}
            )
            if not sources[split].items:
                advice = f"It is made of the training videos {some(VAL_VIDEOS)}." if split == "val" else _WHERE
                raise UserError(f"{self.root} has no track of {self.spec.steps} points for the {split} split. {advice}")
        return sources


def read_scales(path: Path) -> dict[str, float]:
    """Read each video's metres a pixel: the `Ratio` in its row of version A."""
    from data.readers.tables import cells_of  # it needs pandas, which recognising a download does not

    scales, names = {}, []
    with errors_name_file(path):
        for line, *row in cells_of(decode(limits.read_bytes(path, limits.SCENE_BYTES))):
            cells = [cell.lower() for cell in row]
            if {"file", "version", "ratio"} <= set(cells):
                names = cells
            elif (named := dict(zip(names, cells, strict=False))).get("version") == "a":
                scales[named["file"].removesuffix(".jpg")] = scale = float(named["ratio"].replace(",", "."))
                if not 0 < scale < 1:
                    raise UserError(f"line {line} has the ratio {scale}, which cannot be the metres of a pixel")
        if not names:
            raise UserError("it has no header with File, Version and Ratio")
    return scales
