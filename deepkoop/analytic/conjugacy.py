"""A verified change of coordinates between two systems."""

from dataclasses import dataclass, replace

import numpy as np
import sympy
import torch
from torch import Tensor

from deepkoop.analytic.arrays import drop_nan_rows, find_finite_rows, get_scale, is_close
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.differentiable_maps import BranchRestriction
from deepkoop.analytic.domains import format_domain, pull_back_domain
from deepkoop.analytic.dynamics import (
    RESIDUAL_TOLERANCE,
    AnySystem,
    SampledSystem,
    advance_points,
    compute_field_residuals,
    compute_step_residuals,
)
from deepkoop.analytic.eigenfunction import Eigenfunction, verify_eigenfunction
from deepkoop.analytic.formulas import compose_maps, get_closed_form
from deepkoop.analytic.inputs import check_system
from deepkoop.analytic.sampling import MIN_SAMPLES, SAMPLE_COUNT
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.exceptions import ArgumentError, DataError, NotConjugateError, format_list
from deepkoop.matching.coordinate_map import CoordinateMap
from deepkoop.matching.options import MatchOptions
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList
from deepkoop.systems import System

# Snapshot pairs on which a map is tested: enough for the median residual to converge.
MAX_PAIRS = 2_000


@dataclass(frozen=True, eq=False)
class Conjugacy(CoordinateMap):
    """A change of coordinates ``h`` with ``Dh F_source = F_target(h)``.

    Attributes:
        source: The system that it maps from.
        target: The system that it maps to.
        bijection: The map, its inverse, and the samples at which they were tested.
        method: How it was found.
        defects: (sample,) relative conjugacy residuals. For data, the length of
            ``h(next state) - next state of h``, as a fraction of the mean step length.
        next_samples: For data, the (sample, state) states one time step after the samples.
        dt: For data, that time step.

    Example:
        >>> import deepkoop as dk
        >>> h = dk.conjugacy(dk.System({"x": "-x"}), dk.System({"y": "-y"}), ["2*x"])
        >>> h.inverse_expressions, h.domain
        ([y/2], 'everywhere')
    """

    source: AnySystem
    target: AnySystem
    bijection: Bijection
    method: str
    defects: Array
    next_samples: Array | None = None
    dt: float | None = None

    @property
    def source_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The source's states."""
        return self.source.names

    @property
    def target_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The target's states."""
        return self.target.names

    @property
    def samples(self) -> Array:
        """(sample, state) the source's points at which the map was tested."""
        return self.bijection.samples

    @property
    def domain(self) -> str:
        """A description of where the map holds. ``covers`` decides it for given points."""
        return format_domain(self.bijection.clauses)

    @property
    def defect(self) -> float:
        """The largest conjugacy residual; for data, the median."""
        return float((np.nanmax if self.next_samples is None else np.nanmedian)(self.defects))

    @property
    def expressions(self) -> list[sympy.Expr] | None:
        """The closed form, in the source's symbols; None if the map is numerical."""
        return getattr(get_closed_form(self.bijection.forward), "expressions", None)

    @property
    def inverse_expressions(self) -> list[sympy.Expr] | None:
        """The inverse's closed form, in the target's symbols; None if it is numerical."""
        return getattr(get_closed_form(self.bijection.backward), "expressions", None)

    def format_formulas(self) -> list[str]:
        """Return "state = formula" for each of the target's states; empty if it is numerical."""
        texts = getattr(get_closed_form(self.bijection.forward), "texts", ())
        prefix = "target's " * bool(set(self.source_names) & set(self.target_names))
        return [f"{prefix}{self.target_names[i]} = {text}" for i, text in enumerate(texts)]

    def transform_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        """Map checked (..., state) CPU points to the target or, if ``inverse``, to the source."""
        forward, backward = self.bijection.forward, self.bijection.backward
        function = backward if inverse else self.bijection.restrict_map(forward)
        if inverse and self.bijection.has_branches:
            scale = get_scale(drop_nan_rows(forward(self.samples[:SAMPLE_COUNT])))
            function = BranchRestriction(backward, backward, forward, scale)
        return torch.as_tensor(function.map_points(points, points.shape[-1]))

    def jacobian(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map the source's (..., state) points to the (..., state, state) derivatives ``Dh``."""
        function = self.bijection.restrict_map(self.bijection.forward)
        return function.compute_jacobians(points, len(self.source_names))

    def inverted(self) -> "Conjugacy":
        """Return the map from the target to the source."""
        inverse, forward = self.bijection.build_inverse(), self.bijection.forward
        if self.next_samples is None:
            return verify_conjugacy(self.target, self.source, inverse, self.method)
        is_mapped = find_finite_rows(forward(self.samples))
        evidence = self.defects[is_mapped], forward(self.next_samples[is_mapped]), self.dt
        return Conjugacy(self.target, self.source, inverse, self.method, *evidence)

    def pull_back(self, g: Eigenfunction) -> Eigenfunction:
        """Turn an eigenfunction of the target into one of the source (Bollt et al., Theorem 2).

        Args:
            g: An eigenfunction of the target.

        Returns:
            ``g(h(x))``, which has the same eigenvalue.

        Raises:
            ArgumentError: ``g`` is not an eigenfunction of the target.
        """
        hint = "Pass an eigenfunction of the target, such as dk.eigenfunction(h.target, formula)."
        if not isinstance(g, Eigenfunction) or len(g.names) != len(self.target_names):
            raise ArgumentError(f"`g` must depend on {format_list(self.target_names)}. {hint}")
        function = self.bijection.restrict_map(compose_maps(self.bijection.forward, g.function))
        if formulas := get_closed_form(function):
            domain = formulas.clauses + self.bijection.extra_clauses
        else:
            domain = self.bijection.clauses + pull_back_domain(g.clauses)
        source, samples = self.source, self.samples
        if self.next_samples is None or self.dt is None:
            system = check_system(source)
            return verify_eigenfunction(system, g.rate, function, samples, "pulled back", domain)
        values, multiplier = function(samples), np.exp(g.rate * self.dt)
        errors = np.abs(function(self.next_samples) - multiplier * values)
        residual = float(np.nanmedian(errors / (np.abs(values) * (abs(multiplier - 1) or 1))))
        if not residual < MatchOptions.residual_warning_threshold:
            raise ArgumentError(f"`g` has a residual of {residual:.0%} on the source data. {hint}")
        return Eigenfunction(source, g.rate, function, "pulled back", domain, samples, residual)

    def tested_on(self, data: Trajectories) -> "Conjugacy":
        """Measure the conjugacy residual on data.

        Args:
            data: Trajectories of the source.

        Returns:
            The same map, with the residuals of up to 2,000 snapshot pairs.

        Raises:
            DataError: The data have other states, or lie outside the map's domain.
        """
        check_trajectories(data)
        if data.dimension != len(self.source_names) or data.lengths.max() < 2:
            names = format_list(self.source_names)
            raise DataError(f"`data` must hold trajectories of the source's {names}; got {data}.")
        buffer = SampleBuffer.from_trajectories(data)
        indices = buffer.subsample_indices(MAX_PAIRS)
        states, next_states = (buffer.values[i].cpu().numpy() for i in (indices, indices + 1))
        function = self.bijection.restrict_map(self.bijection.forward)
        defects = compute_step_residuals(function, self.target, states, next_states, data.dt)
        if not (is_mapped := find_finite_rows(defects)).any():
            raise DataError(f"No trajectory in `data` is mapped. The map holds {self.domain}.")
        bijection = replace(self.bijection, samples=states[is_mapped])
        evidence = defects[is_mapped], next_states[is_mapped], data.dt
        return Conjugacy(self.source, self.target, bijection, self.method, *evidence)

    def __repr__(self) -> str:
        summary = f"{self.method}, states={len(self.source_names)}, defect={self.defect:.2g}"
        lines = [f"Conjugacy({summary})", *self.format_formulas(), f"holds {self.domain}"]
        return "\n  ".join(lines)


def verify_conjugacy(
    source: AnySystem,
    target: AnySystem,
    bijection: Bijection,
    method: str,
    next_samples: Array | None = None,
    dt: float | None = None,
) -> Conjugacy:
    """Return a map after checking its conjugacy residual and its inverse at its samples.

    If it involves data, the residual is over one time step ``dt``, to ``next_samples``.
    """
    samples, function = bijection.samples, bijection.restrict_map(bijection.forward)
    if dt is None and isinstance(source, System) and isinstance(target, System):
        images, jacobians = function.compute_jet(samples)
        defects = compute_field_residuals(jacobians, source.field(samples), target.field(images))
    else:
        dt = dt or next(side.dt for side in (source, target) if isinstance(side, SampledSystem))
        next_samples = advance_points(source, samples, dt) if next_samples is None else next_samples
        defects = compute_step_residuals(function, target, samples, next_samples, dt)
    is_mapped, scale = find_finite_rows(defects), get_scale(samples)
    if next_samples is not None and 0 < (count := is_mapped.sum()) < MIN_SAMPLES:
        problem = f"needs {MIN_SAMPLES} validation pairs in its domain; got {count}"
        raise DataError(f"The map ({method}) {problem}. Add trajectories there.")
    subset, backward = samples[is_mapped][: 2 * MIN_SAMPLES], bijection.backward
    is_sparse = len(subset) < MIN_SAMPLES
    if is_sparse or is_close(subset, backward(bijection.forward(subset)), scale).mean() < 0.5:
        raise NotConjugateError(
            f"The map ({method}) is defined and invertible at almost no sample point: the ranges "
            "of the two sides do not overlap. Pass `pins`, `at` or `box` to select a region."
        )
    bijection = replace(bijection, samples=samples[is_mapped])
    next_samples = None if next_samples is None else next_samples[is_mapped]
    h = Conjugacy(source, target, bijection, method, defects[is_mapped], next_samples, dt)
    if h.defect > (
        RESIDUAL_TOLERANCE if next_samples is None else MatchOptions.residual_warning_threshold
    ):
        raise NotConjugateError(
            f"The map ({method}) is not a conjugacy: the relative residual of Dh F = F_target(h) "
            f"is {h.defect:.2g}. Check both systems; for data, add trajectories near the attractor."
        )
    return h
