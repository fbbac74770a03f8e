"""Inputs on which a plausible but wrong set of attractors is easy to report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import deepkoop as dk
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.systems import random_starts

BOUNDS = [[-2, 2], [-2, 2]]
SWITCH_BOUNDS = [[0, 3], [0, 3]]
SWITCH = dk.System(
    {
        "x": "x**4/(0.5**4 + x**4) + 0.5**4/(0.5**4 + y**4) - x",
        "y": "y**4/(0.5**4 + y**4) + 0.5**4/(0.5**4 + x**4) - y",
    }
)
Result = dk.Basins | dk.DeepKoopError


@dataclass(frozen=True)
class FaultCase:
    """Data for a seed, and a predicate on the result of `find_basins` or on its error."""

    generate_data: Callable[[int], dk.Trajectories]
    is_expected: Callable[[Result], bool]

    def compute_result(self, seed: int) -> Result:
        try:
            return dk.find_basins(self.generate_data(seed), seed=seed)
        except dk.DeepKoopError as error:
            return error


def simulate_slow_passage(seed: int, offset: float) -> dk.Trajectories:
    system = dk.System({"x": f"x - x**3 + {offset}", "y": "-y"})
    starts = random_starts(BOUNDS, 100, seed=seed)
    return dk.simulate(system, starts, dt=0.1, steps=80, noise=0.01, seed=seed)


def simulate_logistic_map(seed: int) -> dk.Trajectories:
    rng = np.random.default_rng(seed)
    states = [rng.uniform(0.1, 0.9, (20, 1))]
    for _ in range(100):
        states.append(3.9 * states[-1] * (1 - states[-1]))
    return dk.Trajectories(rng.normal(np.stack(states, axis=1), 0.01), dt=1.0)


def simulate_quantized_node(seed: int) -> dk.Trajectories:
    decay = np.exp(np.outer(0.05 * np.arange(101), [-0.3, -0.7]))
    states = random_starts(BOUNDS, 30, seed=seed)[:, None] * decay
    return dk.Trajectories(0.2 * np.round(states / 0.2), dt=0.05)


def simulate_langevin(seed: int, sigma: float, drift: Callable) -> dk.Trajectories:
    """Return 5 trajectories of dx = drift(x) dt + sigma dW, by the Euler-Maruyama method."""
    rng, step = np.random.default_rng(seed), 0.02
    states = [rng.uniform(-1.5, 1.5, (5, 1))]
    for increment in rng.normal(0, sigma * step**0.5, (399 * 25, 5, 1)):
        states.append(states[-1] + step * drift(states[-1]) + increment)
    return dk.Trajectories(np.stack(states[::25], axis=1), dt=0.5)


def simulate_jittered_cycle(seed: int) -> dk.Trajectories:
    """Return 20 periods of 200 samples, with smooth fluctuations of amplitude and frequency."""
    rng, step = np.random.default_rng(seed), 2 * np.pi / 200
    forcing, amplitude, phase, samples = np.zeros(2), 1.0, 0.0, []
    for increment in rng.normal(0, (2 * step) ** 0.5, (4_000, 2)):
        forcing += increment - step * forcing
        amplitude += step * (0.25 * amplitude * (1 - amplitude**2) + 0.04 * forcing[0])
        phase += step * (1 + 0.05 * forcing[1])
        samples.append([amplitude * np.cos(phase), amplitude * np.sin(phase)])
    return dk.Trajectories(rng.normal(samples, 0.002), dt=step)


def simulate_steep_switch(seed: int) -> dk.Trajectories:
    starts = random_starts(SWITCH_BOUNDS, 1_000, seed=seed)
    return dk.simulate(SWITCH, starts, dt=0.1, steps=10, noise=0.015, seed=seed)


def has_kinds(result: Result, *kinds: str) -> bool:
    return isinstance(result, dk.Basins) and tuple(x.kind for x in result.attractors) == kinds


def has_single_point(result: Result, location: list[float], tolerance: float) -> bool:
    if not has_kinds(result, "point"):
        return False
    return np.allclose(result.attractors[0].location, location, atol=tolerance)


def has_metastable_wells(result: Result) -> bool:
    if not has_kinds(result, "metastable", "metastable"):
        return False
    return np.allclose([x.location[0] for x in result.attractors], [-1, 1], atol=0.3)


def has_cycle_with_rate(result: Result, rate: float) -> bool:
    if not has_kinds(result, "cycle"):
        return False
    return abs(result.attractors[0].rates[0] - rate) <= 3 * result.attractors[0].rate_errors[0]


def classifies_switch_basins(result: Result) -> bool:
    """Whether there are 3 points, and at most 3% of new initial conditions are unclassified."""
    points = random_starts(SWITCH_BOUNDS, 2_000, seed=2**31)
    return has_kinds(result, *["point"] * 3) and np.mean(result.assign(points) < 0) <= 0.03


CASES = {
    "slow passage, offset 0.39": FaultCase(
        lambda seed: simulate_slow_passage(seed, 0.39),
        lambda result: has_single_point(result, [1.16, 0], 0.02),
    ),
    "slow passage, offset 0.42": FaultCase(
        lambda seed: simulate_slow_passage(seed, 0.42),
        lambda result: has_single_point(result, [1.16, 0], 0.02),
    ),
    "noisy logistic map": FaultCase(
        simulate_logistic_map, lambda result: has_kinds(result, "other")
    ),
    "quantized node": FaultCase(
        simulate_quantized_node, lambda result: has_single_point(result, [0, 0], 0.1)
    ),
    "hopping between wells": FaultCase(
        lambda seed: simulate_langevin(seed, 0.8, lambda x: x - x**3),
        has_metastable_wells,
    ),
    "point under process noise": FaultCase(
        lambda seed: simulate_langevin(seed, 0.05, lambda x: -x),
        lambda result: has_single_point(result, [0], 0.02),
    ),
    "oversampled cycle with jitter": FaultCase(
        simulate_jittered_cycle, lambda result: has_cycle_with_rate(result, -0.5)
    ),
    "steep switch": FaultCase(simulate_steep_switch, classifies_switch_basins),
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    for name, case in CASES.items():
        if options.is_selected(name):
            flags = [case.is_expected(case.compute_result(seed)) for seed in options.seeds]
            measure = f"expected result ({sum(flags)} of {len(flags)})"
            yield Row(name, measure, [float(np.mean(flags))], "100%", ".0%")
