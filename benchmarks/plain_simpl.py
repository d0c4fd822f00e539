"""SIMPL as its paper reads: every pair concatenated and projected, one scene at a time.

The tests hold the fast version to it, and the benchmarks measure against it. It uses the same parameters.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import first_rows
from models.base import Tensors
from models.simpl import Simpl, SimplInputs, relative_poses
from utils.geometry import frame_of


class PlainSimpl(Simpl):
    def forward(self, tokens: SimplInputs) -> Tensors:
        fusion: Any = self.fusion_net
        agents, lanes = fusion.proj_actor(self._agents(tokens.agents)), fusion.proj_lane(self._lanes(tokens.lanes))
        agent_pose, lane_pose = tokens.pose.split([len(agents), len(lanes)])
        agent_parts = zip(agents.split(tokens.agent_counts), agent_pose.split(tokens.agent_counts), strict=True)
        lane_parts = zip(lanes.split(tokens.piece_counts), lane_pose.split(tokens.piece_counts), strict=True)
        fused = []
        for (agent, agent_at), (lane, lane_at) in zip(agent_parts, lane_parts, strict=True):
            x, pose = torch.cat([agent, lane]), torch.cat([agent_at, lane_at])
            edge = fusion.proj_rpe_scene(relative_poses(pose, pose))
            for layer in fusion.fuse_scene["fusion"]:
                x, edge = self._layer(layer, x, edge)
            fused.append(x[: len(agent)])
        frames = {"anchor": agent_pose[:, :2], "frame": frame_of(agent_pose[:, 2:]), "index": tokens.index}
        return self.pred_net(torch.cat(fused)) | frames | {"focal": first_rows(tokens.agent_counts, self.device)}

    def _agents(self, x: Tensor) -> Tensor:
        def unit(residual: Any, x: Tensor) -> Tensor:
            y = F.conv1d(x, residual.conv1.weight, None, residual.conv1.stride, 1)
            y = F.conv1d(residual.bn1(y).relu(), residual.conv2.weight, None, 1, 1)
            return (residual.bn2(y) + residual.downsample(x)).relu()

        net: Any = self.actor_net
        scales = []
        for group, lateral in zip(net.groups, net.lateral, strict=True):
            x = unit(group[1], unit(group[0], x))
            scales.append(lateral.norm(F.conv1d(x, lateral.conv.weight, None, 1, 1)))
        x = scales[-1]
        for finer in scales[-2::-1]:
            x = finer + F.interpolate(x, scale_factor=2, mode="linear")
        return unit(net.output, x)[:, :, -1]

    def _lanes(self, x: Tensor) -> Tensor:
        x = self.lane_net.proj(x)
        for part in (self.lane_net.aggre1, self.lane_net.aggre2):
            y = part.fc1(x)
            x = part.norm(x + part.fc2(torch.cat([y, y.amax(1, keepdim=True).expand_as(y)], -1)))
        return x.amax(1)

    def _layer(self, layer: Any, x: Tensor, edge: Tensor) -> tuple[Tensor, Tensor]:
        """Apply one fusion layer to the tokens, [tokens, width], and edges, [receivers, senders, width]."""
        count = len(x)
        memory = layer.proj_memory(torch.cat([edge, x[:, None].expand(-1, count, -1), x.expand(count, -1, -1)], -1))
        if layer.update_edge:
            edge = layer.norm_edge(edge + layer.proj_edge(memory))
        senders_first = memory.transpose(0, 1)
        layer.multihead_attn.dropout = layer.dropout
        read = layer.multihead_attn(x[None], senders_first, senders_first, need_weights=False)[0][0]
        x = layer.norm2(x + F.dropout(read, layer.dropout, self.training))
        hidden = F.dropout(layer.linear1(x).relu(), layer.dropout, self.training)
        return layer.norm3(x + F.dropout(layer.linear2(hidden), layer.dropout, self.training)), edge
