"""What a data set's reader offers: a `Download` finds one `Source` a split, and a store is written from each."""

import hashlib
import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePath
from typing import Any, ClassVar, Protocol

from data import limits
from data.readers.files import errors_name_file
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import AV1, SPECS, DataSet, Spec
from data.vocabulary import RECORDINGS
from utils.classes import find_module, load_file, resolve_class
from utils.errors import UserError, nearest, some
from utils.processes import map_in_order
from utils.trust import resolve_subclass


class Source(Protocol):
    """One split's scenes. It may also have these, which the store records and reports repeat:

    variant  text that tells it from other cuts of the same data set
    notes    a list of sentences that whoever reads its scores should know
    gaps     a list of sentences on what it lacks of the whole split
    groups   by scene id, the recording that it is from, if scenes of one are not independent
    metres_per_pixel  by city, if it is scored in the pixels of a video

    If its scenes are large, it may have `scenes_at_once`. A shard is then written in batches of that size.
    If its reader is too large to send to other processes, it has `most_workers = 1`.
    If its fingerprint may miss a file that its reader opens, it has `reads_other_files`, and is always read anew.
    """

    @property
    def data_ver(self) -> DataSet: ...

    @property
    def items(self) -> list[str]:
        """The name of each scene, in the store's order."""

    def fingerprint(self, items: list[str]) -> str:
        """Return text that changes when these scenes would be read differently."""

    def reader(self) -> "Reader": ...


class Reader(Protocol):
    """The part of a source that is sent to worker processes."""

    def read(self, item: str) -> Scene: ...


class CityReader(Reader, Protocol):
    """A reader of scenes that share a city's map, which the store then holds once.

    It may also have `city_raster(city)`, which gives the city's `DrivableRaster`, or None. If cities share
    a map, `map_owner(city)` gives them one name, and the store holds that map once.
    """

    def city_lanes(self, city: str) -> Lanes:
        """Return the lanes that a scene's `city_pieces` index."""

    def city_road_map(self, city: str) -> RoadMap:
        """Return the map that the `city_elements` of a scene's whole map index."""


@dataclass(frozen=True)
class Download:
    """A data set's files, with the choices made on the command line of preprocess.py."""

    spec: Spec
    root: Path
    mode: str | None = None  # the one split that is wanted
    map_dir: Path | None = None
    convention: str | None = None  # one of `conventions`

    conventions: ClassVar[Sequence[str]] = ()  # the ways of cutting this data set into scenes, if it has several

    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        """Whether some of a folder's first files are surely this data set's."""
        return False

    def sources(self) -> Mapping[str, Source]:
        """Return a `Source` for each split, by the folder under --save_dir that it is written to."""
        raise NotImplementedError


class SceneFiles(Download):
    """A download with one file a scene, at any depth under `train`, `val` and `test`. Give `pattern` and `read`."""

    pattern = "*"

    def read(self, path: Path) -> Scene:
        """Read one file. A `ValueError` or an `OSError` marks the scene as broken, and is reported by name."""
        raise NotImplementedError

    def sources(self) -> Mapping[str, Source]:
        sources = {}
        for split, folder in split_folders(self.root, self.mode).items():
            files = list(walk(folder))
            items = [name for name in files if fnmatch(PurePath(name).name.lower(), self.pattern.lower())]
            if not items:
                refuse_archives(folder, f"no {self.pattern} files")
                raise UserError(f"{folder} holds no {self.pattern} files.")
            others = fingerprint_of(folder / name for name in sorted(set(files) - set(items)))
            sources[split] = _FileSplit(_FileReader(self, folder), items, others)
        return sources


@dataclass(frozen=True)
class _FileReader:
    download: SceneFiles
    folder: Path

    def read(self, item: str) -> Scene:
        with errors_name_file(self.folder / item):
            return self.download.read(self.folder / item)


