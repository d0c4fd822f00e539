"""Small scenes with known geometry, and their edges as plain lists."""

from dataclasses import replace

import numpy as np
import pandas as pd

from data.map_builder import MapBuilder
from data.road_map import Element, Part
from data.scene import Scene
from data.spec import SPECS
from models.routecast.jit import can_loop
from models.routecast.modes import choose_modes
from models.routecast.modes_cpu import choose_modes_in_loops


def track(name, x, y, steps, vx=0.0, vy=0.0, heading=0.0, kind="vehicle"):
    """At (x, y) at step 0, which is now. It moves by (vx, vy) a step."""
    steps = np.array(steps)
    columns = {"track_id": name, "timestep": steps, "x": x + vx * steps, "y": y + vy * steps, "object_type": kind}
    return pd.DataFrame(columns | {"heading": heading, "velocity_x": 10 * vx, "velocity_y": 10 * vy})


def scene_of(tracks, builder=None, data_ver="av2", focal="a"):
    frame = pd.concat(tracks, ignore_index=True)
    if not SPECS[data_ver].has_motion:
        frame = frame.drop(columns=["heading", "velocity_x", "velocity_y"])
    scene = Scene.from_dataframe(frame, focal=focal, now=0, data_ver=data_ver)
    return replace(scene, map=(builder or MapBuilder()).build())


def add_lane(builder, name, start, end, marks=("NONE", "NONE"), centre=True, **options):
    """Straight, and 2 m wide."""
    line = np.array([start, end], float)
    dx, dy = (line[1] - line[0]) / np.linalg.norm(line[1] - line[0])
    builder.add_element(name, Element.LANE, **options)
    if centre:
        builder.add_line(Part.CENTRE, line)
    builder.add_line(Part.LEFT_BOUNDARY, line + [-dy, dx], marks[0])
    builder.add_line(Part.RIGHT_BOUNDARY, line - [-dy, dx], marks[1])
    return builder


def listed(edges):
    """{(sender, receiver): (scalars, category)}."""
    found, receivers = {}, iter(edges.order.tolist())
    for block in edges.blocks:
        for row, receiver in zip(range(len(block.sender)), receivers, strict=False):
            for slot in (block.mask[row, 0] == 0).nonzero()[:, 0]:
                category = None if block.category is None else int(block.category[row, slot])
                found[int(block.sender[row, slot]), receiver] = block.scalars[row, slot].tolist(), category
    return found


def modes_in_either_form(mixture, modes, components_per_route):
    """In loops where they are allowed, as the network chooses."""
    return (choose_modes_in_loops if can_loop(*mixture) else choose_modes)(mixture, modes, components_per_route)
