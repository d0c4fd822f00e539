"""What each target sees: its own past, its nearest agents and its nearest lane pieces, all in its own frame."""

from typing import Any

import torch
from torch import Tensor

from data.batch import Paths
from data.spec import steps_in
from models.base import Tensors
from models.lanecast.features import (
    MIDDLE_POINT,
    Targets,
    lane_features,
    lane_points,
    lane_segments,
    neighbour_features,
    own_features,
)
from models.lanecast.settings import LanecastSettings
from models.motion import IDENTITY_CHANNELS, Motion, motion_of, travel_heading
from models.select import Choice, LanesAround, cheapest, corridor_cost
from utils.geometry import frame_of, length
from utils.moved import moved_names

__getattr__ = moved_names(__name__)
Lanes = tuple[Tensor, Tensor, Tensor]  # a batch's lane_xy, lane_flags and lane_valid
Config = dict[str, Any] | LanecastSettings
_EXTRA_REACH_M = 5.0  # beyond where its present speed takes a target
_PRESENT_S = 0.3  # an agent that was seen so lately can be a neighbour
_PAIRS_AT_ONCE = 2**23  # of a target and a lane piece: more than a usual batch has, and about 400 MB
_PAIRS_A_BLOCK = 2**20


def own_channels(cfg: Config) -> int:
    settings = LanecastSettings.read(cfg)
    return (9 if settings.use_heading else 5) * settings.g_obs_len + 3 + IDENTITY_CHANNELS


def build_views(
    observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, lens: Tensor, cfg: Config
) -> Tensors:
    """The network's inputs. They are a dict, with the keys below, because users' subclasses read and change them.

    targets  [targets, 2]: the scene and the agent of each
    lens     [targets, 2]: test-time augmentation, as factors along and across each target's heading
    """
    settings = LanecastSettings.read(cfg)
    lane_xy, lane_flags, _ = lanes
    scene, agent = targets.unbind(1)
    everyone = motion_of(observed, kind, ego, settings.use_heading, settings.g_step_s)
    motion = Motion(*(values[scene, agent] for values in everyone))

    # Each target's frame, the stretch of road that it may cover, and the lane pieces nearest to that.
    reach_m = length(motion.velocity) * settings.horizon_s + _EXTRA_REACH_M
    heading, pieces = _search_lanes_in_blocks(lanes, scene, motion, reach_m, settings)
    frame = frame_of(heading)
    view = frame * lens[:, None]
    velocity = (motion.velocity[:, None] @ view)[:, 0]
    viewers = Targets(scene, agent, motion, view, lens[:, 1] < 0, velocity)

    # Those pieces, and the agents nearest to the same stretch, as the target sees them.
    points = lane_points(viewers, pieces, lane_xy)
    agents = _nearest_agents(viewers, everyone, observed.valid, heading, reach_m, settings)
    neighbours = neighbour_features(viewers, agents, everyone, observed.valid)

    future_steps = torch.arange(settings.g_pred_len, device=kind.device) + settings.g_obs_len
    ahead_s = (future_steps - motion.last[:, None]) * settings.g_step_s  # [targets, steps], from its last sighting
    neighbour_ends = neighbours.position + neighbours.velocity * ahead_s[:, -1:, None]
    return {
        "own": own_features(viewers, observed, settings),  # [targets, channels]
        "neighbours": neighbours.features,  # [targets, neighbours, channels]
        "lanes": lane_features(viewers, pieces, points, lane_flags),  # [targets, pieces, channels]
        "seen": torch.cat([agents.real, pieces.real], 1),  # [targets, tokens]: the neighbours, then the pieces
        "segments": lane_segments(points),  # [targets, 4, segments]
        "places": torch.cat([neighbour_ends.permute(2, 0, 1), points[:, MIDDLE_POINT]], 2),  # [2, targets, tokens]
        "coasting": velocity[:, None] * ahead_s[..., None],  # [targets, steps, 2]: the constant-velocity prior
        "lens": lens,
        "anchor": motion.now,  # [targets, 2]
        "frame": frame,  # [targets, 2, 2]
        "index": targets,
    }


def _search_lanes_in_blocks(
    lanes: Lanes, scene: Tensor, motion: Motion, reach_m: Tensor, settings: LanecastSettings
) -> tuple[Tensor, Choice]:
    """A few targets at a time in a very large scene, so that the memory does not grow with targets times pieces."""
    pieces = lanes[0].shape[1]
    if torch.compiler.is_compiling() or len(scene) * pieces <= _PAIRS_AT_ONCE:  # an exported graph has no loop
        return _search_lanes(lanes, scene, motion, reach_m, settings)
    headings, choices = [], []
    for rows in torch.arange(len(scene), device=scene.device).split(max(1, _PAIRS_A_BLOCK // pieces)):
        their_motion = Motion(*(values[rows] for values in motion))
        heading, choice = _search_lanes(lanes, scene[rows], their_motion, reach_m[rows], settings)
        headings.append(heading)
        choices.append(choice)
    items = torch.cat([choice.item for choice in choices])
    real = torch.cat([choice.real for choice in choices])
    return torch.cat(headings), Choice(items, real)


def _search_lanes(
    lanes: Lanes, scene: Tensor, motion: Motion, reach_m: Tensor, settings: LanecastSettings
) -> tuple[Tensor, Choice]:
    """Each target's heading, [targets, 2], and the pieces that it will see."""
    lane_xy, _, lane_valid = lanes
    around = LanesAround(lane_xy, lane_valid, scene, motion.now)
    heading = motion.facing if settings.use_heading else travel_heading(motion, *around.nearest_course())
    return heading, around.ahead(heading, reach_m, settings.n_lanes)


def _nearest_agents(
    targets: Targets, everyone: Motion, valid: Tensor, heading: Tensor, reach_m: Tensor, settings: LanecastSettings
) -> Choice:
    present = valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(-1)[targets.scene]  # [targets, agents]
    is_other = torch.arange(valid.shape[1], device=valid.device) != targets.agent[:, None]
    x, y = (everyone.now[targets.scene] - targets.motion.now[:, None]).unbind(-1)
    return cheapest(corridor_cost(x, y, heading, reach_m), present & is_other, settings.n_agents)
