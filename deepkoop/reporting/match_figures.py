"""Figures of a map between two systems, and of comparisons."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import FigureBase

from deepkoop.basins.encoding import build_state_names, encode_trajectories
from deepkoop.data.trajectories import Trajectories
from deepkoop.matching import Comparison, DistanceMatrix, FittedMap
from deepkoop.matching.charts import Chart
from deepkoop.matching.rates import RatePair
from deepkoop.numerics.tensors import Array, as_tensor
from deepkoop.reporting.figures import (
    COLORS,
    GREY,
    FigureSpec,
    build_figures,
    build_plane_grid,
    draw_trajectories,
    escape_label,
    label_plane,
)

# The number of points along each grid line, and between two lines.
GRID_POINT_COUNT, GRID_STRIDE = 97, 8
# A larger dictionary is shown by the coordinates made from it.
MAX_FUNCTIONS, MAX_STATES = 12, 4
# Errors are clipped to this, so that rounding errors do not extend a logarithmic axis.
MIN_ERROR = 1e-13
WIDE_SIZE = (10.0, 4.5)


@build_figures.register
def build_map_figures(h: FittedMap) -> list[FigureSpec]:
    """Return figures of the map, its residuals, its eigenvalues and its basis functions."""
    h = _drop_observations(h)
    dimension = len(h.source_names)
    title, draw = ("A mapped grid", _draw_grid) if dimension > 1 else ("The map", _draw_graph)
    caption = "Drawn where both systems have data."
    caption += " The other states are fixed at their means." * (dimension > 2)
    specs = [FigureSpec("grid", title, caption, partial(draw, h=h), WIDE_SIZE)]
    caption = (
        "The distance between the image of each next state and the next state of each image, as a "
        "fraction of a step. Gray samples have no image well within the target's data."
    )
    title = "Conjugacy residual on validation trajectories"
    specs.append(FigureSpec("defect", title, caption, partial(_draw_residuals, h=h)))
    if h.rates:
        specs.append(_build_spectra_figure(h.rates, (), ()))
    if dimension == 2:
        specs.append(_build_dictionary_figure(h))
    return specs


def build_portraits_figure(h: FittedMap, source: Trajectories, target: Trajectories) -> FigureSpec:
    """Return the phase portraits of both data sets, with the point correspondences."""
    source, target = (
        encode_trajectories(data.encode_angles(angles), observation.embedding)
        if observation
        else data
        for data, angles, observation in (
            (source, h.source_angles, h.source_observation),
            (target, h.target_angles, h.target_observation),
        )
    )

    def draw(figure: FigureBase) -> None:
        sides = zip((source, target), (h.pins.source, h.pins.target), strict=True)
        for side, (axes, (data, pins)) in enumerate(zip(figure.subplots(1, 2), sides, strict=True)):
            draw_trajectories(axes, data, COLORS[2 * side])
            if data.dimension > 1:
                axes.scatter(
                    *pins.T[:2],
                    s=140,
                    c=COLORS[1],
                    marker="*",
                    label="point correspondence",
                    zorder=4,
                )
            axes.set_title(("source", "target")[side])
            axes.legend(loc="upper right")

    caption = "The trajectories are independent: only the starred points are known to correspond."
    return FigureSpec("portraits", "Both systems' trajectories", caption, draw, WIDE_SIZE)


def build_truth_figures(
    h: FittedMap, estimate: Array, expected: Array, *, relative: bool
) -> list[FigureSpec]:
    """Return figures of (trajectory, time, state) images against the true ones."""
    times, names = h.dt * np.arange(expected.shape[1]), h.target_names[:MAX_STATES]
    unit = np.abs(expected) if relative else expected[:, 0].std(axis=0)
    errors = torch.from_numpy(np.abs(estimate - expected) / unit).nanmean(dim=0).numpy()
    index = np.isfinite(estimate).sum(axis=(1, 2)).argmax()

    def draw_coordinates(figure: FigureBase) -> None:
        for state, axes in enumerate(figure.subplots(1, len(names), squeeze=False)[0]):
            axes.plot(times, expected[index, :, state], color=GREY, linewidth=3, label="true")
            axes.plot(times, estimate[index, :, state], "--", color=COLORS[0], label="recovered")
            label_plane(axes, ("time", names[state]))
            axes.legend()

    def draw_errors(figure: FigureBase) -> None:
        axes = figure.subplots()
        lines = axes.plot(times, errors[:, : len(names)].clip(MIN_ERROR))
        measure = "mean relative error" if relative else "mean error, in standard deviations"
        axes.set(xlabel="time", ylabel=measure, yscale="log")
        axes.legend(lines, map(escape_label, names))

    title = "True and recovered coordinates"
    caption = "One test trajectory of the source, under the true map and under the fitted map."
    spec = FigureSpec("coordinates", title, caption, draw_coordinates, WIDE_SIZE)
    title = f"Error along {len(expected)} test trajectories"
    return [spec, FigureSpec("error", title, "Against the true map.", draw_errors)]


@build_figures.register
def build_comparison_figures(comparison: Comparison) -> list[FigureSpec]:
    """Return the figure of both systems' eigenvalues."""
    unpaired = comparison.unpaired_source, comparison.unpaired_target
    return [_build_spectra_figure(comparison.paired, *unpaired)]


@build_figures.register
def build_distance_figures(distances: DistanceMatrix) -> list[FigureSpec]:
    """Return the heat map of the distances."""

    def draw(figure: FigureBase) -> None:
        axes, names = (
            figure.subplots(),
            [escape_label(x if len(x) <= 24 else f"...{x[-21:]}") for x in distances.names],
        )
        image = axes.imshow(distances.matrix.clip(1e-4), norm=LogNorm(1e-4, 1), cmap="viridis_r")
        figure.colorbar(image, ax=axes, label="distance", extend="min")
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)

    title, size = "Distances between the data sets", min(12.0, 5 + 0.2 * len(distances.names))
    caption = "Near zero for one system in different coordinates; blank where it is unknown."
    return [FigureSpec("distances", title, caption, draw, (size + 1, size))]


