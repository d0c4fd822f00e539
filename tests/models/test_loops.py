"""Routecast's compiled loops give the results of its tensor forms."""

import errno
import importlib
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from benchmarks.models import OperatorCount
from data.collate import batch_of
from data.readers.waymo import read_scenario
from data.spec import WAYMO
from data.store import Store
from data.vocabulary import Flag
from loader.predictor import run_network
from models.inputs import Motion
from models.routecast import jit
from models.routecast.jit import soft_weight, without_loops
from models.routecast.mixture import ABSENT_LOGIT, Mixture
from models.routecast.network import Routecast
from models.routecast.routes import LaneBatch, SearchState, build_graph, find_routes
from models.routecast.routes_cpu import graph_in_loops, routes_in_loops
from models.routecast.view import headings_and_nearby_pieces
from tests.made_up_waymo import scenario
from tests.models.made_up import modes_in_either_form
from tests.support import loader_for
from utils.geometry import direction_of, unit


def in_both_forms(work):
    with torch.no_grad():
        in_loops = work()
        with without_loops():
            return in_loops, work()


def everything_of(net, batch):
    inputs = net.eval().pre_process(batch)
    out = net(inputs)
    return inputs.view, inputs.features, out["mixture"], net.post_process(out)


def random_mixture(targets=40, components=12, waypoints=5):
    """Each target has one to three routes of four components."""
    torch.manual_seed(0)
    progress = torch.linspace(0.2, 1, waypoints)[:, None]
    is_absent = torch.arange(components) >= 4 * torch.randint(1, 4, (targets, 1))
    return Mixture(
        log_weight=(torch.randn(targets, components) + ABSENT_LOGIT * is_absent).log_softmax(1),
        mean=(30 + 5 * torch.randn(targets, components, 1, 2)) * progress,
        direction=direction_of(torch.randn(targets, components, waypoints)),
        scale=(0.2 + 2 * torch.rand(targets, components, 1, 2)) * progress,
        correlation=torch.rand(targets, components, 2),
    )


def tangled_lanes(scenes=3, pieces=30, links=120):
    """Straight pieces, linked at random: with rings, links given twice, padding and more forks than are kept."""
    torch.manual_seed(0)
    starts, chords = 4 * torch.randn(scenes, pieces, 1, 2), 8 * torch.randn(scenes, pieces, 1, 2)
    xy = starts + chords * torch.linspace(0, 1, 11)[:, None]
    pairs = torch.randint(pieces, (scenes, links, 2))
    pairs[0, links // 6 :] = -1
    flags, valid = torch.rand(scenes, pieces, len(Flag)) < 0.5, torch.ones(scenes, pieces, dtype=torch.bool)
    return LaneBatch(xy, flags, valid, pairs)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
@pytest.mark.parametrize("settings", [["net.n_hops=7"], ["net.n_routes=2", "net.unit_m=0.5", "net.mirror_view=false"]])
def test_routes_features_and_forecasts_are_the_same(any_features, data_ver, settings):
    net, store = loader_for("routecast", data_ver, *settings).get_model(), Store(any_features / data_ver / "val")
    batch = batch_of([store[index] for index in range(3)])
    in_loops, expected = in_both_forms(lambda: everything_of(net, batch))
    assert len(expected[0].routes.is_real.sum(1).unique()) > 2
    torch.testing.assert_close(in_loops, expected, rtol=1e-4, atol=2e-3)


def test_signals_are_the_same():
    net, batch = loader_for("routecast", "waymo").get_model(), batch_of([read_scenario(scenario("a"), WAYMO)])
    in_loops, expected = in_both_forms(lambda: everything_of(net, batch)[0].routes)
    assert expected.signal.any()
    torch.testing.assert_close((in_loops.signal, in_loops.to_signal), (expected.signal, expected.to_signal))


def test_the_graph_and_the_search_are_the_same_in_a_tangle_of_lanes():
    lanes = tangled_lanes()
    graph = build_graph(lanes)
    torch.testing.assert_close(graph_in_loops(lanes), graph)

    heading = direction_of(torch.randn(200))
    targets = SearchState(3 * torch.randn(200, 2), heading, unit(torch.randn(200, 2)), 10 + 50 * torch.rand(200))
    nearby = torch.rand(200, len(graph.xy)).argsort(1)[:, :12]
    found, expected = (search(graph, nearby, targets, 5, 4) for search in (routes_in_loops, find_routes))
    assert set(expected.is_real.sum(1).tolist()) >= {0, 5} and torch.equal(found.is_real, expected.is_real)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[found.is_real], theirs[found.is_real], rtol=0, atol=1e-4)


@pytest.mark.parametrize("use_heading", [False, True])
def test_headings_and_nearby_pieces_are_the_same_in_a_tangle_of_lanes(use_heading):
    lanes = tangled_lanes()
    lanes.valid[1, 5:] = lanes.valid[2] = False
    lanes.xy[0, 3] = 0.0  # a piece without a direction
    scene, now, velocity = torch.arange(60) % 3, 3 * torch.randn(60, 2), torch.randn(60, 2)
    motion = Motion(None, now, None, velocity, velocity, direction_of(torch.randn(60)), None)
    settings = replace(loader_for("routecast", "av1").get_model().settings, use_heading=use_heading)
    in_loops, expected = in_both_forms(lambda: headings_and_nearby_pieces(lanes, scene, motion, settings))
    torch.testing.assert_close(in_loops, expected)


