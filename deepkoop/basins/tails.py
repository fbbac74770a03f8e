"""What the final segments of trajectories show directly, without simulating them further."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.cluster.hierarchy import fclusterdata
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.discrepancy import DiscrepancyModel
from deepkoop.exceptions import DataError
from deepkoop.models.expansion import compute_rollout
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import BLOCK_VALUES, Array, as_tensor, compute_std

# A tail has this many samples, from this last fraction of a trajectory but at least these steps.
TAIL_SAMPLE_COUNT, TAIL_FRACTION, MIN_TAIL_STEPS = 16, 1 / 8, 4
MAX_SIMULATED_STEPS = 1_000
# At most this many states are clustered, simulated, validated or searched for suggestions.
MAX_STATE_COUNT = 2_000


@dataclass(frozen=True)
class TrajectoryTails:
    """The first states and the tails of those trajectories that are longer than the delays.

    Attributes:
        data: The trajectories.
        dynamics: Defines the states, the distances and the thresholds.
        is_included: Which of the data's trajectories these are.
        initial_states: (trajectory, state).
        tails: (trajectory, time, state).
        lagged_tails: The same segments, ``lag_steps`` before the tails.
        lag_steps: The median of that lag.
        is_stationary: (trajectory,) whether the tail is at a steady state.
        noise_radius: How far noise may displace a sample, in standard deviations.
    """

    data: Trajectories
    dynamics: ScaledDynamics
    is_included: Array
    initial_states: Tensor
    tails: Tensor
    lagged_tails: Tensor
    lag_steps: float
    is_stationary: Tensor
    noise_radius: float

    @classmethod
    def from_trajectories(cls, data: Trajectories, dynamics: ScaledDynamics) -> "TrajectoryTails":
        """Encode the tails. Raises a ``DataError`` if no trajectory is longer than the delays."""
        delays = dynamics.embedding.delays
        indices = np.flatnonzero(is_included := data.lengths > delays)
        if not len(indices):
            raise DataError(
                f"`data` must have a trajectory of over {delays} samples, the model's delays; the "
                f"longest has {data.lengths.max()}."
            )
        last = data.lengths[indices, None] - 1
        span = np.maximum(TAIL_FRACTION * last, MIN_TAIL_STEPS)
        # The lagged tail skips one tail's length of fast transients.
        lags = (1 - 2 * TAIL_FRACTION) * last
        tail = (last - span * np.linspace(1, 0, TAIL_SAMPLE_COUNT)).round().astype(int)
        times = np.hstack([0 * last, last - [2, 1], tail, tail - lags.astype(int)]).clip(delays)
        states = _encode_samples(data, indices, times, dynamics)
        noise, (tails, lagged_tails) = dynamics.model.noise_radius, states[:, 3:].chunk(2, dim=1)
        if not dynamics.is_predictive:
            # Second differences of white noise have six times its variance.
            differences = dynamics.compute_norms(states[:, 1] - 2 * states[:, 2] + tails[:, -1])
            noise = float(differences.median()) / 6**0.5
        radius, lag = dynamics.options.noise_margin * noise, float(np.median(lags.astype(int)))
        variation = dynamics.compute_norms(tails.std(dim=1))
        is_steady = variation < dynamics.options.stationary_tolerance + radius
        is_steady &= torch.as_tensor(last[:, 0] - delays >= MIN_TAIL_STEPS)
        segments = states[:, 0], tails, lagged_tails
        return cls(data, dynamics, is_included, *segments, lag, is_steady, radius)

    @cached_property
    def discrepancy(self) -> DiscrepancyModel | None:
        """The flow map's residuals on the data, from which its bias is estimated."""
        dynamics, has_noise = self.dynamics, self.dynamics.model.noise_radius > 0
        return DiscrepancyModel.from_trajectories(
            self.data, dynamics.flow_map, dynamics.embedding, dynamics.scale, has_noise
        )

    @cached_property
    def final_states(self) -> Tensor:
        """(trajectory, state) the last states. A stationary tail is averaged to reduce noise."""
        return torch.where(self.is_stationary[:, None], self.tails.mean(dim=1), self.tails[:, -1])

    @cached_property
    def histories(self) -> Tensor:
        """(trajectory, time, state) states at evenly spaced times, from the first to the last."""
        indices, delays = np.flatnonzero(self.is_included), self.dynamics.embedding.delays
        times = np.linspace(delays, self.data.lengths[indices] - 1, TAIL_SAMPLE_COUNT, axis=1)
        return _encode_samples(self.data, indices, times.round().astype(int), self.dynamics)

    @property
    def cluster_distance(self) -> float:
        """The distance within which two observed steady states are the same.

        It includes the quantization step, since adjacent levels cannot be resolved.
        """
        return 2 * self.dynamics.options.merge_distance + self.noise_radius + self.resolution

    @cached_property
    def resolution(self) -> float:
        """The quantization step of the data, as a distance."""
        samples = np.concatenate([x[:: 1 + len(x) // TAIL_SAMPLE_COUNT] for x in self.data.runs])
        scale = compute_std(self.dynamics.embedding.decode_states(self.dynamics.support.points))
        gaps = np.diff(np.sort(samples, axis=0), axis=0) / scale.numpy()
        steps = np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
        # A channel with steps of a standard deviation is categorical, and is resolved exactly.
        return float((np.mean(np.where(steps < 1, steps, 0) ** 2) * self.tails.shape[-1]) ** 0.5)

    def pad_values(self, values: Tensor, fill_value: int) -> Array:
        """Return a value for each of the data's trajectories, given those of the included ones."""
        padded = np.full(len(self.is_included), fill_value, dtype=values.numpy().dtype)
        padded[self.is_included] = values.numpy()
        return padded

    def is_on_sets(self, *limit_sets: LimitSet) -> Tensor:
        """Return which trajectories are observed to have reached one of the limit sets."""
        is_on_set = torch.zeros_like(self.is_stationary)
        for limit_set in limit_sets:
            distances = self.dynamics.compute_distances(self.tails, limit_set.states)
            is_on_set |= distances.median(dim=1).values < limit_set.width + self.noise_radius
        return is_on_set

    def forecast_tails(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the masked trajectories' (trajectory, time, state) forecast and observed tails.

        A forecast starts after the fast transients, at most ``MAX_SIMULATED_STEPS`` before the end.
        """
        if not mask.any():
            return self.tails[mask], self.tails[mask]
        indices = np.flatnonzero(self.is_included)[mask.numpy()]
        last, delays = self.data.lengths[indices, None] - 1, self.dynamics.embedding.delays
        horizons = np.minimum((1 - TAIL_FRACTION) * (last - delays), MAX_SIMULATED_STEPS).round()
        steps = (horizons * np.linspace(1 - TAIL_FRACTION, 1, TAIL_SAMPLE_COUNT)).round()
        times = (last - horizons + np.hstack([0 * last, steps])).astype(int)
        states = _encode_samples(self.data, indices, times, self.dynamics)
        orbits = compute_rollout(self.dynamics.flow_map, states[:, 0], int(horizons.max()))
        return orbits.take_along_dim(torch.as_tensor(steps).long()[..., None], dim=1), states[:, 1:]

    def estimate_contraction(self, points: Tensor) -> float:
        """Return the median e-foldings by which trajectories approach ``points`` over the lag."""
        before = self.dynamics.compute_distances(self.lagged_tails, points).mean(dim=1)
        after = self.dynamics.compute_distances(self.tails, points).mean(dim=1)
        is_distant = before > self.dynamics.options.merge_distance + self.noise_radius
        return float((before / after)[is_distant].log().median()) if is_distant.any() else 0.0

    def cluster_steady_states(self, mask: Tensor) -> list[LimitSet]:
        """Return the clusters of the masked trajectories' final states, each with its width."""
        dynamics, min_width = self.dynamics, self.dynamics.options.merge_distance
        if not mask.any():
            return []
        if len(states := self.final_states[mask]) > MAX_STATE_COUNT:
            states = states[select_farthest_points(states / dynamics.scale, MAX_STATE_COUNT)]
        labels, standardized = np.ones(len(states)), (states / dynamics.scale).numpy(force=True)
        if len(states) > 1:
            labels = fclusterdata(standardized, self.cluster_distance, "distance")
        rates, clusters = np.full(states.shape[1], complex(np.nan)), []
        for label in np.unique(labels):
            members = states[torch.as_tensor(labels == label)]
            center = members.mean(dim=0, keepdim=True)
            width = min_width + float(dynamics.compute_norms(members - center).max())
            clusters.append(LimitSet("point", center, rates, width))
        return clusters


def _encode_samples(
    data: Trajectories, indices: Array, times: Array, dynamics: ScaledDynamics
) -> Tensor:
    """Return the states of the trajectories ``indices`` at their (trajectory, time) ``times``."""
    windows = times[..., None] + np.arange(-dynamics.embedding.delays, 1)
    block_count = min(1 + windows.size * data.dimension // BLOCK_VALUES, len(indices))
    blocks = np.array_split(np.arange(len(indices)), block_count)
    samples = ([data.runs[indices[k]][windows[k]] for k in block] for block in blocks)
    return torch.cat([dynamics.embedding.encode_windows(as_tensor(block)) for block in samples])
