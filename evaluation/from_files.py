"""The forecasts of prediction files, scene by scene in a split's order."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data.scene import select_agents
from evaluation.ensemble import ensemble
from evaluation.forecast import Forecast
from evaluation.predictions import PredictionFile
from evaluation.split import Split
from evaluation.truth import Truth
from evaluation.waymo.file import WaymoFile, is_waymo_file
from utils.errors import UserError, some

MAIN = ""  # the label of the forecasts under test, among those that they are compared with
Item = tuple[Truth, dict[str, Forecast]]


def open_predictions(path: Path) -> PredictionFile:
    """Ours, or an official submission."""
    return WaymoFile(path) if is_waymo_file(path) else PredictionFile(path)


def is_interactive(files: Sequence[PredictionFile]) -> bool | None:
    """Whether the files are for each scene's interacting pair. None if none of them says."""
    stated = {file.interactive: file.path for file in files if file.interactive is not None}
    if len(stated) > 1:
        raise UserError(f"{stated[True]} is for the interactive challenge, and {stated[False]} is not. Give one kind.")
    return next(iter(stated), None)


def from_file(file: PredictionFile, truth: Truth) -> Forecast:
    """Its forecasts for the agents that were asked for."""
    forecast = file.forecast(truth.scene_id, truth.track_ids[0])
    if truth.track_ids[0] not in forecast.track_ids:
        raise UserError(f"{file.path} has no forecast for track {truth.track_ids[0]} of scene {truth.scene_id}.")
    return forecast.take([track for track in truth.track_ids if track in forecast.track_ids])


def from_files(files: list[PredictionFile], split: Split) -> Iterator[Item]:
    surplus: list[str] = []  # each "scene/track"
    for truth in map(split.truth, split.scene_ids):
        members = [from_file(file, truth) for file in files]
        if not split.allow_partial:
            _require_same_agents(files, members)
        surplus += [track for file in files if file.only_targets for track in _not_targets(file, truth)]
        yield truth, {MAIN: ensemble(members, split.spec.modes)}
    if surplus:
        split.notes.append(
            f"the official scorer would refuse {len(surplus)} tracks that are no targets: {some(surplus)}"
        )


def _not_targets(file: PredictionFile, truth: Truth) -> list[str]:
    if truth.scene is None:
        return []
    targets = truth.scene.tracks.ids[select_agents(truth.scene, "scored")].tolist()
    return [f"{truth.scene_id}/{track}" for track in file.track_ids(truth.scene_id) if track not in targets]


def _require_same_agents(files: list[PredictionFile], members: list[Forecast]) -> None:
    """An ensemble predicts only the agents that all its members do."""
    predicted = dict.fromkeys(track for member in members for track in member.track_ids)
    for file, member in zip(files, members, strict=True):
        if missing := sorted(predicted.keys() - set(member.track_ids)):
            raise UserError(
                f"{len(missing)} agents of scene {member.scene_id} are missing from {file.path}: {some(missing)}. "
                "Choose fewer --agents, or add --allow_partial to score those that every file has."
            )
