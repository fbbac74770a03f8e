"""Scoring models by their free-run error: from a history, given the controls alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.estimation.cross_validation import MAX_ERROR
from deepkoop.models.control_maps import StepFunction, simulate_inputs

# The horizon is this many time scales within these numbers of steps, if the folds are that long.
HORIZON_TIME_SCALES, MIN_HORIZON, MAX_HORIZON = 20, 200, 1_000
# The total number of steps over all windows, and the minimum number of windows in a fold.
STEP_BUDGET, MIN_WINDOWS = 12_000, 6
MAX_SPREAD_WINDOWS = 60


@dataclass(frozen=True)
class FreeRuns:
    """The validation windows of each fold.

    Attributes:
        samples: The data.
        starts: (fold, window) the index of each initial condition.
        horizon: The number of steps.
    """

    samples: ControlledSamples
    starts: Tensor
    horizon: int

    @classmethod
    def from_samples(
        cls, samples: ControlledSamples, history: int, max_horizon: int = MAX_HORIZON
    ) -> "FreeRuns | None":
        """Select windows after ``history`` samples; None unless every fold has some."""
        remaining = samples.remaining_steps * (samples.buffer.past_counts >= history)
        folds = range(samples.fold_count)
        groups = [((samples.folds == k) & (remaining > 0)).nonzero()[:, 0] for k in folds]
        if not all(len(group) for group in groups):
            return None
        # The median sample has half of its trajectory ahead, so few long ones do not decide.
        available = min(min(remaining[x].max(), 2 * remaining[x].median()) for x in groups)
        horizon = min(max(HORIZON_TIME_SCALES * samples.time_scale, MIN_HORIZON), max_horizon)
        horizon = min(horizon, int(available))
        groups = [group[remaining[group] >= horizon] for group in groups]
        count = min(max(MIN_WINDOWS, STEP_BUDGET // (horizon * len(groups))), max(map(len, groups)))
        starts = [
            group[torch.linspace(0, len(group) - 1, count).round().long()] for group in groups
        ]
        return cls(samples, torch.stack(starts), horizon)

    def spread_starts(self, history: int) -> "FreeRuns":
        """Return windows from all over each fold, most of which extend past its end."""
        samples, count = self.samples, max(MIN_WINDOWS, STEP_BUDGET // self.horizon)
        is_start = (samples.remaining_steps > 0) & (samples.buffer.past_counts >= history)
        groups = [
            (is_start & (samples.folds == k)).nonzero()[:, 0] for k in range(len(self.starts))
        ]
        count = min(count, MAX_SPREAD_WINDOWS, max(map(len, groups)))
        starts = [x[torch.linspace(0, len(x) - 1, count).round().long()] for x in groups]
        return FreeRuns(samples, torch.stack(starts), self.horizon)

    def mask_overruns(self, errors: Tensor) -> Tensor:
        """Return (window, step, channel) errors with NaN past the end of each window's fold."""
        is_past = (
            torch.arange(self.horizon) >= self.samples.remaining_steps[self.starts.flatten(), None]
        )
        return errors.masked_fill(is_past[..., None].to(errors.device), torch.nan)

    @property
    def targets(self) -> Tensor:
        """(fold, 1, window, step + 1, channel) the outputs, from the initial condition on."""
        rows = self.samples.gather_rows(self.starts.flatten(), 0, self.horizon)
        return self._split_folds(rows[..., : self.samples.channel_count])

    def gather_arguments(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the (fold, 1, window, state) states and (fold, 1, window, step, input) inputs."""
        states = self.samples.gather_states(layout, self.starts.flatten())
        inputs = self.samples.gather_inputs(layout, self.starts.flatten(), self.horizon)
        return self._split_folds(states), self._split_folds(inputs)

    def evaluate_steps(self, step: StepFunction, layout: Layout, variant_count: int = 1) -> Tensor:
        """Return ``compute_errors`` for a map of (fold, variant, window, state) states."""
        states, inputs = self.gather_arguments(layout)
        states = states.expand(-1, variant_count, -1, -1)
        return self.compute_errors(simulate_inputs(step, states, inputs))

    def compute_errors(self, forecasts: Tensor) -> Tensor:
        """Map (fold, variant, window, step, state) to (variant, window, step, channel) errors.

        They are in standard deviations, and clipped.
        """
        errors = forecasts[..., -self.samples.channel_count :] - self.targets[..., 1:, :]
        errors = (errors / self.samples.scale).nan_to_num_(MAX_ERROR).clamp_(-MAX_ERROR, MAX_ERROR)
        return errors.transpose(0, 1).flatten(1, 2)

    def _split_folds(self, values: Tensor) -> Tensor:
        split: Tensor = values.unflatten(0, (len(self.starts), 1, -1))
        return split


def compute_error_growth(errors: Tensor) -> Tensor:
    """Map (..., window, step, channel) errors to the windows' mean RMS error up to each step."""
    steps = torch.arange(1, errors.shape[-2] + 1, device=errors.device)
    return (errors.square().mean(dim=-1).cumsum(dim=-1) / steps).sqrt().mean(dim=-2)


def score_errors(errors: Tensor) -> Tensor:
    """Return a geometric mean of ``compute_error_growth``, with half the weight on its last step.

    Under chaos or instability every model's error saturates, and then the best is the one that
    stays accurate for longest. Errors above one standard deviation only break ties.
    """
    logarithms = compute_error_growth(errors).clamp(min=1e-16).log()
    logarithms = logarithms.minimum(0.1 * logarithms)
    return ((logarithms.mean(dim=-1) + logarithms[..., -1]) / 2).exp()
