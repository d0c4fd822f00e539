"""The installed package, from a folder that has a `utils/` and a `data/` of its own."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, USER, public_names, read_json


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site, home = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("home")
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", site, ROOT], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *site.glob("*.whl")], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "lanecast"}
    for name in ("utils", "data", "config", "loader", "evaluation"):
        (home / name).mkdir()
        (home / name / "__init__.py").write_text("raise SystemExit('the wrong package was imported')")

    def run(*command, cwd=home):
        environment = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run, home


@pytest.mark.parametrize("script", ["demo", "preprocess", "train", "eval", "compare", "sweep", "visualize", "export"])
def test_help_has_an_example_and_loads_nothing_slow(installed, script):
    output = installed[0](sys.executable, "-X", "importtime", "-m", "lanecast", script, "--help")
    assert "example:" in output and "numpy" not in output


@pytest.mark.slow
def test_the_demo_halves_constant_velocitys_error_and_its_checkpoint_predicts(installed):
    run, home = installed
    assert "constant velocity" in run("lanecast", "demo", "--output_dir", "demo", "--scenes", "600")
    ours, theirs = (read_json(home / "demo" / name / "metrics.json") for name in ("lanecast", "constant_velocity"))
    assert ours["minfde_k"] < theirs["minfde_k"] / 2 and (home / "demo" / "demo.png").exists()
    code = """from lanecast import Predictor
from lanecast.data.store import Store
print(Predictor.from_checkpoint("demo/run/best.tar").predict(Store("demo/features/test")[0], "focal").xy.shape)"""
    assert "(1, 6, 30, 2)" in run(sys.executable, "-c", code)


def test_every_public_name_imports_from_the_wheel(installed):
    code = "".join(f"from lanecast.{module} import {name}\n" for module, name in public_names())
    code += "from lanecast import Forecast, Loader, Predictor, Scene, Spec\nprint(Spec.__module__)"
    assert installed[0](sys.executable, "-c", code).split() == ["lanecast.data.spec"]


def test_inside_a_clone_the_installed_package_uses_its_own_classes(installed, features):
    run, home = installed
    flags = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", features / "av1"]
    run("lanecast", "eval", *flags, "--output_dir", home / "in_clone", cwd=ROOT)
    assert read_json(home / "in_clone" / "report.json")["scenes"] == 7


def test_a_project_in_simpls_layout_trains_unchanged_from_its_own_folder(installed, tmp_path):
    flags = ["--adv_cfg_path", "config.mine_cfg", "--features_dir", "nowhere", "--train_epoches", "1"]
    installed[0]("lanecast", "train", *flags, "--output_dir", tmp_path, cwd=USER / "project")
    assert read_json(tmp_path / "metrics.jsonl")["theirs"] == 1
