"""Figures of eigenfunctions, level sets, transverse sets and generators."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from deepkoop.analytic import Eigenfunction, Generator, LevelSet, TransverseSet
from deepkoop.analytic.arrays import drop_nan_rows
from deepkoop.analytic.dynamics import AnySystem, SampledSystem, advance_points
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.figures import (
    COLORS,
    GREY,
    FigureSpec,
    build_figures,
    build_plane_grid,
    escape_label,
    label_plane,
)
from deepkoop.systems.integrator import integrate_flow

WIDE_SIZE = (10.0, 4.5)
# Points along each side of a grid of values, points along a trajectory, and contour levels.
GRID_POINTS, CURVE_POINTS, LEVEL_COUNT = 70, 80, 14
VISIBLE_FRACTION = 0.8  # Of the values, on an axis: they diverge toward a domain's boundary.


def choose_bounds(samples: Array, box: Array | None = None) -> Array:
    """Return the (state, 2) bounds to draw: ``box``, or else those of most of the samples."""
    return np.quantile(samples, [0.04, 0.96], axis=0).T if box is None else np.asarray(box, float)


def choose_levels(values: Array) -> Array:
    """Return evenly spaced contour levels through most of the finite values."""
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.03, 0.97]) if len(finite) else (0.0, 0.0)
    return np.unique(np.linspace(low, high, LEVEL_COUNT))


def build_slice(box: Array, size: int, point: Array, plane: Sequence[int] = (0, 1)) -> Array:
    """Return a (size, size, state) grid over the two states of ``plane``, through ``point``."""
    grid = np.tile(point, (size, size, 1))
    grid[..., list(plane)] = build_plane_grid(box[list(plane)].T, size)
    return grid


def describe_slice(point: Array, names: Sequence[str], plane: Sequence[int] = (0, 1)) -> str:
    """Return a caption's sentence on the states that are constant in a slice, if there are any."""
    constants = [f"{name} = {point[i]:.3g}" for i, name in enumerate(names) if i not in plane]
    return f" In the plane {', '.join(constants)}." if constants else ""


@np.errstate(all="ignore")
def simulate_trajectories(system: AnySystem, starts: Array, box: Array) -> tuple[Array, Array]:
    """Return times, and (trajectory, time, state) states for about the time to cross ``box``."""
    if isinstance(system, SampledSystem):
        states = [starts]
        while len(states) < CURVE_POINTS // 4 and system.flow_map is not None:
            states.append(advance_points(system, states[-1], system.dt))
        return system.dt * np.arange(len(states)), np.stack(states, axis=1)
    speeds = np.abs(system.field(starts) / np.ptp(box, axis=1)).max(axis=1)
    times = np.linspace(0, 1 / (np.nanmedian(speeds) or 1.0), CURVE_POINTS)
    ends = integrate_flow(system, starts.repeat(len(times), axis=0), np.tile(times, len(starts)))[0]
    return times, ends.reshape(len(starts), len(times), -1)


@build_figures.register
def build_eigenfunction_figures(g: Eigenfunction, box: Array | None = None) -> list[FigureSpec]:
    """Draw an eigenfunction's graph or, for several states, its contours and any phase."""
    box, title = choose_bounds(g.samples, box), f"The eigenfunction for {format_rate(g.rate)}"
    if len(g.names) == 1:
        caption = f"Left: trajectories, which may blow up. The eigenfunction holds {g.domain}."
        draw_panels = partial(_draw_scalar_system, g=g, box=box)
        return [FigureSpec("eigenfunction", title, caption, draw_panels, WIDE_SIZE)]
    grid = build_slice(box, GRID_POINTS, center := np.median(g.samples, axis=0))
    values, (x, y) = g.compute_values(grid), grid.transpose(2, 0, 1)[:2]
    has_phase = np.iscomplexobj(values)

    def draw(figure: FigureBase) -> None:
        panels = figure.subplots(1, 1 + has_phase, squeeze=False)[0]
        heights, label = (np.abs(values), "|g|") if has_phase else (values, "g")
        if len(levels := choose_levels(heights)) > 1:
            contours = panels[0].contourf(x, y, heights, levels, extend="both")
            figure.colorbar(contours, ax=panels[0], label=label, format="%.3g")
        if has_phase:
            image = panels[1].pcolormesh(x, y, np.angle(values), cmap="twilight")
            figure.colorbar(image, ax=panels[1], label="phase of g")
        for axes in panels:
            label_plane(axes, g.names)

    caption = f"It holds {g.domain}, and is blank elsewhere.{describe_slice(center, g.names)}"
    return [FigureSpec("eigenfunction", title, caption, draw, WIDE_SIZE if has_phase else (6, 4.5))]


