"""Which code a stored file may run. A checkpoint or a store's manifest names classes, and may come from anyone.

On its word we import Lanecast's own modules, and files that this user has named before, in a config or a `Spec`. So
their own runs just work. Anything else needs --trust_code. The caller then checks that the class fits its role.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from utils.classes import (
    PREFIX,
    ROOT,
    find_users_file,
    is_our_module,
    module_file,
    private_name,
    resolve_class,
    split_reference,
)
from utils.errors import UserError

Base = TypeVar("Base")

# The modules that shipped configs and data sets name. Any other file in a clone may have been unpacked there.
SHIPPED_MODULES = {
    "data.dataset",
    *(f"data.readers.{name}" for name in ("argoverse", "eth_ucy", "nuscenes", "sdd", "waymo")),
    *(f"evaluation.{name}" for name in ("evaluator", "nuscenes_submission", "submission", "waymo_submission")),
    *(f"evaluation.metrics.{name}" for name in ("displacement", "nuscenes", "waymo")),
    *(f"models.{name}" for name in ("constant_velocity", "emp", "flow", "hivt", "lanecast", "qcnet", "simpl")),
    *(f"models.routecast.{name}" for name in ("joint", "network")),
    "utils.evaluator",
}
_allowed: set[Path] = set()  # in this process: the `_record` of each module that was named, or trusted


class UntrustedCode(UserError):
    """A stored file names a module that the user has not."""


def allow(reference: object, folder: str | None = None) -> Path | None:
    """Let stored files name a class's module while this process runs, as --trust_code does. Returns its `_record`."""
    with suppress(UserError):  # a wrong name is reported where it is used
        if path := _source_file(reference, folder):
            _allowed.add(record := _record(reference, path))
            return record
    return None


def remember(reference: object, folder: str | None = None) -> None:
    """Note that the user has named a class, so that stored files may name its module from now on."""
    if record := allow(reference, folder):
        with suppress(OSError):  # without a home to write in, the next process needs --trust_code
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def _record(reference: object, path: Path) -> Path:
    """Return the empty file whose presence says that the user has named the module in this place."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    module_name, _ = split_reference(reference)
    return Path(state, "lanecast", "trusted", hashlib.sha256(module_name.encode() + bytes(path)).hexdigest())


def resolve_stored(reference: object, folder: str | None = None) -> type:
    """Import the class that a stored file names, if its module is trusted. A user's file is announced as it runs."""
    module_name, _ = split_reference(reference)
    path = _source_file(reference, folder)
    if path is None:
        found = resolve_class(reference, folder)
        if found.__module__ != module_name and not is_our_module(found.__module__):
            raise UserError(f"{module_name} only imports {found.__name__}, which belongs to {found.__module__}.")
        return found
    record = _record(reference, path)
    has_run = getattr(sys.modules.get(module_name), "__file__", None) == str(path)
    is_imported_by_hand = has_run and find_users_file(*split_reference(reference), folder)
    if not (is_imported_by_hand or record in _allowed or os.path.exists(record)):
        raise UntrustedCode(
            f"{reference} would run {path}, which you have never named. If you trust it, add --trust_code (in Python, "
            "trust_code=True), or name its config with --adv_cfg_path."
        )
    if not has_run and private_name(path) not in sys.modules:
        print(f"running {path}, for {reference}", file=sys.stderr, flush=True)
    return resolve_class(reference, folder)


def resolve_subclass(
    reference: str, base: type[Base], folder: str | None = None, resolve: Callable[..., type] = resolve_stored
) -> type[Base]:
    """Import a metric, a reader or a submission format, which must derive from `base`. Ours are imported directly."""
    module_name, name = split_reference(reference)
    inner = module_name.removeprefix("lanecast.")
    found = getattr(importlib.import_module(PREFIX + inner), name, None) if inner in SHIPPED_MODULES else None
    found = found if isinstance(found, type) else resolve(reference, folder)
    if not issubclass(found, base):
        raise UserError(f"{reference} must derive from {base.__module__}:{base.__name__}.")
    return found


def require_shipped(reference: object, named_by: object) -> None:
    """Refuse a name that would lead outside Lanecast, even to a file of the user's. Nothing is imported."""
    module_name, class_name = split_reference(reference)
    if module_name.removeprefix("lanecast.") not in SHIPPED_MODULES:
        raise UserError(f"{named_by} names {reference}, and only the classes shipped with Lanecast are allowed.")
    if in_its_place := find_users_file(module_name, class_name):
        raise UserError(
            f"{named_by} names {reference}, which here means {in_its_place[0]}, and only the classes shipped with "
            "Lanecast are allowed. Work in another folder."
        )


def _source_file(reference: object, folder: str | None) -> Path | None:
    """Return the file, or the package's folder, that importing this class would run. None if it runs nothing new."""
    module_name, class_name = split_reference(reference)
    inner = module_name.removeprefix("lanecast.")
    if users_file := find_users_file(module_name, class_name, folder):
        return users_file[0]
    is_the_programs_own = module_name in sys.modules and getattr(sys.modules[module_name], "__spec__", None) is None
    if inner in SHIPPED_MODULES or module_name == "__main__" or is_the_programs_own:
        return None
    if is_our_module(inner):
        path = module_file(ROOT, inner)
    else:
        spec = importlib.util.find_spec(module_name.partition(".")[0])  # to look inside a package would import it
        path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else None
    if path is None:
        raise UserError(
            f"no module {module_name} with {class_name}. Put it beside the config or in the working directory."
        ) from ImportError(module_name)
    return path
