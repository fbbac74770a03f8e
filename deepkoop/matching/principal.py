"""The map within one basin, through the two systems' principal eigenfunctions."""

import cmath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.exceptions import DataError, PinError
from deepkoop.matching import polynomial_fits
from deepkoop.matching.charts import Chart, ConjugacyResidual, estimate_pair_support
from deepkoop.matching.eigenfunctions import (
    Eigenfunctions,
    PrincipalMode,
    fit_eigenfunctions,
    select_eigenfunctions,
)
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.pins import Pins, compute_pinned_weights
from deepkoop.models.dictionaries import Dictionary, DictionaryPair
from deepkoop.models.expansion import BasisExpansion, simulate_steps

# A basin's core is the fraction of its data that stays nearest the attractor. These are tried.
CORE_FRACTIONS = (1.0, 0.5, 0.25, 0.12)
# A smaller core is selected only if it lowers the conjugacy residual by this factor.
MIN_CORE_IMPROVEMENT = 5.0
# The steps for which a pin outside the core is advanced toward it, and the steps between checks.
MAX_PIN_STEPS, PIN_CHECK_INTERVAL = 2_000, 5


@dataclass(frozen=True)
class BasinData:
    """One system's data in one basin.

    Attributes:
        system: The fitted system.
        index: The attractor's index in ``system.spectra``.
        exponents: Its modes' continuous-time eigenvalues, times the time step.
    """

    system: FittedSystem
    index: int
    exponents: tuple[complex, ...]

    @cached_property
    def pairs(self) -> SnapshotPairs:
        return self.system.pairs.select_pairs(self.system.labels == self.index)

    @cached_property
    def _max_distances(self) -> Tensor:
        return self.system.compute_max_distances(self.index, self.pairs.states)

    def select_core_pairs(self, fraction: float) -> SnapshotPairs:
        """Return the ``fraction`` of the pairs that stay nearest the attractor."""
        if fraction == 1:
            return self.pairs
        distances = self._max_distances
        return self.pairs.select_pairs(distances <= distances.quantile(fraction))

    def is_in_core(self, points: Tensor, fraction: float) -> Tensor:
        """Return which points stay as near the attractor as that ``fraction`` of the pairs."""
        distances = self.system.compute_max_distances(self.index, points)
        return distances <= self._max_distances.quantile(fraction)

    def has_enough_pairs(self, fraction: float) -> bool:
        """Whether the core has enough training pairs for a linear fit."""
        pair_count, dimension = self.select_core_pairs(fraction).training.states.shape
        return pair_count > polynomial_fits.MIN_PAIRS_PER_FEATURE * dimension

    def fit_eigenfunctions(
        self, dictionary: Dictionary | None, modes: Sequence[PrincipalMode], fraction: float
    ) -> Eigenfunctions:
        """Fit ``modes`` on the core, in ``dictionary`` or in polynomials of a validated degree."""
        pairs, attractor = self.select_core_pairs(fraction), self.system.spectra[self.index].points
        multipliers = [cmath.exp(exponent) for exponent in self.exponents]
        return select_eigenfunctions(dictionary, pairs, attractor, modes, multipliers)

    def fit_replicates(
        self,
        functions: Eigenfunctions,
        modes: Sequence[PrincipalMode],
        fraction: float,
        other_exponents: Sequence[complex],
    ) -> list[Eigenfunctions]:
        """Refit ``functions`` with other degrees, folds, eigenvalues and flow maps."""
        system, pairs = self.system, self.select_core_pairs(fraction)
        # A given dictionary has no neighbors, so it is compared with the default polynomials.
        replicates = list(functions.neighbors) or [self.fit_eigenfunctions(None, modes, fraction)]
        # The two systems' estimates of an eigenvalue differ by about their error.
        variants = [(replace(pairs, folds=pairs.folds - 1), other_exponents)]
        if system.model.noise_radius:
            variants += [
                (replace(pairs, next_states=pairs.next_states + deviations), self.exponents)
                for deviations in system.compute_flow_deviations(pairs.states)
            ]
        arguments = system.spectra[self.index].points, modes
        return replicates + [
            fit_eigenfunctions(functions.dictionary, variant, *arguments, [*map(cmath.exp, values)])
            for variant, values in variants
        ]