@build_figures.register
def build_level_set_figures(
    curve: LevelSet, box: Array | None = None, grid_size: int = GRID_POINTS
) -> list[FigureSpec]:
    """Draw a level set over the contours of its eigenfunction's modulus."""
    g, plane = curve.eigenfunction, list(curve.plane)
    if box is None:
        low, high = curve.points.min(axis=0), curve.points.max(axis=0)
        box = np.column_stack([low, high]) + 0.2 * (high - low)[:, None] * [-1, 1]
    grid = build_slice(box, grid_size, curve.start, plane)
    moduli, points = np.abs(g.compute_values(grid)), curve.points[:, plane]
    path = np.concatenate([points, points[: int(curve.closed)]])

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        max_level = max(choose_levels(moduli).max(initial=0), 1.1 * curve.level)
        spacing = curve.level / max(1, round(LEVEL_COUNT * curve.level / max_level))
        levels = np.arange(spacing, max_level, spacing)
        lines = axes.contour(*grid[..., plane].transpose(2, 0, 1), moduli, levels, linewidths=1)
        figure.colorbar(lines, ax=axes, label="|g|", format="%.3g")
        axes.plot(*path.T, "k.-", linewidth=1.6, markersize=4, label="by continuation")
        axes.plot(*curve.start[plane], "x", color="red", markersize=11, mew=2.5, label="start")
        label_plane(axes, [g.names[index] for index in plane])
        axes.legend(loc="upper right")

    caption = f"The black curve, |g| = {curve.level:.4g}, was continued from the cross. Colored "
    caption += f"contours come from a {grid_size} x {grid_size} grid, and one has the same level."
    caption += describe_slice(curve.start, g.names, plane)
    title = f"A level set of the eigenfunction with eigenvalue {format_rate(g.rate)}"
    return [FigureSpec("level_set", title, caption, draw, (6.5, 5.2))]


@build_figures.register
def build_transverse_figures(surface: TransverseSet) -> list[FigureSpec]:
    """Draw points of a transverse set, and the trajectories from them."""
    feet, names = drop_nan_rows(surface.foot(surface.samples)), surface.system.names
    box = choose_bounds(feet) + np.array([-0.5, 0.5]) * feet.std()
    times, states = simulate_trajectories(surface.system, feet[:30], box)

    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        if len(names) == 1:
            axes.plot(times, states[0], color=GREY)
            axes.scatter(0, feet[0, 0], color=COLORS[1])
        else:
            axes.scatter(feet[:, 0], feet[:, 1], s=10, color=COLORS[1], zorder=3)
            axes.margins(0.3)
            axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
            axes.plot(states[..., 0].T, states[..., 1].T, color=GREY, linewidth=0.7)
        label_plane(axes, ("time", *names) if len(names) == 1 else names)

    title = escape_label(f"The set {surface.description}")
    return [FigureSpec("transverse_set", title, "Its points, and trajectories from them.", draw)]


@build_figures.register
def build_generator_figures(generator: Generator) -> list[FigureSpec]:
    """Draw a generator's matrix and its eigenvalues."""
    matrix = np.array(generator.matrix, dtype=float)
    principal, sums = np.split(generator.rates, [len(generator.system.names)])

    def draw(figure: FigureBase) -> None:
        (left, right), limit = figure.subplots(1, 2), np.abs(matrix).max()
        image = left.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(image, ax=left, label="coefficient")
        left.set(xlabel="monomial", ylabel="monomial in its derivative")
        right.scatter(sums.real, sums.imag, color=GREY, label="their sums")
        right.scatter(principal.real, principal.imag, label="the Jacobian's")
        right.set(xlabel="eigenvalue: real part", ylabel="imaginary part")
        right.legend()

    caption = "Monomials are ordered by degree, and no derivative contains one of a lower degree."
    return [FigureSpec("generator", "The generator and its eigenvalues", caption, draw, WIDE_SIZE)]


def draw_graph(axes: Axes, points: Array, values: Array, ends: Sequence[float]) -> None:
    """Draw a function of one state, with a line for each interval between ``ends``."""
    for (low, high), color in zip(pairwise([-np.inf, *ends, np.inf]), cycle(COLORS)):
        is_inside = (low < points) & (points < high)
        axes.plot(points[is_inside], values[is_inside].real, color=color)
        if np.iscomplexobj(values):
            axes.plot(points[is_inside], values[is_inside].imag, "--", color=color)
    for end in ends:
        axes.axvline(end, color=GREY, linewidth=0.8, linestyle=":")
    if len(finite := values[np.isfinite(values)].real):
        low, high = np.quantile(finite, [(1 - VISIBLE_FRACTION) / 2, (1 + VISIBLE_FRACTION) / 2])
        span = (high - low) or 1.0
        low, high = max(finite.min(), low - span), min(finite.max(), high + span)
        axes.set_ylim(low - span / 20, high + span / 20)


def _draw_scalar_system(figure: FigureBase, g: Eigenfunction, box: Array) -> None:
    """Draw trajectories of one state beside the graph of an eigenfunction."""
    (low, high), (left, right) = box[0], figure.subplots(1, 2)
    times, states = simulate_trajectories(g.system, np.linspace(low, high, 17)[:, None], box)
    left.plot(times, states[..., 0].T, color=COLORS[0], linewidth=0.9)
    left.set_ylim(1.5 * low - 0.5 * high, 2 * high - low)
    label_plane(left, ("time", *g.names))
    points = np.linspace(low, high, 10 * CURVE_POINTS)
    ends = sorted({end for interval in g.intervals for end in interval if low < end < high})
    draw_graph(right, points, values := g.compute_values(points[:, None]), ends)
    label = "g: real part, and imaginary dashed" if np.iscomplexobj(values) else "g"
    label_plane(right, (*g.names, label))
    if len(ends) == 1:  # Enlarge the side of the gap on which the function stays bounded.
        offsets = np.linspace(1e-3, 0.1, CURVE_POINTS) * (high - low)
        sides = ends[0] + np.stack([-offsets, offsets])
        values = g.compute_values(sides[..., None])
        side = np.nan_to_num(np.abs(values), nan=np.inf).max(axis=1).argmin()
        inset = right.inset_axes((0.66, 0.58, 0.32, 0.34))
        inset.plot(sides[side], values[side].real, color=COLORS[side])
        inset.set_title(escape_label(f"near {g.names[0]} = {ends[0] + 0.0:.3g}"), fontsize="small")
        inset.tick_params(labelsize="x-small")
