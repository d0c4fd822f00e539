from config.routecast import RoutecastWaymo


class AdvCfg(RoutecastWaymo):
    """The small Routecast model for Waymo Open Motion, with Argoverse's recipe for 2% of the data. Not tuned there."""
