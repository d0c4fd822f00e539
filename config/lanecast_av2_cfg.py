from config.lanecast import LanecastAv2


class AdvCfg(LanecastAv2):
    """The small Lanecast model, with a recipe for 2% of Argoverse 2."""
