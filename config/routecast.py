"""What Routecast's configs share."""

from config.base import Av2, Base, EthUcy, NuScenes, Sdd, Section, Waymo
from data.spec import ETH_UCY, Spec
from models.routecast.settings import JointLossSettings, JointSettings, RoutecastLossSettings, RoutecastSettings


class RoutecastAv1(Base):
    """The small size, with a recipe for 2% of the data set."""

    dataset = Base.dataset | {
        "mirror_prob": 0.0,  # the network mirrors its targets itself
        "time_shift": [-6, 10],
        "resting_prob": 0.1,
        "zoom": 0.1,
        "thin_partial": True,
    }
    net = {"network": "models.routecast.network:Routecast"} | RoutecastSettings.defaults()
    loss = {"loss_fn": "models.routecast.network:RoutecastLoss"} | RoutecastLossSettings.defaults()
    opt = Base.opt | {
        "opt": "muon",
        "init_lr": 6e-3,
        "weight_decay": 0.2,
        "grad_clip": 5.0,
        "scheduler": "cosine_warmup",
        "per_step": "auto",
        "T_warmup": 0.5,
    }
    recipe = {"train_epoches": 16, "scenes_a_step": 48, "val_batch_size": 32, "val_interval": 100, "data_aug": True}


class RoutecastAv2(Av2, RoutecastAv1):
    net = RoutecastAv1.net | {"use_heading": True, "n_waypoints": 12}


# Waymo has no focal agent, only targets. Its 8 s need longer routes, and it scores a point every half second.
WAYMO_NET = {"use_heading": True, "use_focal": False, "use_signals": True, "n_waypoints": 16, "n_hops": 14}
WAYMO_DATASET = {"time_shift": [0, 10]}  # an earlier present would leave little of its one second of history
WAYMO_LOSS = {"focal_weight": 1.0}


class RoutecastWaymo(Waymo, RoutecastAv1):
    dataset = RoutecastAv1.dataset | WAYMO_DATASET
    net = RoutecastAv1.net | WAYMO_NET
    loss = RoutecastAv1.loss | WAYMO_LOSS


class RoutecastLarge(RoutecastAv1):
    """The large size. Its recipe is for the full data, where it has not been run yet."""

    dataset = RoutecastAv1.dataset | {"time_shift": [-4, 4], "zoom": 0.05, "resting_prob": 0.3}
    net = RoutecastAv1.net | {
        "n_routes": 7,
        "n_agents": 24,
        "n_components": 6,
        "d_embed": 320,
        "d_neighbour": 128,
        "n_layer": 6,
        "dropout": 0.05,
        "input_dropout": 0.0,
    }
    opt = RoutecastAv1.opt | {"init_lr": 2e-3, "weight_decay": 0.05, "T_warmup": 1, "ema_decay": 0.999}
    recipe = RoutecastAv1.recipe | {"train_epoches": 30, "scenes_a_step": 256, "val_interval": 2}
    recipe |= {"least_scenes_a_gpu": 128}


class RoutecastEthUcy(EthUcy, RoutecastAv1):
    """There is no map, and the benchmark's K is large enough for the components themselves to be the modes."""

    dataset = Base.dataset | {
        "mirror_prob": 0.5,
        "zoom": 0.25,
        "position_noise_m": 0.05,
        "thin_partial": True,
        "targets_a_scene": 8,
    }
    net = RoutecastAv1.net | {
        "use_focal": False,
        "unit_m": 0.2,
        "n_routes": 0,
        "n_agents": 8,
        "n_components": ETH_UCY.modes,
        "components_as_modes": True,
        "temperature": 1.25,  # fitted on the val cuts
        "mirror_view": False,
        "d_embed": 128,
        "n_layer": 2,
        "dropout": 0.1,
        "input_dropout": 0.0,
    }
    loss = RoutecastAv1.loss | {"focal_weight": 1.0, "path_coef": 0.5, "best_coef": 20.0}
    opt = RoutecastAv1.opt | {"weight_decay": 0.05}
    recipe = RoutecastAv1.recipe | {"train_epoches": 14, "scenes_a_step": 32}


class RoutecastSdd(Sdd, RoutecastEthUcy):
    dataset = RoutecastEthUcy.dataset | {"zoom": 0.15, "position_noise_m": 0.0}
    recipe = RoutecastEthUcy.recipe | {"train_epoches": 20}


class RoutecastNuScenes(NuScenes, RoutecastAv1):
    """A scene is a key frame with a few targets. The next is the same half a second later, so no time is shifted."""

    dataset = RoutecastAv1.dataset | {"time_shift": [0, 0], "bend": 0.003}
    net = RoutecastAv1.net | {
        "use_heading": True,
        "use_turning": True,
        "use_focal": False,
        "n_hops": 10,
        "n_agents": 6,
        "rank_weights": [0.05, 1.0, 0.6],
        "narrowing": 0.85,
    }
    loss = RoutecastAv1.loss | {"focal_weight": 1.0, "path_coef": 4.0}
    recipe = RoutecastAv1.recipe | {"train_epoches": 8, "scenes_a_step": 64}


def joint_net(marginal: Section, spec: Spec) -> Section:
    """The joint form of a network."""
    joint = {"network": "models.routecast.joint:JointRoutecast", "clearance_m": spec.collision_m}
    return JointSettings.defaults() | marginal | joint


def joint_loss(marginal: Section) -> Section:
    return JointLossSettings.defaults() | marginal | {"loss_fn": "models.routecast.joint:JointLoss"}