def test_a_link_to_no_piece_raises_an_error():
    lanes = tangled_lanes()
    lanes.links[-1, 0, 0] = lanes.xy.shape[1]
    with pytest.raises(IndexError):
        graph_in_loops(lanes)


@pytest.mark.parametrize("modes", [1, 2, 5, 6, 20])
def test_any_number_of_modes_is_the_same(modes):
    mixture = random_mixture()
    in_loops, expected = in_both_forms(lambda: modes_in_either_form(mixture, modes, 4))
    torch.testing.assert_close(in_loops, expected, rtol=0, atol=2e-3)


def test_a_targets_modes_do_not_depend_on_the_others():
    mixture = random_mixture()
    alone = modes_in_either_form(Mixture._make(values[7:8] for values in mixture), 5, 4)
    assert all(
        torch.equal(one, of_all[7:8]) for one, of_all in zip(alone, modes_in_either_form(mixture, 5, 4), strict=True)
    )


@pytest.mark.parametrize("field", Mixture._fields)
def test_a_fault_in_one_mixture_is_passed_on_to_that_target_alone(field):
    mixture = random_mixture(targets=3)
    getattr(mixture, field)[1, 0] = torch.nan
    assert modes_in_either_form(mixture, 6, 4).waypoints.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_the_quick_exponential_is_close():
    logits = np.linspace(-40, 0, 401, dtype=np.float32)
    weights = np.array([soft_weight(logit) for logit in logits])
    assert np.abs(weights - np.exp(logits)).max() < 1e-5 and (weights > 0).all() and weights[-1] == 1


def test_a_cpu_takes_the_loops_unless_a_gradient_is_wanted(features):
    net, batch = loader_for("routecast", "av1").get_model(), batch_of([Store(features / "av1" / "val")[0]])

    def operator_calls():
        with OperatorCount() as count:
            everything_of(net, batch)
        return count.calls

    in_loops, in_tensors = in_both_forms(operator_calls)
    assert in_loops < 0.7 * in_tensors

    batch.observed.xy.requires_grad_()
    view, _, _, forecast = everything_of(net, batch)
    for values in (view.routes.xy, forecast["agent_traj"], forecast["agent_prob"]):
        (gradient,) = torch.autograd.grad(values.square().sum(), batch.observed.xy, retain_graph=True)
        assert gradient.any()


def test_only_a_forecast_of_a_network_that_allows_it_runs_in_inference_mode(features):
    class Subclass(Routecast):
        pass

    loader, batch = loader_for("routecast", "av1"), batch_of([Store(features / "av1" / "val")[0]])

    def is_in_inference_mode(net):
        return run_network(net, batch, loader.device, "fp32")["tokens"].is_inference()

    assert not is_in_inference_mode(loader.get_model().eval())
    with torch.no_grad():
        assert is_in_inference_mode(loader.get_model().eval())
        assert not is_in_inference_mode(loader.get_model().train())
        assert not is_in_inference_mode(Subclass(loader.config["net"], "cpu").eval())


def test_stored_machine_code_is_not_used_after_a_change_in_another_file(tmp_path, monkeypatch):
    header = "from models.routecast.jit import compiled\n"
    (tmp_path / "callee.py").write_text(f"{header}from constant import SIZE\n@compiled\ndef size(): return SIZE")
    (tmp_path / "caller.py").write_text(f"{header}from callee import size\n@compiled\ndef twice(): return 2 * size()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def result_and_whether_it_was_stored(size):
        (tmp_path / "constant.py").write_text(f"SIZE = {size}")
        importlib.invalidate_caches()
        twice = importlib.import_module("caller").twice
        outcome = twice(), bool(twice.stats.cache_hits)
        for name in ("caller", "callee", "constant"):
            del sys.modules[name]
        return outcome

    assert [result_and_whether_it_was_stored(size) for size in (1, 1, 3)] == [(2, False), (2, True), (6, False)]


def doubled(number):
    return 2 * number


@pytest.mark.parametrize("fault", ["*.nbi", "*.nbc", "full"])
def test_a_cache_that_is_damaged_or_full_only_costs_a_compilation(tmp_path, monkeypatch, fault):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def anew():
        doubled.__qualname__ = "doubled"
        return jit.compiled(doubled)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if fault == "full":
        monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "_open_for_write", full)
        assert anew()(2) == 4 and not list(tmp_path.rglob("*.nb?"))
        return
    anew()(1)
    (path,) = tmp_path.rglob(fault)
    path.write_bytes(path.read_bytes()[:40])
    assert anew()(2) == 4
    assert (mended := anew())(3) == 6 and mended.stats.cache_hits
