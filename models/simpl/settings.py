"""The keys of SIMPL's network and loss. The defaults are its authors', for Argoverse 1."""

from dataclasses import dataclass
from typing import Literal

from data.shared_keys import SharedKeys
from utils.errors import UserError
from utils.settings import Count, Depth, NotNegative, Number, Probability, Settings, SomeDepth, Threshold, Width

AV1_AGENT_CHANNELS = 3
STEPS_LEFT_OUT = 2  # with measured headings, the first steps are not read


@dataclass(frozen=True)
class SimplSettings(SharedKeys):
    section = "net"

    in_actor: Literal[3, 14] = 3  # channels of an agent's step: 3 from positions alone, 14 with headings and kinds
    d_actor: Width = 128
    n_fpn_scale: SomeDepth = 3
    norm: Literal["GN", "BN"] = "GN"
    in_lane: Literal[10, 16] = 10  # channels of a lane's node: 10 with Argoverse 1's flags, 16 with Argoverse 2's
    d_lane: Width = 128
    d_rpe_in: Literal[5] = 5  # channels of a relative pose
    d_rpe: Width = 128
    d_embed: Width = 128
    n_scene_layer: SomeDepth = 4
    n_scene_head: Width = 8
    dropout: Probability = 0.1
    update_edge: bool = True
    param_out: Literal["bezier", "monomial", "none"] = "bezier"
    param_order: Depth | None = 5  # of the curve; `none` has no use for it
    # Scales the curve's last layer, which otherwise takes thousands of steps to reach tens of metres.
    init_gain: Number = 1.0
    chunk_pairs: Count = 1024  # on a CPU; 0 takes the whole batch at once, as a GPU does
    recompute: bool = False  # trade time for memory: compute the pairs again in the backward pass
    max_scene_gib: Threshold = 2.5  # a scene whose pairs of tokens would take more memory than this is refused

    def __post_init__(self) -> None:
        if self.d_embed % self.n_scene_head:
            raise UserError(f"net.d_embed is {self.d_embed}. Give a multiple of net.n_scene_head, {self.n_scene_head}.")
        if self.param_out == "bezier" and not self.param_order:
            raise UserError(f"net.param_order is {self.param_order}. A Bézier curve needs 1 or more.")
        if self.param_out == "monomial" and self.param_order is None:
            raise UserError("net.param_order is None. A monomial curve needs an order.")
        if self.param_out == "none" and self.g_pred_len < 2:
            raise UserError(f"net.g_pred_len is {self.g_pred_len}. With net.param_out=none, give 2 or more.")
        if self.in_actor != AV1_AGENT_CHANNELS and self.g_obs_len <= STEPS_LEFT_OUT:
            raise UserError(
                f"net.g_obs_len is {self.g_obs_len}, and SIMPL leaves out the first {STEPS_LEFT_OUT} steps."
            )


@dataclass(frozen=True)
class SimplLossSettings(Settings):
    section = "loss"

    cls_coef: NotNegative = 0.1
    reg_coef: NotNegative = 0.9
    mgn: NotNegative = 0.2  # by how much the winner's probability should lead
    cls_th: Threshold = 2.0  # metres: a winner that ends further off teaches no probabilities
    cls_ignore: NotNegative = 0.2  # metres: a mode that ends almost as well as the winner is no rival
    yaw_loss: bool = False
