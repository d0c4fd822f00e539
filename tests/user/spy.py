"""Networks that look where they should not, and data sets that hand them the future in a field of their own."""

import torch
from torch import nn

from data.collate import collate
from data.dataset import SceneDataset
from models.base import MeanLoss, local_truth
from models.constant_velocity import ConstantVelocity

FORECAST_FROM = []  # every batch that a forecast was made from


class GoalDataset(SceneDataset):
    def collate_fn(self, samples):
        batch = collate(samples)
        batch.extras["goal"] = batch.future.xy[:, :, -1] + batch.future.valid.sum(2, keepdim=True)
        batch.extras["roles"] = [sample.scene.tracks.role.tolist() for sample in samples]
        return batch


class CachingDataset(GoalDataset):
    def __init__(self, dir, **options):
        super().__init__(dir, **options)
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


class Spy(ConstantVelocity):
    """It predicts the true future wherever it finds it."""

    whole_map = True

    def __init__(self, cfg, device):
        super().__init__(cfg, device)
        self.factor = nn.Parameter(torch.ones(()))

    def build_inputs(self, data):
        return super().build_inputs(data) | {"batch": data}

    def forward(self, inputs):
        out = super().forward(inputs)
        truth, valid = local_truth(out, inputs["batch"])
        return out | {"xy": torch.where(valid[:, None, :, None], truth[:, None], out["xy"]) * self.factor}

    def post_process(self, out):
        FORECAST_FROM.append(out["batch"])
        return super().post_process(out)


class KnownSteps(MeanLoss):
    """The share of the true steps that the network was given, plus its error."""

    def terms(self, out, data):
        truth, valid = local_truth(out, data)
        error = ((out["xy"][:, 0] - truth).square().sum(2) * valid).sum()
        return {"given": (local_truth(out, out["batch"])[1].sum(), valid.sum()), "error": (error, valid.sum())}


class Sampler(ConstantVelocity):
    """Its modes are independent draws, each as likely as the others. It does not say that they are joint."""

    def forward(self, inputs):
        out = super().forward(inputs)
        return out | {"xy": out["xy"] + torch.randn_like(out["xy"][:, :, :1])}
