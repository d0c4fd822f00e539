from config.routecast import RoutecastAv2


class AdvCfg(RoutecastAv2):
    """The small Routecast model, with a recipe for 2% of Argoverse 2."""
