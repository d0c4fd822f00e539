"""The worst small change to the focal agent's observed track, by projected gradient ascent."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batch import Batch
from data.vocabulary import STEP_S
from utils.arrays import last_seen
from utils.errors import UserError
from utils.gather import dict_gather_v1
from utils.geometry import at_step, bernstein, length, unit

ACCELERATION_M_S2 = 3.0  # the most that a disturbance may add
_ORDER = 3
_ITERATIONS = 12
_MOVING_M_S = 0.5


class Perturbation(nn.Module):
    """A cubic Bézier curve of offsets for each scene. Bounding its control points bounds every offset."""

    basis: Tensor

    def __init__(self, obs_len: int, bound_m: float, step_s: float = STEP_S) -> None:
        super().__init__()
        self.bound_m, self.duration_s = bound_m, (obs_len - 1) * step_s
        self.register_buffer("basis", bernstein(_ORDER, torch.linspace(0, 1, obs_len)), persistent=False)
        self.control = nn.Parameter(torch.zeros(0, _ORDER + 1, 2))

    def forward(self, scenes: Tensor) -> Tensor:
        """Return the offsets of these scenes: [scenes] -> [scenes, steps, 2]."""
        return self.basis @ self.control[scenes]

    def assign(self, control: Tensor) -> None:
        """Take these control points, drawn in to the bound and straightened until the curve can be driven."""
        control = control.detach().to(self.basis.device)
        control = control * (self.bound_m / length(control)).clamp(max=1)[..., None]
        acceleration = _ORDER * (_ORDER - 1) * length(control.diff(n=2, dim=1)).amax(1) / self.duration_s**2
        line = control[:, :1].lerp(control[:, -1:], torch.linspace(0, 1, _ORDER + 1, device=control.device)[:, None])
        self.control = nn.Parameter(line.lerp(control, (ACCELERATION_M_S2 / acceleration).clamp(max=1)[:, None, None]))


def disturb(batch: Batch, offsets: Tensor, agent: Tensor) -> Batch:
    """Move one agent of each scene, [scenes], in its observed steps. Its velocities and headings follow."""
    past = batch.observed
    focal = past.valid & (torch.arange(past.valid.shape[1], device=offsets.device) == agent[:, None])[..., None]
    past = replace(past, xy=past.xy + offsets[:, None] * focal[..., None])
    if past.velocity is not None and past.heading is not None:
        step_s = batch.spec.step_s if batch.spec else STEP_S
        change = torch.gradient(offsets, spacing=step_s, dim=1)[0][:, None] * focal[..., None]
        moving = length(past.velocity) > _MOVING_M_S
        (x, y), (dx, dy) = past.velocity.unbind(-1), change.unbind(-1)
        turn = torch.atan2(x * dy - y * dx, torch.where(moving, x * (x + dx) + y * (y + dy), 1)) * moving
        past = replace(past, velocity=past.velocity + change, heading=past.heading + turn)
    return batch.changed(observed=past)


class Attack:
    """Finds each scene's worst disturbance, `batch_size` scenes at a time. `pipeline` takes a batch to forecasts.

    It gets only a `batch` without futures. `labelled` has the same scenes with theirs, to measure the error by.
    """

    def __init__(
        self, pipeline: nn.Module, obs_len: int, bound_m: float, batch_size: int, seed: int = 0, step_s: float = STEP_S
    ) -> None:
        self.pipeline, self.batch_size, self.seed = pipeline, batch_size, seed
        self.perturbation: Any = Perturbation(obs_len, bound_m, step_s)

    def noise(self, batch: Batch, labelled: Batch) -> Batch:
        """Disturb a batch by the same size and smoothness as `worst`, in random directions."""
        self.perturbation.to(batch.origin.device).assign(self._random_control(batch))
        return disturb(batch, self._offsets(batch).detach(), labelled.role.argmin(1))

    def worst(self, batch: Batch, labelled: Batch) -> Batch:
        """Disturb a batch so that its `minfde_k` is as high as can be found."""
        self.perturbation.to(batch.origin.device)
        parts = -(-len(batch) // self.batch_size)
        offsets = list(map(self._ascend, batch.split(parts), labelled.split(parts)))
        return disturb(batch, dict_gather_v1(offsets, batch.origin.device), labelled.role.argmin(1))

    @torch.enable_grad()
    def _ascend(self, batch: Batch, labelled: Batch) -> Tensor:
        """Return the offsets with the highest `minfde_k` that gradient ascent meets, starting from none at all."""
        scene, focal = torch.arange(len(batch), device=batch.origin.device), labelled.role.argmin(1)
        batch = batch.changed(targets=torch.stack([scene, focal], 1), target_counts=(1,) * len(batch))
        last = last_seen(labelled.future.valid[scene, focal])
        truth = at_step(labelled.future.xy[scene, focal], last) + labelled.origin
        self.perturbation.assign(torch.zeros(len(batch), _ORDER + 1, 2))
        best, highest = self._offsets(batch).detach(), torch.full_like(truth[:, 0], -1)
        for iteration in range(_ITERATIONS):
            offsets = self._offsets(batch)
            errors = length(self.pipeline(disturb(batch, offsets, focal))["xy"][scene, :, last] - truth[:, None])
            lowest = errors.detach().amin(1)
            best = torch.where((lowest > highest)[:, None, None], offsets.detach(), best)
            highest = torch.fmax(highest, lowest)
            if not errors.requires_grad:
                raise UserError("--attack needs gradients, and this network passes none to the observed positions.")
            control = self.perturbation.control
            (gradient,) = torch.autograd.grad(-(-errors).logsumexp(1).sum(), control)  # a soft minimum over the modes
            stride = self.perturbation.bound_m * (1 - iteration / _ITERATIONS)
            self.perturbation.assign(control + stride * unit(gradient.nan_to_num(0, 0, 0)))
        return best

    def _offsets(self, batch: Batch) -> Tensor:
        return self.perturbation(torch.arange(len(batch), device=batch.origin.device))

    def _random_control(self, batch: Batch) -> Tensor:
        """Draw control points, seeded by each scene's id, so that batches and ranks do not change them."""
        seeds = ([self.seed, zlib.crc32(name.encode())] for name in batch.ids)
        draws = np.array([np.random.default_rng(seed).normal(size=(_ORDER + 1, 2)) for seed in seeds], np.float32)
        return unit(torch.from_numpy(draws)) * self.perturbation.bound_m
