"""``task=fit``: a Koopman model, its spectrum and its forecasts."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from deepkoop.api.fit import fit
from deepkoop.data.observations import format_names
from deepkoop.estimation.scoring import Forecasts
from deepkoop.exceptions import format_list
from deepkoop.models.model import KoopmanModel
from deepkoop.models.spectrum import Spectrum
from deepkoop.reporting.latent_figures import build_frame_forecast_figures, has_latent_view
from deepkoop.reporting.model_figures import build_forecast_figures, build_model_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.tasks.stochastic import report_intervals, report_noise

TEST_TRAJECTORY_COUNT = 1_000
# For a model that was fitted without validation, and so has no validation horizon.
DEFAULT_HORIZON = 100
# In standard deviations. The findings explain a larger forecast error, where they can.
MAX_USEFUL_ERROR = 0.3


def run_task(
    context: JobContext,
    *,
    ridge: float | None,
    delays: int | None,
    rank: int | None,
    horizon: int | None,
    encoder: bool | None = None,
    latent_dim: int | None = None,
    stochastic: bool | None = None,
) -> TaskResult:
    """Fit, save and assess a model."""
    options = {"dictionary": context.dictionary, **context.fit_keywords}
    options |= {"encoder": None if encoder else encoder, "latent_dim": latent_dim}
    model = fit(
        context.data, ridge=ridge, delays=delays, rank=rank, stochastic=stochastic, **options
    )
    context.save_result(model)
    return assess_model(model, context, horizon=horizon)


@assess_result.register
def assess_model(
    model: KoopmanModel, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Describe a model, and score its forecasts on a simulated test set or on a file."""
    findings = _describe_model(model)
    metrics: dict[str, Any] = {
        "unit_multipliers": len(model.spectrum.unit_multipliers()),
        "trusted_modes": model.spectrum.trusted.sum(),
    }
    if model.validation:
        findings.append(f"Its {model.validation}.")
        metrics["held_out"] = asdict(model.validation)
    task_result = TaskResult(findings, metrics, repr(model))
    report_noise(task_result, model)
    if not context.has_data("data"):
        findings.append("To score forecasts, give data=file data.path=FILE.")
        task_result.figures = build_model_figures(model)
        return task_result

    is_evaluating = context.is_evaluating
    data = (
        context.load_data("data", model.names, model.control_names)
        if is_evaluating
        else context.data
    )
    default_horizon = model.validation.horizon if model.validation else DEFAULT_HORIZON
    if simulation := context.simulations.get("data"):
        steps, description = horizon or default_horizon, "new initial conditions"
        length = model.delays + steps
        test_data = simulation.simulate_test_set(TEST_TRAJECTORY_COUNT, length, context.seed)
    else:
        max_horizon = max(1, int(data.lengths.max()) - 1 - model.delays)
        steps, test_data = horizon or min(default_horizon, max_horizon), data
        description = "samples of the " + ("file" if is_evaluating else "training data")
    forecasts = Forecasts.from_model(model, test_data, steps)
    task_result.figures = build_model_figures(model, data)
    if (is_unknown := np.isnan(forecasts.rollouts[:, 1]).all(axis=1)).any():
        findings.append(
            f"{is_unknown.sum()} of {len(forecasts.targets)} {description} are unlike the model's "
            "training data. They get no forecast, and are not scored."
        )
        arrays = {key: getattr(forecasts, key) for key in ("targets", "rollouts", "linear")}
        forecasts = replace(forecasts, **{key: x[~is_unknown] for key, x in arrays.items()})
    if not is_unknown.all():
        _report_forecasts(task_result, model, forecasts, description)
        report_intervals(task_result, model, test_data, steps)
    return task_result


def _describe_model(model: KoopmanModel) -> list[str]:
    """Return findings on what was fitted, and on what its spectrum shows."""
    spectrum, unit_count = model.spectrum, len(model.spectrum.unit_multipliers())
    inputs = f", driven by {format_list(model.control_names)}," * bool(model.control_names)
    findings = [
        f"Fitted a Koopman model of {format_names(model.names)}{inputs} with the dictionary "
        f"{model.dictionary}."
    ]
    if unit_count > 1:
        findings.append(
            f"{unit_count} discrete-time eigenvalues are within 1e-3 of 1. Each marks an invariant "
            "set, such as a basin of attraction, or a slow decay; task=basins tells which."
        )
    if trusted_count := spectrum.trusted.sum():
        findings.append(
            f"The data confirm {trusted_count} of its {len(spectrum)} modes as the system's own."
        )
    else:
        findings.append(
            f"None of its {len(spectrum)} modes is confirmed as the system's own: their "
            "eigenfunctions fit the data too loosely. Read the eigenvalues as approximations."
        )
    return findings + _describe_trusted_modes(spectrum)


def _report_forecasts(
    task_result: TaskResult, model: KoopmanModel, forecasts: Forecasts, description: str
) -> None:
    """Add the forecasts' figure and their errors: per state, or over all pixels or sensors."""
    errors = np.stack([forecasts.compute_rmse(linear=linear) for linear in (False, True)])
    names, steps = model.names, forecasts.targets.shape[1] - 1
    if is_latent := has_latent_view(model.embedding):
        names, errors = ("all",), np.sqrt(np.mean(errors**2, axis=1, keepdims=True))
        deviations = forecasts.targets.var(axis=(0, 1)).mean() ** 0.5
    else:
        deviations = model.embedding.compute_channel_std(model.support_points).numpy(force=True)
    with np.errstate(all="ignore"):
        relative_rmse = float(np.sqrt(np.mean((errors[0] / deviations) ** 2)))
    rmse, linear_rmse = (dict(zip(names, row, strict=True)) for row in errors)
    task_result.metrics |= {"horizon": steps, "rmse": rmse, "linear_rmse": linear_rmse}
    task_result.metrics["relative_rmse"] = relative_rmse
    scores = format_list([f"{k} {rmse[k]:.3g} (linear {linear_rmse[k]:.3g})" for k in rmse], 4)
    finding = (
        f"Forecasts of {steps} steps from {len(forecasts.targets)} {description} are off by "
        f"{relative_rmse:.2g} standard deviations. RMSE: {scores}."
    )
    if not (model.validation or model.dictionary.state or relative_rmse < MAX_USEFUL_ERROR):
        finding += (
            " This dictionary omits the state, which forecasts must recover from the features. "
            "For accurate forecasts, let deepkoop select the dictionary."
        )
    task_result.findings.append(finding)
    build_figures = build_frame_forecast_figures if is_latent else build_forecast_figures
    task_result.figures += build_figures(forecasts, description)


def _describe_trusted_modes(spectrum: Spectrum) -> list[str]:
    """Return one finding for the principal eigenvalues and one for their harmonics, if any."""
    findings, indices = [], spectrum.get_leading_indices()
    for status, title in ("principal", "Principal eigenvalues"), ("harmonic", "Their harmonics"):
        if rates := [
            spectrum.format_mode(i) for i in indices if spectrum.format_status(i) == status
        ]:
            findings.append(f"{title}: {format_list(rates, 4)}.")
    return findings
