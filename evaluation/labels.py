"""The published labels of Argoverse 2's test split."""

from pathlib import Path

import numpy as np

from data.vocabulary import Kind, Role
from evaluation.path_table import FOCAL_COLUMN, PathTable
from evaluation.truth import Truth
from utils.errors import UserError


class LabelFile(PathTable):
    def __init__(self, path: Path) -> None:
        super().__init__(path, ("gt_trajectory_x", "gt_trajectory_y", FOCAL_COLUMN))

    def paths(self, scene_id: str, steps: int) -> dict[str, np.ndarray]:
        """Each track's true path, [steps, 2]. A row may be repeated, but not contradicted."""
        return self._one_path_each(scene_id, self.read(scene_id), steps)

    def truth(self, scene_id: str, steps: int, agents: str) -> Truth:
        """From the labels alone, which do not say what kind an agent is."""
        tracks = self.read(scene_id)
        paths = self._one_path_each(scene_id, tracks, steps)
        flagged = [track for track, (_, is_focal) in tracks.items() if is_focal.any()]
        focal = flagged if len(flagged) == 1 else []
        if agents == "focal" and not focal:
            if len(paths) > 1:
                raise UserError(
                    f"the labels have several tracks in scene {scene_id}, and do not say which is focal. "
                    "Add --features_dir, or --agents scored."
                )
            focal = list(paths)
        others = [] if agents == "focal" else [track for track in paths if track not in focal]
        role = np.array([Role.FOCAL] * len(focal) + [Role.SCORED] * len(others))
        xy = np.array([paths[track] for track in focal + others])
        return Truth(scene_id, focal + others, np.full(len(xy), Kind.UNKNOWN), role, xy, np.ones(xy.shape[:2], bool))

    def _one_path_each(
        self, scene_id: str, tracks: dict[str, tuple[np.ndarray, np.ndarray]], steps: int
    ) -> dict[str, np.ndarray]:
        paths = {}
        for track, (rows, _) in tracks.items():
            if (rows != rows[0]).any():
                raise UserError(f"{self.path} has different labels for track {track} of scene {scene_id}.")
            paths[track] = rows[0, :steps]
        return paths
