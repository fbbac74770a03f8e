"""The test for process noise, which precedes model selection.

A small model is fitted with instruments, so that measurement noise does not bias it. Its residuals
are process noise if

- they are rough in time, which a deterministic flow is not;
- measurement noise, which anticorrelates consecutive residuals, explains only part of them;
- older samples do not predict them, as they do for a hidden state or a model's error; and
- they accumulate, so that forecast errors grow with the horizon, and more slowly than in chaos.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.differences import is_above_noise_bound
from deepkoop.estimation.instruments import compute_whitening, fit_instrumented_flow_map
from deepkoop.estimation.vamp import build_gaussians
from deepkoop.models.residuals import MIN_Z_SCORE, ResidualVariances
from deepkoop.numerics.tensors import RowFunction

# The limits of the test's windows, and of the values that they hold.
MIN_WINDOWS, MAX_WINDOWS, MAX_VALUES = 150, 3_000, 4_000_000
# The size of its model.
MAX_DIMENSION, MAX_CENTERS, WINDOWS_PER_CENTER = 12, 40, 30
# Oversampled data are strided, since measurement noise would dominate a single step.
STRIDES_PER_TIME_SCALE, MIN_STRIDE_CORRELATION = 8, 0.4
# The samples before the current one that must not predict its residual, and the horizon's limits.
MAX_PAST_COUNT, MIN_HORIZON, MAX_HORIZON = 4, 4, 16
# In standard deviations. Data that are smooth to a tenth of this are deterministic.
NEGLIGIBLE_NOISE = 0.01
# The fraction of the residuals' variance that older samples may explain beyond chance, by linear
# regression and by their nearest neighbor.
MAX_LINEAR_FRACTION, MAX_NEIGHBOR_FRACTION = 0.01, 0.02
# Their median magnitude over their RMS: 0.67 if normal, and near 0 for rare events, which
# must then cause this fraction of the motion.
MIN_MEDIAN_RATIO, MIN_JUMP_MOTION = 0.25, 0.4
# Process noise must be this fraction of the residuals' variance. With the second, they are pure.
MIN_DYNAMIC_FRACTION, MIN_PURE_FRACTION = 0.2, 0.8
# In standard deviations. Weaker fluctuations only perturb a deterministic orbit, and correlated
# measurement noise causes the same. The second limit holds where they are a typical motion.
MIN_AMPLITUDE, MIN_TYPICAL_AMPLITUDE, MIN_TYPICAL_MOTION = 0.2, 0.07, 0.3
# Process noise adds to the error's variance at each stride, whereas chaos multiplies it.
MAX_AMPLIFICATION = 1.5
# The ratio of consecutive increases of the mean squared displacement: 3 for a smooth signal, 1 for
# a random walk, and less for a relaxation.
DIFFUSIVE_RATIOS = (0.3, 1.2)
# After this many time scales, process noise has raised an oscillation's error by this factor.
LATE_TIME_SCALES, MIN_LATE_GROWTH = 16, 1.6
# White noise around a steady state gives one half of the motion, and no growth.
MIN_DOMINANT_MOTION, MIN_DOMINANT_AMPLITUDE, MIN_GROWTH, MIN_PURE_GROWTH = 0.6, 0.3, 1.4, 1.15


@dataclass(frozen=True)
class ProcessNoiseEvidence:
    """How much the residuals of a Markov model accumulate over the data's time scale.

    Attributes:
        amplitude: The RMS forecast error that they cause, in standard deviations.
        motion_fraction: Its square, as a fraction of the state's mean squared displacement. In
            equilibrium this exceeds one half, and on a transient or an oscillation it is small.
        growth: The ratio of the squared forecast errors after the time scale and after one stride.
        is_pure: Whether the residuals hold little measurement noise, and no error of the model.
        variance: That of the process noise in one stride, summed over the standardized channels.
        stride: The steps between the samples that were tested.
        delays: The number of previous samples that the Markov model's state needed.
        is_diffusive: Whether the displacements also grow as in a diffusion, where that was tested.
    """

    amplitude: float
    motion_fraction: float
    growth: float
    is_pure: bool
    variance: float
    stride: int = 1
    delays: int = 0
    is_diffusive: bool = False

    @property
    def is_strong(self) -> bool:
        """Whether the noise shapes the trajectories, rather than only perturbing them."""
        if self.motion_fraction > MIN_TYPICAL_MOTION:
            return self.amplitude > MIN_TYPICAL_AMPLITUDE
        return self.is_pure and self.amplitude > MIN_AMPLITUDE

    @property
    def is_dominant(self) -> bool:
        """Whether most of the motion is random, which no measurement noise explains."""
        is_large = self.amplitude > MIN_DOMINANT_AMPLITUDE and self.growth > MIN_GROWTH
        return is_large and self.motion_fraction > MIN_DOMINANT_MOTION

    @property
    def is_conclusive(self) -> bool:
        """Whether no deterministic model needs to be tried."""
        is_clear = self.is_diffusive or (self.is_pure and self.growth > MIN_PURE_GROWTH)
        return self.is_dominant or (self.is_strong and is_clear)


def detect_process_noise(folds: TrajectoryKFold, projection: Tensor) -> ProcessNoiseEvidence | None:
    """Apply this module's tests, and return None if one fails.

    Args:
        folds: The data.
        projection: (channel, direction) standardizes the channels, and reduces very many.
    """
    bound = projection.new_tensor(NEGLIGIBLE_NOISE)
    if is_above_noise_bound(bound, folds, lambda samples: samples @ projection):
        return None
    max_stride = len(folds.informative_indices) // (3 * MIN_WINDOWS)
    stride = max(1, min(folds.time_scale // STRIDES_PER_TIME_SCALE, max_stride))
    # The time scale is arbitrary if the data decorrelate within a step, and no stride may do that.
    while stride > 1 and _compute_persistence(folds.buffer, stride) < MIN_STRIDE_CORRELATION:
        stride //= 2
    evidence = _test_stride(folds, projection, stride)
    if evidence is None or not evidence.is_strong:
        return evidence
    if evidence.motion_fraction <= MIN_TYPICAL_MOTION:
        # Colored noise on an oscillation causes the same errors, but they stop growing.
        is_growing = _compute_late_error(folds, projection) > MIN_LATE_GROWTH * evidence.amplitude
        return evidence if is_growing else None
    if not evidence.is_conclusive:
        evidence = replace(evidence, is_diffusive=_is_diffusive(folds, projection))
    if not evidence.is_conclusive and stride > 1:
        # Fast coordinates decorrelate within a stride, which leaves the kind of their noise open.
        finer = _test_stride(folds, projection, max(1, stride // STRIDES_PER_TIME_SCALE))
        evidence = replace(evidence, is_pure=bool(finer and finer.is_pure))
    return evidence


def _is_diffusive(folds: TrajectoryKFold, projection: Tensor) -> bool:
    """Whether the mean squared displacement grows at most linearly, within the time scale.

    That of a smooth signal grows quadratically, and white noise only adds a constant.
    """
    buffer, lag = folds.buffer, 1 + max(1, folds.time_scale // 4)
    indices = folds.informative_indices[buffer.future_counts[folds.informative_indices] >= 2 * lag]
    indices = indices[:: 1 + len(indices) * len(buffer.names) // MAX_VALUES]
    first, second, third = (
        ((buffer.values[indices + k] - buffer.values[indices]) @ projection).square().sum(dim=1)
        for k in (1, lag, 2 * lag - 1)
    )
    low, high = DIFFUSIVE_RATIOS
    return low < float((third - second).mean() / (second - first).mean()) < high


def _compute_late_error(folds: TrajectoryKFold, projection: Tensor) -> float:
    """Return the RMS error of a linear forecast over many time scales, in standard deviations."""
    buffer = folds.buffer
    lag = max(1, min(LATE_TIME_SCALES * folds.time_scale, int(buffer.future_counts.median())))
    indices = (buffer.future_counts >= lag).nonzero()[:, 0]
    indices = indices[:: 1 + len(indices) // MAX_WINDOWS]
    first, second = (buffer.values[indices + k] @ projection for k in (0, lag))
    errors = _compute_unexplained_variances(first - first.mean(dim=0), second - second.mean(dim=0))
    return float(errors.mean().sqrt())


def _test_stride(
    folds: TrajectoryKFold, projection: Tensor, stride: int
) -> ProcessNoiseEvidence | None:
    if (sampled := _sample_windows(folds, stride)) is None:
        return None
    samples, horizon = sampled
    channels = samples @ projection
    windows = channels = channels - channels[:, -3].mean(dim=0)
    if channels.shape[2] > MAX_DIMENSION:
        components = torch.linalg.eigh(channels[:, -3].T @ channels[:, -3]).eigenvectors
        windows = channels @ components[:, -MAX_DIMENSION:]
    evidence = _test_windows(windows, channels[:, -1], horizon, windows.shape[2])
    if evidence is None and 2 * windows.shape[2] <= MAX_DIMENSION and windows.shape[1] > 5:
        # The noise may drive a hidden state, such as a velocity, which the previous sample gives.
        stacked = torch.cat([windows[:, 1:], windows[:, :-1]], dim=2)
        evidence = _test_windows(stacked, channels[:, -1], horizon, windows.shape[2])
        evidence = replace(evidence, delays=stride) if evidence and evidence.is_dominant else None
    return evidence and replace(evidence, stride=stride)


def _test_windows(
    windows: Tensor, final_channels: Tensor, horizon: int, column_count: int
) -> ProcessNoiseEvidence | None:
    """Test (window, time, state) windows, whose first ``column_count`` states are undelayed."""
    count, points, triples = len(windows), windows[:, -3], windows[:, -4:-1]
    current, following, last = windows[:, -3:, :column_count].unbind(dim=1)
    center_count = min(MAX_CENTERS, count // WINDOWS_PER_CENTER)
    dictionary = build_gaussians(points, center_count, points.new_ones(points.shape[1]))
    targets = [following, last, final_channels]
    errors = _compute_unexplained_variances(dictionary(points), torch.cat(targets, dim=1))
    near, far, channel_errors = errors.split([target.shape[1] for target in targets])
    if not (growth := float(far.sum() / near.sum())) > 1 + 2 * MIN_Z_SCORE / count**0.5:
        return None
    motion = (last - current).square().mean(dim=0).sum()
    is_delayed = column_count < points.shape[1]
    if is_delayed and far.sum() < MIN_DOMINANT_MOTION * motion:
        return None
    flow_map = fit_instrumented_flow_map(dictionary, triples)
    variances = ResidualVariances.from_triples(flow_map, triples, lambda x: x[:, :column_count])
    residuals = following - flow_map(points)[:, :column_count]
    if not is_process_noise(variances) or not _is_innovation(residuals, windows[:, :-3], flow_map):
        return None
    # Chaos amplifies measurement noise too, so the error is limited to the sum of the increments.
    variance = (far - 2 * variances.measurement).minimum(horizon * variances.dynamic).clamp(min=0)
    if is_delayed:
        variance = far
    # A minority of random channels does not make the others' dynamics stochastic.
    majority = channel_errors.quantile(0.5, interpolation="higher")
    amplitude = float((variance.sum() / len(channel_errors)).minimum(majority).sqrt())
    if not is_delayed:  # At most half of the displacement is discounted as measurement noise.
        motion = motion - (2 * variances.measurement.sum()).minimum(motion / 2)
    fraction = float(variance.sum() / motion)
    is_amplified = max(growth / horizon, variances.amplification) > MAX_AMPLIFICATION
    if is_amplified and fraction < MIN_TYPICAL_MOTION:
        return None
    # Impacts and quantization give rare, large residuals. So do jumps, but those move the state.
    medians, norm = residuals.abs().median(dim=0).values, variances.total.sum().sqrt()
    is_sparse = medians.norm() < MIN_MEDIAN_RATIO * norm
    if is_sparse and (fraction < MIN_JUMP_MOTION or amplitude < MIN_AMPLITUDE):
        return None
    is_pure = bool(variances.dynamic.sum() > MIN_PURE_FRACTION * variances.total.sum())
    if fraction < MIN_TYPICAL_MOTION:  # Then measurement noise must be excluded, not only unseen.
        is_pure &= bool(
            variances.dynamic_error.norm() < (1 - MIN_PURE_FRACTION) * variances.total.sum()
        )
    is_pure = is_pure and not _is_shared_by_neighbors(residuals, points)
    dynamic = float(variances.dynamic.sum())
    return ProcessNoiseEvidence(amplitude, fraction, growth, is_pure, dynamic)


def is_process_noise(variances: ResidualVariances) -> bool:
    """Whether measurement noise leaves a significant part of standardized residuals unexplained."""
    total, dynamic = variances.total.sum(), variances.dynamic.sum()
    is_significant = dynamic > MIN_Z_SCORE * variances.dynamic_error.norm()
    return bool(is_significant and dynamic > MIN_DYNAMIC_FRACTION * total)


def _sample_windows(folds: TrajectoryKFold, stride: int) -> tuple[Tensor, int] | None:
    """Return (window, time, channel) samples and the horizon in strides; None if too few exist.

    A window holds past samples, the current and the next one, and the one at the horizon.
    """
    buffer, indices = folds.buffer, folds.informative_indices
    available = int(buffer.future_counts[indices].double().quantile(0.75)) // stride
    past_count = min(MAX_PAST_COUNT, available // 2)
    horizon = min(max(folds.time_scale // stride, MIN_HORIZON), MAX_HORIZON, available - past_count)
    # Thinning selects samples by their noise too, so a window starts at the selected one.
    indices = indices[buffer.future_counts[indices] >= (past_count + horizon) * stride]
    indices = indices[buffer.past_counts[indices] % stride == 0]
    if past_count < 2 or len(indices) < MIN_WINDOWS:
        return None
    offsets = stride * torch.tensor([*range(past_count + 2), past_count + horizon])
    capacity = max(MIN_WINDOWS, MAX_VALUES // (len(offsets) * len(buffer.names)))
    count = min(len(indices), MAX_WINDOWS, capacity)
    starts = indices[torch.arange(count) * len(indices) // count]
    return buffer.values[starts[:, None] + offsets], horizon


def _compute_persistence(buffer: SampleBuffer, lag: int) -> float:
    """Return the largest autocorrelation of any channel at ``lag``."""
    indices = (buffer.future_counts >= lag).nonzero()[:, 0]
    indices = indices[:: 1 + len(indices) // MAX_WINDOWS]
    first, second = (x - x.mean(dim=0) for x in (buffer.values[indices + k] for k in (0, lag)))
    return float(torch.cosine_similarity(first, second, dim=0, eps=0.0).nan_to_num().max())


def _is_innovation(residuals: Tensor, history: Tensor, flow_map: RowFunction) -> bool:
    """Whether (row, state) residuals are unpredictable from the (row, time, state) history."""
    count, variances = len(residuals), residuals.square().mean(dim=0)
    regressors = torch.cat([history, flow_map(history)], dim=1).flatten(1)
    unexplained = _compute_unexplained_variances(regressors, residuals).sum() / variances.sum()
    standard_error = (2 * regressors.shape[1]) ** 0.5 / count
    if 1 - unexplained > MAX_LINEAR_FRACTION + MIN_Z_SCORE * standard_error:
        return False
    return not _is_shared_by_neighbors(residuals, history[:, -2:].flatten(1))


def _is_shared_by_neighbors(residuals: Tensor, points: Tensor) -> bool:
    """Whether (row, state) residuals are correlated with those at the nearest other point."""
    values = points.numpy(force=True)
    # Approximate neighbors suffice, and are several times faster to find in many dimensions.
    indices = KDTree(values).query(values, k=2, eps=1.0)[1]
    # Among equal points, as counts give, a point need not be its own first neighbor.
    neighbors = np.where(indices[:, 1] == np.arange(len(values)), indices[:, 0], indices[:, 1])
    products = (residuals * residuals[neighbors]).sum(dim=1) / residuals.square().mean(dim=0).sum()
    # Neighbors are often mutual, which doubles the variance of the mean.
    standard_error: float = float(products.std()) * (2 / len(values)) ** 0.5
    return float(products.mean()) > MAX_NEIGHBOR_FRACTION + MIN_Z_SCORE * standard_error


def _compute_unexplained_variances(regressors: Tensor, targets: Tensor) -> Tensor:
    """Return each target's unbiased residual variance in a linear regression."""
    basis = regressors @ compute_whitening(regressors.T @ regressors)
    residuals = targets - basis @ (basis.T @ targets)
    return residuals.square().sum(dim=0) / max(1, len(basis) - basis.shape[1])
