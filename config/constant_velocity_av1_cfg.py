from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(ConstantVelocityAv1):
    """Constant velocity, on Argoverse 1."""
