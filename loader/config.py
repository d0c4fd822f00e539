"""A config as plain values: read from an `AdvCfg`, changed by `--set`, and stored in checkpoints."""

import ast
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from utils.checkpoint import Checkpoint, plain
from utils.errors import UserError, nearest
from utils.optimizer import OPTIONAL_KEYS
from utils.resolve import ROOT, find_module, load_file, resolve_class

CLASS_KEYS = {"dataset": "dataset", "net": "network", "loss": "loss_fn", "eval": "evaluator"}
SECTIONS = ("dataset", "net", "loss", "opt", "eval")
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Config:
    sections: dict[str, dict[str, Any]]
    recipe: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # of a user's config, where its classes are looked for first

    @staticmethod
    def load(source: str | Path) -> "Config":
        """From a module's name, or a .py file."""
        is_file = str(source).endswith(".py")
        if is_file and not Path(source).is_file():
            raise UserError(f"the config {source} does not exist.")
        try:
            module = load_file(Path(source)) if is_file else find_module(str(source), "AdvCfg")
            if not hasattr(module, "AdvCfg"):
                raise UserError(f"{source} defines no class AdvCfg.")
            cfg = module.AdvCfg()
            sections = {name: dict(getattr(cfg, f"get_{name}_cfg")()) for name in SECTIONS}
            recipe = dict(cfg.get_recipe()) if hasattr(cfg, "get_recipe") else {}
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"the config {source} fails with {type(error).__name__}: {error}") from error
        for section, key in CLASS_KEYS.items():
            if key not in sections[section]:
                raise UserError(f"get_{section}_cfg of {source} lacks the key {key!r}, a 'module:Class'.")
        folder = Path(module.__file__ or ".").resolve().parent
        return Config(sections, recipe, None if folder == ROOT / "config" else str(folder))

    @staticmethod
    def of(checkpoint: Checkpoint, name: object) -> "Config":
        if "config" not in checkpoint:
            raise UserError(f"{name} carries no config, as SIMPL's checkpoints do not. Name it with --adv_cfg_path.")
        return Config(checkpoint["config"], checkpoint["recipe"], checkpoint["config_folder"])

    def stored(self) -> dict[str, Any]:
        return plain({"config": self.sections, "recipe": self.recipe, "config_folder": self.folder})

    def __getitem__(self, section: str) -> dict[str, Any]:
        return deepcopy(self.sections[section])

    def named_class(self, section: str) -> type:
        return resolve_class(self.sections[section][CLASS_KEYS[section]], self.folder)

    def overridden(self, settings: Iterable[str]) -> "Config":
        """Apply `section.key=value`. A key that starts with `g_` changes in every section."""
        sections = deepcopy(self.sections)
        known = {f"{section}.{key}" for section, values in sections.items() for key in values}
        known |= {f"opt.{key}" for key in OPTIONAL_KEYS}
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals:
                raise UserError(f"--set {setting}: write section.key=value, as in net.d_embed=64.")
            if name not in known:
                raise UserError(f"--set {name}: the config has no such key. {nearest(name, known)}")
            section, _, key = name.partition(".")
            value = _parse(name, text, sections[section].get(key))
            for changed in sections if key.startswith("g_") else [section]:
                sections[changed][key] = value
        return replace(self, sections=sections)

    def differences(self, saved: "Config") -> list[str]:
        def flat(config: Config) -> dict[str, Any]:
            return {f"{s}.{key}": value for s in SECTIONS for key, value in plain(config.sections[s]).items()}

        now, then = flat(self), flat(saved)
        changed = [key for key in then | now if now.get(key) != then.get(key)]
        return [f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed]


def _parse(name: str, text: str, old: Any) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = None if text == "none" and not isinstance(old, str) else _WORDS.get(text, text)
    numeric = isinstance(old, int | float) or name.removeprefix("opt.") in OPTIONAL_KEYS
    if numeric and not isinstance(value, int | float | None):
        raise UserError(f"--set {name}={text}: give {'true or false' if isinstance(old, bool) else 'a number'}.")
    if isinstance(old, list | tuple) and not isinstance(value, list | tuple):
        raise UserError(f"--set {name}={text}: give a list, such as {list(old)}.")
    return value
