"""Routes on maps that are small enough to work out by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from data.collate import batch_of
from data.map_builder import links_by_position
from data.scene import Scene
from data.store import Store
from models.routecast.jit import without_loops
from models.routecast.routes import POINTS_BEHIND, lay_on, project
from tests.support import loader_for, predictor_for

ANGLES = np.linspace(0, np.pi / 2, 20)
APPROACH = [(-40, 0), (10, 0)]
STRAIGHT_ON = [(10, 0), (90, 0)]
LEFT_TURN = [*zip(10 + 10 * np.sin(ANGLES), 10 - 10 * np.cos(ANGLES), strict=True), (20, 80)]
NEXT_LANE = [(-40, -3.5), (90, -3.5)]
ONCOMING = [(90, 3.5), (-40, 3.5)]
FAR_AWAY = [(-40, 30), (90, 30)]


def scene_with(*lanes):
    """One car, which drives along the x axis at 10 m/s and is now at the origin."""
    tracks = pd.DataFrame({"track_id": "car", "timestep": range(20), "x": np.arange(-19.0, 1), "y": 0.0})
    return Scene.from_dataframe(tracks, list(lanes))


def routes_of(scene):
    net = loader_for("routecast", "av1", "net.n_routes=5", "net.n_hops=7", "net.mirror_view=false").get_model()
    return net.pre_process(batch_of([scene])).view.routes


def ends_of(routes):
    """Of the real routes along lanes."""
    return routes.xy[0, 1:, -1][routes.is_real[0, 1:]].numpy()


@pytest.mark.usefixtures("either_form")
def test_a_fork_and_the_next_lane_give_routes_and_other_lanes_do_not():
    routes = routes_of(scene_with(APPROACH, STRAIGHT_ON, LEFT_TURN, NEXT_LANE, ONCOMING, FAR_AWAY))
    length_m = 1.25 * (10 * 3 + 2.2 * 3**2 / 2)
    after_the_turn_m = length_m - 10 - 5 * np.pi
    expected = [(length_m, 0), (20, 10 + after_the_turn_m), (length_m, -3.5)]
    np.testing.assert_allclose(ends_of(routes), expected, atol=0.1)
    np.testing.assert_allclose(routes.xy[0, 0, [POINTS_BEHIND, -1]], [(0, 0), (length_m, 0)], atol=1e-3)


@pytest.mark.usefixtures("either_form")
def test_a_lane_that_is_given_twice_is_one_route_and_goes_straight_on_where_it_ends():
    routes = routes_of(scene_with(APPROACH, APPROACH))
    (end,) = ends_of(routes)
    assert end[0] > 40 and abs(end[1]) < 1e-3
    assert torch.equal(routes.pieces[0, 1] > 0, routes.xy[0, 1, :, 0] <= 10)


@pytest.mark.usefixtures("either_form")
def test_without_lanes_there_is_only_the_free_route():
    assert routes_of(scene_with()).is_real.tolist() == [[True, False, False, False, False, False]]


@pytest.mark.usefixtures("either_form")
def test_a_ring_of_lanes_is_followed_round():
    angles = np.linspace(0, 2 * np.pi, 60)
    routes = routes_of(scene_with(list(zip(6 * np.sin(angles), 6 - 6 * np.cos(angles), strict=True))))
    radius_m = (routes.xy[0, 1, POINTS_BEHIND:] - torch.tensor([0, 6])).norm(dim=1)
    np.testing.assert_allclose(radius_m, 6, atol=0.25)


def test_coordinates_along_a_route_lead_back_to_the_point():
    routes = routes_of(scene_with(APPROACH, STRAIGHT_ON, LEFT_TURN))
    along, left = torch.tensor([-5.0, 4, 18, 40]).expand(1, 6, -1), torch.tensor([1.0, -2, 0.5, 1]).expand(1, 6, -1)
    points, _ = lay_on(routes, along, left)
    place, _ = project(routes, points[:, 2])
    np.testing.assert_allclose(points[0, 2, -1], (19, 40 - 5 * np.pi), atol=0.1)
    np.testing.assert_allclose(place[0, 2], torch.stack([along, left], -1)[0, 2], atol=0.1)


def test_links_by_position_join_ends_to_starts_but_never_turn_back():
    ends = [((0, 0), (10, 0)), ((10.3, 0.2), (20, 0)), ((10, 0), (15, 8)), ((10, 0), (0, 0.1)), ((11, 0), (20, 5))]
    xy = np.array([np.linspace(start, end, 11) for start, end in ends], np.float32)
    assert sorted(links_by_position(xy).tolist()) == [[0, 1], [0, 2]]


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_lanes_without_links_give_the_forecast_of_those_with_them(features, data_ver):
    predictor, scene = predictor_for("routecast", data_ver), Store(features / data_ver / "val")[0]
    unlinked = replace(scene, lanes=replace(scene.lanes, links=scene.lanes.links[:0]))
    assert len(scene.lanes.links)
    np.testing.assert_allclose(predictor(unlinked).xy, predictor(scene).xy, rtol=0, atol=1e-3)


@without_loops()
def test_searching_the_lanes_in_blocks_changes_nothing(features, monkeypatch):
    predictor, scene = predictor_for("routecast", "av1"), Store(features / "av1" / "val")[0]
    at_once = predictor(scene)
    monkeypatch.setattr("models.inputs._PAIRS_AT_ONCE", 0)
    monkeypatch.setattr("models.inputs._PAIRS_PER_BLOCK", 2 * len(scene.lanes.xy))
    np.testing.assert_array_equal(predictor(scene).xy, at_once.xy)