@dataclass(frozen=True)
class _FileSplit:
    files: _FileReader
    items: list[str]
    others: str  # the fingerprint of the folder's other files, which a scene may be read with

    reads_other_files = True

    @property
    def data_ver(self) -> Spec:
        return self.files.download.spec

    def fingerprint(self, items: list[str]) -> str:
        """Fingerprint the files and the reader's own code, so that mending it writes the scenes again."""
        code = Path(self.files.download.read.__code__.co_filename)
        return self.others + fingerprint_of([code, *(self.files.folder / item for item in items)])

    def reader(self) -> _FileReader:
        return self.files


class SomeScenes:
    """Some of a source's scenes. With a `variant` they are a split of their own, and else one cut short."""

    def __init__(self, source: Source, items: list[str], variant: str = "") -> None:
        self.source, self.items = source, items
        self.whole_count = len(items) if variant else whole_count(source)
        self.variant = variant or getattr(source, "variant", "")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def whole_count(source: Source) -> int:
    """Count a split's scenes, with those that were cut off."""
    return getattr(source, "whole_count", len(source.items))


# --- Finding files in a download, however it was unpacked ---


SPLIT_FOLDERS = {"train": ("train",), "val": ("val",), "test": ("test", "test_obs")}
_HIDDEN = (".", "~$", "__MACOSX")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".zip", ".7z")


def split_folders(root: Path, mode: str | None) -> dict[str, Path]:
    """Find the splits under a data set's root; with `mode`, that split alone, which may be `root` itself."""
    require_folder(root)
    children = {child.name.lower(): child for child in root.iterdir() if child.is_dir()}
    folders = {}
    for split, names in SPLIT_FOLDERS.items():
        found = {children[name].resolve(): children[name] for name in names if name in children}
        if len(found) > 1 and mode in (None, split):
            raise UserError(f"{root} has both test and test_obs. Give one of them as --data_dir, with --mode test.")
        if found:
            folders[split] = next(iter(found.values()))
    if mode and folders and mode not in folders:
        refuse_archives(root, f"no {mode} split")
        raise UserError(f"{root} has no {mode} split, only {' and '.join(folders)}.")
    if mode:
        return {mode: folders.get(mode, root)}
    if not folders:
        refuse_archives(root, "no train, val or test folder")
        raise UserError(f"{root} has no train, val or test folder. If it is one split, say which with --mode.")
    return folders


def refuse_archives(folder: Path, lack: str, pattern: str = "*") -> None:
    """Raise an error if a folder that lacks what a reader needs holds archives, which were never unpacked."""
    nearby = [*folder.glob(pattern), *folder.glob(f"*/{pattern}")]
    if archives := sorted(path.relative_to(folder) for path in nearby if path.name.lower().endswith(_ARCHIVES)):
        raise UserError(f"{folder} has {lack}, but it has the archives {some(archives)}. Unpack them first.")


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"--data_dir {root} is not a folder. Give the folder that the download was unpacked in.")


def walk(folder: Path) -> Iterator[str]:
    """Yield the files at any depth, as paths from `folder`: through links but not in circles, and no hidden ones."""
    visited = set()

    def files(path: str, prefix: str) -> Iterator[str]:
        status = os.stat(path)
        if (status.st_dev, status.st_ino) in visited:
            return
        visited.add((status.st_dev, status.st_ino))
        limits.at_most(limits.FOLDER_DEPTH, prefix.count("/"), f"levels of folders at {path}")
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name.startswith(_HIDDEN):
                continue
            if entry.is_dir():
                yield from files(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name

    return files(str(folder), "")


def stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and time, which change when it does, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def fingerprint_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(repr([(file.name, stamp(file)) for file in files]).encode()).hexdigest()


# --- From a folder, or from the text after --data_ver, to a data set and its reader ---


SENSOR_LOG_FILES = ("city_SE3_egovehicle.feather", "annotations_with_ego.feather", "annotations.feather")
_FILES_LOOKED_AT = 1000


def named_spec(text: str) -> Spec:
    """Find the `Spec` of a shipped data set's name, of "module:NAME" or of "file.py:NAME"."""
    if text in SPECS:
        return SPECS[text]
    place, _, name = text.rpartition(":")
    if not place or not name.isidentifier():
        raise UserError(f"--data_ver {text}: {nearest(text, SPECS)} A data set of your own is named as file.py:NAME.")
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"--data_ver {text}: {place} does not exist.")
    module = load_file(Path(place)) if place.endswith(".py") else find_module(place, name)
    spec = getattr(module, name, None)
    if not isinstance(spec, Spec):
        specs = [key for key, value in vars(module).items() if isinstance(value, Spec)]
        raise UserError(f"--data_ver {text}: {place} has no Spec named {name}. {nearest(name, specs)}")
    return spec


