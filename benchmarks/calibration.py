"""python -m benchmarks.calibration: how often the modes that are given 10%, 20% and 30% turn out to be the best."""

import argparse

import numpy as np

from data.scene import select_agents
from data.store import Store
from evaluation.metrics.displacement import errors_m
from loader import Predictor
from utils.errors import run_script

PROBABILITIES = (0.1, 0.2, 0.3)
HALF_WIDTH = 0.05  # a mode counts for a probability if it is given no more than this above or below
_STANDARD_ERRORS = 1.96  # of a 95% interval


def given_and_best(predictor: Predictor, store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each scored agent's modes, and whether each ends nearest to the truth."""
    given, is_best = [], []
    for index in range(len(store)):
        scene = store[index]
        forecast = predictor.predict(scene, scene.spec.agents)
        future = np.s_[select_agents(scene, scene.spec.agents), scene.obs_len :]
        _, final_m = errors_m(forecast.xy - scene.origin, scene.tracks.xy[future], scene.tracks.valid[future])
        given.append(forecast.prob)
        is_best.append(np.arange(final_m.shape[1]) == final_m.argmin(1, keepdims=True))
    return np.concatenate(given).ravel(), np.concatenate(is_best).ravel()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("split", help="a split's folder, such as features/av1/val")
    parser.add_argument("checkpoints", nargs="+", help="their modes are counted together")
    args = parser.parse_args(argv)

    store = Store(args.split)
    runs = [given_and_best(Predictor.from_checkpoint(path), store) for path in args.checkpoints]
    given, is_best = np.concatenate(runs, axis=1)
    for probability in PROBABILITIES:
        near = np.abs(given - probability) <= HALF_WIDTH
        if not near.any():
            print(f"no mode is given about {probability:.0%}")
            continue
        share = is_best[near].mean()
        modes_a_run = near.sum() / len(runs)  # the runs share their scenes, so more of them narrow nothing
        margin = _STANDARD_ERRORS * np.sqrt(share * (1 - share) / modes_a_run)
        print(f"{near.sum()} modes, given {given[near].mean():.1%} on average: best in {share:.1%} ± {margin:.1%}")


if __name__ == "__main__":
    run_script(main)
