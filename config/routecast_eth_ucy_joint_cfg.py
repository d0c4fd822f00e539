from config.routecast import RoutecastEthUcy, joint_loss, joint_net
from data.spec import ETH_UCY


class AdvCfg(RoutecastEthUcy):
    """The joint form of the small Routecast model, for any fold of ETH/UCY."""

    dataset = RoutecastEthUcy.dataset | {"targets_a_scene": 5}
    net = joint_net(RoutecastEthUcy.net, ETH_UCY)
    loss = joint_loss(RoutecastEthUcy.loss) | {"world_coef": 10.0}
