from utils.utils import focal_rows


class TrajPredictionEvaluator:
    def __init__(self, config):
        pass

    def evaluate(self, post_out, data):
        final_m = (post_out["traj_pred"] - focal_rows(data["TRAJS_FUT"])[:, None])[:, :, -1].norm(dim=2)
        best_m, best = final_m.min(1, keepdim=True)
        brier = best_m + (1 - post_out["prob_pred"].gather(1, best)) ** 2
        return {"brier_fde_k": brier.mean().item(), "theirs": 1.0}
