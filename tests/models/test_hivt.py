"""What HiVT's golden numbers cannot see."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from data.collate import batch_of
from data.map_builder import MapBuilder
from data.vocabulary import Flag
from models.hivt import headings
from tests.models.made_up import add_lane, listed, scene_of, track
from tests.support import loader_for
from utils.errors import UserError


def batch_with(tracks, builder=None):
    return batch_of([scene_of(tracks, builder, "av1")])


def graph_of(tracks, builder=None):
    return loader_for("hivt_64").get_model().pre_process(batch_with(tracks, builder))


@pytest.mark.parametrize(("ego_speed", "fallback"), [(-1.0, [0, -1]), (0.0, [1, 0]), (None, [1, 0])])
def test_a_heading_is_the_last_move_else_the_ego_vehicles_else_the_citys_x_axis(ego_speed, fallback):
    tracks = [track("a", 5000, 5000, [-9, 0], vx=-1.0), track("b", 5001, 5000, [0])]
    tracks += [track("c", 5002, 5000, [-1, 0], vy=1e-5), track("d", 5003, 5000, [-1, 0], vy=ego_speed or 0.0)]
    batch = batch_with(tracks)
    batch = batch.changed(ego=torch.tensor([[False, False, False, ego_speed is not None]]))
    assert headings(batch)[0, :3].tolist() == [[-1, 0], fallback, fallback]


@pytest.mark.parametrize(("short_m", "is_within"), [(0, False), (0.01, True)])
def test_the_radius_is_strict_and_a_segment_is_judged_by_its_start(short_m, is_within):
    builder = add_lane(add_lane(MapBuilder(), 0, (0, 50 - short_m), (0, 10)), 1, (5, 0), (90, 0))
    graph = graph_of([track("a", 0, 0, [-1, 0]), track("b", short_m - 50, 0, [-1]), track("c", 900, 0, [0])], builder)
    assert len(listed(graph.from_tracks)) == is_within and len(listed(graph.from_lanes)) == 1 + is_within
    assert listed(graph.from_agents).keys() == {(0, 1), (1, 0)}


def test_a_lane_without_a_centre_line_is_refused():
    with pytest.raises(UserError, match="1 lanes of scene scene have none"):
        graph_of([track("a", 0, 0, [0])], add_lane(MapBuilder(), 0, (0, 0), (5, 0), centre=False))


def test_each_flag_has_its_own_row():
    builder, flags = MapBuilder(), [Flag.TRAFFIC_CONTROL, Flag.TURN_LEFT, Flag.TURN_RIGHT, Flag.INTERSECTION]
    for place, flag in enumerate(flags):
        add_lane(builder, place, (0, place), (5, place), flags=np.arange(len(Flag)) == flag)
    categories = [category for _, category in listed(graph_of([track("a", 0, 0, [0])], builder).from_lanes).values()]
    assert [np.unravel_index(one, (2, 3, 2)) for one in categories] == [(0, 0, 1), (0, 1, 0), (0, 2, 0), (1, 0, 0)]


def test_the_loss_of_a_batch_is_a_mean_over_its_steps_and_one_over_its_agents():
    first = [track("a", 0, 0, range(-19, 31), vx=0.1), track("b", 3, 0, range(31)), track("c", 6, 0, [-1, 0])]
    second = [track("a", 0, 0, range(-1, 6), vy=0.3), track("b", 3, 0, [-7, 0, 9])]
    scenes = [replace(scene_of(tracks, data_ver="av1"), id=str(i)) for i, tracks in enumerate((first, second))]
    loader = loader_for("hivt_64")
    net, loss_fn = loader.get_model().eval(), loader.get_loss_fn()

    def losses(batch):
        return loss_fn(net(net.pre_process(batch)), batch)

    (a, b), both = (losses(batch_of([scene])) for scene in scenes), losses(batch_of(scenes))
    assert loss_fn.counts(batch_of(scenes)).tolist() == [36, 3]
    torch.testing.assert_close(both["reg_loss"], (30 * a["reg_loss"] + 6 * b["reg_loss"]) / 36)
    torch.testing.assert_close(both["cls_loss"], (a["cls_loss"] + 2 * b["cls_loss"]) / 3)
    assert torch.autograd.grad(both["cls_loss"], net.decoder.loc[0].weight, allow_unused=True) == (None,)


def test_dropout_acts_in_training_alone():
    batch = batch_with([track("a", 0, 0, range(-19, 1), vx=0.1), track("b", 3, 0, range(-5, 1))])
    net, calm = loader_for("hivt_64").get_model(), loader_for("hivt_64", "av1", "net.dropout=0").get_model()
    without_dropout = calm(calm.pre_process(batch))["xy"]
    assert not torch.equal(net(net.pre_process(batch))["xy"], without_dropout)
    assert torch.equal(net.eval()(net.pre_process(batch))["xy"], without_dropout)
