"""Principal eigenvalues (``rates``), which a smooth conjugacy preserves, and their pairing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deepkoop.exceptions import DataError, NotConjugateError, format_list
from deepkoop.matching.options import DEFAULT_OPTIONS, MatchOptions

# The critical value of a sum of one-sided squared z-scores grows by about this with each term.
CHI_BAR_SLOPE = 1.5


class ResonantTerm(NamedTuple):
    """The term of the normal form by which resonant monomials drive the mode of ``rate``.

    Its ``size`` and standard ``error`` are rates, for eigenfunctions of unit RMS. Only whether it
    vanishes is invariant. A linear one makes a Jordan block.
    """

    rate: complex
    size: float
    error: float
    is_linear: bool


@dataclass(frozen=True)
class AttractorSpectrum:
    """An attractor and its principal eigenvalues.

    Attributes:
        kind: "point", "cycle" or "other".
        points: (point, state) on the attractor.
        rates: (rate,) continuous-time eigenvalues. A cycle has ``i * angular frequency`` and then
            its Floquet exponents; an attractor of kind "other" has none.
        errors: (rate,) their standard errors.
        resonant_terms: One for each resonant mode, slowest first.
        is_partial: Whether ``rates`` holds only the slowest eigenvalues, in that order.
    """

    kind: str
    points: Tensor
    rates: Tensor
    errors: Tensor
    resonant_terms: tuple[ResonantTerm, ...] = ()
    is_partial: bool = False

    def __repr__(self) -> str:
        location = format_list([f"{value:.4g}" for value in self.points.mean(dim=0).tolist()])
        return f"{self.kind} {'at' if self.kind == 'point' else 'around'} ({location})"


Spectra: TypeAlias = Sequence[AttractorSpectrum]


@dataclass(frozen=True)
class RatePair:
    """A continuous-time eigenvalue of each system, in the source's time unit.

    Attributes:
        source: The source's eigenvalue.
        target: The target's eigenvalue.
        uncertainty: The standard error of their difference.
        options: The thresholds that give ``tolerance``.

    Example:
        >>> import deepkoop as dk
        >>> pair = dk.RatePair(-1.0, -1.5, uncertainty=0.01)
        >>> pair.mismatch, pair.gap <= pair.tolerance
        (0.2, False)
    """

    source: complex
    target: complex
    uncertainty: float
    options: MatchOptions = DEFAULT_OPTIONS

    @property
    def mean(self) -> complex:
        """The mean of the two eigenvalues."""
        return (self.source + self.target) / 2

    @property
    def gap(self) -> float:
        """The modulus of their difference."""
        return abs(self.source - self.target)

    @property
    def tolerance(self) -> float:
        """The largest gap that the data cannot distinguish from zero."""
        bias = self.options.relative_tolerance * abs(self.mean)
        return self.options.max_standard_errors * self.uncertainty + bias

    @property
    def mismatch(self) -> float:
        """``gap / (|source| + |target|)``: from 0 to 1, and independent of the time unit."""
        return self.gap / ((abs(self.source) + abs(self.target)) or 1.0)

    def __repr__(self) -> str:
        rates = f"{format_rate(self.source)} against {format_rate(self.target)}"
        return f"{rates} (gap {self.gap:.2g}, uncertainty {self.uncertainty:.2g})"


def format_rate(rate: complex) -> str:
    """Format an eigenvalue to five significant digits."""
    return f"{rate.real:.5g}" + (f"{rate.imag:+.5g}i" if rate.imag else "")


def pair_rates(
    source: AttractorSpectrum,
    target: AttractorSpectrum,
    time_ratio: float = 1.0,
    options: MatchOptions = DEFAULT_OPTIONS,
) -> list[RatePair]:
    """Pair as many eigenvalues as both attractors have, minimizing the total mismatch."""
    pairs = [
        RatePair(a, time_ratio * b, float(np.hypot(a_error, time_ratio * b_error)), options)
        for a, a_error in zip(source.rates.tolist(), source.errors.tolist(), strict=True)
        for b, b_error in zip(target.rates.tolist(), target.errors.tolist(), strict=True)
    ]
    costs = [pair.mismatch for pair in pairs]
    return [pairs[i] for i in _solve_assignment(costs, len(source.rates), len(target.rates))]


def pair_all_rates(
    source: Spectra, target: Spectra, time_ratio: float, options: MatchOptions = DEFAULT_OPTIONS
) -> list[RatePair]:
    """Pair attractors of the same kind, and their eigenvalues, minimizing the total mismatch."""
    attractors = pair_attractors(source, target, time_ratio, options)
    return [pair for a, b in attractors for pair in pair_rates(a, b, time_ratio, options)]


def pair_attractors(
    source: Spectra, target: Spectra, time_ratio: float, options: MatchOptions
) -> list[tuple[AttractorSpectrum, AttractorSpectrum]]:
    """Pair attractors of the same kind, minimizing the differences of their normal forms."""
    pairs: list[tuple[AttractorSpectrum, AttractorSpectrum]] = []
    for kind in ("point", "cycle", "chaotic", "stochastic"):
        rows, columns = ([x for x in spectra if x.kind == kind] for spectra in (source, target))
        candidates = [(a, b) for a in rows for b in columns]
        costs = [
            sum(pair.mismatch for pair in pair_rates(a, b, time_ratio, options))
            + len(list_unshared_terms(a, b, time_ratio, options))
            for a, b in candidates
        ]
        pairs += [candidates[index] for index in _solve_assignment(costs, len(rows), len(columns))]
    return pairs


def list_unshared_terms(
    source: AttractorSpectrum, target: AttractorSpectrum, time_ratio: float, options: MatchOptions
) -> list[str]:
    """Describe each resonant term that one attractor has, and the other measurably lacks."""
    pairs = pair_rates(source, target, time_ratio, options)
    is_comparable = len(source.resonant_terms) == len(target.resonant_terms)
    if not is_comparable or any(pair.gap > pair.tolerance for pair in pairs):
        return []
    descriptions = []
    for a, b in zip(source.resonant_terms, target.resonant_terms, strict=True):
        b = b._replace(size=time_ratio * b.size, error=time_ratio * b.error)
        smaller, larger = sorted((a, b), key=lambda term: term.size)
        zero_tolerance, gap_tolerance = (
            RatePair(a.rate, a.rate, error, options).tolerance
            for error in (smaller.error, float(np.hypot(a.error, b.error)))
        )
        if smaller.size <= zero_tolerance and larger.size - smaller.size > gap_tolerance:
            descriptions.append(
                f"only the {'source' if larger is a else 'target'} has a "
                f"{'Jordan block' if larger.is_linear else 'resonant term'} at the eigenvalue "
                + format_rate(a.rate)
            )
    return descriptions


def _solve_assignment(costs: Sequence[float], row_count: int, column_count: int) -> list[int]:
    """Return the flat indices of the optimal assignment in a row-major cost matrix."""
    rows, columns = linear_sum_assignment(np.reshape(costs, (row_count, column_count)))
    return list(rows * column_count + columns)


def find_index(spectra: Spectra, spectrum: AttractorSpectrum) -> int:
    """Return the index of that very attractor. Comparing their tensors would be ambiguous."""
    return next(index for index, other in enumerate(spectra) if other is spectrum)


def list_rates(spectra: Spectra) -> list[complex]:
    """Return the eigenvalues of all attractors."""
    return [rate for spectrum in spectra for rate in spectrum.rates.tolist()]


def estimate_time_ratio(source: Spectra, target: Spectra, options: MatchOptions) -> float:
    """Return the factor that best scales the target's eigenvalues to the source's."""
    means = [np.mean([abs(rate) for rate in list_rates(x)] or [1.0]) for x in (source, target)]
    ratio = float(means[0] / means[1])
    if pairs := pair_all_rates(source, target, ratio, options):
        weights = [(abs(pair.mean) / pair.tolerance) ** 2 for pair in pairs]
        ratio *= float(np.average([abs(x.source / x.target) for x in pairs], weights=weights))
    return ratio


def format_attractors(spectra: Spectra) -> str:
    """Describe the number of attractors of each kind."""
    nouns = {"point": "stable point", "cycle": "limit cycle", "other": "other attractor"}
    nouns |= {"chaotic": "chaotic attractor", "stochastic": "stochastic system"}
    nouns |= {"metastable": "metastable set"}
    counts = sorted(Counter(spectrum.kind for spectrum in spectra).items(), reverse=True)
    parts = [f"{count} {nouns[kind]}{'s' * (count > 1)}" for kind, count in counts]
    return " and ".join(parts) or "no isolated attractor"


def has_rates(spectra: Spectra) -> bool:
    """Whether there are attractors, and each has principal eigenvalues."""
    return bool(spectra) and all(len(spectrum.rates) for spectrum in spectra)


def check_same_attractors(source: Spectra, target: Spectra) -> None:
    """Require equally many attractors of each kind, and principal eigenvalues for the source's."""
    if Counter(x.kind for x in source) != Counter(x.kind for x in target):
        raise NotConjugateError(
            f"The attractors differ in {'kind' if len(source) == len(target) else 'number'}: the "
            f"source has {format_attractors(source)} and the target has {format_attractors(target)}"
            ". If one data set misses a basin, add trajectories there or match only shared basins."
        )
    if not has_rates(source):
        raise DataError(
            f"Both data sets show {format_attractors(source)}, and matching needs the eigenvalues "
            "of stable points or limit cycles. Give trajectories that approach one; for data "
            'around a saddle or a repeller, give `dictionary` and method="full_spectrum".'
        )


