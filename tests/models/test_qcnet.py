"""What QCNet's golden numbers cannot see."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from data.collate import batch_of
from data.map_builder import MapBuilder
from data.road_map import Element, Link, Part
from data.synthetic import Synthetic
from loader.predictor import run_network
from tests.models.made_up import add_lane, listed, scene_of, track
from tests.support import loader_for, needs_cuda, predictor_for
from utils.errors import UserError

ALONE = [track("a", 0, 0, [-1, 0])]
MARKS = """DASH_SOLID_YELLOW DASH_SOLID_WHITE DASHED_WHITE DASHED_YELLOW DOUBLE_SOLID_YELLOW DOUBLE_SOLID_WHITE
DOUBLE_DASH_YELLOW DOUBLE_DASH_WHITE SOLID_YELLOW SOLID_WHITE SOLID_DASH_WHITE SOLID_DASH_YELLOW SOLID_BLUE NONE
UNKNOWN"""


def graph_of(tracks, builder=None, agents="all"):
    net = loader_for("qcnet", "av2", "net.pl2a_radius=50", "net.time_span=10", "net.num_t2m_steps=30").get_model()
    return net.pre_process(batch_of([scene_of(tracks, builder)], agents))


def some_batch(items="147", agents="all"):
    return batch_of([Synthetic(3, data_ver="av2").read(item) for item in items], agents)


def test_each_type_of_agent_has_its_row():
    names = "vehicle pedestrian motorcyclist cyclist bus static background construction riderless_bicycle unknown"
    names = [*names.split(), "truck", "traffic_cone"]
    tracks = [track(chr(ord("a") + place), place, 0, [-1, 0], kind=name) for place, name in enumerate(names)]
    assert graph_of(tracks).tokens.kind.tolist() == [*range(10), 0, 5]


def test_each_mark_and_each_type_of_lane_has_its_row():
    builder, types = MapBuilder(), ["VEHICLE", "BIKE", "BUS", "TRAM"] * 4
    for place, mark in enumerate([*MARKS.split(), "ZIGZAG"]):
        add_lane(builder, place, (0, place), (5, place), (mark, "NONE"), source_type=types[place])
    polygons = graph_of(ALONE, builder).polygons
    assert polygons.point_kind.view(16, 3).tolist() == [[mark, 13, 16] for mark in [*range(15), 14]]
    assert polygons.point_side.tolist() == [0, 1, 2] * 16 and polygons.kind.tolist() == [0, 1, 2, 0] * 4


@pytest.mark.parametrize(("rise_m", "centre_points"), [(0, 2), (3, 3)])
@pytest.mark.parametrize("first_edge_y", [1, -1])
def test_a_crossing_is_measured_in_space_and_read_in_both_directions(rise_m, centre_points, first_edge_y):
    builder = MapBuilder()
    builder.add_element(0, Element.CROSSING)
    builder.add_line(Part.FIRST_EDGE, [(0, first_edge_y, 0), (4, first_edge_y, rise_m)])
    builder.add_line(Part.SECOND_EDGE, [(0, -first_edge_y, 0), (4, -first_edge_y, rise_m)])
    polygons = graph_of(ALONE, builder).polygons
    assert polygons.poses.xy.tolist() == [[0, 0], [4, 0]]
    assert polygons.poses.heading.tolist() == pytest.approx([0, math.pi])
    assert polygons.point_kind.tolist() == [15, 15, *[16] * centre_points] * 2
    edges, second = listed(polygons.from_points), 2 + centre_points
    bearings = [edges[pair][0][1] for pair in ((0, 0), (1, 0), (second, 1), (second + 1, 1))]
    assert bearings == pytest.approx([math.pi / 2, -math.pi / 2] * 2)


def test_a_lane_without_a_centre_line_gets_one_midway_with_a_vertex_every_two_metres():
    builder = add_lane(add_lane(MapBuilder(), 0, (1, 5), (8, 5), centre=False), 1, (0, 0), (9, 0))
    polygons = graph_of(ALONE, builder).polygons
    assert polygons.point_length[polygons.point_side == 2].tolist() == [1.75] * 4 + [9]
    assert polygons.poses.xy.tolist() == [[1, 5], [0, 0]]


def test_a_link_holds_one_way_at_any_distance_and_the_higher_of_two_counts():
    builder = add_lane(MapBuilder(), "first", (0, 0), (5, 0))
    for kind, other in [(Link.SUCCESSOR, "far"), (Link.SUCCESSOR, "near"), (Link.PREDECESSOR, "absent")]:
        builder.add_link(kind, other)
    add_lane(builder, "far", (400, 0), (405, 0))
    add_lane(builder, "near", (5, 0), (9, 0))
    add_lane(builder, "beside", (0, 3), (5, 3))
    for kind, other in [(Link.RIGHT_NEIGHBOUR, "first"), (Link.PREDECESSOR, "first"), (Link.PREDECESSOR, "near")]:
        builder.add_link(kind, other)
    types = {pair: category for pair, (_, category) in listed(graph_of(ALONE, builder).polygons.from_polygons).items()}
    assert types == {(1, 0): 2, (2, 0): 2, (3, 0): 0, (0, 2): 0, (3, 2): 0, (0, 3): 4, (2, 3): 1}


@pytest.mark.parametrize(("short_m", "is_within"), [(0, False), (0.01, True)])
def test_a_radius_is_strict(short_m, is_within):
    builder = MapBuilder()
    for name, y in enumerate([0, 50 - short_m, short_m - 150]):
        add_lane(builder, name, (0, y), (1, y))
    others = [track("b", 50 - short_m, 0, [-1, 0]), track("c", short_m - 150, 0, [-1, 0])]
    graph = graph_of(ALONE + others, builder, "focal")
    assert ((2, 0) in listed(graph.polygons.from_polygons)) == is_within
    assert (
        ((1, 0) in listed(graph.tokens.senders.polygons))
        == ((1, 0) in listed(graph.tokens.senders.agents))
        == is_within
    )
    assert len(listed(graph.target_senders.polygons)) == 2 + is_within
    assert len(listed(graph.target_senders.agents)) == 1 + is_within


def test_the_turn_between_two_polygons_is_wrapped():
    builder = MapBuilder()
    for name, heading in enumerate([3.0, -3.0]):
        add_lane(builder, name, (0, name), (10 * math.cos(heading), name + 10 * math.sin(heading)))
    edges = listed(graph_of(ALONE, builder).polygons.from_polygons)
    assert [edges[1, 0][0][2], edges[0, 1][0][2]] == pytest.approx([2 * math.pi - 6, 6 - 2 * math.pi], abs=1e-5)


def test_an_agent_at_rest_has_angles_of_zero():
    assert graph_of([track("a", 0, 0, [-1, 0], heading=-2.5)]).tokens.scalars[0].tolist() == pytest.approx(
        [0] * 4, abs=1e-9
    )


def test_fewer_targets_need_fewer_tokens_and_get_the_same_forecast():
    tracks = [track(name, 40 * place, 0, range(-49, 1), vy=0.1) for place, name in enumerate("abcdefgh")]
    stages = {agents: graph_of(tracks, agents=agents).tokens.stages for agents in ("focal", "all")}
    assert stages["all"] == [(8 * 40, 8 * 40), (8 * 30, 8 * 30)]
    assert stages["focal"] == [(3 * 40 + 3 * 11, 2 * 40 + 3 * 11), (2 * 30 + 3, 30 + 3)]
    predictor, scene = predictor_for("qcnet", "av2"), scene_of(tracks)
    np.testing.assert_allclose(predictor(scene, "focal").xy[0], predictor(scene).xy[0], rtol=0, atol=1e-4)


def test_the_first_state_of_the_gru_is_learnt():
    net = loader_for("qcnet", "av2", "net.g_pred_len=3").get_model().eval()  # a long path would forget it
    inputs = net.pre_process(batch_of([scene_of(ALONE)]))
    before = net(inputs)
    torch.nn.init.ones_(net.decoder.traj_emb_h0)
    after = net(inputs)
    assert torch.equal(before["proposal"], after["proposal"]) and (before["xy"] - after["xy"]).abs().max() > 0.01


def test_each_loss_term_trains_only_its_own_heads():
    loader, batch = loader_for("qcnet", "av2"), some_batch("1")
    net = loader.get_model()
    terms = loader.get_loss_fn()(net(net.pre_process(batch)), batch)
    heads = {name: part.mlp[0].weight for name, part in net.decoder.named_children() if name.startswith("to_")}
    for term, word in {"reg_loss_propose": "propose", "reg_loss_refine": "refine", "cls_loss": "pi"}.items():
        gradients = torch.autograd.grad(terms[term], list(heads.values()), retain_graph=True, allow_unused=True)
        reached = [name for name, gradient in zip(heads, gradients, strict=True) if gradient is not None]
        assert reached == [name for name in heads if word in name]


def test_the_loss_of_a_batch_takes_each_steps_mean_over_all_its_targets():
    loader, batch = loader_for("qcnet", "av2"), some_batch()
    valid = batch.future.valid.clone()
    valid[0, :, 20:], valid[1, 1:, 50:], valid[:, :, 30] = False, False, False
    batch = batch.changed(future=replace(batch.future, valid=valid))
    net, loss_fn = loader.get_model(), loader.get_loss_fn()
    out = {name: value.detach() for name, value in net(net.pre_process(batch)).items()}

    by_step, at_the_end = [[] for _ in range(60)], []
    for row, (scene, agent) in enumerate(out["index"].tolist()):
        truth, seen = (batch.future.xy[scene, agent] - out["anchor"][row]) @ out["frame"][row], valid[scene, agent]
        winner = (out["proposal"][row] - truth).norm(dim=2)[:, seen].sum(1).argmin()
        cost = -torch.distributions.Laplace(out["xy"][row], out["scale"][row]).log_prob(truth).sum(2)
        for step in seen.nonzero()[:, 0]:
            by_step[step].append(cost[winner, step].item())
        if seen[-1]:
            at_the_end.append(-(out["prob"][row] * (-cost[:, -1].double()).exp()).sum().log().item())
    terms = loss_fn(out, batch)
    assert terms["reg_loss_refine"] == pytest.approx(sum(np.mean(costs) for costs in by_step if costs) / 60, rel=1e-5)
    assert terms["cls_loss"] == pytest.approx(np.mean(at_the_end), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_recomputing_works_in_half_precision(device):
    loader, batch = loader_for("qcnet", "av2", "net.recompute=true", device=device), some_batch("1")
    net = loader.get_model()
    loader.get_loss_fn()(run_network(net, batch, loader.device, "bf16"), batch)["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


def test_dropout_acts_in_training_alone_and_recomputing_repeats_it():
    batch, results = some_batch("1"), []
    for settings in ([], ["net.recompute=true"]):
        loader = loader_for("qcnet", "av2", *settings)
        net = loader.get_model()
        out = net(net.pre_process(batch))
        results.append(torch.autograd.grad(loader.get_loss_fn()(out, batch)["loss"], list(net.parameters())))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)

    calm = loader_for("qcnet", "av2", "net.dropout=0").get_model()
    without_dropout = calm(calm.pre_process(batch))["xy"]
    assert not torch.equal(out["xy"], without_dropout)
    assert torch.equal(net.eval()(net.pre_process(batch))["xy"], without_dropout)


@pytest.mark.parametrize("model", ["qcnet", "emp_m"])
def test_a_batch_without_the_whole_map_or_without_headings_is_refused(model):
    net, scene = loader_for(model, "av2").get_model(), scene_of(ALONE)
    with pytest.raises(UserError, match="whole map"):
        net.pre_process(batch_of([scene.without_map()]))
    with pytest.raises(UserError, match="measured headings"):
        net.pre_process(batch_of([replace(scene, tracks=replace(scene.tracks, heading=None, velocity=None))]))
