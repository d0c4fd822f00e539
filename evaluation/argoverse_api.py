"""Forecasts in the form that `argoverse-api`, Argoverse 1's official package, scores."""

from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from data.scene import Scene
from evaluation.forecast import FOCAL, Forecast
from evaluation.truth import truth_of
from utils.errors import UserError

SequenceId = int | str  # a number, as that package has it, unless the scene's id is none


class ArgoverseDicts(TypedDict):
    """The arguments of its `compute_forecasting_metrics`, by their names. Positions are in the city frame."""

    forecasted_trajectories: dict[SequenceId, list[np.ndarray]]  # each [steps, 2], the most probable first
    forecasted_probabilities: dict[SequenceId, list[float]]
    gt_trajectories: dict[SequenceId, np.ndarray]  # each [steps, 2]; a test scene has none
    city_names: dict[SequenceId, str]


def to_argoverse(scenes: Iterable[Scene], forecasts: Iterable[Forecast]) -> ArgoverseDicts:
    """Convert the forecasts of the focal agents. There must be one forecast a scene, in the same order."""
    dicts = ArgoverseDicts(forecasted_trajectories={}, forecasted_probabilities={}, gt_trajectories={}, city_names={})
    for scene, forecast in zip(scenes, forecasts, strict=True):
        key = _sequence_id(scene.id)
        if forecast.scene_id != scene.id:
            raise UserError(f"scene {scene.id} is paired with the forecast for scene {forecast.scene_id}.")
        if key in dicts["city_names"]:
            raise UserError(f"two scenes have the id {scene.id}. Give Scene.from_argoverse a scene_id for each.")
        focal = forecast if forecast.track_ids == [FOCAL] else forecast.take([scene.tracks.ids[0]])
        ranked = focal.top(focal.prob.shape[1])  # that package's DAC takes the first modes, whatever their probability
        dicts["forecasted_trajectories"][key] = list(ranked.xy[0])
        dicts["forecasted_probabilities"][key] = ranked.prob[0].tolist()
        dicts["city_names"][key] = scene.city
        if scene.labelled:
            dicts["gt_trajectories"][key] = _whole_future(scene)
    return dicts


def _sequence_id(scene_id: str) -> SequenceId:
    return int(scene_id) if scene_id.isdecimal() and str(int(scene_id)) == scene_id else scene_id


def _whole_future(scene: Scene) -> np.ndarray:
    truth = truth_of(scene, "focal")
    if not truth.valid[0].all():
        raise UserError(
            f"the focal agent of scene {scene.id} has gaps in its future, which argoverse-api cannot score."
        )
    return truth.xy[0]
