"""The imports inside a user's own files, where their folder has a `utils` or a `models`, as a clone of ours has.

Installed, Lanecast keeps all its modules under `lanecast.`, and nothing collides. In a clone, `utils.x` means our
module if we have one of that name, and else the user's.
"""

import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from utils.errors import UserError, some
from utils.moved import MODULES, PREFIX

ROOT = Path(__file__).resolve().parents[1]
_WAY_OUT = "Install Lanecast with `pip install .`, and run the `lanecast` command from your own folder."
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)


def is_our_module(name: str) -> bool:
    package = name.removeprefix("lanecast.").partition(".")[0]
    return (ROOT / package / "__init__.py").is_file()


def is_a_clone(folder: Path) -> bool:
    return (folder / "hatch_build.py").is_file() and (folder / "utils" / "resolve.py").is_file()


class _UsersSubmodules(MetaPathFinder):
    """It is asked last, so it finds only those modules of `utils` and the like that Lanecast lacks."""

    def __init__(self) -> None:
        self.bases: list[Path] = []

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not is_our_module(fullname):
            return None
        packages = fullname.split(".")[:-1]
        return PathFinder.find_spec(fullname, [str(base.joinpath(*packages)) for base in self.bases])


_USERS_SUBMODULES = _UsersSubmodules()


def search_last(base: Path) -> None:
    """Let the user's files import their neighbours."""
    if str(base) not in sys.path:
        sys.path.append(str(base))
    if not PREFIX and base not in _USERS_SUBMODULES.bases:
        _USERS_SUBMODULES.bases.append(base)
        if _USERS_SUBMODULES not in sys.meta_path:
            sys.meta_path.append(_USERS_SUBMODULES)


@contextmanager
def importing(path: Path, base: Path) -> Iterator[None]:
    """Around the running of a user's file. An import that fails is named, and so is one that ours has hidden."""
    known = set(sys.modules)
    try:
        yield
    except ImportError as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_own(frame.filename, base)]
        place = f"line {own[-1].lineno} of {own[-1].filename}" if own else str(path)
        advice = f" Lanecast's {error.name} hides yours. {_WAY_OUT}" if _is_hidden(error.name or "", base) else ""
        raise UserError(f"the import on {place} fails: {error}.{advice}") from error

    new_modules = [sys.modules[name] for name in sys.modules.keys() - known]
    files = {str(path), *(getattr(module, "__dict__", {}).get("__file__") or "" for module in new_modules)}
    for file in sorted(file for file in files if _is_own(file, base)):
        imported = {name.decode() for name in _IMPORT.findall(Path(file).read_bytes())}
        if hidden := sorted(name for name in imported if _is_hidden(name, base)):
            warnings.warn(f"{file} imports {some(hidden)}, and gets Lanecast's, not yours. {_WAY_OUT}", stacklevel=3)


def _is_own(file: str, base: Path) -> bool:
    """The user's folder may also hold an environment, or the clone."""
    path = Path(file)
    in_clone = path.is_relative_to(ROOT) and not base.is_relative_to(ROOT)
    return path.suffix == ".py" and path.is_relative_to(base) and not in_clone and "site-packages" not in path.parts


def _is_hidden(module_name: str, base: Path) -> bool:
    """Whether the user has a module of this name, and an import finds ours."""

    def has_module(folder: Path) -> bool:
        stem = folder.joinpath(*module_name.split("."))
        return any(file.is_file() for file in (stem.with_suffix(".py"), stem / "__init__.py"))

    if PREFIX or not module_name or is_a_clone(base):
        return False
    return has_module(base) and (has_module(ROOT) or module_name in MODULES)
