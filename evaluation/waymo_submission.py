"""Waymo's submissions: one `.binproto` file, or the `.tar.gz` of it that the server takes."""

import gzip
import re
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from data import limits
from data.readers import waymo_format
from data.readers.waymo_format import JOINT, MARGINAL
from data.spec import WAYMO, Spec
from evaluation.forecast import Forecast
from evaluation.metrics.waymo import point_steps, submitted_modes
from evaluation.predictions import Chunk, PredictionFile, Writer
from evaluation.submission import Submission
from utils.errors import UserError, nearest, some

# --- Reading ---


_ARCHIVES = (".tar.gz", ".tgz", ".tar")
_MESSAGE = re.compile(r".*\.(binproto|bin|pb)(-\d+(-of-\d+)?)?", re.IGNORECASE)
_MESSAGE_BYTES = 2**31  # the most that Protocol Buffers allow
_LEAST_CONFIDENCE = 1e-300  # it is 0 to Waymo's scorer, and still lets a track's confidences be scaled to sum to 1
_POINT_STEPS = point_steps(WAYMO)


class _Mode(NamedTuple):
    track: int
    confidence: float
    path: Any


def is_waymo_file(path: Path) -> bool:
    return bool(_MESSAGE.fullmatch(path.name)) or path.name.lower().endswith(_ARCHIVES)


class WaymoFile(PredictionFile):
    """A `.binproto` file, or an archive of them. Its 16 points are joined by straight lines, to give every step."""

    only_targets = True
    allows_copies = True

    def __init__(self, path: Path) -> None:
        self._kinds: set[int] = set()
        self._confidences: list[float] = []
        self._with_more_modes: dict[str, None] = {}
        self._unread: list[str] = []
        super().__init__(path)
        self.joint = self.interactive = self._kinds == {JOINT}

        confidence = np.array(self._confidences)
        self.notes.append(f"{path} has two points a second. Metrics that are not Waymo's join them by straight lines")
        if (confidence < 0).any():
            confidence = np.exp(confidence - confidence.max())
            self.notes.append(f"{path} has confidences below 0. They are read as logarithms, which keeps their order")
        self._prob = np.maximum(confidence, _LEAST_CONFIDENCE)
        if self._with_more_modes:
            scenes = some(self._with_more_modes)
            self.notes.append(f"{path} has modes after the sixth, which Waymo's rules ignore, in scenes {scenes}")
        if self._unread:
            self.notes.append(f"{some(self._unread)} in {path} are not read: they are not named *.binproto")

    def _chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        try:
            for content in self._contents():
                submission = waymo_format.SubmissionMessage.FromString(content)
                for scenario in submission.scenarios:
                    yield self._chunk(scenario, submission.kind)
        except (DecodeError, tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"it is truncated, or not a Waymo submission ({error})") from error

    def _contents(self) -> Iterator[bytes]:
        if not self.path.name.lower().endswith(_ARCHIVES):
            yield limits.read_bytes(self.path, _MESSAGE_BYTES)
            return
        with tarfile.open(self.path) as archive:
            for member in archive:
                name = PurePath(member.name).name
                if member.isfile() and _MESSAGE.fullmatch(name) and not name.startswith("."):
                    limits.at_most(_MESSAGE_BYTES, member.size, f"bytes in {member.name}")
                    file = archive.extractfile(member)
                    assert file is not None
                    yield file.read()
                elif not member.isdir():
                    self._unread.append(member.name)
        if not self._kinds and self._unread:
            raise UserError(f"it holds no file named *.binproto, only {some(self._unread)}")

    def _chunk(self, scenario: Any, stated_kind: int) -> Chunk:
        if scenario.id in self.scenes:
            raise UserError(f"scene {scenario.id} is there twice")
        kind = JOINT if scenario.HasField("joint") else MARGINAL
        self._kinds |= {kind, stated_kind or kind}
        if len(self._kinds) > 1:
            raise UserError(f"it is partly marginal and partly joint, by its submission_type or at scene {scenario.id}")
        modes = self._joint_modes(scenario) if kind == JOINT else self._marginal_modes(scenario)
        if not modes:
            raise UserError(f"scene {scenario.id} has no prediction")
        for mode in modes:
            if not len(mode.path.x) == len(mode.path.y) == len(_POINT_STEPS):
                raise UserError(
                    f"track {mode.track} of scene {scenario.id} has a path of {len(mode.path.x)} x and "
                    f"{len(mode.path.y)} y, not {len(_POINT_STEPS)} of each: one every half second"
                )
        confidences = [mode.confidence for mode in modes]
        self._confidences += confidences
        points = np.array([[list(mode.path.x), list(mode.path.y)] for mode in modes]).swapaxes(1, 2)
        tracks = [str(mode.track) for mode in modes]
        return Chunk([scenario.id] * len(modes), tracks, np.abs(confidences), at_every_step(points))

    def _marginal_modes(self, scenario: Any) -> list[_Mode]:
        agents = scenario.marginal.agents
        if len({agent.id for agent in agents}) < len(agents):
            raise UserError(f"scene {scenario.id} has a track twice")
        return [
            _Mode(agent.id, mode.confidence, mode.path)
            for agent in agents
            for mode in self._first_modes(agent.modes, scenario.id)
        ]

    def _joint_modes(self, scenario: Any) -> list[_Mode]:
        worlds = self._first_modes(scenario.joint.worlds, scenario.id)
        pairs = {tuple(sorted(agent.id for agent in world.agents)) for world in worlds}
        if len(pairs) > 1 or any(len(pair) != 2 or pair[0] == pair[1] for pair in pairs):
            raise UserError(f"the joint modes of scene {scenario.id} are not all of the same two tracks")
        return [_Mode(agent.id, world.confidence, agent.path) for world in worlds for agent in world.agents]

    def _first_modes(self, modes: Sequence[Any], scene_id: str) -> Sequence[Any]:
        if len(modes) > WAYMO.modes:
            self._with_more_modes[scene_id] = None
        return modes[: WAYMO.modes]


def at_every_step(points: np.ndarray) -> np.ndarray:
    """Join the points by straight lines: [paths, 16, 2] -> [paths, 80, 2]. The first segment is extended back."""
    steps = np.arange(WAYMO.pred_len)
    segment = np.clip(np.searchsorted(_POINT_STEPS, steps) - 1, 0, None)
    share = ((steps - _POINT_STEPS[segment]) / np.diff(_POINT_STEPS)[segment])[:, None]
    return (1 - share) * points[:, segment] + share * points[:, segment + 1]


# --- Writing ---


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
        kind = waymo_format.JOINT if spec.interactive else waymo_format.MARGINAL
        self._about = waymo_format.SubmissionMessage(kind=kind, **dict.fromkeys(_TRUTHS, False))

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
        """Write the header, and return a function that appends a scene. Joined messages read as one."""
        file.write(self._about.SerializeToString())

        def add(forecast: Forecast) -> None:
            file.write(self._message(forecast).SerializeToString())

        return add

    def _message(self, forecast: Forecast) -> Any:
        message = waymo_format.SubmissionMessage()
        scenario = message.scenarios.add(id=forecast.scene_id)
        ids = [_as_number(track, forecast.scene_id) for track in forecast.track_ids]
        xy, confidence, is_mode = submitted_modes(forecast, self.spec, self.spec.modes)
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
