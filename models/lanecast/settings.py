"""The keys of the Lanecast network and its loss. The defaults are the small size, for Argoverse 1."""

from dataclasses import dataclass

from data.shared_keys import SharedKeys
from utils.errors import UserError
from utils.settings import Depth, NotNegative, Number, Positive, Probability, Settings, Width


@dataclass(frozen=True)
class LanecastSettings(SharedKeys):
    section = "net"

    use_heading: bool = False  # read the measured headings and velocities, which the data set must then have
    n_lanes: Width = 31  # lane pieces that each target sees
    n_agents: Width = 8  # other agents that it sees
    d_hidden: Width = 96  # the width of the layers that embed those
    d_token: Width = 32  # the width of their tokens
    d_embed: Width = 96  # the width of a mode
    n_head: Width = 4
    n_propose: Depth = 2  # layers before the first paths
    n_refine: Depth = 2  # passes that improve them
    param_order: Depth = 5  # of the Bézier curves
    dropout: Probability = 0.0
    # Test-time augmentation: the focal agent is also predicted with the scene scaled by each of these pairs, along
    # and across its heading. A negative second factor mirrors the scene.
    lenses: tuple[tuple[Number, Number], ...] = ((1, -1),)
    temperature: Positive = 1.0  # softens the probabilities that it reports; the loss does not see it

    def __post_init__(self) -> None:
        if any(0 in factors for factors in self.lenses):
            raise UserError(f"net.lenses is {[list(factors) for factors in self.lenses]}. No factor may be 0.")

    @property
    def horizon_s(self) -> float:
        return self.g_pred_len * self.g_step_s


@dataclass(frozen=True)
class LanecastLossSettings(Settings):
    section = "loss"

    final_coef: NotNegative = 0.5  # of the final error, beside the mean error
    early_coef: NotNegative = 0.5  # of every pass but the last
    cls_coef: NotNegative = 1.0
    error_coef: NotNegative = 0.05
    focal_weight: NotNegative = 2.0  # the other targets weigh 1
