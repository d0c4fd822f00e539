"""The SIMPL network."""

from typing import Any

import torch

from data.batch import Batch, first_rows
from models.base import Forecaster, Tensors
from models.simpl.decoder import Decoder
from models.simpl.encoders import AgentEncoder, LaneEncoder
from models.simpl.features import Tokens, build_tokens
from models.simpl.fusion import Fusion
from models.simpl.settings import SimplSettings
from utils.geometry import frame_of


class Simpl(Forecaster):
    """Predicts every core agent, whichever targets were asked for: the others cost it nothing more."""

    settings_type = SimplSettings
    uses_every_parameter = True
    joint = False

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings = SimplSettings.read(cfg)
        self.channels = settings.in_actor, settings.in_lane
        self.actor_net = AgentEncoder(settings.in_actor, settings.d_actor, settings.n_fpn_scale, settings.norm)
        self.lane_net = LaneEncoder(settings.in_lane, settings.d_lane)
        self.fusion_net = Fusion(settings)
        self.pred_net = Decoder(settings)

    def build_inputs(self, data: Batch) -> Tokens:
        return build_tokens(data, *self.channels)

    def forward(self, tokens: Tokens) -> Tensors:
        fused = self.fusion_net(self.actor_net(tokens.agents), self.lane_net(tokens.lanes), tokens)
        anchor, heading = tokens.pose[: len(fused)].chunk(2, 1)
        focal = first_rows(tokens.agent_counts, self.device)
        return self.pred_net(fused) | {
            "anchor": anchor,
            "frame": frame_of(heading),
            "index": tokens.index,
            "focal": focal,
        }

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Only the work on pairs: the rest is cheap, and its shapes differ from scene to scene."""
        self.fusion_net.pairs = torch.compile(self.fusion_net.pairs, *args, **kwargs)  # type: ignore[method-assign]
