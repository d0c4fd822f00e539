"""A config as plain values: read from an `AdvCfg`, changed by `--set`, checked, and stored in checkpoints."""

import ast
import importlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from data.dataset import DatasetSettings
from data.shared_keys import SharedKeys
from evaluation.evaluator import EvalSettings
from utils.checkpoint import Checkpoint, plain
from utils.classes import PREFIX, ROOT, current_name, find_module, load_file, resolve_class
from utils.errors import UserError, nearest, some
from utils.optimizer import (
    OPT_CLASS_KEYS,
    OPTIMISERS,
    OptSettings,
    find_opt_class,
    is_pytorchs,
    moves_per_step,
    names_a_class,
)
from utils.settings import Settings, Size
from utils.trust import UntrustedCode, remember, resolve_stored

_ENGINE = (f"{PREFIX}loader.", f"{PREFIX}utils.gather")  # it runs the parts, and is none of them


class ClassRole(NamedTuple):
    """What a class in a config must offer. A class that a checkpoint names is called only if it does."""

    key: str  # in its section of the config
    noun: str
    methods: tuple[str, ...]
    suits: Callable[[type], bool] = lambda candidate: True

    def require(self, candidate: type) -> None:
        offered = dir(candidate)
        if lacking := [name for name in self.methods if name not in offered]:
            raise UserError(f"it is not {self.noun}, since it has no {some(lacking)}.")
        if candidate.__module__.startswith(_ENGINE) or not self.suits(candidate):
            raise UserError(f"it is not {self.noun}.")


def _is_dataset(candidate: type) -> bool:
    """Whether it has a `collate_fn`, or takes a data set's arguments, so that its constructor may set one."""
    usual = dict.fromkeys(("mode", "obs_len", "pred_len", "verbose", "aug"))
    return hasattr(candidate, "collate_fn") or _takes(candidate, "__init__", 1, **usual)


def _is_loss(candidate: type) -> bool:
    """Whether it is built from `(cfg, device)`, and called with `(out, data)`."""
    call = "forward" if candidate.__call__ is nn.Module.__call__ else "__call__"
    return _takes(candidate, "__init__", 2) and _takes(candidate, call, 2)


def _takes(candidate: type, method: str, count: int, **keywords: Any) -> bool:
    """Whether a method can be called with `count` arguments and these keywords."""
    takes_self = inspect.isfunction(inspect.getattr_static(candidate, method))
    try:
        inspect.signature(getattr(candidate, method)).bind(*[None] * (count + takes_self), **keywords)
    except (TypeError, ValueError):
        return False
    return True


ROLES = {
    "dataset": ClassRole("dataset", "a data set", ("__len__", "__getitem__"), _is_dataset),
    "net": ClassRole(
        "network", "a network", ("pre_process", "post_process"), lambda found: issubclass(found, nn.Module)
    ),
    "loss": ClassRole("loss_fn", "a loss", ("__call__",), _is_loss),
    "eval": ClassRole("evaluator", "an evaluator", ("evaluate",)),
}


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
    least_scenes_a_gpu: Size | None = None  # the step grows if each GPU would get fewer
    val_batch_size: Size | None = None
    val_interval: Size | None = None
    data_aug: bool = False

    def idle_keys(self) -> dict[str, str]:
        if self.scenes_a_step:
            return {"train_batch_size": "recipe.scenes_a_step takes its place"}
        return {"least_scenes_a_gpu": "there is no recipe.scenes_a_step"}


