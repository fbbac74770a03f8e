"""The eigenvalues of a flow map's Jacobian at its stable fixed points.

They are the principal Koopman eigenvalues: the eigenvalues of all eigenfunctions that are smooth
at the fixed point are products of them (Kvalheim and Revzen, 2021).
"""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.support import DataSupport
from deepkoop.estimation.candidates import Candidate
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.regression import factorize_regression
from deepkoop.models.dictionaries import RBF, Dictionary
from deepkoop.models.expansion import FlowMap
from deepkoop.models.spectrum import ROUNDING_TOLERANCE, compute_step_change
from deepkoop.numerics.least_squares import RANK_TOLERANCE, compress_rows
from deepkoop.numerics.newton import compute_jacobian, invert_function
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import build_identity, replace_zeros

# Newton's method starts from this many states, spread over this slowest fraction of the data.
GUESS_COUNT, SLOW_FRACTION = 16, 0.05
# From so near a fixed point it converges in far fewer steps.
NEWTON_STEPS = 12
# In standard deviations. Closer roots are the same fixed point.
DUPLICATE_DISTANCE = 1e-3
# A fixed point may lie this fraction of the data's range beyond their bounds.
BOUNDS_MARGIN = 0.1
# The Gaussians that are added to a dictionary, to test whether an eigenvalue depends on its size.
EXTRA_CENTER_COUNT = 20


@dataclass(frozen=True)
class Linearization:
    """The Jacobian eigenvalues that the data determine, at all stable fixed points.

    Attributes:
        multipliers: (mode,) the complex eigenvalues.
        errors: (mode,) their estimated errors.
        derivatives: (mode, feature) the features' derivatives along each eigenvector.
    """

    multipliers: Tensor
    errors: Tensor
    derivatives: Tensor

    def match_eigenvalues(self, others: Tensor, options: SearchOptions) -> tuple[Tensor, Tensor]:
        """Return each mode's distinct index in ``others``, and whether the two values agree."""
        gaps = (self.multipliers[:, None] - others).abs()
        # The decay of a lightly damped mode must agree too, and not only its frequency.
        gaps = gaps / (1 - self.multipliers.abs()).minimum(self.multipliers.abs())[:, None]
        # An operator may have fewer eigenvalues than all the fixed points together.
        gaps = torch.cat([gaps.clamp(max=1), gaps.new_ones(len(gaps), len(gaps))], dim=1).cpu()
        rows, indices = map(torch.as_tensor, linear_sum_assignment(gaps.numpy()))
        return indices, gaps[rows, indices] <= options.max_eigenvalue_shift

    def build_constraints(self) -> tuple[Tensor, Tensor]:
        """Return real (row, feature) inputs and outputs, such that ``inputs @ K = outputs``."""
        rows = self.derivatives, self.multipliers[:, None] * self.derivatives
        inputs, outputs = (torch.cat([values.real, values.imag]) for values in rows)
        return inputs, outputs


def linearize_fixed_points(candidate: Candidate, options: SearchOptions) -> Linearization | None:
    """Return the eigenvalues on which the folds and a larger dictionary agree; None for none."""
    flow_map, pairs = candidate.flow_map, candidate.pairs
    if pairs.embedding.dimension > options.max_unreduced_channels:
        return None
    points = _find_fixed_points(flow_map, pairs)
    if not len(points):
        return None
    multipliers, vectors = torch.linalg.eig(compute_jacobian(flow_map, points, pairs.scale))
    derivatives = (compute_jacobian(flow_map.dictionary, points, pairs.scale) + 0j) @ vectors
    residuals, amplitudes = _compute_modal_residuals(flow_map, pairs, points, vectors)
    standard_errors = residuals * _compute_leverages(flow_map.dictionary, pairs, derivatives)
    change = compute_step_change(multipliers)
    max_errors = options.max_eigenvalue_error * change
    # Across a data manifold, all fits give the same arbitrary eigenvalue. It decides nothing.
    is_observed = standard_errors <= max_errors.amax(dim=1, keepdim=True)
    radii = (multipliers.abs() * is_observed).amax(dim=1, keepdim=True)
    if not (is_observed & (radii < 1)).any():
        return None
    *fold_shifts, size_shifts = (
        _compute_shifts(variant, points, multipliers, pairs.scale)
        for variant in (*candidate.ensemble, _fit_larger_dictionary(candidate))
    )
    fold_errors = torch.stack(fold_shifts).square().mean(dim=0).sqrt()
    errors = size_shifts + 2 * fold_errors.maximum(standard_errors)
    is_determined = (errors <= max_errors) & (multipliers.abs() + errors < 1 - ROUNDING_TOLERANCE)
    is_determined &= residuals <= options.max_residual_ratio * change * amplitudes
    # Without its slowest eigenvalue, a fixed point may be a saddle or a slow passage.
    is_slowest = (multipliers.abs() - radii).abs() <= ROUNDING_TOLERANCE
    is_determined &= (is_determined | ~is_slowest).all(dim=1, keepdim=True)
    if not pairs.embedding.is_identity:
        # Surplus coordinates of an embedding add fast eigenvalues that are not the system's.
        is_determined &= is_slowest
    if not is_determined.any():
        return None
    return Linearization(*(x[is_determined] for x in (multipliers, errors, derivatives.mT)))


