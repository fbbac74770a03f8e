"""Maps that involve data: linear coordinates near a stable point, and composition of maps."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from deepkoop.analytic.arrays import get_scale
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.conjugacy import MAX_PAIRS, Conjugacy, verify_conjugacy
from deepkoop.analytic.differentiable_maps import DifferentiableMap, Jet
from deepkoop.analytic.domains import describe_region
from deepkoop.analytic.dynamics import SampledSystem, compute_step_residuals
from deepkoop.analytic.expansion import find_leading_state
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.inputs import read_point
from deepkoop.analytic.normal_forms import build_linear_system
from deepkoop.analytic.sampling import SAMPLE_COUNT
from deepkoop.api.match import fit_system
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    NotConjugateError,
    emit_warning,
    format_list,
)
from deepkoop.matching.charts import Chart, estimate_pair_support, transform_points
from deepkoop.matching.eigenfunctions import PrincipalMode, find_principal_modes
from deepkoop.matching.fitted_map import FittedMap
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.principal import CORE_FRACTIONS, MIN_CORE_IMPROVEMENT, BasinData
from deepkoop.matching.rates import format_attractors, pair_rates
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import Array, Points, as_tensor
from deepkoop.systems import System
from deepkoop.systems.expressions import rationalize_number

# A fitted, standardized partial derivative below this fraction of the largest may be zero.
GRADIENT_TOLERANCE = 0.02
DISPLAY_TOLERANCE = 1e-6  # In standard deviations: a coordinate below this is shown as zero.


@dataclass(frozen=True, eq=False)
class TransitionMap(DifferentiableMap):
    """Maps into shared coordinates by the ``origins``, and out of them by the ``destinations``.

    Either side may be empty, and then stands for the shared coordinates themselves.
    """

    origins: tuple[Chart, ...]
    destinations: tuple[Chart, ...]
    scale: Array

    def __call__(self, points: Array) -> Array:
        return self._map_tensor(as_tensor(points)).numpy()

    def compute_jet(self, points: Array) -> Jet:
        jacobians = compute_jacobian(self._map_tensor, as_tensor(points), as_tensor(self.scale))
        return self(points), jacobians.numpy()

    def _map_tensor(self, points: Tensor) -> Tensor:
        if not self.origins:
            return self.destinations[0].inverse(points).detach() if len(points) else points
        if not self.destinations:
            is_supported = self.origins[0].support.contains_points(points)
            return self.origins[0](points).detach().where(is_supported[:, None], torch.nan)
        return transform_points(points, self.origins, self.destinations).detach()


def linearize_data(data: Trajectories, at: Points | None, seed: int) -> Conjugacy:
    """Return the map to linear coordinates, on the part of a basin in which they are accurate."""
    fitted = fit_system(data, seed=seed)
    index = _select_attractor(fitted, at)
    spectrum, dt = fitted.spectra[index], fitted.model.dt
    modes = find_principal_modes(pair_rates(spectrum, spectrum))
    basin = BasinData(fitted, index, tuple(mode.rates.source * dt for mode in modes))
    if not basin.has_enough_pairs(1):
        raise DataError(f"Too few samples lie in the basin of the {spectrum}. Add trajectories.")
    best = _fit_chart(basin, modes, 1)
    for fraction in CORE_FRACTIONS:
        if best[0] < max(
            MatchOptions.max_basin_residual, fitted.flow_map_error
        ) or not basin.has_enough_pairs(fraction):
            break
        if (candidate := _fit_chart(basin, modes, fraction))[0] < best[0] / MIN_CORE_IMPROVEMENT:
            best = candidate
    _, target, bijection, next_states = best
    source = SampledSystem(fitted.names, dt, fitted.flow_map)
    h = verify_conjugacy(source, target, bijection, "fitted eigenfunctions", next_states, dt)
    if h.defect > MatchOptions.max_basin_residual:
        problem = f"The linear coordinates have a validation residual of {h.defect:.0%} of a step."
        hint = "Add trajectories near the attractor. With a resonant eigenvalue, none may exist."
        emit_warning(f"{problem} {hint}", AccuracyWarning)
    return h


def _select_attractor(fitted: FittedSystem, at: Points | None) -> int:
    """Return the index of the stable point in whose basin ``at`` lies, or of the only one."""
    spectra = fitted.spectra
    indices = [i for i, item in enumerate(spectra) if item.kind == "point" and len(item.rates)]
    if not indices or fitted.basins is None:
        hint = "Pass trajectories that approach a stable point, or the equations."
        raise DataError(f"Cannot linearize data that show {format_attractors(spectra)}. {hint}")
    if at is None and len(indices) == 1:
        return indices[0]
    label = -1 if at is None else fitted.basins.assign(read_point(at, len(fitted.names))[None])[0]
    if label not in indices:
        expected = f"well inside the basin of one of: {format_list([spectra[i] for i in indices])}"
        raise DataError(f"`at` must lie within the data, {expected}; got {at}.")
    return int(label)


def _fit_chart(
    basin: BasinData, modes: list[PrincipalMode], fraction: float
) -> tuple[float, System, Bijection, Array]:
    """Return the residual, the linear system, the chart, and the next states of its samples."""
    functions = basin.fit_eigenfunctions(None, modes, fraction)
    pairs, point = basin.select_core_pairs(fraction), basin.system.spectra[basin.index].points[0]
    gradients = compute_jacobian(functions, point[None], pairs.scale)[0]
    leading = [find_leading_state(g, GRADIENT_TOLERANCE) for g in (gradients * pairs.scale).numpy()]
    columns, rates = [], []
    for index in np.argsort(leading, kind="stable"):
        weights = functions.weights[:, index] / gradients[index, leading[index]]
        is_real, rate = modes[index].is_real, modes[index].rates.source
        columns += [weights.real] if is_real else [weights.real, weights.imag]
        rates.append(rationalize_number(rate.real if is_real else rate))
    coordinates = BasisExpansion(functions.dictionary, torch.stack(columns, dim=1))
    chart = Chart(estimate_pair_support(pairs, tight=fraction < 1), coordinates)
    states, next_states = _subsample_pairs(pairs.validation.states, pairs.validation.next_states)
    forward, target = TransitionMap((chart,), (), pairs.scale.numpy()), build_linear_system(rates)
    backward = TransitionMap((), (chart,), get_scale(forward(pairs.states.numpy())))
    subset = "" if fraction == 1 else f"the {fraction:.0%} of "
    center = torch.where(point.abs() < DISPLAY_TOLERANCE * pairs.scale, 0, point).numpy()
    domain = describe_region(f"near {subset}the data in the basin of {format_point(center)}")
    residuals = compute_step_residuals(forward, target, states, next_states, basin.system.model.dt)
    bijection = Bijection(forward, backward, states, extra_clauses=domain)
    return float(np.nanmedian(residuals)), target, bijection, next_states


def _subsample_pairs(states: Tensor, next_states: Tensor) -> tuple[Array, Array]:
    indices = np.random.default_rng(0).permutation(len(states))[:MAX_PAIRS]
    return states.cpu().numpy()[indices], next_states.cpu().numpy()[indices]


def compose(*maps: Conjugacy | FittedMap) -> Conjugacy:
    """Compose conjugacies: ``compose(h1, h2)(x) = h2(h1(x))``.

    Args:
        *maps: Maps in the order of application, from equations or from ``dk.match``.

    Returns:
        The composition, verified from the first source to the last target.

    Raises:
        ArgumentError: An argument is not a map, or rescales time.
        NotConjugateError: The composition is not a conjugacy.

    Example:
        >>> import deepkoop as dk
        >>> h = dk.conjugacy(dk.System({"x": "-x"}), dk.System({"y": "-y"}), ["2*x"])
        >>> dk.compose(h, h.inverted()).expressions
        [x]
    """
    if not maps or not all(isinstance(h, Conjugacy | FittedMap) for h in maps):
        types = [type(h).__name__ for h in maps]
        raise ArgumentError(f"`maps` must be maps such as dk.match returns; got {types}.")
    parts = [h if isinstance(h, Conjugacy) else _convert_fitted_map(h) for h in maps]
    first, bijection = parts[0], parts[0].bijection
    for previous, h in pairwise(parts):
        if len(previous.target_names) != len(h.source_names):
            actual = f"{previous.target_names} and then {h.source_names}"
            raise NotConjugateError(f"Consecutive maps must have one dimension; got {actual}.")
        images = h.bijection.forward(bijection.forward(bijection.samples))
        if first.next_samples is None and not np.isfinite(images).all():
            bijection = bijection.add_preimages(h.samples[:SAMPLE_COUNT])
        bijection = bijection.append_map(h.bijection)
    method = ", then ".join(dict.fromkeys(part.method for part in parts))
    dt, target = next((part.dt for part in parts if part.dt), None), parts[-1].target
    return verify_conjugacy(first.source, target, bijection, method, first.next_samples, dt)


def _convert_fitted_map(h: FittedMap) -> Conjugacy:
    if h.time_ratio != 1:
        hint = "Multiply the source's dt by it, and match again without `rescale_time`."
        raise ArgumentError(f"A composed map's `time_ratio` must be 1; got {h.time_ratio}. {hint}")
    if h.source_angles or h.target_angles:
        raise ArgumentError("A composed map must have no angles. Unwrap them, and match again.")
    if h.source_observation or h.target_observation:
        raise ArgumentError(
            "A composed map must be between full states; got one through delays or an encoder."
        )
    pairs, evaluator = h.validation_pairs, h.residual_evaluator
    states, next_states = _subsample_pairs(pairs.states, pairs.next_states)
    forward = TransitionMap(h.source, h.target, get_scale(states))
    backward = TransitionMap(h.target, h.source, evaluator.scale.cpu().numpy())
    bijection = Bijection(
        forward, backward, states, False, describe_region("near the matched data")
    )
    source = SampledSystem(h.source_names, h.dt)
    target = SampledSystem(h.target_names, h.dt, evaluator.flow_map)
    defects = compute_step_residuals(forward, target, states, next_states, h.dt)
    return Conjugacy(source, target, bijection, h.method, defects, next_states, h.dt)
