"""Gram matrices of consecutive pairs of rows, accumulated in one pass and in constant memory.

Gram matrices square the condition number. Where that would cost significant digits, blocks are
whitened before they are summed, which takes 1.5 times as long.
"""

from itertools import pairwise

import torch
from torch import Tensor

from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.tensors import build_identity, replace_zeros

# Plain sums keep nine digits while the normalized Gram matrix has no smaller eigenvalue.
MIN_GRAM_EIGENVALUE = 1e-7
# A block with a longer whitened column spans new directions, and updates the whitening factor.
MAX_WHITENED_NORM = 100.0
# Relative to each column's norm. Keeps the factor invertible when columns are dependent.
FACTOR_REGULARIZATION = 1e-9
# The norm given to a column that is still all zeros; its square does not underflow.
ZERO_COLUMN_NORM = 1e-100
# Symmetric and triangular products are computed in at least two strips of about this many columns,
# to skip their redundant half.
STRIP_WIDTH = 128


def compute_min_eigenvalue(gram: Tensor) -> float:
    """Return the smallest eigenvalue of a Gram matrix after normalizing its columns."""
    norms = replace_zeros(gram.diagonal().sqrt())
    scaled = gram / norms / norms[:, None]
    return float(torch.linalg.eigvalsh(scaled)[0]) if scaled.isfinite().all() else 0.0


class GramAccumulator:
    """Accumulates the Gram matrix of ``[row, next row]``.

    Args:
        samples: (sample, column) representative rows, which are not summed.
    """

    def __init__(self, samples: Tensor) -> None:
        size = samples.shape[1]
        # The blocks (row, row), (row, next row) and (next row, next row).
        self._sums = samples.new_zeros(3, size, size)
        strip_count = max(2, size // STRIP_WIDTH)
        self._strips = list(pairwise(size * i // strip_count for i in range(strip_count + 1)))

    def add_block(self, block: Tensor, ends: Tensor) -> None:
        """Add the pairs of a block.

        Args:
            block: (sample, column) concatenated segments of consecutive samples.
            ends: The index of each segment's last sample, at which no pair starts.
        """
        columns = self._transform_block(block)
        gram = self._compute_gram(columns)
        # Summing over all neighbors and subtracting those at the ends avoids copying the block.
        last, first = columns[:, ends], columns[:, (ends + 1) % len(block)]
        current, cross, following = self._sums
        current.add_(gram).addmm_(last, last.T, alpha=-1)
        cross.addmm_(columns[:, :-1], columns[:, 1:].T)
        cross.addmm_(last[:, :-1], first[:, :-1].T, alpha=-1)
        following.add_(gram).addmm_(first, first.T, alpha=-1)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the sums are finite, and accurate without whitening."""
        is_finite = bool(self._sums.isfinite().all())
        return is_finite and compute_min_eigenvalue(self._sums[0]) > MIN_GRAM_EIGENVALUE

    def compute_rows(self) -> Tensor:
        """Return least-squares rows for the columns ``[row, next row]``."""
        norms = self._sums[0].diagonal().sqrt()
        return _factorize_sums(self._sums / norms / norms[:, None], torch.diag(norms))

    def _transform_block(self, block: Tensor) -> Tensor:
        """Return the (column, sample) values to sum."""
        return block.T

    def _compute_gram(self, columns: Tensor) -> Tensor:
        gram = torch.empty_like(self._sums[0])
        for low, high in self._strips:
            gram[low:high, low:] = columns[low:high] @ columns[low:].T
            gram[high:, low:high] = gram[low:high, high:].T
        return gram


class WhitenedGramAccumulator(GramAccumulator):
    """Nearly as accurate as a QR decomposition, even for dependent columns.

    The more directions ``samples`` span, the fewer blocks need a QR decomposition of their own.
    """

    def __init__(self, samples: Tensor) -> None:
        super().__init__(samples)
        self._factor = ZERO_COLUMN_NORM * build_identity(samples.shape[1], samples)
        self._whitener = self._update_factor(samples)

    def compute_rows(self) -> Tensor:
        return _factorize_sums(self._sums, self._factor)

    def _transform_block(self, block: Tensor) -> Tensor:
        whitened = self._whiten_block(block)
        if not torch.linalg.vector_norm(whitened, dim=1).max() < MAX_WHITENED_NORM:
            previous_factor = self._factor
            self._whitener = self._update_factor(block)
            change = self._whitener @ previous_factor.T
            self._sums, whitened = change @ self._sums @ change.T, self._whiten_block(block)
        return whitened

    def _whiten_block(self, block: Tensor) -> Tensor:
        whitened = block.new_empty(block.T.shape)
        for low, high in self._strips:
            torch.mm(self._whitener[low:high, :high], block.T[:high], out=whitened[low:high])
        return whitened

    def _update_factor(self, block: Tensor) -> Tensor:
        """Add a block to the factor, and return the new whitener: its transposed inverse."""
        diagonal = torch.diag(FACTOR_REGULARIZATION * torch.linalg.vector_norm(block, dim=0))
        self._factor = compress_rows(torch.cat([block, diagonal, self._factor]))
        identity = build_identity(len(diagonal), block)
        whitener: Tensor = torch.linalg.solve_triangular(self._factor, identity, upper=True).T
        return whitener


def _factorize_sums(sums: Tensor, factor: Tensor) -> Tensor:
    """Return rows with these sums, times the factor that the columns were divided by."""
    gram, cross, next_gram = sums
    values, vectors = torch.linalg.eigh(gram)
    magnitude = values[-1] + next_gram.diagonal().max()
    keep = values > len(values) * torch.finfo(torch.float64).eps * magnitude
    roots, directions = values[keep, None].sqrt(), vectors.T[keep]
    explained = directions @ cross / roots
    values, vectors = torch.linalg.eigh(next_gram - explained.T @ explained)
    unexplained = values.clamp(min=0).sqrt()[:, None] * vectors.T
    rows = torch.cat([roots * directions, torch.zeros_like(unexplained)])
    return torch.cat([rows @ factor, torch.cat([explained, unexplained]) @ factor], dim=1)
