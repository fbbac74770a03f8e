"""The samples of a system with controls: their folds, their regressors and their limits."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.models.control_maps import InputWindow

# Folds are whole trajectories if each fold gets this many. Otherwise they are blocks of time.
MIN_TRAJECTORIES_PER_FOLD = 2
# A channel saturates at an extreme that it holds, while the controls change, in this fraction of
# all samples and this many times more often than it takes the next value.
MIN_SATURATED_FRACTION, MIN_SATURATION_RATIO = 0.005, 5


@dataclass(frozen=True, eq=False)
class Layout:
    """How the state and the inputs of a step are formed from the samples.

    Attributes:
        delays: The number of output samples before the latest one.
        window: The rows of the controls.
        encoder: (delays + 1, channel + control, hidden) maps a history to hidden coordinates. With
            it, the state is ``[hidden, latest outputs]``. Without, it is the outputs' history.
    """

    delays: int
    window: InputWindow
    encoder: Tensor | None = None

    @property
    def history(self) -> int:
        """The number of samples that must precede an initial condition."""
        return max(self.delays, self.window.delays)


@dataclass(frozen=True)
class ControlledSamples:
    """A buffer of outputs and controls, split for cross-validation.

    Attributes:
        buffer: Its columns are the outputs and then the controls.
        channel_count: The number of outputs.
        folds: (sample,) the fold of each sample.
        time_scale: The number of steps in which the outputs change appreciably.
        seed: Fixes the subsampling.
        scale: (channel,) the unit of the outputs' errors; by default their standard deviations.
    """

    buffer: SampleBuffer
    channel_count: int
    folds: Tensor
    time_scale: int
    seed: int
    scale: Tensor

    @classmethod
    def from_trajectories(
        cls, data: Trajectories, fold_count: int, seed: int, device: torch.device
    ) -> "ControlledSamples":
        """Copy the data. Raises a ``DataError`` if they are too few for a linear model."""
        runs = [np.hstack(pair) for pair in zip(data.runs, data.controls, strict=True)]
        joined, count = Trajectories(runs, data.dt, periods=False), data.dimension
        buffer = SampleBuffer.from_trajectories(joined, seed=seed, device=device)
        is_start = buffer.future_counts > 0
        pair_count, min_count = int(is_start.sum()), max(2 * joined.dimension + 2, fold_count)
        if pair_count < min_count:
            raise DataError(
                f"A fit of {count} states and {len(data.control_names)} controls needs at least "
                f"{min_count} pairs of consecutive samples; `data` has {pair_count}."
            )
        outputs = replace(buffer, values=buffer.values[:, :count], names=data.names)
        splitter = TrajectoryKFold(outputs, seed=seed, max_folds=fold_count)
        folds, max_length = splitter.sample_folds, int(buffer.future_counts.max())
        is_few = max_length * MIN_TRAJECTORIES_PER_FOLD * fold_count > pair_count
        if is_few or splitter.fold_count < fold_count:
            folds = (is_start.cumsum(0) - 1).clamp(min=0) * fold_count // pair_count
        return cls(buffer, count, folds, splitter.time_scale, seed, outputs.scale)

    @property
    def control_count(self) -> int:
        return self.buffer.values.shape[1] - self.channel_count

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def remaining_steps(self) -> Tensor:
        """(sample,) the number of steps that follow each sample in its trajectory and its fold."""
        counts = self.folds.unique_consecutive(return_counts=True)[1]
        ends = counts.cumsum(0).repeat_interleave(counts)
        steps = self.buffer.future_counts.minimum(ends - torch.arange(len(ends)))
        return steps * (self.folds >= 0)

    @cached_property
    def is_control_changing(self) -> Tensor:
        """(sample,) whether the controls of the next sample differ."""
        controls = self.buffer.values[:, self.channel_count :]
        return (controls != controls.roll(-1, 0)).any(dim=1).cpu() & (self.buffer.future_counts > 0)

    @cached_property
    def limits(self) -> Tensor | None:
        """(2, channel) the bounds at which outputs saturate; None if none does."""
        outputs = self.buffer.values[:, : self.channel_count]
        limits = torch.stack([-self._find_ceilings(-outputs), self._find_ceilings(outputs)])
        return limits if limits.isfinite().any() else None

    def get_limits(self, column_count: int) -> Tensor | None:
        """Return ``limits`` for columns of which the last are the outputs."""
        if self.limits is None:
            return None
        unbounded = self.limits.new_tensor([[-torch.inf], [torch.inf]])
        return torch.cat([unbounded.expand(2, column_count - self.channel_count), self.limits], 1)

    def gather_states(self, layout: Layout, indices: Tensor) -> Tensor:
        """Return the (index, state) states at some samples."""
        histories = self.buffer.gather_windows(indices, before=layout.delays)
        outputs = histories[..., : self.channel_count]
        if layout.encoder is None:
            return outputs.flatten(1)
        return torch.cat([histories.flatten(1) @ layout.encoder.flatten(0, 1), outputs[:, -1]], 1)

    def gather_inputs(self, layout: Layout, indices: Tensor, steps: int) -> Tensor:
        """Return the (index, step, input) inputs. Past a trajectory's end they are arbitrary."""
        controls = self.gather_rows(indices, layout.window.delays, steps)[..., self.channel_count :]
        return layout.window.stack_inputs(controls, layout.window.delays)

    def gather_regressors(self, layout: Layout, indices: Tensor) -> Tensor:
        """Return the (index, state + input) regressors of the steps from some samples."""
        inputs = self.gather_inputs(layout, indices, 1)[:, 0]
        return torch.cat([self.gather_states(layout, indices), inputs], dim=1)

    def gather_rows(self, indices: Tensor, before: int, after: int) -> Tensor:
        """Return (index, time, column) windows, which may extend past a trajectory's end."""
        times = indices[:, None] + torch.arange(-before, after + 1)
        return self.buffer.values[times.clamp(max=len(self.folds) - 1)]

    def select_pairs(self, history: int, budget: int) -> Tensor:
        """Return up to ``budget`` samples with ``history`` samples before them, and one after."""
        indices = self.buffer.subsample_indices(budget, before=history, seed=self.seed)
        if self.limits is None:
            return indices
        # A saturated output is only a bound on the regression's target.
        targets = self.buffer.values[indices + 1, : self.channel_count]
        return indices[((targets > self.limits[0]) & (targets < self.limits[1])).all(dim=1).cpu()]

    def _find_ceilings(self, outputs: Tensor) -> Tensor:
        """Return each channel's maximum if it saturates there, and else infinity."""
        is_top = outputs == (top := outputs.amax(dim=0))
        is_held = is_top & is_top.roll(-1, 0) & self.is_control_changing[:, None].to(outputs.device)
        others = outputs.masked_fill(is_top, -torch.inf)
        min_count = MIN_SATURATION_RATIO * (others == others.amax(dim=0)).sum(dim=0)
        min_count = min_count.clamp(min=MIN_SATURATED_FRACTION * len(outputs))
        # A rig at rest before its excitation starts also holds a value, but never returns to it.
        is_reached = is_top.roll(-1, 0) & ~is_top
        is_reached = is_reached[self.buffer.future_counts > 0].any(dim=0)
        return top.where((is_held.sum(dim=0) >= min_count) & is_reached, torch.inf)
