"""Traffic signals, each at its stop line, and stop signs."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from data.road_map import Element, Signal
from data.scene import Scene
from evaluation.figure.canvas import Canvas, Layer, Legend

_RED = "#D7191C"
_SIGNALS = {  # a marker as well as a colour, for readers who cannot tell red from green
    "signal: stop": ((Signal.STOP, Signal.ARROW_STOP, Signal.FLASHING_STOP), _RED, "s"),
    "signal: caution": ((Signal.CAUTION, Signal.ARROW_CAUTION, Signal.FLASHING_CAUTION), "#FFC20A", "d"),
    "signal: go": ((Signal.GO, Signal.ARROW_GO), "#3DDC5A", "P"),
}


def draw_signs(canvas: Canvas, scene: Scene, step: int | None) -> Legend:
    """As they stand now, or at `step`."""
    state = scene.present_signals(step)
    marks = {
        label: (scene.lanes.xy[np.isin(state, states), 0], colour, marker)
        for label, (states, colour, marker) in _SIGNALS.items()
    }
    if scene.map is not None:
        lines = scene.map.lines
        of_stop_sign = scene.map.elements.kind[lines.element] == Element.STOP_SIGN
        marks["stop sign"] = lines.xyz[lines.offsets[:-1][of_stop_sign], :2] - scene.origin, _RED, "8"

    legend: Legend = {}
    for label, (places, colour, marker) in marks.items():
        style: dict[str, Any] = {"marker": marker, "color": colour, "markersize": 5, "mec": "black", "mew": 0.4}
        if canvas.points(places, Layer.OTHERS_BODY, **style):
            legend[label] = Line2D([], [], linestyle="", **style)
    return legend
