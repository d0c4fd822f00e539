from config.routecast import RoutecastAv2
from models.flow import FlowSettings


class AdvCfg(RoutecastAv2):
    net = FlowSettings.defaults() | RoutecastAv2.net | {"network": "models.flow:Flow"}
    loss = {"loss_fn": "models.flow:FlowLoss"}
