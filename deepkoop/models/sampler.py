"""Sampling a model's forecasts, and calibrating their spread on validation data.

Samples combine the error of the measured initial condition, process noise, the jackknife
uncertainty of the flow map and the noise of later measurements. Their deviations from the median
are then scaled, at each step, until they cover the validation windows (conformal prediction).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepkoop.data.angles import wrap_differences
from deepkoop.models.error_model import ErrorModel, add_normal_noise
from deepkoop.models.expansion import FlowMap
from deepkoop.models.residuals import MIN_Z_SCORE
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import RowFunction, apply_blockwise, as_tensor, compute_std

if TYPE_CHECKING:
    from deepkoop.models.model import KoopmanModel

CALIBRATION_SAMPLE_COUNT = 79
# Initial conditions are grouped by speed, since errors on transients differ from those at rest.
STRATUM_COUNT = 3
# The validation windows resolve no higher level, so wider intervals rely on the simulated tails.
MAX_CALIBRATED_LEVEL = 0.95
# The states that are simulated at once, and the values of their samples.
BLOCK_ROWS, BLOCK_VALUES = 6_000, 8_000_000
# Samples of a bounded system stay within this fraction of the data's range beyond its bounds.
BOUNDS_MARGIN = 0.5
# In standard deviations: the narrowest interval, and a spread that has reached the data's own.
MIN_WIDTH, SATURATED_WIDTH = 1e-13, 0.5


@dataclass(frozen=True)
class Spread:
    """Samples of (start, step, channel) forecasts, before calibration.

    Attributes:
        starts: (start, state) their initial states.
        median: The samples' median. An angle is not wrapped.
        deviations: (start, step, channel, sample) from it.
        min_width: (channel,) the rounding error.
    """

    starts: Tensor
    median: Tensor
    deviations: Tensor
    min_width: Tensor

    def compute_widths(self, level: float) -> tuple[Tensor, Tensor]:
        """Return the distances from the median to the ends of the central interval."""
        lower, upper = compute_quantiles(self.deviations, [(1 - level) / 2, (1 + level) / 2])
        return (-lower).maximum(self.min_width), upper.maximum(self.min_width)


@dataclass(frozen=True)
class ForecastSampler:
    """A model with its errors.

    Attributes:
        model: The source of the flow map, the embedding and the calibration windows.
        errors: The random parts of a step.
        output_std: (channel,) the error of an observation that the state does not hold.
        windows: (window, 1 + horizon, state) the states of the calibration windows, if any.
    """

    model: "KoopmanModel"
    errors: ErrorModel
    output_std: Tensor
    windows: Tensor | None = None
    _factors: dict[float, Tensor] = field(default_factory=dict)

    @classmethod
    def from_calibration(cls, model: "KoopmanModel") -> "ForecastSampler":
        """Estimate the errors from the model's calibration windows."""
        assert model.calibration is not None
        encoded = model.calibration.encode_windows(model.embedding)
        windows, output_std = (x.to(model.support_points) for x in encoded)
        residuals = windows[:, 1:].clone()
        for fold in model.calibration.folds.unique().tolist():
            flow_map = model.embedding.constrain_flow_map(_get_flow_map(model, fold))
            mask = model.calibration.folds == fold
            residuals[mask] -= flow_map(windows[mask, :-1])
        errors = ErrorModel.from_windows(model.advance_states, windows, residuals)
        return cls(model, errors, output_std * model.embedding.is_reduced, windows)

    @classmethod
    def from_validation(cls, model: "KoopmanModel") -> "ForecastSampler":
        """Use the model's noise, and the process noise that reproduces its validation error."""
        assert model.validation is not None
        points, validation = model.support_points, model.validation
        scale, channel_scale = compute_std(points), model.embedding.compute_channel_std(points)
        noise = 0 * channel_scale if model.noise is None else as_tensor(model.noise).to(points)
        is_state = model.embedding.is_identity
        stds = (noise, 0 * noise) if is_state else (0 * scale, noise)
        samplers, variances = [], []
        for process_std in 0 * scale, model.step_error * scale:
            samplers.append(cls(model, ErrorModel.from_gaussians(process_std, stds[0]), stds[1]))
            starts = points[:: 1 + len(points) // 100]
            spreads = samplers[-1].simulate_spreads(starts, validation.horizon, 20, 0)
            deviations = torch.cat([spread.deviations for spread in spreads])
            squares = (deviations / channel_scale[:, None]).square().nan_to_num().clamp(max=100)
            variances.append(float(squares.mean()))
        error = validation.linear if model.prefers_linear else validation.error
        ratio = max(error**2 - variances[0], 0) / max(variances[1] - variances[0], error**2 / 1e4)
        errors = ErrorModel.from_gaussians(ratio**0.5 * model.step_error * scale, stds[0])
        return replace(samplers[0], errors=errors)

    @property
    def horizon(self) -> int:
        """The number of steps that the calibration windows cover."""
        return 0 if self.windows is None else self.windows.shape[1] - 1

    def simulate_spreads(
        self, states: Tensor, steps: int, sample_count: int, seed: int, fold: int = -1
    ) -> Iterator[Spread]:
        """Yield the samples from blocks of (start, state) states, optionally of a fold's map."""
        model, values = self.model, steps * sample_count * len(self.model.names)
        size = max(1, min(BLOCK_ROWS // sample_count, BLOCK_VALUES // values))
        min_width = MIN_WIDTH * model.embedding.compute_channel_std(model.support_points)
        for index, block in enumerate(track_progress(states.split(size), "Sampling forecasts")):
            rng = np.random.default_rng([seed, fold + 1, index])
            center, deviations = self._simulate_block(block, steps, sample_count, rng, fold)
            median = compute_quantiles(deviations, [0.5])[0]
            yield Spread(block, center + median, deviations - median[..., None], min_width)

    def compute_factors(self, spread: Spread, level: float) -> Tensor:
        """Return the factors, broadcastable to (start, step, channel), that calibrate a spread."""
        steps = spread.median.shape[1]
        if not self.horizon:
            return spread.median.new_ones(1, steps, 1)
        strata = torch.bucketize(self._compute_speeds(spread.starts), self._speed_bounds)
        factors = self.calibrate_factors(level, steps)[strata]
        if steps <= self.horizon:
            return factors
        # Later steps keep the last factor, which fades as the samples spread over all the data.
        widths = sum(spread.compute_widths(level), torch.tensor(0.0))[:, self.horizon - 1 :] / 2
        slack = (SATURATED_WIDTH / MIN_WIDTH * spread.min_width / widths).log().clamp(min=0)
        exponents = (slack[:, 1:] / slack[:, :1]).nan_to_num(1.0).clamp(max=1)
        return torch.cat([factors.expand(-1, -1, widths.shape[2]), factors[:, -1:] ** exponents], 1)

    def calibrate_factors(self, level: float, steps: int) -> Tensor:
        """Return (stratum, step, channel or 1) factors at which intervals cover ``level``."""
        level, steps = min(level, MAX_CALIBRATED_LEVEL), min(steps, self.horizon)
        if level not in self._factors or self._factors[level].shape[1] < steps:
            assert self.windows is not None
            scores = self._compute_scores(level, steps)
            # If only some channels are stored, they are copies of one.
            scores = scores.unsqueeze(2 if scores.shape[2] < len(self.model.names) else 3)
            pooled = _update_factors(scores.new_ones(scores.shape[1:3]), scores, level)
            strata = torch.bucketize(self._compute_speeds(self.windows[:, 0]), self._speed_bounds)
            parts = (scores[strata == index] for index in range(STRATUM_COUNT))
            self._factors[level] = torch.stack([_update_factors(pooled, x, level) for x in parts])
        return self._factors[level][:, :steps]

    @cached_property
    def _speed_bounds(self) -> Tensor:
        """The speeds that divide the calibration windows into equal strata."""
        assert self.windows is not None
        fractions = torch.arange(1, STRATUM_COUNT, dtype=torch.float64) / STRATUM_COUNT
        return self._compute_speeds(self.windows[:, 0]).quantile(fractions)

    def _compute_speeds(self, states: Tensor) -> Tensor:
        steps = (self.model.advance_states(states) - states) / compute_std(
            self.model.support_points
        )
        speeds: Tensor = steps.norm(dim=1).nan_to_num().cpu()
        return speeds

    def _compute_scores(self, level: float, steps: int) -> Tensor:
        """Return the (window, step, stored channel) factors that would just cover the targets."""
        calibration, embedding = self.model.calibration, self.model.embedding
        assert calibration is not None
        assert self.windows is not None
        channels = slice(None) if calibration.channels is None else calibration.channels
        observations = calibration.observations[:, embedding.delays + 1 :][:, :steps]
        scores = observations.to(self.windows, copy=True)
        for fold in calibration.folds.unique().tolist():
            indices = (calibration.folds == fold).nonzero()[:, 0]
            starts = self.windows[indices, 0]
            for spread in self.simulate_spreads(starts, steps, CALIBRATION_SAMPLE_COUNT, 0, fold):
                rows, indices = indices.tensor_split([len(spread.starts)])
                targets = spread.median.clone()
                targets[..., channels] = scores[rows]
                errors = wrap_differences(targets - spread.median, embedding.angles)[..., channels]
                parts = spread.deviations[:, :, channels], spread.min_width[channels]
                below, above = Spread(spread.starts, errors, *parts).compute_widths(level)
                scores[rows] = torch.maximum(errors / above, -errors / below).nan_to_num(1.0)
        return scores

    def _simulate_block(
        self, starts: Tensor, steps: int, sample_count: int, rng: Generator, fold: int
    ) -> tuple[Tensor, Tensor]:
        """Return (start, step, channel) point forecasts, and the samples' differences from them."""
        model, errors, embedding = self.model, self.errors, self.model.embedding
        flow_map = embedding.constrain_flow_map(_draw_flow_maps(model, fold, sample_count, rng))
        clamp = _build_clamp(model, starts)
        # The first row has no noise. Differences from it do not jump where an angle wraps.
        states = errors.add_measurement_noise(starts.expand(sample_count, -1, -1), rng)
        directions = torch.as_tensor(rng.standard_normal(states.shape)).to(states)
        states, references, differences = torch.cat([starts[None], states]), [], []
        for _ in range(steps):
            disturbances = errors.draw_disturbances(states[1:], directions, rng)
            states = flow_map(states)
            states = clamp(torch.cat([states[:1], states[1:] + disturbances]))
            samples = embedding.decode_states(errors.add_measurement_noise(states[1:], rng))
            references.append(embedding.decode_states(states[0]))
            differences.append(add_normal_noise(samples, self.output_std, rng) - references[-1])
        center = torch.stack(references, dim=1)
        if model.prefers_linear and model.process_noise is None:
            features = apply_blockwise(model.dictionary, starts)
            center = embedding.decode_states(
                model.koopman_operator.forecast_states(features, steps)
            )
        deviations = wrap_differences(torch.stack(differences), embedding.angles)
        return center, deviations.permute(2, 0, 3, 1).contiguous()


def compute_quantiles(values: Tensor, probabilities: list[float]) -> list[Tensor]:
    """Return quantiles along the last axis, below which a new value has that probability."""
    ordered = torch.as_tensor(np.sort(values.numpy(force=True))).to(values)
    count, quantiles = ordered.shape[-1], []
    for probability in probabilities:
        position = min(max(probability * (count + 1) - 1, 0), count - 1)
        low, high = ordered[..., int(position)], ordered[..., int(np.ceil(position))]
        quantiles.append(low.lerp(high, position % 1))
    return quantiles


def _update_factors(prior: Tensor, scores: Tensor, level: float) -> Tensor:
    """Move (step, channel) factors to the quantiles of (window, step, channel, copy) scores.

    They move only as far as their coverage differs significantly from ``level``, since a quantile
    of a few hundred scores is noisier than a correct simulation.
    """
    if not len(scores):
        return prior
    values = scores.permute(1, 2, 0, 3).flatten(2)
    coverage = (values <= prior[..., None]).double().mean(dim=2)
    z_scores = (coverage - level) / (level * (1 - level) / len(scores)) ** 0.5
    weights = (z_scores / MIN_Z_SCORE).square().clamp(max=1)
    factors: Tensor = prior ** (1 - weights) * compute_quantiles(values, [level])[0] ** weights
    return factors


def _get_flow_map(model: "KoopmanModel", fold: int) -> FlowMap:
    """Return the flow map that was fitted without a fold, or else the model's own."""
    if fold < 0 or model.fold_flow_maps is None:
        return model.flow_map
    return FlowMap(model.dictionary, model.fold_flow_maps.weights[fold, 0])


def _draw_flow_maps(model: "KoopmanModel", fold: int, count: int, rng: Generator) -> RowFunction:
    """Return a map of (1 + count, start, state) states: a fold's, and random ones around it."""
    flow_map = _get_flow_map(model, fold)
    if not (ensemble := model.get_ensemble()):
        return flow_map
    if fold >= 0 and len(ensemble) > 1:
        # A fold's own deviation is its validation error, which no new trajectory has in advance.
        del ensemble[fold]
    deviations = torch.stack([member.weights - model.flow_map.weights for member in ensemble])
    mixing = rng.standard_normal((1 + count, len(ensemble))) / len(ensemble) ** 0.5
    mixing[0] = 0
    changes = torch.tensordot(torch.as_tensor(mixing).to(deviations), deviations, dims=1)
    return FlowMap(model.dictionary, flow_map.weights + changes)


def _build_clamp(model: "KoopmanModel", starts: Tensor) -> RowFunction:
    """Return a function that keeps states near the data, unless the system itself may diverge."""
    if not (model.is_bounded or model.prefers_linear):
        return lambda states: states
    low, high = model.support_points.aminmax(dim=0)
    margin = BOUNDS_MARGIN * (high - low)
    low, high = starts.minimum(low) - margin, starts.maximum(high) + margin
    return lambda states: states.clamp(low, high)
