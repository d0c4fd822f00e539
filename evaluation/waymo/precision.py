"""Average precision, over the modes of all scenes. They are ranked once, so a bootstrap's draw needs no sorting."""

from enum import IntEnum

import numpy as np


class Outcome(IntEnum):
    """Of one mode. Where confidences tie, the lower comes first."""

    MISS = 0
    FURTHER_MATCH = 1  # of a group that has a more confident match: false in mAP, and left out of soft mAP
    FIRST_MATCH = 2


def outcomes(matches: np.ndarray) -> np.ndarray:
    """[groups, modes], the most confident first -> the same shape, of Outcome."""
    is_first = matches.cumsum(1) == 1
    return np.where(matches, np.where(is_first, Outcome.FIRST_MATCH, Outcome.FURTHER_MATCH), Outcome.MISS)


class Ranking:
    """The modes of the groups that share a type and a shape."""

    def __init__(self, confidence: np.ndarray, outcome: np.ndarray, leads: np.ndarray, scene: np.ndarray) -> None:
        """Each is [modes]. `leads` marks one mode of each group."""
        order = np.lexsort((outcome, -confidence))
        self._scene = scene[order]
        self._scene_of_group = scene[leads]
        self._first_matches = np.flatnonzero(outcome[order] == Outcome.FIRST_MATCH)
        self._further_matches = np.flatnonzero(outcome[order] == Outcome.FURTHER_MATCH)
        self._further_before = np.searchsorted(self._further_matches, self._first_matches)

    def average_precisions(self, times: np.ndarray) -> tuple[float, float] | None:
        """The plain and the soft one, with each scene counted so many `times`. None if that leaves no group."""
        groups = times[self._scene_of_group].sum()
        if not groups:
            return None
        weight = times[self._scene]

        # Recall rises only at a first match, so the curve is needed only there.
        gained = weight[self._first_matches]
        true = gained.cumsum()
        ranked = weight.cumsum()[self._first_matches]
        further = np.append(0, weight[self._further_matches].cumsum())[self._further_before]

        def area(counted: np.ndarray) -> float:
            precision = true / np.maximum(counted, 1)
            best_later = np.maximum.accumulate(precision[::-1])[::-1]
            return float((gained * best_later).sum() / groups)

        return area(ranked), area(ranked - further)
