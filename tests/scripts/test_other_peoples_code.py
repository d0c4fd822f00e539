"""A project in SIMPL's layout, run from a clone. `test_wheel.py` runs it through the installed command."""

import shutil
import sys

import pytest
import torch

import train
import utils
from evaluation.evaluator import TrajPredictionEvaluator
from tests.support import USER, evaluate, history
from utils.errors import UserError

OURS = "eval.evaluator=lanecast.utils.evaluator:TrajPredictionEvaluator"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of it, whose modules are forgotten afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(utils, "__path__", list(utils.__path__))
    yield shutil.copytree(USER / "project", tmp_path / "project")
    for name in ("parts", "parts.lines", "utils.utils", "config.mine_cfg"):
        sys.modules.pop(name, None)


def run(folder, config, *settings):
    flags = ["--adv_cfg_path", config, "--features_dir", "nowhere", "--train_epochs", 1, "--val_batch_size", 2]
    flags += ["--output_dir", folder, "--device", "cpu", "--no_pbar", *(["--set", *settings] if settings else [])]
    train.main([str(flag) for flag in flags])
    return history(folder)[-1]


def test_it_trains_from_any_folder_and_our_evaluator_agrees_with_its_own(project, tmp_path, monkeypatch):
    theirs = run(tmp_path / "afar", project / "config" / "mine_cfg.py")
    scored = evaluate(tmp_path / "scores", "--model_path", tmp_path / "afar" / "best.tar", "--features_dir", "nowhere")
    assert theirs["theirs"] == 1 and scored["brier_fde_k"] == pytest.approx(theirs["brier_fde_k"])

    monkeypatch.chdir(project)
    assert run(tmp_path / "within", "config.mine_cfg") == theirs
    (project / "utils" / "evaluator.py").unlink()
    ours = run(tmp_path / "ours", "config.mine_cfg")
    assert "theirs" not in ours and ours["brier_fde_k"] == pytest.approx(theirs["brier_fde_k"])


def test_our_evaluator_reads_its_argoverse_2_batches_too():
    batch = {"TRAJS": [{"TRAJS_POS_FUT": torch.full((3, 60, 2), metres)} for metres in (3.0, 0.0)]}
    post_out = {"traj_pred": torch.tensor([3.0, -1, 9]).expand(2, 6, 60, 3), "prob_pred": torch.ones(2, 6)}
    evaluator = TrajPredictionEvaluator({"data_ver": "av2", "g_obs_len": 50, "g_pred_len": 60})
    assert evaluator.evaluate(post_out, batch)["minfde_k"] == pytest.approx((4 + 10**0.5) / 2)


def test_a_batch_that_our_evaluator_cannot_read_stops_the_run_at_the_start(tmp_path):
    with pytest.raises(UserError, match="gives a Pair that is neither. Name an evaluator of your own"):
        run(tmp_path / "run", USER / "own_cfg.py", OURS)
    assert not (tmp_path / "run").exists()


def prepend(path, line):
    path.write_text(f"{line}\n{path.read_text()}")


def test_an_evaluator_whose_package_is_missing_stops_the_run_with_a_way_out(project, tmp_path):
    prepend(project / "utils" / "evaluator.py", "import a_package_that_is_missing")
    with pytest.raises(UserError, match=rf"line 1 of .*evaluator.py fails.*a_package_that_is_missing.*--set {OURS}"):
        run(tmp_path / "run", project / "config" / "mine_cfg.py")
    assert run(tmp_path / "run", project / "config" / "mine_cfg.py", OURS)["minfde_k"] > 0


def test_a_module_of_theirs_that_one_of_ours_hides_is_named(project, tmp_path):
    (project / "utils" / "optimizer.py").write_text("Optimizer = Lookahead = None\n")
    lines, source = project / "parts" / "lines.py", (project / "parts" / "lines.py").read_text()
    prepend(lines, "from utils.optimizer import Lookahead")
    with pytest.raises(UserError, match="Lanecast's utils.optimizer hides yours.*the `lanecast` command"):
        run(tmp_path / "run", project / "config" / "mine_cfg.py")
    lines.write_text(f"from utils.optimizer import Optimizer  # which we have too\n{source}")
    with pytest.raises(UserError, match="lines.py imports utils.optimizer, and would get Lanecast's, not yours"):
        run(tmp_path / "run", project / "config" / "mine_cfg.py")
