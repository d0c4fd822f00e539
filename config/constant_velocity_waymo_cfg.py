from config.base import Waymo
from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(Waymo, ConstantVelocityAv1):
    """Constant velocity, on Waymo Open Motion."""
