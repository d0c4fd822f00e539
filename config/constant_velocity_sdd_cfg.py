from config.base import Sdd
from config.constant_velocity_eth_ucy_cfg import AdvCfg as LastStep


class AdvCfg(Sdd, LastStep):
    """The last step repeated, on Stanford Drone."""
