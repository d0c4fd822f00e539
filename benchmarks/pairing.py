"""python -m benchmarks.pairing: the `world_minfde` of worlds that are made from marginal Routecast without training.

Futures of a scene are drawn with every agent independent of the others, and are then clustered into K worlds.
"""

import argparse

import torch
from torch import Tensor
from torch.nn import functional as F

from data.collate import batch_of
from data.scene import Scene
from data.store import Store
from loader import Predictor
from models.base import local_truth
from models.routecast.mixture import DEGREES_OF_FREEDOM, Mixture
from models.routecast.network import Routecast
from utils.errors import UserError, run_script
from utils.geometry import from_axes, length

DRAWS = 600
_ITERATIONS = 15
_SMOOTHING_M = 0.05  # without it, a centre would never leave the draw that it starts on


def draw_ends(mixture: Mixture, draws: int) -> Tensor:
    """Draw end points from the mixture, [draws, targets, 2], in each target's frame."""
    target = torch.arange(len(mixture.mean))
    component = torch.multinomial(mixture.log_weight.exp(), draws, replacement=True).T
    mean, scale, direction = (
        values[target, component, -1] for values in (mixture.mean, mixture.scale, mixture.direction)
    )
    chi_square = torch.distributions.Chi2(DEGREES_OF_FREEDOM).sample((*component.shape, 1))
    student_t = torch.randn_like(mean) / (chi_square / DEGREES_OF_FREEDOM).sqrt()
    return mean + from_axes(student_t * scale, direction)


def cluster(ends: Tensor, worlds: int) -> Tensor:
    """Cluster by K-medians of the mean distance over the agents: [draws, targets, 2] -> [worlds, targets, 2]."""
    centres = ends[:worlds]
    for _ in range(_ITERATIONS):
        distance_m = length(ends[:, None] - centres)  # [draws, worlds, targets]
        is_nearest = F.one_hot(distance_m.mean(2).argmin(1), worlds)
        pull = is_nearest[..., None] / (distance_m + _SMOOTHING_M) + 1e-9
        centres = torch.einsum("dwt,dta->wta", pull / pull.sum(0), ends)
    return centres


@torch.no_grad()
def world_minfde(net: Routecast, scene: Scene) -> float:
    batch = batch_of([scene], "complete")
    out = net(net.pre_process(batch))
    truth, valid = local_truth(out, batch)
    stays = valid.all(1)
    worlds = cluster(draw_ends(out["mixture"], DRAWS)[:, stays], net.num_modes)
    return float(length(worlds - truth[stays, -1]).mean(1).min())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pairing", description=__doc__)
    parser.add_argument("split", help="a split's folder, such as features/av1/val")
    parser.add_argument("checkpoint")
    args = parser.parse_args(argv)

    net = Predictor.from_checkpoint(args.checkpoint, "cpu").net
    if not isinstance(net, Routecast):
        raise UserError(f"{args.checkpoint} holds a {type(net).__name__}, and drawing futures needs Routecast.")
    torch.manual_seed(0)
    store = Store(args.split)
    errors_m = [world_minfde(net, store[index]) for index in range(len(store))]
    print(f"world_minfde {sum(errors_m) / len(errors_m):.4f} over {len(store)} scenes")


if __name__ == "__main__":
    run_script(main)
