"""What EMP's configs share: its authors' sizes and recipe."""

from config.base import Av2
from models.emp import EmpSettings


class EmpM(Av2):
    net = {"network": "models.emp:Emp"} | EmpSettings.defaults()
    loss = {"loss_fn": "models.emp:EmpLoss"}
    opt = Av2.opt | {"opt": "adamw", "weight_decay": 1e-4, "decay_matrices_only": True, "grad_clip": 3.0}
    opt |= {"scheduler": "ramp_cosine", "init_lr": 1e-3, "T_warmup": 10, "eta_min": 1e-6}
    recipe = {"train_epoches": 60, "scenes_a_step": 96, "val_batch_size": 32, "data_aug": False}
