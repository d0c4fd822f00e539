import itertools

import numpy as np
import pytest

from data.spec import SPECS
from data.store import Store
from evaluation.forecast import Forecast, ensemble, form_worlds
from evaluation.intervals import bootstrap
from evaluation.metrics.base import Rules
from evaluation.metrics.displacement import Av1Displacement, Displacement, leaves_area
from evaluation.truth import Truth, manoeuvre, truth_of
from tests.support import official_av2, write_submission
from utils.errors import UserError


def score(xy, prob, truth, data_ver="av1", k=6, miss_m=2.0):
    metric = (Av1Displacement if data_ver == "av1" else Displacement)(Rules(SPECS[data_ver], k, miss_m))
    known = Truth("1", ["a"], np.zeros(1), np.zeros(1), truth[None], np.ones((1, len(truth)), bool))
    values = metric.rows(known, Forecast("1", ["a"], xy[None], np.array([prob])))
    return {name: value.item() for name, value in values.items()}


def resting_at(*points, steps=30):
    return np.repeat(np.array(points, float)[:, None], steps, 1)


def test_the_worked_case():
    modes = resting_at((5, 0), (2, 0), (0, 0))
    modes[0, -1] = 1, 0
    metrics = score(modes, [0.2, 0.6, 0.1], np.zeros((30, 2)), k=2)
    expected = {"minade_k": 4.866667, "minfde_k": 1, "mr_k": 0, "brier_fde_k": 1.5625, "p_fde_k": 2.386294}
    expected |= {"lowest_ade_k": 2, "brier_fde_1": 2, "brier_ade_k": 5.429167, "p_ade_k": 6.252961, "p_mr_k": 0.75}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("error_m", "missed"), [(1.99, 0), (2.0, 0), (2.01, 1)])
def test_a_miss_is_strictly_beyond_the_threshold(error_m, missed):
    assert score(resting_at((error_m, 0)), [1.0], np.zeros((30, 2)))["mr_k"] == missed


def assert_official(truth, random):
    official = official_av2("datasets.motion_forecasting.eval.metrics")
    xy, prob = truth + random.normal(0, 0.3, (6, 60, 2)).cumsum(1), random.dirichlet(np.ones(6))
    ours, best = score(xy, prob, truth, "av2"), official.compute_fde(xy, truth).argmin()
    theirs = {
        "minade_k": official.compute_ade(xy, truth)[best],
        "lowest_ade_k": official.compute_ade(xy, truth).min(),
        "minfde_k": official.compute_fde(xy, truth)[best],
        "minfde_1": official.compute_fde(xy, truth)[prob.argmax()],
        "mr_k": float(official.compute_is_missed_prediction(xy, truth)[best]),
        "brier_fde_k": official.compute_brier_fde(xy, truth, prob)[best],
        "brier_ade_k": official.compute_brier_ade(xy, truth, prob)[official.compute_ade(xy, truth).argmin()],
    }
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_random_cases_equal_the_official_packages(seed):
    random = np.random.default_rng(seed)
    assert_official(random.normal(size=(60, 2)).cumsum(0), random)


def test_real_cases_equal_the_official_packages(real):
    store = Store(real / "av2" / "val")
    for i in range(len(store)):
        assert_official(truth_of(store[i], "focal").xy[0], np.random.default_rng(i))


def test_worlds_are_the_most_probable_combinations_without_a_collision():
    random = np.random.default_rng(0)
    xy, prob = random.uniform(0, 5, (3, 6, 1, 2)), random.dirichlet(np.ones(6), 3)
    choices = [(range(3), choice) for choice in itertools.product(range(6), repeat=3)]
    safe = [c for c in choices if all(np.linalg.norm(a - b) >= 1 for a, b in itertools.combinations(xy[c], 2))]
    best = sorted(safe, key=lambda c: -prob[c].prod())[:6]
    assert best != sorted(choices, key=lambda c: -prob[c].prod())[:6]
    worlds, joint = form_worlds(xy, prob, 6, None, 1.0)
    np.testing.assert_array_equal(worlds, np.stack([xy[c] for c in best], 1))
    np.testing.assert_allclose(joint * sum(prob[c].prod() for c in best), [prob[c].prod() for c in best])


def test_an_ensemble_merges_near_modes_by_weight():
    one = Forecast("s", ["a"], resting_at((0, 0), (10, 0))[None], np.array([[0.75, 0.25]]))
    two = Forecast("s", ["a"], resting_at((12, 0), (1, 0))[None], np.array([[0.75, 0.25]]))
    merged = ensemble([one, two], modes=2)
    assert merged.xy[0, :, -1, 0] == pytest.approx([0.25, 11.5]) and merged.prob[0] == pytest.approx([0.5, 0.5])


def test_the_interval_is_about_two_standard_errors():
    values = np.random.default_rng(1).normal(5, 2, 900)
    estimate = bootstrap({"x": (values, np.ones(900))})["x"]
    assert (estimate["high"] - estimate["low"]) / 2 == pytest.approx(1.96 * values.std() / 30, rel=0.1)


@pytest.mark.parametrize(
    ("radius", "turn", "name"), [(1, 1, "stationary"), (300, 0.1, "straight"), (10, 1.5, "left"), (10, -1.5, "right")]
)
def test_manoeuvres(radius, turn, name):
    angle = np.linspace(0, turn, 30)
    assert manoeuvre(radius * np.stack([np.cos(angle), np.sin(angle)], 1)) == name


def test_a_mode_may_cross_from_one_area_into_another():
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    paths = np.array([[[0.5, 0.5], [1.5, 1.5]], [[0.5, 0.5], [0.5, 1.5]]])
    assert leaves_area(paths, [square, square + 1]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("ids", "xy", "message"),
    [
        (["1"], np.zeros((1, 6, 60, 2)), "lacks scenes 2"),
        (["1", "2", "3"], np.zeros((1, 6, 60, 2)), "surplus scenes 3"),
        (["1", "2", "2"], np.zeros((1, 6, 60, 2)), "is it there twice"),
        (["1", "2"], np.zeros((1, 6, 59, 2)), "59 points"),
        (["1", "2"], np.full((1, 6, 60, 2), np.nan), "not finite"),
    ],
)
def test_a_faulty_submission_never_takes_its_name(tmp_path, ids, xy, message):
    with (
        pytest.raises(UserError, match=message),
        write_submission(tmp_path / "entry.parquet", "av2", ["1", "2"]) as add,
    ):
        for name in ids:
            add(Forecast(name, ["a"], xy, np.full((1, 6), 1 / 6)))
    assert not list(tmp_path.iterdir())
