"""From an agent's token to its modes."""

from typing import Any

import torch
from torch import Tensor, nn

from data.vocabulary import STEP_S
from models.layers import blocks
from models.simpl.settings import SimplSettings
from utils.errors import UserError, nearest
from utils.geometry import bernstein


def curve_bases(param_out: str, order: int, steps: int, step_s: float = STEP_S) -> tuple[Tensor, Tensor]:
    """Matrices that take a curve's parameters to its points and its velocities: each [steps, parameters]."""
    t = torch.linspace(0, 1, steps, dtype=torch.float64)
    if param_out == "bezier":
        points = bernstein(order, t)
        slopes = order * bernstein(order - 1, t) @ torch.eye(order + 1, dtype=t.dtype).diff(dim=0)
    elif param_out == "monomial":
        powers = torch.arange(order + 1)
        points, slopes = t[:, None] ** powers, powers * t[:, None] ** (powers - 1).clamp_min(0)
    elif param_out == "none":
        points = torch.eye(steps, dtype=t.dtype)
        slopes = torch.gradient(points, dim=0)[0] * steps
    else:
        raise UserError(f"net.param_out is {param_out!r}. {nearest(str(param_out), ['bezier', 'monomial', 'none'])}")
    return points.float(), (slopes / (steps * step_s)).float()


class Decoder(nn.Module):
    points: Tensor
    slopes: Tensor

    def __init__(self, cfg: dict[str, Any] | SimplSettings) -> None:
        super().__init__()
        settings = SimplSettings.read(cfg)
        width, self.modes = settings.d_embed, settings.g_num_modes
        points, slopes = curve_bases(
            settings.param_out, settings.param_order or 0, settings.g_pred_len, settings.g_step_s
        )
        self.register_buffer("points", points, persistent=False)
        self.register_buffer("slopes", slopes, persistent=False)
        self.multihead_proj = blocks(width, width * self.modes // 2, width * self.modes)
        self.cls = blocks(width, width, width, head=1)
        self.reg = blocks(width, width, width, head=2 * points.shape[1])
        with torch.no_grad():
            self.reg[-1].get_parameter("weight").mul_(settings.init_gain)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        modes = self.multihead_proj(x).unflatten(1, (self.modes, -1))
        logit, hidden = self.cls(modes)[..., 0], self.reg[:-1](modes)
        with torch.autocast(x.device.type, enabled=False):
            curve = self.reg[-1](hidden.float()).unflatten(-1, (-1, 2))
            return {"prob": logit.float().softmax(1), "xy": self.points @ curve, "velocity": self.slopes @ curve}
