from config.routecast import RoutecastAv1, joint_loss, joint_net
from data.spec import AV1


class AdvCfg(RoutecastAv1):
    """The joint form of the small Routecast model, for 2% of Argoverse 1."""

    dataset = RoutecastAv1.dataset | {"resting_prob": 0.3}  # a scene's error counts the parked cars too
    net = joint_net(RoutecastAv1.net, AV1)
    loss = joint_loss(RoutecastAv1.loss)
    recipe = RoutecastAv1.recipe | {"train_epoches": 12}
