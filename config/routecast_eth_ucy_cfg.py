from config.routecast import RoutecastEthUcy


class AdvCfg(RoutecastEthUcy):
    """The small Routecast model, for any fold of ETH/UCY."""
