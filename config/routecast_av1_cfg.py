from config.routecast import RoutecastAv1


class AdvCfg(RoutecastAv1):
    """The small Routecast model, with a recipe for 2% of Argoverse 1."""
