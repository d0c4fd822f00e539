import torch


def focal_rows(scenes):
    return torch.stack([agents[0] for agents in scenes])