def _find_fixed_points(flow_map: FlowMap, pairs: SnapshotPairs) -> Tensor:
    """Return the distinct (point, state) fixed points within the bounds of the data."""
    speeds = ((pairs.next_states - pairs.states) / pairs.scale).norm(dim=1)
    slow = pairs.states[speeds <= speeds.quantile(SLOW_FRACTION)]
    guesses = slow[select_farthest_points(slow / pairs.scale, GUESS_COUNT)]
    roots = invert_function(
        lambda x: flow_map(x) - x, 0 * guesses, guesses, pairs.scale, max_iterations=NEWTON_STEPS
    )
    roots = roots[DataSupport(pairs.states).is_within_bounds(roots, BOUNDS_MARGIN)]
    is_close = ((roots[:, None] - roots) / pairs.scale).norm(dim=2) < DUPLICATE_DISTANCE
    return roots[~is_close.tril(-1).any(dim=1)]


def _compute_shifts(variant: FlowMap, points: Tensor, multipliers: Tensor, scale: Tensor) -> Tensor:
    """Return (point, mode) distances to a variant's eigenvalues, at its own fixed points."""
    matrices = compute_jacobian(variant, points, scale) - build_identity(len(scale), points)
    steps = torch.linalg.solve_ex(matrices, (points - variant(points))[..., None]).result[..., 0]
    jacobians = compute_jacobian(variant, points + steps, scale)
    # Where that step fails, zero eigenvalues make the distances too large to pass.
    others = torch.linalg.eigvals(jacobians.nan_to_num(0.0, 0.0, 0.0))
    shifts: Tensor = (multipliers[..., None] - others[:, None]).abs().amin(dim=2)
    return shifts


def _fit_larger_dictionary(candidate: Candidate) -> FlowMap:
    """Refit the candidate's pairs with additional Gaussians."""
    pairs, dimension = candidate.pairs, candidate.pairs.embedding.dimension
    extra = RBF(EXTRA_CENTER_COUNT, pairs.scale * dimension**0.5).adapt(pairs.states)
    dictionary = candidate.flow_map.dictionary + extra
    matrix = torch.cat([dictionary(pairs.states), pairs.next_states], dim=1)
    features, targets = (compress_rows(matrix) / len(matrix) ** 0.5).tensor_split([-dimension], 1)
    solver = factorize_regression(features, dictionary, dimension)
    return FlowMap(dictionary, solver.solve_weights(targets, candidate.ridge))


def _compute_modal_residuals(
    flow_map: FlowMap, pairs: SnapshotPairs, points: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the flow map's (point, mode) RMS residuals and the RMS states, in eigencoordinates."""
    inverses = torch.linalg.inv_ex(vectors).inverse.mT
    residuals, amplitudes = (
        ((rows + 0j) @ inverses).norm(dim=1) / len(pairs.states) ** 0.5
        for rows in (pairs.next_states - flow_map(pairs.states), pairs.states - points[:, None])
    )
    return residuals, amplitudes


def _compute_leverages(dictionary: Dictionary, pairs: SnapshotPairs, derivatives: Tensor) -> Tensor:
    """Return the (point, mode) standard errors of derivatives, per unit of RMS residual.

    The regression is unregularized, and ``derivatives`` is (point, feature, mode).
    """
    rows = compress_rows(dictionary(pairs.states))
    floor = torch.diag(RANK_TOLERANCE * replace_zeros(rows.norm(dim=0)))
    factor = compress_rows(torch.cat([rows, floor])).T + 0j
    leverages: Tensor = torch.linalg.solve_triangular(factor, derivatives, upper=False).norm(dim=1)
    return leverages
