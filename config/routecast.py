"""What Routecast's configs share."""

from config.base import Av2, Base, EthUcy
from models.routecast.settings import RoutecastLossSettings, RoutecastSettings


class RoutecastAv1(Base):
    """The small size, with a recipe for 2% of the data set."""

    dataset = Base.dataset | {
        "mirror_prob": 0.5,
        "time_shift": [-10, 10],
        "resting_prob": 0.1,
        "zoom": 0.1,
        "bend": 0.012,
        "thin_partial": True,
    }
    net = {"network": "models.routecast.network:Routecast"} | RoutecastSettings.defaults()
    loss = {"loss_fn": "models.routecast.loss:RoutecastLoss"} | RoutecastLossSettings.defaults()
    opt = Base.opt | {
        "opt": "muon",
        "init_lr": 6e-3,
        "weight_decay": 0.05,
        "grad_clip": 5.0,
        "scheduler": "cosine_warmup",
        "per_step": True,
        "T_warmup": 0.5,
    }
    recipe = {"train_epoches": 12, "scenes_a_step": 48, "val_batch_size": 32, "val_interval": 100, "data_aug": True}


class RoutecastEthUcy(EthUcy, RoutecastAv1):
    dataset = Base.dataset | {"mirror_prob": 0.5, "zoom": 0.25, "noise_m": 0.05, "agents": "scored"}
    net = RoutecastAv1.net | {
        "use_focal": False,
        "unit_m": 0.2,
        "n_routes": 0,
        "n_agents": 8,
        "n_components": 16,
        "d_embed": 128,
    }
    loss = RoutecastAv1.loss | {"focal_weight": 1.0}
    recipe = RoutecastAv1.recipe | {"train_epoches": 10, "scenes_a_step": 32}
