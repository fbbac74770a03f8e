"""The distance between two systems' principal eigenvalues."""

import math
from dataclasses import dataclass, replace

from deepkoop.matching import rates
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.rates import AttractorSpectrum, RatePair, Spectra, format_rate
from deepkoop.matching.statistical_spectra import INVARIANT_NAMES, truncate_spectra
from deepkoop.numerics.tensors import Array


@dataclass(frozen=True)
class Comparison:
    """Two systems' principal eigenvalues, as ``compare`` pairs them.

    Attributes:
        distance: The mean of ``|a - b| / (|a| + |b|)`` over the optimal pairing, where a surplus
            eigenvalue counts 1, and so does one with an unshared resonant term. It is zero for
            conjugate systems, and NaN if the attractors of one cannot be established.
        paired: The eigenvalues that agree within their tolerance.
        unpaired_source: The source's other eigenvalues.
        unpaired_target: The target's other eigenvalues, in the source's time unit.
        attractors: A description of each system's attractors.
        time_ratio: The target's time that passes in one unit of the source's.
        unshared_terms: Describes each Jordan block or resonant term that only one system has.
        cause: Why the distance is NaN; otherwise empty.
        invariants: What stands in for principal eigenvalues, if anything: "slow eigenvalues",
            "Lyapunov exponents", or "slowest eigenvalues" where only those are resolved.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> a, b = (dk.Trajectories(0.9 ** np.arange(50), dt) for dt in (1.0, 3.0))
        >>> comparison = dk.compare(a, b)
        >>> round(comparison.distance, 6), comparison.paired
        (0.5, ())
    """

    distance: float
    paired: tuple[RatePair, ...]
    unpaired_source: tuple[complex, ...]
    unpaired_target: tuple[complex, ...]
    attractors: tuple[str, str]
    time_ratio: float
    unshared_terms: tuple[str, ...] = ()
    cause: str = ""
    invariants: str = ""

    @property
    def verdict(self) -> str:
        """A sentence that states whether the systems are smoothly conjugate, and why."""
        if math.isnan(self.distance):
            return f"The comparison is undecided. {self.cause}".strip()
        if self.unshared_terms:
            return f"The systems are not smoothly conjugate: {'; '.join(self.unshared_terms)}."
        if self.unpaired_source or self.unpaired_target:
            return "Some eigenvalues are unpaired: the systems differ, or the data hide a mode."
        if self.invariants:
            return (
                f"The {self.invariants} agree, which is necessary for a conjugacy but not "
                "sufficient."
            )
        return "All eigenvalues agree: near their attractors, the systems appear to be conjugate."

    def __repr__(self) -> str:
        distance = "unknown" if math.isnan(self.distance) else f"{self.distance:.3g}"
        lines = [f"distance {distance}: {self.attractors[0]} against {self.attractors[1]}"]
        if self.time_ratio != 1:
            lines.append(f"time ratio: {self.time_ratio:.6g}")
        entries = [(f"paired: {pair}", pair.mean) for pair in self.paired]
        entries += [(f"only in the source: {format_rate(x)}", x) for x in self.unpaired_source]
        entries += [(f"only in the target: {format_rate(x)}", x) for x in self.unpaired_target]
        for text, rate in entries:
            if rate.imag >= 0:
                lines.append(text + f", frequency {rate.imag / math.tau:.5g}" * (rate.imag > 0))
        return "\n".join([*lines, self.verdict])


@dataclass(frozen=True)
class DistanceMatrix:
    """The distances of ``compare`` between every two of several data sets.

    Attributes:
        names: The data sets, in the order of the rows and columns.
        matrix: (data set, data set) symmetric distances.
        causes: For each data set whose distances are NaN, a sentence that names it and the cause.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> dk.distance_matrix([dk.Trajectories(0.9 ** np.arange(50), dt=1.0)] * 2).names
        ('set 0', 'set 1')
    """

    names: tuple[str, ...]
    matrix: Array
    causes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        names = [name.ljust(max(map(len, self.names))) for name in self.names]
        rows = (" ".join(f"{value:8.2g}" for value in row) for row in self.matrix)
        return "\n".join([*map(" ".join, zip(names, rows, strict=True)), *self.causes])


def compare_spectra(
    source: Spectra, target: Spectra, rescale_time: bool, options: MatchOptions
) -> Comparison:
    """Pair two systems' eigenvalues, and compute their distance."""
    source, target = truncate_spectra(source, target)
    counts = [len(x.rates) for x in (*source, *target) if x.is_partial and len(x.rates)]
    if counts:
        source, target = (
            [_keep_slowest(x, min(counts)) for x in side] for side in (source, target)
        )
    ratio = rates.estimate_time_ratio(source, target, options) if rescale_time else 1.0
    pairs, distance = rates.pair_all_rates(source, target, ratio, options), math.nan
    in_source, in_target = rates.list_rates(source), [ratio * x for x in rates.list_rates(target)]
    terms = tuple(
        term
        for a, b in rates.pair_attractors(source, target, ratio, options)
        for term in rates.list_unshared_terms(a, b, ratio, options)
    )
    if rates.has_rates(source) and rates.has_rates(target):
        count = len(in_source) + len(in_target) - len(pairs)
        distance = (sum(pair.mismatch for pair in pairs) + count - len(pairs) + len(terms)) / count
    paired = tuple(pair for pair in pairs if pair.gap <= pair.tolerance)
    for pair in paired:
        in_source.remove(pair.source)
        in_target.remove(pair.target)
    attractors = rates.format_attractors(source), rates.format_attractors(target)
    unpaired = tuple(in_source), tuple(in_target)
    kinds, cause = [spectrum.kind for spectrum in (*source, *target)], ""
    if kinds.count("stochastic") == 1 and not math.isnan(distance):
        distance, cause = math.nan, "Only one system has strong process noise."
    names = " and ".join(name for kind, name in INVARIANT_NAMES.items() if kind in kinds)
    names = names or "slowest eigenvalues" * bool(counts)
    return Comparison(distance, paired, *unpaired, attractors, ratio, terms, cause, names)


def _keep_slowest(spectrum: AttractorSpectrum, count: int) -> AttractorSpectrum:
    """Return a point's ``count`` slowest eigenvalues: an unresolved one is not a difference."""
    if spectrum.kind != "point":
        return spectrum
    order = spectrum.rates.real.argsort(descending=True, stable=True)
    indices = (order.sort().values if spectrum.is_partial else order)[:count]
    return replace(spectrum, rates=spectrum.rates[indices], errors=spectrum.errors[indices])
