from config.routecast import RoutecastLarge


class AdvCfg(RoutecastLarge):
    """The large Routecast model, with a recipe for all of Argoverse 1. Not yet run there."""