def check_same_rates(pairs: Sequence[RatePair], hint: str) -> None:
    """Raise a ``NotConjugateError`` that ends with ``hint`` if a gap exceeds its tolerance."""
    worst = max(pairs, key=lambda pair: pair.gap / pair.tolerance)
    if worst.gap > worst.tolerance:
        raise NotConjugateError(
            f"The rates differ: the source has {format_rate(worst.source)} where the target has "
            f"{format_rate(worst.target)}, a gap of {worst.gap:.2g} against an uncertainty of "
            f"{worst.uncertainty:.2g}. A smooth conjugacy preserves these eigenvalues. {hint}"
        )


def check_resolved_rates(pairs: Sequence[RatePair], options: MatchOptions) -> None:
    """Raise a ``DataError`` unless an equivalence test excludes a gap of ``max_undetected_gap``."""
    # Half the two-sided test's standard errors give a one-sided error rate of about 1%.
    z_score = options.max_standard_errors / 2
    bound = min((pair.gap + z_score * pair.uncertainty) / abs(pair.mean) for pair in pairs)
    # The likelihood ratio against all eigenvalues differing by that gap. A complex error has half
    # its variance along the gap, so a conjugate pair rightly counts twice.
    margins = np.array([options.max_undetected_gap * abs(x.mean) - x.gap for x in pairs]).clip(0)
    statistic = np.square(margins / np.maximum([x.uncertainty for x in pairs], 1e-100)).sum()
    mode_count = sum(pair.mean.imag >= 0 for pair in pairs)
    if not statistic >= z_score**2 + CHI_BAR_SLOPE * (mode_count - 1):
        raise DataError(
            "The eigenvalues are too uncertain to show that the systems are conjugate: they may "
            f"all differ by {bound:.0%}, and `max_undetected_gap` is "
            f"{options.max_undetected_gap:g}. Give more trajectories near the attractors, or less "
            "noisy ones."
        )
