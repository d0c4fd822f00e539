"""Routecast's joint form: K worlds, in each of which every target of a scene has one path."""

from typing import Any

import torch
from torch import Tensor, nn

from models.base import Forecaster, Tensors
from models.routecast.company import Company
from models.routecast.mixture import Mixture
from models.routecast.network import Inputs, Outputs, Routecast
from models.routecast.partners import choose_partners, keep_apart
from models.routecast.settings import JointSettings
from models.routecast.worlds import Reaction, WorldEmbedding, WorldHead, outlook_of, world_codes


class JointRoutecast(Routecast):
    """The worlds are made for the batch's targets together, so they depend on which agents are asked for."""

    settings_type = JointSettings
    settings: JointSettings
    joint = True
    compiles_whole = True
    allows_inference_mode = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings = self.settings
        self.company = Company(settings)
        self.world_embedding = WorldEmbedding(settings)
        self.reactions = nn.ModuleList(Reaction(settings) for _ in range(settings.n_reactions))
        self.world_head = WorldHead(settings)
        self.world_logit = nn.Sequential(nn.LayerNorm(settings.d_world), nn.Linear(settings.d_world, 1, bias=False))

    def forward(self, inputs: Inputs) -> Outputs:
        out = super().forward(inputs)
        scene, agent = inputs.targets.unbind(1)

        # What each target may do by itself, whom it may meet, and how much of its scene's uncertainty is its own.
        with torch.autocast(scene.device.type, enabled=False):
            outlook = outlook_of(out["mixture"])
            partners = choose_partners(outlook.path, inputs, self.settings.n_partners)
            in_scene = scene == torch.arange(inputs.rows.shape[0], device=scene.device)[:, None]  # [scenes, targets]
            spread_m = in_scene * outlook.spread_m * (inputs.rows[scene, agent] >= 0)
            shares = spread_m / spread_m.sum(1, keepdim=True)
            summary = self._summary(out, inputs)

            # Each world gives each target a code, which those that keep company share.
            codes, standing = self.company(world_codes(agent, self.num_modes), shares.sum(0), outlook, partners)

        # A first path for each target in each world. Then the targets see their partners' paths, and answer them.
        tokens = self.world_embedding(summary, codes, outlook.spread_m, standing)  # [targets, worlds, width]
        waypoints = self.world_head(tokens, codes, outlook)
        for reaction in self.reactions:
            tokens = reaction(tokens, waypoints, outlook, partners)
            waypoints = self.world_head(tokens, codes, outlook)

        with torch.autocast(scene.device.type, enabled=False):
            logit = shares @ self.world_logit(tokens)[..., 0]  # [scenes, worlds]
        others = {"partners": partners, "in_scene": in_scene, "is_alone": (inputs.rows >= 0).sum(1) == 1}
        return out | {"worlds": waypoints, "world_logit": logit, **others}

    def post_process(self, out: Outputs) -> Tensors:
        with torch.autocast(self.device.type, enabled=False):
            waypoints, prob = self._worlds(out)
            xy = self.whole_paths(waypoints, out)
            if self.settings.clearance_m:
                xy = keep_apart(xy, out["partners"], self.settings.clearance_m, self.step_s)
        return Forecaster.post_process(self, out | {"xy": xy, "prob": prob})

    def _worlds(self, out: Outputs) -> tuple[Tensor, Tensor]:
        """Each target's waypoints and probabilities. Where the focal agent is alone, its own modes are the worlds."""
        scene, agent = out["index"].unbind(1)
        modes = self.modes_of(Mixture._make(values[out["focal"]] for values in out["mixture"]))  # one row a scene
        takes_modes = out["is_alone"][scene] & (agent == 0)
        waypoints = torch.where(takes_modes[:, None, None, None], modes.waypoints[scene], out["worlds"])
        prob = torch.where(out["is_alone"][:, None], modes.prob, out["world_logit"].softmax(1))
        return waypoints, prob[scene]

    def _summary(self, out: Outputs, inputs: Inputs) -> Tensor:
        """The mean of each target's route tokens, by the routes' probabilities: [targets, width]."""
        targets, routes = inputs.targets.shape[0], out["tokens"].shape[1]
        weight = out["mixture"].log_weight.detach().exp().view(targets, -1, routes, self.settings.n_components)
        return (weight.sum((1, 3))[:, None] @ out["tokens"][:targets])[:, 0]