@dataclass(frozen=True)
class Config:
    """The five sections of an `AdvCfg` and its recipe, with the ways to find the classes that they name."""

    sections: dict[str, dict[str, Any]]
    recipe: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # of a user's config, where its classes are looked for first
    stored_in: str | None = None  # the checkpoint that it comes from, if the user did not name it

    def __post_init__(self) -> None:
        """Give each class that has moved its present name, so that an older config runs, and compares as the same."""
        for section, key in CLASS_KEYS.items():
            self.sections[section][key] = current_name(self.sections[section][key], self.folder)
        if isinstance(metrics := self.sections["eval"].get("extra_metrics"), list | tuple):
            self.sections["eval"]["extra_metrics"] = [current_name(name, self.folder) for name in metrics]

    @staticmethod
    def load(source: str | Path) -> "Config":
        """Read the `AdvCfg` of a module's name, or of a .py file."""
        is_file = str(source).endswith(".py")
        if is_file and not Path(source).is_file():
            raise UserError(f"the config {source} does not exist.")
        return Config._read(source, lambda: load_file(Path(source)) if is_file else find_module(str(source), "AdvCfg"))

    @staticmethod
    def shipped(name: str) -> "Config":
        """Read one of Lanecast's own configs, such as "qcnet_av2_cfg", even if the user has a file of that name."""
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
        if sections["opt"].get("per_step") == "auto":
            sections["opt"]["per_step"] = moves_per_step(sections["opt"].get("scheduler"))
        folder = Path(module.__file__ or ".").resolve().parent
        return Config(sections, recipe, None if folder == ROOT / "config" else str(folder))

    @staticmethod
    def of(checkpoint: Checkpoint, name: object) -> "Config":
        """Return the config that a checkpoint carries. `name` is its file's."""
        if "config" not in checkpoint:
            raise UserError(f"{name} carries no config. Name it with --adv_cfg_path.")
        sections = checkpoint["config"]
        lacking = [section for section in SECTIONS if section not in sections]
        lacking += [f"{section}.{key}" for section, key in CLASS_KEYS.items() if key not in sections.get(section, {})]
        if lacking:
            raise UserError(f"the config in {name} lacks {some(lacking)}. Name a whole one with --adv_cfg_path.")
        return Config(deepcopy(sections), checkpoint.get("recipe", {}), checkpoint.get("config_folder"), str(name))

    def stored(self) -> dict[str, Any]:
        return plain({"config": self.sections, "recipe": self.recipe, "config_folder": self.folder})

    def __getitem__(self, section: str) -> dict[str, Any]:
        return deepcopy(self.sections[section])

    def class_names(self) -> list[Any]:
        """List every "module:Class" in the config, but for PyTorch's own optimisers and schedulers."""
        of_parts = [self.sections[section][key] for section, key in CLASS_KEYS.items()]
        of_opt = [self.sections["opt"][key] for key in self.opt_class_keys()]
        metrics = self.sections["eval"].get("extra_metrics")
        extra_metrics = metrics if isinstance(metrics, list | tuple) else ()  # anything else is refused when it is read
        return [*of_parts, *(name for name in of_opt if not is_pytorchs(name)), *extra_metrics]

    def opt_class_keys(self) -> list[str]:
        """Return which of `opt.opt` and `opt.scheduler` name a class."""
        return [key for key in OPT_CLASS_KEYS if names_a_class(self.sections["opt"].get(key))]

    def opt_class(self, key: str) -> type:
        return find_opt_class(key, self.sections["opt"][key], self._resolve)

    def _resolve(self, reference: object) -> type:
        return (resolve_stored if self.stored_in else resolve_class)(reference, self.folder)

    def named_class(self, section: str, check_role: bool = False) -> type:
        """Import a section's class. One that only a checkpoint has named always has its role checked."""
        role = ROLES[section]
        reference = self.sections[section][role.key]
        try:
            found = self._resolve(reference)
            if self.stored_in or check_role:
                role.require(found)
        except UserError as error:
            advice = _TO_OUR_EVALUATOR if section == "eval" and isinstance(error.__cause__, ImportError) else ""
            place = f"in {self.stored_in}, " if self.stored_in else ""
            raise type(error)(f"{place}{section}.{role.key} is {reference!r}: {error}{advice}") from error
        return found

    def class_if_found(self, section: str) -> type | None:
        try:
            return self.named_class(section)
        except UntrustedCode:
            raise
        except UserError:
            return None

    def settings_type(self, section: str) -> type[Settings] | None:
        """Return the record that a section's class reads it into, if it has one."""
        return OptSettings if section == "opt" else getattr(self.named_class(section), "settings_type", None)

    def defaults(self, section: str) -> dict[str, Any]:
        """Return the values of the keys that a section leaves out."""
        record = _COMMON.get(section) or self.settings_type(section)
        shared = {key: plain(getattr(SharedKeys, key)) for key in ("g_step_s", "g_ranks", "g_by_mean_error")}
        return shared | (record.defaults() if record else {})

    def overridden(self, settings: Iterable[str]) -> "Config":
        """Apply `section.key=value`. A key that starts with `g_` changes in every section."""
        config = replace(self, sections=deepcopy(self.sections))
        sections, given = config.sections, set()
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
            given.add(name)
            if key in (CLASS_KEYS.get(section), *OPT_CLASS_KEYS, "extra_metrics"):
                for reference in value if isinstance(value, list | tuple) else [value]:
                    remember(reference)  # not in a checkpoint's folder, which the user has not named
        opt, scheduler_before = sections["opt"], self.sections["opt"].get("scheduler")
        is_inherited = "opt.per_step" not in given and opt.get("per_step") is True and moves_per_step(scheduler_before)
        if is_inherited or opt.get("per_step") == "auto":  # the first was meant for another schedule
            opt["per_step"] = moves_per_step(opt.get("scheduler"))
        return replace(config)  # which gives moved classes their present names

    def differences(self, saved: "Config") -> list[str]:
        """Describe each key that differs from `saved`. One that is left at its default is no difference."""

        def flat(config: Config) -> dict[str, Any]:
            values = {}
            for section in SECTIONS:
                for key, value in plain(self.defaults(section) | config.sections[section]).items():
                    is_class = key == CLASS_KEYS.get(section)
                    values[f"{section}.{key}"] = str(value).removeprefix("lanecast.") if is_class else value
            return values

        now, then = flat(self), flat(saved)
        changed = [key for key in then | now if now.get(key) != then.get(key)]
        return [f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed]


