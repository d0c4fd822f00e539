import importlib
import sys
from argparse import Namespace
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from loader import Loader
from loader.config import SECTIONS, Config, check_config
from tests.support import ROOT
from utils.classes import MOVED_CLASSES, current_name
from utils.errors import UserError
from utils.optimizer import Optimizer, RunPlan


def check(name, *settings):
    Loader(Namespace(adv_cfg_path=name, set=settings), "cpu").check_config()


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*_cfg.py")), ids=lambda path: path.stem)
def test_a_shipped_config_is_sound_and_each_of_its_keys_is_checked(path, capsys):
    check(f"config.{path.stem}")
    assert not capsys.readouterr().out
    config = Config.load(f"config.{path.stem}")
    for section in (section for section in SECTIONS if config.settings_type(section)):
        for key in config.settings_type(section).defaults():
            spoilt = replace(config, sections=config.sections | {section: config[section] | {key: {"a": 1}}})
            with pytest.raises(UserError, match=f"{section}.{key} is"):
                check_config(spoilt, [section])


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [
        ("lanecast", "net.d_embed=64.0", "net.d_embed is 64.0. Expected `int`"),
        ("lanecast", "net.n_lanes=none", "net.n_lanes is None"),
        ("lanecast", "net.lenses=[[1,0]]", "No factor may be 0"),
        ("lanecast", "net.g_step_s=0", "net.g_step_s is 0"),
        ("lanecast", "opt.grad_clip=-1", "opt.grad_clip is -1"),
        ("lanecast", "opt.T_max=ten", "opt.T_max is 'ten'"),
        ("lanecast", "dataset.time_shift=[5]", r"dataset.time_shift is \[5\]"),
        ("lanecast", "dataset.time_shift=[5,1]", "lower end first"),
        ("lanecast", "dataset.mirror_prob=2", "dataset.mirror_prob is 2"),
        ("lanecast", "loss.cls_coef=-1", "loss.cls_coef is -1"),
        ("simpl", "net.param_out=bezir", "Did you mean bezier"),
        ("simpl", "net.n_scene_head=7", "multiple of net.n_scene_head"),
    ],
)
def test_a_wrong_value_is_refused_by_name(model, setting, message):
    with pytest.raises(UserError, match=message):
        check(f"config.{model}_av1_cfg", setting)


