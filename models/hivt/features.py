"""HiVT's inputs. Every vector is turned into the frame of the agent that reads it.

Tracks are all that were seen at any observed step. Agents are those that are seen now, and any other target.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from data.batch import Batch, first_rows, is_target
from data.map_batch import MapBatch
from data.road_map import ABSENT, Element, Part
from data.vocabulary import Flag
from models.city_frame import rounded_tracks
from models.edges import Edges, group_edges
from models.map_lines import whole_map_of
from models.motion import seen_twice
from models.rows import rows_of, rows_where
from utils.errors import UserError
from utils.geometry import at_step, frame_of, is_within, length, unit
from utils.masks import last_seen

TURNS = 3  # none, left and right
_CPU_BLOCK_SLOTS = 2**12  # HiVT's edges are narrow, so more of them fit in the cache
_LEAST_MOVE_M = 1e-6  # below the rounding of any city's coordinates


class Agents(NamedTuple):
    scene: Tensor  # [agents]
    xy: Tensor  # [agents, 2]: where it was last seen
    frame: Tensor  # [agents, 2, 2]; its first column is the heading


class Graph(NamedTuple):
    """A sighting is an agent at a step at which it was seen. An edge's scalars are two vectors."""

    agents: Agents
    sighting: Tensor  # [agents, steps]: the row of each, or ABSENT
    sighting_step: Tensor  # [sightings]
    move: Tensor  # [sightings, 2], from the step before
    is_first: Tensor  # [sightings]: whether it was unseen at the step before
    from_tracks: Edges  # to sightings: the track's move, and its offset
    from_lanes: Edges  # to agents: the segment's vector, and its start's offset. Its flags are the category
    from_agents: Edges  # to agents: the other's offset, and its heading
    target_row: Tensor  # [targets]: their rows among the agents
    targets: Tensor  # [targets, 2]
    focal: Tensor  # [scenes]


def build_graph(data: Batch, radius_m: float) -> Graph:
    xy, valid = data.observed.xy, data.observed.valid  # [scenes, tracks, steps, ...]
    has_move = seen_twice(valid)
    move = xy.diff(dim=2, prepend=xy[:, :, :1]) * has_move[..., None]
    is_agent = valid[:, :, -1] | is_target(data)
    scene, track = is_agent.nonzero().unbind(1)
    last_xy = at_step(xy[scene, track], last_seen(valid[scene, track]))
    agents = Agents(scene, last_xy, frame_of(headings(data)[scene, track]))

    is_seen = valid[scene, track]  # [agents, steps]
    agent, step = is_seen.nonzero().unbind(1)
    sighting = scene[agent], track[agent], step
    frame = rows_of(agents.frame, agent)
    agent_row = rows_where(is_agent)  # [scenes, tracks]
    return Graph(
        agents=agents,
        sighting=rows_where(is_seen),
        sighting_step=step,
        move=torch.bmm(move[sighting][:, None], frame)[:, 0],
        is_first=~has_move[sighting],
        from_tracks=_from_tracks(data, move, sighting, frame, radius_m),
        from_lanes=_from_lanes(data, agents, radius_m),
        from_agents=_from_agents(agents, agent_row.masked_fill(~valid[:, :, -1], ABSENT)),
        target_row=agent_row[data.targets.unbind(1)],
        targets=data.targets,
        focal=first_rows(data.target_counts, xy.device),
    )


def headings(data: Batch) -> Tensor:
    """The way that each track went between its last two sightings, however old: [scenes, tracks, 2].

    One that did not move takes the way of the ego vehicle's last step, and failing that the city's x axis.
    """
    xy, valid = rounded_tracks(data), data.observed.valid
    last = last_seen(valid)
    is_earlier = valid & (torch.arange(valid.shape[2], device=xy.device) < last[..., None])
    own_way = (at_step(xy, last) - at_step(xy, last_seen(is_earlier))) * is_earlier.any(2, keepdim=True)
    is_ego_now = data.ego & valid[:, :, -2:].all(2)
    ego_way = (own_way * is_ego_now[..., None]).sum(1, keepdim=True)

    heading = torch.eye(2, device=xy.device)[0]
    for way in (ego_way, own_way):
        heading = torch.where(length(way)[..., None] > _LEAST_MOVE_M, unit(way), heading)
    return heading


