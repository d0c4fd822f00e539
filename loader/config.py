"""A config as plain values: read from an `AdvCfg`, changed by `--set`, and stored in checkpoints."""

import ast
import importlib
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from data.dataset import DatasetSettings
from data.shared_keys import SharedKeys
from evaluation.evaluator import EvalSettings
from loader.roles import ROLES
from utils.checkpoint import Checkpoint, plain
from utils.errors import UserError, nearest, some
from utils.moved import PREFIX, current_name
from utils.opt_classes import OPT_CLASS_KEYS, find_opt_class, is_pytorchs
from utils.opt_settings import OptSettings, names_a_class
from utils.resolve import ROOT, find_module, load_file, resolve_class
from utils.settings import Settings, Size
from utils.stored_names import resolve_stored

CLASS_KEYS = {section: role.key for section, role in ROLES.items()}
SECTIONS = ("dataset", "net", "loss", "opt", "eval")
_TO_OUR_EVALUATOR = " For Lanecast's own, add --set eval.evaluator=lanecast.utils.evaluator:TrajPredictionEvaluator."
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
    least_scenes_a_gpu: Size | None = None  # with so many GPUs that each would get fewer, the step grows
    val_batch_size: Size | None = None
    val_interval: Size | None = None
    data_aug: bool = False

    def idle_keys(self) -> dict[str, str]:
        if self.scenes_a_step:
            return {"train_batch_size": "recipe.scenes_a_step takes its place"}
        return {"least_scenes_a_gpu": "there is no recipe.scenes_a_step"}


@dataclass(frozen=True)
class Config:
    sections: dict[str, dict[str, Any]]
    recipe: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # of a user's config, where its classes are looked for first
    stored_classes: frozenset[str] = frozenset()  # the sections, or "opt.key"s, whose class only a checkpoint named

    @staticmethod
    def load(source: str | Path) -> "Config":
        """From a module's name, or a .py file."""
        is_file = str(source).endswith(".py")
        if is_file and not Path(source).is_file():
            raise UserError(f"the config {source} does not exist.")
        return Config._read(source, lambda: load_file(Path(source)) if is_file else find_module(str(source), "AdvCfg"))

    @staticmethod
    def shipped(name: str) -> "Config":
        """One of Lanecast's own, such as "qcnet_av2_cfg", even if the user has a file of that name."""
        return Config._read(name, lambda: importlib.import_module(f"{PREFIX}config.{name}"))

    @staticmethod
    def _read(source: str | Path, run_module: Callable[[], ModuleType]) -> "Config":
        try:
            module = run_module()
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
            raise UserError(f"{name} carries no config. Name it with --adv_cfg_path.")
        sections = checkpoint["config"]
        lacking = [section for section in SECTIONS if section not in sections]
        lacking += [f"{section}.{key}" for section, key in CLASS_KEYS.items() if key not in sections.get(section, {})]
        if lacking:
            raise UserError(f"the config in {name} lacks {some(lacking)}. Name a whole one with --adv_cfg_path.")
        stored_classes = frozenset([*CLASS_KEYS, *(f"opt.{key}" for key in OPT_CLASS_KEYS)])
        return Config(sections, checkpoint.get("recipe", {}), checkpoint.get("config_folder"), stored_classes)

    def stored(self) -> dict[str, Any]:
        return plain({"config": self.sections, "recipe": self.recipe, "config_folder": self.folder})

    def __getitem__(self, section: str) -> dict[str, Any]:
        return deepcopy(self.sections[section])

    def class_names(self) -> list[Any]:
        """Every "module:Class" in it, but for PyTorch's own optimisers and schedulers."""
        of_parts = [self.sections[section][key] for section, key in CLASS_KEYS.items()]
        of_opt = [self.sections["opt"][key] for key in self.opt_class_keys()]
        extra_metrics = EvalSettings.read(self.sections["eval"]).extra_metrics
        return [*of_parts, *(name for name in of_opt if not is_pytorchs(name)), *extra_metrics]

    def opt_class_keys(self) -> list[str]:
        """Which of `opt.opt` and `opt.scheduler` name a class."""
        return [key for key in OPT_CLASS_KEYS if names_a_class(self.sections["opt"].get(key))]

    def opt_class(self, key: str) -> type:
        resolve = resolve_stored if f"opt.{key}" in self.stored_classes else resolve_class
        return find_opt_class(key, self.sections["opt"][key], lambda reference: resolve(reference, self.folder))

    def named_class(self, section: str, check_role: bool = False) -> type:
        """A class that only a checkpoint has named always has its role checked."""
        role, is_stored = ROLES[section], section in self.stored_classes
        reference = self.sections[section][role.key]
        try:
            found = (resolve_stored if is_stored else resolve_class)(reference, self.folder)
            if is_stored or check_role:
                role.require(found)
        except UserError as error:
            advice = _TO_OUR_EVALUATOR if section == "eval" and isinstance(error.__cause__, ImportError) else ""
            raise UserError(f"{section}.{role.key} is {reference!r}: {error}{advice}") from error
        return found

    def class_if_found(self, section: str) -> type | None:
        try:
            return self.named_class(section)
        except UserError:
            return None

    def settings_type(self, section: str) -> type[Settings] | None:
        """The record that a section's class reads it into, if it has one."""
        return OptSettings if section == "opt" else getattr(self.named_class(section), "settings_type", None)

    def defaults(self, section: str) -> dict[str, Any]:
        """What the keys that a section leaves out stand for."""
        record = _COMMON.get(section) or self.settings_type(section)
        return {"g_step_s": SharedKeys.g_step_s} | (record.defaults() if record else {})

    def overridden(self, settings: Iterable[str]) -> "Config":
        """Apply `section.key=value`. A key that starts with `g_` changes in every section."""
        config = replace(self, sections=deepcopy(self.sections))
        sections = config.sections
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals:
                raise UserError(f"--set {setting}: write section.key=value, as in net.d_embed=64.")
            section, _, key = name.partition(".")
            values = sections.get(section, {})
            if section in sections and key not in values:
                values = config.defaults(section)
            if key not in values:
                known = [f"{section}.{key}" for section in sections for key in sections[section]]
                raise UserError(f"--set {name}: the config has no such key. {nearest(name, known)}")
            value = _parse(name, text, values[key])
            for changed in sections if key.startswith("g_") else [section]:
                sections[changed][key] = value
            named_anew = section if key == CLASS_KEYS.get(section) else name
            config = replace(config, stored_classes=config.stored_classes - {named_anew})
        return config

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


def _parse(name: str, text: str, old: Any) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        value = None if text == "none" and not isinstance(old, str) else _WORDS.get(text, text)
    if isinstance(old, int | float) and not isinstance(value, int | float | None):
        raise UserError(f"--set {name}={text}: give {'true or false' if isinstance(old, bool) else 'a number'}.")
    if isinstance(old, list | tuple) and not isinstance(value, list | tuple):
        raise UserError(f"--set {name}={text}: give a list, such as {list(old)}.")
    return value
