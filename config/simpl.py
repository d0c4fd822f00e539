"""What SIMPL's configs share: its authors' sizes and recipe."""

from config.base import Av2, Base
from models.simpl import SimplLossSettings, SimplSettings


class SimplAv1(Base):
    net = {"network": "models.simpl:Simpl"} | SimplSettings.defaults()
    loss = {"loss_fn": "models.simpl:SimplLoss"} | SimplLossSettings.defaults()
    opt = Base.opt | {"scheduler": "polyline", "milestones": [0, 5, 35, 40], "values": [1e-4, 1e-3, 1e-3, 1e-4]}
    recipe = {"train_epoches": 50, "train_batch_size": 4, "val_batch_size": 4, "data_aug": True}


class SimplAv2(Av2, SimplAv1):
    net = SimplAv1.net | {"in_actor": 14, "n_fpn_scale": 4, "in_lane": 16, "param_order": 7}
    loss = SimplAv1.loss | {"yaw_loss": True}
