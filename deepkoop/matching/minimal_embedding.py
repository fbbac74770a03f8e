"""An embedding without the redundant coordinates of another one."""

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.matching.polynomial_fits import fit_expansion, iterate_polynomials, select_best_fit
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.tensors import compute_rms

# A state is off the data's manifold at this many times the largest training error, and at least
# this many standard deviations.
MAX_ERROR_FACTOR, MIN_MAX_ERROR = 3.0, 0.05
MAX_GRAPH_FEATURES = 200


class MinimalEmbedding(StateEmbedding):
    """Projects the states of ``base``, which lie on a manifold, on coordinates of that manifold.

    Args:
        base: The embedding with redundant coordinates.
        projection: (base state, state).
        graph: Maps (..., state) back to the base states.
        tolerance: (base state,) the largest error of that for a window like the training data.
    """

    is_reduced, is_linear = True, False
    projection: Tensor
    tolerance: Tensor

    def __init__(
        self, base: StateEmbedding, projection: Tensor, graph: BasisExpansion, tolerance: Tensor
    ) -> None:
        super().__init__(base.names, base.delays)
        self.base, self.graph, self.dimension = base, graph, projection.shape[1]
        self.register_buffer("projection", projection)
        self.register_buffer("tolerance", tolerance)

    @classmethod
    def from_pairs(
        cls, base: StateEmbedding, projection: Tensor, pairs: SnapshotPairs
    ) -> "MinimalEmbedding":
        """Fit the graph to pairs of base states, with the degree selected on their validation."""
        reduced = SnapshotPairs(
            pairs.states @ projection, pairs.next_states @ projection, pairs.folds
        )

        def compute_errors(graph: BasisExpansion, states: Tensor) -> Tensor:
            return torch.abs(graph(states @ projection) - states)

        graph = select_best_fit(
            (
                fit_expansion(dictionary, reduced.training.states, pairs.training.states)
                for dictionary in iterate_polynomials(reduced, MAX_GRAPH_FEATURES)
            ),
            lambda fit: compute_rms(compute_errors(fit, pairs.validation.states) / pairs.scale),
        ).fit
        graph = fit_expansion(graph.dictionary, reduced.states, pairs.states)
        tolerance = MAX_ERROR_FACTOR * compute_errors(graph, pairs.states).amax(dim=0)
        return cls(base, projection, graph, torch.maximum(tolerance, MIN_MAX_ERROR * pairs.scale))

    def encode_windows(self, windows: Tensor) -> Tensor:
        return self.base.encode_windows(windows) @ self.projection

    def decode_states(self, states: Tensor) -> Tensor:
        return self.base.decode_states(self.graph(states))

    def contains_windows(self, windows: Tensor) -> Tensor:
        states = self.base.encode_windows(windows)
        errors: Tensor = (self.graph(states @ self.projection) - states).abs()
        return (errors <= self.tolerance).all(dim=-1) & self.base.contains_windows(windows)
