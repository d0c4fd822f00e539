from config.base import EthUcy
from config.lanecast import LanecastAv1


class AdvCfg(EthUcy, LanecastAv1):
    """The small Lanecast model, for one fold of ETH/UCY. There is no map, and the focal person is no special one."""

    dataset = LanecastAv1.dataset | {"time_shift": [0, 0], "resting_prob": 1.0, "zoom": 0.25, "bend": 0.0}
    net = LanecastAv1.net | {"n_lanes": 1, "d_embed": 64, "n_refine": 1, "lenses": []}
    loss = LanecastAv1.loss | {"focal_weight": 1.0, "cls_coef": 0.1}
    recipe = LanecastAv1.recipe | {"train_epoches": 10, "scenes_a_step": 16, "val_interval": 5}
