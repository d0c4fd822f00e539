import json
import time
from argparse import Namespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
from loader import Loader
from tests.support import TINY, USER, evaluate, finish, free_port, loader_for, read_json, start
from utils.distributed import Ranks
from utils.errors import UserError

OWN = ["--adv_cfg_path", USER / "own_cfg.py", "--features_dir", "nowhere", "--no_pbar"]


def run(folder, *flags, device="cpu"):
    train.main([*map(str, flags), "--output_dir", str(folder), "--device", device, "--no_pbar"])
    return torch.load(folder / "last.tar", weights_only=True, map_location="cpu")


def shipped(model, features, *settings):
    return [
        "--adv_cfg_path",
        f"config.{model}_av1_cfg",
        "--features_dir",
        features / "av1",
        "--set",
        *TINY[model],
        *settings,
    ]


def test_the_run_folder(trained):
    folder = trained["av2"].parent
    assert {"last.tar", "best.tar", "train.log"} <= {path.name for path in folder.iterdir()}
    assert {"config", "command", "versions", "commit", "data"} <= read_json(folder / "config.json").keys()
    (row,) = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert row["epoch"] == 6 and row["minfde_k"] > 0
    tags = EventAccumulator(str(folder)).Reload().Tags()
    wanted = ("loss", "lr", "grad_norm", "scenes_per_s", "data_wait_share", "peak_memory_mb")
    assert {*(f"train/{name}" for name in wanted), "val/brier_fde_k"} <= set(tags["scalars"]) and tags["images"]


def test_validation_and_eval_agree(trained, features, tmp_path):
    logged = read_json(trained["av2"].with_name("metrics.jsonl"))
    metrics = evaluate(tmp_path, "--model_path", trained["av2"], "--features_dir", features / "av2")
    assert metrics["brier_fde_k"] == pytest.approx(logged["brier_fde_k"], abs=1e-4)


