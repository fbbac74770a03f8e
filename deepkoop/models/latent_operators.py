"""Operators that are trained with an encoder, and act on its latent vectors."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor, nn

from deepkoop.exceptions import ArgumentError
from deepkoop.models.networks import MLP
from deepkoop.models.operators import KoopmanOperator
from deepkoop.numerics.moments import prepend_ones, solve_normal_equations
from deepkoop.numerics.tensors import build_identity
from deepkoop.validation import check_integer, check_positive


class LatentOperator(KoopmanOperator):
    """``z_next = z @ K + controls @ B``, whose parameters are built when the sizes are known."""

    def __init__(self) -> None:
        super().__init__()
        self.latent_dim = 0

    def build_parameters(self, latent_dim: int, control_count: int, step_length: float) -> None:
        """Create the parameters.

        Args:
            latent_dim: The size of the latent vector.
            control_count: The number of controls.
            step_length: The data's RMS change in one step, in standard deviations. It is the unit
                of the parameters, so that one learning rate suits any time step.
        """
        self.latent_dim, self.step_length = latent_dim, step_length
        self.control_weights = (
            nn.Parameter(torch.zeros(control_count, latent_dim)) if control_count else None
        )

    @property
    def control_count(self) -> int:
        """The number of controls that the parameters were built for."""
        return 0 if self.control_weights is None else len(self.control_weights)

    def compute_forcing(self, controls: Tensor) -> Tensor | None:
        """Return the term, if any, that (..., control) controls add to the next latent vector."""
        if self.control_weights is None:
            return None
        return controls @ (self.step_length * self.control_weights)

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        return self.compute_rollout(features, controls[..., None, :])[..., 0, :]

    def compute_rollout(self, features: Tensor, controls: Tensor) -> Tensor:
        matrix, forcing, sequence = self.compute_matrix(), self.compute_forcing(controls), []
        for step in range(controls.shape[-2]):
            features = features @ matrix
            features = features if forcing is None else features + forcing[..., step, :]
            sequence.append(features)
        return torch.stack(sequence, dim=-2)


class LinearOperator(LatentOperator):
    """A trainable matrix, which starts as the identity.

    Example:
        >>> import deepkoop as dk
        >>> operator = dk.LinearOperator()
    """

    def build_parameters(self, latent_dim: int, control_count: int, step_length: float) -> None:
        super().build_parameters(latent_dim, control_count, step_length)
        self.weights = nn.Parameter(torch.zeros(latent_dim, latent_dim))

    def compute_matrix(self) -> Tensor:
        return build_identity(self.latent_dim, self.weights) + self.step_length * self.weights


class StableOperator(LatentOperator):
    """A trainable matrix whose norm is at most 1 for any parameters, so no forecast grows.

    It is the Cayley transform ``(I - A)^-1 (I + A)`` of ``A = S - S.T - D @ D.T``. Every stable
    matrix is similar to one of these, and the encoder absorbs the similarity.

    Example:
        >>> import deepkoop as dk
        >>> operator = dk.StableOperator()
    """

    def build_parameters(self, latent_dim: int, control_count: int, step_length: float) -> None:
        super().build_parameters(latent_dim, control_count, step_length)
        self.rotation = nn.Parameter(torch.zeros(latent_dim, latent_dim))
        self.damping = nn.Parameter(0.3 * torch.eye(latent_dim))  # Zero has no gradient.

    def compute_matrix(self) -> Tensor:
        generator = self.rotation - self.rotation.T - self.damping @ self.damping.T
        generator = generator * (self.step_length / 2)
        identity = build_identity(self.latent_dim, generator)
        matrix: Tensor = torch.linalg.solve_ex(identity - generator, identity + generator).result
        return matrix


class EDMDOperator(LatentOperator):
    """The affine map that fits a batch best, solved for inside the loss and differentiated.

    In evaluation mode it is the solution for the training data. Under DDP, every process solves
    the normal equations of the whole batch.

    Args:
        ridge: The L2 regularization, for latent vectors of about unit size.

    Example:
        >>> import deepkoop as dk
        >>> operator = dk.EDMDOperator(ridge=1e-6)
    """

    weights: Tensor

    def __init__(self, ridge: float = 1e-8) -> None:
        super().__init__()
        self.ridge = check_positive("ridge", ridge)

    def build_parameters(self, latent_dim: int, control_count: int, step_length: float) -> None:
        self.latent_dim = latent_dim
        # The rows are for the constant, the latent vector and the controls.
        weights = torch.eye(1 + latent_dim + control_count, dtype=torch.float64)
        self.register_buffer("weights", weights[:, 1 : 1 + latent_dim].clone())

    @property
    def control_count(self) -> int:
        return len(self.weights) - 1 - self.latent_dim

    def fit_pairs(self, features: Tensor, controls: Tensor, next_features: Tensor) -> Self:
        """Return a copy that is fitted to (pair, latent) vectors, their controls and successors."""
        inputs, fitted = prepend_ones(torch.cat([features, controls], dim=-1)), copy(self)
        fitted._buffers = {"weights": solve_normal_equations(inputs, next_features, self.ridge)}
        return fitted

    def compute_matrix(self) -> Tensor:
        return self.weights[1 : 1 + self.latent_dim]

    def compute_forcing(self, controls: Tensor) -> Tensor:
        return self.weights[0] + controls @ self.weights[1 + self.latent_dim :]


class StateDependentOperator(LatentOperator):
    """Eigenvalues that a network computes from the state (Lusch, Kutz and Brunton, 2018).

    Each complex pair of latent coordinates is rotated and scaled, and each real one scaled. The
    network sees the pairs' squared radii and the real coordinates, so a frequency can depend on an
    amplitude, which a continuous spectrum needs. ``compute_matrix`` is the limit at the origin.

    Args:
        complex_pairs: The number of complex conjugate pairs of eigenvalues.
        real_count: The number of real eigenvalues. The latent dimension is ``2 * complex_pairs +
            real_count``.
        hidden: The widths of the network's hidden layers.

    Example:
        >>> import deepkoop as dk
        >>> operator = dk.StateDependentOperator(complex_pairs=1)
    """

    def __init__(
        self, complex_pairs: int = 1, real_count: int = 0, hidden: Sequence[int] = (32,)
    ) -> None:
        super().__init__()
        self.complex_pairs = check_integer("complex_pairs", complex_pairs, minimum=0)
        self.real_count = check_integer("real_count", real_count, minimum=0)
        self.required_dim = check_integer(
            "2 * complex_pairs + real_count", 2 * complex_pairs + real_count
        )
        self.network = MLP(hidden)

    def build_parameters(self, latent_dim: int, control_count: int, step_length: float) -> None:
        if latent_dim != self.required_dim:
            raise ArgumentError(
                f"`operator` has complex_pairs={self.complex_pairs} and real_count="
                f"{self.real_count}, so it needs latent vectors of shape ({self.required_dim},); "
                f"the encoder gives ({latent_dim},)."
            )
        super().build_parameters(latent_dim, control_count, step_length)
        self.network.build_layers((self.complex_pairs + self.real_count,), (latent_dim,))
        for parameter in self.network.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def compute_exponents(self, features: Tensor) -> Tensor:
        """Return the eigenvalues' logarithms at (..., latent) vectors. Divided by dt, the rates.

        Returns:
            (..., complex_pairs + real_count) complex values, one of each conjugate pair first.
        """
        real, imaginary, others = self._split_coordinates(features)
        growth, angles = self._compute_steps(torch.cat([real**2 + imaginary**2, others], dim=-1))
        return torch.complex(growth, nn.functional.pad(angles, (0, self.real_count)))

    def compute_matrix(self) -> Tensor:
        identity = build_identity(self.latent_dim, next(self.network.parameters()))
        growth, angles = self._compute_steps(
            identity.new_zeros(self.latent_dim - self.complex_pairs)
        )
        return self._transform_coordinates(identity, growth, angles)

    def compute_rollout(self, features: Tensor, controls: Tensor) -> Tensor:
        if (forcing := self.compute_forcing(controls)) is None:
            return self._rotate_freely(features, controls.shape[-2])
        sequence = [features]
        for term in forcing.unbind(dim=-2):
            sequence.append(self._rotate_freely(sequence[-1], 1)[..., 0, :] + term)
        return torch.stack(sequence[1:], dim=-2)

    def _rotate_freely(self, features: Tensor, steps: int) -> Tensor:
        """Return (..., steps, latent) vectors. Only the invariants need a loop over the steps."""
        real, imaginary, others = self._split_coordinates(features)
        invariants = torch.cat([real**2 + imaginary**2, others], dim=-1)
        invariants = invariants.reshape(-1, invariants.shape[-1])
        powers = features.new_tensor([2.0] * self.complex_pairs + [1.0] * self.real_count)
        powers, outputs = powers * self.step_length, [self.network.layers(invariants)]
        for _ in range(steps - 1):
            invariants = invariants * (outputs[-1][:, : len(powers)] * powers).exp()
            outputs.append(self.network.layers(invariants))
        totals = (self.step_length * torch.stack(outputs, dim=1)).cumsum(dim=1)
        totals = totals.reshape(*features.shape[:-1], steps, self.latent_dim)
        growth, angles = totals.tensor_split([len(powers)], dim=-1)
        return self._transform_coordinates(features[..., None, :], growth, angles)

    def _compute_steps(self, invariants: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.step_length * self.network(invariants.reshape(-1, invariants.shape[-1]))
        growth, angles = outputs.reshape(*invariants.shape[:-1], -1).tensor_split(
            [invariants.shape[-1]], dim=-1
        )
        return growth, angles

    def _split_coordinates(self, features: Tensor) -> tuple[Tensor, ...]:
        return features.tensor_split([self.complex_pairs, 2 * self.complex_pairs], dim=-1)

    def _transform_coordinates(self, features: Tensor, growth: Tensor, angles: Tensor) -> Tensor:
        real, imaginary, others = self._split_coordinates(features)
        pair_scale, scale = growth.exp().tensor_split([self.complex_pairs], dim=-1)
        cosines, sines = pair_scale * angles.cos(), pair_scale * angles.sin()
        rotated = [cosines * real - sines * imaginary, sines * real + cosines * imaginary]
        return torch.cat([*rotated, scale * others], dim=-1)


class ModuleOperator(KoopmanOperator):
    """Any module from a latent vector to the next, which gets the controls as further columns."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        outputs: Tensor = self.module(torch.cat([features, controls], dim=-1))
        return outputs
