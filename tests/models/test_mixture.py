"""The mixture as a distribution, and the modes that are chosen from it."""

import math

import pytest
import torch

from benchmarks.pairing import cluster, draw_ends
from data.collate import batch_of
from data.store import Store
from models.routecast.jit import without_loops
from models.routecast.mixture import DEGREES_OF_FREEDOM, END, Mixture, counted_waypoints
from models.routecast.modes import components_as_modes
from tests.models.made_up import modes_in_either_form
from tests.support import predictor_for
from utils.devices import as_on_a_gpu

ALL_VALID = torch.ones(1, 2, dtype=torch.bool)


def mixture_of(weights, ends, scale=(1.0, 0.5), angle=0.7, correlation=(0.8, 0.3)):
    """One target with two waypoints. The first lies half way, and has half the scale."""
    count, progress = len(weights), torch.tensor([[0.5], [1.0]])
    return Mixture(
        log_weight=torch.tensor([weights]).log(),
        mean=torch.tensor([ends], dtype=torch.float32)[:, :, None] * progress,
        direction=torch.tensor([math.cos(angle), math.sin(angle)]).expand(1, count, 2, 2),
        scale=(torch.tensor(scale) * progress).expand(1, count, 2, 2),
        correlation=torch.tensor(correlation).expand(1, count, 2),
    )


def repeated(mixture, count):
    return Mixture(*(values.expand(count, *values.shape[1:]) for values in mixture))


def end_log_likelihood(mixture, waypoints, valid):
    return mixture.log_likelihoods(waypoints, counted_waypoints(valid))[END]


def test_the_density_of_the_end_sums_to_one():
    axis = torch.arange(-40, 40, 0.25)
    ends = torch.cartesian_prod(axis, axis)
    mixture = repeated(mixture_of([0.7, 0.3], [(5, 0), (-3, 4)]), len(ends))
    density = end_log_likelihood(mixture, ends[:, None].expand(-1, 2, -1), ALL_VALID.expand(len(ends), -1)).exp()
    assert density.sum().item() * 0.25**2 == pytest.approx(1, abs=1e-3)


def test_a_paths_likelihood_is_that_of_a_student_t_with_the_full_covariance():
    mixture, path = mixture_of([1.0], [(6, 2)], angle=0), torch.tensor([[[2.0, 1.5], [7, 1]]])
    scale = mixture.scale.flatten()  # x and y at the first waypoint, and then at the second
    carried = torch.diag(torch.tensor([0.8, 0.3]), 2)
    covariance = (torch.eye(4) + carried + carried.T) * scale * scale[:, None]
    error = (path - mixture.mean[:, 0]).flatten()
    freedom = DEGREES_OF_FREEDOM
    constant = math.lgamma(freedom / 2 + 2) - math.lgamma(freedom / 2) - 2 * math.log(freedom * math.pi)
    tail = (freedom / 2 + 2) * (1 + error @ covariance.inverse() @ error / freedom).log()
    expected = constant - covariance.logdet() / 2 - tail
    assert mixture.log_likelihood(path, ALL_VALID).item() == pytest.approx(expected.item(), abs=1e-4)


def test_steps_that_are_not_valid_count_for_nothing():
    mixture, valid = mixture_of([0.7, 0.3], [(5, 0), (-3, 4)]), torch.tensor([[True, False]])
    near, far = (torch.tensor([[[2.0, 0], [end, 0]]]) for end in (5, 500))
    assert mixture.log_likelihood(near, valid) == mixture.log_likelihood(far, valid)
    assert mixture.log_likelihood(near, valid) == end_log_likelihood(mixture, far, valid)


@pytest.mark.usefixtures("either_form")
def test_distant_components_each_get_a_mode_and_their_own_probability():
    ends = [(60, 0), (0, 60), (-60, 0)]
    modes = modes_in_either_form(mixture_of([0.5, 0.3, 0.2], ends), 3, 3)
    order = modes.prob[0].argsort(descending=True)
    torch.testing.assert_close(modes.prob[0, order], torch.tensor([0.5, 0.3, 0.2]), atol=1e-3, rtol=0)
    torch.testing.assert_close(modes.waypoints[0, order], mixture_of([1] * 3, ends).mean[0], atol=0.3, rtol=0)


