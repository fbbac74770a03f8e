"""Figures of a model: its data, spectrum, eigenfunctions and forecasts."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import FigureBase

from deepkoop.basins.spectral import invariant_sets
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.scoring import Forecasts
from deepkoop.models.model import KoopmanModel
from deepkoop.models.spectrum import Spectrum
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.tensors import Array, multiply_complex
from deepkoop.reporting import figures, latent_figures
from deepkoop.reporting.figures import COLORS, GREY, FigureSpec, escape_label, label_plane
from deepkoop.reporting.stochastic_figures import build_lag_figures

# The maximum numbers of states or eigenfunctions, and of forecasts, in one figure.
MAX_PANELS, MAX_FORECASTS = 4, 4
# Linear forecasts are drawn instead of rollouts only below this fraction of the rollouts' error.
MAX_LINEAR_ERROR_RATIO = 0.9
# Residuals at rounding level are clipped to this value, to limit the axis range.
MIN_RESIDUAL = 1e-10
# An eigenfunction of unit RMS with a smaller standard deviation is the constant one.
CONSTANT_TOLERANCE = 1e-6


@figures.build_figures.register
def build_model_figures(model: KoopmanModel, data: Trajectories | None = None) -> list[FigureSpec]:
    """Return the phase portrait of ``data``, and the model's spectrum and eigenfunctions."""
    caption = (
        "Left: the discrete-time eigenvalues and the unit circle. Right: each mode's residual, "
        "which is small if the data support the mode."
    )
    draw = partial(_draw_spectrum, spectrum=model.spectrum)
    spectra = [FigureSpec("spectrum", "Spectrum", caption, draw, (10.0, 4.5))]
    if isinstance(model, StochasticModel):
        spectra = build_lag_figures(model)
    if latent_figures.has_latent_view(model.embedding):
        specs = latent_figures.build_frame_figures(data) if data else []
        return [*specs, *spectra, *latent_figures.build_mode_figures(model)]
    specs = build_data_figures(data) if data else []
    specs += [*spectra, _build_eigenfunction_figure(model)]
    if _is_planar(model) and 1 < len(model.spectrum.unit_multipliers()) <= MAX_PANELS:
        specs += [_build_invariant_set_figure(model)]
    return specs


def build_forecast_figures(forecasts: Forecasts, description: str) -> list[FigureSpec]:
    """Return the figure of forecasts and their error. ``description`` names their first points."""
    row_count = min(len(forecasts.names), MAX_PANELS)
    caption = f"Left: forecasts from a few {description}. Right: the RMS error over all "
    caption += f"{len(forecasts.targets)} of them."
    caption += f" Only the first {row_count} states are drawn." * (row_count < len(forecasts.names))
    draw, size = partial(_draw_forecasts, forecasts, row_count), (10.0, 1.5 + 2.0 * row_count)
    return [FigureSpec("forecasts", "Forecasts and their error", caption, draw, size)]


@figures.build_figures.register
def build_data_figures(data: Trajectories) -> list[FigureSpec]:
    """Return the phase portrait of trajectories, or some of their frames."""
    if data.observation_shape[1:]:
        return latent_figures.build_frame_figures(data)

    def draw_portrait(figure: FigureBase) -> None:
        figures.draw_trajectories(axes := figure.subplots(), data)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    title = "Phase portrait" if data.dimension > 1 else "Trajectories"
    view = ", in the plane of their first two states" if data.dimension > 2 else ""
    return [FigureSpec("portrait", title, f"The trajectories{view}.", draw_portrait, (7.0, 4.5))]


def _draw_spectrum(figure: FigureBase, spectrum: Spectrum) -> None:
    eigenvalue_axes, residual_axes = figure.subplots(1, 2)
    figures.draw_multipliers(eigenvalue_axes, spectrum.multipliers, spectrum.trusted)
    eigenvalue_axes.set_title(f"{len(spectrum.unit_multipliers())} within 1e-3 of 1")
    positions, label = spectrum.frequencies, "frequency (cycles per unit time)"
    if not positions[spectrum.trusted].any():
        positions, label = np.abs(spectrum.multipliers), "modulus of the eigenvalue"
    faces, edges = (np.where(spectrum.trusted, COLORS[0], c).tolist() for c in ("none", GREY))
    residuals = spectrum.residuals.clip(MIN_RESIDUAL, 1 / MIN_RESIDUAL)
    residual_axes.scatter(positions, residuals, s=16, facecolors=faces, edgecolors=edges)
    if spectrum.principal.any():
        centers = positions[spectrum.principal], residuals[spectrum.principal]
        residual_axes.scatter(*centers, s=90, fc="none", ec=COLORS[1], label="principal")
        residual_axes.legend()
    residual_axes.set(xlabel=label, ylabel="residual", yscale="log")


def _is_planar(model: KoopmanModel) -> bool:
    return len(model.names) == 2 and not model.delays


def _build_invariant_set_figure(model: KoopmanModel) -> FigureSpec:
    sets, title = invariant_sets(model), "Eigenfunctions with an eigenvalue within 1e-3 of 1"
    caption = (
        "Their real linear combinations of minimum overlap. Each indicates an invariant set, "
        "unless its discrete-time eigenvalue is only a slow decay."
    )
    titles = [f"combination {index + 1}" for index in range(sets.count)]
    draw = partial(_draw_on_grid, model, sets.indicators, titles)
    return FigureSpec("unit_eigenfunctions", title, caption, draw, (4.0 * len(titles) + 1, 4.0))


