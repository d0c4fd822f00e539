"""What every config shares. A config names its classes as strings, and states only what differs from its base."""

from copy import deepcopy
from typing import Any

from data.dataset import DatasetSettings
from data.shared_keys import shared_keys
from data.spec import AV1, AV2, ETH_UCY, NUSCENES, SDD, WAYMO
from evaluation.evaluator import EvalSettings
from utils.optimizer import OptSettings

Section = dict[str, Any]


class Base:
    """Each `Settings` record lists its section's keys, with their types, defaults and meanings."""

    data_ver = AV1.name
    shared: Section = shared_keys(AV1)
    dataset: Section = {"dataset": "data.dataset:SceneDataset"} | DatasetSettings.defaults()
    net: Section = {}
    loss: Section = {}
    opt: Section = OptSettings.defaults()
    eval: Section = {
        "evaluator": "utils.evaluator:TrajPredictionEvaluator",
        "miss_thres": EvalSettings.miss_thres,
        "extra_metrics": [],
    }
    recipe: Section = {}  # defaults for train.py's flags

    def get_dataset_cfg(self) -> Section:
        return deepcopy(self.shared | self.dataset)

    def get_net_cfg(self) -> Section:
        return deepcopy(self.shared | self.net)

    def get_loss_cfg(self) -> Section:
        return deepcopy(self.shared | self.loss)

    def get_opt_cfg(self) -> Section:
        return deepcopy(self.shared | self.opt)

    def get_eval_cfg(self) -> Section:
        return deepcopy(self.shared | {"data_ver": self.data_ver} | self.eval)

    def get_recipe(self) -> Section:
        return deepcopy(self.recipe)


class Av2(Base):
    """Moves a config to Argoverse 2, if it is listed first among its bases. Those below work in the same way."""

    data_ver = AV2.name
    shared = shared_keys(AV2)


class EthUcy(Base):
    """Moves a config to ETH/UCY."""

    data_ver = ETH_UCY.name
    shared = shared_keys(ETH_UCY)


class Waymo(Base):
    """Moves a config to Waymo Open Motion."""

    data_ver = WAYMO.name
    shared = shared_keys(WAYMO)


class Sdd(Base):
    """Moves a config to Stanford Drone."""

    data_ver = SDD.name
    shared = shared_keys(SDD)


class NuScenes(Base):
    """Moves a config to nuScenes. It reads three of the four earlier points, for the reason in docs/data.md."""

    data_ver = NUSCENES.name
    shared = shared_keys(NUSCENES) | {"g_obs_len": 4}
