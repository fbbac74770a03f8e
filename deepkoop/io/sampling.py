"""From timestamps to uniformly sampled trajectories: order, restarts, gaps, jitter, resampling."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import percentile_filter

from deepkoop.exceptions import DataError, DataWarning, emit_warning, format_list
from deepkoop.io.controls import average_controls
from deepkoop.numerics.tensors import Array

# A step this many times the median is nearer to two steps than to one: a sample is missing.
GAP_RATIO = 1.5
# The error of a step as a fraction of dt, at worst and as an RMS. A step is the difference of two
# timestamps, each with up to 5% RMS jitter. More would bias a fitted eigenvalue.
MAX_STEP_ERROR = 1 / 3
MAX_RMS_STEP_ERROR = 0.05 * 2**0.5
# Jitter averages out over this many steps, so a mean step that is off by MAX_DRIFT is another rate.
DRIFT_STEP_COUNT = 100
MAX_DRIFT = 0.01
# Short gaps or repeated times in a larger fraction of the steps are systematic.
MAX_ANOMALY_FRACTION = 0.15
# This many consecutive gaps are a segment at another sampling rate.
RATE_CHANGE_GAP_COUNT = 8
# Resampling does not interpolate across a gap this many times longer than the neighboring steps.
MAX_GAP_RATIO = 3
NEIGHBOR_STEP_COUNT = 11
# A spline oscillates between noisy samples closer than this fraction of the neighboring steps.
MIN_STEP_RATIO = 0.2
# Resampling to more than this many times the samples indicates a wrong time unit.
MAX_UPSAMPLING = 100


@dataclass(frozen=True)
class Samples:
    """Concatenated trajectories.

    Attributes:
        values: (sample, state), with NaN for missing values.
        is_first: (sample,) whether each sample begins a trajectory.
        times: (sample,) the timestamps; NaN if there are none.
        rows: (sample,) a table row of the same trajectory; None for the sample's own index.
    """

    values: Array
    is_first: Array
    times: Array
    rows: Array | None = None

    def select(self, selection: Array) -> "Samples":
        """Return the samples of a mask, or of indices that keep each trajectory contiguous."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        is_first = np.diff(self.is_first.cumsum()[indices], prepend=-1) != 0
        return Samples(self.values[indices], is_first, self.times[indices], self.get_rows(indices))

    def split_at(self, is_boundary: Array) -> "Samples":
        """Begin a new trajectory at each of the (sample - 1,) steps in ``is_boundary``."""
        return replace(self, is_first=self.is_first | np.r_[False, is_boundary])

    def get_rows(self, indices: Array) -> Array:
        """Return the table rows of the samples with these indices."""
        return indices if self.rows is None else self.rows[indices]

    def get_spans(self) -> list[tuple[int, int]]:
        """Return the index range of each trajectory."""
        return list(pairwise([*np.flatnonzero(self.is_first).tolist(), len(self.is_first)]))


