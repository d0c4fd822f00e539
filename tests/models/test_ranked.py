"""Routecast's ordered list of modes."""

from dataclasses import replace

import pytest
import torch

from models.routecast.mixture import Mixture
from models.routecast.ranked import choose_ranked_modes
from models.routecast.settings import RoutecastSettings

LIST = RoutecastSettings(g_ranks=(1, 2, 4), g_by_mean_error=True)
TIME = torch.arange(1, 13) / 12


def mixture_of(weights, sideways_m):
    """One target, whose narrow components go 30 m ahead and so far to the left at each waypoint."""
    mean = torch.stack([30 * TIME.expand_as(sideways_m), sideways_m], -1)[None]
    along = torch.tensor([1.0, 0.0]).expand_as(mean)
    return Mixture(torch.tensor([weights]).log(), mean, along, torch.full_like(mean, 0.05), 0.9 + 0 * mean[:, :, 0])


def test_each_length_of_the_list_is_good_and_the_probabilities_tell_its_order():
    ends = torch.tensor([20.0, 0.0, 1.0, -3.0])
    modes = choose_ranked_modes(mixture_of([0.2, 0.4, 0.3, 0.1], ends[:, None] * TIME), 4, LIST)
    first, second, *others = modes.waypoints[0, :, -1, 1].tolist()
    assert -0.2 < first < 1.2
    assert second == pytest.approx(20, abs=0.2)  # it is less probable than the third, but adds more
    assert min(others) == pytest.approx(-3, abs=0.2)
    assert (modes.prob.diff() < 0).all() and modes.prob.sum() == pytest.approx(1, abs=1e-4)


def test_the_data_set_says_whether_the_mean_or_the_final_error_counts():
    swerve = 8 * (TIME * torch.pi).sin()
    mixture = mixture_of([0.4, 0.4, 0.2], torch.stack([swerve, -swerve, 2 * TIME]))
    by_mean, by_end = (
        choose_ranked_modes(mixture, 2, replace(LIST, g_ranks=(2,), g_by_mean_error=flag)).waypoints[0, :, :, 1]
        for flag in (True, False)
    )
    assert by_mean[:, 5].abs().min() > 6 and by_mean[:, -1].max() < 1
    assert by_end[:, -1].max() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("modes", [1, 3, 25])
def test_any_number_of_modes_can_be_asked_for(modes):
    chosen = choose_ranked_modes(mixture_of([0.5, 0.5], torch.stack([TIME, -TIME])), modes, LIST)
    assert chosen.waypoints.shape == (1, modes, 12, 2) and all(part.isfinite().all() for part in chosen)
    assert (chosen.prob.diff() < 0).all()
