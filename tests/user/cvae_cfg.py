from config.routecast import RoutecastAv1


class AdvCfg(RoutecastAv1):
    net = RoutecastAv1.net | {"network": "cvae:Cvae"}
    loss = {"loss_fn": "cvae:CvaeLoss"}
