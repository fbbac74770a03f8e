"""How often results on random systems are wrong without an error, and whether stated errors hold.

`--only` selects a family or a measure. Failing cases are printed to stderr, and
`python -m benchmarks.calibration SEED INDEX...`, with scripts/ on the path, reruns some of them.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment

import deepkoop as dk
from benchmarks import calibration_stochastic
from benchmarks.random_cases import Case, Recording, draw_case, get_family
from benchmarks.random_systems import FAMILIES, TrueAttractor
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.api.basin_search import fit_state_model

CASES_PER_SEED = 40
MAP_POINT_COUNT = 200
MAX_HARMONIC_ORDER = 10
# Each measure's description and target. Its value is the fraction of events with that description.
BASIN_MEASURES = {
    "attractors": ("wrong count or kind, without an error", "at most 1%"),
    "raised": ("find_basins raised an error", "at most 10%"),
    "rate_errors": ("true rate within 3 rate_errors", "at least 95%"),
    "trusted": ("trusted rate within 10% of a true eigenvalue", "at least 99%"),
}
MATCH_MEASURES = {
    "match rejected": ("conjugate pair raised NotConjugateError", "at most 1%"),
    "match failed": ("conjugate pair raised another error", "at most 10%"),
    "match accepted": ("pair with rates 10% apart accepted", "at most 1%"),
    "match map error": ("mapped point within 3 times its estimated error", "at least 95%"),
}
MEASURES = BASIN_MEASURES | MATCH_MEASURES


@dataclass(frozen=True)
class Outcome:
    """One case's events for a measure, and a description of the failure, if there was one.

    `ratios` are stated errors over actual errors.
    """

    measure: str
    events: Collection[bool]
    failure: str = ""
    ratios: Collection[float] = ()


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    yield from calibration_stochastic.generate_rows(options)
    families = [family for family in FAMILIES if options.is_selected(family)]
    measures = [measure for measure in MEASURES if options.is_selected(measure)]
    if not families and not measures:
        return
    events, ratios = defaultdict(list), defaultdict(list)
    for seed, index in product(options.seeds, range(CASES_PER_SEED)):
        if get_family(index) in (families or FAMILIES):
            for outcome in run_case(seed, index, measures or MEASURES):
                events[outcome.measure].extend(outcome.events)
                ratios[outcome.measure].extend(outcome.ratios)
    for measure, (description, target) in MEASURES.items():
        if values := events[measure]:
            counts = f"{description}: {sum(values)} of {len(values)}"
            yield Row(measure, counts, [np.mean(values)], target, ".1%")
        if ratios[measure]:
            yield Row(measure, "median stated over actual error", [np.nanmedian(ratios[measure])])


def run_case(seed: int, index: int, measures: Collection[str] = MEASURES) -> list[Outcome]:
    """Return one case's outcomes for `measures`, and print its failures to stderr."""
    # One case in four is matched, and the families take turns.
    is_matched = (index // len(FAMILIES) + seed) % len(FAMILIES) == index % len(FAMILIES)
    needs_match = is_matched and any(measure in MATCH_MEASURES for measure in measures)
    needs_basins = any(measure in BASIN_MEASURES for measure in measures)
    if not needs_match and not needs_basins:
        return []
    case, outcomes = draw_case(seed, index), []
    with warnings.catch_warnings(action="ignore", category=dk.DeepKoopWarning):
        outcomes += evaluate_basins(case) if needs_basins else []
        outcomes += evaluate_matching(case, measures) if needs_match else []
    outcomes = [outcome for outcome in outcomes if outcome.measure in measures]
    for outcome in outcomes:
        if outcome.failure:
            print(f"{case}: {outcome.measure}: {outcome.failure}", file=sys.stderr, flush=True)
    return outcomes


def evaluate_basins(case: Case) -> Iterator[Outcome]:
    try:
        basins = dk.find_basins(case.recording.data)
    except dk.DeepKoopError as error:
        yield Outcome("raised", [True], repr(error))
        yield Outcome("attractors", [False])
        yield score_trusted_rates(case, dk.fit(case.recording.data))
        return
    yield Outcome("raised", [False])
    found, expected = (
        sorted(attractor.kind for attractor in result.attractors)
        for result in (basins, case.recording)
    )
    is_wrong = found != expected
    yield Outcome("attractors", [is_wrong], f"found {found}, expected {expected}" * is_wrong)
    if not is_wrong:
        yield score_rate_errors(case, basins)
    yield score_trusted_rates(case, basins.model)


def pair_rates(case: Case, basins: dk.Basins) -> np.ndarray:
    """Return (rate, 3) rows of true rate, estimate and stated error, in the equations' time.

    Attractors are paired by location. A missing estimate is NaN.
    """
    recording, unit, rows = case.recording, case.protocol.time_unit, []
    scale = recording.sensor(recording.states).std(axis=(0, 1))
    for truth in recording.attractors:
        location = recording.sensor(truth.points).mean(axis=0)
        attractor = min(
            (attractor for attractor in basins.attractors if attractor.kind == truth.kind),
            key=lambda attractor: np.linalg.norm((attractor.location - location) / scale),
        )
        padding = np.full(len(truth.rates), np.nan)
        rates, errors = (
            np.append(values * unit, padding) for values in (attractor.rates, attractor.rate_errors)
        )
        costs = np.nan_to_num(np.abs(truth.rates[:, None] - rates), nan=1e9)
        indices = linear_sum_assignment(costs)[1]
        rows += zip(truth.rates, rates[indices], errors[indices], strict=True)
    return np.reshape(rows, (-1, 3))


def score_rate_errors(case: Case, basins: dk.Basins) -> Outcome:
    """Score each real rate and each conjugate pair once. A NaN rate or error is a failure."""
    rows = pair_rates(case, basins)
    expected, rates, errors = rows[rows[:, 0].imag >= 0].T
    actual, stated = np.abs(rates - expected), errors.real
    is_covered = actual <= 3 * stated
    failures = [
        f"{rates[i]:.5g} +/- {stated[i]:.2g}, expected {expected[i]:.5g}"
        for i in np.flatnonzero(~is_covered)
    ]
    return Outcome("rate_errors", is_covered, "; ".join(failures), stated / actual.clip(1e-16))


def list_eigenvalues(attractor: TrueAttractor) -> np.ndarray:
    """Return the sums of an attractor's rates, and for a cycle those plus its harmonics."""
    orders = np.array(list(product(range(MAX_HARMONIC_ORDER + 1), repeat=len(attractor.rates))))
    sums = orders[orders.sum(axis=1) <= MAX_HARMONIC_ORDER] @ attractor.rates
    if attractor.period is None:
        return sums
    harmonics = np.arange(-2 * MAX_HARMONIC_ORDER, 2 * MAX_HARMONIC_ORDER + 1)
    return (sums[:, None] + 2j * np.pi * harmonics / attractor.period).ravel()


def score_trusted_rates(case: Case, model: dk.KoopmanModel) -> Outcome:
    """Score each conjugate pair once, without the constant. Chaos has no known eigenvalues."""
    attractors, spectrum, dt = case.recording.attractors, model.spectrum, case.protocol.dt
    if any(attractor.kind == "other" for attractor in attractors):
        return Outcome("trusted", [])
    is_scored = (spectrum.multipliers.imag >= 0) & (np.abs(spectrum.multipliers - 1) > 1e-9)
    rates = spectrum.rates[spectrum.trusted & is_scored] * case.protocol.time_unit
    eigenvalues = np.concatenate([list_eigenvalues(attractor) for attractor in attractors])
    # Sampling aliases frequencies. The eigenvalue 0 has the tolerance of the slowest rate.
    eigenvalues = eigenvalues.real + 1j * np.angle(np.exp(1j * eigenvalues.imag * dt)) / dt
    eigenvalues = np.append(eigenvalues, eigenvalues.conj())
    slowest = min(np.abs(attractor.rates.real).min() for attractor in attractors)
    tolerances = 0.1 * np.abs(eigenvalues).clip(slowest)
    is_true = (np.abs(rates[:, None] - eigenvalues) <= tolerances).any(axis=1)
    return Outcome("trusted", is_true, ", ".join(f"{rate:.3g}" for rate in rates[~is_true]))


def evaluate_matching(case: Case, measures: Collection[str]) -> Iterator[Outcome]:
    if (conjugate := case.draw_conjugate()) is None:
        return
    source, (target, states) = case.recording, conjugate
    pins = source.sensor(states), target.sensor(states)
    # The default fit of the source, made once for both calls.
    match_data = partial(
        dk.match, source.data, pins=pins, models=(fit_state_model(source.data), None)
    )
    if any(measure in MATCH_MEASURES and measure != "match accepted" for measure in measures):
        try:
            mapping = match_data(target.data)
        except dk.DeepKoopError as error:
            is_rejected = isinstance(error, dk.NotConjugateError)
            yield Outcome("match rejected", [is_rejected], repr(error) * is_rejected)
            yield Outcome("match failed", [not is_rejected], repr(error) * (not is_rejected))
        else:
            yield from (Outcome("match rejected", [False]), Outcome("match failed", [False]))
            if hasattr(mapping, "estimate_error"):
                yield score_map_errors(case, target, mapping)
    if "match accepted" in measures:
        # The same samples at a 10% shorter time step have rates that are 10% larger.
        faster = dk.Trajectories(target.data.runs, dt=target.data.dt / 1.1)
        try:
            mapping = match_data(faster)
        except dk.DeepKoopError:
            yield Outcome("match accepted", [False])
        else:
            yield Outcome("match accepted", [True], str(mapping.rates))


def score_map_errors(case: Case, target: Recording, mapping: dk.FittedMap) -> Outcome:
    """Score new points within the bounds. A point passes if all of its coordinates do."""
    rng = np.random.default_rng([case.seed, case.index, 2])
    states = case.protocol.system.draw_states(MAP_POINT_COUNT, rng)
    points = case.recording.sensor(states)
    actual = np.abs(mapping(points) - target.sensor(states))
    is_mapped = np.isfinite(actual).all(axis=1)
    actual, stated = actual[is_mapped], mapping.estimate_error(points)[is_mapped]
    is_covered = (actual <= 3 * stated).all(axis=1)
    failure = f"{is_covered.sum()} of {len(is_covered)} mapped points are covered"
    is_failure = bool(is_covered.sum() < 0.95 * len(is_covered))
    ratios = (stated / actual.clip(1e-300)).ravel()
    return Outcome("match map error", is_covered, failure * is_failure, ratios)


if __name__ == "__main__":
    case_seed, *case_indices = map(int, sys.argv[1:])
    for case_index in case_indices or range(CASES_PER_SEED):
        run_case(case_seed, case_index)
