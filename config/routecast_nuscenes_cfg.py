from config.routecast import RoutecastNuScenes


class AdvCfg(RoutecastNuScenes):
    """The small Routecast model for nuScenes, from three earlier points and the present."""
