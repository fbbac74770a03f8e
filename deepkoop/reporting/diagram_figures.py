"""The bifurcation diagram."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from deepkoop.basins.diagram import BifurcationDiagram, Branch
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.figures import COLORS, GREY, FigureSpec, build_figures, escape_label

MAX_CHANNELS = 2


@build_figures.register
def build_diagram_figures(diagram: BifurcationDiagram) -> list[FigureSpec]:
    """Return the attractors' locations, decay rates and basin fractions against the controls."""
    # Of many channels, those that differ most between the attractors are drawn.
    points = [x.points.reshape(len(x.points), -1) for b in diagram.branches for x in b.attractors]
    channels = np.sort(np.argsort(-np.ptp(np.concatenate(points), axis=0))[:MAX_CHANNELS])
    caption = (
        "The attractors at constant controls. A band is the range of a cycle or another set, open "
        "circles are unstable fixed points, and crosses mark attractors that the data do not cover."
    )
    specs = [
        (
            "bifurcations",
            "Bifurcation diagram",
            caption,
            partial(_draw_locations, diagram, channels),
        ),
        (
            "branches",
            "Stability and basin fractions",
            "Left: the real part of each attractor's leading eigenvalue or exponent, which is zero "
            "at a bifurcation. Right: the fraction of the initial conditions that converge to it.",
            partial(_draw_rates_and_shares, diagram),
        ),
    ]
    return [FigureSpec(*spec, (10.0, 4.5)) for spec in specs]


def _select_control(diagram: BifurcationDiagram) -> int:
    """Return the control on the x axis: the first that is monotonic along the path, if any."""
    steps = np.diff(diagram.controls, axis=0)
    return int(
        (2 * ((steps > 0).all(axis=0) | (steps < 0).all(axis=0)) + steps.any(axis=0)).argmax()
    )


def _draw_locations(diagram: BifurcationDiagram, channels: Array, figure: FigureBase) -> None:
    column, panels = _select_control(diagram), figure.subplots(1, len(channels), squeeze=False)[0]
    for axes, channel in zip(panels, channels.tolist(), strict=True):
        for index, branch in enumerate(diagram.branches):
            _draw_branch(axes, branch, index, column, channel)
        for controls, points in zip(diagram.controls, diagram.unstable_points, strict=True):
            for point in points:
                axes.scatter(controls[column], point[channel], s=12, fc="none", ec=GREY)
        for item in diagram.bifurcations:
            x, y = item.controls[column], item.point.ravel()[channel]
            branch, color = diagram.branches[item.branch], COLORS[item.branch % len(COLORS)]
            end = np.abs(branch.controls[:, column] - x).argmin()
            last = branch.controls[end, column], branch.locations[end].ravel()[channel]
            axes.plot(*zip(last, (x, y), strict=True), color=color)
            axes.errorbar(x, y, xerr=np.nan_to_num(item.error[column]), fmt="kD", markersize=5)
            axes.annotate(f"{item.kind} {x:.3g}", (x, y), (6, 6), textcoords="offset points")
        axes.set(
            xlabel=escape_label(diagram.control_names[column]),
            ylabel=escape_label(diagram.names[channel]),
        )
    panels[0].legend()


def _draw_branch(axes: Axes, branch: Branch, index: int, column: int, channel: int) -> None:
    controls, color = branch.controls[:, column], COLORS[index % len(COLORS)]
    values = [x.points.reshape(len(x.points), -1)[:, channel] for x in branch.attractors]
    low, high = np.array([(x.min(), x.max()) for x in values]).T
    axes.plot(controls, high, ".-", color=color, label=f"branch {index}: {branch.kind}")
    if branch.kind != "point":
        axes.plot(controls, low, ".-", color=color)
        axes.fill_between(controls, low, high, color=color, alpha=0.15)
    mask = np.array([attractor.extrapolated for attractor in branch.attractors])
    axes.scatter(controls[mask], high[mask], marker="x", color=color)


def _draw_rates_and_shares(diagram: BifurcationDiagram, figure: FigureBase) -> None:
    column, (rate_axes, share_axes) = _select_control(diagram), figure.subplots(1, 2, sharex=True)
    for index, branch in enumerate(diagram.branches):
        controls, color = branch.controls[:, column], COLORS[index % len(COLORS)]
        rates = [x.rates[0].real if len(x.rates) else np.nan for x in branch.attractors]
        rate_axes.plot(controls, rates, ".-", color=color, label=f"branch {index}")
        share_axes.plot(controls, [x.share for x in branch.attractors], ".-", color=color)
    rate_axes.axhline(0.0, color=GREY, linewidth=0.8)
    rate_axes.legend()
    label = escape_label(diagram.control_names[column])
    rate_axes.set(xlabel=label, ylabel="leading rate, real part")
    share_axes.set(xlabel=label, ylabel="basin fraction", ylim=(-0.03, 1.03))
