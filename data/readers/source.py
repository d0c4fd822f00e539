"""What a data set's reader offers: a `Download` finds one `Source` a split, and a store is written from each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import Any, ClassVar, Protocol

from data.readers.folders import fingerprint_of, refuse_archives, split_folders, walk
from data.readers.reading import blame
from data.road_map import RoadMap
from data.scene import Lanes, Scene
from data.spec import DataSet, Spec
from utils.errors import UserError


class Source(Protocol):
    """One split's scenes. It may also have these, which the store records and reports repeat:

    variant  text that tells it from other cuts of the same data set
    notes    a list of sentences that whoever reads its scores should know

    If its scenes are large, it may have `scenes_at_once`. A shard is then written so many at a time, not as a whole.
    """

    @property
    def data_ver(self) -> DataSet: ...

    @property
    def items(self) -> list[str]:
        """The name of each scene, in the store's order."""

    def fingerprint(self, items: list[str]) -> str:
        """Text that changes when these scenes would be read differently."""

    def reader(self) -> "Reader": ...


class Reader(Protocol):
    """The part of a source that is sent to worker processes."""

    def read(self, item: str) -> Scene: ...


class CityReader(Reader, Protocol):
    """A reader of scenes that share a city's map, which the store then holds once.

    It may also have `city_raster(city)`, which gives the city's `DrivableRaster`, or None.
    """

    def city_lanes(self, city: str) -> Lanes:
        """What a scene's `city_pieces` index."""

    def city_road_map(self, city: str) -> RoadMap:
        """What the `city_elements` of a scene's whole map index."""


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
        """By the folder under --save_dir that each is written to."""
        raise NotImplementedError


class SceneFiles(Download):
    """A download with one file a scene, at any depth under `train`, `val` and `test`. Give `pattern` and `read`."""

    pattern = "*"

    def read(self, path: Path) -> Scene:
        """A `ValueError` or an `OSError` marks the scene as broken, and is reported with the file's name."""
        raise NotImplementedError

    def sources(self) -> Mapping[str, Source]:
        sources = {}
        for split, folder in split_folders(self.root, self.mode).items():
            items = [name for name in walk(folder) if fnmatch(PurePath(name).name.lower(), self.pattern.lower())]
            if not items:
                refuse_archives(folder, f"no {self.pattern} files")
                raise UserError(f"{folder} holds no {self.pattern} files.")
            sources[split] = _FileSplit(_FileReader(self, folder), items)
        return sources


@dataclass(frozen=True)
class _FileReader:
    download: SceneFiles
    folder: Path

    def read(self, item: str) -> Scene:
        with blame(self.folder / item):
            return self.download.read(self.folder / item)


@dataclass(frozen=True)
class _FileSplit:
    files: _FileReader
    items: list[str]

    @property
    def data_ver(self) -> Spec:
        return self.files.download.spec

    def fingerprint(self, items: list[str]) -> str:
        """The reader's own code counts too, so that mending it writes the scenes again."""
        code = Path(self.files.download.read.__code__.co_filename)
        return fingerprint_of([code, *(self.files.folder / item for item in items)])

    def reader(self) -> _FileReader:
        return self.files


@dataclass(frozen=True)
class FirstScenes:
    """The first few scenes of a source."""

    source: Source
    count: int

    @property
    def items(self) -> list[str]:
        return self.source.items[: self.count]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def whole_count(source: Source | FirstScenes) -> int:
    """How many scenes the split has, with those that were cut off."""
    return whole_count(source.source) if isinstance(source, FirstScenes) else len(source.items)
