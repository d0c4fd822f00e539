"""The first traffic signal ahead on each route, and the numbers that the network reads of it."""

import torch
from torch import Tensor

from data.road_map import Signal
from models.routecast.chains import Chains
from models.routecast.lane_graph import LaneGraph
from models.rows import rows_of

_PASSED_M = 2.0  # a signal still counts so far behind a target, since some drivers stop over the line
_MEANINGS = (
    (Signal.STOP, Signal.ARROW_STOP),
    (Signal.CAUTION, Signal.ARROW_CAUTION),
    (Signal.GO, Signal.ARROW_GO),
    (Signal.FLASHING_STOP, Signal.FLASHING_CAUTION),
)
SIGNAL_CHANNELS = 3 * len(_MEANINGS) + 1


def first_signals(graph: LaneGraph, chains: Chains) -> tuple[Tensor, Tensor]:
    """Its state, or UNKNOWN without one; and the metres to its stop line. Both are [targets, routes]."""
    assert graph.signal is not None
    state = rows_of(graph.signal, chains.pieces)  # [targets, routes, chain]
    lengths_m = rows_of(graph.length_m, chains.pieces)
    ahead_m = lengths_m.cumsum(2) - lengths_m - chains.start_m[..., None]  # a stop line is where its piece begins
    counts = (state != Signal.UNKNOWN.value) & (ahead_m > -_PASSED_M) & chains.is_real[..., None]
    is_first = counts & (counts.long().cumsum(2) == 1)
    return (state * is_first).sum(2), (ahead_m * is_first).sum(2)


def signal_features(state: Tensor, nearness: Tensor, braking: Tensor) -> Tensor:
    """Each [targets, routes] -> [targets, routes, SIGNAL_CHANNELS]. All are 0 where no signal is known."""
    means = torch.stack([(state == one.value) | (state == other.value) for one, other in _MEANINGS], 2).float()
    is_arrow = (state >= Signal.ARROW_STOP.value) & (state <= Signal.ARROW_GO.value)
    return torch.cat([means, means * nearness[..., None], means * braking[..., None], is_arrow[..., None].float()], 2)
