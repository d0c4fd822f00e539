"""A user's classes: a batch type of their own, global random generators, batch norm and a legacy constructor."""

import os
import random

import numpy as np
import torch
from torch import nn


class Lines:
    def __init__(self, dir, mode, obs_len, pred_len, verbose, aug=False):
        assert dir.endswith(os.sep)
        self.aug, self.count = aug, 22 if mode == "train" else int(os.environ.get("VAL_SCENES", 7))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if os.environ.get("BROKEN_SCENE") == str(index):
            raise RuntimeError(f"scene {index} is cursed")
        path = np.arange(6)[:, None] * np.random.default_rng(index).normal(size=2)
        if self.aug:
            path = path + random.random() + np.random.rand() + torch.rand(()).item()
        return torch.tensor(path).float() * (float("nan") if str(index) in os.environ.get("NAN", "").split() else 1)

    def collate_fn(self, items):
        return Pair(torch.stack(items))


class Pair:
    def __init__(self, paths):
        self.past, self.future = paths[:, :4], paths[:, 4:]


class Net(nn.Module):
    def __init__(self, cfg, device):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(cfg["dropout"]), nn.Linear(16, 4))
        self.unused = nn.Parameter(torch.FloatTensor(3).zero_())

    def pre_process(self, data):
        return data.past.flatten(1)

    def forward(self, inputs):
        return self.layers(inputs).view(-1, 1, 2, 2)

    def post_process(self, out):
        return {"traj_pred": out, "prob_pred": torch.ones(len(out), 1)}


class Loss:
    def __init__(self, cfg, device):
        pass

    def __call__(self, out, data):
        return {"loss": (out[:, 0] - data.future).abs().mean()}


class Evaluator:
    def __init__(self, cfg):
        pass

    def evaluate(self, post_out, data):
        return {"brier_fde_k": (post_out["traj_pred"][:, 0, -1] - data.future[:, -1]).norm(dim=-1).mean().item()}
