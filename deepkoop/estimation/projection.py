"""The principal components of single samples, computed in blocks from data of any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from deepkoop.data.trajectories import Trajectories, concatenate_segments
from deepkoop.estimation.differences import DIFFERENCE_ORDER, NORMAL_MEDIAN
from deepkoop.estimation.pca import MIN_SINGULAR_VALUE_RATIO
from deepkoop.models.embedding import LatentEmbedding, LinearMap
from deepkoop.numerics.devices import CPU
from deepkoop.numerics.tensors import Array, compute_rms, draw_normal, replace_zeros

# The numbers of values that are read at once, that are read in one pass, and that a basis holds.
BLOCK_VALUES, PASS_VALUES, BASIS_VALUES = 2**20, 2**25, 2**24
MIN_PASS_ROWS, MAX_PASS_ROWS = 1_000, 30_000
PROJECTION_RANK, SUBSPACE_ITERATIONS = 128, 2
# One sample in this many is left out of the basis, so that some errors are those of new samples.
HOLDOUT_PERIOD = 16
# A channel's unit is its noise, but at least this fraction of its standard deviation.
MIN_NOISE_FRACTION = 0.003
# A longer axis is spatial, and its entries share a unit. A shorter one holds colors or variables.
MAX_VARIABLE_AXIS = 4
# A sample is unlike the training data if its reconstruction error exceeds both a multiple of a
# high quantile of theirs, and a fraction of their standard deviation.
ERROR_QUANTILE, ERROR_FACTOR, MIN_ERROR_LIMIT = 0.995, 1.5, 0.15
# A larger multiple of the median error shows a region in which an encoder folds the manifold.
MAX_MEDIAN_RATIO = 4.0


@dataclass(frozen=True)
class SampleReader:
    """Reads an even selection of the samples, in blocks.

    Attributes:
        data: The trajectories, which may be memory-mapped.
    """

    data: Trajectories

    def iterate_blocks(self, stride: int = 1) -> Iterator[Tensor]:
        """Yield every ``stride``-th sample as (row, channel) float64 copies."""
        size = max(8, BLOCK_VALUES // self.data.dimension)
        segments: list[Array] = []
        offset = row_count = 0
        for run in self.data.runs:
            rows, offset = run[offset::stride], (offset - len(run)) % stride
            for start in range(0, len(rows), size):
                segments.append(rows[start : start + size])
                if (row_count := row_count + len(segments[-1])) >= size:
                    yield concatenate_segments(segments, CPU)
                    segments, row_count = [], 0
        if segments:
            yield concatenate_segments(segments, CPU)

    @cached_property
    def stride(self) -> int:
        """The stride of a pass of bounded cost."""
        count = min(max(PASS_VALUES // self.data.dimension, MIN_PASS_ROWS), MAX_PASS_ROWS)
        return 1 + self.data.sample_count // (2 * count)

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The (channel,) means and standard deviations."""
        origin = torch.as_tensor(np.array(self.data.runs[0][0], dtype=np.float64))
        sums, count = origin.new_zeros(2, len(origin)), 0
        for block in self.iterate_blocks(self.stride):
            sums[0] += block.sub_(origin).sum(dim=0)
            sums[1] += block.square_().sum(dim=0)
            count += len(block)
        mean, mean_square = sums / count
        return origin + mean, (mean_square - mean**2).clamp(min=0).sqrt()

    @cached_property
    def noise(self) -> Tensor:
        """(channel,) an upper bound on the measurement noise, from differences in time."""
        data = self.data
        order = min(DIFFERENCE_ORDER, int(data.lengths.max()) - 1)
        counts = np.maximum(data.lengths - order, 0)
        count = min(int(counts.sum()), 2_000, max(16, 2 * BLOCK_VALUES // data.dimension))
        positions = np.random.default_rng(0).choice(counts.sum(), count, replace=False)
        indices = counts.cumsum().searchsorted(positions, side="right")
        starts = zip(indices, positions - (counts.cumsum() - counts)[indices], strict=True)
        weights = np.diff(np.eye(order + 1), order)[:, 0]
        differences = np.stack([weights @ data.runs[i][k : k + order + 1] for i, k in starts])
        median = torch.as_tensor(np.median(np.abs(differences), axis=0))
        return (median / NORMAL_MEDIAN / float(np.linalg.norm(weights))).minimum(self.moments[1])

    @cached_property
    def scale(self) -> Tensor:
        """(channel,) units in which the data have a mean variance of one, and similar noise.

        Dividing by the standard deviation would amplify a channel that holds only noise.
        """
        std, shape = self.moments[1], self.data.observation_shape
        axes = [axis for axis, length in enumerate(shape) if length > MAX_VARIABLE_AXIS]
        if len(shape) > 1 and axes:
            variances = std.square().reshape(shape).mean(dim=axes, keepdim=True)
            scale = variances.sqrt().expand(shape).flatten()
        else:
            scale = self.noise.hypot(MIN_NOISE_FRACTION * std)
        scale = replace_zeros(scale)
        return scale * (compute_rms(std / scale) or 1.0)

    def compute_basis(self, rank: int) -> Tensor:
        """Return up to ``rank`` orthonormal (channel, component) directions of the scaled data."""
        channel_count = self.data.dimension
        rank = min(rank, channel_count, max(16, BASIS_VALUES // channel_count))
        basis = draw_normal(channel_count, rank)
        for _ in range(SUBSPACE_ITERATIONS):
            product = torch.zeros_like(basis)
            for block in self._iterate_training_blocks():
                product.addmm_(block.T, block @ basis)
            del basis
            basis = torch.linalg.qr(product).Q
        scores = (block @ basis for block in self._iterate_training_blocks())
        variances, vectors = torch.linalg.eigh(sum(x.T @ x for x in scores))
        count = max(1, int((variances > MIN_SINGULAR_VALUE_RATIO**2 * variances[-1]).sum()))
        basis = basis @ vectors.flip(1)[:, :count]
        # The signs would otherwise depend on rounding.
        signs: Tensor = basis.gather(0, basis.abs().argmax(dim=0, keepdim=True)).sign()
        return signs.mul(basis)

    def compute_errors(self, embedding: LatentEmbedding) -> tuple[Tensor, Array]:
        """Return an embedding's (sample,) reconstruction errors, and their (channel,) RMS."""
        errors, squares = [], torch.zeros_like(embedding.std)
        for block in self.iterate_blocks(self.stride):
            block -= embedding.decode_states(embedding.encode_windows(block[:, None]))
            squares += block.square_().sum(dim=0)
            errors.append((block @ embedding.std**-2 / len(squares)).sqrt())
        return torch.cat(errors), (squares / sum(map(len, errors))).sqrt().numpy()

    def encode_trajectories(self, embedding: LatentEmbedding) -> Trajectories:
        """Return the trajectories of the codes of all the samples."""
        rows = torch.cat([embedding.encode_windows(x[:, None]) for x in self.iterate_blocks()])
        names = [f"z{index + 1}" for index in range(embedding.dimension)]
        runs = np.split(rows.numpy(), self.data.lengths.cumsum()[:-1])
        codes = Trajectories(runs, self.data.dt, names, periods=False)
        if self.data.control_names:
            return codes.replace_controls(self.data.controls, self.data.control_names)
        return codes

    def _iterate_training_blocks(self) -> Iterator[Tensor]:
        offset = 0
        for block in self.iterate_blocks(self.stride):
            block.sub_(self.moments[0]).div_(self.scale)
            block[(HOLDOUT_PERIOD - 1 - offset) % HOLDOUT_PERIOD :: HOLDOUT_PERIOD] = 0
            offset += len(block)
            yield block


def fit_projection(reader: SampleReader, min_rank: int = 0) -> LatentEmbedding:
    """Return an orthogonal projection of each sample on its principal subspace.

    A cosine transform mixes the components, so that each code holds a similar share of the signal
    and of the noise. Standardizing the codes then distorts nothing.
    """
    basis = reader.compute_basis(max(PROJECTION_RANK, min_rank))
    basis = basis @ torch.as_tensor(dct(np.eye(basis.shape[1]), type=4, norm="ortho"))
    modules, mean = (LinearMap(basis), LinearMap(basis.T)), reader.moments[0]
    return LatentEmbedding(reader.data.names, 0, mean, reader.scale, *modules, basis.shape[1])


def compute_error_limit(errors: Tensor, *, may_fold: bool = False) -> float:
    """Return the ``max_error`` for (sample,) reconstruction errors of data of unit variance.

    With ``may_fold``, training samples with outlying errors exceed the limit too.
    """
    typical = float(errors.quantile(ERROR_QUANTILE))
    if may_fold:
        typical = min(typical, MAX_MEDIAN_RATIO * float(errors.median()))
    return math.hypot(ERROR_FACTOR * typical, MIN_ERROR_LIMIT)
