"""Finding the classes that a config or a stored file names as "module:Class".

The user's own files come before ours, even where their folders share our names. Installed, Lanecast keeps all its
modules under `lanecast.`, and nothing collides. In a clone, `import utils.x` finds our module if we have one of that
name, and else the user's.
"""

import importlib
import importlib.util
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from utils.errors import UserError, nearest, some

ROOT = Path(__file__).resolve().parents[1]
PREFIX = __name__.removesuffix("utils.classes")  # "lanecast." once installed
_CONFIG_FOLDERS = ("config", "configs")  # the files of such a config's classes lie one folder up
_WAY_OUT = "Install Lanecast with `pip install .`, and run the `lanecast` command from your own folder."
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)
files_named: set[str] = set()  # of the modules that have been found by name

# Checkpoints, manifests, journals and users' configs hold class names. Each that has moved has its present name here.
MOVED_CLASSES = {
    "data.readers.eth_ucy:EthUcy": "data.readers.eth_ucy:EthUcyDownload",
    "data.readers.waymo.download:Waymo": "data.readers.waymo:WaymoDownload",
    "evaluation.metrics.multi_agent:WorldErrors": "evaluation.metrics.displacement:WorldErrors",
    "evaluation.metrics.road:DrivableAreaCompliance": "evaluation.metrics.displacement:DrivableAreaCompliance",
    "evaluation.metrics.road:OffRoad": "evaluation.metrics.displacement:OffRoad",
    "evaluation.waymo.metrics:WaymoErrors": "evaluation.metrics.waymo:WaymoErrors",
    "evaluation.waymo.metrics:WaymoPrecision": "evaluation.metrics.waymo:WaymoPrecision",
    "evaluation.waymo.submission:WaymoSubmission": "evaluation.waymo_submission:WaymoSubmission",
    "models.emp.loss:EmpLoss": "models.emp:EmpLoss",
    "models.emp.network:Emp": "models.emp:Emp",
    "models.hivt.loss:HivtLoss": "models.hivt:HivtLoss",
    "models.hivt.network:Hivt": "models.hivt:Hivt",
    "models.lanecast.loss:LanecastLoss": "models.lanecast:LanecastLoss",
    "models.lanecast.network:Lanecast": "models.lanecast:Lanecast",
    "models.qcnet.loss:QcnetLoss": "models.qcnet:QcnetLoss",
    "models.qcnet.network:Qcnet": "models.qcnet:Qcnet",
    "models.routecast.loss:JointLoss": "models.routecast.joint:JointLoss",
    "models.routecast.loss:RoutecastLoss": "models.routecast.network:RoutecastLoss",
    "models.simpl.loss:SimplLoss": "models.simpl:SimplLoss",
    "models.simpl.network:Simpl": "models.simpl:Simpl",
}


def current_name(reference: Any, folder: str | None = None) -> Any:
    """Return today's name for a "module:Class". Any other value, and the name of a user's own file, stays as it is."""
    bare = str(reference).removeprefix("lanecast.")
    if bare not in MOVED_CLASSES or find_users_file(*split_reference(reference), folder):
        return reference
    return reference.replace(bare, MOVED_CLASSES[bare])


def split_reference(reference: object) -> tuple[str, str]:
    """Split "module:Class" into its two parts."""
    module_name, _, class_name = str(reference).partition(":")
    if not (_is_module_name(module_name) and class_name.isidentifier()):
        raise UserError(f"the config names a class as {reference!r}; write it as 'module:Class'.")
    return module_name, class_name


def is_our_module(name: str) -> bool:
    return (ROOT / name.removeprefix("lanecast.").partition(".")[0] / "__init__.py").is_file()


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def resolve_class(reference: object, folder: str | None = None) -> type:
    """Import the class that "module:Class" names. `folder` is that of the config which names it."""
    module_name, name = split_reference(reference)
    module = find_module(module_name, name, folder)
    files_named.add(getattr(module, "__file__", None) or "")
    return class_in(module, name, module_name)


def class_in(module: ModuleType, name: str, module_name: str) -> type:
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    found = getattr(module, name, None)
    if not isinstance(found, type):
        raise UserError(f"{module_name} has no class {name}. {nearest(name, classes)}")
    return found


