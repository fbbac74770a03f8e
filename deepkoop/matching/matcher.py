"""Fitting and checking the change of coordinates between two fitted systems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch

from deepkoop import exceptions
from deepkoop.data.angles import Angles
from deepkoop.data.support import DataSupport
from deepkoop.matching import rates
from deepkoop.matching.charts import Chart, ConjugacyResidual, estimate_pair_support
from deepkoop.matching.eigenfunctions import find_principal_modes
from deepkoop.matching.fitted_map import FittedMap
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.free_pins import choose_pins
from deepkoop.matching.full_spectrum import fit_full_spectrum_map
from deepkoop.matching.observation import ObservationModel
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.pins import Pins, pair_basins_by_pins
from deepkoop.matching.polynomial_fits import ROUNDING_TOLERANCE, Selection
from deepkoop.matching.principal import BasinData, BasinFit, BasinPair
from deepkoop.matching.refinement import GaussNewtonRefinement
from deepkoop.models.dictionaries import DictionaryLike, DictionaryPair, as_dictionary
from deepkoop.models.expansion import BasisExpansion
from deepkoop.validation import check_choice

Dictionaries: TypeAlias = DictionaryLike | DictionaryPair | None

METHODS = ("principal", "full_spectrum")
# The flow maps' errors explain a residual up to this multiple of them. Refinement would overfit it.
FLOW_ERROR_FACTOR = 2.0
# Below this residual, a higher degree loses more at the edge of the data than it gains within them.
RESIDUAL_TOLERANCE = 1e-6
# A refined map that gains this much coverage may have the larger residual.
COVERAGE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Matcher:
    """Two systems, fitted with the same options, and their pins. Maps are cheap to fit from it.

    Without ``pins``, it chooses some. The other attributes are those of ``FittedMap``.
    """

    source: FittedSystem
    target: FittedSystem
    pins: Pins
    rescale_time: bool = False
    source_angles: Angles = ()
    target_angles: Angles = ()
    source_observation: ObservationModel | None = None
    target_observation: ObservationModel | None = None
    is_unique: bool = True

    @property
    def options(self) -> MatchOptions:
        return self.source.options

    @cached_property
    def time_ratio(self) -> float:
        spectra = self.source.spectra, self.target.spectra
        return rates.estimate_time_ratio(*spectra, self.options) if self.rescale_time else 1.0

    @torch.no_grad()
    def fit_map(
        self,
        dictionary: Dictionaries = None,
        *,
        method: str = "principal",
        polish: bool = True,
        estimate_errors: bool = True,
    ) -> FittedMap:
        """Return a map that has passed every check. See ``match`` for the arguments.

        Without ``estimate_errors``, it also maps points that the data do not determine.
        """
        check_method(method, dictionary)
        source, target, ratio, rate_pairs = self.source, self.target, self.time_ratio, []
        dictionaries = None if dictionary is None else self._adapt_dictionaries(dictionary)
        spectra = source.spectra, target.spectra
        # Theorem 3 needs no attractor, but any attractors must agree.
        if method == "principal" or all(map(rates.has_rates, spectra)):
            rates.check_same_attractors(*spectra)
            rate_pairs = rates.pair_all_rates(*spectra, ratio, self.options)
            hint = "If the time units differ, check `dt` or give rescale_time=True."
            rates.check_same_rates(rate_pairs, "No time ratio fits." if self.rescale_time else hint)
            rates.check_resolved_rates(rate_pairs, self.options)
        if not len(self.pins.source):
            matcher = replace(self, pins=self._choose_pins(method), is_unique=False)
            return matcher.fit_map(dictionary, polish=polish, estimate_errors=estimate_errors)
        fits: list[BasinFit] = []
        if dictionaries and method == "full_spectrum":
            function = fit_full_spectrum_map(dictionaries, source, target, self.pins, ratio)
            charts = [self._build_charts(source.support, function)]
        else:
            basins = pair_basins_by_pins(self.pins, source, target)
            fits = [self._pair_basins(*basin).fit_charts(dictionaries) for basin in basins]
            charts = [fit.charts for fit in fits]
        origins, destinations = zip(*charts, strict=True)
        h = FittedMap(
            source=origins,
            target=destinations,
            method=method,
            rates=tuple(rate_pairs),
            time_ratio=ratio,
            pins=self.pins,
            dt=source.model.dt,
            validation_pairs=source.pairs.validation,
            residual_evaluator=self._evaluator,
            source_names=source.names,
            target_names=target.names,
            is_unique=self.is_unique,
        )
        h, neighbors = self._refine_map(h) if polish and method == "principal" else (h, ())
        self._check_map(h)
        h = self._add_error_estimates(h, fits, neighbors) if estimate_errors else h
        return replace(
            h,
            source_names=(
                self.source_observation.embedding if self.source_observation else source
            ).names,
            target_names=(
                self.target_observation.embedding if self.target_observation else target
            ).names,
            source_angles=self.source_angles,
            target_angles=self.target_angles,
            source_observation=self.source_observation,
            target_observation=self.target_observation,
        )

    def _choose_pins(self, method: str) -> Pins:
        """Return correspondences in each pair of basins whose eigenvalues agree."""
        if method != "principal":
            raise exceptions.PinError(f'method="{method}" needs `pins`; got None.')
        source, target = self.source.normal_forms, self.target.normal_forms
        links = rates.pair_attractors(source, target, self.time_ratio, self.options)
        indices = ((rates.find_index(source, a), rates.find_index(target, b)) for a, b in links)
        parts = [choose_pins(self._pair_basins(*link, self.pins)) for link in indices]
        return Pins(torch.cat([x.source for x in parts]), torch.cat([x.target for x in parts]))

    @property
    def _step_count(self) -> float:
        """The number of the target's time steps in one of the source's."""
        return self.source.model.dt / (self.target.model.dt / self.time_ratio)

    @cached_property
    def _refinement(self) -> GaussNewtonRefinement:
        # Pins that were chosen for each basin alone would contradict one smooth map of all.
        count = None if self.is_unique else 1
        pins = Pins(self.pins.source[:count], self.pins.target[:count])
        return GaussNewtonRefinement(self.source, self._evaluator, pins)

    @cached_property
    def _evaluator(self) -> ConjugacyResidual:
        flow_map, error = self.target.resample_flow_map(self._step_count)
        floor = FLOW_ERROR_FACTOR * (error + self.source.flow_map_error) + RESIDUAL_TOLERANCE
        support = estimate_pair_support(self.target.pairs, self.options, tight=True)
        return ConjugacyResidual(flow_map, support, self.target.pairs.scale, floor)

    def _adapt_dictionaries(self, dictionary: Dictionaries) -> DictionaryPair:
        source = dictionary.source if isinstance(dictionary, DictionaryPair) else dictionary
        target = dictionary.target if isinstance(dictionary, DictionaryPair) else dictionary
        source = as_dictionary(source).adapt(self.source.dynamics.support.points)
        target = as_dictionary(target).adapt(self.target.dynamics.support.points)
        return DictionaryPair(source, target)

    def _build_charts(self, support: DataSupport, function: BasisExpansion) -> tuple[Chart, Chart]:
        """Return the charts of a ``function`` that gives the target's states directly."""
        target = Chart(self.target.support, options=self.options)
        return Chart(support, function, self.options), target

    def _pair_basins(self, source_index: int, target_index: int, pins: Pins) -> BasinPair:
        spectra = self.source.spectra[source_index], self.target.spectra[target_index]
        rate_pairs = rates.pair_rates(*spectra, self.time_ratio, self.options)
        rates.check_same_rates(rate_pairs, "The `pins` link two basins that do not correspond.")
        forms = self.source.normal_forms[source_index], self.target.normal_forms[target_index]
        if terms := rates.list_unshared_terms(*forms, self.time_ratio, self.options):
            raise exceptions.NotConjugateError(
                f"The eigenvalues agree, but {terms[0]}, which a smooth conjugacy would preserve."
            )
        modes = find_principal_modes(rate_pairs)
        dt = self.source.model.dt, self.target.model.dt / self.time_ratio
        source = BasinData(self.source, source_index, tuple(x.rates.source * dt[0] for x in modes))
        target = BasinData(self.target, target_index, tuple(x.rates.target * dt[1] for x in modes))
        return BasinPair(source, target, modes, pins, self._evaluator)

    def _refine_map(self, h: FittedMap) -> tuple[FittedMap, Sequence[BasisExpansion]]:
        """Return the refinement of ``h`` if needed and better, and those of neighboring degrees."""
        source, evaluator = self.source, self._evaluator
        # Under noise, refinement always helps: the lowest degree that fits smooths both flow maps.
        is_noisy = source.model.noise_radius or self.target.model.noise_radius
        if not is_noisy and h.defect < evaluator.floor and h.coverage > 1 - COVERAGE_TOLERANCE:
            return h, ()
        if (selection := self._fit_refined_function(h)) is None:
            return h, ()
        function = selection.fit
        is_inside = self.target.support.contains_points(function(source.pairs.states))
        if not is_inside.any():
            return h, ()
        support = DataSupport(source.pairs.states[is_inside], source.support.radius)
        origin, destination = self._build_charts(support, function)
        refined = replace(h, source=(origin,), target=(destination,), method="polished")
        is_wider = refined.coverage > h.coverage + COVERAGE_TOLERANCE
        limit = max(h.defect, evaluator.floor, self.options.max_basin_residual if is_wider else 0.0)
        return (refined, selection.neighbors) if refined.defect < limit else (h, ())

    def _fit_refined_function(self, h: FittedMap) -> Selection[BasisExpansion] | None:
        """Refine from the points where ``h`` is most accurate; None if it maps none."""
        pairs = self.source.pairs
        residuals = self._evaluator.evaluate_charts(pairs, h.source, h.target)
        points = pairs.states[residuals <= residuals.nanmedian()]
        return self._refinement.fit_map(points, h.transform_points(points)) if len(points) else None

    def _add_error_estimates(
        self, h: FittedMap, fits: Sequence[BasinFit], neighbors: Sequence[BasisExpansion]
    ) -> FittedMap:
        """Return ``h`` with replicates in its charts, which restrict it to where it is accurate."""
        if h.method == "principal":
            replicates = [[fit.fit_replicates(side) for fit in fits] for side in (0, 1)]
        else:
            function = h.source[0].function
            assert function is not None
            if h.method == "polished":
                others = self._refinement.compute_replicates(
                    function, self.target, self._step_count
                )
            else:
                # Unless exact, Theorem 3 is biased at any size, so a refined map is the reference.
                is_exact = h.defect < RESIDUAL_TOLERANCE
                selection = None if is_exact else self._fit_refined_function(h)
                others = [selection.fit] if selection else []
            replicates = [[(*neighbors, *others)], [()]]
        # The error is at least the residual of one step, and the standard error of the pins.
        pairs = self.target.pairs
        step_length = float(((pairs.next_states - pairs.states) / pairs.scale).norm(dim=1).mean())
        residual = float(h.defects.nanmedian()) * step_length * self._step_count
        pin_error = self.is_unique * np.nan_to_num(h.pin_error) / len(self.pins.source) ** 0.5
        floor = math.hypot(residual, pin_error, ROUNDING_TOLERANCE)
        source, target = (
            tuple(
                replace(chart, replicates=functions, min_error=floor * system.pairs.scale)
                for chart, functions in zip(charts, side, strict=True)
            )
            for charts, side, system in zip(
                (h.source, h.target), replicates, (self.source, self.target), strict=True
            )
        )
        if not (h := replace(h, source=source, target=target)).coverage:
            raise exceptions.DataError(
                "The data do not determine the map: its estimated error exceeds `max_map_error`, "
                f"{self.options.max_map_error:g} standard deviations, at every sample. Give more "
                "trajectories, more `pins` or a larger `dictionary`."
            )
        return h

    def _check_map(self, h: FittedMap) -> None:
        if not self.is_unique and not h.defect < self.options.residual_warning_threshold:
            raise exceptions.PinError(
                f"Without `pins`, the best map found has a residual (`defect`) of {h.defect:.2g} "
                "of a step. A resonant term leaves the scales no freedom: give `pins`."
            )
        if not h.defect < self.options.residual_error_threshold:
            raise exceptions.NotConjugateError(
                f"The best map found is no conjugacy: its residual (`defect`) is {h.defect:.2g} of "
                f"a step, on the {h.coverage:.0%} of the source that it covers. Check `pins`, and "
                "give trajectories over corresponding regions or a larger `dictionary`."
            )
        if self.is_unique and h.pin_error > self.options.max_pin_error:
            raise exceptions.PinError(
                f"The `pins` contradict each other: the best map misses them by {h.pin_error:.2g} "
                "standard deviations. Check that the source's and the target's rows correspond."
            )
        if h.defect > self.options.residual_warning_threshold:
            message = (
                f"The map's conjugacy residual (`defect`) is {h.defect:.0%} of a step. Give more "
                "trajectories or a larger `dictionary`, or match a region nearer the attractor."
            )
            exceptions.emit_warning(message, exceptions.AccuracyWarning)


def check_method(method: str, dictionary: Dictionaries) -> None:
    """Require a known ``method``, and a ``dictionary`` for "full_spectrum"."""
    if check_choice("method", method, METHODS) == "full_spectrum" and dictionary is None:
        raise exceptions.ArgumentError(
            'method="full_spectrum" pairs all eigenfunctions of a `dictionary`, such as '
            "dk.Monomials(3); got None."
        )
