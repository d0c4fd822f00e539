"""What every shipped config derives from. A config names its classes as strings, and states only what differs."""

from copy import deepcopy
from typing import Any

Section = dict[str, Any]


class Base:
    data_ver = "av1"
    shared: Section = {"g_num_modes": 6, "g_obs_len": 20, "g_pred_len": 30}
    dataset: Section = {
        "dataset": "data.dataset:SceneDataset",
        "mirror_prob": 0.3,
        "time_shift": [0, 0],
        "resting_prob": 1.0,
        "zoom": 0.0,
        "bend": 0.0,
        "thin_partial": False,
    }
    net: Section = {}
    loss: Section = {}
    opt: Section = {
        "opt": "adam",
        "init_lr": 1e-3,
        "weight_decay": 0.0,
        "momentum": 0.9,  # of sgd
        "grad_clip": None,
        "ema_decay": None,
        "lr_scale_func": "none",
        "scheduler": "none",
        "per_step": False,
        "T_max": None,  # the run's number of epochs
        "T_warmup": 1,
        "eta_min": 0.0,
        "step_size": 10,
        "gamma": 0.1,
        "milestones": [],
        "values": [],
    }
    eval: Section = {"evaluator": "utils.evaluator:TrajPredictionEvaluator", "miss_thres": 2.0}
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
    """Listed first among a config's bases, this moves it to Argoverse 2."""

    data_ver = "av2"
    shared = Base.shared | {"g_obs_len": 50, "g_pred_len": 60}


class SimplAv1(Base):
    net = {
        "network": "models.simpl.network:Simpl",
        "in_actor": 3,
        "d_actor": 128,
        "n_fpn_scale": 3,
        "norm": "GN",  # or BN
        "in_lane": 10,
        "d_lane": 128,
        "d_rpe_in": 5,
        "d_rpe": 128,
        "d_embed": 128,
        "n_scene_layer": 4,
        "n_scene_head": 8,
        "dropout": 0.1,
        "update_edge": True,
        "param_out": "bezier",
        "param_order": 5,
        "init_gain": 1.0,  # of the curve's last layer, which otherwise takes thousands of steps to reach tens of metres
        "chunk_pairs": 1024,  # on a CPU; 0 takes the whole batch at once, as a GPU does
        "recompute": False,  # trade time for memory: compute the pairs again in the backward pass
    }
    loss = {
        "loss_fn": "models.simpl.loss:SimplLoss",
        "cls_coef": 0.1,
        "reg_coef": 0.9,
        "mgn": 0.2,
        "cls_th": 2.0,
        "cls_ignore": 0.2,
        "yaw_loss": False,
    }
    opt = Base.opt | {"scheduler": "polyline", "milestones": [0, 5, 35, 40], "values": [1e-4, 1e-3, 1e-3, 1e-4]}
    recipe = {"train_epoches": 50, "train_batch_size": 4, "val_batch_size": 4, "data_aug": True}


class SimplAv2(Av2, SimplAv1):
    net = SimplAv1.net | {"in_actor": 14, "n_fpn_scale": 4, "in_lane": 16, "param_order": 7}
    loss = SimplAv1.loss | {"yaw_loss": True}


class ConstantVelocityAv1(Base):
    net = {"network": "models.constant_velocity:ConstantVelocity", "window": 5}
    loss = {"loss_fn": "models.constant_velocity:DistanceLoss"}


class LanecastAv1(Base):
    """The small size, with a recipe for 2% of the data set."""

    dataset = Base.dataset | {
        "mirror_prob": 0.5,
        "time_shift": [-5, 5],
        "resting_prob": 0.3,
        "zoom": 0.1,
        "bend": 0.012,
        "thin_partial": True,
    }
    net = {
        "network": "models.lanecast.network:Lanecast",
        "use_heading": False,
        "n_lanes": 31,
        "n_agents": 8,
        "d_hidden": 96,
        "d_token": 32,
        "d_embed": 96,
        "n_head": 4,
        "n_propose": 2,
        "n_refine": 2,
        "param_order": 5,
        "dropout": 0.0,
        "lenses": [[1, -1]],  # outside training, the focal agent is also seen so scaled; a negative factor mirrors
        "temperature": 1.0,  # softens the probabilities that it reports; the loss does not see it
    }
    loss = {
        "loss_fn": "models.lanecast.loss:LanecastLoss",
        "final_coef": 0.5,
        "early_coef": 0.5,
        "cls_coef": 1.0,
        "error_coef": 0.05,
        "focal_weight": 2.0,
    }
    opt = Base.opt | {
        "opt": "muon",
        "init_lr": 8e-3,
        "weight_decay": 0.05,
        "grad_clip": 5.0,
        "scheduler": "cosine_warmup",
        "per_step": True,
        "T_warmup": 0.5,
    }
    recipe = {"train_epoches": 100, "scenes_a_step": 64, "val_batch_size": 64, "val_interval": 20, "data_aug": True}


class LanecastAv2(Av2, LanecastAv1):
    dataset = LanecastAv1.dataset | {"bend": 0.004}  # its paths are twice as long
    net = LanecastAv1.net | {"use_heading": True, "n_lanes": 39, "lenses": [], "param_order": 7}


class LanecastLarge(LanecastAv1):
    """The large size. Its recipe is for the full data, where it has not been run yet."""

    dataset = LanecastAv1.dataset | {
        "mirror_prob": 0.3,
        "time_shift": [-2, 2],
        "zoom": 0.05,
        "bend": 0.0,
    }
    net = LanecastAv1.net | {"n_lanes": 63, "n_agents": 16, "d_hidden": 256, "d_token": 128, "d_embed": 256}
    net |= {"n_propose": 3, "n_refine": 3, "dropout": 0.05, "lenses": []}
    opt = LanecastAv1.opt | {"init_lr": 2e-3, "T_warmup": 1, "ema_decay": 0.999}
    recipe = LanecastAv1.recipe | {"train_epoches": 40, "scenes_a_step": 128, "val_interval": 2}