def find_module(name: str, wanted: str, folder: str | None = None) -> ModuleType:
    """Import the module that offers `wanted`: from the config's folder, the working directory, Lanecast or anywhere."""
    if not _is_module_name(name):
        raise UserError(f"{name!r} is neither a module's name nor a .py file that exists.")
    if users_file := find_users_file(name, wanted, folder):
        return _import_users_module(name, *users_file)
    inner = name.removeprefix("lanecast.")
    full_name = PREFIX + inner if is_our_module(name) else name
    try:
        return importlib.import_module(full_name)
    except ModuleNotFoundError as error:
        if not full_name.startswith(error.name or "?"):
            raise UserError(f"{name} imports {error.name}, which is not installed.") from error
        if wanted != "AdvCfg":
            raise UserError(f"no module {name}. Put it beside the config or in the working directory.") from error
        shipped = (f"config.{file.stem}" for file in ROOT.glob("config/*_cfg.py"))
        raise UserError(f"no module {name}. {nearest(inner, shipped)}") from error


def find_users_file(name: str, wanted: str, folder: str | None = None) -> tuple[Path, Path] | None:
    """Find the user's file of this module name, if it may offer `wanted`. Nothing is run.

    Returns the file, and its base: the folder that the module's name starts from.
    """
    for base in [*(_bases(Path(folder).resolve()) if folder else ()), Path.cwd().resolve()]:
        path = module_file(base, name)
        if path and _is_users(path, base) and re.search(rf"\b{wanted}\b|import \*".encode(), path.read_bytes()):
            return path, base
    return None


def load_file(path: Path) -> ModuleType:
    """Run a user's file as a module with a name of its own. It may import its neighbours."""
    path = path.resolve()
    with _explaining_imports(path, _bases(path.parent)[-1]):
        return _run_file(path)


def _import_users_module(name: str, path: Path, base: Path) -> ModuleType:
    """Import it by its name if that leads to this file, and else, as for `utils.evaluator`, under a private name."""
    if private_name(path) in sys.modules:
        return sys.modules[private_name(path)]
    _search_last(base)
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    reachable = spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()
    with _explaining_imports(path, base):
        return importlib.import_module(name) if reachable else _run_file(path)


def _run_file(path: Path) -> ModuleType:
    path = path.resolve()
    for base in _bases(path.parent):
        _search_last(base)
    spec = importlib.util.spec_from_file_location(private_name(path), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # no cached bytecode: configs are edited quickly
    except BaseException:
        del sys.modules[spec.name]  # or the next search would find half a module
        raise
    return module


def _search_last(base: Path) -> None:
    """Let imports find the user's files in `base`, after everything else: also those in their own `utils` or `data`."""
    if str(base) not in sys.path:
        sys.path.append(str(base))
    for ours in () if PREFIX or _is_a_clone(base) else ROOT.glob("*/__init__.py"):
        if (theirs := base / ours.parent.name).is_dir():
            places = importlib.import_module(theirs.name).__path__
            if str(theirs) not in places:
                places.append(str(theirs))


@contextmanager
def _explaining_imports(path: Path, base: Path) -> Iterator[None]:
    """Watch a user's file run: name an import that fails, and refuse one that our module has hidden."""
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
            raise UserError(f"{file} imports {some(hidden)}, and would get Lanecast's, not yours. {_WAY_OUT}")


def _is_own(file: str, base: Path) -> bool:
    """Whether a file under `base` is the user's. Their folder may also hold an environment, or the clone."""
    path = Path(file)
    in_clone = path.is_relative_to(ROOT) and not base.is_relative_to(ROOT)
    return path.suffix == ".py" and path.is_relative_to(base) and not in_clone and "site-packages" not in path.parts


def _is_hidden(name: str, base: Path) -> bool:
    """Whether the user has a module of this name, and an import finds ours."""
    return bool(name and not PREFIX and not _is_a_clone(base) and module_file(base, name) and module_file(ROOT, name))


def module_file(base: Path, name: str) -> Path | None:
    stem = base.joinpath(*name.split("."))
    return next(filter(os.path.isfile, (stem.with_suffix(".py"), stem / "__init__.py")), None)


def _is_users(path: Path, base: Path) -> bool:
    """Whether a file is the user's own. A clone's unchanged files are not, if an installed Lanecast is run there."""
    ours = ROOT / path.relative_to(base)
    is_copy = ours.is_file() and ours.read_bytes().replace(f"from {PREFIX}".encode(), b"from ") == path.read_bytes()
    return base != ROOT and not is_copy


def _is_a_clone(folder: Path) -> bool:
    return (folder / "hatch_build.py").is_file() and (folder / "loader" / "loader.py").is_file()


def private_name(path: Path) -> str:
    return f"_user_{zlib.crc32(bytes(path.resolve())):08x}"


def _bases(folder: Path) -> list[Path]:
    """Return the folders in which the modules of a config in this folder may lie."""
    in_a_project = folder.name in _CONFIG_FOLDERS and not _is_a_clone(folder.parent)
    return [folder, folder.parent] if in_a_project else [folder]
