from config.base import NuScenes
from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(NuScenes, ConstantVelocityAv1):
    """The devkit's baseline: the latest speed, along the heading."""

    net = ConstantVelocityAv1.net | {"along_heading": True}
