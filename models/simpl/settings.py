"""The keys of SIMPL's network and loss. The defaults are its authors', for Argoverse 1."""

from dataclasses import dataclass
from typing import Literal

from data.shared_keys import SharedKeys
from utils.errors import UserError
from utils.settings import Count, NotNegative, Probability, Settings, Size


@dataclass(frozen=True)
class SimplSettings(SharedKeys):
    section = "net"

    in_actor: Size = 3  # channels of an agent's step: 3 from positions alone, 14 with headings and kinds
    d_actor: Size = 128
    n_fpn_scale: Size = 3
    norm: Literal["GN", "BN"] = "GN"
    in_lane: Size = 10  # channels of a lane's node: 10 with Argoverse 1's flags, 16 with Argoverse 2's
    d_lane: Size = 128
    d_rpe_in: Size = 5
    d_rpe: Size = 128
    d_embed: Size = 128
    n_scene_layer: Size = 4
    n_scene_head: Size = 8
    dropout: Probability = 0.1
    update_edge: bool = True
    param_out: Literal["bezier", "monomial", "none"] = "bezier"
    param_order: Count | None = 5  # of the curve; `none` has no use for it
    # Scales the curve's last layer, which otherwise takes thousands of steps to reach tens of metres.
    init_gain: float = 1.0
    chunk_pairs: Count = 1024  # on a CPU; 0 takes the whole batch at once, as a GPU does
    recompute: bool = False  # trade time for memory: compute the pairs again in the backward pass

    def __post_init__(self) -> None:
        if self.d_embed % self.n_scene_head:
            raise UserError(f"net.d_embed is {self.d_embed}. Give a multiple of net.n_scene_head, {self.n_scene_head}.")
        if self.param_out == "bezier" and not self.param_order:
            raise UserError(f"net.param_order is {self.param_order}. A Bézier curve needs 1 or more.")


@dataclass(frozen=True)
class SimplLossSettings(Settings):
    section = "loss"

    cls_coef: NotNegative = 0.1
    reg_coef: NotNegative = 0.9
    mgn: NotNegative = 0.2  # by how much the winner's probability should lead
    cls_th: NotNegative = 2.0  # metres: a winner that ends further off teaches no probabilities
    cls_ignore: NotNegative = 0.2  # metres: a mode that ends almost as well as the winner is no rival
    yaw_loss: bool = False
