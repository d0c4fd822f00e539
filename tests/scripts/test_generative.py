"""Networks that read the future while they train, that sample, or that forecast nothing."""

import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
from data.store import Store
from loader import Predictor
from tests.support import TINY, USER, evaluate, finish, history, read_json, start
from utils.errors import UserError


def flags_for(features, folder, *more, settings=()):
    flags = ["--adv_cfg_path", USER / "cvae_cfg.py", "--features_dir", features / "av1", "--output_dir", folder]
    flags += ["--train_epochs", 2, "--val_interval", 1, "--train_batch_size", 4, "--workers", 0, "--device", "cpu"]
    return [str(flag) for flag in [*flags, "--no_pbar", *more, "--set", *TINY["routecast"], *settings]]


@pytest.fixture(scope="module")
def cvae(features, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cvae")
    train.main(flags_for(features, folder, "--rank_metric", "recon"))
    return folder


def test_a_loss_reads_the_progress_and_logs_terms_outside_its_sum(cvae):
    for row, beta in zip(history(cvae), (0.5, 1.0), strict=True):
        assert row["beta"] == beta and row["annealed"] == pytest.approx(beta * row["kl"]) and row["kl"] > 0
        assert row["loss"] == pytest.approx(row["recon"] + row["annealed"])
    board = EventAccumulator(str(cvae)).Reload()
    last = {name: board.Scalars(f"train/{name}")[-1].value for name in ("loss", "recon", "annealed", "beta")}
    assert last["loss"] == pytest.approx(last["recon"] + last["annealed"]) and 0.5 < last["beta"] < 1
    assert {"val/kl", "val/scene_0"} <= set(board.Tags()["images"])


def test_no_forecast_comes_from_a_pass_with_the_future(cvae, features, tmp_path):
    checkpoint = torch.load(cvae / "last.tar", weights_only=True)
    checkpoint["state_dict"]["posterior.weight"].fill_(torch.nan)
    torch.save(checkpoint, tmp_path / "blind.tar")
    flags = ["--features_dir", features / "av1", "--model_path"]
    ours, blind = (evaluate(tmp_path / "out", *flags, path) for path in (cvae / "last.tar", tmp_path / "blind.tar"))
    assert ours == blind and ours["minfde_k"] == pytest.approx(history(cvae)[-1]["minfde_k"], rel=0.2)
    assert Predictor.from_checkpoint(tmp_path / "blind.tar", "cpu")(Store(features / "av1" / "val")[0]).is_finite


def test_draws_are_repeated_and_their_spread_reported(cvae, features, tmp_path, capsys):
    flags = ["--features_dir", features / "av1", "--model_path", cvae / "last.tar"]
    once, twice = evaluate(tmp_path / "1", *flags), evaluate(tmp_path / "2", *flags, "--draws", 2)
    report = read_json(tmp_path / "2" / "report.json")
    spread = report["draws"]["metrics"]["minfde_k"]
    assert once == twice and not report["compared"] and "over 2 draws" in capsys.readouterr().out
    assert spread["std"] == pytest.approx(np.sqrt(2) * abs(spread["mean"] - once["minfde_k"])) and spread["std"] > 0
    evaluate(tmp_path / "3", *flags, "--draws", 2, "--val_batch_size", 1)
    assert read_json(tmp_path / "3" / "report.json")["draws"] == report["draws"]


def test_a_run_without_forecasts_is_ranked_by_any_term_and_can_be_fine_tuned(features, tmp_path):
    settings = ["net.network=cvae:NoForecasts"]
    with pytest.raises(UserError, match="reconn is not among.*Did you mean recon"):
        train.main(flags_for(features, tmp_path / "typo", "--rank_metric", "reconn", settings=settings))
    assert not (tmp_path / "typo").exists()
    train.main(flags_for(features, tmp_path / "run", settings=settings))
    rows, best = history(tmp_path / "run"), tmp_path / "run" / "best.tar"
    assert rows[0].keys() == {"epoch", "step", "loss", "recon", "annealed", "kl", "beta"}
    assert torch.load(best, weights_only=True)["step"] == min(rows, key=lambda row: row["loss"])["step"]
    scores = evaluate(
        tmp_path / "out", "--features_dir", features / "av1", "--model_path", tmp_path / "run" / "last.tar"
    )
    assert scores["recon"] == pytest.approx(rows[-1]["recon"])
    with pytest.raises(UserError, match="forecasts nothing"):
        Predictor.from_checkpoint(best, "cpu")


@pytest.mark.slow
def test_on_two_processes_an_annealed_run_resumes_bit_for_bit(features, tmp_path):
    flags = {name: flags_for(features, tmp_path / name, "--resume", "--train_batch_size", 2) for name in "ab"}
    finish(start("train.py", *flags["a"], processes=2))
    stopped = start(
        "tests/user/mishap.py", *flags["b"], processes=2, env={"MISHAP": signal.SIGTERM.name, "MISHAP_STEP": "2"}
    )
    finish(stopped, None)
    assert "resuming" in finish(start("train.py", *flags["b"], processes=2))
    ours, theirs = (torch.load(tmp_path / name / "last.tar", weights_only=True) for name in "ab")
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert history(tmp_path / "a") == history(tmp_path / "b")
