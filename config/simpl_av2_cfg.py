from config.simpl import SimplAv2


class AdvCfg(SimplAv2):
    """SIMPL with Bézier curves, on Argoverse 2."""
