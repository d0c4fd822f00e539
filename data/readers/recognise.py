"""From a folder, or from the text after --data_ver, to a data set and its reader."""

import itertools
from contextlib import suppress
from pathlib import Path, PurePath

from data.readers.folders import require_folder, walk
from data.readers.source import Download
from data.spec import AV1, SPECS, Spec
from utils.errors import UserError, nearest
from utils.resolve import find_module, load_file
from utils.stored_names import resolve_role

SENSOR_LOG_FILES = ("city_SE3_egovehicle.feather", "annotations_with_ego.feather", "annotations.feather")
_FILES_LOOKED_AT = 1000


def named_spec(text: str) -> Spec:
    """A shipped data set's name; or "module:NAME" or "file.py:NAME", where NAME is a `Spec`."""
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
    """The shipped data set that a folder holds. Argoverse is the default, and its reader tells 1 from 2."""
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
    return resolve_role(spec.reader, Download)
