"""What the scripts offer works for every shipped model that has weights."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
from data.store.writer import write_store
from data.synthetic import synthetic_splits
from evaluation.predictions import PredictionFile
from tests.support import ONLY_DATA_SET, TINY, config_of, evaluate, finish, loader_for, needs_cuda, start
from train import Step

MODELS = [model for model in TINY if model != "constant_velocity"]
every_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Feature directories of 8 train and 2 val scenes, by model."""
    folder = tmp_path_factory.mktemp("few")
    for data_ver in ("av1", "av2"):
        for split in ("train", "val"):
            write_store(synthetic_splits(8, data_ver)[split], folder / data_ver / split)
    return {model: folder / ONLY_DATA_SET.get(model, "av1") for model in MODELS}


def flags_for(model, few, folder, *more, settings=(), device="cpu"):
    flags = ["--adv_cfg_path", config_of(model, few[model].name), "--features_dir", few[model], "--output_dir", folder]
    flags += ["--train_epochs", 1, "--train_batch_size", 2, "--data_aug", "--workers", 0, "--device", device]
    return [str(flag) for flag in [*flags, "--no_pbar", *more, "--set", *TINY[model], *settings]]


def run(model, few, folder, *more, **options):
    train.main(flags_for(model, few, folder, *more, **options))
    return torch.load(folder / "last.tar", weights_only=True, map_location="cpu")


def frozen(model, few):
    """After an epoch at a rate of zero, SGD's momentum is a weighted sum of every step's gradient."""
    keys = loader_for(model, few[model].name).config["net"]
    no_chance = [f"net.{key}=0" for key in keys if "drop" in key or "mirror" in key]
    no_chance += ["net.network=steady_flow:SteadyFlow"] * (model == "flow")
    return [*no_chance, "opt.opt=sgd", "opt.scheduler=none", "opt.init_lr=0", "opt.grad_clip=0", "opt.weight_decay=0"]


@pytest.fixture(scope="module")
def on_two_ranks(few, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    runs = [flags_for(model, few, folder / model, settings=frozen(model, few)) for model in MODELS]
    (folder / "runs.json").write_text(json.dumps(runs))
    finish(start("tests/user/many_runs.py", folder / "runs.json", processes=2))
    return folder


@pytest.fixture(scope="module")
def finished(few, tmp_path_factory):
    """A run's folder, by model. Each has dropout, if its config does, and a moving average."""
    folder = tmp_path_factory.mktemp("finished")
    for model in MODELS:
        run(model, few, folder / model, settings=["opt.ema_decay=0.9"])
    return folder


@every_model
def test_no_split_of_a_batch_changes_the_gradient(few, on_two_ranks, no_figures, tmp_path, model):
    settings = frozen(model, few)
    whole = run(model, few, tmp_path / "one", "--train_batch_size", 4, settings=settings)
    others = [torch.load(on_two_ranks / model / "last.tar")]
    if not model.startswith("emp"):  # its batch norm sees one micro-batch at a time
        others.append(run(model, few, tmp_path / "accumulated", "--accumulate", 2, settings=settings))
    momenta = [state["momentum_buffer"] for state in whole["opt_state"]["state"].values()]
    assert sum(bool(momentum.any()) for momentum in momenta) > len(momenta) / 2
    most = 1e-4 if model in ONLY_DATA_SET else 1e-5  # the published models start with far larger gradients
    for other in others:
        torch.testing.assert_close(other["opt_state"]["state"], whole["opt_state"]["state"], rtol=most, atol=most)
        assert other["history"][0]["loss"] == pytest.approx(whole["history"][0]["loss"], rel=1e-5)


@every_model
def test_a_run_that_is_cut_off_resumes_bit_for_bit(few, finished, no_figures, tmp_path, monkeypatch, model):
    take_step = Step.__call__

    def unlucky_step(self, share, batches, number):
        if number == 2:
            raise ConnectionError
        return take_step(self, share, batches, number)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Step, "__call__", unlucky_step)
        run(model, few, tmp_path, "--save_every", 2, settings=["opt.ema_decay=0.9"])
    assert torch.load(tmp_path / "last.tar")["step"] == 2
    resumed = run(model, few, tmp_path, "--resume", settings=["opt.ema_decay=0.9"])
    undisturbed = torch.load(finished / model / "last.tar")
    for part in ("state_dict", "live_state_dict"):
        torch.testing.assert_close(resumed[part], undisturbed[part], rtol=0, atol=0)
    assert resumed["history"] == undisturbed["history"]


@every_model
@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), ("cpu", "fp16"), *(pytest.param("cuda", p, marks=needs_cuda) for p in ("fp32", "bf16", "fp16"))],
)
def test_each_precision_trains(few, no_figures, tmp_path, monkeypatch, model, device, precision):
    scaler = torch.amp.GradScaler  # it would spend so short a run in finding its scale
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **options: scaler(*args, 16.0, **options))
    checkpoint = run(model, few, tmp_path, "--precision", precision, "--train_batch_size", 4, device=device)
    assert np.isfinite(checkpoint["history"][0]["loss"])
    assert any(state["exp_avg"].any() for state in checkpoint["opt_state"]["state"].values() if "exp_avg" in state)


@pytest.mark.parametrize("model", ["simpl", "lanecast"])
@pytest.mark.slow
def test_fp16_finds_its_loss_scale_from_the_default(features, no_figures, tmp_path, model):
    checkpoint = run(model, {model: features / "av1"}, tmp_path, "--precision", "fp16")
    assert np.isfinite(checkpoint["history"][0]["loss"])
    assert any(state["exp_avg"].any() for state in checkpoint["opt_state"]["state"].values() if "exp_avg" in state)


@every_model
def test_validation_draws_figures(finished, model):
    assert len(EventAccumulator(str(finished / model)).Reload().Tags()["images"]) == 2


@every_model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_attack_raises_the_error(few, finished, tmp_path, model, device):
    flags = ["--model_path", finished / model / "last.tar", "--features_dir", few[model], "--device", device]
    metrics = evaluate(tmp_path, *flags, "--attack", 0.5)
    assert metrics["attack_minfde_k"] > max(metrics["minfde_k"] + 0.1, metrics["noise_minfde_k"])


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_models_make_one_ensemble_as_their_prediction_files_do(few, finished, tmp_path, data_ver):
    models = [model for model in MODELS if few[model].name == data_ver and model != "routecast_joint"]
    flags = ["--features_dir", few[models[0]], "--agents", "scored"]
    for model in models:
        evaluate(tmp_path / model, *flags, "--model_path", finished / model / "last.tar")
    files = [tmp_path / model / "predictions.parquet" for model in models]
    of_files = evaluate(tmp_path / "files", *flags, "--predictions", *files)
    of_models = evaluate(tmp_path, *flags, "--model_path", *(finished / model / "last.tar" for model in models))
    assert len(models) > 2 and len(PredictionFile(tmp_path / "predictions.parquet").scenes) == 2
    assert of_models["minfde_k"] == pytest.approx(of_files["minfde_k"], abs=1e-3)
