"""Figures of stochastic results: timescales, Markov tests, memberships and forecast intervals."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from deepkoop.basins.metastable import MetastableSets
from deepkoop.data.trajectories import Trajectories
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.figures import (
    COLORS,
    GREY,
    FigureSpec,
    draw_multipliers,
    escape_label,
    label_plane,
)

MAX_PANELS, MAX_TESTED_MODES, MAX_TIME_SAMPLES = 4, 3, 5_000
# Bands and error bars span this many standard errors.
ERROR_SCALE = 2


def build_lag_figures(model: StochasticModel) -> list[FigureSpec]:
    """Return the spectrum with its implied timescales, and the Chapman-Kolmogorov test."""
    caption = (
        "Left: the discrete-time eigenvalues. Right: each slow mode's relaxation time at each lag, "
        "within two standard errors. They are constant from the selected lag on."
    )
    draw, title = partial(_draw_timescales, model=model), "Spectrum and implied timescales"
    specs = [FigureSpec("spectrum", title, caption, draw, (10.0, 4.5))]
    if count := min(model.lag_analysis.correlations.shape[1], MAX_TESTED_MODES):
        caption = (
            "The factor by which each slow eigenfunction's expectation changes: as the one-step "
            "operator predicts, and as measured, within two standard errors. They agree for a "
            "Markov model."
        )
        draw, size = partial(_draw_markov_test, model=model, count=count), (3.5 * count + 1, 3.8)
        specs.append(
            FigureSpec("chapman_kolmogorov", "Chapman-Kolmogorov test", caption, draw, size)
        )
    return specs


def build_metastable_figures(
    sets: MetastableSets, data: Trajectories | None = None
) -> list[FigureSpec]:
    """Return the memberships, a trajectory's visits to the sets, and the model's own figures."""
    count = min(len(sets.attractors), MAX_PANELS)
    caption = (
        "How far each state of the data belongs to each set. A cross marks the set's location."
    )
    size = (7.0, 4.0) if len(sets.names) == 1 else (4.0 * count + 1, 4.0)
    draw = partial(_draw_memberships, sets=sets, count=count)
    specs = [FigureSpec("memberships", "Memberships of the metastable sets", caption, draw, size)]
    if data is not None:
        caption = "The start of the longest trajectory, colored by the set of each sample."
        draw = partial(_draw_visits, sets=sets, data=data)
        specs.append(FigureSpec("runs", "Transitions between the sets", caption, draw, (10.0, 3.5)))
    assert isinstance(sets.model, StochasticModel)
    return specs + build_lag_figures(sets.model)


def build_interval_figure(
    targets: Array, forecasts: Array, bounds: Array, dt: float, names: tuple[str, ...], level: float
) -> FigureSpec:
    """Return the figure of (start, time, channel) data and forecasts, and (2, ...) their bounds."""
    row_count = min(len(names), MAX_PANELS)
    starts = np.unique(np.linspace(0, len(targets) - 1, MAX_PANELS - 1).astype(int))

    def draw(figure: FigureBase) -> None:
        panels = figure.subplots(row_count, len(starts), sharex=True, sharey="row", squeeze=False)
        times = dt * np.arange(targets.shape[1])
        for channel, row in enumerate(panels):
            for start, axes in zip(starts, row, strict=True):
                lower, upper = bounds[:, start, :, channel]
                axes.fill_between(times, lower, upper, alpha=0.25, label=f"{level:.0%} interval")
                axes.plot(times, targets[start, :, channel], color=GREY, label="data")
                axes.plot(times, forecasts[start, :, channel], "--", label="forecast")
            row[0].set_ylabel(escape_label(names[channel]))
        panels[0, 0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
        for axes in panels[-1]:
            axes.set_xlabel("forecast time")

    caption = "Forecasts from a few initial conditions, with the interval of each measurement."
    return FigureSpec("intervals", "Forecast intervals", caption, draw, (10.0, 1.5 + 2 * row_count))


def _draw_timescales(figure: FigureBase, model: StochasticModel) -> None:
    (left, right), analysis = figure.subplots(1, 2), model.lag_analysis
    draw_multipliers(left, model.spectrum.multipliers, model.spectrum.trusted)
    lags = model.dt * analysis.lags
    for decays, errors in zip(-analysis.rates.real.T, analysis.rate_errors.T, strict=True):
        # A decay that the data cannot tell from zero has no finite timescale.
        decays = np.where(decays > ERROR_SCALE * errors, decays, np.nan)
        (line,) = right.plot(lags, 1 / decays, "o-", markersize=3)
        low, high = (1 / (decays + sign * ERROR_SCALE * errors) for sign in (1, -1))
        right.fill_between(lags, low, high, color=line.get_color(), alpha=0.2)
    right.plot(lags, lags, color=GREY, linewidth=0.8, label="timescale equal to the lag")
    right.axvline(model.dt * analysis.lag, color="k", linestyle=":", label="selected lag")
    right.set(xlabel="lag time", ylabel="implied timescale", xscale="log", yscale="log")
    right.legend(loc="lower right")


def _draw_markov_test(figure: FigureBase, model: StochasticModel, count: int) -> None:
    analysis, spectrum = model.lag_analysis, model.spectrum
    steps = np.unique(np.linspace(0, analysis.horizons.max(initial=1), 200).astype(int))
    panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    for mode, axes in enumerate(panels):
        axes.plot(
            model.dt * steps, (spectrum.multipliers[mode + 1] ** steps).real, label="predicted"
        )
        measured, errors = analysis.correlations[:, mode].real, analysis.correlation_errors[:, mode]
        times = model.dt * analysis.horizons
        axes.errorbar(times, measured, ERROR_SCALE * errors, fmt="o", ms=4, label="measured")
        axes.set(xlabel="time", title=f"eigenvalue {spectrum.format_mode(mode + 1)}")
    panels[0].set_ylabel("real part of the factor")
    panels[0].legend()


def _select_channels(sets: MetastableSets) -> list[int]:
    """Return up to two channels, in which the sets are furthest apart."""
    locations = np.array([attractor.location.ravel() for attractor in sets.attractors])
    model = sets.dynamics
    scale = model.embedding.compute_channel_std(model.support.points).numpy()
    return sorted(np.argsort(-(np.ptp(locations, axis=0) / scale).round(1), kind="stable")[:2])


def _draw_memberships(figure: FigureBase, sets: MetastableSets, count: int) -> None:
    states, channels = sets.dynamics.support.points, _select_channels(sets)
    points = sets.dynamics.decode_states(states).reshape(len(states), -1)[:, channels].T
    memberships = sets.compute_state_memberships(states).numpy().T
    locations = [attractor.location.ravel()[channels] for attractor in sets.attractors]
    names = [sets.names[channel] for channel in channels]
    if len(channels) == 1:
        axes = figure.subplots()
        for index, values in enumerate(memberships):
            axes.scatter(points[0], values, s=4, color=_get_color(index), label=f"set {index}")
            axes.scatter(locations[index], [1], c="k", marker="x")
        label_plane(axes, [*names, "membership"])
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), markerscale=3)
        return
    panels: list[Axes] = list(figure.subplots(1, count, squeeze=False)[0])
    for index, axes in enumerate(panels):
        markers = axes.scatter(points[0], points[1], c=memberships[index], s=5, clim=(0, 1))
        axes.scatter(locations[index][0], locations[index][1], c="k", marker="x")
        axes.set_title(f"set {index}")
        label_plane(axes, names)
    figure.colorbar(markers, ax=panels, label="membership")


def _draw_visits(figure: FigureBase, sets: MetastableSets, data: Trajectories) -> None:
    length = sets.delays + min(MAX_TIME_SAMPLES, 1_000 * MAX_TIME_SAMPLES // data.dimension)
    samples, channel = data.runs[data.lengths.argmax()][:length], _select_channels(sets)[0]
    histories = np.lib.stride_tricks.sliding_window_view(samples, sets.delays + 1, axis=0)
    colors = [_get_color(label) for label in sets.assign(histories.swapaxes(1, 2))]
    times, values = data.dt * np.arange(sets.delays, len(samples)), samples[sets.delays :, channel]
    axes = figure.subplots()
    axes.plot(times, values, color=GREY, linewidth=0.4)
    axes.scatter(times, values, s=4, c=colors, zorder=3)
    label_plane(axes, ["time", sets.names[channel]])


def _get_color(label: int) -> str:
    return GREY if label < 0 else COLORS[label % len(COLORS)]
