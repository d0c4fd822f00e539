"""What the configs of the constant-velocity baseline share."""

from config.base import Base
from models.constant_velocity import ConstantVelocitySettings


class ConstantVelocityAv1(Base):
    net = {"network": "models.constant_velocity:ConstantVelocity"} | ConstantVelocitySettings.defaults()
    loss = {"loss_fn": "models.constant_velocity:DistanceLoss"}
