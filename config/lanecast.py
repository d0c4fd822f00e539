"""What the Lanecast model's configs share: its two sizes, each with a recipe."""

from config.base import Av2, Base
from models.lanecast import LanecastLossSettings, LanecastSettings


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
    net = {"network": "models.lanecast:Lanecast"} | LanecastSettings.defaults()
    loss = {"loss_fn": "models.lanecast:LanecastLoss"} | LanecastLossSettings.defaults()
    opt = Base.opt | {
        "opt": "muon",
        "init_lr": 8e-3,
        "weight_decay": 0.05,
        "grad_clip": 5.0,
        "scheduler": "cosine_warmup",
        "per_step": "auto",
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
    recipe |= {"least_scenes_a_gpu": 128}
