from config.base import Av2
from models.qcnet import QcnetSettings


class AdvCfg(Av2):
    """QCNet on Argoverse 2, with its authors' sizes and recipe."""

    net = {"network": "models.qcnet:Qcnet"} | QcnetSettings.defaults()
    loss = {"loss_fn": "models.qcnet:QcnetLoss"}
    opt = Av2.opt | {"opt": "adamw", "weight_decay": 1e-4, "decay_matrices_only": True}
    opt |= {"scheduler": "cosine", "init_lr": 5e-4}
    recipe = {"train_epoches": 64, "scenes_a_step": 32, "val_batch_size": 4, "data_aug": False}
