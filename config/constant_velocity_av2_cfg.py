from config.base import Av2
from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(Av2, ConstantVelocityAv1):
    """Constant velocity, on Argoverse 2."""
