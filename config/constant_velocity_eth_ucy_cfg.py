from config.base import EthUcy
from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(EthUcy, ConstantVelocityAv1):
    """The last step repeated, on ETH/UCY."""

    net = ConstantVelocityAv1.net | {"window": 1}
