"""The methods of ``KoopmanModel`` that give forecast intervals and sample trajectories."""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from deepkoop.data.angles import wrap_angles, wrap_differences
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_model_angles,
    check_trajectories,
)
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    DeepKoopError,
    DeepKoopWarning,
    emit_warning,
)
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.sampler import ForecastSampler, Spread
from deepkoop.numerics.tensors import (
    ArrayOrTensor,
    NestedList,
    Points,
    as_tensor,
    check_result_size,
    convert_like,
)
from deepkoop.validation import check_integer, check_positive

if TYPE_CHECKING:
    from deepkoop.models.model import KoopmanModel

# An interval has this many samples beyond each end, within these numbers of samples.
TAIL_SAMPLE_COUNT, MIN_SAMPLES, MAX_SAMPLES = 10, 199, 9_999
# The level at which the spread of ``sample_trajectories`` is calibrated.
SAMPLING_LEVEL = 0.9
# A simulation whose spread needs a larger correction is not reliable beyond the calibrated steps.
MAX_EXTRAPOLATED_FACTOR = 2.0
CALIBRATION_HINT = "Call calibrate_intervals(data) with trajectories of the system."


class ProbabilisticForecasts:
    """A base class of ``KoopmanModel``, with its forecasts of uncertainty."""

    calibration: CalibrationWindows | None = None

    @torch.no_grad()
    def predict_interval(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        level: float = 0.9,
        controls: Points | None = None,
        seed: int = 0,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Forecast a central interval of each later measurement, from measured initial conditions.

        It combines process noise, measurement noise and the model's uncertainty. Its width is
        calibrated on validation data, for each step and channel, at the first call.

        Args:
            starts: As in ``predict``.
            steps: The forecast horizon.
            level: The probability that one channel lies in its interval at one step.
            controls: As in ``predict``.
            seed: Fixes the samples whose quantiles are the bounds.

        Returns:
            The lower and the upper bounds, each shaped like ``predict``. An angle's bounds are not
            wrapped, and lie around its forecast.

        Raises:
            ArgumentError: If ``level`` is not between 0 and 0.9998, or the result is too large.
            DataError: If ``starts`` has the wrong shape or is not finite.
            DeepKoopError: If the model has neither calibration data nor a validation error.

        Example:
            >>> import numpy as np
            >>> import deepkoop as dk
            >>> x = 0.9 ** np.arange(50)
            >>> lower, upper = dk.fit(dk.Trajectories(x, dt=1.0)).predict_interval([[1.0]], 2)
            >>> lower.round(6).ravel(), upper.round(6).ravel()
            (array([1.  , 0.9 , 0.81]), array([1.  , 0.9 , 0.81]))
        """
        if check_positive("level", level) > (max_level := 1 - 2 / (MAX_SAMPLES + 1)):
            raise ArgumentError(
                f"`level` must be a probability of at most {max_level}; got {level}."
            )
        count = min(max(round(2 * TAIL_SAMPLE_COUNT / (1 - level)) - 1, MIN_SAMPLES), MAX_SAMPLES)

        def compute_bounds(spread: Spread, factors: Tensor) -> Tensor:
            below, above = (
                (factors * width).maximum(spread.min_width)
                for width in spread.compute_widths(level)
            )
            median, embedding = spread.median, self._model.embedding
            if embedding.angles:  # The interval lies in the same turn as the forecast.
                with warnings.catch_warnings(action="ignore", category=DeepKoopWarning):
                    future = self._model._forecast_states(spread.starts, median.shape[1], None)
                forecasts = embedding.decode_states(future)
                median = forecasts + wrap_differences(median - forecasts, embedding.angles)
            # Samples that overflow bound nothing.
            lower = (median - below).nan_to_num(-math.inf, -math.inf, -math.inf)
            return torch.stack([lower, (median + above).nan_to_num(*[math.inf] * 3)], dim=1)

        bounds = self._simulate_forecasts(
            starts, steps, controls, seed, level, count, 2, compute_bounds
        )
        return convert_like(bounds[:, 0], starts), convert_like(bounds[:, 1], starts)

    @torch.no_grad()
    def sample_trajectories(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        sample_count: int = 100,
        controls: Points | None = None,
        seed: int = 0,
    ) -> ArrayOrTensor:
        """Draw possible later measurements, from the distribution of ``predict_interval``.

        Args:
            starts: As in ``predict``.
            steps: The forecast horizon.
            sample_count: The number of trajectories from each initial condition.
            controls: As in ``predict``.
            seed: Fixes the samples.

        Returns:
            (start, sample, steps + 1, channel) trajectories, the initial condition first.

        Raises:
            ArgumentError: If a count is out of range, or the result is too large.
            DataError: If ``starts`` has the wrong shape or is not finite.
            DeepKoopError: If the model has neither calibration data nor a validation error.

        Example:
            >>> import numpy as np
            >>> import deepkoop as dk
            >>> model = dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=1.0))
            >>> model.sample_trajectories([[1.0]], steps=5, sample_count=3).shape
            (1, 3, 6, 1)
        """
        sample_count = check_integer("sample_count", sample_count)

        def scale_samples(spread: Spread, factors: Tensor) -> Tensor:
            samples = spread.median + factors * spread.deviations[..., :sample_count].movedim(3, 0)
            return wrap_angles(samples.transpose(0, 1), self._model.embedding.angles)

        # Samples are scaled about their median, which a few of them would not locate.
        count = max(sample_count, MIN_SAMPLES // 2)
        samples = self._simulate_forecasts(
            starts, steps, controls, seed, SAMPLING_LEVEL, count, sample_count, scale_samples
        )
        return convert_like(samples, starts)

    def calibrate_intervals(self, data: Trajectories) -> None:
        """Calibrate later intervals and samples on ``data``, in place of the validation data.

        Use trajectories that the model was not fitted to, from the conditions of its use.

        Args:
            data: Trajectories with the model's channels and time step.

        Raises:
            DataError: If the channels or the time step differ, or the trajectories are too short.

        Example:
            >>> import numpy as np
            >>> import deepkoop as dk
            >>> model = dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=1.0))
            >>> model.calibrate_intervals(dk.Trajectories(0.5 * 0.9 ** np.arange(50), dt=1.0))
        """
        model = self._model
        check_trajectories(data)
        check_compatible(data, model.names, model.dt)
        check_model_angles(data, model.embedding.angles)
        if (calibration := CalibrationWindows.from_trajectories(data, model.embedding)) is None:
            raise DataError(
                f"`data` must have a trajectory of at least {model.delays + 2} samples; the "
                f"longest has {data.lengths.max()}."
            )
        self.calibration = calibration

    @property
    def _model(self) -> "KoopmanModel":
        return cast("KoopmanModel", self)

    def _simulate_forecasts(
        self,
        starts: Points,
        steps: int,
        controls: Points | None,
        seed: int,
        level: float,
        sample_count: int,
        output_count: int,
        summarize: Callable[[Spread, Tensor], Tensor],
    ) -> Tensor:
        """Return (start, output, steps + 1, *shape) summaries of calibrated samples."""
        model, embedding = self._model, self._model.embedding
        steps = check_integer("steps", steps, minimum=0)
        seed = check_integer("seed", seed, minimum=0)
        if controls is not None:
            raise ArgumentError("`controls` must be None: the model was fitted without controls.")
        states, sampler = model._encode_starts(starts, steps), self._get_sampler()
        size = max(len(states) * output_count, sample_count) * (steps + 1) * len(model.names)
        check_result_size(size, "The samples of these `starts` and `steps`", copies=3)
        initial = wrap_angles(as_tensor(embedding.select_windows(starts)[:, -1]), embedding.angles)
        result = states.new_full((len(states), output_count, steps + 1, len(model.names)), math.nan)
        result[:, :, 0] = initial[:, None].to(result)
        if steps and (is_known := ~states.isnan().any(dim=1)).any():
            spreads = sampler.simulate_spreads(states[is_known], steps, sample_count, seed)
            parts = [summarize(x, sampler.compute_factors(x, level)) for x in spreads]
            result[is_known, :, 1:] = torch.cat(parts)
            _warn_if_uncalibrated(sampler, level, steps)
        return embedding.shape_observations(result)

    def _get_sampler(self) -> ForecastSampler:
        """Return the cached sampler, unless the calibration, weights or device have changed."""
        model = self._model
        probe = model.advance_states(model.support_points[:3])
        key = probe.device, probe.nan_to_num().tolist()
        calibration, cached_key, sampler = vars(self).get("_sampler_cache", (None, None, None))
        if calibration is not self.calibration or cached_key != key or sampler.model is not model:
            if self.calibration is not None:
                sampler = ForecastSampler.from_calibration(model)
            elif model.validation is not None:
                sampler = ForecastSampler.from_validation(model)
            else:
                raise DeepKoopError(
                    f"This model holds no record of its forecast errors. {CALIBRATION_HINT}"
                )
            vars(self)["_sampler_cache"] = self.calibration, key, sampler
        return cast("ForecastSampler", sampler)


def _warn_if_uncalibrated(sampler: ForecastSampler, level: float, steps: int) -> None:
    if not sampler.horizon:
        emit_warning(
            "This model holds no calibration data, so the spread of its forecasts matches only its "
            f"RMS validation error. {CALIBRATION_HINT}",
            AccuracyWarning,
        )
    elif steps > sampler.horizon:
        factors = sampler.calibrate_factors(level, steps)[:, -1]
        if (factors > MAX_EXTRAPOLATED_FACTOR).any():
            emit_warning(
                f"The spread is calibrated over {sampler.horizon} steps, where the errors were "
                f"{factors.max():.2g} times the simulated ones. Over `steps`={steps}, it may be "
                "too narrow.",
                AccuracyWarning,
            )
