import shutil
from argparse import Namespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.evaluator import TrajPredictionEvaluator
from loader import Loader
from loader.batches import Progress, Sampler
from loader.config import Config
from tests.support import ROOT
from utils.classes import resolve_class


def test_four_arguments_build_everything(features, capsys):
    args = Namespace(adv_cfg_path="config.simpl_av1_cfg", features_dir=f"{features}/av1/", mode="train", data_aug=True)
    loader = Loader(args, "cpu")
    (train_set, val_set), net, loss_fn, optimizer, evaluator = loader.load()
    assert "1,821,773" in capsys.readouterr().out and loader.network_name() == "Simpl"
    assert train_set.aug and not val_set.aug
    data = train_set.collate_fn([train_set[0], train_set[1]])
    out = net(net.pre_process(data))
    loss_fn(out, data)["loss"].backward()
    assert optimizer.step() == 1e-4 and evaluator.evaluate(net.post_process(out), data)["minfde_k"] > 0


def test_mode_val_needs_no_train_split(features, tmp_path):
    shutil.copytree(features / "av1" / "val", tmp_path / "val")
    args = Namespace(adv_cfg_path="config.simpl_av1_cfg", features_dir=str(tmp_path), mode="val", data_aug=False)
    train_set, val_set = Loader(args, "cpu").get_dataset()
    assert train_set is None and len(val_set) == 7


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*_cfg.py")), ids=lambda path: path.stem)
def test_every_section_of_a_shipped_config_has_the_shared_keys(path):
    config = Config.load(f"config.{path.stem}").overridden(["net.g_num_modes=3"])
    steps = {"av2": 60, "waymo": 80, "eth_ucy": 12, "sdd": 12, "nuscenes": 12}
    steps = next((count for name, count in steps.items() if name in path.stem), 30)
    assert all((section["g_num_modes"], section["g_pred_len"]) == (3, steps) for section in config.sections.values())


def test_a_users_folders_may_share_our_names(tmp_path, monkeypatch):
    (tmp_path / "utils").mkdir()
    (tmp_path / "utils" / "evaluator.py").write_text("class Mine:\n    theirs = True\n")
    monkeypatch.chdir(tmp_path)
    assert resolve_class("utils.evaluator:Mine").theirs
    assert resolve_class("utils.evaluator:TrajPredictionEvaluator") is TrajPredictionEvaluator


def real_scenes(sampler, progress):
    shares = sampler.rank_batches(progress, progress.epoch + 1)
    return [
        [i for part, weight in zip(s.micro_batches, s.weights, strict=True) if weight for i in part] for s in shares
    ]


@given(st.integers(1, 90), st.integers(1, 5), st.integers(1, 3), st.integers(1, 4))
def test_ranks_take_equal_steps_that_add_up_to_one_processes(scenes, batch, accumulate, ranks):
    sizes, progress = np.random.default_rng(0).integers(10, 300, scenes), Progress(epoch=2)
    parts = [real_scenes(Sampler(sizes, 7, batch, accumulate, rank, ranks), progress) for rank in range(ranks)]
    whole = real_scenes(Sampler(sizes, 7, batch * accumulate * ranks), progress)
    assert [sorted(sum(step, [])) for step in zip(*parts, strict=True)] == [sorted(step) for step in whole]
    assert sorted(sum(whole, [])) == list(range(scenes))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_an_epoch_resumed_with_other_batch_sizes_still_uses_each_scene_once(batches):
    progress, seen = Progress(), []
    for batch in batches:
        sampler = Sampler(np.arange(150), 0, batch)
        seen += sampler.steps(progress)[0].tolist()
        progress = progress.after_step(batch)
    assert sorted(seen + sum(real_scenes(sampler, progress), [])) == list(range(150))


def test_batches_hold_similar_scenes_and_ranks_similar_loads():
    sizes = np.random.default_rng(0).integers(10, 300, 640)
    left, right = (sizes[real_scenes(Sampler(sizes, 0, 4, 1, rank, 2), Progress())] for rank in (0, 1))
    assert left.std(1).mean() < sizes.std() / 4 and np.abs(left.sum(1) / right.sum(1) - 1).mean() < 0.03
    assert real_scenes(Sampler(sizes, 0, 4), Progress(0)) != real_scenes(Sampler(sizes, 0, 4), Progress(1))
