"""Partial weights, frozen parameters, and optimisers and schedulers that a config names as classes."""

import json

import pytest
import torch

import train
from tests.support import TINY, USER, finish, history, start
from train import Step
from utils.errors import UserError

OWN = ["--adv_cfg_path", USER / "own_cfg.py", "--features_dir", "nowhere", "--train_epochs", 3, "--workers", 0]
ONE_CYCLE = ["opt.opt=torch.optim:RAdam", "opt.scheduler=torch.optim.lr_scheduler:OneCycleLR"]
MOVING = ["opt.opt=adamw", "opt.weight_decay=0.5", "opt.ema_decay=0.9"]  # all that could move a frozen tensor

pytestmark = pytest.mark.usefixtures("no_figures")


def words(folder, *flags):
    return [*map(str, flags), "--output_dir", str(folder), "--device", "cpu", "--no_pbar"]


def run(folder, *flags):
    train.main(words(folder, *flags))
    return torch.load(folder / "last.tar", weights_only=True)


def cut_off(folder, *flags, at_step):
    take_step = Step.__call__

    def unlucky_step(self, share, batches, number):
        if number == at_step:
            raise ConnectionError
        return take_step(self, share, batches, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Step, "__call__", unlucky_step)
        run(folder, *flags, "--save_every", 1)


def unchanged(before, after):
    return {name for name, tensor in after.items() if name in before and torch.equal(tensor, before[name])}


def test_argoverse_1_to_2_is_one_command_that_lists_the_rest_and_may_always_carry_resume(trained, features, tmp_path):
    flags = ["--adv_cfg_path", "config.routecast_av2_cfg", "--features_dir", features / "av2", "--train_epochs", 1]
    flags += ["--train_batch_size", 7, "--model_path", trained["av1"], "--set", *TINY["routecast"]]
    with pytest.raises(UserError, match=r"shapes differ in.*--partial_weights"):
        run(tmp_path / "refused", *flags)

    before = torch.load(trained["av1"])["state_dict"]
    kept = next(name for name in reversed(before) if "norm" in name)
    flags += ["--partial_weights", "--freeze", kept, "--resume"]
    whole = run(tmp_path / "whole", *flags)
    after = whole["state_dict"]
    left_out = [name for name in after if name not in before or before[name].shape != after[name].shape]
    log = (tmp_path / "whole" / "train.log").read_text()
    assert left_out and all(f"    {name}" in log for name in left_out)
    assert f"{len(after) - len(left_out)} of the network's {len(after)} tensors" in log
    assert unchanged(before, after) == {kept} and whole["step"] == 4

    cut_off(tmp_path / "cut", *flags, at_step=2)
    torch.testing.assert_close(run(tmp_path / "cut", *flags)["state_dict"], after, rtol=0, atol=0)
    assert "resuming" in (tmp_path / "cut" / "train.log").read_text()


def test_a_changed_width_needs_no_config_and_another_model_is_refused(trained, capsys):
    flags = ["--model_path", str(trained["av1"]), "--partial_weights", "--dry_run"]
    train.main([*flags, "--set", "net.d_neighbour=16"])
    assert "since the checkpoint has another shape" in capsys.readouterr().out
    with pytest.raises(UserError, match="would load nothing"):
        train.main([*flags, "--adv_cfg_path", "config.simpl_av1_cfg"])


@pytest.fixture(scope="module")
def start_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    run(folder, *OWN)
    return folder / "last.tar"


@pytest.mark.slow
def test_frozen_tensors_and_their_statistics_stay_under_decay_the_average_and_ddp(start_file, tmp_path):
    flags = [*OWN, "--model_path", start_file, "--freeze", "layers.[01].*", "--set", *MOVING]
    (tmp_path / "runs.json").write_text(json.dumps([words(tmp_path / "two", *flags)]))
    finish(start("tests/user/many_runs.py", tmp_path / "runs.json", processes=2))
    before = torch.load(start_file)["state_dict"]
    frozen = {name for name in before if not name.startswith("layers.3")}
    assert "layers.1.running_mean" in frozen
    for after in (torch.load(tmp_path / "two" / "last.tar"), run(tmp_path / "one", *flags)):
        assert unchanged(before, after["state_dict"]) == unchanged(before, after["live_state_dict"]) == frozen


def test_a_resume_keeps_what_was_frozen_and_refuses_another_choice(start_file, tmp_path):
    flags = [*OWN, "--model_path", start_file, "--freeze", "layers.0", "layers.1"]
    whole = run(tmp_path / "whole", *flags)
    cut_off(tmp_path / "cut", *flags, at_step=8)
    with pytest.raises(UserError, match="froze layers.0 layers.1, and --freeze is layers.3"):
        run(tmp_path / "cut", *OWN, "--resume", "--freeze", "layers.3")
    resumed = run(tmp_path / "cut", *OWN, "--resume")
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert (resumed["freeze"], resumed["started_from"]) == (["layers.0", "layers.1"], str(start_file))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--freeze", "layer.*"], r"--freeze is 'layer.\*', which fits no parameter of Net. Did you mean layers"),
        (["--freeze", "*"], "leaves no parameter to train"),
        (["--partial_weights"], "Name it with --model_path"),
        (["--partial_weights", "--resume"], "no run to resume"),
    ],
)
def test_a_mistake_stops_the_run_before_it_writes(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", *OWN, *flags)
    assert not (tmp_path / "run").exists()


def test_radam_and_one_cycle_killed_and_resumed_from_the_checkpoints_own_config_end_bit_identical(tmp_path):
    flags = [*OWN, "--save_every", 4, "--set", *ONE_CYCLE, "opt.param_groups=[{'pattern': '*.bias', 'lr_scale': 2}]"]
    whole = run(tmp_path / "whole", *flags)
    env = {"MISHAP": "SIGKILL", "MISHAP_STEP": "10"}
    finish(start("tests/user/mishap.py", *words(tmp_path / "cut", *flags), env=env), None)
    assert torch.load(tmp_path / "cut" / "last.tar")["step"] == 8
    resumed = run(tmp_path / "cut", *OWN[2:], "--resume")
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert history(tmp_path / "cut") == history(tmp_path / "whole")
    rates = [group["lr"] for group in whole["opt_state"]["param_groups"]]
    assert rates[1] == 2 * rates[0] < 1e-3  # the cycle, which peaks at 0.02, has ended with the run


def test_a_plateau_scheduler_reads_the_rank_metric(tmp_path):
    plateau = "opt.scheduler=torch.optim.lr_scheduler:ReduceLROnPlateau"
    state = run(tmp_path, *OWN, "--set", plateau, "opt.scheduler_args={'patience': 0, 'threshold': 0.99}")["opt_state"]
    assert state["scores"] == [row["brier_fde_k"] for row in history(tmp_path)]
    assert state["param_groups"][0]["lr"] == pytest.approx(0.02 * 0.1**2)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("subprocess:Popen", [], "which you have never named"),
        ("mine:Lion", ["--shipped_only"], "only the classes"),
    ],
)
def test_a_checkpoint_cannot_name_just_any_optimiser(trained, tmp_path, name, more, message):
    checkpoint = torch.load(trained["av1"])
    checkpoint["config"]["opt"]["opt"] = name
    torch.save(checkpoint, tmp_path / "theirs.tar")
    with pytest.raises(UserError, match=message):
        train.main(["--model_path", str(tmp_path / "theirs.tar"), "--dry_run", *more])
