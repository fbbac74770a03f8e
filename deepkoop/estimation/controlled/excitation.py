"""Whether the recorded controls can show their effect: excitation, and feedback."""

import torch
from scipy.special import fdtrc
from torch import Tensor

from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.exceptions import AccuracyWarning, DataError, emit_warning, format_list
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.tensors import compute_rms, compute_std

# In standard deviations. A smaller independent part of a signal is rounding error.
MIN_EXCITATION = 1e-6
# An independent part below the first value is noise, unless it exceeds the model's one-step error
# by the second.
WEAK_EXCITATION, MIN_ERROR_RATIO = 0.05, 2.0
# The controls have feedback if past outputs explain this fraction of a control's variance beyond
# what the past controls do, at this significance level.
MIN_FEEDBACK_FRACTION, FEEDBACK_LEVEL = 0.01, 1e-3
CONTROL_LAGS, OUTPUT_LAGS, MAX_ROWS = 16, 2, 8_000
# The excitation is tested for models of up to this many delays.
MAX_TESTED_DELAYS = 4


def check_excitation(
    samples: ControlledSamples, names: tuple[str, ...], error: float = 0.0
) -> None:
    """Require each control to vary independently of the outputs and of the controls before it.

    Args:
        samples: The data.
        names: The controls' names.
        error: A model's one-step error, in standard deviations, which bounds the noise.
    """
    rows = _standardize_columns(samples.buffer.values[samples.buffer.future_counts > 0])
    for index, name in enumerate(names):
        column = rows[:, samples.channel_count + index, None]
        if compute_rms(column) < MIN_EXCITATION:
            raise DataError(
                f"The control {name} has one value in all the data, so its effect cannot be "
                "identified. Record trajectories in which it varies, or remove it from `controls`."
            )
        others = rows[:, : samples.channel_count + index]
        if _compute_residual_rms(others, column).max() < _get_noise_floor(error):
            raise DataError(
                f"The control {name} is a linear function of "
                f"{format_list(['the states', *names[:index]])} up to noise, as under feedback "
                "without excitation or for a static plant, so its own effect cannot be identified. "
                "Add an independent, faster signal to it, or remove it from `controls`."
            )


def has_feedback(samples: ControlledSamples) -> bool:
    """Whether disturbances of the outputs drive a control, by Granger's test."""
    buffer, count = samples.buffer, samples.channel_count
    lags = min(CONTROL_LAGS, max(1, int(buffer.future_counts.max()) // 4))
    windows = _gather_windows(samples, lags)
    targets, controls = windows[:, -1, count:], windows[:, :-1, count:].flatten(1)
    outputs = windows[:, -1 - OUTPUT_LAGS : -1, :count].flatten(1)
    both = torch.cat([controls, outputs], dim=1)
    if (freedom := len(both) - both.shape[1] - 1) < 1:
        return False
    before, after = (_compute_residual_rms(x, targets).square() for x in (controls, both))
    ratios = ((before - after) / outputs.shape[1] / (after / freedom)).numpy(force=True)
    is_large = (before - after > MIN_FEEDBACK_FRACTION).numpy(force=True)
    return bool((is_large & (fdtrc(outputs.shape[1], freedom, ratios) < FEEDBACK_LEVEL)).any())


def warn_if_poorly_excited(samples: ControlledSamples, layout: Layout, error: float) -> None:
    """Warn if time-varying controls are too simple to determine the response to others."""
    if not samples.is_control_changing.any():
        return
    count, lags = samples.channel_count, min(layout.delays, MAX_TESTED_DELAYS) + 1
    windows = _gather_windows(samples, lags)
    controls, steady = windows[..., count:].flatten(1), windows[:, -2:, count:].flatten(1)
    # A control that is constant in each trajectory has equal rows, and needs no others.
    is_varying = (windows[:, 1:, count:] != windows[:, :-1, count:]).flatten(0, 1).any(dim=0)
    values = (
        torch.linalg.svdvals(_standardize_columns(controls[:, is_varying.repeat(lags + 1)]))
        / len(controls) ** 0.5
    )
    if len(samples.folds[samples.is_control_changing].unique()) == 1:
        cause = "change in only one part of the data, where the model cannot be validated"
    elif _compute_residual_rms(steady, windows[:, -2, :count]).max() < _get_noise_floor(error):
        cause = "show only the steady response at one frequency"
    elif layout.delays and (values < MIN_EXCITATION**1.5).any():
        cause = "have too few frequencies for a model with delays"
    else:
        return
    emit_warning(
        f"The controls {cause}, so forecasts under other kinds of input may be wrong. Record the "
        "response to random steps or to a multisine.",
        AccuracyWarning,
    )


def _get_noise_floor(error: float) -> float:
    return min(max(MIN_ERROR_RATIO * error, MIN_EXCITATION), WEAK_EXCITATION)


def _gather_windows(samples: ControlledSamples, lags: int) -> Tensor:
    """Return evenly spaced, standardized (window, lags + 1, column) windows."""
    buffer = samples.buffer
    indices = (buffer.past_counts >= lags).nonzero()[:, 0]
    windows = buffer.gather_windows(indices[:: 1 + len(indices) // MAX_ROWS], before=lags)
    return (windows - buffer.values.mean(dim=0)) / compute_std(buffer.values)


def _standardize_columns(rows: Tensor) -> Tensor:
    return (rows - rows.mean(dim=0)) / compute_std(rows)


def _compute_residual_rms(regressors: Tensor, targets: Tensor) -> Tensor:
    """Return the (target,) RMS residuals of an affine regression."""
    basis = factorize_least_squares(regressors - regressors.mean(dim=0)).orthonormal_rows
    centered = targets - targets.mean(dim=0)
    return (centered - basis @ (basis.T @ centered)).square().mean(dim=0).sqrt()
