"""Finding what a config names. The user's own files come before ours, even where their folders share our names."""

import importlib
import importlib.util
import os
import re
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from utils.errors import UserError, nearest
from utils.moved import PREFIX
from utils.user_imports import ROOT, importing, is_a_clone, is_our_module, search_last

_CONFIG_FOLDERS = ("config", "configs")  # the files of such a config's classes lie one folder up


class UsersFile(NamedTuple):
    base: Path  # the folder that its module's name starts from
    path: Path


def load_file(path: Path) -> ModuleType:
    """Run a file as a module with a name of its own. It may import its neighbours."""
    path = path.resolve()
    with importing(path, _bases(path.parent)[-1]):
        return _run_file(path)


def _run_file(path: Path) -> ModuleType:
    path = path.resolve()
    for base in _bases(path.parent):
        search_last(base)
    spec = importlib.util.spec_from_file_location(_private_name(path), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # no cached bytecode: configs are edited quickly
    except BaseException:
        del sys.modules[spec.name]  # or the next search would find half a module
        raise
    return module


def find_module(name: str, wanted: str, folder: str | None = None) -> ModuleType:
    """The module that offers `wanted`: in the config's `folder`, the working directory, Lanecast, or anywhere."""
    if not _is_module_name(name):
        raise UserError(f"{name!r} is neither a module's name nor a .py file that exists.")
    if users_file := find_users_file(name, wanted, folder):
        return _import_from(users_file.base, name, users_file.path)
    inner = name.removeprefix("lanecast.")
    full_name = PREFIX + inner if is_our_module(name) else name
    try:
        return importlib.import_module(full_name)
    except ModuleNotFoundError as error:
        if not full_name.startswith(error.name or "?"):
            raise UserError(f"{name} imports {error.name}, which is not installed.") from error
        shipped = (f"{file.parent.name}.{file.stem}" for file in ROOT.glob("config/*_cfg.py"))
        hint = (
            nearest(inner, shipped) if wanted == "AdvCfg" else "Put it beside the config or in the working directory."
        )
        raise UserError(f"no module {name}. {hint}") from error


def find_users_file(name: str, wanted: str, folder: str | None = None) -> UsersFile | None:
    """The module's file in the config's `folder` or the working directory, if it may offer `wanted`. Nothing runs."""
    for base in [*(_bases(Path(folder).resolve()) if folder else ()), Path.cwd().resolve()]:
        stem = base.joinpath(*name.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if _is_users(path, base) and re.search(rf"\b{wanted}\b|import \*".encode(), path.read_bytes()):
                return UsersFile(base, path)
    return None


def split_reference(reference: object) -> tuple[str, str]:
    """The two parts of "module:Class"."""
    module_name, _, class_name = str(reference).partition(":")
    if not (_is_module_name(module_name) and class_name.isidentifier()):
        raise UserError(f"the config names a class as {reference!r}; write it as 'module:Class'.")
    return module_name, class_name


def resolve_class(reference: object, folder: str | None = None) -> type:
    """The class that "module:Class" names, in any module. For a name from a stored file, see `stored_names.py`."""
    module_name, name = split_reference(reference)
    module = find_module(module_name, name, folder)
    found = getattr(module, name, None)
    if not isinstance(found, type):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise UserError(f"{module_name} has no class {name}. {nearest(name, classes)}")
    return found


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _is_users(path: Path, base: Path) -> bool:
    """An installed Lanecast may be run inside a clone. The clone's unchanged files are then not the user's own."""
    if base == ROOT or not os.path.isfile(path):
        return False
    ours = ROOT / path.relative_to(base)
    return not ours.is_file() or ours.read_bytes().replace(f"from {PREFIX}".encode(), b"from ") != path.read_bytes()


def _import_from(base: Path, name: str, path: Path) -> ModuleType:
    if _private_name(path) in sys.modules:
        return sys.modules[_private_name(path)]
    search_last(base)
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    reachable = spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()
    with importing(path, base):
        return importlib.import_module(name) if reachable else _run_file(path)


def _private_name(path: Path) -> str:
    return f"_user_{zlib.crc32(bytes(path.resolve())):08x}"


def _bases(folder: Path) -> list[Path]:
    """Where the modules of a config in this folder may lie."""
    in_a_project = folder.name in _CONFIG_FOLDERS and not is_a_clone(folder.parent)
    return [folder, folder.parent] if in_a_project else [folder]