def _parse(name: str, text: str, old: Any) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        value = None if text == "none" and not isinstance(old, str) else _WORDS.get(text, text)
    if (
        isinstance(old, int | float)
        and (name, value) != ("opt.per_step", "auto")
        and not isinstance(value, int | float | None)
    ):
        raise UserError(f"--set {name}={text}: give {'true or false' if isinstance(old, bool) else 'a number'}.")
    if isinstance(old, list | tuple) and not isinstance(value, list | tuple):
        raise UserError(f"--set {name}={text}: give a list, such as {list(old)}.")
    return value


# --- Checks before a run starts ---


_SHARED_KEYS = [field.name for field in fields(SharedKeys)]
_SET_BY_THE_LOADER = ("dir", "mode", "obs_len", "pred_len", "verbose", "aug")  # arguments of a data set
_SIMPLS_UNREAD_KEY = ("init_weights", False)  # its own config has this, and here the weights start so in any case


def check_config(config: Config, sections: Collection[str], given: Collection[str] = ()) -> list[str]:
    """Refuse a wrong value, a class that does not fit its role, and a key that nothing reads. Returns the warnings.

    Those are about keys that the other values leave idle, as a base config's often are. One that --set has `given` is
    refused too. A checkpoint may have been trained with any key, so its config only gets warnings.
    """
    records: dict[str, type[Settings]] = {}
    also_known: dict[str, list[str]] = defaultdict(list)
    for section in sections:
        build = None if section == "opt" else config.named_class(section, check_role=True)
        # A user's class may read any key, and give one of ours another meaning. Its values are left to its constructor.
        if record := OptSettings if build is None else vars(build).get("settings_type"):
            records[section] = record
        if build is not None:
            arguments = inspect.signature(build).parameters if section == "dataset" else ()
            also_known[section] = [CLASS_KEYS[section], *(name for name in arguments if name not in _SET_BY_THE_LOADER)]
    is_all_ours = len(records) == len(SECTIONS)

    unread, idle = [], {}
    for section, record in (records | {"recipe": Recipe}).items():
        values = config.recipe if section == "recipe" else config.sections[section]
        known = [field.name for field in fields(record)] + also_known[section]
        for key, reason in record.read(values).idle_keys().items():
            if plain(values.get(key)) not in (None, record.defaults()[key]):
                idle[f"{section}.{key}"] = f"{section}.{key} has no effect, since {reason}."
        for key in values:
            if key not in known and not str(key).startswith("g_") and (key, values[key]) != _SIMPLS_UNREAD_KEY:
                unread.append(f"nothing reads the key {section}.{key}. {_advice(section, str(key), known)}".strip())
    if is_all_ours:
        unread += _check_shared_keys(config, {field.name for record in records.values() for field in fields(record)})
    if faults := [idle[key] for key in idle if key in given] + ([] if config.stored_in else unread):
        raise UserError(" ".join(faults))
    return unread + list(idle.values())


def _advice(section: str, key: str, known: list[str]) -> str:
    if section == "opt" and any(key in inspect.signature(build).parameters for build in OPTIMISERS.values()):
        return "Did you mean init_lr?" if key == "lr" else f"It belongs in opt.opt_args, as {{{key!r}: ...}}."
    others = [name for name in known if name not in CLASS_KEYS.values()]
    return nearest(key, others) if others else ""


def _check_shared_keys(config: Config, keys_read: set[str]) -> list[str]:
    """Check that the data set and the network agree on the steps, and name `g_` keys that nothing reads."""
    shared = {section: SharedKeys.read(values, section) for section, values in config.sections.items()}
    for key in ("g_obs_len", "g_pred_len"):
        of_dataset, of_net = getattr(shared["dataset"], key), getattr(shared["net"], key)
        if of_dataset != of_net and key in config.sections["net"]:
            raise UserError(f"dataset.{key} is {of_dataset}, but net.{key} is {of_net}. Give both the same.")
    keys = {str(key) for values in config.sections.values() for key in values}
    unread = sorted(key for key in keys - keys_read - set(_SHARED_KEYS) if key.startswith("g_"))
    return [f"nothing reads the key {key}. {nearest(key, _SHARED_KEYS)}" for key in unread]
