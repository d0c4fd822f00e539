"""A config as plain values: read from an `AdvCfg`, changed by `--set`, and stored in checkpoints."""

import ast
import inspect
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from data.dataset import DatasetSettings
from data.shared_keys import SharedKeys
from evaluation.evaluator import EvalSettings
from utils.checkpoint import Checkpoint, plain
from utils.errors import UserError, nearest
from utils.moved import current_name
from utils.optimizer import OptSettings
from utils.resolve import ROOT, find_module, load_file, resolve_class
from utils.settings import Settings, Size

CLASS_KEYS = {"dataset": "dataset", "net": "network", "loss": "loss_fn", "eval": "evaluator"}
SECTIONS = ("dataset", "net", "loss", "opt", "eval")
_WORDS = {"true": True, "false": False, "null": None}
# The records of the sections whose keys every config inherits from the base, whichever classes it names.
_COMMON: dict[str, type[Settings]] = {"dataset": DatasetSettings, "opt": OptSettings, "eval": EvalSettings}


@dataclass(frozen=True)
class Recipe(Settings):
    """Defaults for the flags of train.py."""

    section = "recipe"

    train_epoches: Size | None = None
    train_batch_size: Size | None = None
    scenes_a_step: Size | None = None  # in place of a batch size: it is shared among processes and micro-batches
    val_batch_size: Size | None = None
    val_interval: Size | None = None
    data_aug: bool = False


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

    def settings_type(self, section: str) -> type[Settings] | None:
        """The record that a section's class reads it into, if it has one."""
        return OptSettings if section == "opt" else getattr(self.named_class(section), "settings_type", None)

    def defaults(self, section: str) -> dict[str, Any]:
        """What the keys that a section leaves out stand for."""
        record = _COMMON.get(section) or self.settings_type(section)
        return {"g_step_s": SharedKeys.g_step_s} | (record.defaults() if record else {})

    def check(self, section: str) -> list[str]:
        """Refuse a value of the wrong type or range. Returns a warning for each key that nothing reads.

        Such a key is no error, since configs that carry one have always run. A user's subclass may read any key, and
        give one of ours another meaning, so its values are left to its constructor.
        """
        record, values = self.settings_type(section), self.sections[section]
        if record is None:
            return []
        known = [CLASS_KEYS.get(section, "")]
        if section != "opt":
            build = self.named_class(section)
            known += inspect.signature(build).parameters if section == "dataset" else []
            if "settings_type" not in vars(build):
                return _keys_not_passed(values, known) if section == "dataset" else []
        record.read(values)
        return _unread_keys(record, values, known)

    def check_recipe(self) -> list[str]:
        Recipe.read(self.recipe)
        return _unread_keys(Recipe, self.recipe, [])

    def overridden(self, settings: Iterable[str]) -> "Config":
        """Apply `section.key=value`. A key that starts with `g_` changes in every section."""
        sections = deepcopy(self.sections)
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals:
                raise UserError(f"--set {setting}: write section.key=value, as in net.d_embed=64.")
            section, _, key = name.partition(".")
            values = sections.get(section, {})
            if section in sections and key not in values:
                values = replace(self, sections=sections).defaults(section)
            if key not in values:
                known = [f"{section}.{key}" for section in sections for key in sections[section]]
                raise UserError(f"--set {name}: the config has no such key. {nearest(name, known)}")
            value = _parse(name, text, values[key])
            for changed in sections if key.startswith("g_") else [section]:
                sections[changed][key] = value
        return replace(self, sections=sections)

    def differences(self, saved: "Config") -> list[str]:
        """A key that one of the two leaves at its default is no difference, and nor is a class's older name."""

        def flat(config: Config) -> dict[str, Any]:
            values = {}
            for section in SECTIONS:
                for key, value in plain(self.defaults(section) | config.sections[section]).items():
                    is_class = key == CLASS_KEYS.get(section)
                    values[f"{section}.{key}"] = current_name(str(value)) if is_class else value
            return values

        now, then = flat(self), flat(saved)
        changed = [key for key in then | now if now.get(key) != then.get(key)]
        return [f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed]


def _unread_keys(record: type[Settings], values: dict[str, Any], also_known: list[str]) -> list[str]:
    known = [field.name for field in fields(record)] + also_known
    unread = [str(key) for key in values if key not in known and not str(key).startswith("g_")]
    return [f"nothing reads the key {record.section}.{key}. {nearest(key, filter(None, known))}" for key in unread]


def _keys_not_passed(values: dict[str, Any], parameters: list[str]) -> list[str]:
    """A subclass of our data set gets only the keys that its own constructor names."""
    defaults = DatasetSettings.defaults()
    changed = [key for key in defaults if plain(values.get(key, defaults[key])) != defaults[key]]
    lost = [key for key in changed if key not in (*parameters, "whole_map")]  # the loader itself sees to the map
    return [f"dataset.{key} does not reach {values['dataset']}, whose constructor does not name it." for key in lost]


def _parse(name: str, text: str, old: Any) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = None if text == "none" and not isinstance(old, str) else _WORDS.get(text, text)
    if isinstance(old, int | float) and not isinstance(value, int | float | None):
        raise UserError(f"--set {name}={text}: give {'true or false' if isinstance(old, bool) else 'a number'}.")
    if isinstance(old, list | tuple) and not isinstance(value, list | tuple):
        raise UserError(f"--set {name}={text}: give a list, such as {list(old)}.")
    return value
