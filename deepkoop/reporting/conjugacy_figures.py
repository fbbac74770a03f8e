"""Figures of a conjugacy: its level sets, and the images of a grid and of trajectories."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from deepkoop.analytic import Conjugacy
from deepkoop.analytic.arrays import drop_nan_rows, mask_rows
from deepkoop.analytic.sampling import is_within
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.equation_figures import (
    CURVE_POINTS,
    GRID_POINTS,
    build_slice,
    choose_bounds,
    choose_levels,
    describe_slice,
    draw_graph,
    simulate_trajectories,
)
from deepkoop.reporting.figures import COLORS, FigureSpec, build_figures, escape_label, label_plane
from deepkoop.systems import random_starts

TRAJECTORY_COUNT, LINE_COUNT, PANEL_WIDTH = 14, 13, 3.9
MAX_STEP_RATIO = 8.0  # A segment this much longer than its neighbors crosses a branch cut.
MAX_SEGMENT_FRACTION = 0.2  # A grid segment that spans more of the panel is unresolved.


@build_figures.register
def build_conjugacy_figures(h: Conjugacy, box: Array | None = None) -> list[FigureSpec]:
    """Draw a map within ``box``, or else around its samples."""
    box, maps = choose_bounds(h.samples, box), {"target": h}
    trajectories = build_trajectories_figure(maps, box)
    if len(h.source_names) == 1:
        return [_build_graph_figure(h, box), trajectories]
    return [_build_contour_figure(h, box), build_grid_figure(maps, box), trajectories]


def build_grid_figure(
    maps: Mapping[str, Conjugacy], box: Array, name: str = "grid", title: str = "A grid's image"
) -> FigureSpec:
    """Draw a grid of one source, and its image under each of ``maps``, keyed by panel title."""
    first = next(iter(maps.values()))
    center, names = _find_center(first, box), first.source_names
    grid = build_slice(box, 6 * (LINE_COUNT - 1) + 1, center)
    lines = np.stack([grid[:, ::6].swapaxes(0, 1), grid[::6]])
    panels = [(label, h.images(lines), h.target_names) for label, h in maps.items()]
    panels.insert(0, ("source", np.where(np.isnan(panels[0][1]), np.nan, lines), names))

    def draw(figure: FigureBase) -> None:
        for axes, (label, paths, labels) in zip(
            figure.subplots(1, len(panels)), panels, strict=True
        ):
            points = drop_nan_rows(paths.reshape(-1, len(names)))
            extent = np.ptp(choose_bounds(points), axis=1).max() if len(points) else 0.0
            max_step = MAX_SEGMENT_FRACTION * extent
            for line in paths[0]:
                axes.plot(*_break_jumps(line, max_step).T[:2], color="k", linewidth=0.5)
            for line, color in zip(paths[1], _get_colors(LINE_COUNT), strict=True):
                axes.plot(*_break_jumps(line, max_step).T[:2], color=color, linewidth=1.3)
            axes.set_title(escape_label(label))
            label_plane(axes, labels)

    caption = f"Lines of constant {names[0]} are black, and of constant {names[1]} colored. "
    caption += "They are drawn within the map's domain, and broken at its discontinuities."
    caption += describe_slice(center, names)
    return FigureSpec(name, title, caption, draw, (PANEL_WIDTH * len(panels), 4.2))


def build_trajectories_figure(
    maps: Mapping[str, Conjugacy],
    box: Array,
    name: str = "runs",
    title: str = "Mapped trajectories",
) -> FigureSpec:
    """Draw one source's trajectories, and their images under ``maps``, keyed by panel title."""
    first, count = next(iter(maps.values())), TRAJECTORY_COUNT
    starts = np.concatenate([random_starts(box, 40 * count), first.samples[:count]])
    for h in maps.values():
        is_covered = h.covers(starts[: 10 * count] if h.expressions is None else starts)
        starts = starts[: len(is_covered)][is_covered] if is_covered.any() else starts
    times, states = simulate_trajectories(first.source, starts[:count], box)
    frame = box + np.ptp(box, axis=1)[:, None] * [-1, 1]
    states = np.stack([mask_rows(path, is_within(path, frame)) for path in states])
    panels = [("source", states, first.source_names)]
    panels += [(label, h.images(states), h.target_names) for label, h in maps.items()]

    def draw(figure: FigureBase) -> None:
        for axes, (label, paths, names) in zip(
            figure.subplots(1, len(panels)), panels, strict=True
        ):
            for path, color in zip(paths, _get_colors(len(paths)), strict=True):
                points = np.column_stack([times, path]) if len(names) == 1 else path[:, :2]
                axes.plot(*_break_jumps(points).T, color=color, linewidth=1.2)
                axes.plot(*points[0], "o", color=color, markersize=4)
            axes.set_title(escape_label(label))
            label_plane(axes, ("time", *names) if len(names) == 1 else names)

    caption = "Each trajectory has one color in every panel, and a dot at its initial condition."
    caption += " Only the first two states are shown." * (len(box) > 2)
    return FigureSpec(name, title, caption, draw, (PANEL_WIDTH * len(panels), 4.2))