def _build_spectra_figure(
    pairs: Sequence[RatePair], source: Sequence[complex], target: Sequence[complex]
) -> FigureSpec:
    def draw(figure: FigureBase) -> None:
        axes = figure.subplots()
        a = np.array([*(pair.source for pair in pairs), *source], dtype=complex)
        b = np.array([*(pair.target for pair in pairs), *target], dtype=complex)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.scatter(a.real, a.imag, s=130, fc="none", ec=COLORS[0], label="source")
        axes.scatter(b.real, b.imag, s=40, c=COLORS[1], marker="x", label="target")
        axes.set(xlabel="real part, per unit time", ylabel="imaginary part")
        axes.locator_params(nbins=6)
        axes.legend()

    caption = "A smooth conjugacy preserves them, so those of conjugate systems coincide."
    return FigureSpec("spectra", "Principal eigenvalues of both systems", caption, draw)


def _build_dictionary_figure(h: FittedMap) -> FigureSpec:
    chart = h.source[0]
    assert chart.function is not None
    dictionary, grid = chart.function.dictionary, build_plane_grid(chart.support.points.numpy(), 80)
    points = as_tensor(grid).flatten(0, 1)
    is_small = dictionary.count_columns(2) <= MAX_FUNCTIONS
    values = dictionary(points) if is_small else chart(points)
    is_near = chart.support.compute_distances(points) < chart.support.radius / 2
    images = torch.where(is_near[:, None], values, torch.nan).T.unflatten(1, grid.shape[:2]).numpy()
    titles = [f"{'function' if is_small else 'coordinate'} {n + 1}" for n in range(len(images))]
    rows, columns = -(-len(images) // 4), min(len(images), 4)

    def draw(figure: FigureBase) -> None:
        for index, image in enumerate(images):
            axes = figure.add_subplot(rows, columns, index + 1)
            mesh = axes.pcolormesh(grid[..., 0], grid[..., 1], image)
            figure.colorbar(mesh, ax=axes, label="value")
            axes.set_title(titles[index])
            label_plane(axes, h.source_names)

    title = "The source's dictionary" if is_small else "The coordinates that both systems share"
    outputs = "real and imaginary parts of eigenfunctions"
    if not is_small and h.method != "principal":
        title, outputs = "The map's components", "target's states"
        titles = [escape_label(name) for name in h.target_names]
    caption = f"{dictionary}" + ("." if is_small else f", combined into the {outputs}.")
    caption += " Only the first basin is drawn." * (len(h.source) > 1)
    return FigureSpec("dictionary", title, caption, draw, (4.0 * columns, 3.2 * rows + 0.4))


def _drop_observations(h: FittedMap) -> FittedMap:
    """Return the map between the encoded states, which can be drawn in a plane."""
    names = build_state_names(len(h.residual_evaluator.scale))
    if h.source_observation:
        h = replace(h, source_observation=None, source_angles=(), source_names=names)
    if h.target_observation:
        h = replace(h, target_observation=None, target_angles=(), target_names=names)
    return h


def _collect_samples(charts: Sequence[Chart]) -> Array:
    return torch.cat([chart.support.points for chart in charts]).numpy()


def _draw_grid(figure: FigureBase, h: FittedMap) -> None:
    samples = _collect_samples(h.source)
    grid = np.tile(samples.mean(axis=0), (GRID_POINT_COUNT, GRID_POINT_COUNT, 1))
    grid[..., :2] = build_plane_grid(samples[:, :2], GRID_POINT_COUNT)
    lines = np.stack([grid[::GRID_STRIDE], grid[:, ::GRID_STRIDE].swapaxes(0, 1)])
    images = h.images(lines)
    source_axes, target_axes = figure.subplots(1, 2)
    _draw_lines(source_axes, np.where(np.isnan(images), np.nan, lines), h.source_names, "source")
    _draw_lines(target_axes, images, h.target_names, "target")


def _draw_lines(axes: Axes, lines: Array, names: Sequence[str], title: str) -> None:
    for family, color in zip(lines, COLORS, strict=False):
        axes.plot(family[..., 0].T, family[..., 1].T, color=color, linewidth=0.9)
    axes.set_title(title)
    label_plane(axes, names)


def _draw_graph(figure: FigureBase, h: FittedMap) -> None:
    axes, points = figure.subplots(), np.sort(_collect_samples(h.source), axis=0)
    axes.plot(points, h.images(points))
    label_plane(axes, (*h.source_names, *h.target_names))


def _draw_residuals(figure: FigureBase, h: FittedMap) -> None:
    axes, points = figure.subplots(), h.validation_pairs.states.numpy()
    residuals = h.defects.numpy().clip(MIN_ERROR)
    if points.shape[1] == 1:
        axes.scatter(points[:, 0], residuals, s=8)
        axes.set(xlabel=escape_label(h.source_names[0]), ylabel="conjugacy residual", yscale="log")
        return
    is_known = np.isfinite(residuals)
    x, y = points.T[:2]
    axes.scatter(x[~is_known], y[~is_known], s=8, c=GREY)
    if is_known.any():
        markers = axes.scatter(x[is_known], y[is_known], s=8, c=residuals[is_known], norm=LogNorm())
        figure.colorbar(markers, ax=axes, label="conjugacy residual, as a fraction of a step")
    label_plane(axes, h.source_names)
