"""What EMP's golden numbers cannot see."""

import math

import numpy as np
import pytest
import torch

from data.collate import batch_of
from data.map_builder import MapBuilder
from data.road_map import Element, Part
from models.emp import CrossLayer
from tests.models.made_up import add_lane, scene_of, track
from tests.support import loader_for, predictor_for

WHOLE = range(-49, 61)


def road():
    return add_lane(MapBuilder(), 0, (-20, 0), (18, 0))


def views_of(tracks, builder):
    return loader_for("emp_m", "av2").get_model().pre_process(batch_of([scene_of(tracks, builder)]))


@pytest.mark.parametrize(
    ("start", "end", "lanes"), [((160, 0), (170, 0), 0), ((140, 140), (145, 145), 0), ((149, 0), (170, 0), 1)]
)
def test_a_lane_must_reach_the_square_on_the_citys_axes_and_the_one_on_the_targets(start, end, lanes):
    views = views_of([track("a", 0, 0, [0], heading=math.pi / 4)], add_lane(MapBuilder(), 0, start, end))
    assert len(views.lanes.points) == lanes


def test_a_point_out_of_range_moves_to_the_target_and_keeps_the_agents_there():
    tracks = [track("a", 0, 0, [0]), track("b", 0, 4, [0]), track("c", 0, 6, [0]), track("d", 146, 1, [0])]
    views = views_of(
        [*tracks, track("e", 149, 20, [0]), track("f", 146, 0, [-1])], add_lane(MapBuilder(), 0, (145, 0), (164, 0))
    )
    assert views.lanes.pose.tolist() == [[154.5, 0, 1, 0]]
    assert views.lanes.points[0, 5:7].tolist() == [[-4.5, 0, 1], [-154.5, 0, 0]]
    assert views.agents.in_batch.tolist() == [0, 1, 3]


def test_a_lane_is_resampled_in_space_and_one_without_boundaries_is_its_centre_line():
    builder = MapBuilder()
    builder.add_element(0, Element.LANE)
    builder.add_line(Part.CENTRE, [(0, 0, 0), (6, 0, 8), (15, 0, 8)])
    lanes = views_of([track("a", 0, 0, [0])], builder).lanes
    assert (lanes.points[0, :, 0] + lanes.pose[0, 0]).tolist() == pytest.approx(
        [*np.arange(10) * 0.6, *range(6, 16)], abs=1e-5
    )


def test_now_is_the_last_observed_step_even_after_a_gap():
    views = views_of([track("a", 0, 0, [-49, -48, -1, 0, 1, 2], vx=1.0, kind="bus")], road())
    assert views.anchor.tolist() == [[0, 0]] and views.agents.kind.tolist() == [0]
    steps = views.agents.steps[0]
    assert steps[:, 0].nonzero()[:, 0].tolist() == [1, 49] and steps[:, 3].nonzero()[:, 0].tolist() == [0, 1, 48, 49]


@pytest.mark.parametrize("model", ["emp_m", "emp_d"])
def test_any_target_is_predicted_as_if_it_were_the_focal_agent(model):
    tracks = [track("a", 0, 1, WHOLE, vx=0.5), track("b", 9, -1, WHOLE, vy=0.2, heading=1), track("c", 3, 0, [-1, 0])]
    predictor = predictor_for(model, "av2")
    as_other = predictor(scene_of(tracks, road())).take(["b"])
    np.testing.assert_allclose(as_other.xy, predictor(scene_of(tracks, road(), focal="b"), "focal").xy, atol=1e-4)


def test_the_loss_counts_the_seen_steps_of_the_focal_agent_and_of_its_moving_kinds_of_neighbour():
    focal, walker = track("a", 0, 0, range(-49, 41), vx=0.1), track("b", 2, 1, range(-3, 8), kind="pedestrian")
    scenes = [scene_of([focal, track("c", 4, 1, WHOLE, kind="static"), *more], road()) for more in ([], [walker])]
    loader = loader_for("emp_m", "av2")
    net, loss_fn = loader.get_model(), loader.get_loss_fn()
    for count, expected in ((1, [40, 1, 0]), (2, [80, 2, 7])):
        batch = batch_of(scenes[:count])
        out = net(net.pre_process(batch))
        assert [int(count) for _, count in loss_fn.terms(out, batch).values()] == expected
        assert loss_fn(out, batch)["loss"].isfinite() and len(out["xy"]) == count


def test_attention_over_no_lanes_sums_to_zero():
    layer, x = CrossLayer(loader_for("emp_d", "av2").get_model().settings, 0.0), torch.randn(1, 6, 16)
    expected = layer.feed_forward(layer.norm1(x) + layer.attn.out_proj(torch.zeros(16)))
    torch.testing.assert_close(layer(x, torch.randn(1, 2, 16), torch.zeros(1, 2, dtype=torch.bool)), expected)


def test_a_branch_is_dropped_whole_and_more_often_along_each_stack():
    net = loader_for("emp_d", "av2", "net.encoder_depth=3").get_model().net
    for stack in (net.h_embed, net.blocks, net.decoder.agent_blks, net.decoder.lane_blks):
        assert [layer.drop_chance for layer in stack] == [0, 0.1, 0.2]
    kept = net.blocks[2].dropped(torch.ones(4000, 3, 2)).flatten(1)
    assert kept.unique(dim=0).tolist() == [[0] * 6, [1.25] * 6] and kept.mean() == pytest.approx(1, abs=0.03)
    assert net.eval().blocks[2].dropped(torch.ones(100, 1, 1)).all()
