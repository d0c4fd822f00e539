"""The keys of the Routecast networks and their losses. The defaults are the small size, for Argoverse 1."""

from dataclasses import dataclass

from data.shared_keys import SharedKeys
from utils.errors import UserError
from utils.settings import Depth, NotNegative, Positive, Probability, Settings, SomeDepth, Width


@dataclass(frozen=True)
class RoutecastSettings(SharedKeys):
    section = "net"

    use_heading: bool = False  # read the measured headings and velocities, which the data set must then have
    use_turning: bool = False  # also read how a target's measured heading has changed
    use_focal: bool = True  # tell the network which agent is the focal one, where the data set chooses it for a reason
    use_signals: bool = False  # read the first traffic signal on each route, where the scenes have signals
    use_neighbours: bool = True  # without them, a target sees only its own past and the map
    unit_m: Positive = 1.0  # the network sees lengths in this unit, so that walking can look like driving
    n_routes: Depth = 5  # along the lanes, beside the free one. With 0 the map is not read
    n_hops: SomeDepth = 7  # lane pieces that a route follows, after the one that it starts on
    n_agents: SomeDepth = 12  # other agents that each target sees
    n_components: SomeDepth = 4  # of the mixture, on each route
    n_waypoints: SomeDepth = 6  # the evenly spaced steps that are predicted; a spline gives those between
    param_order: Depth = 5  # of the Bézier curves
    d_embed: Width = 96  # the width of a route's token
    d_neighbour: Width = 32  # the width of what one neighbour adds to it
    n_layer: Depth = 3
    dropout: Probability = 0.2  # in the layers
    input_dropout: Probability = 0.15  # of whole neighbours, and of what the route and the neighbours add to a token
    components_as_modes: bool = False  # where the mixture has exactly K components, their means are the modes
    temperature: Positive = 1.0  # above 1, it evens out the modes' probabilities
    mirror_view: bool = True  # train on mirrored targets too, and in a forecast pool both views of each
    rank_weights: tuple[Positive, ...] = ()  # of the expected error at each of `g_ranks`; by default all are equal
    narrowing: Positive = 1.0  # an ordered list is chosen as if the components were this many times as wide

    def __post_init__(self) -> None:
        if self.rank_weights and len(self.rank_weights) != len(self.g_ranks):
            raise UserError(
                f"net.rank_weights is {list(self.rank_weights)}. Give one for each of {list(self.g_ranks)}."
            )

    @property
    def reads_signals(self) -> bool:
        """Whether signals are read. Without routes along the lanes there are none."""
        return self.use_signals and self.n_routes > 0

    @property
    def horizon_s(self) -> float:
        return self.g_pred_len * self.g_step_s

    @property
    def waypoint_steps(self) -> list[int]:
        """The future step of each waypoint, counted from 0. The last is always the last step."""
        count = min(self.n_waypoints, self.g_pred_len)
        return [number * self.g_pred_len // count - 1 for number in range(1, count + 1)]


@dataclass(frozen=True)
class JointSettings(RoutecastSettings):
    n_partners: SomeDepth = 6  # other targets that each one reacts to, and keeps clear of
    n_reactions: Depth = 1  # rounds in which they react
    d_world: Width = 64  # the width of a target's token in one world
    clearance_m: NotNegative = 1.0  # the distance that the agents of a world keep


@dataclass(frozen=True)
class RoutecastLossSettings(Settings):
    section = "loss"

    path_coef: NotNegative = 1.0  # of the whole path's log-likelihood a waypoint, beside that of its end
    best_coef: NotNegative = 0.0  # of the best component's error in metres. If not 0, that alone trains the means
    focal_weight: NotNegative = 3.0  # the other targets weigh 1


@dataclass(frozen=True)
class JointLossSettings(RoutecastLossSettings):
    world_coef: NotNegative = 2.0  # of the best world's error, in metres
    cls_coef: NotNegative = 0.1  # of the cross-entropy that teaches which world that is