def config_with(folder, *lines):
    head = """
from config.routecast import RoutecastAv1 as Base
from data.dataset import SceneDataset
from models.routecast.network import Routecast

class Net(Routecast): ...
class Plain(SceneDataset):
    def __init__(self, dir, mode, obs_len, pred_len, verbose, aug=False):
        super().__init__(dir, mode, obs_len, pred_len, verbose, aug, bend=0.5)

class AdvCfg(Base):
"""
    (folder / "mine.py").write_text(head + "".join(f"    {line}\n" for line in lines))
    return folder / "mine.py"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("opt = Base.opt | {'init_lrr': 0.1}", "opt.init_lrr. Did you mean init_lr"),
        ("opt = Base.opt | {'lr': 0.1}", "opt.lr. Did you mean init_lr"),
        ("opt = Base.opt | {'betas': (0.9, 0.95)}", "opt.betas. It belongs in opt.opt_args"),
        ("dataset = Base.dataset | {'mirror_prb': 0.5}", "dataset.mirror_prb. Did you mean mirror_prob"),
        ("net = Base.net | {'d_embd': 8}", "net.d_embd. Did you mean d_embed"),
        ("shared = Base.shared | {'g_num_mode': 8}", "g_num_mode. Did you mean g_num_modes"),
        ("recipe = {'train_epochs': 3}", "recipe.train_epochs. Did you mean train_epoches"),
    ],
)
def test_a_key_that_nothing_reads_is_refused_with_the_one_that_was_meant(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        check(config_with(tmp_path, line))
    with pytest.raises(UserError, match=message):
        Loader(Namespace(adv_cfg_path=tmp_path / "mine.py"), "cpu").load()


def test_but_a_users_class_may_read_any_key_and_a_checkpoint_may_hold_any(tmp_path):
    check(config_with(tmp_path, "net = Base.net | {'network': 'mine:Net', 'own': 1}"))
    typo = Config.load(config_with(tmp_path, "opt = Base.opt | {'init_lrr': 0.1}"))
    (warning,) = check_config(Config.of(typo.stored(), "old.tar"), SECTIONS)
    assert "init_lrr" in warning


def test_the_keys_of_simpls_own_config_pass():
    config = Config.load("config.simpl_av1_cfg")
    config.sections["net"]["init_weights"] = False
    config.sections["opt"]["init_lr"] = 1e-4
    assert check_config(config, SECTIONS) == ["opt.init_lr has no effect, since opt.scheduler is 'polyline'."]
    with pytest.raises(UserError, match="opt.init_lr has no effect"):
        check("config.simpl_av1_cfg", "opt.init_lr=1e-4")


def test_our_keys_reach_a_data_set_whose_constructor_does_not_name_them(features, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    config = config_with(tmp_path, "dataset = Base.dataset | {'dataset': 'mine:Plain'}")
    dataset = Loader(Namespace(adv_cfg_path=config, features_dir=features / "av1"), "cpu").get_split("train")
    assert (dataset.zoom, dataset.time_shift, dataset.bend) == (0.1, [-6, 10], 0.5)


STEP_LR = {"scheduler": "torch.optim.lr_scheduler:StepLR", "scheduler_args": {"step_size": 2}}


@pytest.mark.parametrize("per_step", [None, True])
@pytest.mark.parametrize("given_by", ["flags", "file", "checkpoint"])
def test_a_scheduler_class_counts_epochs_unless_it_is_told_otherwise(tmp_path, given_by, per_step):
    keys = ({"per_step": True} if per_step else {}) | STEP_LR
    config = Config.load(config_with(tmp_path, f"opt = Base.opt | {keys if given_by == 'file' else {}}"))
    config = Config.of(config.stored(), "last.tar") if given_by == "checkpoint" else config
    config = config.overridden([f"opt.{key}={value}" for key, value in keys.items() if given_by != "file"])
    optimizer = Optimizer(torch.nn.Linear(1, 1), config["opt"] | {"opt": "sgd"}, plan=RunPlan(4, 16))
    rates = []
    for step in range(16):
        optimizer.set_epoch(step // 4)
        rates.append(optimizer.step())
    assert rates == pytest.approx([6e-3 * 0.1 ** (step // (2 if per_step else 8)) for step in range(16)])
    assert Config.load("config.routecast_av1_cfg")["opt"]["per_step"] is True


def test_per_step_can_be_set_back_to_auto():
    config = Config.load("config.routecast_av1_cfg").overridden(["opt.per_step=false"])
    assert config.overridden(["opt.per_step=auto"])["opt"]["per_step"] is True


def test_a_default_and_an_older_class_name_are_no_difference():
    now = Config.load("config.simpl_av1_cfg")
    then = deepcopy(now.sections)
    del then["net"]["recompute"], then["net"]["g_step_s"], then["dataset"]["whole_map"]
    then["net"]["network"] = "lanecast.models.simpl.network:Simpl"
    assert not now.differences(Config(then))
    changed = Config(then).overridden(["net.recompute=true"])
    assert changed.differences(Config(then)) == ["net.recompute was False and is True"]


@pytest.mark.parametrize("stored", MOVED_CLASSES)
def test_every_stored_class_name_leads_to_its_class(stored):
    module, name = current_name(stored).split(":")
    assert getattr(importlib.import_module(module), name).__module__ == module


def test_a_users_file_keeps_its_name_though_a_class_of_ours_once_had_it(tmp_path):
    (tmp_path / "models" / "simpl").mkdir(parents=True)
    (tmp_path / "models" / "simpl" / "network.py").write_text("class Simpl: ...")
    assert current_name("models.simpl.network:Simpl", str(tmp_path)) == "models.simpl.network:Simpl"
    assert current_name("models.simpl.network:Simpl") == "models.simpl:Simpl"
