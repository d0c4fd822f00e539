"""Lane-relative features: how a predicted path lies against the lanes, at a few probe points along it."""

import torch
from torch import Tensor

from data.spec import steps_in
from data.vocabulary import STEP_S
from models.base import Tensors
from models.lanecast.features import RANGE_M, SEGMENTS_A_PIECE, SPEED_M_S

PROBES = 3
CHANNELS = 10 * PROBES
LOWEST_LOGIT = -40  # below this a weight is denormal, and arithmetic on those is slow
_VELOCITY_WINDOW_S = 0.2
_FORWARD_M_S = 0.5  # added to a velocity, so that a path at rest faces forward
_ALIGNMENT_M2 = 12.0  # what a lane's direction is worth, against its squared distance
_SOFTNESS_M2 = 2.0
_TURN_GAIN = 3.0


def lane_relative_features(xy: Tensor, views: Tensors, step_s: float = STEP_S) -> Tensor:
    """At each probe: the path's state, and the offset and turn to the nearest lane that runs its way.

    [targets, modes, steps, 2] -> [targets, modes, CHANNELS]. Below, `points` stands for modes x probes.
    """
    position, velocity = _probe(xy, step_s)  # each [targets, 2, points]
    forward, sideways = velocity[:, :1] + _FORWARD_M_S, velocity[:, 1:]
    course = torch.cat([forward, sideways], 1) * (forward * forward + sideways * sideways + 0.01).rsqrt()

    segments = views["segments"]
    piece_valid = views["seen"][:, -(segments.shape[2] // SEGMENTS_A_PIECE) :]  # the pieces are the last tokens
    lane = _nearest_segment(position, course, segments, piece_valid.repeat(1, SEGMENTS_A_PIECE))
    lane_x, lane_y, lane_cos, lane_sin = lane.unbind(1)  # each [targets, points]

    dx, dy = lane_x - position[:, 0], lane_y - position[:, 1]
    lateral = dy * lane_cos - dx * lane_sin  # how far the lane lies to the left
    turn = course[:, 0] * lane_sin - course[:, 1] * lane_cos  # the sine of the angle from the path to the lane
    log_distance = (dx * dx + dy * dy).log1p() / 2
    relative = [lateral.asinh(), (-lateral * lane_sin).asinh(), _TURN_GAIN * turn, lane_cos, lane_sin, log_distance]
    has_lanes = piece_valid.any(1)[:, None, None]
    features = torch.cat([position / RANGE_M, velocity / SPEED_M_S, torch.stack(relative, 1) * has_lanes], 1)
    return features.mT.unflatten(1, (xy.shape[1], PROBES)).flatten(2)


def _probe(xy: Tensor, step_s: float) -> tuple[Tensor, Tensor]:
    """Positions and velocities at evenly spaced steps, the last at the path's end: each [targets, 2, points]."""
    steps, lag = xy.shape[2], steps_in(_VELOCITY_WINDOW_S, step_s)
    stride = steps // PROBES
    probes = [steps - 1 - strides_left * stride for strides_left in reversed(range(PROBES))]
    position = torch.stack([xy[:, :, step] for step in probes], 2)
    earlier = torch.stack([xy[:, :, max(step - lag, 0)] for step in probes], 2)
    position, earlier = position.flatten(1, 2).mT, earlier.flatten(1, 2).mT
    return position, (position - earlier) / (lag * step_s)


def _nearest_segment(position: Tensor, course: Tensor, segments: Tensor, valid: Tensor) -> Tensor:
    """The nearest segment that runs each point's way: [targets, 4, points], its x, y, cos and sin.

    It is a soft choice, so that rounding cannot flip it. segments: [targets, 4, segments]; valid: [targets, segments].
    """
    # The score is the alignment minus the squared distance. Expanded, -|p - m|² is 2 p·m - |m|² - |p|², and the last
    # term is the same for every segment, so one matrix product and one term a segment give the whole score.
    query = torch.cat([2 * position, _ALIGNMENT_M2 * course], 1).mT  # [targets, points, 4]
    own_term = torch.where(valid, -segments[:, 0].square() - segments[:, 1].square(), -1e9)
    score = torch.baddbmm(own_term[:, None], query, segments, beta=1 / _SOFTNESS_M2, alpha=1 / _SOFTNESS_M2)

    # A softmax over the segments, written out so that its lowest weights can be raised.
    weights = score.sub_(score.detach().amax(-1, keepdim=True)).clamp_min_(LOWEST_LOGIT).exp_()
    return segments @ weights.mT / weights.sum(-1)[:, None]
