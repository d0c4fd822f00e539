from config.lanecast import LanecastLarge


class AdvCfg(LanecastLarge):
    """The large Lanecast model, with a recipe for all of Argoverse 1. Not yet run there."""
