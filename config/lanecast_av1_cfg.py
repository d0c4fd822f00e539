from config.base import LanecastAv1


class AdvCfg(LanecastAv1):
    """The small Lanecast model, with a recipe for 2% of Argoverse 1."""