def recognise(root: Path) -> Spec:
    """Return the shipped data set that a folder holds. Argoverse is the default, and its reader tells 1 from 2."""
    files = first_files(root)
    return next((spec for spec in SPECS.values() if reader_of(spec).recognises(files)), AV1)


def first_files(root: Path) -> list[PurePath]:
    require_folder(root)
    files = []
    with suppress(OSError, UserError):  # the reader reports these, if they touch what it needs
        for name in itertools.islice(walk(root), _FILES_LOOKED_AT):
            files.append(PurePath(name))
    return files


def reader_of(spec: Spec) -> type[Download]:
    if spec.reader is None:
        raise UserError(f'the data set {spec.name} names no reader. Give its Spec a reader="module:Class".')
    return resolve_subclass(spec.reader, Download, resolve=resolve_class)


# --- A split to tune on, made from the train split alone ---
# Whole blocks of a city are set aside. A random choice of scenes would put the same streets on both sides, and would
# reward a model for learning them by heart.


BLOCK_M = 250.0
_TASK_SCENES = 64


def set_aside(train: Source, share: float, workers: int) -> dict[str, Source]:
    """Divide a source in two: as `val`, at least `share` of its scenes; as `train`, the rest."""
    variant = f"the train split, with {share:g} of it set aside as val"
    if hasattr(train, "divide"):  # recordings, whose scenes overlap in time
        rest, aside = train.divide(train.items, math.ceil(share * len(train.items)))
        variant = f"{RECORDINGS}: {variant}"
        if not (rest and aside):
            raise UserError(
                f"--set_aside {share:g} leaves no scene to train on that shares no row with those set aside. Give a "
                "smaller share, or longer recordings."
            )
    else:
        rest, aside = _divide_by_blocks(train, share, workers)
    return {"train": SomeScenes(train, rest, variant), "val": SomeScenes(train, aside, variant)}


def _divide_by_blocks(train: Source, share: float, workers: int) -> tuple[list[str], list[str]]:
    items = train.items
    tasks = [items[start : start + _TASK_SCENES] for start in range(0, len(items), _TASK_SCENES)]
    workers = min(workers, len(tasks), getattr(train, "most_workers", workers))
    with closing(map_in_order(partial(_blocks_of, train.reader()), tasks, workers)) as results:
        blocks = [block for result in results for block in result]

    scenes_in = Counter(block for block in blocks if block is not None)
    chosen: set[str] = set()
    scenes = 0
    for block in sorted(scenes_in, key=lambda name: (zlib.crc32(name.encode()), name)):  # mixed, and always the same
        if scenes < share * len(items):
            chosen.add(block)
            scenes += scenes_in[block]
    if len(chosen) == len(scenes_in):
        raise UserError(
            f"--set_aside {share:g} leaves nothing to train on: the scenes lie in only {len(scenes_in)} blocks of "
            f"{BLOCK_M:g} m. Give a smaller share, or more scenes."
        )
    aside = {item for item, block in zip(items, blocks, strict=True) if block in chosen}
    return [item for item in items if item not in aside], [item for item in items if item in aside]


def _blocks_of(reader: Reader, items: list[str]) -> list[str | None]:
    blocks: list[str | None] = []
    for item in items:
        try:
            scene = reader.read(item)
        except UserError:
            blocks.append(None)  # it stays in `train`, whose writer reports it
            continue
        column, row = scene.origin // BLOCK_M
        blocks.append(f"{scene.city} {column:.0f} {row:.0f}")
    return blocks
