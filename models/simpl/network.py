"""The SIMPL network."""

from collections.abc import Mapping
from typing import Any

import torch

from data.batch import Batch, first_rows
from models.base import Forecaster, Tensors
from models.simpl.decoder import Decoder
from models.simpl.encoders import AgentEncoder, LaneEncoder
from models.simpl.features import Tokens, build_tokens
from models.simpl.fusion import Fusion
from models.simpl.settings import SimplSettings
from utils.errors import UserError
from utils.geometry import frame_of

_HEAD_BIAS = "pred_net.reg.6.bias"
_POSE_NUMBERS = 16  # that a pair takes beside its edge, while its relative pose is worked out
_NUMBER_BYTES = 4


class Simpl(Forecaster):
    """Predicts every core agent, whichever targets were asked for: the others cost it nothing more."""

    settings_type = SimplSettings
    uses_every_parameter = True
    joint = False

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self._settings = settings = SimplSettings.read(cfg)
        self.channels = settings.in_actor, settings.in_lane
        self.actor_net = AgentEncoder(settings.in_actor, settings.d_actor, settings.n_fpn_scale, settings.norm)
        self.lane_net = LaneEncoder(settings.in_lane, settings.d_lane)
        self.fusion_net = Fusion(settings)
        self.pred_net = Decoder(settings)

    @staticmethod
    def keys_shown_by(weights: Mapping[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
        """SIMPL's authors train some models with no curve. Such a head gives two numbers a step."""
        settings = SimplSettings.read(cfg)
        outputs = getattr(weights.get(_HEAD_BIAS), "shape", None)
        fits_a_curve = outputs == (2 * ((settings.param_order or 0) + 1),)
        return {"param_out": "none"} if outputs == (2 * settings.g_pred_len,) and not fits_a_curve else {}

    def build_inputs(self, data: Batch) -> Tokens:
        for scene_id, agents, pieces in zip(data.ids, data.core_agents, data.core_pieces, strict=True):
            self._require_room(scene_id, agents + pieces)
        return build_tokens(data, *self.channels)

    def _require_room(self, scene_id: str, tokens: int) -> None:
        needed_gib = tokens**2 * (self._settings.d_rpe + _POSE_NUMBERS) * _NUMBER_BYTES / 2**30
        if needed_gib > self._settings.max_scene_gib:
            raise UserError(
                f"scene {scene_id} has {tokens:,} agents and lane pieces. SIMPL relates every pair of them, which "
                f"would take {needed_gib:,.1f} GiB. Give the scene fewer, or raise net.max_scene_gib."
            )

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