def _find_center(h: Conjugacy, box: Array) -> Array:
    inside = h.samples[is_within(h.samples, box)]
    return np.asarray(np.median(inside if len(inside) else h.samples, axis=0))


def _get_colors(count: int) -> Array:
    return np.asarray(colormaps["viridis"](np.linspace(0, 0.9, count)))


def _break_jumps(path: Array, max_step: float = np.inf) -> Array:
    """Insert a NaN row at each discontinuity of a (point, state) path, so that it is not drawn."""
    steps = np.abs(np.diff(path, axis=0))
    padded = np.pad(steps, ((1, 1), (0, 0)), constant_values=np.nan)
    extent = np.fmax.reduce(path) - np.fmin.reduce(path)
    is_jump = steps > MAX_STEP_RATIO * np.fmax(padded[:-2], padded[2:])
    # A conserved coordinate varies by rounding error, which is no jump.
    is_jump &= (steps > extent / MAX_STEP_RATIO) & (steps > 1e-6 * np.fmax.reduce(extent))
    breaks = np.flatnonzero((is_jump | (steps > max_step)).any(axis=1))
    return np.insert(path, 1 + breaks, np.nan, axis=0)


def _build_graph_figure(h: Conjugacy, box: Array) -> FigureSpec:
    points = np.linspace(box[0, 0], box[0, 1], 10 * CURVE_POINTS)
    values, signs = h.images(points[:, None])[:, 0], np.sign(h.jacobian(points[:, None])[:, 0, 0])
    ends = points[:-1][np.diff(values) * signs[:-1] < 0] + (points[1] - points[0]) / 2

    def draw(figure: FigureBase) -> None:
        draw_graph(axes := figure.subplots(), points, values, ends.tolist())
        label_plane(axes, (*h.source_names, *h.target_names))

    return FigureSpec("map", "The map", f"It holds {h.domain}.", draw)


def _build_contour_figure(h: Conjugacy, box: Array) -> FigureSpec:
    center, colors = _find_center(h, box), (COLORS[1], "k")
    grid = build_slice(box, GRID_POINTS * (3 if h.expressions else 1), center)
    images, (x, y) = h.images(grid), grid.transpose(2, 0, 1)[:2]

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        for values, color in zip(images.transpose(2, 0, 1), colors, strict=False):
            if len(choose_levels(values)) > 1:
                # Quantiles divide the area evenly, which suits values that grow fast.
                quantiles = np.linspace(0.03, 0.97, LINE_COUNT + 2)
                levels = np.unique(np.quantile(values[np.isfinite(values)], quantiles))
                axes.contour(x, y, values, levels, colors=color, linewidths=0.9, linestyles="solid")
        handles = [Line2D([], [], color=color) for color in colors]
        labels = [escape_label(f"target's {name}") for name in h.target_names[:2]]
        figure.legend(handles, labels, loc="outside right center")
        label_plane(axes, h.source_names)

    caption = "Contours of each coordinate; they accumulate at a discontinuity or a basin boundary."
    caption += f" The map holds {h.domain}.{describe_slice(center, h.source_names)}"
    return FigureSpec("level_sets", "Level sets of the new coordinates", caption, draw, (7.0, 5.0))
