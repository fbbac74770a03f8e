"""Losses: any callable from a ``ModelOutput`` and its ``TrajectoryBatch`` to a scalar.

Both are standardized, and ``batch.observations[:, k]`` is the target of ``reconstructions[:, k]``
and of ``predictions[:, k - 1]``. Each class wraps a function of tensors. Under DDP, those functions
return the value for the whole batch on every process.

Example:
    >>> import deepkoop as dk
    >>> def compute_sparsity(output, batch):
    ...     return output.features.abs().mean()
    >>> terms = {"prediction": dk.losses.PredictionLoss(), "sparsity": compute_sparsity}
    >>> loss = dk.losses.WeightedSum(terms, weights={"sparsity": 1e-3})
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.models.autoencoder import select_pairs
from deepkoop.models.outputs import ModelOutput
from deepkoop.numerics import moments
from deepkoop.numerics.tensors import build_identity
from deepkoop.validation import check_boolean, check_integer, check_positive

# Keeps a logarithm finite on data that are predicted exactly.
MIN_ERROR = 1e-22


class Loss(Protocol):
    """A differentiable scalar. A ``torch.nn.Module``'s own parameters are trained too."""

    def __call__(self, output: ModelOutput, batch: TrajectoryBatch, /) -> Tensor: ...


def compute_mean_squared_error(
    values: Tensor, targets: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the mean of ``(values - targets)^2``, where a mask of the leading axes holds."""
    squares = (values - targets).square()
    if mask is None:
        return moments.divide_sums(squares.sum(), squares.numel())
    means = squares.reshape(*mask.shape, -1).mean(dim=-1)
    return moments.divide_sums(means.where(mask, 0.0).sum(), mask.sum())


def compute_linearity_error(
    predicted: Tensor, features: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the mean squared error of (..., latent) predictions, over the features' variance.

    Without that division, an encoder could lower the error by shrinking its output.
    """
    rows = features.flatten(0, -2) if mask is None else features[mask]
    variance = compute_mean_squared_error(rows, moments.divide_sums(rows.sum(dim=0), len(rows)))
    return compute_mean_squared_error(predicted, features, mask) / (variance + MIN_ERROR)


def compute_consistency_error(forward: Tensor, backward: Tensor) -> Tensor:
    """Return how far two (latent, latent) matrices are from being inverses.

    This is the sum over k of ``|(F B - I)[:k, :k]|^2 + |(B F - I)[:k, :k]|^2``, each over ``2 k``
    (Azencot, Erichson, Lin and Mahoney, 2020).
    """
    identity = build_identity(len(forward), forward)
    squares = (forward @ backward - identity).square() + (backward @ forward - identity).square()
    leading_sums = squares.cumsum(dim=0).cumsum(dim=1).diagonal()
    return (leading_sums / (2 * identity.diagonal().cumsum(dim=0))).sum()


def compute_vamp_score(features: Tensor, next_features: Tensor, ridge: float = 1e-6) -> Tensor:
    """Return the VAMP-2 score of (pair, latent) values and the constant (Wu and Noé, 2020).

    It is ``|C00^-1/2 C01 C11^-1/2|^2``, the sum of the squared singular values of the Koopman
    operator on their span, from 1 to 1 + latent. ``ridge`` is a fraction of each variance.
    """
    whitened = []
    for values in (features.double(), next_features.double()):
        centered = values - moments.divide_sums(values.sum(dim=0), len(values))
        variances = moments.divide_sums(centered.square().sum(dim=0), len(values))
        standardized = centered * (variances + MIN_ERROR).rsqrt()
        whitened.append(standardized @ moments.compute_whitening(standardized, ridge))
    return 1 + moments.compute_gram(*whitened).square().sum()


def compute_edmd_residual(
    features: Tensor, next_features: Tensor, operator: Tensor | None = None
) -> Tensor:
    """Return the mean of ``|next_features - features @ K|^2`` over (pair, feature) rows.

    Without an ``operator``, K is solved for, and the norm is that of a basis that is orthonormal on
    ``features``: the plain norm would favor features that shrink or duplicate each other.
    """
    if operator is None:
        whitening = moments.compute_whitening(features)
        features, next_features = features.double() @ whitening, next_features.double() @ whitening
        operator = moments.solve_normal_equations(features.detach(), next_features.detach())
    return compute_mean_squared_error(features @ operator, next_features) * len(operator)


class ReconstructionLoss(nn.Module):
    """The mean squared error of decoding each encoded observation."""

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        return compute_mean_squared_error(output.reconstructions, batch.observations, batch.mask)


class PredictionLoss(nn.Module):
    """The mean squared error of the decoded forecast, over its first ``steps`` or all of them."""

    def __init__(self, steps: int | None = None) -> None:
        super().__init__()
        self.steps = None if steps is None else check_integer("steps", steps)

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        values = output.predictions, batch.observations[:, 1:], batch.mask[:, 1:]
        return compute_mean_squared_error(*(x[:, : self.steps] for x in values))


class LinearityLoss(nn.Module):
    """``compute_linearity_error`` of the advanced latent vectors against the encoded ones."""

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        predicted, features = output.predicted_features, output.features[:, 1:]
        return compute_linearity_error(predicted, features, batch.mask[:, 1:])


class ConsistencyLoss(nn.Module):
    """Trains a backward matrix, and requires it to be the inverse of the operator's.

    The loss is the latent error of one backward step, plus ``weight`` times
    ``compute_consistency_error``. It suits systems that are reversible and have no controls.
    """

    def __init__(self, weight: float = 0.01) -> None:
        super().__init__()
        self.weight = check_positive("weight", weight)
        self.backward_matrix = nn.UninitializedParameter()

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        assert output.operator is not None
        try:
            matrix = output.operator.compute_matrix()
        except NotImplementedError as error:
            message = "ConsistencyLoss needs an `operator` that defines compute_matrix."
            raise ArgumentError(message) from error
        if isinstance(self.backward_matrix, nn.UninitializedParameter):
            self.backward_matrix.materialize(matrix.shape, matrix.device, output.features.dtype)
            nn.init.eye_(self.backward_matrix)
        if self.backward_matrix.shape != matrix.shape:
            raise ArgumentError(
                f"This ConsistencyLoss has a matrix of shape {tuple(self.backward_matrix.shape)}, "
                f"and `operator` one of shape {tuple(matrix.shape)}. Give a new loss."
            )
        features, _, next_features = select_pairs(output.features, batch)
        # The mean residual is the backward map's constant term.
        predicted = next_features @ self.backward_matrix
        offset = moments.divide_sums((features - predicted).sum(dim=0), len(features))
        consistency = compute_consistency_error(matrix, self.backward_matrix.to(matrix))
        return compute_linearity_error(predicted + offset, features) + self.weight * consistency


class VAMPLoss(nn.Module):
    """The negative ``compute_vamp_score`` of latent vectors that are ``lag`` steps apart.

    It trains the encoder alone, toward the slowest modes of a stochastic system (a VAMP network;
    Mardt, Pasquali, Wu and Noé, 2018).
    """

    def __init__(self, lag: int = 1, ridge: float = 1e-6) -> None:
        super().__init__()
        self.lag, self.ridge = check_integer("lag", lag), check_positive("ridge", ridge)

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        if (horizon := batch.mask.shape[1] - 1) < self.lag:
            raise ArgumentError(f"`horizon` must be at least `lag`={self.lag}; got {horizon}.")
        mask, features = batch.mask[:, self.lag :], output.features
        pairs = features[:, : -self.lag][mask], features[:, self.lag :][mask]
        return -compute_vamp_score(*pairs, self.ridge)


class JointEDMDLoss(nn.Module):
    """``compute_edmd_residual`` of the constant, the observation and the latent vector.

    Summed over two systems that share an encoder, as ``PairedKoopmanModule`` does, it is the
    matching paper's Eq. 129. With ``state=False`` the observation is left out, as images need.
    """

    def __init__(self, state: bool = True) -> None:
        super().__init__()
        self.state = check_boolean("state", state)

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        columns = [batch.observations.flatten(2)] * self.state + [output.features]
        lifted = moments.prepend_ones(torch.cat(columns, dim=-1))
        features, _, next_features = select_pairs(lifted, batch)
        return compute_edmd_residual(features, next_features)


class WeightedSum(nn.Module):
    """A sum of named losses, each of which is logged under its name.

    Args:
        terms: The losses, by name.
        weights: Their weights, by name; 1 for a name that is missing. A weight of 0 only logs.
        logarithm: Whether the loss is the sum's logarithm. That keeps the gradient's size constant
            while errors fall by orders of magnitude, and needs terms that are not negative.
    """

    def __init__(
        self,
        terms: Mapping[str, Loss],
        weights: Mapping[str, float] | None = None,
        logarithm: bool = False,
    ) -> None:
        super().__init__()
        values = list(terms.values()) if isinstance(terms, Mapping) else []
        if not values or any(isinstance(x, type) or not callable(x) for x in values):
            raise ArgumentError(f"`terms` must map names to functions or instances; got {terms!r}.")
        if "loss" in terms or set(weights or ()) - set(terms):
            raise ArgumentError(
                f'`terms` cannot name one "loss", and `weights` must use its names; got '
                f"{format_list(list(terms))} and {weights!r}."
            )
        self.terms, self.logarithm = dict(terms), check_boolean("logarithm", logarithm)
        self.weights = {
            name: check_positive(f"weights.{name}", (weights or {}).get(name, 1.0), allow_zero=True)
            for name in terms
        }
        self.registered = nn.ModuleList(x for x in terms.values() if isinstance(x, nn.Module))

    def compute_terms(self, output: ModelOutput, batch: TrajectoryBatch) -> dict[str, Tensor]:
        """Return each unweighted term by its name, and the result as "loss"."""
        terms = {name: loss(output, batch) for name, loss in self.terms.items()}
        weighted = (weight * terms[name] for name, weight in self.weights.items() if weight)
        total = sum(weighted, output.features.new_zeros(()))
        return terms | {"loss": (total + MIN_ERROR).log() if self.logarithm else total}

    def forward(self, output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        return self.compute_terms(output, batch)["loss"]


class AutoencoderLoss(WeightedSum):
    """The default: the sum of the reconstruction, prediction and linearity losses.

    The arguments are their weights, and that of a ``ConsistencyLoss``.
    """

    def __init__(
        self,
        reconstruction: float = 1.0,
        prediction: float = 1.0,
        linearity: float = 1.0,
        consistency: float = 0.0,
    ) -> None:
        terms: dict[str, Loss] = {
            "reconstruction": ReconstructionLoss(),
            "prediction": PredictionLoss(),
            "linearity": LinearityLoss(),
        }
        weights = dict(zip(terms, (reconstruction, prediction, linearity), strict=True))
        if consistency:
            terms["consistency"], weights["consistency"] = ConsistencyLoss(), consistency
        super().__init__(terms, weights)
