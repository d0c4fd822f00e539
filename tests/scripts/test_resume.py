"""Real processes, really killed."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import train
from tests.support import TINY, USER, finish, free_port, needs_cuda, start
from utils.errors import UserError

MISHAP = "tests/user/mishap.py"


def flags_for(features, folder, *more):
    recipe = "--adv_cfg_path config.routecast_av1_cfg --train_epochs 3 --train_batch_size 2 --val_interval 2 --data_aug"
    recipe += " --val_batch_size 2"
    running = "--workers 1 --save_every 3 --no_pbar --device cpu --set net.dropout=0.1 opt.ema_decay=0.9"
    places = ["--features_dir", features / "av1", "--output_dir", folder]
    return [str(flag) for flag in [*recipe.split(), *places, *running.split(), *TINY["routecast"], *more]]


def assert_same_run(folder, other):
    ours, theirs = (torch.load(f / "last.tar", weights_only=True) for f in (folder, other))
    assert ours["step"] == theirs["step"] > 0
    for part in ("state_dict", "live_state_dict"):
        torch.testing.assert_close(ours.get(part, {}), theirs.get(part, {}), rtol=0, atol=0)
    assert (folder / "metrics.jsonl").read_text() == (other / "metrics.jsonl").read_text() != ""


@pytest.fixture(scope="module")
def undisturbed(features, tmp_path_factory):
    folders = {processes: tmp_path_factory.mktemp("undisturbed") for processes in (1, 2)}
    for job in [start("train.py", *flags_for(features, f), processes=n) for n, f in folders.items()]:
        finish(job)
    return folders


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_stopped_and_then_killed_ends_bit_identical(features, undisturbed, tmp_path, processes):
    flags = flags_for(features, tmp_path, "--resume")
    for mishap, step, saved in (("SIGTERM", 3, 4), ("SIGKILL", 10, 9)):
        job = start(MISHAP, *flags, processes=processes, env={"MISHAP": mishap, "MISHAP_STEP": str(step)})
        finish(job, 128 + signal.SIGTERM if (mishap, processes) == ("SIGTERM", 1) else None)
        checkpoint = torch.load(tmp_path / "last.tar", weights_only=True)
        assert checkpoint["step"] == saved and checkpoint["stretches"]
    assert "bit-exact" not in finish(start("train.py", *flags, processes=processes))
    assert_same_run(tmp_path, undisturbed[processes])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_cuda)]
)
def test_a_deterministic_run_stays_so_and_ends_bit_identical(features, tmp_path, device):
    whole, stopped = (flags_for(features, tmp_path / name, "--device", device, "--resume") for name in "ab")
    finish(start("train.py", *whole, "--deterministic"))
    finish(start(MISHAP, *stopped, "--deterministic", env={"MISHAP": "SIGKILL", "MISHAP_STEP": "10"}), None)
    with pytest.raises(UserError, match="--deterministic run takes no --compile"):
        train.main([*stopped, "--compile"])
    assert "bit-exact" not in finish(start("train.py", *stopped))
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_two_launchers_restart_after_a_failure_on_either_node_and_end_bit_identical(features, undisturbed, tmp_path):
    """With the flags of the manual's SLURM script."""
    meeting = f"--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{free_port()} --rdzv_id job --local_addr 127.0.0.1"
    launcher = ["--nnodes", 2, "--max-restarts", 3, *meeting.split()]
    flags = flags_for(features, tmp_path / "run", "--resume")
    nodes = [
        start("tests/user/two_nodes.py", *flags, launcher=launcher, env={"MARKS": str(tmp_path)}) for _ in range(2)
    ]
    with ThreadPoolExecutor() as pool:  # a node whose output nobody reads would stall
        output = "".join(pool.map(finish, nodes))
    assert len(list(tmp_path.glob("failed-*"))) == output.count("resuming") == 4
    assert_same_run(tmp_path / "run", undisturbed[2])


@pytest.mark.slow
def test_a_rank_that_dies_is_restarted_and_the_run_ends_bit_identical(features, undisturbed, tmp_path):
    env = {"MISHAP": "SIGKILL", "MISHAP_STEP": "11"}
    job = start(MISHAP, *flags_for(features, tmp_path), processes=2, launcher=("--max-restarts", 1), env=env)
    assert "resuming" in finish(job)
    assert_same_run(tmp_path, undisturbed[2])


@pytest.mark.slow
def test_three_processes_resume_exactly_and_then_one_says_that_it_cannot(features, tmp_path, capsys):
    small = ("--workers", 0, "--train_epochs", 1)
    finish(start("train.py", *flags_for(features, tmp_path / "whole", *small), processes=3))
    flags = flags_for(features, tmp_path / "cut", "--resume", *small)
    finish(start(MISHAP, *flags, processes=3, env={"MISHAP": "SIGUSR1", "MISHAP_STEP": "1"}), None)
    halfway = (tmp_path / "cut" / "last.tar").read_bytes()
    finish(start("train.py", *flags, processes=3))
    assert_same_run(tmp_path / "cut", tmp_path / "whole")

    (tmp_path / "cut" / "last.tar").write_bytes(halfway)
    train.main(flags)
    assert "processes was 3 and is 1, so the run is no longer bit-exact" in capsys.readouterr().out
    assert torch.load(tmp_path / "cut" / "last.tar")["step"] > torch.load(tmp_path / "whole" / "last.tar")["step"]


@pytest.mark.slow
def test_a_users_own_classes_resume_exactly_after_ctrl_c_with_any_workers(tmp_path):
    flags = ["--adv_cfg_path", USER / "own_cfg.py", "--features_dir", tmp_path, "--train_epochs", 2]
    flags += ["--data_aug", "--resume"]
    whole = start("train.py", *flags, "--output_dir", tmp_path / "whole", "--workers", 2)
    env = {"MISHAP": "SIGINT", "MISHAP_STEP": "7"}
    finish(start(MISHAP, *flags, "--output_dir", tmp_path / "cut", env=env), 128 + signal.SIGINT)
    finish(start("train.py", *flags, "--output_dir", tmp_path / "cut"))
    finish(whole)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--set", "opt.init_lr=0.5"], r"opt.init_lr was .* and is 0.5"),
        (["--train_on_val"], "the data: val was None and is 7 scenes"),
    ],
)
def test_resuming_another_experiment_names_the_difference(features, undisturbed, change, message):
    before = (undisturbed[1] / "config.json").read_bytes()
    with pytest.raises(UserError, match=message):
        train.main(flags_for(features, undisturbed[1], "--resume", *change))
    assert (undisturbed[1] / "config.json").read_bytes() == before


def test_a_new_run_never_overwrites_an_old_one(features, undisturbed):
    with pytest.raises(UserError, match="already holds a run"):
        train.main(flags_for(features, undisturbed[1]))
    with pytest.raises(UserError, match="holds another run"):
        train.main(flags_for(features, undisturbed[1], "--resume", "--model_path", undisturbed[2] / "last.tar"))
