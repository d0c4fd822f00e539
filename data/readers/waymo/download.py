"""Finding the scenarios in a Waymo Open Motion download."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from data.readers.folders import fingerprint_of, refuse_archives, require_folder, walk
from data.readers.reading import blame
from data.readers.source import Download, Source
from data.readers.tfrecord import read_record, record_starts
from data.readers.waymo.scenario import read_scenario
from data.scene import Scene
from data.spec import Spec
from utils.errors import UserError, some

_SHARD = re.compile(r".*\.tfrecords?(-\d+(-of-\d+)?)?", re.IGNORECASE)
_SPLITS = {"training": "train", "validation": "val", "testing": "test"}  # Waymo's names, and ours
_WAYMOS_NAME = {ours: theirs for theirs, ours in _SPLITS.items()}
_INTERACTIVE = "_interactive"
_NAMES = [*_SPLITS, *(name + _INTERACTIVE for name in _SPLITS), "training_20s"]
_UNNAMED = "unnamed"  # stands for the split of a file whose path names none
_OTHER_FORMAT = "tf_example"


class Waymo(Download):
    conventions = ("marginal", "interactive")

    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        return any(_SHARD.fullmatch(path.name) for path in files)

    def sources(self) -> Mapping[str, Source]:
        shards = _shards_by_split(self.root)
        chosen = self._choose(shards)
        unread = [name for name in shards if name not in chosen.values()]
        if unread and not self.mode:
            print(f"note: the {some(unread)} files in {self.root} are not read. Give their folder, with --mode.")
        sources = {}
        for split, name in chosen.items():
            by_name = "interactive" if name.endswith(_INTERACTIVE) else "marginal"
            is_interactive = (self.convention or by_name) == "interactive" and split != "train"
            sources[split] = WaymoSplit(replace(self.spec, interactive=is_interactive), self.root, shards[name])
        return sources

    def _choose(self, shards: Mapping[str, list[str]]) -> dict[str, str]:
        """For each split that is to be written, Waymo's name for its files."""
        is_one_folder = len(shards) == 1 and all("/" not in file for files in shards.values() for file in files)
        if self.mode and (is_one_folder or list(shards) == [_UNNAMED]):
            return {self.mode: next(iter(shards))}
        chosen = {}
        for name, split in _SPLITS.items():
            options = [name + _INTERACTIVE, name] if self.convention == "interactive" else [name, name + _INTERACTIVE]
            found = [option for option in options if option in shards]
            if found and self.mode in (None, split):
                chosen[split] = found[0]
        if not chosen and self.mode:
            raise UserError(f"{self.root} has no {self.mode} split, only {some(shards)} files. Give their own folder.")
        if not chosen:
            raise UserError(f"{self.root} has no training, validation or testing files. Name its split with --mode.")
        return chosen


def _shards_by_split(root: Path) -> dict[str, list[str]]:
    """Paths from `root`. The nearest folder above a file says which split it is of, or else its own name."""
    require_folder(root)
    files = [PurePath(name) for name in walk(root) if _SHARD.fullmatch(PurePath(name).name)]
    files = [file for file in files if _OTHER_FORMAT not in file.parts] or files  # a whole download has both formats
    if not files:
        refuse_archives(root, "no TFRecord files")
        raise UserError(f"{root} holds no files such as validation.tfrecord-00000-of-00150.")
    shards = defaultdict(list)
    for file in files:
        places = [*reversed(file.parent.parts), root.resolve().name, file.name.partition(".")[0]]
        names = [_WAYMOS_NAME.get(place.lower(), place.lower()) for place in places]
        shards[next((name for name in names if name in _NAMES), _UNNAMED)].append(str(file))
    return shards


@dataclass(frozen=True)
class RecordReader:
    """An item is a file, a record's number in it, and the byte at which that starts: `name.tfrecord:0:0`."""

    spec: Spec
    root: Path

    def read(self, item: str) -> Scene:
        file, number, start = item.rsplit(":", 2)
        with blame(f"{self.root / file}, record {number} at byte {start}"):
            return read_scenario(read_record(self.root / file, int(start)), self.spec)


@dataclass(frozen=True)
class WaymoSplit:
    data_ver: Spec
    root: Path
    files: list[str]

    scenes_at_once = 8  # a scene is large

    @property
    def variant(self) -> str:
        return "interactive" if self.data_ver.interactive else ""

    @cached_property
    def items(self) -> list[str]:
        items = []
        for file in self.files:
            with blame(self.root / file):
                items += [f"{file}:{number}:{start}" for number, start in enumerate(record_starts(self.root / file))]
        return items

    def fingerprint(self, items: list[str]) -> str:
        files = dict.fromkeys(item.rsplit(":", 2)[0] for item in items)
        which = hashlib.sha256(repr(items).encode()).hexdigest()
        return f"{which} {fingerprint_of(self.root / file for file in files)}"

    def reader(self) -> RecordReader:
        return RecordReader(self.data_ver, self.root)
