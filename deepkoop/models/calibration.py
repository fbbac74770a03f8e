"""The segments of data that a model keeps, to calibrate its probabilistic forecasts."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.angles import decode_angles, wrap_differences
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.models.embedding import StateEmbedding
from deepkoop.numerics.tensors import draw_permutation

# With 500 independent windows, the coverage of a 90% interval has a standard error of 1.3%.
MIN_WINDOWS, MAX_WINDOWS, MAX_HORIZON = 32, 500, 64
# The values that are stored of few and of many channels, and those that are read to build them.
MAX_STORED_VALUES, MAX_WIDE_VALUES, MAX_READ_VALUES = 100_000, 250_000, 3_000_000
# Of more channels, this many are stored, and they share one calibration.
MAX_CHANNELS = 16
# Windows that start closer together than this many steps add little.
MIN_SPACING = 4
# Its multiples are spread evenly modulo one.
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class CalibrationWindows:
    """A bounded sample of segments, on the CPU. They are only evaluated on the first request.

    Attributes:
        observations: (window, delays + 1 + horizon, channel) in the stored channels.
        folds: (window,) the fold flow map that was fitted without each window; -1 for none.
        channels: The indices of the stored channels; None for all.
        states: (window, 1 + horizon, state) given with ``channels``, which do not determine them.
        reconstruction_std: (channel,) the decoder's error in all channels, given with ``channels``.
    """

    observations: Tensor
    folds: Tensor
    channels: Tensor | None = None
    states: Tensor | None = None
    reconstruction_std: Tensor | None = None

    @classmethod
    def from_trajectories(
        cls, data: Trajectories, embedding: StateEmbedding
    ) -> "CalibrationWindows | None":
        """Copy initial, early and evenly spaced windows; None if the data have no pair."""
        steps = data.lengths - embedding.delays - 1
        if steps.max() < 1:
            return None
        # The horizon leaves at least half of the pairs in trajectories that are long enough.
        ordered = np.sort(steps[steps > 0])
        horizon = int(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)])
        horizon = _limit_horizon(horizon, int(ordered.sum()))
        counts, length = np.maximum(steps - horizon + 1, 0), embedding.delays + 1 + horizon
        offsets = counts.cumsum() - counts
        count = _count_windows(embedding, length, len(ordered), int(counts.sum()))
        initial = _space_evenly(torch.as_tensor(offsets[counts > 0]), count // 2).numpy()
        others = np.linspace(0, counts.sum() - 1, count - len(initial)).astype(int)
        # Half of the others are moved early, since transients are short and hard to forecast.
        indices = counts.cumsum().searchsorted(others[1::2], side="right")
        exponents = (np.arange(len(indices)) * GOLDEN_RATIO) % 1
        others[1::2] = offsets[indices] + (counts[indices] ** exponents).astype(int) - 1
        positions = np.union1d(initial, others)
        indices = counts.cumsum().searchsorted(positions, side="right")
        starts = zip(indices.tolist(), (positions - offsets[indices]).tolist(), strict=True)
        segments = [data.runs[index][start : start + length] for index, start in starts]
        windows = torch.as_tensor(np.concatenate(segments, dtype=np.float64))
        folds = torch.full((len(segments),), -1)
        return cls._from_windows(windows.unflatten(0, (-1, length)), folds, embedding)

    @classmethod
    def from_folds(
        cls, folds: TrajectoryKFold, embedding: StateEmbedding
    ) -> "CalibrationWindows | None":
        """Copy windows of the validation folds, whose angles are in continuous coordinates."""
        buffer, indices, delays = folds.buffer, folds.informative_indices, embedding.delays
        indices = indices[
            (buffer.past_counts[indices] >= delays) & (folds.sample_folds[indices] >= 0)
        ]
        if not len(indices):
            return None
        longest = buffer.future_counts[indices] + buffer.past_counts[indices] - delays
        horizon = min(int(longest.median()), int(buffer.future_counts[indices].max()))
        horizon = _limit_horizon(horizon, len(indices))
        indices = indices[buffer.future_counts[indices] >= horizon]
        initial = indices[buffer.past_counts[indices] == delays]
        count = _count_windows(embedding, delays + 1 + horizon, len(initial), len(indices))
        initial = _space_evenly(initial, count // 2)
        starts = torch.cat([initial, _space_evenly(indices, count - len(initial))]).unique()
        windows = buffer.gather_windows(starts, before=delays, after=horizon).cpu()
        windows = decode_angles(windows, embedding.angles)
        return cls._from_windows(windows, folds.sample_folds[starts], embedding)

    @classmethod
    @torch.no_grad()
    def _from_windows(
        cls, windows: Tensor, folds: Tensor, embedding: StateEmbedding
    ) -> "CalibrationWindows":
        if embedding.channel_count <= MAX_CHANNELS:
            return cls(windows, folds)
        states, errors = cls(windows, folds).encode_windows(embedding)
        # Channels that never vary, such as an image's background, would calibrate nothing.
        order = draw_permutation(embedding.channel_count)
        is_constant = (windows == windows[0, 0]).all(dim=0).all(dim=0)
        channels = order[is_constant[order].int().argsort(stable=True)[:MAX_CHANNELS]]
        return cls(windows[..., channels], folds, channels, states, errors)

    def encode_windows(self, embedding: StateEmbedding) -> tuple[Tensor, Tensor]:
        """Return the (window, 1 + horizon, state) states and the decoder's (channel,) RMS error."""
        if self.states is not None and self.reconstruction_std is not None:
            return self.states, self.reconstruction_std
        blocks = self.observations.split(MIN_WINDOWS)
        states = torch.cat([embedding.encode_trajectory(block) for block in blocks])
        errors = self.observations[:, embedding.delays :] - embedding.decode_states(states)
        return states, wrap_differences(errors, embedding.angles).square().mean(dim=(0, 1)).sqrt()


def _limit_horizon(horizon: int, pair_count: int) -> int:
    """Shorten a horizon until the data hold several disjoint windows."""
    return max(1, min(horizon, MAX_HORIZON, pair_count // MIN_SPACING))


def _count_windows(
    embedding: StateEmbedding, length: int, trajectory_count: int, start_count: int
) -> int:
    is_wide = embedding.channel_count > MAX_CHANNELS
    width = MAX_CHANNELS + embedding.dimension if is_wide else embedding.channel_count
    stored = (MAX_WIDE_VALUES if is_wide else MAX_STORED_VALUES) // width
    capacity = min(stored, MAX_READ_VALUES // embedding.channel_count) // length
    useful = max(2 * trajectory_count, start_count // MIN_SPACING)
    return min(max(MIN_WINDOWS, min(capacity, useful)), MAX_WINDOWS)


def _space_evenly(values: Tensor, count: int) -> Tensor:
    count = min(count, len(values))
    return values[torch.arange(count) * len(values) // max(count, 1)]
