"""A checkpoint, a manifest or a prediction file may come from anyone. These only try to touch a marker file."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

import models
import train
import utils
import visualize
from data.spec import AV1, SPECS
from data.store.writer import write_store
from data.synthetic import Synthetic
from loader import Predictor
from loader.config import CLASS_KEYS, Config
from tests.support import ROOT, evaluate, read_json, without_nll
from utils import trust
from utils.classes import MOVED_CLASSES
from utils.errors import UserError

IMPORTED_BY_NOBODY = "wave"
MARKING_CLASS = """from pathlib import Path

class Marks:
    def __init__(self, *args, **options):
        Path({marker!r}).touch()
"""
# Those of Python, of a library, of Python again as one of our modules imports it, and ours or the user's with no role.
UNFIT = [
    "subprocess:Popen",
    f"{IMPORTED_BY_NOBODY}:Wave_write",
    "torch.nn:Identity",
    "utils.files:subprocess.Popen",
    "utils.files:Path",
    "models.simpl:partial",
    "loader.run:Logger",
    "marking:Marks",
]


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that `marking:Marks` makes when it is called. No test may leave it behind."""
    path = tmp_path / "marker"
    (tmp_path / "marking.py").write_text(MARKING_CLASS.format(marker=str(path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, IMPORTED_BY_NOBODY, raising=False)
    yield path
    assert not path.exists() and IMPORTED_BY_NOBODY not in sys.modules


def changed_checkpoint(trained, folder, change):
    checkpoint = torch.load(trained["av1"], weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, folder / "downloaded.tar")
    return folder / "downloaded.tar"


def train_from(path, features, *more):
    flags = ["--model_path", path, "--features_dir", features / "av1", "--output_dir", path.parent / "run", *more]
    train.main([*map(str, flags), "--train_epochs", "1", "--workers", "0", "--no_pbar"])


@pytest.mark.parametrize("name", UNFIT)
@pytest.mark.parametrize("section", CLASS_KEYS)
def test_a_checkpoint_has_no_class_called_that_does_not_fit_its_role(trained, features, marker, section, name):
    def change(checkpoint):
        command = {"touch": 0, str(marker): 0}  # Popen would take a dict's keys for a command line
        checkpoint["config"][section] = command | checkpoint["config"][section] | {CLASS_KEYS[section]: name}

    path = changed_checkpoint(trained, marker.parent, change)
    with pytest.raises(UserError, match=f"{section}.{CLASS_KEYS[section]} is"):
        train_from(path, features)
    with pytest.raises(UserError, match=f"{section}.{CLASS_KEYS[section]} is"):
        if name != f"{IMPORTED_BY_NOBODY}:Wave_write":
            train_from(path, features, "--trust_code")
        else:
            evaluate(marker.parent, "--model_path", path, "--features_dir", features / "av1")


@pytest.mark.parametrize("name", UNFIT)
def test_nor_as_a_metric(trained, features, marker, name):
    path = changed_checkpoint(trained, marker.parent, lambda c: c["config"]["eval"].update(extra_metrics=[name]))
    with pytest.raises(UserError, match=name.partition(":")[0]):
        evaluate(marker.parent, "--model_path", path, "--features_dir", features / "av1")


@pytest.mark.parametrize("name", UNFIT)
@pytest.mark.parametrize("key", ["metrics", "submission"])
def test_nor_does_a_manifest(features, marker, key, name):
    folder = shutil.copytree(features / "av1" / "val", marker.parent / "val")
    manifest = read_json(folder / "manifest.json")
    steps = {"name": "av1", "step_s": 0.1, "obs_len": 20, "pred_len": 30}
    manifest["spec"] = steps | {key: [name] if key == "metrics" else name}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    flags = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", marker.parent]
    with pytest.raises(UserError, match=name.partition(":")[0]):
        evaluate(marker.parent, *flags, "--submission", marker.parent / "entry.h5")


def test_a_file_of_predictions_names_no_class_at_all(trained, features, marker):
    flags = ["--features_dir", features / "av1"]
    expected = without_nll(evaluate(marker.parent, "--model_path", trained["av1"], *flags))
    table = pq.read_table(marker.with_name("predictions.parquet"))
    metadata = table.schema.metadata | {b"lanecast_data_set": b"marking:Marks", b"evaluator": b"marking:Marks"}
    pq.write_table(table.replace_schema_metadata(metadata), marker.with_name("theirs.parquet"))
    assert evaluate(marker.parent / "again", "--predictions", marker.with_name("theirs.parquet"), *flags) == expected


def test_a_pickle_in_a_checkpoint_is_not_run(trained, marker):
    class Touches:
        def __reduce__(self):
            return open, (str(marker), "w")

    path = changed_checkpoint(trained, marker.parent, lambda checkpoint: checkpoint.update(extra=Touches()))
    with pytest.raises(UserError, match="downloaded.tar"):
        Predictor.from_checkpoint(path, "cpu")


@pytest.fixture(autouse=True)
def a_user_who_has_named_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(trust, "_allowed", set())
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget("theirs", "marking", "models.theirs", "unpacked", "unpacked.theirs")


def forget(*names):
    """Be as a new process, which has imported none of these, and remembers only what is on disk."""
    trust._allowed.clear()
    for name in [*names, *(name for name in sys.modules if name.startswith("_user_"))]:
        sys.modules.pop(name, None)


def write_marking_module(path, marker):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""
from evaluation.metrics.displacement import OffRoad
from models.routecast.network import Routecast
from utils.evaluator import TrajPredictionEvaluator

open({str(marker)!r}, "w").close()

class Net(Routecast): ...
class Metric(OffRoad):
    names = ("theirs",)
    def rows(self, truth, forecast):
        return {{"theirs": [1.0] * len(truth.track_ids)}}
""")


def naming(reference, folder, section="net"):
    def change(checkpoint):
        checkpoint["config_folder"] = folder and str(folder)
        key = "extra_metrics" if section == "metrics" else CLASS_KEYS[section]
        checkpoint["config"]["eval" if section == "metrics" else section][key] = (
            [reference] if section == "metrics" else reference
        )

    return change


@pytest.mark.parametrize("place", ["beside it", "working directory", "search path", "clone", "in our name", "metric"])
def test_another_users_checkpoint_imports_nothing_until_it_is_trusted(trained, features, tmp_path, monkeypatch, place):
    marker, folder = tmp_path / "marker", tmp_path / "unpacked"
    file, change = {
        "beside it": ("theirs.py", naming("theirs:Net", folder)),
        "working directory": ("theirs.py", naming("theirs:Net", None)),
        "search path": ("theirs.py", naming("unpacked.theirs:Net", None)),
        "clone": ("models/theirs.py", naming("models.theirs:Net", None)),
        "in our name": ("utils/evaluator.py", naming("utils.evaluator:TrajPredictionEvaluator", folder, "eval")),
        "metric": ("theirs.py", naming("theirs:Metric", folder, "metrics")),
    }[place]
    write_marking_module(folder / file, marker)
    if place == "working directory":
        monkeypatch.chdir(folder)
    if place == "search path":
        monkeypatch.syspath_prepend(tmp_path)
    if place == "clone":
        monkeypatch.setattr(trust, "ROOT", folder)
        monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder / "models")])
    monkeypatch.setattr(utils, "__path__", list(utils.__path__))
    path, data = changed_checkpoint(trained, folder, change), ["--features_dir", features / "av1"]

    uses = [
        lambda *more: train_from(path, features, *more),
        lambda *more: evaluate(folder, "--model_path", path, *data, *more),
    ]
    if place not in ("in our name", "metric"):  # the others need only the network
        drawing = [*data, "--scene", "2", "--output", tmp_path / "a.png"]
        uses.append(lambda *more: visualize.main(list(map(str, ["--model_path", path, *drawing, *more]))))
        with pytest.raises(UserError, match="trust_code=True"):
            Predictor.from_checkpoint(path, "cpu")
    for use in uses:
        with pytest.raises(UserError, match="would run .*unpacked.*which you have never named.*--trust_code"):
            use()
        with contextlib.suppress(UserError):
            use("--shipped_only")
    assert not marker.exists()

    assert evaluate(folder, "--model_path", path, *data, "--trust_code")["scenes"] == 7 and marker.exists()
    forget("theirs", "models.theirs", "unpacked.theirs")
    with pytest.raises(UserError, match="never named"):  # the flag holds for one command
        evaluate(folder, "--model_path", path, *data)


def test_a_name_after_set_is_not_looked_for_in_a_checkpoints_folder(trained, features, tmp_path):
    write_marking_module(tmp_path / "lanecast" / "utils" / "evaluator.py", tmp_path / "marker")
    path = changed_checkpoint(trained, tmp_path, naming("models.routecast.network:Routecast", tmp_path))
    ours = "eval.evaluator=lanecast.utils.evaluator:TrajPredictionEvaluator"
    with pytest.raises(UserError, match="never named"):
        evaluate(tmp_path, "--model_path", path, "--features_dir", features / "av1", "--set", ours)
    assert not (tmp_path / "marker").exists()


def test_a_file_that_the_user_has_named_needs_no_flag_also_after_an_edit(trained, features, tmp_path, capsys):
    marker, module = tmp_path / "marker", tmp_path / "mine" / "theirs.py"
    write_marking_module(module, marker)
    path = changed_checkpoint(trained, tmp_path, naming("theirs:Net", module.parent))
    (module.parent / "cfg.py").write_text(
        "from config.routecast import RoutecastAv1 as Base\n"
        "class AdvCfg(Base):\n    net = Base.net | {'network': 'theirs:Net'}"
    )
    train.main(["--adv_cfg_path", str(module.parent / "cfg.py"), "--dry_run"])
    made_by = []
    for edit in ("", "# edited\n"):
        forget("theirs")
        module.write_text(module.read_text() + edit)
        evaluate(tmp_path, "--model_path", path, "--features_dir", features / "av1")
        made_by.append(read_json(tmp_path / "report.json")["made_by"])
        assert made_by[-1]["files"][str(module)] == hashlib.sha256(module.read_bytes()).hexdigest()
        assert f"running {module}" in capsys.readouterr().err
    assert made_by[0] != made_by[1]
    with pytest.raises(UserError, match="names theirs:Net, and only the classes shipped"):
        Predictor.from_checkpoint(path, "cpu", shipped_only=True)

    # The same file in another place is somebody else's, and so is a link to it, whose neighbours it would import.
    for place, put in (("copy", shutil.copy), ("link", os.symlink)):
        forget("theirs")
        (tmp_path / place).mkdir()
        put(module, tmp_path / place / "theirs.py")
        with pytest.raises(UserError, match="never named"):
            Predictor.from_checkpoint(changed_checkpoint(trained, tmp_path, naming("theirs:Net", tmp_path / place)))


def test_another_users_store_imports_nothing_until_it_is_trusted(tmp_path, monkeypatch):
    class Mine(Synthetic):
        def read(self, item):
            return replace(super().read(item), spec=self.data_ver)

    monkeypatch.chdir(tmp_path)
    write_marking_module(tmp_path / "theirs.py", tmp_path / "marker")
    write_store(Mine(2, "val", replace(AV1, metrics=(*AV1.metrics, "theirs:Metric"))), tmp_path / "val")
    forget("theirs")
    flags = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path]
    assert evaluate(tmp_path / "own", *flags)["theirs"] == 1  # whoever wrote the store has named its metrics

    (tmp_path / "marker").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for source in (flags, [*flags[2:], "--predictions", tmp_path / "own" / "predictions.parquet"]):
        forget("theirs")
        with pytest.raises(UserError, match="theirs:Metric would run .*theirs.py"):
            evaluate(tmp_path, *source)
        assert not (tmp_path / "marker").exists()
        assert evaluate(tmp_path, *source, "--trust_code")["theirs"] == 1
        (tmp_path / "marker").unlink()


def test_shipped_configs_and_data_sets_name_only_shipped_modules():
    names = [name for path in ROOT.glob("config/*_cfg.py") for name in Config.shipped(path.stem).class_names()]
    names += [*MOVED_CLASSES.values(), *(name for spec in SPECS.values() for name in spec.class_names)]
    assert {name.partition(":")[0] for name in names} == trust.SHIPPED_MODULES - {"evaluation.evaluator"}