@pytest.mark.usefixtures("either_form")
def test_sharp_components_that_are_far_apart_keep_their_places():
    ends = [(150, 20), (0, 0), (-40, 90)]
    modes = modes_in_either_form(mixture_of([0.5, 0.3, 0.2], ends, scale=(0.03, 0.03)), 3, 3)
    order = modes.prob[0].argsort(descending=True)
    torch.testing.assert_close(modes.waypoints[0, order, -1], torch.tensor(ends).float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("choose", [lambda mixture: modes_in_either_form(mixture, 4, 1), components_as_modes])
@pytest.mark.usefixtures("either_form")
def test_probabilities_and_errors_are_those_of_random_draws(choose):
    torch.manual_seed(0)
    mixture = mixture_of([0.1, 0.6, 0.2, 0.1], [(8, 0), (9, 1), (12, 0), (5, 6)], scale=(2.0, 1.0))
    modes = choose(mixture)
    error_m, best = (draw_ends(mixture, 40_000) - modes.waypoints[:, :, -1]).norm(dim=2).min(1)
    torch.testing.assert_close(modes.prob[0], best.bincount() / len(best), atol=0.05, rtol=0)
    assert (modes.prob * modes.error[..., -1]).sum().item() == pytest.approx(error_m.mean().item(), rel=0.1)


@pytest.mark.usefixtures("either_form")
def test_rounding_in_a_mixture_does_not_grow_into_other_modes():
    torch.manual_seed(0)
    ends = torch.randn(400, 8, 1, 2) * torch.tensor([4.0, 0.5])
    mixture = repeated(mixture_of([1.0] * 8, [(30, 0)] * 8), len(ends))
    mixture = mixture._replace(mean=mixture.mean + ends, log_weight=(2 * torch.randn(400, 8)).log_softmax(1))
    rounded = mixture._replace(mean=mixture.mean + 1e-5 * torch.randn_like(mixture.mean))
    ours, theirs = (modes_in_either_form(one, 6, 4).waypoints for one in (mixture, rounded))
    moved_m = (ours - theirs).abs().flatten(1).amax(1)
    assert moved_m.quantile(0.99) < 1e-3 and moved_m.max() < 5e-3


@without_loops()
def test_blocks_of_targets_change_nothing(monkeypatch):
    mixture = repeated(mixture_of([0.5, 0.3, 0.2], [(9, 0), (5, 5), (12, 1)]), 5)
    mixture = mixture._replace(mean=mixture.mean * torch.arange(1, 6).view(-1, 1, 1, 1))
    whole = modes_in_either_form(mixture, 4, 3)
    monkeypatch.setattr("models.routecast.modes._PAIRS_PER_BLOCK", 600)
    torch.testing.assert_close(modes_in_either_form(mixture, 4, 3), whole, rtol=0, atol=1e-4)


def test_a_cpu_skips_absent_routes_and_changes_nothing(features):
    scenes = list(Store(features / "av2" / "val"))[:3]
    predictor = predictor_for("routecast", "av2")
    routes = predictor.net.pre_process(batch_of(scenes)).view.routes.is_real.sum(1)
    assert len(routes.unique()) > 2
    skipping = predictor.predict(scenes)
    with as_on_a_gpu():  # which works out every route
        of_every_route = predictor.predict(scenes)
    for ours, expected in zip(skipping, of_every_route, strict=True):
        torch.testing.assert_close((ours.xy, ours.prob), (expected.xy, expected.prob), rtol=0, atol=1e-3)


@pytest.mark.usefixtures("either_form")
def test_chosen_modes_beat_the_heaviest_components_and_come_close_to_clustering_many_draws():
    torch.manual_seed(0)
    mixture = mixture_of([0.3, 0.3, 0.25, 0.15], [(10, 0), (10.5, 0), (11, 0), (4, 9)], scale=(2.0, 0.5))
    draws = draw_ends(mixture, 20_000)
    chosen, heaviest, clustered = (
        (draws - ends).norm(dim=2).amin(1).mean()
        for ends in (
            modes_in_either_form(mixture, 3, 4).waypoints[0, :, -1],
            mixture.mean[0, :3, -1],
            cluster(draws, 3)[:, 0],
        )
    )
    assert chosen < 0.7 * heaviest and chosen < 1.05 * clustered
