from config.base import NuScenes
from config.hivt import Hivt64


class AdvCfg(NuScenes, Hivt64):
    """HiVT of width 64 on nuScenes, with its authors' recipe for Argoverse 1. Not tuned there."""
