"""A project that is laid out as SIMPL's is: no `__init__.py`, a `utils` of its own, and batches that are dicts."""

SHARED = {"g_num_modes": 6, "g_obs_len": 20, "g_pred_len": 30}


class AdvCfg:
    def get_dataset_cfg(self):
        return SHARED | {"dataset": "parts.lines:Lines"}

    def get_net_cfg(self):
        return SHARED | {"network": "parts.lines:Net"}

    def get_loss_cfg(self):
        return SHARED | {"loss_fn": "parts.lines:Loss"}

    def get_opt_cfg(self):
        return SHARED | {"opt": "adam", "scheduler": "polyline", "milestones": [0, 1], "values": [1e-3, 1e-2]}

    def get_eval_cfg(self):
        return SHARED | {"evaluator": "utils.evaluator:TrajPredictionEvaluator", "data_ver": "av1", "miss_thres": 2.0}
