from config.base import Av2
from config.lanecast import LanecastLarge


class AdvCfg(Av2, LanecastLarge):
    """The large Lanecast model, with a recipe for all of Argoverse 2. Not yet run there."""

    net = LanecastLarge.net | {"use_heading": True, "n_lanes": 95, "param_order": 7}
