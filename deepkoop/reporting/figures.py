"""The specification and style of figures, and common plots of a state space."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import singledispatch

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import FigureBase

from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array

# Okabe and Ito's palette, which stays distinguishable with color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#F0E442", "#000000")
GREY = "#999999"
# The maximum numbers of trajectories, and of samples per trajectory, that are drawn.
MAX_TRAJECTORIES, MAX_SAMPLES = 200, 20_000


@dataclass(frozen=True)
class FigureSpec:
    """A figure that has not been rendered yet.

    Attributes:
        name: The stem of its file name, and its tag in TensorBoard.
        title: The heading within the figure.
        caption: The text below the figure in the report.
        draw: A function that adds axes to an empty figure or subfigure.
        size: The width and height, in inches.
    """

    name: str
    title: str
    caption: str
    draw: Callable[[FigureBase], object]
    size: tuple[float, float] = (6.0, 4.5)

    def draw_on(self, figure: FigureBase) -> None:
        """Draw the title and the contents on an empty figure or subfigure."""
        figure.suptitle(self.title)
        self.draw(figure)


@singledispatch
def build_figures(result: object) -> list[FigureSpec]:
    """Return the figures of data or of a result. Each module of figures registers its types."""
    types = ", ".join(sorted(key.__name__ for key in build_figures.registry if key is not object))
    raise ArgumentError(f"Cannot plot a {type(result).__name__}; `result` must be one of {types}.")


def use_figure_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the style of all figures."""
    parameters = {"axes.prop_cycle": f"cycler('color', {[color[1:] for color in COLORS]})"}
    parameters |= {"axes.titlesize": "medium", "legend.fontsize": "small"}
    return style.context(parameters | {"axes.spines.right": False, "axes.spines.top": False})


def escape_label(name: str) -> str:
    """Escape a name, so that Matplotlib does not parse it as mathtext."""
    return name.replace("$", r"\$")


def label_plane(axes: Axes, names: Sequence[str]) -> None:
    """Label the x and y axes with the first two names."""
    axes.set(xlabel=escape_label(names[0]), ylabel=escape_label(names[1]))


def build_plane_grid(points: Array, side: int = 120) -> Array:
    """Return a (side, side, 2) grid over the bounding box of (point, 2) points."""
    axes = np.linspace(points.min(axis=0), points.max(axis=0), side).T
    return np.stack(np.meshgrid(*axes), axis=-1)


def draw_trajectories(
    axes: Axes, data: Trajectories, colors: str | Sequence[str] = COLORS[0]
) -> None:
    """Draw trajectories in the plane of the first two states, or a single state against time."""
    indices = np.unique(np.linspace(0, len(data) - 1, MAX_TRAJECTORIES).astype(int))
    paths = [data.runs[index][:MAX_SAMPLES, :2] for index in indices]
    if data.dimension == 1:
        paths = [np.column_stack([data.dt * np.arange(len(path)), path]) for path in paths]
    colors = [colors if isinstance(colors, str) else colors[index] for index in indices]
    axes.add_collection(LineCollection(paths, colors=colors, linewidths=0.6, alpha=0.7))
    initial, final = np.array([path[[0, -1]] for path in paths]).transpose(1, 2, 0)
    axes.scatter(initial[0], initial[1], s=6, c=colors, label="initial state")
    axes.scatter(final[0], final[1], s=20, c="k", marker="x", label="final state", zorder=3)
    label_plane(axes, ("time", *data.names) if data.dimension == 1 else data.names)


def draw_multipliers(axes: Axes, multipliers: Array, trusted: Array) -> None:
    """Draw discrete-time eigenvalues and the unit circle. Trusted ones have filled markers."""
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    axes.plot(circle.real, circle.imag, color=GREY, linewidth=0.8)
    rejected, accepted = multipliers[~trusted], multipliers[trusted]
    axes.scatter(rejected.real, rejected.imag, s=16, fc="none", ec=GREY, label="not trusted")
    axes.scatter(accepted.real, accepted.imag, s=18, color=COLORS[0], label="trusted")
    axes.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    axes.legend(loc="upper left")
