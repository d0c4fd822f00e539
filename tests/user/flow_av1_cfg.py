from config.routecast import RoutecastAv1
from models.flow import FlowSettings


class AdvCfg(RoutecastAv1):
    net = FlowSettings.defaults() | RoutecastAv1.net | {"network": "models.flow:Flow"}
    loss = {"loss_fn": "models.flow:FlowLoss"}
