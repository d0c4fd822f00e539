"""Routecast's encoder: from a batch to one token for each route of each target. Any head can be put on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data.batch import Batch, Paths
from data.collate import batch_of
from data.stack import Stack, window
from data.synthetic import Synthetic
from models.base import Forecaster, Tensors
from models.layers import Dropout, mlp, rows_of
from models.routecast.features import Features, build_features, on_routes
from models.routecast.jit import without_loops
from models.routecast.mixture import ABSENT_LOGIT
from models.routecast.routes import LaneBatch
from models.routecast.settings import RoutecastSettings
from models.routecast.view import Frames, View, build_view, randomly_mirrored, with_flipped, with_mirror_image
from utils.devices import prefers_few_calls
from utils.tensors import to_device


class RoutecastInputs(NamedTuple):
    view: View  # if the network `mirrors`, then outside training this and the features have a second row a target
    features: Features
    frames: Frames
    targets: Tensor  # [targets, 2]: the scene and the agent of each
    focal: Tensor  # [scenes]: the row of each scene's focal agent
    rows: Tensor  # [scenes, agents]: the row of each target that is focal or is seen now; else -1
    packing: Packing | None

    def placing(self) -> Tensors:
        """Return the outputs that say whose each forecast is, and in which frame. `Forecaster` lists them."""
        return {"index": self.targets, "focal": self.focal, **self.frames._asdict()}


class RoutecastEncoder(Forecaster):
    """The features and the layers of Routecast. A subclass adds a head, and a `forward` that calls `encode`."""

    settings_type = RoutecastSettings
    mirrors = False  # whether it trains on mirrored targets and forecasts from both views, which its head must undo

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = self.settings_type.read(cfg)
        with without_loops():  # one example shows how wide the features are, and is not worth compiling for
            example = to_device(self.example_batch(), self.device)
            view, _ = build_view(*_tracks_and_lanes(example), example.targets, settings)
            features = build_features(view, settings).joined(self.extra_features(view, example))
        self.embedding = RouteEmbedding(settings, features)
        self.layers = nn.ModuleList(RouteLayer(settings) for _ in range(settings.n_layer))

    def extra_features(self, view: View, data: Batch) -> Tensors:
        """Return further features under "own", "route" or "neighbour", each shaped as in `Features`."""
        return {}

    def example_batch(self) -> Batch:
        """Return a made-up scene with its whole map. If `extra_features` reads fields of your own, add them here."""
        scenes = Synthetic(1, "val", "av2")
        scene = scenes.read(scenes.items[0])
        spec = replace(scene.spec, obs_len=self.obs_len, pred_len=self.pred_len, step_s=self.step_s)
        return batch_of(window(Stack.of([scene]), scene.obs_len - self.obs_len, spec), "focal")

    def build_inputs(self, data: Batch) -> RoutecastInputs:
        scenes = torch.arange(data.kind.shape[0], device=data.kind.device)
        focal = torch.searchsorted(data.targets[:, 0].contiguous(), scenes)
        inputs = self.inputs_from(*_tracks_and_lanes(data), data.targets, focal)
        return inputs._replace(features=inputs.features.joined(self.extra_features(inputs.view, data)))

    def inputs_from(
        self, observed: Paths, kind: Tensor, ego: Tensor, lanes: LaneBatch, targets: Tensor, focal: Tensor
    ) -> RoutecastInputs:
        """Build the inputs from plain tensors, which are named as in a `Batch`."""
        view, frames = build_view(observed, kind, ego, lanes, targets, self.settings)
        projected = []
        if self.mirrors and self.training:
            view = randomly_mirrored(view)
        elif self.mirrors:
            projected = [with_flipped(points) for points in on_routes(view, self.settings)]  # half the work
            view = with_mirror_image(view)
        features = build_features(view, self.settings, projected)
        return RoutecastInputs(
            view, features, frames, targets, focal, _rows_of(targets, observed), packing_of(view.routes.is_real)
        )

    def encode(self, inputs: RoutecastInputs) -> tuple[Tensor, RouteMasks]:
        """Return the tokens, [targets, routes, width], and which of those routes exist."""
        masks = masks_of(inputs.view.routes.is_real, inputs.packing)
        tokens = self.embedding(inputs.features, masks)
        for layer in self.layers:  # in which each token learns how it compares with the target's other routes
            tokens = layer(tokens, masks)
        return tokens, masks


def _tracks_and_lanes(data: Batch) -> tuple[Paths, Tensor, Tensor, LaneBatch]:
    lanes = LaneBatch(data.lane_xy, data.lane_flags, data.lane_valid, data.lane_links, data.lane_signal)
    return data.observed, data.kind, data.ego, lanes


def _rows_of(targets: Tensor, observed: Paths) -> Tensor:
    scene, agent = targets.unbind(1)
    counts = observed.valid[scene, agent, -1] | (agent == 0)
    row = torch.arange(targets.shape[0], device=targets.device).masked_fill(~counts, -1)
    return row.new_full(observed.valid.shape[:2], -1).index_put((scene, agent), row)


# --- The layers ---


class RouteEmbedding(nn.Module):
    """Makes one token a route, as the sum of three parts: the target's past, the route, and its neighbours."""

    def __init__(self, settings: RoutecastSettings, example: Features) -> None:
        super().__init__()
        width, narrow = settings.d_embed, settings.d_neighbour
        self.own = mlp(example.own.shape[-1], 2 * width, width)
        self.route = mlp(example.route.shape[-1], 2 * width, width)
        self.neighbour = mlp(example.neighbour.shape[-1], 3 * narrow // 2, narrow)
        self.crowd = nn.Linear(2 * narrow, width)
        self.dropout = Dropout(settings.input_dropout)

    def forward(self, features: Features, masks: RouteMasks) -> Tensor:
        """Return the tokens: [targets, routes, width]."""
        is_read = self.dropout(features.is_neighbour.float()).sign()  # [targets, neighbours]: 1 or 0
        is_read = is_read[:, None].expand(features.neighbour.shape[:3])
        route = masks.for_each_route(self.route, features.route)
        crowd = masks.for_each_route(self._crowd, features.neighbour, is_read)
        surroundings = self.dropout(route) + self.dropout(crowd)
        return (self.own(features.own)[:, None] + surroundings).float()

    def _crowd(self, neighbour: Tensor, is_read: Tensor) -> Tensor:
        neighbours = _relu(self.neighbour(neighbour)) * is_read[..., None]  # [..., neighbours, narrow]
        return self.crowd(torch.cat([_highest(neighbours, -2), neighbours.mean(-2)], -1))


class RouteLayer(nn.Module):
    """Compares each route with the target's other routes, through their maximum and their mean."""

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        width = settings.d_embed
        self.norm = nn.LayerNorm(width)
        self.compare = nn.Linear(2 * width, width) if settings.n_routes else None
        self.update = mlp(width, 2 * width, width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, tokens: Tensor, masks: RouteMasks) -> Tensor:
        """Update the tokens: [targets, routes, width]."""
        normed = self.norm(tokens)
        if self.compare is not None:
            highest = _highest(normed + masks.penalty, 1)
            mean = (normed * masks.share).sum(1)
            normed = normed + self.compare(torch.cat([highest, mean], 1))[:, None]
        return tokens + self.dropout(masks.for_each_route(self.update, normed))


def _relu(values: Tensor) -> Tensor:
    """Apply ReLU. Under compilation it is a formula, since a CPU is slow to store the mask of bools for `backward`."""
    return (values + values.abs()) / 2 if torch.compiler.is_compiling() and values.requires_grad else values.relu()


def _highest(values: Tensor, axis: int) -> Tensor:
    """Return the maximum along an axis. `max` also finds the places, which only a backward pass gains by."""
    return values.max(axis).values if values.requires_grad else values.amax(axis)


# --- Which of a target's routes exist. Its absent routes are all alike, and come last ---


class Packing(NamedTuple):
    """The routes that a CPU works out: the real ones, and one absent route a target, which stands for the others."""

    needed: Tensor  # [needed routes]: the real ones and each target's first absent one, numbered over all targets
    stand_in: Tensor  # [targets, routes]: which of those stands for each route


class RouteMasks(NamedTuple):
    """Which routes exist, in the forms that the layers need."""

    penalty: Tensor  # [targets, routes, 1]: 0 for a real route. Added to an absent one, it loses every comparison
    share: Tensor  # [targets, routes, 1]: of a mean over the real routes
    packing: Packing | None

    def for_each_route(self, part: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `part(*inputs)`, each [targets, routes, ...], without working out absent routes twice."""
        if self.packing is None:
            return part(*inputs)
        packed = part(*(rows_of(values.flatten(0, 1), self.packing.needed) for values in inputs))
        return rows_of(packed, self.packing.stand_in)


def masks_of(is_real: Tensor, packing: Packing | None) -> RouteMasks:
    """Make the masks from `is_real`: [targets, routes]."""
    counts = is_real[..., None].float()
    return RouteMasks(ABSENT_LOGIT * (1 - counts), counts / counts.sum(1, keepdim=True), packing)


def packing_of(is_real: Tensor) -> Packing | None:
    """Choose the routes that a CPU works out, or return None for all of them.

    A GPU would have to wait to learn which that is, and a compiled graph cannot find a size of its own.
    """
    if is_real.shape[1] == 1 or prefers_few_calls(is_real) or torch.compiler.is_compiling():
        return None
    is_needed = (torch.arange(is_real.shape[1]) <= is_real.sum(1, keepdim=True)).flatten()
    return Packing(is_needed.nonzero()[:, 0], is_needed.cumsum(0).view_as(is_real) - 1)
