from config.routecast import RoutecastSdd


class AdvCfg(RoutecastSdd):
    """The small Routecast model for Stanford Drone."""