def _from_tracks(data: Batch, move: Tensor, sighting: tuple[Tensor, ...], frame: Tensor, radius_m: float) -> Edges:
    scene, track, step = sighting
    xy, valid = data.observed.xy, data.observed.valid
    _, tracks, steps = valid.shape
    own_xy = xy[sighting]
    is_other = torch.arange(tracks, device=xy.device) != track[:, None]  # [sightings, tracks]
    is_near = is_other & valid[scene, :, step] & is_within(xy[scene, :, step], own_xy[:, None], radius_m)
    receiver, other = is_near.nonzero().unbind(1)
    sender = (rows_of(scene, receiver) * tracks + other) * steps + rows_of(step, receiver)
    offset = rows_of(xy.flatten(0, 2), sender) - rows_of(own_xy, receiver)
    scalars = _as_seen(rows_of(move.flatten(0, 2), sender), offset, rows_of(frame, receiver))
    return group_edges(receiver, sender, [len(scene)], scalars, cpu_slots=_CPU_BLOCK_SLOTS)


def _from_lanes(data: Batch, agents: Agents, radius_m: float) -> Edges:
    """A segment runs from a point of a lane's centre line to the next."""
    road_map = whole_map_of(data)
    _require_centre_lines(data, road_map)
    line = road_map.point_line.clamp_min(0)  # [scenes, points]
    has_next = road_map.point_line.diff(dim=1, append=torch.full_like(line[:, :1], ABSENT)) == 0
    is_start = has_next & (road_map.point_line != ABSENT) & (road_map.line_part.gather(1, line) == Part.CENTRE)
    is_near = is_start[agents.scene] & is_within(rows_of(road_map.xy, agents.scene), agents.xy[:, None], radius_m)

    receiver, point = is_near.nonzero().unbind(1)
    sender = rows_of(agents.scene, receiver) * line.shape[1] + point
    start, end = (rows_of(road_map.xy.flatten(0, 1), rows) for rows in (sender, sender + 1))
    scalars = _as_seen(end - start, start - rows_of(agents.xy, receiver), rows_of(agents.frame, receiver))
    line_category = _categories(road_map.element_flags).gather(1, road_map.line_element.clamp_min(0))
    category = rows_of(line_category.gather(1, line).flatten(), sender)
    return group_edges(receiver, sender, [len(agents.scene)], scalars, category, _CPU_BLOCK_SLOTS)


def _categories(flags: Tensor) -> Tensor:
    """[..., Flag] -> [...]: a place in a table of [in an intersection, turn, traffic control]."""
    turn = torch.where(flags[..., Flag.TURN_RIGHT], 2, flags[..., Flag.TURN_LEFT].long())
    return (flags[..., Flag.INTERSECTION] * TURNS + turn) * 2 + flags[..., Flag.TRAFFIC_CONTROL]


def _require_centre_lines(data: Batch, road_map: MapBatch) -> None:
    lacking = (road_map.element_kind == Element.LANE).sum(1) - (road_map.line_part == Part.CENTRE).sum(1)
    for scene_id, count in zip(data.ids, lacking.tolist(), strict=True):
        if count > 0:
            raise UserError(f"HiVT reads lanes by their centre lines, and {count} lanes of scene {scene_id} have none.")


def _from_agents(agents: Agents, row_if_seen_now: Tensor) -> Edges:
    candidates = row_if_seen_now[agents.scene]  # [agents, tracks]
    is_other = candidates != torch.arange(len(candidates), device=candidates.device)[:, None]
    receiver, column = (is_other & (candidates != ABSENT)).nonzero().unbind(1)
    sender = candidates[receiver, column]
    offset = rows_of(agents.xy, sender) - rows_of(agents.xy, receiver)
    scalars = _as_seen(offset, rows_of(agents.frame[..., 0], sender), rows_of(agents.frame, receiver))
    return group_edges(receiver, sender, [len(candidates)], scalars, cpu_slots=_CPU_BLOCK_SLOTS)


def _as_seen(first: Tensor, second: Tensor, frame: Tensor) -> Tensor:
    """Two vectors of each edge, in its receiver's frame: [edges, 4]."""
    return torch.bmm(torch.stack([first, second], 1), frame).flatten(1)
