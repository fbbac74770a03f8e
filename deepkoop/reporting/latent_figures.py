"""Figures of images, fields and encoded sensors: frames, modes and the latent phase portrait."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.data.observations import Shape, get_observation_shape
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.scoring import Forecasts
from deepkoop.models.chained_embedding import ChainedEmbedding
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import Array, as_tensor, multiply_complex
from deepkoop.reporting.figures import COLORS, GREY, FigureSpec, build_plane_grid

FRAME_COUNT, MAX_RUNS, MAX_MODES, MAX_ATTRACTORS = 8, 3, 4, 8
MAX_PATHS, MAX_PATH_SAMPLES, MAX_POINTS, GRID_SIZE = 40, 400, 2_000, 160
# An eigenfunction of unit RMS with a smaller standard deviation is the constant one.
CONSTANT_TOLERANCE = 1e-6
PLANE_NAMES = ("latent coordinate 1", "latent coordinate 2")


def has_latent_view(embedding: StateEmbedding) -> bool:
    """Whether a model is drawn by this module, since no two of its channels show its state."""
    is_encoded = isinstance(embedding, ChainedEmbedding) or not embedding.is_linear
    return (is_encoded and embedding.channel_count > 2) or len(embedding.observation_shape) > 1


def build_frame_figures(data: Trajectories) -> list[FigureSpec]:
    """Return evenly spaced samples of a few trajectories."""

    def draw_frames(figure: FigureBase) -> None:
        for index, row in zip(
            indices, figure.subplots(len(indices), FRAME_COUNT, squeeze=False), strict=True
        ):
            steps = np.linspace(0, data.lengths[index] - 1, FRAME_COUNT).round().astype(int)
            _draw_row(row, data.runs[index][steps], data.observation_shape, f"trajectory {index}")
            _label_times(row, steps * data.dt)

    indices = _space_indices(len(data), MAX_RUNS)
    size = (11.0, 0.6 + 1.6 * len(indices))
    return [FigureSpec("frames", "Observations", "Evenly spaced samples.", draw_frames, size)]


def build_frame_forecast_figures(forecasts: Forecasts, description: str) -> list[FigureSpec]:
    """Return true against predicted samples, and the error. ``description`` names their starts."""
    squares = np.square(forecasts.rollouts - forecasts.targets).mean(axis=2)
    order = np.argsort(squares.mean(axis=1))
    row = order[max(0, int(np.isfinite(squares).all(axis=1).sum()) - 1) // 2]
    steps = _space_indices(squares.shape[1], FRAME_COUNT)
    shape = get_observation_shape(forecasts.names)

    def draw_forecast(figure: FigureBase) -> None:
        top, bottom = figure.subfigures(2, 1, height_ratios=[2, 1], squeeze=False)[:, 0]
        panels = top.subplots(3, len(steps), squeeze=False)
        targets, rollouts = forecasts.targets[row, steps], forecasts.rollouts[row, steps]
        low, high = limits = float(targets.min()), float(targets.max())
        _draw_row(panels[0], targets, shape, "data", limits)
        _draw_row(panels[1], rollouts, shape, "forecast", limits)
        _draw_row(
            panels[2], rollouts - targets, shape, "difference", ((low - high) / 2, (high - low) / 2)
        )
        _label_times(panels[0], steps * forecasts.dt)
        axes, times = bottom.subplots(), forecasts.dt * np.arange(1, squares.shape[1])
        for label, values in ("rollout", forecasts.rollouts), ("linear forecast", forecasts.linear):
            errors = np.nanmean(np.square(values - forecasts.targets)[:, 1:], axis=(0, 2)) ** 0.5
            axes.plot(times, errors.clip(1e-16, 1e16), label=label)
        axes.set(xlabel="forecast time", ylabel="RMSE", yscale="log")
        axes.legend()

    caption = (
        f"Top: the forecast with the median error, among those from {len(squares)} {description}. "
        "Bottom: the RMS error over all of them."
    )
    return [FigureSpec("forecasts", "Forecasts and their error", caption, draw_forecast, (11, 7.5))]


def build_mode_figures(model: KoopmanModel) -> list[FigureSpec]:
    """Return the leading Koopman modes as observations, above their eigenfunctions."""
    spectrum, indices = model.spectrum, model.spectrum.get_leading_indices()
    states = model.support_points[_space_indices(len(model.support_points), MAX_POINTS)]
    values = multiply_complex(model.dictionary(states), spectrum.vectors[:, indices])
    is_varying = values.std(dim=0).numpy() > CONSTANT_TOLERANCE
    columns = np.flatnonzero(is_varying | ~is_varying.any())[:MAX_MODES]

    def draw_modes(figure: FigureBase) -> None:
        panels = figure.subplots(3, len(columns), squeeze=False)
        for (real, imaginary, plane), column in zip(panels.T, columns, strict=True):
            mode = spectrum.modes[index := indices[column]]
            limit = float(np.abs(mode).max()) or 1.0
            _draw_observation(real, mode.real, model.observation_shape, (-limit, limit))
            _draw_observation(imaginary, mode.imag, model.observation_shape, (-limit, limit))
            real.set_title(f"{spectrum.format_mode(index)}\n{spectrum.format_status(index)}")
            x, y = _project_states(model, states)
            plane.scatter(x, y, c=values[:, column].real.numpy(), s=4)
            plane.set_xlabel(PLANE_NAMES[0])
        labels = "mode, real part", "mode, imaginary part", _get_plane_names(states)[1]
        for axes, label in zip(panels[:, 0], labels, strict=True):
            axes.set_ylabel(label)

    caption = (
        "For each leading eigenvalue: its Koopman mode in the observations, and the real part of "
        "its eigenfunction at samples of the latent state."
    )
    size = (1 + 2.6 * len(columns), 8.0)
    return [FigureSpec("modes", "Modes and eigenfunctions", caption, draw_modes, size)]


def build_latent_basin_figures(
    basins: Basins, data: Trajectories | None = None, labels: Array | None = None
) -> list[FigureSpec]:
    """Return the latent phase portrait with its basins, and the decoded attractors."""
    dimension = basins.dynamics.embedding.dimension
    caption = "States from the data, colored by basin. In this projection, basins may overlap."
    if dimension == 2:
        caption = "The basin of each latent state. Gray is unclassified; white is outside the data."
    caption += " Lines are encoded trajectories." * (data is not None)
    draw = partial(_draw_latent_basins, basins, data, labels)
    portrait = FigureSpec("basins", "Basins in the latent space", caption, draw, (7.5, 4.8))
    caption = "What the sensors show at each attractor: a fixed point, or samples along an orbit."
    row_count = 1 if _has_only_points(basins) else min(len(basins.attractors), MAX_ATTRACTORS)
    draw, size = partial(_draw_attractors, basins), (7.5, 1.2 + 1.8 * row_count)
    return [portrait, FigureSpec("attractors", "Decoded attractors", caption, draw, size)]


def _draw_latent_basins(
    basins: Basins, data: Trajectories | None, labels: Array | None, figure: FigureBase
) -> None:
    axes, dynamics, count = figure.subplots(), basins.dynamics, len(basins.attractors)
    points, project = dynamics.support.points, partial(_project_states, basins)
    colors = [GREY, *(COLORS[label % (len(COLORS) - 1)] for label in range(count))]
    style: dict[str, Any] = {
        "cmap": ListedColormap(colors),
        "clim": (-1.5, count - 0.5),
        "alpha": 0.45,
    }
    if points.shape[1] == 2:
        grid = build_plane_grid(points.numpy(), GRID_SIZE)
        states = as_tensor(grid).flatten(0, 1)
        is_outside = ~basins.support.contains_points(states).numpy()
        values = np.ma.masked_array(basins.classify_states(states).numpy(), is_outside)
        axes.pcolormesh(grid[..., 0], grid[..., 1], values.reshape(grid.shape[:2]), **style)
    else:
        states = points[_space_indices(len(points), MAX_POINTS)]
        x, y = project(states)
        axes.scatter(x, y, c=basins.classify_states(states).numpy(), s=5, **style)
    if data is not None and labels is not None:
        indices = np.flatnonzero(data.lengths > basins.delays + 1)
        indices = indices[_space_indices(len(indices), MAX_PATHS)]
        runs = (as_tensor(data.runs[index][:MAX_PATH_SAMPLES]) for index in indices)
        paths = [project(dynamics.embedding.encode_trajectory(run)).T for run in runs]
        path_colors = [colors[labels[index] + 1] for index in indices]
        axes.add_collection(LineCollection(paths, colors=path_colors, linewidths=0.6))
    for index, attractor in enumerate(basins.attractors):
        x, y = project(attractor.limit_set.states)
        axes.scatter(x, y, s=60 if attractor.kind == "point" else 2, c="k", zorder=3)
        axes.annotate(str(index), (x[0], y[0]), xytext=(6, 6), textcoords="offset points")
    for saddle in basins.saddles:
        x, y = project(saddle.limit_set.states)
        axes.scatter(x, y, s=50, fc="w", ec="k", marker="D", zorder=3)
    names = ["unclassified", *(f"basin {label}" for label in range(count))]
    handles = [Patch(color=color, label=name) for color, name in zip(colors, names, strict=True)]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel=PLANE_NAMES[0], ylabel=_get_plane_names(points)[1])


def _draw_attractors(basins: Basins, figure: FigureBase) -> None:
    attractors, shape = basins.attractors[:MAX_ATTRACTORS], get_observation_shape(basins.names)
    if _has_only_points(basins):
        row = figure.subplots(1, len(attractors), squeeze=False)[0]
        _draw_row(row, np.concatenate([attractor.points for attractor in attractors]), shape, "")
        for index, axes in enumerate(row):
            axes.set_title(f"attractor {index}")
        return
    for index, row in enumerate(figure.subplots(len(attractors), 5, squeeze=False)):
        points = attractors[index].points
        samples = points[np.arange(len(row)) * len(points) // len(row)]
        _draw_row(row, samples, shape, f"attractor {index}")


def _has_only_points(basins: Basins) -> bool:
    return all(len(attractor.points) == 1 for attractor in basins.attractors)


@torch.no_grad()
def _project_states(result: KoopmanModel | Basins, states: Tensor) -> Array:
    """Return two rows of the latent coordinates, or of a single one and its time derivative."""
    model = result.model if isinstance(result, Basins) else result
    if states.shape[1] == 1:
        states = torch.cat([states, (model.advance_states(states) - states) / model.dt], dim=1)
    return states[:, :2].T.numpy(force=True)


def _get_plane_names(states: Tensor) -> tuple[str, str]:
    return PLANE_NAMES if states.shape[1] > 1 else (PLANE_NAMES[0], "its time derivative")


def _draw_row(
    row: Sequence[Axes],
    samples: Array,
    shape: Shape,
    label: str,
    limits: tuple[float, float] | None = None,
) -> None:
    for axes, sample in zip(row, samples, strict=True):
        _draw_observation(
            axes, sample, shape, limits or (float(samples.min()), float(samples.max()))
        )
    row[0].set_ylabel(label)


def _draw_observation(axes: Axes, values: Array, shape: Shape, limits: tuple[float, float]) -> None:
    """Draw a profile over the channels, or an image averaged over its shortest further axes."""
    image = np.squeeze(np.asarray(values, dtype=float).reshape(shape))
    while image.ndim > 2:
        image = image.mean(axis=int(np.argmin(image.shape)))
    if image.ndim == 2 and min(image.shape) > 4:
        is_signed = limits[0] == -limits[1]
        axes.imshow(image, cmap="RdBu_r" if is_signed else "magma", clim=limits)
    else:
        axes.plot(image.T if image.ndim == 2 and len(image) < len(image.T) else image, lw=0.8)
        axes.update_datalim([(0, limits[0]), (0, limits[1])])
        axes.autoscale_view()
    axes.set(xticks=[], yticks=[])


def _label_times(row: Sequence[Axes], times: Array) -> None:
    for axes, time in zip(row, times, strict=True):
        axes.set_title(f"t = {time:.4g}")


def _space_indices(length: int, count: int) -> Array:
    return np.unique(np.linspace(0, length - 1, min(count, length)).round().astype(int))
