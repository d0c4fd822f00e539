"""Checking a whole config, so that a wrong value stops a run before it starts, and an idle key is named.

An idle key is a warning and no error, since configs that carry one have always run.
"""

import inspect
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from data.dataset import DatasetSettings
from data.shared_keys import SharedKeys
from loader.config import CLASS_KEYS, Config, Recipe
from utils.checkpoint import plain
from utils.errors import UserError, nearest
from utils.opt_settings import OptSettings
from utils.settings import Settings

_SHARED_KEYS = [field.name for field in fields(SharedKeys)]
_SET_BY_THE_LOADER = ("dir", "mode", "obs_len", "pred_len", "verbose", "aug")  # arguments of a data set


def check_sections(config: Config, sections: Iterable[str]) -> list[str]:
    """Refuse a value of the wrong type or range, and a class that does not fit its role. Returns the warnings."""
    warnings = []
    keys_read = set(_SHARED_KEYS)
    has_own_part = False
    for section in sections:
        values = config.sections[section]
        if section == "opt":
            warnings += _check(OptSettings, values, [])
            continue
        build = config.named_class(section, check_role=True)
        parameters = list(inspect.signature(build).parameters) if section == "dataset" else []
        if "settings_type" in vars(build):
            arguments = [name for name in parameters if name not in _SET_BY_THE_LOADER]
            record = vars(build)["settings_type"]
            warnings += _check(record, values, [CLASS_KEYS[section], *arguments])
            keys_read |= {field.name for field in fields(record)}
            continue
        # A user's class may read any key, and give one of ours another meaning. Its values are left to its constructor.
        has_own_part = True
        if section == "dataset" and hasattr(build, "settings_type"):
            warnings += _keys_not_passed(values, parameters)
    if not has_own_part:
        warnings += _check_shared_keys(config, keys_read)
    return warnings


def check_recipe(config: Config) -> list[str]:
    return _check(Recipe, config.recipe, [])


def _check(record: type[Settings], values: dict[str, Any], also_known: list[str]) -> list[str]:
    settings = record.read(values)
    known = [field.name for field in fields(record)] + also_known
    unread = [str(key) for key in values if key not in known and not str(key).startswith("g_")]
    warnings = [f"nothing reads the key {record.section}.{key}. {_advice(key, known)}".strip() for key in unread]
    defaults = record.defaults()
    for key, reason in settings.idle_keys().items():
        if plain(values.get(key)) not in (None, defaults[key]):
            warnings.append(f"{record.section}.{key} has no effect, since {reason}.")
    return warnings


def _advice(key: str, known: list[str]) -> str:
    others = [name for name in known if name not in CLASS_KEYS.values()]
    return nearest(key, others) if others else ""


def _check_shared_keys(config: Config, keys_read: set[str]) -> list[str]:
    """For a config whose parts all list their keys. The data set and the network must agree on the steps."""
    shared = {section: SharedKeys.read(values, section) for section, values in config.sections.items()}
    for key in ("g_obs_len", "g_pred_len"):
        of_dataset, of_net = getattr(shared["dataset"], key), getattr(shared["net"], key)
        if of_dataset != of_net and key in config.sections["net"]:
            raise UserError(f"dataset.{key} is {of_dataset}, but net.{key} is {of_net}. Give both the same.")
    keys = {str(key) for values in config.sections.values() for key in values}
    unread = sorted(key for key in keys - keys_read if key.startswith("g_"))
    return [f"nothing reads the key {key}. {nearest(key, _SHARED_KEYS)}" for key in unread]


def _keys_not_passed(values: dict[str, Any], parameters: list[str]) -> list[str]:
    """A subclass of our data set gets only the keys that its own constructor names."""
    defaults = DatasetSettings.defaults()
    changed = [key for key in defaults if plain(values.get(key, defaults[key])) != defaults[key]]
    lost = [key for key in changed if key not in (*parameters, "whole_map")]  # the loader itself sees to the map
    return [f"dataset.{key} does not reach {values['dataset']}, whose constructor does not name it." for key in lost]
