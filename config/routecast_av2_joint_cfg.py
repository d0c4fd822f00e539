from config.routecast import RoutecastAv2, joint_loss, joint_net
from data.spec import AV2


class AdvCfg(RoutecastAv2):
    """The joint form of the small Routecast model, for Argoverse 2."""

    dataset = RoutecastAv2.dataset | {"resting_prob": 0.3}  # a scene's error counts the parked cars too
    net = joint_net(RoutecastAv2.net, AV2)
    loss = joint_loss(RoutecastAv2.loss)
    recipe = RoutecastAv2.recipe | {"train_epoches": 12}
