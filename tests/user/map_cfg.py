from config.constant_velocity_av2_cfg import AdvCfg as ConstantVelocity


class AdvCfg(ConstantVelocity):
    dataset = ConstantVelocity.dataset | {"dataset": "map_parts:CrowdDataset"}
    net = ConstantVelocity.net | {"network": "map_parts:MapNet"}
    opt = ConstantVelocity.opt | {"init_lr": 0.01}
    eval = ConstantVelocity.eval | {
        "evaluator": "map_parts:CrowdEvaluator",
        "extra_metrics": ["map_parts:Closeness", "map_parts:MedianLines"],
    }
    recipe = {"train_epoches": 3, "train_batch_size": 4, "val_batch_size": 2, "data_aug": True}
