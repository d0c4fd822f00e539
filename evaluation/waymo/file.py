"""Anyone's Waymo submission, as a prediction file."""

import gzip
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from data import limits
from data.readers.waymo.messages import JOINT, MARGINAL, Submission
from data.spec import WAYMO
from evaluation.path_table import Chunk
from evaluation.predictions import PredictionFile
from evaluation.waymo.entry import point_steps
from utils.errors import UserError, some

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
                submission = Submission.FromString(content)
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
    """[paths, 16, 2] -> [paths, 80, 2]. The first segment also gives the steps before the first point."""
    steps = np.arange(WAYMO.pred_len)
    segment = np.clip(np.searchsorted(_POINT_STEPS, steps) - 1, 0, None)
    share = ((steps - _POINT_STEPS[segment]) / np.diff(_POINT_STEPS)[segment])[:, None]
    return (1 - share) * points[:, segment] + share * points[:, segment + 1]
