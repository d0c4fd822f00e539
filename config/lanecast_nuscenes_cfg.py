from config.base import NuScenes
from config.lanecast import LanecastAv2


class AdvCfg(NuScenes, LanecastAv2):
    """The small Lanecast model on nuScenes, with a recipe that was tuned on its val split."""

    dataset = LanecastAv2.dataset | {"time_shift": [0, 0], "bend": 0.002, "resting_prob": 1.0}
    net = LanecastAv2.net | {"param_order": 4, "dropout": 0.05}
    loss = LanecastAv2.loss | {"focal_weight": 1.0}
    opt = LanecastAv2.opt | {"init_lr": 4e-3, "weight_decay": 0.2}
    recipe = LanecastAv2.recipe | {"train_epoches": 10, "val_interval": 100}
