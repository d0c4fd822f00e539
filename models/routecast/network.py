"""The Routecast network and its loss: on the encoder's routes it predicts a mixture, and chooses its modes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, mark_varying_sizes
from data.vocabulary import Sketch
from models.base import MeanLoss, Tensors, Terms, local_truth
from models.routecast.encoder import RoutecastEncoder, RoutecastInputs, RouteMasks, packing_of
from models.routecast.features import Features
from models.routecast.jit import can_loop
from models.routecast.mixture import PATH, Mixture, counted_waypoints, radius_leaving
from models.routecast.modes import Modes, choose_modes, components_as_modes
from models.routecast.modes_cpu import choose_modes_in_loops
from models.routecast.ranked import choose_ranked_modes
from models.routecast.routes import POINTS_BEHIND, Routes, lay_on
from models.routecast.settings import RoutecastLossSettings, RoutecastSettings
from models.routecast.view import (
    mirrored_back,
    pooled,
)
from utils.arrays import last_seen
from utils.devices import tuned_for
from utils.geometry import bernstein, direction_of, frame_of, length, spline_weights, sunflower

Outputs = dict[str, Any]


class Routecast(RoutecastEncoder):
    """The Routecast network. `forward` gives a `Mixture`, which training needs, and `post_process` its modes."""

    settings_type = RoutecastSettings
    uses_every_parameter = True
    compiles_whole = True
    allows_inference_mode = True
    spline: Tensor
    waypoint_steps: Tensor

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings, self.mirrors = self.settings, self.settings.mirror_view
        self.head = MixtureHead(settings)
        self.register_buffer("waypoint_steps", torch.tensor(settings.waypoint_steps), persistent=False)
        self.register_buffer("spline", spline_weights(settings.waypoint_steps), persistent=False)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the features, the network and the choice of modes as one graph each, for batches of any size."""
        kwargs["dynamic"] = None  # only the sizes that are marked vary
        kwargs = tuned_for(self.device, kwargs)
        build_inputs = torch.compile(self.build_inputs, *args, **kwargs)
        self.build_inputs = lambda data: _packed(build_inputs(mark_varying_sizes(data)))  # type: ignore[method-assign]
        self.post_process = torch.compile(self.post_process, *args, **kwargs)  # type: ignore[method-assign]
        super().compile(*args, **kwargs)

    def forward(self, inputs: RoutecastInputs) -> Outputs:
        tokens, masks = self.encode(inputs)

        # Each token gives a few components of the target's mixture. Half precision cannot hold a position.
        with torch.autocast(tokens.device.type, enabled=False):
            mixture = self.head(tokens, inputs.features, inputs.view.routes, masks, inputs.view.lost_s)
        if self.mirrors:
            mixture = mirrored_back(mixture, inputs.view.is_mirrored)
            mixture = mixture if self.training else pooled(mixture)
        return {"mixture": mixture, "tokens": tokens, "waypoint_steps": self.waypoint_steps, **inputs.placing()}

    def post_process(self, out: Outputs) -> Tensors:
        with torch.autocast(self.device.type, enabled=False):
            modes = self.modes_of(out["mixture"])
            xy = self.whole_paths(modes.waypoints, out)
            error = (modes.error @ self.spline.T).abs()
        return super().post_process(out | {"xy": xy, "prob": modes.prob, "error": error})

    def modes_of(self, mixture: Mixture) -> Modes:
        if self.settings.components_as_modes and mixture.log_weight.shape[1] == self.num_modes:
            modes = components_as_modes(mixture)
        elif self.settings.g_ranks or self.settings.g_by_mean_error:
            modes = choose_ranked_modes(mixture, self.num_modes, self.settings)
        else:
            choose = choose_modes_in_loops if can_loop(*mixture) else choose_modes
            modes = choose(mixture, self.num_modes, self.settings.n_components)
        tempered = modes.prob ** (1 / self.settings.temperature)
        return modes._replace(prob=tempered / tempered.sum(1, keepdim=True))

    def whole_paths(self, waypoints: Tensor, out: Outputs) -> Tensor:
        """Join waypoints by a spline, [targets, modes, waypoints, 2] -> [targets, modes, steps, 2].

        A target without a heading stays put.
        """
        waypoints = waypoints * out["has_heading"][:, None, None, None]
        return (waypoints.mT.contiguous() @ self.spline.T).mT  # one large product, not a small one for each path

    def log_likelihood(self, out: Outputs, xy: Tensor, valid: Tensor) -> Tensor:
        """Return the log density, [targets], of one path each, [targets, steps, 2] in the scene's frame."""
        local = (xy[:, self.waypoint_steps] - out["anchor"][:, None]) @ out["frame"]
        return out["mixture"].log_likelihood(local, valid[:, self.waypoint_steps])

    def sketch(self, data: Batch, target: int) -> Sketch:
        """Return the routes and the mixture of one of a batch's targets, to be drawn."""
        inputs = self.pre_process(data)
        mixture, routes = Mixture._make(values[target] for values in self(inputs)["mixture"]), inputs.view.routes

        def by_route(values: Tensor) -> Tensor:
            """[components, ...] -> [real routes, components of both views, ...]."""
            grouped = values.unflatten(0, (-1, routes.xy.shape[1], self.settings.n_components))
            return grouped.transpose(0, 1).flatten(1, 2)[routes.is_real[target]]

        def in_city(xy: Tensor) -> np.ndarray:
            in_scene = xy @ inputs.frames.frame[target].T + inputs.frames.anchor[target]
            return in_scene.cpu().numpy() + data.origin[int(inputs.targets[target, 0])].cpu().numpy()

        angles = torch.linspace(0, 2 * torch.pi, 33, device=self.device)
        ring = radius_leaving(angles.new_tensor(0.5)) * direction_of(angles) * mixture.scale[:, -1:]
        return Sketch(
            routes=in_city(self.settings.unit_m * routes.xy[target, routes.is_real[target], POINTS_BEHIND:]),
            paths=in_city(by_route(F.pad(self.spline @ mixture.mean, (0, 0, 1, 0)))),
            ends=in_city(by_route(mixture.mean[:, -1:] + ring @ frame_of(mixture.direction[:, -1]).mT)),
            weight=by_route(mixture.log_weight.exp()).cpu().numpy(),
        )


