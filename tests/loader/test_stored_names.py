"""A checkpoint, a manifest or a prediction file may come from anyone. These only try to touch a marker file."""

import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
import torch

import train
from loader import Predictor
from loader.config import CLASS_KEYS
from tests.support import evaluate, read_json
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
    if section in ("dataset", "net"):
        with pytest.raises(UserError, match=f"{section}.{CLASS_KEYS[section]} is"):
            evaluate(marker.parent, "--model_path", path, "--features_dir", features / "av1")
    else:  # scoring can do without these two
        assert evaluate(marker.parent, "--model_path", path, "--features_dir", features / "av1")["scenes"] == 7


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
    expected = evaluate(marker.parent, "--model_path", trained["av1"], *flags)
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


def test_a_users_file_is_named_as_it_runs_and_shipped_only_never_runs_it(trained, features, tmp_path, capsys):
    marker = tmp_path / "marker"
    (tmp_path / "theirs.py").write_text(
        f"from models.routecast.network import Routecast\nopen({str(marker)!r}, 'w').close()\nclass Net(Routecast): ..."
    )

    def change(checkpoint):
        checkpoint["config_folder"] = str(tmp_path)
        checkpoint["config"]["net"]["network"] = "theirs:Net"

    path = changed_checkpoint(trained, tmp_path, change)
    for use in (
        lambda: Predictor.from_checkpoint(path, "cpu", shipped_only=True),
        lambda: train_from(path, features, "--shipped_only"),
        lambda: evaluate(tmp_path, "--model_path", path, "--features_dir", features / "av1", "--shipped_only"),
    ):
        with pytest.raises(UserError, match="names theirs:Net, and only the classes shipped"):
            use()
    assert not marker.exists()
    assert type(Predictor.from_checkpoint(trained["av1"], "cpu", shipped_only=True).net).__name__ == "Routecast"
    assert type(Predictor.from_checkpoint(path, "cpu").net).__name__ == "Net"
    assert marker.exists() and f"running {tmp_path / 'theirs.py'}" in capsys.readouterr().err
