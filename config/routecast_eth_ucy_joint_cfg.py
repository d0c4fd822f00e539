from config.routecast import RoutecastEthUcy, joint_loss, joint_net
from data.spec import ETH_UCY


class AdvCfg(RoutecastEthUcy):
    """The joint form of the small Routecast model, for any fold of ETH/UCY."""

    net = joint_net(RoutecastEthUcy.net, ETH_UCY)
    loss = joint_loss(RoutecastEthUcy.loss)
