"""Each key of each shipped config, given a wrong type or an impossible value, stops train.py by name."""

import contextlib
import functools
import io
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import train
from loader.config import Config
from tests.support import ROOT
from utils.errors import run_script

CONFIGS = [f"config.{path.stem}" for path in sorted(ROOT.glob("config/*_cfg.py"))]
MAY_BE_NEGATIVE = ("init_gain",)
NEVER_RIGHT = st.one_of(
    st.text("qxz ", min_size=1),
    st.just(math.nan),
    st.just(-math.inf),
    st.dictionaries(st.text("ab"), st.integers(), min_size=1),
    st.lists(st.none(), min_size=1, max_size=3),
)


def wrong_values(key, right):
    """Judged from the config's own value, and not from the types that are under test."""
    wrong = [NEVER_RIGHT]
    if isinstance(right, bool):
        wrong.append(st.integers(min_value=2))
    elif isinstance(right, int | float | None) and key not in MAY_BE_NEGATIVE:
        wrong += [st.integers(max_value=-1), st.floats(max_value=-1e-6), st.just([1])]
    elif isinstance(right, str | list | tuple):
        wrong.append(st.integers(min_value=2))
    if key.startswith(("d_", "n_", "g_num", "g_obs", "g_pred")):
        wrong += [st.floats(1, 99), st.none(), st.integers(min_value=10**9)]
    if key.endswith("_prob") or key in ("dropout", "ema_decay", "momentum"):
        wrong.append(st.floats(min_value=1.01))
    return st.one_of(wrong)


def status_and_message(config, features_dir):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--adv_cfg_path", "spoilt", "--features_dir", str(features_dir), "--output_dir", f"{folder}/run"]
        with (
            patch.object(Config, "load", return_value=config),
            contextlib.redirect_stderr(io.StringIO()) as message,
            pytest.raises(SystemExit) as stop,
        ):
            run_script(lambda: train.main([*flags, "--device", "cpu"]))
        assert not any(Path(folder).iterdir())
    return stop.value.code, message.getvalue()


@functools.cache
def parts_of(name):
    config = Config.load(name)
    return config.sections | {"recipe": config.recipe}


def first_config_with(section, values):
    """Many configs share a whole section, which need be tried only once."""
    return next(name for name in CONFIGS if parts_of(name)[section] == values)


@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=4, phases=[Phase.generate])  # to shrink a failure would take many minutes
@given(st.data())
def test_every_key_is_refused_by_name_with_status_2(features, name, data):
    config = Config.load(name)
    for section, values in parts_of(name).items():
        if first_config_with(section, values) != name:
            continue
        for key, right in values.items():
            spoilt = values | {key: data.draw(wrong_values(key, right), f"{section}.{key}")}
            change = {"recipe": spoilt} if section == "recipe" else {"sections": config.sections | {section: spoilt}}
            status, message = status_and_message(replace(config, **change), features / "av1")
            assert status == 2 and f"{section}.{key} is" in message
