from config.base import Av2
from config.routecast import RoutecastLarge


class AdvCfg(Av2, RoutecastLarge):
    """The large Routecast model, with a recipe for all of Argoverse 2. Not yet run there."""

    net = RoutecastLarge.net | {"use_heading": True, "n_waypoints": 12, "n_hops": 10, "param_order": 7}
