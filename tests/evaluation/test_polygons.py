import numpy as np
import pytest
from matplotlib.path import Path

from evaluation.metrics.displacement import in_any_polygon


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_matplotlib_even_on_edges_and_corners(seed):
    random = np.random.default_rng(seed)
    polygons = [random.integers(0, 8, (corners, 2)).astype(float) for corners in (3, 5, 9)]
    points = np.concatenate([random.integers(-1, 18, (200, 2)) / 2, random.uniform(-1, 9, (200, 2))])
    expected = np.any([Path(polygon).contains_points(points) for polygon in polygons], 0)
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(in_any_polygon(points, polygons), expected)


def test_a_point_that_is_not_finite_is_outside_and_leaves_the_others_alone():
    square = np.array([[0.0, 0.0], [2, 0], [2, 2], [0, 2]])
    points = np.array([[np.nan, 1], [1, 1], [1, np.nan], [-np.inf, 1], [1, np.inf], [-1, 1]])
    assert in_any_polygon(points, [square]).tolist() == [False, True, False, False, False, False]
    assert not in_any_polygon(points, []).any()
