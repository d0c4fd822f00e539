import importlib
from argparse import Namespace
from copy import deepcopy
from dataclasses import replace

import pytest

from loader import Loader
from loader.config import SECTIONS, Config, check_config
from tests.support import ROOT
from utils.classes import MOVED_CLASSES, current_name
from utils.errors import UserError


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


def test_a_key_that_nothing_reads_is_named_unless_a_users_class_may_read_it(tmp_path, capsys):
    (tmp_path / "typos.py").write_text("""
from config.routecast import RoutecastAv1
from data.dataset import SceneDataset
from models.routecast.network import Routecast

class Net(Routecast): ...
class Plain(SceneDataset):
    def __init__(self, dir, zoom, **usual): ...

class AdvCfg(RoutecastAv1):
    dataset = RoutecastAv1.dataset | {"mirror_prb": 0.5}
    net = RoutecastAv1.net | {"network": "typos:Net", "mine": 1}
    opt = RoutecastAv1.opt | {"betas": (0.9, 0.95)}
    recipe = {"train_epochs": 3}
""")
    check(tmp_path / "typos.py")
    warnings = capsys.readouterr().out.splitlines()
    assert len(warnings) == 3 and "dataset.mirror_prb. Did you mean mirror_prob?" in warnings[0]
    assert "opt.betas" in warnings[1] and "Did you mean train_epoches?" in warnings[2]
    check(tmp_path / "typos.py", "dataset.dataset=typos:Plain")
    output = capsys.readouterr().out
    assert "dataset.mirror_prob does not reach typos:Plain" in output and "dataset.zoom" not in output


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
