"""Classes that a stored file names. A checkpoint or a manifest may come from anyone, so its word counts for little.

On that word we import Lanecast's modules and the user's own, and no others. A file of the user's is named before it
runs. The caller then checks that the class fits its role, before calling it.
"""

import importlib.util
import sys
import sysconfig
from importlib.metadata import distribution, packages_distributions
from pathlib import Path
from typing import TypeVar

from utils.errors import UserError
from utils.resolve import find_users_file, resolve_class, split_reference
from utils.user_imports import is_our_module

Base = TypeVar("Base")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def resolve_stored(reference: object, folder: str | None = None) -> type:
    """The class that "module:Class" names, if the module is ours or the user's own."""
    module_name, _ = split_reference(reference)
    path = _source_file(reference, folder)
    if path is not None:
        if _is_library(path):
            raise UserError(
                f"{module_name} is neither Lanecast's module nor your own, so a stored name does not import it. If "
                "you trust it, name it in a config of your own, or derive a class from it in a file of your own."
            )
        if not _has_run(path):
            print(f"running {path}, for {reference}", file=sys.stderr, flush=True)
    found = resolve_class(reference, folder)
    is_pythons = found.__module__.partition(".")[0] in sys.stdlib_module_names
    if (is_pythons or path is None) and _is_a_librarys_class(found):
        raise UserError(f"{module_name} only imports {found.__name__}, which belongs to {found.__module__}.")
    return found


def resolve_role(reference: object, role: type[Base], folder: str | None = None) -> type[Base]:
    """The class that "module:Class" names, which must derive from `role`."""
    found = resolve_stored(reference, folder)
    if not issubclass(found, role):
        raise UserError(f"{reference} must derive from {role.__module__}:{role.__name__}.")
    return found


def require_shipped(reference: object, named_by: object) -> None:
    """Refuse a name that would lead outside Lanecast. Nothing is imported."""
    module_name, class_name = split_reference(reference)
    if not is_our_module(module_name):
        raise UserError(f"{named_by} names {reference}, and only the classes shipped with Lanecast are allowed.")
    if in_its_place := find_users_file(module_name, class_name):
        raise UserError(
            f"{named_by} names {reference}, which here means {in_its_place.path}, and only the classes shipped with "
            "Lanecast are allowed. Work in another folder."
        )


def _source_file(reference: object, folder: str | None) -> Path | None:
    """The file, or the package's folder, that finding this class would run. None if it is ours, or there is none."""
    module_name, class_name = split_reference(reference)
    if users_file := find_users_file(module_name, class_name, folder):
        return users_file.path.resolve()
    if is_our_module(module_name) or module_name == "__main__":
        return None
    try:
        spec = importlib.util.find_spec(module_name.partition(".")[0])  # to look inside a package would import it
    except ValueError:  # the program made this module itself
        return None
    if spec is None:
        return None
    if spec.has_location:
        return Path(str(spec.origin)).resolve()
    folders = list(spec.submodule_search_locations or ())
    return Path(folders[0]).resolve() if folders else _STANDARD_LIBRARY  # a module that is built into Python


def _is_library(path: Path) -> bool:
    """Whether a file came with Python or with a package. One that pip installed from a folder is the user's own."""
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in _PACKAGE_FOLDERS:
            return not _was_installed_from_a_folder(package.removesuffix(".py"))
    is_other_pythons = any((folder / "os.py").is_file() and folder.name.startswith("python") for folder in path.parents)
    return is_other_pythons or path.is_relative_to(_STANDARD_LIBRARY)


def _was_installed_from_a_folder(package: str) -> bool:
    names = packages_distributions().get(package, [])
    return any('"dir_info"' in (distribution(name).read_text("direct_url.json") or "") for name in names)


def _is_a_librarys_class(found: type) -> bool:
    if is_our_module(found.__module__) or found.__module__ == "__main__":
        return False
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    return found.__module__ in sys.builtin_module_names if file is None else _is_library(Path(file).resolve())


def _has_run(path: Path) -> bool:
    return any(getattr(module, "__dict__", {}).get("__file__") == str(path) for module in list(sys.modules.values()))
