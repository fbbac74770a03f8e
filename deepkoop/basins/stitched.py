"""The block-diagonal operator of the stitching paper's section IV-C."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.data.observations import flatten_observations
from deepkoop.data.trajectories import Trajectories, check_compatible
from deepkoop.models.model import KoopmanModel
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics import tensors
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList, convert_like

# Without basins, a point belongs to the nearest block if its data are within this many standard
# deviations (in two dimensions), and every other block's are this many times further away.
MAX_BLOCK_DISTANCE, MIN_DISTANCE_RATIO = 0.6, 1.7


@dataclass(frozen=True, eq=False)
class StitchedModel:
    """One linear model for each invariant set. A point's features are zero in the other blocks.

    ``stitch`` and ``split`` return one. Its methods take (point, channel) rows or (point, time,
    channel) histories, and return a tensor for a tensor and a NumPy array otherwise.

    Attributes:
        blocks: The local models.
        labels: (trajectory,) the block of each trajectory, or -1; None if models were stitched.
        basins: Classifies new points. If None, they go to the block whose data are nearest.
        block_indices: The block of each attractor of ``basins``, or -1.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> dk.stitch(data, dictionary=dk.Monomials(2), ridge=0.0).lift([[2.0]])
        array([[0., 0., 0., 1., 2., 4.]])
    """

    blocks: tuple[KoopmanModel, ...]
    labels: Array | None
    basins: Basins | None
    block_indices: tuple[int, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The channels' names."""
        return self.blocks[0].names

    @property
    def dt(self) -> float:
        """The time that one step takes."""
        return self.blocks[0].dt

    @property
    def delays(self) -> int:
        """The number of samples before the latest one that a history must include."""
        return max(self.basins.delays if self.basins else 0, *(x.delays for x in self.blocks))

    @property
    def operator(self) -> Array:
        """(feature, feature) the block-diagonal K, with ``lift(x_next) = lift(x) @ K``."""
        return np.asarray(block_diag(*(block.operator for block in self.blocks)))

    @cached_property
    def spectrum(self) -> Spectrum:
        """The union of the blocks' spectra: the trusted modes, slowest first, then the others."""
        spectra = [block.spectrum for block in self.blocks]
        names = [x.name for x in dataclasses.fields(Spectrum) if x.name not in ("vectors", "dt")]
        fields = {name: np.concatenate([getattr(x, name) for x in spectra]) for name in names}
        key = np.where(fields["trusted"], -np.abs(fields["multipliers"]), fields["residuals"])
        order = np.lexsort([key.round(9), ~fields["trusted"]])
        vectors = torch.block_diag(*(spectrum.vectors for spectrum in spectra))[:, order]
        return Spectrum(**{x: fields[x][order] for x in names}, vectors=vectors, dt=self.dt)

    def assign(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return (point,) indices into ``blocks``; -1 if unclassified or out of distribution."""
        values, embedding = self._flatten_points(points).detach(), self.blocks[0].embedding
        if self.basins:
            labels = torch.tensor([*self.block_indices, -1])[self.basins.assign(values)]
        else:
            labels = self._find_nearest(embedding.decode_states(embedding.encode_points(values)))
        return convert_like(labels, points)

    def label(self, data: Trajectories) -> Array:
        """Return the block of each of some other trajectories, from its final state, or -1."""
        if self.basins:
            return np.array([*self.block_indices, -1])[self.basins.label(data)]
        check_compatible(data, self.names, self.dt)
        return self._find_nearest(tensors.as_tensor([x[-1] for x in data.runs])).numpy()

    def lift(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (point, feature) features; NaN rows for points that have no block."""
        sizes = [len(block.koopman_operator.output_matrix) for block in self.blocks]

        def lift_block(index: int, members: Tensor) -> Tensor:
            padding = sum(sizes[:index]), sum(sizes[index + 1 :])
            return torch.nn.functional.pad(self.blocks[index].lift(members), padding)

        return convert_like(self._apply_by_block(points, lift_block), points)

    def eigenfunctions(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return (point, mode) complex values in the spectrum's order, each zero off its set."""
        features = self.lift(self._flatten_points(points))
        return convert_like(tensors.multiply_complex(features, self.spectrum.vectors), points)

    def predict(self, starts: ArrayOrTensor | NestedList, steps: int) -> ArrayOrTensor:
        """Forecast linearly, each initial condition in its own block.

        Args:
            starts: (start, channel) initial conditions, or (start, time, channel) histories.
            steps: The forecast horizon.

        Returns:
            (start, steps + 1, channel) forecasts; NaN for an initial condition that has no block.

        Raises:
            DataError: If ``starts`` has the wrong shape or is not finite.
        """
        methods = [partial(block.predict, steps=steps, linear=True) for block in self.blocks]
        return convert_like(self._apply_by_block(starts, lambda k, x: methods[k](x)), starts)

    def __repr__(self) -> str:
        size, rule = len(self.spectrum.vectors), "basin" if self.basins else "the nearest data"
        lines = [f"Stitched operator, {size} x {size}; points are assigned by {rule}"]
        for index, block in enumerate(self.blocks):
            lines.append(
                f"block {index}: {block.dictionary}, {len(block.spectrum.vectors)} features, "
                f"eigenvalues at 1: {len(block.spectrum.unit_multipliers())}"
            )
        return "\n  ".join([*lines, *(repr(self.basins).splitlines() if self.basins else [])])

    def _flatten_points(self, points: tensors.Points) -> Tensor:
        return tensors.as_tensor(flatten_observations(points, self.names), "`points`").cpu()

    def _apply_by_block(
        self, points: tensors.Points, function: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Call ``function`` with each block's index and points, and merge the rows."""
        labels = self.assign(values := torch.atleast_2d(self._flatten_points(points)))
        parts = [function(index, values[labels == index]) for index in range(len(self.blocks))]
        result = parts[0].new_full((len(values), *parts[0].shape[1:]), torch.nan)
        for index, part in enumerate(parts):
            result[labels == index] = part
        return result

    def _find_nearest(self, samples: Tensor) -> Tensor:
        """Return the block whose data are clearly nearest to each sample, or -1."""
        supports = [block.embedding.decode_states(block.support_points) for block in self.blocks]
        scale = tensors.compute_std(torch.cat(supports))
        rows = [NearestNeighbors(points, scale).compute_distances(samples) for points in supports]
        distances = torch.stack([*rows, torch.full_like(rows[0], torch.inf)])
        first, second = distances.sort(dim=0).values[:2]
        is_near = first < MAX_BLOCK_DISTANCE * (len(scale) / 2) ** 0.5
        return distances.argmin(dim=0).where(is_near & (MIN_DISTANCE_RATIO * first < second), -1)
