from config.constant_velocity import ConstantVelocityAv1


class AdvCfg(ConstantVelocityAv1):
    dataset = ConstantVelocityAv1.dataset | {"dataset": "spy:GoalDataset"}
    net = ConstantVelocityAv1.net | {"network": "spy:Spy"}
    loss = {"loss_fn": "spy:KnownSteps"}
    opt = ConstantVelocityAv1.opt | {"init_lr": 0.0}
    recipe = {"train_epoches": 1, "train_batch_size": 8}
