"""A config with nothing but the five methods, naming four classes of the user's own."""

SHARED = {"g_num_modes": 1, "g_obs_len": 4, "g_pred_len": 2}


class AdvCfg:
    def get_dataset_cfg(self):
        return SHARED | {"dataset": "own_parts:Lines"}

    def get_net_cfg(self):
        return SHARED | {"network": "own_parts:Net", "dropout": 0.2}

    def get_loss_cfg(self):
        return SHARED | {"loss_fn": "own_parts:Loss"}

    def get_opt_cfg(self):
        return SHARED | {"opt": "sgd", "init_lr": 0.02, "scheduler": "step", "step_size": 1, "gamma": 0.9}

    def get_eval_cfg(self):
        return SHARED | {"evaluator": "own_parts:Evaluator"}
