import torch
from torch import nn
from utils.utils import focal_rows


class Lines:
    def __init__(self, dataset_dir, mode, obs_len=20, pred_len=30, aug=False, verbose=False):
        self.count = 10 if mode == "train" else 5

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        velocity = torch.randn(1 + index % 3, 1, 2, generator=torch.Generator().manual_seed(index))
        paths = velocity * torch.arange(-19, 31)[:, None] / 10
        return {"SEQ_ID": index, "TRAJS_OBS": paths[:, :20], "TRAJS_FUT": paths[:, 20:]}

    def collate_fn(self, scenes):
        return {key: [scene[key] for scene in scenes] for key in scenes[0]}


class Net(nn.Module):
    def __init__(self, cfg, device):
        super().__init__()
        self.paths, self.scores = nn.Linear(40, 6 * 30 * 2), nn.Linear(40, 6)

    def pre_process(self, data):
        return focal_rows(data["TRAJS_OBS"]).flatten(1)

    def forward(self, past):
        return self.scores(past).softmax(1), self.paths(past).view(-1, 6, 30, 2)

    def post_process(self, out):
        return {"prob_pred": out[0], "traj_pred": out[1]}


class Loss:
    def __init__(self, cfg, device):
        pass

    def __call__(self, out, data):
        return {"loss": (out[1] - focal_rows(data["TRAJS_FUT"])[:, None]).abs().mean()}