@pytest.mark.slow
def test_two_nodes_match_one_process_with_batch_norm_and_only_rank_0_writes(tmp_path):
    flags, port = [*OWN, "--train_epochs", 2, "--set", "net.dropout=0"], free_port()
    nodes = [
        start(
            *("train.py", *flags, "--train_batch_size", 3, "--output_dir", tmp_path / f"node{node}"),
            launcher=("--nnodes", 2, "--node_rank", node, "--master_port", port),
        )
        for node in (0, 1)
    ]
    alone = run(tmp_path / "alone", *flags, "--train_batch_size", 6)
    assert ["epoch 2/2" in finish(node) for node in nodes] == [True, False]
    together = torch.load(tmp_path / "node0" / "last.tar")
    assert alone["state_dict"]["layers.1.running_mean"].any() and not (tmp_path / "node1").exists()
    torch.testing.assert_close(together["state_dict"], alone["state_dict"], rtol=1e-5, atol=1e-5)
    assert together["history"][-1] == pytest.approx(alone["history"][-1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("env", [{"BROKEN_SCENE": "9", "MISHAP_STEP": "99"}, {"MISHAP": "error", "MISHAP_STEP": "2"}])
def test_an_error_in_a_worker_or_on_a_rank_ends_the_run(tmp_path, env):
    job = start("tests/user/mishap.py", *OWN, "--workers", 1, "--output_dir", tmp_path, processes=2, env=env)
    output = finish(job, None)
    assert "is cursed" in output and time.time() - (tmp_path / "config.json").stat().st_mtime < 30


def test_a_users_own_classes_train_validate_and_are_scored(tmp_path):
    history = run(tmp_path / "run", *OWN, "--train_epochs", 6)["history"]
    assert history[-1]["brier_fde_k"] < history[0]["brier_fde_k"]
    metrics = evaluate(tmp_path, "--model_path", tmp_path / "run" / "last.tar", "--features_dir", "nowhere")
    assert metrics["brier_fde_k"] == pytest.approx(history[-1]["brier_fde_k"]) and metrics["scenes"] == 7


@pytest.mark.slow
def test_a_loss_that_is_not_finite_is_skipped_on_every_rank_and_named(tmp_path):
    output = finish(
        start("train.py", *OWN, "--train_epochs", 2, "--output_dir", tmp_path, processes=2, env={"NAN": "13"})
    )
    assert output.count("skipped") == 2 and "#13" in output
    checkpoint = torch.load(tmp_path / "last.tar")
    momenta = [state["momentum_buffer"] for state in checkpoint["opt_state"]["state"].values()]
    assert all(tensor.isfinite().all() for tensor in [*checkpoint["state_dict"].values(), *momenta])


def test_a_loss_that_stays_not_finite_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("NAN", " ".join(map(str, range(22))))
    with pytest.raises(UserError, match="not finite for 10 steps in a row"):
        run(tmp_path, *OWN)


def test_a_simpl_checkpoint_resumes_at_its_epoch_and_rate(features, tmp_path):
    net = loader_for("simpl").get_model()
    adam = torch.optim.Adam(net.parameters(), lr=np.sqrt(1e-8))
    sum(parameter.sum() for parameter in net.parameters()).backward()
    adam.step()
    torch.save({"epoch": 3, "state_dict": net.state_dict(), "opt_state": adam.state_dict()}, tmp_path / "theirs.tar")
    flags = [*shipped("simpl", features), "--model_path", tmp_path / "theirs.tar"]
    resumed = run(tmp_path / "resumed", *flags, "--resume", "--train_epochs", 4)
    assert (resumed["epoch"], resumed["opt_state"]["state"][0]["step"]) == (4, 1 + 7)
    (rate,) = EventAccumulator(str(tmp_path / "resumed")).Reload().Scalars("train/lr")
    assert rate.value == pytest.approx(1e-4 + 3 / 5 * 9e-4)
    fresh = run(tmp_path / "fresh", *flags, "--train_epochs", 1)
    assert (fresh["epoch"], fresh["opt_state"]["state"][0]["step"]) == (1, 7)


def test_a_dry_run_counts_a_network_too_large_to_build(trained, capsys):
    huge = ["--adv_cfg_path", "config.routecast_av1_cfg", "--dry_run", "--set", "net.d_embed=400000"]
    train.main(huge)
    assert int(capsys.readouterr().out.split()[-1].replace(",", "")) > 1e11
    with pytest.raises(UserError, match="shapes differ"):
        train.main([*huge, "--model_path", str(trained["av1"])])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "net.d_embd=8"], "Did you mean net.d_embed"),
        (["--set", "opt.init_lr=fast"], "give a number"),
        (["--rank_metric", "minfde"], "Did you mean minfde_"),
        (["--adv_cfg_path", "config.routecast_av2_cfg"], "holds av1 features"),
        (["--adv_cfg_path", "config.routecast_av1"], "Did you mean config.routecast_av1_cfg"),
        (["--features_dir", "nowhere"], "no features in nowhere"),
        (["--model_path", "nothing.tar"], "nothing.tar is not a file"),
        (["--device", "cuda:99"], "GPU 99"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(features, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train.main([*map(str, shipped("routecast", features)), "--output_dir", str(tmp_path / "run"), *flags])
    assert not (tmp_path / "run").exists()


def test_a_mistake_exits_with_2_and_no_traceback():
    assert (
        finish(start("train.py", "--adv_cfg_path", "missing.py"), 2) == "error: the config missing.py does not exist.\n"
    )


@pytest.mark.parametrize(
    ("device", "processes", "accumulate", "resumed", "expected"),
    [("cuda", 1, 1, {}, 256), ("cuda", 8, 1, {}, 128), ("cuda", 8, 4, {}, 32), ("cpu", 8, 1, {}, 32)]
    + [("cuda", 8, 1, {"recipe": {"scenes_a_step": 256}}, 32)],
)
def test_a_large_recipe_gives_each_gpu_enough_scenes(device, processes, accumulate, resumed, expected):
    args = Namespace(adv_cfg_path="config.routecast_av2_large_cfg", train_batch_size=None, accumulate=accumulate)
    ranks = Ranks(torch.device(device), size=processes)
    trainer = Namespace(args=args, ranks=ranks, loader=Loader(args, "cpu"), run=Namespace(saved=resumed))
    assert train.Trainer.batch_size(trainer) == expected
