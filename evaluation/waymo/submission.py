"""Writing a Waymo submission: one `.binproto` file, or the `.tar.gz` of it that the server takes."""

import re
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from data.readers.waymo import messages
from data.spec import Spec
from evaluation.forecast import Forecast
from evaluation.predictions import Writer
from evaluation.submission import Submission
from evaluation.waymo.entry import entry_of
from evaluation.waymo.file import WaymoFile
from utils.errors import UserError, nearest

_MEMBER = "submission.binproto"
_TEXTS = ("account_name", "unique_method_name", "affiliation", "description", "method_link", "num_model_parameters")
_LISTS = ("authors", "public_model_names")
_TRUTHS = ("uses_lidar_data", "uses_camera_data", "uses_public_model_pretraining")
_REQUIRED = ("account_name", "unique_method_name", "num_model_parameters")
_MOST_ID = 2**31 - 1


class WaymoSubmission(Submission):
    suffixes = (".tar.gz", ".binproto")
    multi_agent = True
    needs_all_scored = True

    def __init__(self, spec: Spec, scene_ids: Collection[str]) -> None:
        super().__init__(spec, scene_ids)
        kind = messages.JOINT if spec.interactive else messages.MARGINAL
        self._about = messages.Submission(kind=kind, **dict.fromkeys(_TRUTHS, False))

    def describe(self, info: Mapping[str, str], parameters: int | None) -> list[str]:
        if parameters is not None:
            self._about.num_model_parameters = f"{round(parameters / 1000)}K"
        for key, text in info.items():
            _set_field(self._about, key, text)
        missing = [f"{key}=..." for key in _REQUIRED if not getattr(self._about, key)]
        return [f"Waymo's server also needs --submission_info {' '.join(missing)}"] if missing else []

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        if path.name.lower().endswith(".binproto"):
            with path.open("wb") as file:
                yield self._start(file)
            return
        with tempfile.TemporaryFile(dir=path.parent) as content:
            yield self._start(content)
            member = tarfile.TarInfo(_MEMBER)
            member.size = content.tell()
            content.seek(0)
            with tarfile.open(path, "w:gz") as archive:
                archive.addfile(member, content)

    def _start(self, file: IO[bytes]) -> Writer:
        """Messages that are joined end to end read as one, so each scene is written when it comes."""
        file.write(self._about.SerializeToString())

        def add(forecast: Forecast) -> None:
            file.write(self._message(forecast).SerializeToString())

        return add

    def _message(self, forecast: Forecast) -> Any:
        message = messages.Submission()
        scenario = message.scenarios.add(id=forecast.scene_id)
        ids = [_as_number(track, forecast.scene_id) for track in forecast.track_ids]
        xy, confidence, is_mode = entry_of(forecast, self.spec, self.spec.modes)
        if self.spec.interactive:
            for mode in np.flatnonzero(is_mode[0]):
                world = scenario.joint.worlds.add(confidence=confidence[0, mode])
                for member, track in enumerate(ids):
                    world.agents.add(id=track, path=_path(xy[0, member, mode]))
            return message
        for group, track in enumerate(ids):
            agent = scenario.marginal.agents.add(id=track)
            for mode in np.flatnonzero(is_mode[group]):
                agent.modes.add(path=_path(xy[group, 0, mode]), confidence=confidence[group, mode])
        return message

    def validate(self, path: Path) -> None:
        file = WaymoFile(path)  # which checks each scene's modes and paths
        self.require_its_scenes(file)
        if file.interactive != self.spec.interactive:
            found, wanted = ("joint", "marginal") if file.interactive else ("marginal", "joint")
            raise UserError(f"it is {found}, and these scenes need a {wanted} one")


def _path(points: np.ndarray) -> dict[str, list[float]]:
    return {"x": points[:, 0].tolist(), "y": points[:, 1].tolist()}


def _as_number(track: str, scene_id: str) -> int:
    if not re.fullmatch(r"0|-?[1-9][0-9]{0,9}", track) or abs(int(track)) > _MOST_ID:
        raise UserError(f"a Waymo submission holds ids as numbers, which track {track} of scene {scene_id} is not.")
    return int(track)


def _set_field(about: Any, key: str, text: str) -> None:
    if key == "num_model_parameters" and not re.fullmatch(r"\d+[KMBT]", text):
        raise UserError(f"--submission_info {key}={text} must be a whole number and K, M, B or T, as in 200K.")
    if key in _TEXTS:
        setattr(about, key, text)
    elif key in _LISTS:
        getattr(about, key).extend(name.strip() for name in text.split(","))
    elif key in _TRUTHS and text.lower() in ("true", "false"):
        setattr(about, key, text.lower() == "true")
    elif key in _TRUTHS:
        raise UserError(f"--submission_info {key}={text} must be true or false.")
    else:
        raise UserError(f"--submission_info has no key {key}. {nearest(key, (*_TEXTS, *_LISTS, *_TRUTHS))}")
