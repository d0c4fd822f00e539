"""The batches of SIMPL's own data set classes: dicts of lists, with each scene in its focal agent's frame."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from data.vocabulary import Kind, Role
from evaluation.forecast import FOCAL, Forecast
from evaluation.truth import Truth
from utils.tensors import to_ndarray


def focal_futures(data: object) -> list[Tensor] | None:
    """Each scene's [steps, 2], or None if this is no batch of SIMPL's."""
    if not isinstance(data, Mapping):
        return None
    if "TRAJS_FUT" in data:  # Argoverse 1
        return [futures[0, :, :2] for futures in data["TRAJS_FUT"]]
    scenes = data.get("TRAJS")
    if isinstance(scenes, list) and all(isinstance(one, Mapping) and "TRAJS_POS_FUT" in one for one in scenes):
        return [one["TRAJS_POS_FUT"][0] for one in scenes]
    return None


def truths_and_forecasts(futures: list[Tensor], post_out: dict[str, Any]) -> list[tuple[Truth, Forecast]]:
    """Both stay in the focal agent's frame, which changes no distance."""
    xy = to_ndarray(post_out["traj_pred"], np.float64)[..., :2]
    prob = to_ndarray(post_out["prob_pred"], np.float64)
    pairs = []
    for number, future in enumerate(futures):
        truth = Truth(
            scene_id=str(number),
            track_ids=[FOCAL],
            kind=np.array([Kind.UNKNOWN]),
            role=np.array([Role.FOCAL]),
            xy=to_ndarray(future, np.float64)[None],
            valid=np.ones((1, len(future)), bool),
        )
        pairs.append((truth, Forecast(truth.scene_id, [FOCAL], xy[number, None], prob[number, None])))
    return pairs
