"""A panel that takes a scene's positions, and the figure that holds the panels."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from evaluation.figure.view import View

Legend = dict[str, Artist]  # a sample of each thing that was drawn, by its label
POINTS_PER_INCH = 72
_TRUETYPE = 42  # Matplotlib's default is Type 3, which publishers refuse
_NOTEBOOK_DPI = 90
_SCALE_LENGTHS_M = np.outer(10.0 ** np.arange(-3, 5), [1, 2, 5]).ravel()


class Layer(IntEnum):
    """From the bottom up."""

    AREA = 0
    LANE = 1
    PAINT = 2
    OTHERS_PATH = 3
    OTHERS_TRUTH = 4
    OTHERS_BODY = 5
    FOCAL_PATH = 6
    FOCAL_TRACK = 7
    FOCAL_BODY = 8
    END_POINT = 9
    LABEL = 10


class SceneFigure(Figure):
    """Its text is saved as text, and a notebook shows it without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with rc_context({"pdf.fonttype": _TRUETYPE, "ps.fonttype": _TRUETYPE, "svg.fonttype": "none"}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=_NOTEBOOK_DPI)
        return picture.getvalue()


@dataclass(frozen=True)
class Canvas:
    """Positions are in metres from the scene's origin. What lies out of view is left out, which keeps files small.

    Each method returns whether any of it is in view.
    """

    axes: Axes
    view: View
    points_per_m: float  # the scale on paper, in the unit of line widths

    def lines(self, paths: Iterable[np.ndarray], layer: Layer, **style: Any) -> bool:
        """Each path is [points, 2]."""
        visible = self._visible(path for path in paths if len(path) > 1)
        if visible:
            self.axes.add_collection(LineCollection(visible, zorder=layer, **style), autolim=False)
        return bool(visible)

    def areas(self, outlines: Iterable[np.ndarray], layer: Layer, **style: Any) -> bool:
        """Each outline is [points, 2]."""
        visible = self._visible(outline for outline in outlines if len(outline))
        if visible:
            self.axes.add_collection(PolyCollection(visible, zorder=layer, **style), autolim=False)
        return bool(visible)

    def points(self, places: Iterable[np.ndarray], layer: Layer, **style: Any) -> bool:
        """Each place is [2]."""
        visible = self._visible(place[None] for place in places)
        if visible:
            self.axes.plot(*np.concatenate(visible).T, linestyle="", zorder=layer, **style)
        return bool(visible)

    def _visible(self, shapes: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Those that are in view, as they are drawn. Each is [points, 2]."""
        return [shape for shape in map(self.view.shown, shapes) if shape is not None]


def frame(axes: Axes, view: View, inches: float) -> Canvas:
    """Fit the axes to the view, with a scale bar in place of ticks."""
    left, bottom = view.centre - view.radius_m
    right, top = view.centre + view.radius_m
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", xticks=[], yticks=[])
    axes.spines[:].set_color("#BDBDBD")

    metres = max(_SCALE_LENGTHS_M[view.radius_m / 2 > _SCALE_LENGTHS_M], default=view.radius_m / 2)
    x, y = view.centre - 0.92 * view.radius_m
    axes.plot([x, x + metres], [y, y], color="black", linewidth=2, solid_capstyle="butt", zorder=Layer.LABEL)
    axes.text(x, y + 0.03 * view.radius_m, f"{metres:g} m", fontsize=9, zorder=Layer.LABEL)
    return Canvas(axes, view, POINTS_PER_INCH * inches / (2 * view.radius_m))
