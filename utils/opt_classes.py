"""Finding and building the optimiser or the scheduler that a config names as "module:Class"."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import lr_scheduler, swa_utils

from utils.errors import UserError, nearest
from utils.resolve import resolve_class, split_reference

OPT_CLASS_KEYS = ("opt", "scheduler")
_BASES: dict[str, Any] = {"opt": torch.optim.Optimizer, "scheduler": lr_scheduler.LRScheduler}
_PYTORCH_MODULES = {module.__name__: module for module in (torch.optim, lr_scheduler, swa_utils)}


def is_pytorchs(reference: object) -> bool:
    """Such a name imports nothing and runs no file, so even a stored config may give it."""
    return str(reference).partition(":")[0] in _PYTORCH_MODULES


def find_opt_class(key: str, reference: object, resolve: Callable[[object], type] = resolve_class) -> type:
    """`key` is "opt" or "scheduler". `resolve` finds a class that is not PyTorch's own."""
    base = _BASES[key]
    try:
        found = _of_pytorch(reference) if is_pytorchs(reference) else resolve(reference)
        if not issubclass(found, base):
            raise UserError(f"it does not derive from {base.__module__}.{base.__name__}.")
        if key == "opt" and _needs_closure(found):
            raise UserError("its step needs a closure that computes the loss again, and training gives none.")
    except UserError as error:
        raise UserError(f"opt.{key} is {reference!r}: {error}") from error
    return found


def build_from_keys(key: str, opt_cfg: dict[str, Any], build: type, first: Any, options: dict[str, Any]) -> Any:
    """`build(first, **options)`, where the config's `opt_args` or `scheduler_args` have the last word."""
    given = opt_cfg.get(f"{key}_args") or {}
    try:
        return build(first, **options | given)
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError, AssertionError) as error:
        raise UserError(f"opt.{key}_args is {given}, and {build.__name__} cannot be built: {error}") from error


def _of_pytorch(reference: object) -> type:
    module_name, name = split_reference(reference)
    classes = {key: value for key, value in vars(_PYTORCH_MODULES[module_name]).items() if isinstance(value, type)}
    if name not in classes:
        raise UserError(f"{module_name} has no class {name}. {nearest(name, classes)}")
    return classes[name]


def _needs_closure(optimiser: Any) -> bool:
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
