"""What HiVT's configs share: its authors' sizes and recipe."""

from config.base import Base
from models.hivt import HivtSettings


class Hivt64(Base):
    net = {"network": "models.hivt:Hivt"} | HivtSettings.defaults()
    loss = {"loss_fn": "models.hivt:HivtLoss"}
    opt = Base.opt | {"opt": "adamw", "weight_decay": 1e-4, "decay_matrices_only": True}
    opt |= {"scheduler": "cosine", "init_lr": 5e-4}
    recipe = {"train_epoches": 64, "scenes_a_step": 32, "val_batch_size": 32, "data_aug": False}
