"""The parts of the shared encoder: a tanh trunk, and linear heads solved for by least squares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepkoop.models.dictionaries import Neural
from deepkoop.numerics.tensors import build_identity
from deepkoop.training.dictionaries.data import PairBatch
from deepkoop.training.dictionaries.module import lift_states

# Keeps a head finite when units of the last layer are linearly dependent.
HEAD_RIDGE = 1e-14


class Normalization(NamedTuple):
    """The constraint ``functional @ phi(points) = 1``, which excludes the zero function."""

    points: Tensor
    functional: Tensor


class Head:
    """The least-squares solution of ``phi(x_next) = eigenvalue * phi(x)`` in a trunk's span.

    Attributes:
        weights: (feature,) complex, on ``[1, standardized state, last layer]``.
        residual: (row,) complex: of the pairs, then of the constraint, then of the ridge.
    """

    def __init__(
        self, trunk: Neural, batch: PairBatch, constraint: Normalization, eigenvalue: Tensor
    ) -> None:
        self.trunk, self.batch = trunk, batch
        self.constraint, self.eigenvalue = constraint, eigenvalue
        count = batch.indices.shape[1]
        features, next_features = batch.gather_pairs(lift_states(trunk, batch.states) / count**0.5)
        constraint_row = constraint.functional @ lift_complex(trunk, constraint.points)
        ridge = HEAD_RIDGE**0.5 * build_identity(len(constraint_row), features)
        rows = torch.cat([next_features - eigenvalue * features, constraint_row[None], ridge])
        self._features, (self._basis, factor) = features, torch.linalg.qr(rows)
        right_side = self._basis[count, :, None].conj()
        self.weights: Tensor = torch.linalg.solve_triangular(factor, right_side, upper=True)[:, 0]
        self.residual = rows @ self.weights
        self.residual[count] -= 1

    def evaluate_pairs(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Return ``phi(x)`` and ``phi(x_next)`` for a batch's pairs."""
        return batch.gather_pairs(lift_complex(self.trunk, batch.states) @ self.weights)

    def compute_loss(self, batch: PairBatch) -> Tensor:
        """Return the mean of ``|phi(x_next) - eigenvalue * phi(x)|^2`` over a batch."""
        values, next_values = self.evaluate_pairs(batch)
        return (next_values - self.eigenvalue * values).abs().square().mean()

    def estimate_eigenvalue(self) -> Tensor:
        """Return the least-squares eigenvalue of ``phi`` on its own system's training pairs."""
        values, next_values = self.evaluate_pairs(self.batch)
        return torch.div(values.conj() @ next_values, values.norm() ** 2)

    def compute_jacobian(self) -> tuple[Tensor, Tensor]:
        """Return the residual's derivatives by the trunk's weights and by ``log(eigenvalue)``.

        The range of the head's design matrix is projected out (Kaufman's approximation).
        """
        count, last = len(self._features), self.weights[-self.trunk.outputs :]
        pairs = torch.stack(self.batch.gather_pairs(self.batch.states), dim=1)
        pair_weights = torch.stack([-self.eigenvalue * last, last]) / count**0.5
        points, functional = self.constraint
        (gradient,) = compute_trunk_jacobian(self.trunk, points[None], functional[:, None] * last)
        jacobian = last.new_zeros(len(self.residual), len(gradient) + 1)
        jacobian[:count, :-1] = compute_trunk_jacobian(self.trunk, pairs, pair_weights)
        jacobian[:count, -1] = -self.eigenvalue * (self._features.to(last.dtype) @ self.weights)
        jacobian[count, :-1] = gradient
        jacobian.addmm_(self._basis, self._basis.mH @ jacobian, alpha=-1)
        return jacobian[:, :-1], jacobian[:, -1]


def lift_complex(trunk: Neural, states: Tensor) -> Tensor:
    """Return ``lift_states`` with the dtype of a head's weights."""
    return lift_states(trunk, states).to(torch.cdouble)


def build_trunk(network: Neural, layers: Sequence[Tensor]) -> Neural:
    """Return a dictionary with ``network``'s scaling whose features are the last tanh layer."""
    width = network.hidden[-1]
    identity = build_identity(width + 1, layers[0])[:, :width]
    return network.replace_arguments(outputs=width, layers=[*layers, identity])


def attach_head(trunk: Neural, weights: Tensor) -> Neural:
    """Return a trunk with a head of (feature, output) weights on ``lift_states``'s columns."""
    bias, skip, head = weights.tensor_split([1, 1 + len(trunk.center)])
    layers = [*(layer.clone() for layer in trunk.layers[:-1]), torch.cat([head, bias])]
    return trunk.replace_arguments(outputs=weights.shape[1], layers=layers, skip=skip.clone())


def compute_trunk_jacobian(trunk: Neural, points: Tensor, weights: Tensor) -> Tensor:
    """Return the derivative of weighted sums of a trunk's features by its layers' entries.

    Automatic differentiation, row by row, takes several times as long.

    Args:
        trunk: A result of ``build_trunk``.
        points: (row, term, state).
        weights: (term, feature). A row is the sum over terms of ``weights @ features(point)``.

    Returns:
        (row, entry), with the layers flattened and concatenated.
    """
    layers, ones = list(trunk.layers)[:-1], points.new_ones(*points.shape[:-1], 1)
    inputs = [torch.cat([trunk.standardize_points(points), ones], dim=-1)]
    for layer in layers:
        inputs.append(torch.cat([(inputs[-1] @ layer).tanh(), ones], dim=-1))
    blocks, gradient = [], weights
    for depth in reversed(range(len(layers))):
        gradient = gradient * (1 - inputs[depth + 1][..., :-1].square())
        blocks.append((inputs[depth].mT.to(weights.dtype) @ gradient).flatten(1))
        gradient = gradient @ layers[depth][:-1].T.to(weights.dtype)
    return torch.cat(blocks[::-1], dim=1)
