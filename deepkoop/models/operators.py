"""Operators that advance a dictionary's features by one time step."""

import torch
from torch import Tensor, nn


class KoopmanOperator(nn.Module):
    """Maps features to the next features. A subclass defines ``compute_matrix`` or ``forward``.

    Args:
        output_matrix: (feature, state) reads the state from the features. An operator for
            ``train_model`` has none, since the decoder does that.

    Example:
        >>> import torch
        >>> import deepkoop as dk
        >>> class Diagonal(dk.KoopmanOperator):
        ...     def __init__(self, latent_dim):
        ...         super().__init__()
        ...         self.eigenvalues = torch.nn.Parameter(torch.ones(latent_dim))
        ...     def compute_matrix(self):
        ...         return torch.diag(self.eigenvalues)
    """

    output_matrix: Tensor

    def __init__(self, output_matrix: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("output_matrix", output_matrix)

    def compute_matrix(self) -> Tensor:
        """Return the (feature, feature) K, with ``lift(x_next) = lift(x) @ K``."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_matrix or forward.")

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        """Advance (..., feature) features under (..., control) controls, which K ignores."""
        return features @ self.compute_matrix()

    def forecast_states(self, features: Tensor, steps: int) -> Tensor:
        """Map (start, feature) to the (start, steps, state) linear forecast, without controls."""
        controls = features.new_zeros(len(features), steps, 0)
        return self.read_states(self.compute_rollout(features, controls))

    def compute_rollout(self, features: Tensor, controls: Tensor) -> Tensor:
        """Map (start, feature) and (start, step, control) to (start, step, feature)."""
        sequence = [features]
        for step_controls in controls.unbind(dim=-2):
            sequence.append(self(sequence[-1], step_controls))
        return torch.stack(sequence, dim=-2)[..., 1:, :]

    def read_states(self, features: Tensor) -> Tensor:
        """Map (..., feature) features to (..., state) states."""
        return features @ self.output_matrix


class LeastSquaresOperator(KoopmanOperator):
    """The EDMD operator ``K = basis @ transition``, kept in factors since K may be badly scaled.

    Args:
        basis: (feature, rank) gives functions that are orthonormal over the data.
        transition: (rank, feature) gives the next features from those functions.
        output_matrix: (feature, state) reads the state from the features.
        squared_singular_values: (rank,) the ridge at which each row of ``transition`` is halved.
    """

    basis: Tensor
    transition: Tensor
    squared_singular_values: Tensor

    def __init__(
        self,
        basis: Tensor,
        transition: Tensor,
        output_matrix: Tensor,
        squared_singular_values: Tensor,
    ) -> None:
        super().__init__(output_matrix)
        self.register_buffer("basis", basis)
        self.register_buffer("transition", transition)
        self.register_buffer("squared_singular_values", squared_singular_values)

    def compute_matrix(self) -> Tensor:
        return self.basis @ self.transition

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        return features @ self.basis @ self.transition

    @property
    def reduced_matrix(self) -> Tensor:
        """(rank, rank) the operator on the orthonormal functions. It has K's nonzero spectrum."""
        return self.transition @ self.basis

    def apply_ridge(
        self, ridge: float, constraints: tuple[Tensor, Tensor] | None = None
    ) -> "LeastSquaresOperator":
        """Return this unregularized operator with ridge regularization.

        With (row, feature) ``constraints = (inputs, outputs)``, the same objective is minimized
        subject to ``inputs @ K = outputs``.
        """
        values = self.squared_singular_values
        shrinkage = 1 + ridge / values[:, None]
        transition = self.transition / shrinkage
        if constraints is not None:
            inputs, weights = constraints[0] @ self.basis, shrinkage.rsqrt()
            violations = constraints[1] - inputs @ transition
            transition = transition + weights * torch.linalg.pinv(inputs * weights.T) @ violations
        return LeastSquaresOperator(self.basis, transition, self.output_matrix, values)

    def forecast_states(self, features: Tensor, steps: int, ridges: Tensor | None = None) -> Tensor:
        """Map (start, feature) to (start, steps, state), after the axis of any ``ridges``."""
        grid = self.basis.new_zeros(1) if ridges is None else ridges.to(self.basis)
        dimension, reduced = self.output_matrix.shape[1], self.reduced_matrix
        shrinkage = 1 / (1 + grid / self.squared_singular_values[:, None])
        shrinkage = shrinkage.repeat_interleave(dimension, dim=1)
        # Advancing the output matrix costs the same for any number of initial conditions.
        outputs = [shrinkage * (self.transition @ self.output_matrix).repeat(1, len(grid))]
        for _ in range(steps - 1):
            outputs.append(torch.mm(reduced, outputs[-1]).mul_(shrinkage))
        powers = torch.stack(outputs, dim=1)[:, :steps].unflatten(2, (len(grid), dimension))
        forecasts: Tensor = torch.tensordot(features @ self.basis, powers, dims=1).movedim(2, 0)
        return forecasts[0] if ridges is None else forecasts
