"""Simulating a flow map with its measurement noise, process noise and own error."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepkoop.models.residuals import MIN_Z_SCORE, ResidualVariances
from deepkoop.numerics.centers import find_nearest_centers
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import RowFunction, compute_std, draw_normal, replace_zeros

# The state space is divided into cells, each with its own distribution of residuals.
MAX_CELLS, MIN_CELL_SIZE = 64, 30


@dataclass(frozen=True)
class ErrorModel:
    """The random parts of one step, in a model's states.

    Process noise is resampled from the residuals of nearby states, so it need not be normal or
    constant. A flow map's own error is smooth along an orbit, so a sample keeps its direction.

    Attributes:
        centers: (cell, state).
        scale: (state,) the unit of the distance to them.
        offsets: (cell + 1,) the range of ``innovations`` that belongs to each cell.
        innovations: (row, state) process noise, sorted by cell.
        persistent_std: (cell, state) the flow map's error.
        measurement_std: (state,) the noise of a measured state.
    """

    centers: Tensor
    scale: Tensor
    offsets: Tensor
    innovations: Tensor
    persistent_std: Tensor
    measurement_std: Tensor

    @classmethod
    def from_gaussians(cls, process_std: Tensor, measurement_std: Tensor) -> "ErrorModel":
        """Return constant, normal noise of the given (state,) standard deviations."""
        innovations = draw_normal(1_000, len(process_std)).to(process_std) * process_std
        innovations, zeros = torch.cat([innovations, -innovations]), 0 * innovations[:1]
        offsets = torch.tensor([0, len(innovations)])
        return cls(zeros, 1 + zeros[0], offsets, innovations, zeros, measurement_std)

    @classmethod
    def from_windows(
        cls, flow_map: RowFunction, windows: Tensor, residuals: Tensor
    ) -> "ErrorModel":
        """Estimate from (window, time, state) states and the residuals of their time - 1 steps."""
        states, flat = windows[:, :-1].flatten(0, 1), residuals.flatten(0, 1)
        scale, total = compute_std(states), replace_zeros(flat.square().mean(dim=0))
        dynamic, persistent, measurement = total, 0 * total, 0 * total
        if windows.shape[1] > 3:
            triples = windows.unfold(1, 3, 1).mT.flatten(0, 1)
            triples = triples[_find_distinct_rows(triples.flatten(1))]
            variances = ResidualVariances.from_triples(flow_map, triples)
            measurement, has_noise = variances.measurement, variances.measurement > 0
            is_significant = variances.dynamic > MIN_Z_SCORE * variances.dynamic_error
            dynamic = total * variances.dynamic / replace_zeros(variances.total)
            dynamic = dynamic.where(is_significant | ~has_noise, 0.0)
            # Neither kind of white noise correlates residuals that are two steps apart.
            persistent = (residuals[:, 2:] * residuals[:, :-2]).mean(dim=(0, 1)).minimum(dynamic)
            persistent = persistent * (persistent > MIN_Z_SCORE * total / len(triples) ** 0.5)
        distinct = _find_distinct_rows(torch.cat([states, flat], dim=1))
        states, flat = states[distinct], flat[distinct]
        centers = states[select_farthest_points(states / scale, MAX_CELLS)]
        counts = _assign_cells(states, centers, scale).bincount(minlength=len(centers))
        centers = centers[counts >= min(MIN_CELL_SIZE, int(counts.max()))]
        labels = _assign_cells(states, centers, scale)
        cells = [flat[labels == index] for index in range(len(centers))]
        offsets = torch.tensor([0, *map(len, cells)]).cumsum(0)
        # A cell's mean residual is sampling error, which would add a drift.
        innovations = torch.cat([cell - cell.mean(dim=0) * (len(cell) > 1) for cell in cells])
        innovations *= ((dynamic - persistent) / total).sqrt()
        local_variances = torch.stack([cell.square().mean(dim=0) for cell in cells])
        persistent_std = (local_variances * persistent / total).sqrt()
        return cls(centers, scale, offsets, innovations, persistent_std, measurement.sqrt())

    def draw_disturbances(self, states: Tensor, directions: Tensor, rng: Generator) -> Tensor:
        """Return what one step adds to (..., state) states, given their fixed normal directions."""
        cells = _assign_cells(states, self.centers, self.scale)
        first, stop = self.offsets[cells], self.offsets[cells + 1]
        rows = first + (torch.as_tensor(rng.random(cells.shape)) * (stop - first)).long()
        return torch.addcmul(self.innovations[rows], self.persistent_std[cells], directions)

    def add_measurement_noise(self, states: Tensor, rng: Generator) -> Tensor:
        """Return (..., state) states with new measurement noise."""
        return add_normal_noise(states, self.measurement_std, rng)


def add_normal_noise(values: Tensor, std: Tensor, rng: Generator) -> Tensor:
    """Return (..., column) values plus independent noise of a (column,) standard deviation."""
    if not std.any():
        return values
    return torch.addcmul(values, torch.as_tensor(rng.standard_normal(values.shape)).to(values), std)


def _assign_cells(states: Tensor, centers: Tensor, scale: Tensor) -> Tensor:
    """Return the index of the nearest center to each (..., state) state, on the CPU."""
    return find_nearest_centers(*((x - centers[0]) / scale for x in (states, centers)))


def _find_distinct_rows(rows: Tensor) -> Tensor:
    """Return one index for each distinct row, since overlapping windows repeat samples."""
    keys = (rows.cpu() / compute_std(rows).cpu() * draw_normal(rows.shape[1])).sum(dim=1)
    return torch.as_tensor(np.sort(np.unique(keys.numpy(), return_index=True)[1]))