def restore_rounded_times(samples: Samples) -> Samples:
    """Replace times that were printed with few significant digits by the uniform grid they fit."""
    probe = samples.times[:: len(samples.times) // 100 + 1].tolist()
    digits = next((n for n in range(3, 9) if all(float(f"{t:.{n}g}") == t for t in probe)), 0)
    steps = np.diff(samples.times)
    if not digits or np.allclose(steps[steps >= 0], steps[:1], MAX_DRIFT, 0):
        return samples
    step, _, residuals = _fit_grid(samples.split_at(steps < 0))
    resolution = 10 ** (np.floor(np.log10(np.abs(samples.times))) - digits + 1)
    # Only times that resolve the step tell rounding from regularly missing samples.
    is_coarse = resolution.max() > step / 10 and np.count_nonzero(resolution < step / 10) >= 10
    if is_coarse and (np.abs(residuals) <= 0.6 * resolution + 0.05 * step).all():
        return replace(samples, times=samples.times - residuals)
    return samples


def order_samples(samples: Samples, *, has_labels: bool) -> Samples:
    """Sort rows that are out of order, or begin a new trajectory wherever the time restarts."""
    steps, is_inner = np.diff(samples.times), ~samples.is_first[1:]
    is_backward = is_inner & (steps <= 0)
    if not is_backward.any():
        return samples
    forward = steps[is_inner & (steps > 0)]
    ordered = samples.select(np.lexsort((samples.times, samples.is_first.cumsum())))
    spacing = np.diff(ordered.times)[is_inner]
    median = np.median(forward) if len(forward) else 0.0
    is_regular = (np.abs(forward - median) <= 0.25 * median).sum() >= 0.75 * len(forward)
    # Jittered trajectories never share a timestamp, but sorting them gives very short steps.
    is_overlap = len(forward) > 2 * is_backward.sum() and spacing.min() < median / GAP_RATIO
    if spacing.min() > 0 and (has_labels or not (is_regular and is_overlap)):
        if not has_labels:
            message = "Sorted rows that were out of order. For separate trajectories, pass run=."
            emit_warning(message, DataWarning)
        return ordered
    is_repeat = is_backward & (steps == 0)
    restarted = samples.split_at(is_backward)
    has_one_origin = np.ptp(samples.times[restarted.is_first]) <= 1e-3 * median
    is_systematic = is_repeat.sum() > max(1, MAX_ANOMALY_FRACTION * is_inner.sum())
    if is_systematic or not (is_regular or has_one_origin):
        raise DataError(
            f"The time {ordered.times[1:][is_inner][spacing.argmin()]:.10g} occurs more than once, "
            "and not in consecutive trajectories. Pass the column of trajectory labels as run=; "
            "if the timestamps are too coarse, pass time=False and dt=."
        )
    _warn_at_times("Split the trajectories at repeated", samples.times[1:][is_repeat])
    return restarted


def split_at_gaps(samples: Samples, dt: float | None) -> tuple[Samples, float]:
    """Return trajectories without gaps, and their step, which must agree with ``dt`` if given."""
    steps, is_inner = np.diff(samples.times), ~samples.is_first[1:]
    median = _compute_median_step(steps[is_inner])
    is_gap = is_inner & (steps > GAP_RATIO * median)
    split = samples.split_at(is_gap)
    step, uncertainty, _ = _fit_grid(split)
    # Timestamps that are rounded too coarsely, or sampled at two rates, look like many short gaps.
    gaps = np.flatnonzero(is_gap)
    short_count = np.count_nonzero(steps[gaps] < (GAP_RATIO + 1) * median)
    has_frequent_gaps = short_count > max(3, MAX_ANOMALY_FRACTION * is_inner.sum())
    lag = RATE_CHANGE_GAP_COUNT - 1
    has_rate_change = (gaps[lag:] - gaps[:-lag] == lag).any()
    is_irregular = (has_frequent_gaps or has_rate_change) and dt is None
    if is_irregular or not _is_uniform(split, step):
        worst = np.argmax(np.where(is_inner, np.abs(steps - median), -1))
        raise DataError(
            f"The time steps are uneven, from {steps[is_inner].min():.4g} to "
            f"{steps[is_inner].max():.4g} (see time {samples.times[worst]:.10g}). Pass "
            f"resample={median:.3g} to interpolate at that step; if only the timestamps are "
            "inaccurate, pass time=False and dt=."
        )
    if dt is not None and abs(dt - step) > max(uncertainty, MAX_DRIFT * step):
        raise DataError(
            f"`dt` is {dt:.6g}, but the time column steps by {step:.6g}. Omit `dt`, or pass "
            "time=False to override the column. To change the step, pass stride= or resample=."
        )
    _warn_at_times("Split the trajectories at gaps after", samples.times[gaps])
    return split, dt or _round_within(step, uncertainty)


def resample_uniformly(
    samples: Samples, step: float | None, state_count: int
) -> tuple[Samples, float]:
    """Interpolate each trajectory with a cubic spline at ``step``, by default the median step.

    The columns after ``state_count`` are controls, which are averaged over each step.
    """
    median = _compute_median_step(np.diff(samples.times)[~samples.is_first[1:]])
    step = step or float(f"{median:.3g}")
    is_complete = np.asarray(np.isfinite(samples.values).all(axis=1))
    if not is_complete.any():
        return samples, step
    _warn_at_times("Resampled without the incomplete rows at", samples.times[~is_complete])
    samples = samples if is_complete.all() else samples.select(is_complete)
    steps = np.where(samples.is_first[1:], 0, np.diff(samples.times))
    local_steps = percentile_filter(steps, 75, size=NEIGHBOR_STEP_COUNT, mode="mirror")
    is_gap = steps > MAX_GAP_RATIO * np.maximum(local_steps, max(step, median))
    if not steps[~is_gap].sum() / step <= MAX_UPSAMPLING * len(samples.times):
        raise DataError(
            f"resample={step:g} is far finer than the data, whose step is about {median:.3g}. Pass "
            "it in the time column's unit, which is seconds for dates."
        )
    _warn_at_times("Split the trajectories at gaps after", samples.times[:-1][is_gap])
    samples = samples.split_at(is_gap)
    samples = samples.select(samples.is_first | np.r_[True, steps >= MIN_STEP_RATIO * local_steps])
    trajectories, grids = [], []
    for first, end in samples.get_spans():
        times, values = samples.times[first:end] - samples.times[first], samples.values[first:end]
        grids.append(step * np.arange(int(np.round(times[-1] / step, 6)) + 1))
        try:
            trajectories.append(CubicSpline(times, values)(grids[-1]) if len(times) > 1 else values)
        except ValueError as error:
            raise DataError(f"Cannot resample: {error} Check for extreme values.") from error
        if values.shape[1] > state_count and len(times) > 1:
            controls = average_controls(values[:, state_count:], times, grids[-1])
            trajectories[-1][:, state_count:] = controls
    elapsed = np.concatenate(grids)
    rows = samples.get_rows(np.flatnonzero(samples.is_first)).repeat(list(map(len, grids)))
    return Samples(np.concatenate(trajectories), elapsed == 0, elapsed, rows), step


def _compute_median_step(steps: Array) -> float:
    """Return the lower median of the steps within trajectories."""
    if not len(steps):
        raise DataError("No trajectory has two samples. Check run=, time=, axes= and window=.")
    return float(np.quantile(steps, 0.5, method="lower"))


def _fit_grid(samples: Samples) -> tuple[float, float, Array]:
    """Return the least-squares step of all trajectories, its uncertainty, and the residuals."""
    firsts = np.flatnonzero(samples.is_first)
    lengths = np.diff(firsts, append=len(samples.times))
    counts = np.arange(len(samples.times)) - (firsts + (lengths - 1) / 2).repeat(lengths)
    elapsed = samples.times - samples.times[firsts].repeat(lengths)
    elapsed -= (np.add.reduceat(elapsed, firsts) / lengths).repeat(lengths)
    leverage = np.sum(counts**2)
    step = np.sum(counts * elapsed) / leverage
    elapsed -= step * counts
    scatter = 3 * np.std(elapsed) / np.sqrt(leverage)
    rounding = 4 * np.spacing(np.abs(samples.times).max()) / (lengths.max() - 1)
    return float(step), float(scatter + rounding + 4 * np.spacing(step)), elapsed


def _is_uniform(samples: Samples, step: float) -> bool:
    """Return whether the steps are within the limits on jitter, rounding and drift."""
    is_inner = ~samples.is_first[1:]
    errors = np.diff(samples.times)[is_inner] / step - 1
    if (max_error := np.abs(errors).max()) <= MAX_DRIFT:
        return True
    # Rounding leaves two lengths of step, which differ by one unit in the last decimal.
    unit = np.ptp(errors) * step
    is_rounded = 0 < unit <= step / 3 and abs(np.log10(unit) - np.round(np.log10(unit))) < 1e-3
    is_new = np.diff(samples.is_first.cumsum()[1:][is_inner], prepend=-1) != 0
    blocks = (is_new | (np.arange(len(errors)) % DRIFT_STEP_COUNT == 0)).cumsum()
    drift = np.abs(np.bincount(blocks, errors)) - MAX_DRIFT * np.bincount(blocks)
    is_bounded = max(max_error, drift.max()) <= MAX_STEP_ERROR
    return bool(is_bounded and (is_rounded or errors.std() <= MAX_RMS_STEP_ERROR))


def _round_within(value: float, tolerance: float) -> float:
    """Return the shortest decimal within ``tolerance`` of ``value``."""
    roundings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next((rounded for rounded in roundings if abs(rounded - value) <= tolerance), value)


def _warn_at_times(message: str, times: Array) -> None:
    """Warn with ``message`` and the first of ``times``, if there are any."""
    if len(times):
        listing = format_list([f"{time:.10g}" for time in times], 5)
        emit_warning(f"{message} time {listing}.", DataWarning)
