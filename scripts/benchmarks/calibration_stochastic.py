"""The calibration of results on random diffusions with one to four wells.

`python -m benchmarks.calibration_stochastic SEED INDEX...`, with scripts/ on the path, reruns some.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.random import Generator

import deepkoop as dk
from benchmarks.langevin import compute_exact_rates
from benchmarks.random_cases import Sensor
from benchmarks.random_systems import RandomSystem
from benchmarks.table import BenchmarkOptions, Row

CASES_PER_SEED, MAX_SUBSTEP = 20, 0.15
# The trajectory count and the step count.
SAMPLINGS = ((4, 2_500), (40, 600), (1_500, 15))
# A case is answerable if its exact spectrum has this gap, and each well this fraction of the data.
MIN_GAP, MIN_OCCUPANCY = 5.0, 0.04
MEASURES = {
    "sets": ("wrong count or kind, without an error", "at most 1%"),
    "raised": ("find_basins raised an error", "at most 10%"),
    "rate_errors": ("true slow rate within 3 rate_errors", "at least 95%"),
    "trusted": ("trusted rate within 10% of a true eigenvalue", "at least 99%"),
}


@dataclass(frozen=True)
class StochasticCase:
    """Measured data, with the number of wells and the exact eigenvalues, slowest first."""

    data: dk.Trajectories
    well_count: int
    rates: np.ndarray
    description: str


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    if not options.is_selected("stochastic"):
        return
    events = defaultdict(list)
    for seed, index in product(options.seeds, range(CASES_PER_SEED)):
        for measure, values in run_case(seed, index).items():
            events[measure].extend(values)
    for measure, (description, target) in MEASURES.items():
        counts = f"{description}: {sum(events[measure])} of {len(events[measure])}"
        yield Row(f"stochastic {measure}", counts, [np.mean(events[measure])], target, ".1%")


def draw_case(well_count: int, rng: Generator) -> StochasticCase | None:
    """Measure a tilted cosine potential between walls, perhaps beside a fast linear coordinate.

    Returns None if the case is not answerable, which depends only on the true system and states.
    """
    tilt, barrier, edge = rng.uniform(-0.05, 0.05), rng.uniform(2, 5), np.pi * (well_count - 1)
    # With wells at a distance of 2 pi and a curvature of one, a barrier has the height 2.
    sigma, fast_rate, dimension = (4 / barrier) ** 0.5, rng.uniform(1, 2), rng.integers(1, 3)

    def compute_potential(x: np.ndarray) -> np.ndarray:
        inner = x.clip(-edge, edge)
        return tilt * x - np.cos(inner + edge) + (x - inner) ** 2 / 2

    def compute_drift(states: np.ndarray) -> np.ndarray:
        inner, drift = states[:, 0].clip(-edge, edge), -fast_rate * states
        drift[:, 0] = inner - states[:, 0] - tilt - np.sin(inner + edge)
        return drift

    rates = compute_exact_rates(compute_potential, sigma, edge + 6 * sigma, 30)
    if dimension == 2:
        rates = -np.sort(-np.add.outer([0, *rates], -fast_rate * np.arange(8)).ravel())[1:]
    if well_count > 1 and rates[well_count - 1] / rates[well_count - 2] < MIN_GAP:
        return None
    (trajectory_count, step_count), dt = SAMPLINGS[rng.integers(3)], rng.uniform(0.15, 0.8)
    bounds = [[-edge - 2, edge + 2], [-2, 2]][:dimension]
    samples = [rng.uniform(*np.transpose(bounds), (trajectory_count, dimension))]
    substep_count = int(np.ceil(dt / MAX_SUBSTEP))
    for increments in rng.normal(size=(step_count, substep_count, *samples[0].shape)):
        states, step = samples[-1], dt / substep_count
        for noise in sigma * step**0.5 * increments:  # Heun's method.
            drift = compute_drift(states)
            states = (
                states + step / 2 * (drift + compute_drift(states + step * drift + noise)) + noise
            )
        samples.append(states)
    states = np.stack(samples, axis=1)
    wells = np.round((states[..., 0].clip(-edge, edge) + edge) / (2 * np.pi)).astype(int)
    if np.bincount(wells.ravel(), minlength=well_count).min() < MIN_OCCUPANCY * wells.size:
        return None
    values = Sensor.draw_random(RandomSystem("wells", None, bounds), rng)(states)
    noise_level, time_unit = rng.choice([0, 0.02, 0.05]), 10 ** rng.uniform(-2, 2)
    values += noise_level * values.std(axis=(0, 1)) * rng.normal(size=values.shape)
    description = (
        f"{well_count} wells in {dimension}-D, barrier {barrier:.1f}, {trajectory_count} x "
        f"{step_count} steps of {dt:.2f}, noise {noise_level}"
    )
    data = dk.Trajectories(values, dt=dt * time_unit)
    return StochasticCase(data, well_count, rates / time_unit, description)


def run_case(seed: int, index: int) -> dict[str, list[bool]]:
    """Return one case's events for each measure, and print its failures to stderr."""
    rng = np.random.default_rng([seed, index, 3])
    while (case := draw_case(1 + index % 4, rng)) is None:
        pass
    try:
        with warnings.catch_warnings(action="ignore", category=dk.DeepKoopWarning):
            sets = dk.find_basins(case.data)
    except dk.DeepKoopError as error:
        print(f"case ({seed}, {index}): {case.description}: {error!r}", file=sys.stderr)
        return {"raised": [True], "sets": [False]}
    kinds, spectrum = [x.kind for x in sets.attractors], sets.model.spectrum
    slow = slice(1, max(2, case.well_count))
    errors = np.abs(spectrum.rates[slow] - case.rates[: len(spectrum.rates[slow])])
    trusted = spectrum.rates[1:][spectrum.trusted[1:]]
    events = {
        "raised": [False],
        "sets": [kinds != ["metastable"] * case.well_count],
        "rate_errors": (errors <= 3 * spectrum.rate_errors[slow]).tolist(),
        "trusted": (np.abs(trusted[:, None] / case.rates - 1) <= 0.1).any(axis=1).tolist(),
    }
    if events["sets"][0] or not all(events["rate_errors"] + events["trusted"]):
        ratios = (spectrum.rates[1:6] / case.rates[: len(spectrum.rates[1:6])]).real.round(2)
        details = f"found {kinds}, estimated over true rates {ratios}, {events}"
        print(f"case ({seed}, {index}): {case.description}: {details}", file=sys.stderr, flush=True)
    return events


if __name__ == "__main__":
    case_seed, *case_indices = map(int, sys.argv[1:])
    for case_index in case_indices or range(CASES_PER_SEED):
        run_case(case_seed, case_index)
