"""Scoring models by their multi-step forecast error on validation data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap, compute_rollout
from deepkoop.numerics.tensors import draw_normal

# The horizon follows the data's time scale, between these numbers of steps.
MIN_HORIZON, MAX_HORIZON = 10, 200
# The horizon is shortened until the validation data hold this many disjoint forecasts.
MIN_INDEPENDENT_FORECASTS = 20
# The total number of forecast steps, over all windows.
STEP_BUDGET = 12_000
# Errors in more channels are projected on this many random directions, which keeps their mean.
MAX_PROJECTED_CHANNELS = 24
# In standard deviations. Errors are clipped, so that one diverging forecast cannot dominate.
MAX_ERROR = 10.0


@dataclass(frozen=True)
class ValidationWindows:
    """The forecasting problems of each fold.

    Attributes:
        histories: (fold, 1, window, time, channel) the samples up to each initial condition.
        targets: (fold, 1, window, step, direction) the samples after it, times ``projection``.
        projection: (channel, direction) standardizes errors, and reduces very many channels.
    """

    histories: Tensor
    targets: Tensor
    projection: Tensor

    @classmethod
    def from_folds(cls, folds: TrajectoryKFold, delays: int) -> "ValidationWindows | None":
        """Select windows with ``delays`` samples of history; None unless every fold has some."""
        buffer, indices = folds.buffer, folds.informative_indices
        indices = indices[buffer.past_counts[indices] >= delays]
        groups = [indices[folds.sample_folds[indices] == fold] for fold in range(folds.fold_count)]
        if not groups or not all(len(group) for group in groups):
            return None
        available = min(int(buffer.future_counts[group].max()) for group in groups)
        horizon = min(2 * folds.time_scale, len(torch.cat(groups)) // MIN_INDEPENDENT_FORECASTS)
        # Over a much shorter horizon than its window, a model is scored only as a noise filter.
        horizon = max(horizon, min(delays, available) // 2, MIN_HORIZON)
        horizon = min(horizon, MAX_HORIZON, available)
        count, starts = max(16, STEP_BUDGET // (horizon * folds.fold_count)), []
        for group in groups:
            group = group[buffer.future_counts[group] >= horizon]
            # Users forecast from initial conditions, which the other samples rarely revisit.
            initial = group[buffer.past_counts[group] == delays][: count // 2]
            others = torch.arange(count - len(initial)) * len(group) // (count - len(initial))
            starts.append(torch.cat([initial, group[others]]))
        windows = buffer.gather_windows(torch.cat(starts), before=delays, after=horizon)
        histories, future = windows.unflatten(0, (-1, 1, count)).tensor_split([delays + 1], dim=-2)
        projection = _build_projection(buffer.scale, folds.seed)
        return cls(histories, future @ projection, projection)

    @property
    def horizon(self) -> int:
        return self.targets.shape[-2]

    @property
    def fold_count(self) -> int:
        return len(self.targets)

    def encode_histories(self, embedding: StateEmbedding) -> Tensor:
        """Return the (fold, 1, window, state) initial states."""
        return embedding.encode_windows(self.histories[..., -1 - embedding.delays :, :])

    def compute_squared_errors(self, forecasts: Tensor, embedding: StateEmbedding) -> Tensor:
        """Map (fold, variant, window, step, state) to (variant, fold * window) mean squares."""
        return self._compare_targets(embedding.project_states(forecasts, self.projection))

    def evaluate_flow_maps(self, flow_maps: FlowMap, embedding: StateEmbedding) -> Tensor:
        """Return the squared errors of flow maps with (fold, variant, feature, state) weights."""
        states = self.encode_histories(embedding).expand(-1, flow_maps.weights.shape[1], -1, -1)
        forecasts = compute_rollout(flow_maps, states, self.horizon)[..., 1:, :]
        return self.compute_squared_errors(forecasts, embedding)

    def evaluate_persistence(self) -> Tensor:
        """Return the squared errors of forecasts that repeat the initial condition."""
        return self._compare_targets(self.histories[..., -1:, :] @ self.projection)

    def _compare_targets(self, projected: Tensor) -> Tensor:
        errors = (projected - self.targets).nan_to_num_(MAX_ERROR).clamp_(-MAX_ERROR, MAX_ERROR)
        return errors.square_().mean(dim=(-1, -2)).transpose(0, 1).flatten(1)


def compute_score(squared_errors: Tensor) -> Tensor:
    """Return each variant's mean of the windows' RMS errors.

    A pooled RMS would be dominated by the one window that starts nearest a basin boundary.
    """
    return squared_errors.sqrt().mean(dim=-1)


def _build_projection(scale: Tensor, seed: int) -> Tensor:
    if len(scale) <= MAX_PROJECTED_CHANNELS:
        return torch.diag(1 / scale)
    directions = draw_normal(len(scale), MAX_PROJECTED_CHANNELS, seed=seed).to(scale)
    return torch.nn.functional.normalize(directions, dim=0) / scale[:, None]
