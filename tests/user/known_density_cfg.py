from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(ConstantVelocityAv1):
    net = ConstantVelocityAv1.net | {"network": "known_density:TwoGaussians"}
