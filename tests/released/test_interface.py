"""Everything that release 0.1.0 offered is still there, and can still be called in the same way."""

import importlib
import sys
from enum import Enum
from functools import reduce
from pathlib import Path

import pytest
import torch

from tests.released.interface import describe_config, describe_flags, signature
from tests.support import read_json

RELEASED = read_json(Path(__file__).with_name("0.1.0.json"))


def accepts_the_same_calls(then, now):
    """Parameters may gain a default, and new ones with a default may follow the old ones."""
    old_positional, _, old_keywords = (part.split() for part in then.partition("* "))
    new_positional, _, new_keywords = (part.split() for part in now.partition("* "))

    def serves(new, old):
        return new == old or new.partition("=")[0] == old

    if len(new_positional) < len(old_positional) or not all(map(serves, new_positional, old_positional)):
        return False
    added = new_positional[len(old_positional) :] + new_keywords
    kept = [new for new in added if any(serves(new, old) for old in old_keywords)]
    return len(kept) == len(old_keywords) and all("=" in new or "*" in new or new in kept for new in added)


@pytest.mark.parametrize(
    ("then", "now", "same"),
    [
        ("a b=1", "a=0 b=1 c=2 * d=3", True),
        ("a * b", "a c=1 * b", True),
        ("a b", "b a", False),
        ("a b", "a", False),
        ("a", "a b", False),
        ("a=1", "a=2", False),
        ("a * b=1", "a", False),
    ],
)
def test_the_comparison_of_signatures(then, now, same):
    assert accepts_the_same_calls(then, now) == same


def is_built_by_another_version(value):
    """An enum takes what Python's does, and some classes what PyTorch's do. They were recorded with 3.11 and 2.13."""
    if not isinstance(value, type):
        return False
    if issubclass(value, Enum):
        return sys.version_info[:2] != (3, 11)
    is_pytorchs = getattr(value.__init__, "__module__", "").startswith("torch.")
    return is_pytorchs and not torch.__version__.startswith("2.13.")


@pytest.mark.parametrize("module_name", RELEASED["modules"])
def test_names_and_signatures(module_name):
    module = importlib.import_module(module_name)
    for name, then in RELEASED["modules"][module_name].items():
        value = reduce(getattr, name.split("."), module)
        if is_built_by_another_version(value):
            continue
        now = signature(value)
        assert then is None or accepts_the_same_calls(then, now), f"{name} took ({then}) and takes ({now})"


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_flags(script):
    assert set(RELEASED["flags"][script]) <= set(describe_flags(script))


@pytest.mark.parametrize("name", RELEASED["configs"])
def test_config_keys_and_values(name):
    config = describe_config(name)
    for section, then in RELEASED["configs"][name].items():
        assert {key: config[section][key] for key in then} == then
