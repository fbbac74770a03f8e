"""Forecast intervals and samples of a model with controls, from its validation errors."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.angles import wrap_differences
from deepkoop.data.trajectories import Trajectories, check_compatible, check_trajectories
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    DeepKoopError,
    emit_warning,
)
from deepkoop.numerics.tensors import as_tensor, check_result_size, compute_rms
from deepkoop.validation import check_integer, check_positive

if TYPE_CHECKING:
    from deepkoop.models.model import KoopmanModel

# The windows that ``measure_errors`` forecasts: their number, their steps, and all their values.
MAX_WINDOWS, MAX_STEPS, MAX_VALUES = 300, 200, 2_000_000
# Steps are pooled over a range that grows by this fraction, divided by the number of windows.
POOLING_WINDOWS = 20
# Errors are still growing if the last quarter's exceed the second quarter's by this factor.
MAX_FINAL_GROWTH = 1.25


def measure_errors(model: "KoopmanModel", data: Trajectories) -> Tensor:
    """Return the (window, step, channel) errors of a model's free runs in ``data``."""
    check_trajectories(data, allow_controls=True)
    check_compatible(data, model.names, model.dt, model.control_names)
    history = model.delays + 1
    if not len(lengths := data.lengths[data.lengths > history]):
        raise DataError(
            f"`data` must have a trajectory of at least {history + 1} samples; the longest has "
            f"{data.lengths.max()}."
        )
    length = min(int(np.median(lengths)), history + MAX_STEPS)
    offsets = np.concatenate([[0], np.maximum(data.lengths - length + 1, 0).cumsum()])
    count = min(offsets[-1], MAX_WINDOWS, 1 + MAX_VALUES // (length * data.dimension))
    positions = np.linspace(0, offsets[-1] - 1, count).round().astype(int)
    indices = offsets.searchsorted(positions, side="right") - 1
    starts = list(zip(indices, positions - offsets[indices], strict=True))
    windows, controls = (
        as_tensor(np.stack([arrays[index][start : start + length] for index, start in starts]))
        for arrays in (data.runs, data.controls)
    )
    forecasts = model.predict(windows[:, :history], length - history, controls=controls)
    errors = (forecasts.flatten(2)[:, 1:] - windows[:, history:]).numpy(force=True)
    return as_tensor(wrap_differences(errors, model.embedding.angles)).nan_to_num(
        math.inf, math.inf, -math.inf
    )


def compute_widths(errors: Tensor | None, steps: int, level: float) -> Tensor:
    """Return the (steps + 1, channel) quantiles of the errors' magnitudes, zero at step 0.

    NaN marks the steps that a window lacks. Neighboring steps are pooled, the more widely the
    fewer windows are complete.
    """
    if check_positive("level", level) >= 1:
        raise ArgumentError(f"`level` must be a probability below 1; got {level}.")
    count, horizon = _get_complete_paths(errors, steps).shape[:2]
    assert errors is not None
    widths, ratio = [errors.new_zeros(errors.shape[2])], (1 + POOLING_WINDOWS / count) ** 0.5
    for step in range(1, min(steps, horizon) + 1):
        pooled = errors[:, math.ceil(step / ratio) - 1 : int(step * ratio)].flatten(0, 1)
        pooled, window_count = (
            pooled[~pooled[:, 0].isnan()].abs(),
            int((~errors[:, step - 1, 0].isnan()).sum()),
        )
        # The split-conformal rank, since the steps of one window are not independent.
        rank = math.ceil(min(1.0, level * (1 + 1 / window_count)) * len(pooled))
        widths.append(pooled.kthvalue(rank, dim=0).values)
    return torch.stack(widths)[torch.arange(steps + 1).clamp(max=horizon)]


def add_errors(forecasts: Tensor, errors: Tensor | None, sample_count: int, seed: int) -> Tensor:
    """Map (start, steps + 1, *shape) to (start, sample, steps + 1, *shape), with random errors."""
    shape = len(forecasts), check_integer("sample_count", sample_count)
    check_result_size(forecasts.numel() * shape[1], "These samples", copies=3)
    generator = np.random.default_rng(check_integer("seed", seed, minimum=0))
    errors = _get_complete_paths(errors, steps := forecasts.shape[1] - 1).to(forecasts)
    horizon, times = errors.shape[1], torch.arange(steps)
    # Past the horizon, a path moves back and forth over its second half.
    half = max(1, horizon // 2)
    reflected = (horizon - 1 - half + ((times - horizon + 1) % (2 * half) - half).abs()).clamp(
        min=0
    )
    paths = errors[:, times.where(times < horizon, reflected)]
    paths = torch.nn.functional.pad(torch.cat([paths, -paths]), (0, 0, 1, 0))
    draws = paths[torch.as_tensor(generator.integers(len(paths), size=shape))]
    return forecasts[:, None] + draws.reshape(*shape, *forecasts.shape[1:])


def _get_complete_paths(errors: Tensor | None, steps: int) -> Tensor:
    if errors is None:
        raise DeepKoopError(
            "This model has no validation errors. Call calibrate_intervals(data) with other "
            "trajectories of the system."
        )
    errors, horizon = errors[~errors[:, -1, 0].isnan()], errors.shape[1]
    early, late = errors[:, horizon // 4 : 1 + horizon // 2], errors[:, 3 * horizon // 4 :]
    if steps > horizon and compute_rms(late) > MAX_FINAL_GROWTH * compute_rms(early):
        emit_warning(
            f"The validation errors cover {horizon} steps and still grow there, so the spread over "
            f"`steps`={steps} is too small. Call calibrate_intervals with longer trajectories.",
            AccuracyWarning,
        )
    return errors
