from config.base import NuScenes
from config.hivt import Hivt64


class AdvCfg(NuScenes, Hivt64):
    """HiVT of width 64 on nuScenes, with a recipe that was tuned on its val split."""

    dataset = Hivt64.dataset | {"mirror_prob": 0.5, "zoom": 0.05, "bend": 0.002, "thin_partial": True}
    net = Hivt64.net | {"dropout": 0.0, "local_radius": 30.0}
    opt = NuScenes.opt | {"opt": "muon", "init_lr": 8e-3, "weight_decay": 0.05, "grad_clip": 5.0}
    opt |= {"scheduler": "cosine_warmup", "per_step": "auto", "T_warmup": 0.1}
    recipe = Hivt64.recipe | {"train_epoches": 20, "val_interval": 100, "data_aug": True}
