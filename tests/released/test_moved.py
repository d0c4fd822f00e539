import importlib
import subprocess
import sys

import pytest

from evaluation.attack import Attack
from tests.support import ROOT
from utils.moved import MODULES, current_name
from utils.resolve import resolve_class


@pytest.mark.parametrize("old", MODULES)
def test_an_old_name_gives_the_module_itself(old):
    module = importlib.import_module(old)
    assert module is importlib.import_module(MODULES[old]) and module.__spec__.name == MODULES[old]


def test_an_old_name_works_as_the_first_import_of_a_program():
    code = "import data.limits, sys; import data.split; print(data.split.Split.__module__, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["evaluation.split", "False"]


def test_old_class_strings_and_star_imports():
    assert resolve_class("models.attack:Attack") is Attack
    assert current_name("lanecast.models.attack:Attack") == "evaluation.attack:Attack"
    assert current_name("models.lanecast.layers:Reader") == "models.lanecast.layers:CrossAttention"
    names = {}
    exec("from config.base import *", names)
    assert issubclass(names["LanecastAv2"], names["Base"])
