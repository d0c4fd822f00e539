from config.lanecast import LanecastAv1


class AdvCfg(LanecastAv1):
    """The small Lanecast model, for under a minute on synthetic scenes."""

    dataset = LanecastAv1.dataset | {"bend": 0.0}
    recipe = LanecastAv1.recipe | {"train_epoches": 6, "scenes_a_step": 32, "val_interval": 2}
