"""What the tasks report on noise, metastable sets and forecast intervals."""

import numpy as np

from deepkoop.basins.metastable import MetastableSets
from deepkoop.data.angles import wrap_differences
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import format_list
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel
from deepkoop.reporting.report import TaskResult
from deepkoop.reporting.stochastic_figures import build_interval_figure

LEVEL = 0.9
# Sampling costs hundreds of forecasts for each initial condition, so few are scored.
MAX_STARTS, MAX_STEPS, MAX_CHANNELS = 100, 100, 16
MAX_LISTED_MODES = 4


def report_noise(task_result: TaskResult, model: KoopmanModel) -> None:
    """Add the process noise of a model that has any, and a stochastic model's slow modes."""
    if model.process_noise is None:
        return
    measurement = "none" if model.noise is None else _format_values(model.noise.tolist())
    task_result.findings.append(
        f"The system is driven by process noise, with a standard deviation per step of "
        f"{_format_values(model.process_noise.tolist())}. Measurement noise: {measurement}."
    )
    if len(model.names) <= MAX_CHANNELS:
        task_result.metrics["process_noise"] = model.process_noise
    if isinstance(model, StochasticModel):
        spectrum = model.spectrum
        indices = spectrum.get_leading_indices()[1 : 1 + MAX_LISTED_MODES]
        texts = [
            f"{spectrum.format_mode(i)} (standard error {spectrum.rate_errors[i]:.2g}"
            f"{', not trusted' * int(not spectrum.trusted[i])})"
            for i in indices
        ]
        task_result.findings.append(
            f"Forecasts are conditional means. The slowest eigenvalues are {format_list(texts)}."
        )
        task_result.metrics["slow_rates"] = spectrum.rates[indices]
        task_result.metrics["slow_rate_errors"] = spectrum.rate_errors[indices]


def report_kinetics(task_result: TaskResult, sets: MetastableSets) -> None:
    """Add the weights, rates and passage times of metastable sets."""
    task_result.findings += [f"{line[0].upper()}{line[1:]}." for line in sets.format_kinetics()]
    task_result.metrics["kinetics"] = dict(vars(sets.kinetics))
    task_result.metrics["spectral_gap"] = sets.spectral_gap
    assert isinstance(sets.model, KoopmanModel)
    report_noise(task_result, sets.model)


def report_intervals(
    task_result: TaskResult, model: KoopmanModel, data: Trajectories, steps: int
) -> None:
    """Add the figure and the coverage of a noisy model's intervals on evenly spaced windows."""
    has_noise = model.noise is not None or model.process_noise is not None
    if not has_noise or model.control_names or len(model.names) > MAX_CHANNELS:
        return
    length = model.delays + 1 + (steps := min(steps, MAX_STEPS))
    windows = [x[k : k + length] for x in data.runs for k in range(0, len(x) - length + 1, steps)]
    samples = np.array(windows[:: 1 + (len(windows) - 1) // MAX_STARTS], dtype=float)
    histories, targets = samples[:, : model.delays + 1], samples[:, model.delays :]
    bounds = np.reshape(model.predict_interval(histories, steps, level=LEVEL), (2, *targets.shape))
    forecasts = model.predict(histories, steps).reshape(targets.shape)
    if angles := model.embedding.angles:  # Each is drawn in the turn of its interval.
        middle = bounds.mean(axis=0)
        targets, forecasts = (
            middle + wrap_differences(x - middle, angles) for x in (targets, forecasts)
        )
    coverage = float(((bounds[0] <= targets) & (targets <= bounds[1]))[:, 1:].mean())
    task_result.metrics["interval_coverage"] = coverage
    task_result.findings.append(
        f"The {LEVEL:.0%} intervals of {len(samples)} forecasts hold {coverage:.1%} of the later "
        "measurements."
    )
    figure = build_interval_figure(targets, forecasts, bounds, model.dt, model.names, LEVEL)
    task_result.figures.append(figure)


def _format_values(values: list[float]) -> str:
    return format_list([f"{value:.2g}" for value in values], MAX_LISTED_MODES)
