"""Training goes on, or can start again, after things that are nobody's mistake."""

import ctypes
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

import train
from data.recordings import Recording
from loader import Predictor
from models.routecast.network import Routecast
from tests.made_up_recordings import drive
from tests.support import TINY, USER, evaluate, finish, history, needs_cuda, needs_two_gpus, read_json, start
from train import Step
from utils.errors import UserError
from utils.processes import keep_freed_memory


def flags_for(features, folder, *more):
    recipe = "--adv_cfg_path config.routecast_av1_cfg --train_epochs 2 --val_interval 1 --workers 0 --no_pbar"
    places = ["--features_dir", features / "av1", "--output_dir", folder]
    return [str(flag) for flag in [*recipe.split(), *places, *more, "--set", *TINY["routecast"]]]


def test_use_cuda_without_a_usable_gpu_is_a_warning(features, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train.main(flags_for(features, tmp_path, "--use_cuda"))
    assert capsys.readouterr().out.startswith("device: cpu\nwarning: PyTorch can use no GPU here")


def test_after_a_crash_before_the_first_checkpoint_the_same_command_starts_again(features, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Step, "__call__", lambda *_: 1 / 0)
        train.main(flags_for(features, tmp_path))
    assert (tmp_path / "config.json").exists()
    assert train.main(flags_for(features, tmp_path)) == 0 and len(history(tmp_path)) == 2


def test_a_finished_run_that_is_resumed_elsewhere_says_so_and_leaves_its_weights(trained, features, tmp_path, capsys):
    flags = flags_for(features, tmp_path, "--model_path", trained["av1"], "--resume", "--train_epochs", 6)
    for _ in range(2):
        assert train.main(flags) == 0
        assert "nothing was left to train" in capsys.readouterr().out
    torch.testing.assert_close(*(torch.load(path)["state_dict"] for path in (trained["av1"], tmp_path / "last.tar")))


@pytest.mark.slow
def test_training_needs_no_shared_memory_and_a_killed_worker_is_reported(features, tmp_path, monkeypatch, no_figures):
    def full(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    train.main(flags_for(features, tmp_path / "usual"))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    train.main(flags_for(features, tmp_path / "full", "--workers", 1))
    assert history(tmp_path / "full") == history(tmp_path / "usual")

    monkeypatch.setattr("loader.batches.pack", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match="worker was killed.*--workers 0.*--shm-size"):
        train.main(flags_for(features, tmp_path / "killed", "--workers", 1))


def test_only_scripts_tune_malloc_and_to_a_value_that_any_glibc_takes(trained, monkeypatch):
    calls = []
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda *given: calls.append(given)))
    next(Predictor.from_checkpoint(trained["av1"], "cpu").predict_along(Recording.from_dataframe(drive(), clock_hz=1)))
    assert not calls
    keep_freed_memory()
    assert sys.platform != "linux" or 2**20 < dict(calls)[-3] <= 32 * 2**20


def test_a_forecast_that_is_not_finite_is_reported_and_training_goes_on(features, tmp_path, monkeypatch):
    post_process = Routecast.post_process

    def spoilt(self, out):
        return {name: value * torch.nan if "traj" in name else value for name, value in post_process(self, out).items()}

    monkeypatch.setattr(Routecast, "post_process", spoilt)
    assert train.main(flags_for(features, tmp_path)) == 0
    assert "warning: the forecast is not finite for scenes" in (tmp_path / "train.log").read_text()
    assert train.main(flags_for(features, tmp_path, "--resume", "--train_epochs", 3)) == 0
    assert [row["minfde_k"] for row in history(tmp_path)] == [None] * 3


@pytest.mark.slow
def test_the_loss_ranks_checkpoints_though_a_rank_has_no_val_batch(tmp_path):
    flags = ["--adv_cfg_path", USER / "own_cfg.py", "--features_dir", "nowhere", "--output_dir", tmp_path]
    flags += ["--train_epochs", 1, "--rank_metric", "loss", "--val_batch_size", 7]
    finish(start("train.py", *flags, processes=2, env={"VAL_SCENES": "1"}))
    assert torch.load(tmp_path / "best.tar")["history"][0]["loss"] > 0


@needs_two_gpus
def test_two_gpus_train_over_nccl_as_one_does_and_score_the_same(features, tmp_path):
    for processes in (1, 2):
        flags = flags_for(features, tmp_path / str(processes), "--train_batch_size", 4 // processes)
        assert "device: cuda:0" in finish(start("train.py", *flags, processes=processes, gpus=True))
    assert history(tmp_path / "2")[-1]["loss"] == pytest.approx(history(tmp_path / "1")[-1]["loss"], rel=0.05)

    flags = ["--model_path", tmp_path / "2" / "last.tar", "--features_dir", features / "av1"]
    finish(start("eval.py", *flags, "--output_dir", tmp_path / "gpus", processes=2, gpus=True))
    on_gpus = read_json(tmp_path / "gpus" / "metrics.json")
    assert on_gpus["minfde_k"] == pytest.approx(evaluate(tmp_path / "cpu", *flags)["minfde_k"], abs=1e-3)


@needs_cuda
def test_one_gpu_trains_under_the_launcher_over_nccl(features, tmp_path):
    output = finish(start("train.py", *flags_for(features, tmp_path), launcher=("--nnodes", 1), gpus=True))
    assert "device: cuda:0" in output and history(tmp_path)[-1]["loss"] > 0
