from config.routecast import RoutecastEthUcy
from models.flow import FlowSettings


class AdvCfg(RoutecastEthUcy):
    """Flow matching on the encoder of the small Routecast, for a fold of ETH/UCY."""

    net = FlowSettings.defaults() | RoutecastEthUcy.net | {"network": "models.flow:Flow", "noise_scale": 1.15}
    loss = {"loss_fn": "models.flow:FlowLoss"}
