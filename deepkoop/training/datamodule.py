"""The ``LightningDataModule`` of trajectory windows."""

import math
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.data.window_split import MIN_HORIZON, WindowSplit
from deepkoop.data.windows import WindowSampler
from deepkoop.numerics.tensors import Array
from deepkoop.training.loader import build_loader
from deepkoop.validation import check_integer

# The default batch holds about this many samples, or this many values, and at least these windows.
BATCH_SAMPLES, BATCH_VALUES, MIN_BATCH_SIZE = 2_048, 2**19, 8
# Few windows are fitted faster in smaller batches, down to this many samples.
MIN_BATCHES_PER_PASS, MIN_BATCH_SAMPLES = 10, 512
MAX_VALIDATION_BATCHES = 8
# Neighboring samples of a long window are redundant, so a loss that allows it gets about this many.
STRIDED_TARGET_COUNT = 5
# In standard deviations. Over a longer stride, the operator could alias a frequency.
MAX_STRIDE_LENGTH = 0.25


class TrajectoryDataModule(LightningDataModule):
    """Serves random windows of trajectories as ``TrajectoryBatch``es, in the user's units.

    Windows are read on demand, so memory-mapped data stay on disk. A batch depends only on the
    seed, the epoch and its index. Under DDP, the processes divide that same batch among them.

    Args:
        data: The trajectories.
        target: Those of a second system, for ``PairedKoopmanModule``. A batch is then a pair.
        validation: The validation trajectories of ``data``. By default a fifth of them, or the last
            fifth of a single one.
        horizon: The number of steps in a window. By default those in which the data move one
            standard deviation, from 10 to 50, or as many as the trajectories have.
        batch_size: The number of windows in a batch, over all processes. By default they hold about
            2,000 samples, and fewer of small data or large images.
        batches_per_epoch: The number of batches between two validations.
        delays: The number of earlier samples in a window. ``KoopmanModule`` sets its model's.
        seed: Fixes the split and the batches.
        loader_options: Further arguments of ``DataLoader``, such as ``num_workers``.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(np.sin(np.arange(100) / 5), dt=0.1)
        >>> loader = dk.TrajectoryDataModule(data, horizon=5, batch_size=16).train_dataloader()
        >>> next(iter(loader)).observations.shape
        torch.Size([16, 6, 1])
    """

    def __init__(
        self,
        data: Trajectories,
        target: Trajectories | None = None,
        *,
        validation: Trajectories | None = None,
        horizon: int | None = None,
        batch_size: int | None = None,
        batches_per_epoch: int = 100,
        delays: int = 0,
        seed: int = 0,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        for name, value in {"data": data, "target": target, "validation": validation}.items():
            if value is not None or name == "data":
                check_trajectories(value, name, allow_controls=True)
        self.datasets = [(data, validation)] + ([] if target is None else [(target, None)])
        self.horizon = None if horizon is None else check_integer("horizon", horizon)
        self.batch_size = None if batch_size is None else check_integer("batch_size", batch_size)
        self.batches_per_epoch = check_integer("batches_per_epoch", batches_per_epoch)
        self.seed, self.loader_options = check_integer("seed", seed, minimum=0), loader_options
        self.splits: list[WindowSplit] = []
        self.has_strided_loss = False
        self.set_delays(check_integer("delays", delays, minimum=0))

    def set_delays(self, delays: int) -> None:
        """Make each window start with ``delays`` samples of history."""
        if not self.splits or self.splits[0].delays != delays:
            self.splits = [WindowSplit(*x, delays, self.horizon, self.seed) for x in self.datasets]

    def get_stride(self, split: WindowSplit) -> int:
        """Return the number of steps between the samples of a window that the loss is given."""
        is_strided = self.has_strided_loss and split.horizon > MIN_HORIZON
        stride = min(split.horizon // STRIDED_TARGET_COUNT, MAX_STRIDE_LENGTH // split.step_length)
        return max(1, int(stride)) if is_strided else 1

    def train_dataloader(self) -> DataLoader[Any]:
        samplers = [(x.training, self._get_batch_size(x)) for x in self.splits]
        build_batch = partial(_draw_batch, samplers, self.seed, self._get_shard())
        count, trainer = self.batches_per_epoch, self.trainer
        if trainer and trainer.max_steps > 0:  # Lightning validates only after a whole epoch.
            count = min(count, trainer.max_steps * trainer.accumulate_grad_batches)
        return build_loader(build_batch, count, **self.loader_options)

    def val_dataloader(self) -> DataLoader[Any]:
        samplers = [(x.validation, self._get_batch_size(x)) for x in self.splits]
        count = min(MAX_VALIDATION_BATCHES, *(math.ceil(len(x) / size) for x, size in samplers))
        build_batch = partial(_select_batch, samplers, count, self._get_shard())
        return build_loader(build_batch, count, **self.loader_options)

    def _get_batch_size(self, split: WindowSplit) -> int:
        sample_count = min(BATCH_SAMPLES, BATCH_VALUES // split.data.dimension)
        length = 1 + split.horizon // self.get_stride(split)
        fraction_size = max(
            len(split.training) // MIN_BATCHES_PER_PASS, MIN_BATCH_SAMPLES // length
        )
        return self.batch_size or max(MIN_BATCH_SIZE, min(sample_count // length, fraction_size))

    def _get_shard(self) -> slice:
        trainer = self.trainer
        return (
            slice(0, None, 1)
            if not trainer
            else slice(trainer.global_rank, None, trainer.world_size)
        )


Samplers = list[tuple[WindowSampler, int]]


def _draw_batch(samplers: Samplers, seed: int, shard: slice, epoch: int, index: int) -> Any:
    generator = np.random.default_rng([seed, epoch, index])
    draws = [generator.choice(len(x), min(len(x), size), replace=False) for x, size in samplers]
    return _read_shards(samplers, draws, shard)


def _select_batch(samplers: Samplers, count: int, shard: slice, epoch: int, index: int) -> Any:
    selections = [sampler.space_indices(count * size)[index::count] for sampler, size in samplers]
    return _read_shards(samplers, selections, shard)


def _read_shards(
    samplers: Samplers, selections: list[Array], shard: slice
) -> TrajectoryBatch | list[TrajectoryBatch]:
    batches = [
        # Repeating the windows of a very small batch leaves no process without one.
        sampler.read_batch(np.resize(indices, max(len(indices), shard.step))[shard])
        for (sampler, _), indices in zip(samplers, selections, strict=True)
    ]
    return batches if len(batches) > 1 else batches[0]
