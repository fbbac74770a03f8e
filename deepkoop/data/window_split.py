"""The training and validation windows of one system."""

from functools import cached_property

import numpy as np
import torch

from deepkoop.data.angles import wrap_differences
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.splitting import split_trajectories
from deepkoop.data.trajectories import Trajectories, check_compatible
from deepkoop.data.windows import BLOCK_VALUES, WindowSampler
from deepkoop.exceptions import DataError
from deepkoop.numerics.tensors import as_tensor, compute_rms, compute_std

# The default horizon is the time in which the data move one standard deviation, within these.
MIN_HORIZON, MAX_HORIZON = 10, 50
# The number of snapshot pairs from which statistics are estimated.
PROBE_PAIR_COUNT = 4_000


class WindowSplit:
    """Samplers of a system's training data and its validation data, built on first use.

    Args:
        data: The trajectories.
        validation: Those for validation. By default a fifth of ``data``.
        delays: The number of samples that precede the first state of a window.
        horizon: The number of steps that follow it. By default it follows the data's time scale.
        seed: Fixes the split.
    """

    def __init__(
        self,
        data: Trajectories,
        validation: Trajectories | None,
        delays: int,
        horizon: int | None,
        seed: int,
    ) -> None:
        self.data, self.delays, self.seed, self._horizon = data, delays, seed, horizon
        self._is_split = validation is None
        if validation is None:
            self.training_data, self.validation_data = split_trajectories(data, seed=seed)
        else:
            check_compatible(validation, data.names, data.dt, data.control_names)
            self.training_data, self.validation_data = data, validation
        lengths = [int(x.lengths.max()) for x in (self.training_data, self.validation_data)]
        self.max_horizon = min(lengths) - 1 - delays
        if self.max_horizon < (horizon or 1):
            raise DataError(
                f"A window of `delays`={delays} and `horizon`={horizon or 1} needs "
                f"{delays + 1 + (horizon or 1)} samples; the longest training trajectory has "
                f"{lengths[0]}, and the longest for validation {lengths[1]}. Reduce them, or give "
                "longer trajectories."
            )

    @cached_property
    def training_pairs(self) -> WindowSampler:
        return WindowSampler(self.training_data, self.delays, 1, self.seed)

    @cached_property
    def all_pairs(self) -> WindowSampler:
        """The snapshot pairs of ``data``, including a validation set that was split from them."""
        if not self._is_split:
            return self.training_pairs
        return WindowSampler(self.data, self.delays, 1, self.seed)

    @cached_property
    def training(self) -> WindowSampler:
        return WindowSampler(self.training_data, self.delays, self.horizon, self.seed)

    @cached_property
    def validation(self) -> WindowSampler:
        return WindowSampler(self.validation_data, self.delays, self.horizon, self.seed)

    @cached_property
    def probe(self) -> TrajectoryBatch:
        """A bounded, even sample of the training pairs."""
        pairs = self.training_pairs
        return pairs.read_batch(pairs.space_indices(PROBE_PAIR_COUNT, 8 * BLOCK_VALUES))

    @cached_property
    def step_length(self) -> float:
        """The RMS change in one step, in standard deviations, at most 1."""
        samples = self.probe.observations[:, -2:].flatten(2).double()
        steps = wrap_differences((samples[:, 1] - samples[:, 0]).numpy(), self.data.angles)
        std = compute_std(samples[:, 0])
        if self.data.observation_shape[1:]:
            std = torch.full_like(std, compute_rms(samples - samples.mean(dim=0)) or 1.0)
        if not (length := compute_rms(as_tensor(steps) / std)):
            raise DataError("`data` must change over time; the training trajectories are constant.")
        return min(length, 1.0)

    @cached_property
    def horizon(self) -> int:
        if self._horizon is not None:
            return self._horizon
        lengths = self.training_data.lengths
        typical_steps = round(np.average(lengths, weights=lengths)) - 1 - self.delays
        horizon = min(max(round(1 / self.step_length), MIN_HORIZON), MAX_HORIZON)
        return int(max(1, min(horizon, typical_steps, self.max_horizon)))