def _packed(inputs: RoutecastInputs) -> RoutecastInputs:
    """Add the packing, between the compiled features and the compiled network, since its size depends on the routes."""
    packing = packing_of(inputs.view.routes.is_real)
    for numbers in packing or ():
        torch._dynamo.maybe_mark_dynamic(numbers, 0)
    return inputs._replace(packing=packing)


# --- The head: from tokens to the mixture ---


# What an output of 1 stands for, in the model's unit.
_ALONG_SPEED = 2.7  # it moves a path's end as far as this speed would
_FREE_ACROSS_SPEED = 2.0  # the same across the free route,
_LANE_ACROSS = 1.5  # and across a lane, by this much
_ROOM_AT_REST = 0.4  # all three are multiplied by this,
_ROOM_PER_SPEED = 0.08  # and this more for each unit of speed

_TYPICAL_SCALE_SPEEDS = (0.45, 0.2)  # the first scales, along and across, grow at these speeds
_LEAST_SCALE = 0.03
_HIGHEST_LOG_SCALE = 4.0
_HIGHEST_CORRELATION = 0.99


class MixtureHead(nn.Module):
    """Predicts each route's components: Bézier curves in its coordinates, added to constant speed along it."""

    time_s: Tensor
    time_share: Tensor
    curve_basis: Tensor
    curve_size: Tensor
    scale_basis: Tensor
    typical_scale: Tensor

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        self.settings = settings
        control_points = settings.param_order + 1
        # Two curves; the weight; the tilt of the error's axes; two correlations; two scales, each early and late.
        self.sizes = [2 * control_points, 1, 1, 2, 4]
        self.norm = nn.LayerNorm(settings.d_embed)
        self.output = nn.Linear(settings.d_embed, settings.n_components * sum(self.sizes))
        with torch.no_grad():
            self.output.weight.mul_(0.2)
            self.output.bias.copy_(self._first_curves(control_points).flatten())

        share = (torch.tensor(settings.waypoint_steps) + 1) / settings.g_pred_len  # [waypoints], of the horizon
        later_further = torch.linspace(0.08, 1, control_points)
        typical_scale = settings.horizon_s * torch.tensor(_TYPICAL_SCALE_SPEEDS)[:, None] * share**0.8
        curve_size = torch.full((2, 1 + settings.n_routes), _LANE_ACROSS)  # along and across, on each route
        curve_size[0] = _ALONG_SPEED * settings.horizon_s
        curve_size[1, 0] = _FREE_ACROSS_SPEED * settings.horizon_s
        constants = {
            "time_s": share * settings.horizon_s,
            "time_share": share,
            "curve_basis": (bernstein(settings.param_order, share) * later_further).T,  # [control points, waypoints]
            "curve_size": curve_size[:, None],  # [2, 1, routes]
            "scale_basis": torch.stack([torch.ones_like(share), 1 - share]),  # [always and early, waypoints]
            "typical_scale": settings.unit_m * typical_scale[:, None, None],  # [2, 1, 1, waypoints], in metres
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def _first_curves(self, control_points: int) -> Tensor:
        """Return initial biases that set the components apart: [components, outputs]."""
        count = self.settings.n_components
        progress = torch.linspace(0, 1, control_points)
        if self.settings.n_routes:  # from braking to speeding up, since the routes cover the directions
            curves = torch.linspace(-0.8, 0.8, count)[:, None] * progress**2
        else:  # in every direction
            curves = (0.5 * sunflower(count)[..., None] * progress).flatten(1)
        return F.pad(curves, (0, sum(self.sizes) - curves.shape[1]))

    def forward(self, tokens: Tensor, features: Features, routes: Routes, masks: RouteMasks, lost_s: Tensor) -> Mixture:
        settings = self.settings
        output = self.output(self.norm(tokens)).unflatten(2, (settings.n_components, -1))  # [targets, routes, n, _]
        curves, logit, tilt, correlation, log_scale = output.split(self.sizes, 3)

        along, across = self._mean_paths(curves, features, lost_s).flatten(3)
        mean, direction = lay_on(routes, along, across)
        direction = _tilted(direction, slope=(tilt * self.time_share).flatten(2))

        shape = (tokens.shape[0], -1, len(settings.waypoint_steps), 2)
        return Mixture(
            log_weight=masks.penalty.add(logit.squeeze(3), alpha=2).flatten(1).log_softmax(1),
            mean=settings.unit_m * mean.view(shape),
            direction=direction.view(shape),
            scale=self._scales_m(log_scale.flatten(1, 2)),
            correlation=_HIGHEST_CORRELATION * (correlation.flatten(1, 2) + 1.5).sigmoid(),
        )

    def _mean_paths(self, curves: Tensor, features: Features, lost_s: Tensor) -> Tensor:
        """Evaluate [targets, routes, n, 2 x control points] -> [along and across, targets, routes, n, waypoints]."""
        steady = features.speed[..., None] * (self.time_s + lost_s[:, None, None])  # [targets, routes, waypoints]
        steady = features.start.movedim(-1, 0)[..., None] + torch.stack([steady, torch.zeros_like(steady)])

        # A faster target has more room to depart from its direction.
        room = _ROOM_AT_REST + _ROOM_PER_SPEED * features.speed.abs()
        departure = curves.unflatten(3, (2, -1)).movedim(3, 0).contiguous() @ self.curve_basis
        return steady[:, :, :, None] + (room * self.curve_size)[..., None, None] * departure

    def _scales_m(self, log_scale: Tensor) -> Tensor:
        """Return the scales in metres: [targets, components, 4] -> [targets, components, waypoints, 2]."""
        by_axis = log_scale.unflatten(2, (2, 2)).movedim(3, 0)  # [2, targets, components, always and early]
        factor = (by_axis.contiguous() @ self.scale_basis).clamp(max=_HIGHEST_LOG_SCALE).exp()
        return (self.typical_scale * factor + self.settings.unit_m * _LEAST_SCALE).movedim(0, -1)


def _tilted(direction: Tensor, slope: Tensor) -> Tensor:
    """Tilt the error's axes, [..., 2], by a `slope` to the left, [...], for a path that leaves its route."""
    cos, sin = direction.unbind(-1)
    to_the_left = torch.stack([-sin, cos])
    return ((direction.movedim(-1, 0) + slope * to_the_left) / (1 + slope * slope).sqrt()).movedim(0, -1)


# --- The loss ---


_FINAL_WEIGHT = 0.7  # of the lowest final error, beside the lowest mean error


class RoutecastLoss(MeanLoss):
    """The negative log-likelihood of the true future: of where it ends, and of the whole path."""

    settings_type = RoutecastLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = self.settings_type.read(cfg)

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        truth, valid = true_waypoints(out, data)
        importance = torch.where(out["index"][:, 1] == 0, self.settings.focal_weight, 1.0)
        weight = importance * valid.any(1)
        mixture = out["mixture"]
        terms: Terms = {}

        if self.settings.best_coef:
            mean_m, final_m = path_errors_m(mixture.mean, truth, valid)  # each [targets, components]
            lowest_m = mean_m.amin(1) + _FINAL_WEIGHT * final_m.amin(1)
            terms["best_loss"] = (self.settings.best_coef * (lowest_m * weight).sum(), weight.sum())
            mixture = mixture._replace(mean=mixture.mean.detach())

        counted = counted_waypoints(valid)
        of_end, of_path = mixture.log_likelihoods(truth, counted)
        terms["end_loss"] = (-(of_end * weight).sum(), weight.sum())

        # A longer path has more to get wrong, so its loss is a mean over the waypoints.
        waypoints = importance[:, None] * counted[PATH]
        terms["path_loss"] = (-self.settings.path_coef * (of_path * importance).sum(), waypoints.sum())
        return terms


def path_errors_m(paths: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and final errors of paths, [targets, n, waypoints, 2]: each [targets, n], or 0 if unknown."""
    error_m = length(paths - truth[:, None]) * valid[:, None]
    is_last = torch.arange(valid.shape[1], device=valid.device) == last_seen(valid)[:, None]
    return error_m.sum(2) / valid.sum(1, keepdim=True).clamp_min(1), (error_m * is_last[:, None]).sum(2)


def true_waypoints(out: dict[str, Any], data: Batch) -> tuple[Tensor, Tensor]:
    """Return the true waypoints in each target's frame, [targets, waypoints, 2], and their mask."""
    truth, valid = local_truth(out, data)
    return truth[:, out["waypoint_steps"]], valid[:, out["waypoint_steps"]]
