"""A user's model that reads the whole map and a batch field of its own, and their metrics."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from data.batch import Batch
from data.collate import collate
from data.dataset import SceneDataset
from data.road_map import Link, Part
from evaluation.evaluator import TrajPredictionEvaluator
from evaluation.metrics.base import AgentMetric, Metric
from models.constant_velocity import ConstantVelocity


@dataclass(frozen=True)
class CrowdBatch(Batch):
    crowd: torch.Tensor  # [scenes]


class CrowdDataset(SceneDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample, np.log1p(len(sample.scene.tracks.ids))

    def collate_fn(self, items):
        samples, crowds = zip(*items, strict=True)
        return CrowdBatch(**vars(collate(samples)), crowd=torch.tensor(crowds).float())


class FolderDataset(SceneDataset):
    def __init__(self, dir, **options):
        super().__init__(dir + "", **options)


class FolderCrowdDataset(FolderDataset, CrowdDataset):
    pass


class MapNet(ConstantVelocity):
    whole_map = True

    def __init__(self, cfg, device):
        super().__init__(cfg, device)
        self.head = nn.Linear(3, 3 * self.num_modes)

    def build_inputs(self, data):
        inputs, road_map, scene = super().build_inputs(data), data.map, data.targets[:, 0]
        distance = (road_map.resampled(5)[scene] - inputs["anchor"][:, None, None]).norm(dim=-1).amin(-1)
        to_boundary = distance.masked_fill(road_map.line_part[scene] != Part.LEFT_BOUNDARY, 50).amin(1)
        neighbours = (road_map.link_kind == Link.LEFT_NEIGHBOUR).sum(1)[scene]
        return inputs | {"features": torch.stack([to_boundary, neighbours, data.crowd[scene]], 1).log1p()}

    def forward(self, inputs):
        out, head = super().forward(inputs), self.head(inputs["features"]).view(-1, self.num_modes, 3)
        return out | {"xy": out["xy"] * (1 + head[:, :, None, :2]), "prob": head[..., 2].softmax(1)}


class FocalNet(ConstantVelocity):
    def __init__(self, cfg, device):
        super().__init__(cfg, device)
        self.factor = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        out = super().forward(inputs)
        return out | {"xy": out["xy"] * self.factor}

    def post_process(self, out):
        return {name: super(FocalNet, self).post_process(out)[name] for name in ("traj_pred", "prob_pred")}


class Spread(ConstantVelocity):
    """Modes of equal probability that go ever further."""

    joint = False

    def forward(self, inputs):
        out = super().forward(inputs)
        return out | {"xy": out["xy"] * torch.linspace(0.3, 1.3, self.num_modes)[:, None, None]}


class JointSpread(Spread):
    joint = True


class Closeness(AgentMetric):
    names = ("closeness",)
    higher_is_better = True

    def rows(self, truth, forecast):
        final = np.linalg.norm(forecast.top(self.rules.k).xy[:, :, -1] - truth.xy[:, None, -1], axis=-1)
        return {"closeness": -final.min(1)}


class MedianLines(Metric):
    names = ("median_lines",)
    whole_map = True

    def rows(self, truth, forecast):
        return {"lines": [len(truth.scene.map.lines.part)]}

    def reduce(self, rows):
        return {"median_lines": np.median(rows["lines"])}


class CrowdEvaluator(TrajPredictionEvaluator):
    def evaluate(self, post_out, data):
        return super().evaluate(post_out, data) | {"crowd": data.crowd.mean().item()}
