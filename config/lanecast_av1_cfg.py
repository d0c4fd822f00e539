from config.lanecast import LanecastAv1


class AdvCfg(LanecastAv1):
    """The small Lanecast model, with a recipe for 2% of Argoverse 1."""

    net = LanecastAv1.net | {"temperature": 1.5}  # 100 epochs on so few scenes leave it too sure of itself