def _build_eigenfunction_figure(model: KoopmanModel) -> FigureSpec:
    spectrum, modes = model.spectrum, model.spectrum.get_leading_indices()
    values = multiply_complex(model.dictionary(model.support_points), spectrum.vectors[:, modes])
    # The constant is an eigenfunction of every system, so it is drawn only if there is no other.
    is_varying = values.std(dim=0).numpy() > CONSTANT_TOLERANCE
    columns = np.flatnonzero(is_varying | ~is_varying.any())[: MAX_PANELS - 1]
    modes = modes[columns]
    titles = [
        f"eigenvalue {spectrum.format_mode(mode)}\n{spectrum.format_status(mode)}" for mode in modes
    ]
    if _is_planar(model):
        draw = partial(_draw_on_grid, model, lambda x: model.eigenfunctions(x)[:, modes], titles)
        view = "within the bounds of the data"
    else:
        draw = partial(_draw_at_samples, model, values.real.numpy()[:, columns], titles)
        view = "at samples of the data" + ", in the first two states" * (len(model.names) > 2)
    caption = f"Their real parts, {view}. The principal ones come first, then their harmonics."
    size = (4.0 * len(titles) + 1, 4.0)
    return FigureSpec("eigenfunctions", "Leading eigenfunctions", caption, draw, size)


def _draw_on_grid(
    model: KoopmanModel, function: Callable[[Array], Array], titles: list[str], figure: FigureBase
) -> None:
    samples = model.embedding.decode_states(model.support_points).numpy()
    grid = figures.build_plane_grid(samples)
    values = function(grid.reshape(-1, 2)).real.reshape(*grid.shape[:2], -1)
    # A fitted function can be very large outside the data, so the samples set the color limits.
    low, high = np.quantile(function(samples).real, [0.005, 0.995], axis=0)
    for index, axes in enumerate(figure.subplots(1, len(titles), squeeze=False)[0]):
        limits = _widen_color_limits(low[index], high[index])
        mesh = axes.pcolormesh(grid[..., 0], grid[..., 1], values[..., index], clim=limits)
        figure.colorbar(mesh, ax=axes, label="value")
        axes.set_title(titles[index])
        label_plane(axes, model.names)


def _draw_at_samples(
    model: KoopmanModel, values: Array, titles: list[str], figure: FigureBase
) -> None:
    samples = model.embedding.decode_states(model.support_points).numpy()
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for axes, title, column in zip(panels, titles, values.T, strict=True):
        if len(model.names) == 1:
            axes.scatter(samples[:, 0], column, s=4)
        else:
            limits = _widen_color_limits(column.min(), column.max())
            markers = axes.scatter(*samples.T[:2], c=column, s=4, clim=limits)
            figure.colorbar(markers, ax=axes, label="value")
        label_plane(axes, (*model.names, "eigenfunction"))
        axes.set_title(title)


def _widen_color_limits(low: float, high: float) -> tuple[float, float]:
    """Widen a color range to at least 0.1, so that a constant's rounding error is not visible."""
    margin = max(0.0, 0.1 - (high - low)) / 2
    return low - margin, high + margin


def _draw_forecasts(forecasts: Forecasts, row_count: int, figure: FigureBase) -> None:
    # Re-encoding compounds the error of a fitted output matrix, so a linear forecast can be better.
    linear_rmse = forecasts.compute_rmse(linear=True)
    is_linear = bool((linear_rmse < MAX_LINEAR_ERROR_RATIO * forecasts.compute_rmse()).all())
    rows = np.unique(np.linspace(0, len(forecasts.targets) - 1, MAX_FORECASTS).astype(int))
    predictions = (forecasts.linear if is_linear else forecasts.rollouts)[rows].T
    targets, times = forecasts.targets[rows].T, forecasts.dt * np.arange(forecasts.targets.shape[1])
    labels = ("rollout", "linear forecast")
    errors = [forecasts.compute_rmse(linear=linear, axis=(0,)) for linear in (False, True)]
    panels = figure.subplots(row_count, 2, sharex=True, squeeze=False)
    for state, (axes, error_axes) in enumerate(panels):
        data_line, *_ = axes.plot(times, targets[state], color=GREY, linewidth=2.5)
        axes.autoscale_view()
        axes.set_autoscaley_on(False)  # A diverging forecast must not rescale the axis.
        forecast_line, *_ = axes.plot(times, predictions[state], "--", color=COLORS[is_linear])
        axes.set_ylabel(name := escape_label(forecasts.names[state]))
        for label, error in zip(labels, errors, strict=True):
            error_axes.plot(times[1:], error[:, state].clip(1e-16, 1e16), label=label)
        error_axes.set(yscale="log", ylabel=f"RMSE of {name}")
    legend_options = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2}
    panels[0, 0].legend([data_line, forecast_line], ["data", labels[is_linear]], **legend_options)
    panels[0, 1].legend(**legend_options)
    for axes in panels[-1]:
        axes.set_xlabel("forecast time")
