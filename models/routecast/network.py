"""The Routecast network: find each target's routes, predict a mixture along them, and choose its modes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data.batch import Batch, Paths
from data.batch_sizes import mark_varying_sizes
from models.base import Forecaster, Tensors
from models.routecast.features import Features, build_features, on_routes
from models.routecast.lane_graph import Lanes
from models.routecast.layers import Embedding, MixtureHead, RouteLayer
from models.routecast.mirror import mirrored_back, pooled, randomly_mirrored, with_flipped, with_mirror_image
from models.routecast.mixture import Mixture
from models.routecast.modes import Modes, choose_modes, components_as_modes
from models.routecast.route_masks import Packing, masks_of, packing_of
from models.routecast.settings import RoutecastSettings
from models.routecast.view import Frames, View, build_view
from utils.compiling import tuned_for
from utils.geometry import spline_weights

Outputs = dict[str, Any]


class Inputs(NamedTuple):
    view: View  # with `mirror_view`, outside training, this and the features have a second row for each target
    features: Features
    frames: Frames
    targets: Tensor  # [targets, 2]: the scene and the agent of each
    focal: Tensor  # [scenes]: the row of each scene's focal agent
    rows: Tensor  # [scenes, agents]: the row of each target that is focal or is seen now; else -1
    packing: Packing | None


class Routecast(Forecaster):
    """Its `forward` gives a `Mixture`, which is all that training needs. `post_process` chooses `num_modes` paths."""

    settings_type = RoutecastSettings
    uses_every_parameter = True
    joint: bool | None = False
    compiles_whole = True
    allows_inference_mode = True
    spline: Tensor
    waypoint_steps: Tensor

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = self.settings_type.read(cfg)
        self.embedding = Embedding(settings)
        self.layers = nn.ModuleList(RouteLayer(settings) for _ in range(settings.n_layer))
        self.head = MixtureHead(settings)
        self.register_buffer("waypoint_steps", torch.tensor(settings.waypoint_steps), persistent=False)
        self.register_buffer("spline", spline_weights(settings.waypoint_steps), persistent=False)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """The features, the network and the choice of modes become one graph each, for batches of any size."""
        kwargs["dynamic"] = None  # only the sizes that are marked vary
        kwargs = tuned_for(self.device, kwargs)
        build_inputs = torch.compile(self.build_inputs, *args, **kwargs)
        self.build_inputs = lambda data: _packed(build_inputs(mark_varying_sizes(data)))  # type: ignore[method-assign]
        self.post_process = torch.compile(self.post_process, *args, **kwargs)  # type: ignore[method-assign]
        super().compile(*args, **kwargs)

    def build_inputs(self, data: Batch) -> Inputs:
        lanes = Lanes(data.lane_xy, data.lane_flags, data.lane_valid, data.lane_links, data.lane_signal)
        scenes = torch.arange(data.kind.shape[0], device=data.kind.device)
        focal = torch.searchsorted(data.targets[:, 0].contiguous(), scenes)
        return self.inputs_from(data.observed, data.kind, data.ego, lanes, data.targets, focal)

    def inputs_from(
        self, observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, focal: Tensor
    ) -> Inputs:
        """From plain tensors, which are named as in a `Batch`."""
        if self.settings.reads_signals and lanes.signal is None:
            lanes = lanes._replace(signal=torch.zeros_like(lanes.valid, dtype=torch.int64))  # none is known
        view, frames = build_view(observed, kind, ego, lanes, targets, self.settings)
        projected = []
        if self.settings.mirror_view and self.training:
            view = randomly_mirrored(view)
        elif self.settings.mirror_view:
            projected = [with_flipped(points) for points in on_routes(view, self.settings)]  # half the work
            view = with_mirror_image(view)
        features = build_features(view, self.settings, projected)
        return Inputs(
            view, features, frames, targets, focal, _rows_of(targets, observed), packing_of(view.routes.is_real)
        )

    def forward(self, inputs: Inputs) -> Outputs:
        routes = inputs.view.routes
        masks = masks_of(routes.is_real, inputs.packing)

        # One token for each route of each target, which then learns how it compares with the target's other routes.
        tokens = self.embedding(inputs.features, masks)  # [targets, routes, width]
        for layer in self.layers:
            tokens = layer(tokens, masks)

        # Each token gives a few components of the target's mixture. Half precision cannot hold a position.
        with torch.autocast(tokens.device.type, enabled=False):
            mixture = self.head(tokens, inputs.features, routes, masks, inputs.view.lost_s)
        if self.settings.mirror_view:
            mixture = mirrored_back(mixture, inputs.view.is_mirrored)
            mixture = mixture if self.training else pooled(mixture)

        placing = {"index": inputs.targets, "focal": inputs.focal, **inputs.frames._asdict()}
        return {"mixture": mixture, "tokens": tokens, "waypoint_steps": self.waypoint_steps, **placing}

    def post_process(self, out: Outputs) -> Tensors:
        with torch.autocast(self.device.type, enabled=False):
            modes = self.modes_of(out["mixture"])
            xy = self.whole_paths(modes.waypoints, out)
            error = (modes.error @ self.spline.T).abs()
        return super().post_process(out | {"xy": xy, "prob": modes.prob, "error": error})

    def modes_of(self, mixture: Mixture) -> Modes:
        if self.settings.components_as_modes and mixture.log_weight.shape[1] == self.num_modes:
            modes = components_as_modes(mixture)
        else:
            modes = choose_modes(mixture, self.num_modes, self.settings.n_components)
        tempered = modes.prob ** (1 / self.settings.temperature)
        return modes._replace(prob=tempered / tempered.sum(1, keepdim=True))

    def whole_paths(self, waypoints: Tensor, out: Outputs) -> Tensor:
        """[targets, modes, waypoints, 2] -> [targets, modes, steps, 2]. A target without a heading stays put."""
        waypoints = waypoints * out["has_heading"][:, None, None, None]
        return (waypoints.mT.contiguous() @ self.spline.T).mT  # one large product, not a small one for each path

    def log_likelihood(self, out: Outputs, xy: Tensor, valid: Tensor) -> Tensor:
        """Of one path a target, [targets, steps, 2] in the scene's frame, at its valid waypoints: [targets]."""
        local = (xy[:, self.waypoint_steps] - out["anchor"][:, None]) @ out["frame"]
        return out["mixture"].log_likelihood(local, valid[:, self.waypoint_steps])


def _packed(inputs: Inputs) -> Inputs:
    """Between the compiled features and the compiled network, since the packing's size depends on the routes."""
    packing = packing_of(inputs.view.routes.is_real)
    for numbers in packing or ():
        torch._dynamo.maybe_mark_dynamic(numbers, 0)
    return inputs._replace(packing=packing)


def _rows_of(targets: Tensor, observed: Paths) -> Tensor:
    scene, agent = targets.unbind(1)
    counts = observed.valid[scene, agent, -1] | (agent == 0)
    row = torch.arange(targets.shape[0], device=targets.device).masked_fill(~counts, -1)
    return row.new_full(observed.valid.shape[:2], -1).index_put((scene, agent), row)
