from config.simpl import SimplAv1


class AdvCfg(SimplAv1):
    """SIMPL with Bézier curves, on Argoverse 1."""
