"""The layers that QCNet, EMP and HiVT share, against their plain forms."""

import math

import pytest
import torch
from torch import nn

from models.attention import KeysAndValues, attend_along, group_edges
from models.inputs import rounded
from models.layers import ThinNorms, drop
from models.qcnet import WaveLinear

HEADS, HEAD_WIDTH, WIDTH = 2, 3, 5


@pytest.mark.parametrize(("cpu_slots", "blocks"), [(1, 20), (24, 6), (10**4, 2)])
def test_attention_in_blocks_equals_attention_receiver_by_receiver(cpu_slots, blocks):
    torch.manual_seed(0)
    is_edge = torch.rand(30, 12) < torch.linspace(-0.3, 1, 30)[torch.randperm(30), None]
    receiver, sender = is_edge.nonzero().unbind(1)
    shapes = [(len(sender), WIDTH), (30, 4, HEADS, HEAD_WIDTH), (12, WIDTH), *2 * [(6, 2 * WIDTH)], (6,)]
    embedding, query, senders, *maps = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    maps = KeysAndValues(*maps)
    edges = group_edges(receiver, sender, [11, 30], embedding, cpu_slots=cpu_slots).embedded(lambda one: one.scalars)
    assert len(edges.blocks) >= blocks and not is_edge.any(1).all()

    plain = []
    for row in range(30):
        inputs = torch.cat([embedding[receiver == row], senders[is_edge[row]]], 1)
        key = (inputs @ maps.key_weight.T).view(-1, HEADS, HEAD_WIDTH)
        value = (inputs @ maps.value_weight.T + maps.value_bias).view(-1, HEADS, HEAD_WIDTH)
        weight = (torch.einsum("qhd,shd->qhs", query[row], key) / math.sqrt(HEAD_WIDTH)).softmax(2)
        plain.append(torch.einsum("qhs,shd->qhd", weight, value).flatten(1))
    results = torch.stack(plain), attend_along(edges, query, senders, maps, 0.0)
    torch.testing.assert_close(attend_along(edges.first(11), query[:11], senders, maps, 0.0), results[0][:11])
    with_gradients = [(one, *torch.autograd.grad(one.sin().sum(), leaves)) for one in results]
    torch.testing.assert_close(*with_gradients, rtol=1e-4, atol=1e-4)


def test_a_dropped_edge_takes_its_values_bias_with_it():
    torch.manual_seed(0)
    rows = torch.arange(4000)
    maps = KeysAndValues(torch.zeros(1, 1), torch.ones(1, 1), torch.full((1,), 2.0))
    heard = attend_along(group_edges(rows, 0 * rows, [4000]), torch.ones(4000, 1, 1, 1), torch.ones(1, 1), maps, 0.25)
    assert heard.unique().tolist() == [0, 4] and (heard == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("chance", [0, 0.1, 0.7, 1])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(chance):
    torch.manual_seed(0)
    kept = drop(torch.ones(4, 50_000).T, chance)
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([chance] * 4, abs=0.01)
    assert kept.mean() == pytest.approx(float(chance < 1), abs=0.02)


@pytest.mark.parametrize("fastest", [0.0, 0.3, 3.0, 30.0])
def test_waves_from_a_grid_are_as_exact_as_float32(fastest):
    torch.manual_seed(0)
    omega, x = torch.linspace(-fastest, fastest / 2, 8).requires_grad_(), torch.rand(20_000) * 6 - 3
    rows_seen = []
    waves = WaveLinear(lambda waves: rows_seen.append(len(waves)) or waves, omega, x)(x)
    phase = x.double()[:, None] * omega
    exact = torch.cat([phase.cos(), phase.sin(), x[:, None]], 1)
    assert sum(rows_seen) < len(x) / 10 and (waves - exact).abs().max() < 1e-5
    weight = torch.randn(exact.shape)
    ours, theirs = (torch.autograd.grad((one * weight).sum(), omega)[0] for one in (waves, exact))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(("omega", "value"), [(math.nan, 1.0), (1.0, math.inf), (1e30, 1.0)])
def test_waves_that_no_grid_can_hold_are_worked_out_directly(omega, value):
    x, omega = torch.tensor([0.0] * 99 + [value]), torch.tensor([omega])
    torch.testing.assert_close(WaveLinear(nn.Identity(), omega, x)(x)[:, 0], (x * omega).cos(), equal_nan=True)


def test_a_thin_norm_equals_its_linear_and_its_norm():
    torch.manual_seed(0)
    linears, norms = [nn.Linear(2, 16) for _ in range(2)], [nn.LayerNorm(16) for _ in range(2)]
    for parameter in (parameter for norm in norms for parameter in norm.parameters()):
        nn.init.normal_(parameter)
    x = torch.randn(2, 300, 2) * torch.logspace(-4, 2.5, 300)[:, None]
    thin = ThinNorms(linears, norms)
    plain = torch.stack([norm(linear(rows)) for linear, norm, rows in zip(linears, norms, x, strict=True)])
    torch.testing.assert_close(thin.factors(x) @ thin.matrix.mT, plain, rtol=0, atol=1e-5)


def test_positions_are_rounded_as_argoverses_are_but_far_ones_keep_their_millimetres():
    offset = torch.tensor([[0.1234567, -20.7654321]], dtype=torch.float64)
    city, utm = (
        torch.tensor([origin], dtype=torch.float64) for origin in ([12_345.6, -987.1], [5e5 + 0.1, 4.5e6 + 0.2])
    )
    assert torch.equal(rounded(city + offset, city), (city + offset).float() - city.float())
    assert (rounded(utm + offset, utm) - offset).abs().max() < 4e-3
