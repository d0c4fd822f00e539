from config.base import Waymo
from config.routecast import WAYMO_DATASET, WAYMO_LOSS, WAYMO_NET, RoutecastLarge


class AdvCfg(Waymo, RoutecastLarge):
    """The large Routecast model, with a recipe for all of Waymo Open Motion. Not yet run there."""

    dataset = RoutecastLarge.dataset | WAYMO_DATASET
    net = RoutecastLarge.net | WAYMO_NET | {"param_order": 7}
    loss = RoutecastLarge.loss | WAYMO_LOSS