@dataclass(frozen=True)
class BasinFit:
    """Two corresponding basins' eigenfunctions, which agree at the pins, and their charts.

    Attributes:
        pair: The basins.
        fraction: The fraction of each basin's data in its core.
        pins: The point correspondences, within the cores.
        functions: The source's and the target's eigenfunctions.
    """

    pair: "BasinPair"
    fraction: float
    pins: Pins
    functions: tuple[Eigenfunctions, Eigenfunctions]

    @cached_property
    def charts(self) -> tuple[Chart, Chart]:
        return self._build_chart(0), self._build_chart(1)

    def fit_replicates(self, side: int) -> tuple[BasisExpansion, ...]:
        """Return other estimates of the chart of the source (``side`` 0) or the target (1)."""
        basin, functions, modes = self.pair.basins[side], self.functions[side], self.pair.modes
        points, replicates = (self.pins.source, self.pins.target)[side], []
        pins, samples = Pins(points, points), basin.select_core_pairs(self.fraction).states
        rates = [(mode.rates.source, mode.rates.target) for mode in modes]
        exponents = [x * r[1 - side] / r[side] for x, r in zip(basin.exponents, rates, strict=True)]
        for replicate in basin.fit_replicates(functions, modes, self.fraction, exponents):
            with suppress(PinError):  # An inaccurate eigenfunction can vanish at valid pins.
                weights = compute_pinned_weights(replicate, functions, modes, pins, samples)
                replicates.append(self._split_parts(replace(replicate, weights=weights)))
        return tuple(replicates)

    def _build_chart(self, side: int) -> Chart:
        basin = self.pair.basins[side]
        core, options = basin.select_core_pairs(self.fraction), basin.system.options
        support = estimate_pair_support(core, options, tight=self.fraction < 1)
        return Chart(support, self._split_parts(self.functions[side]), options)

    def _split_parts(self, functions: Eigenfunctions) -> BasisExpansion:
        """Return the real and imaginary parts of eigenfunctions."""
        weights = functions.weights
        imaginary = weights.imag[:, [not mode.is_real for mode in self.pair.modes]]
        return BasisExpansion(functions.dictionary, torch.cat([weights.real, imaginary], dim=1))


@dataclass(frozen=True)
class BasinPair:
    """Two corresponding basins, with their shared modes and their point correspondences."""

    source: BasinData
    target: BasinData
    modes: Sequence[PrincipalMode]
    pins: Pins
    evaluator: ConjugacyResidual

    @property
    def basins(self) -> tuple[BasinData, BasinData]:
        return self.source, self.target

    def check_pair_counts(self) -> None:
        """Raise a ``DataError`` unless both basins have enough pairs for a linear fit."""
        for basin in self.basins:
            if not basin.has_enough_pairs(1):
                raise DataError(
                    f"The basin of the {basin.system.spectra[basin.index]} has too few snapshot "
                    f"pairs to match ({len(basin.pairs.states)}). Give more trajectories there."
                )

    def fit_charts(self, pair: DictionaryPair | None) -> BasinFit:
        """Return charts that agree at the pins, on the largest core where they are accurate."""
        basins, options = self.basins, self.source.system.options
        self.check_pair_counts()
        dictionaries = (pair.source, pair.target) if pair else (None, None)
        fractions = [x for x in CORE_FRACTIONS if all(b.has_enough_pairs(x) for b in basins)]
        best, best_residual, pairs = None, torch.inf, self.source.pairs.validation
        for fraction in fractions:
            source = self.source.fit_eigenfunctions(dictionaries[0], self.modes, fraction)
            target = self.target.fit_eigenfunctions(dictionaries[1], self.modes, fraction)
            samples = self.source.select_core_pairs(fraction).states
            pins = self.pins if fraction == 1 else self._advance_pins_to_core(fraction)
            try:
                weights = compute_pinned_weights(source, target, self.modes, pins, samples)
            except PinError:
                # An inaccurate eigenfunction can vanish anywhere, so the pins may be valid.
                is_inaccurate = max(source.residual, target.residual) > options.max_basin_residual
                if best is None and (fraction == fractions[-1] or not is_inaccurate):
                    raise
                continue
            fit = BasinFit(self, fraction, pins, (replace(source, weights=weights), target))
            residuals = self.evaluator.evaluate_charts(pairs, fit.charts[:1], fit.charts[1:])
            residual = float(residuals.nanmean().nan_to_num(torch.inf))
            if best is None or residual < best_residual / MIN_CORE_IMPROVEMENT:
                best, best_residual = fit, residual
            if best_residual < max(options.max_basin_residual, self.evaluator.floor):
                break
        assert best is not None
        return best

    def _advance_pins_to_core(self, fraction: float) -> Pins:
        """Advance the pins into the core. Corresponding points still correspond after a step."""
        points = [self.pins.source, self.pins.target]
        for _ in range(MAX_PIN_STEPS // PIN_CHECK_INTERVAL):
            is_inside = self.source.is_in_core(points[0], fraction)
            if (is_inside := is_inside & self.target.is_in_core(points[1], fraction)).all():
                break
            for side, flow_map in enumerate((self.source.system.flow_map, self.evaluator.flow_map)):
                advanced = simulate_steps(flow_map, points[side], PIN_CHECK_INTERVAL)
                points[side] = torch.where(is_inside[:, None], points[side], advanced)
        return Pins(*points)
