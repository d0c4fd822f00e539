from config.base import ConstantVelocityAv1


class AdvCfg(ConstantVelocityAv1):
    """Constant velocity, on Argoverse 1."""
