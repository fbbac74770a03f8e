"""Inputs on which the stated errors of rates must cover the bias of the fit."""

from collections.abc import Iterator

import numpy as np

import deepkoop as dk
from benchmarks.random_cases import draw_colored_noise
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.systems import Duffing, Linear, random_starts

SQUARE = [[-2, 2]] * 2


def simulate_colored_focus(seed: int) -> dk.Trajectories:
    """Return a focus with AR(1) sensor noise of correlation 0.8 and standard deviation 0.1."""
    initial = random_starts(SQUARE, 20, seed=seed)
    states = np.array(dk.simulate(Linear([[-0.3, 2], [-2, -0.3]]), initial, dt=0.1, steps=80).runs)
    noise = 0.1 * draw_colored_noise(states.shape, 0.8, np.random.default_rng(seed))
    return dk.Trajectories(states + noise, dt=0.1)


def simulate_stiff_node(seed: int) -> dk.Trajectories:
    """Return noise-free trajectories of a node with rates -0.3 and -7.1, measured through sinh."""
    initial = random_starts(SQUARE, 60, seed=seed)
    data = dk.simulate(Linear([[-0.3, 0], [0, -7.1]]), initial, dt=0.1, steps=30)
    return dk.Trajectories(np.sinh(data.runs), dt=0.1)


def simulate_curved_wells(seed: int) -> dk.Trajectories:
    """Return noise-free Duffing trajectories, measured through quadratic and sinh terms."""
    data = dk.simulate(Duffing(), random_starts(SQUARE, 60, seed=seed), dt=0.1, steps=60)
    x, v = np.moveaxis(data.runs, -1, 0)
    return dk.Trajectories(np.stack([np.sinh(1.5 * x), v + 0.8 * x**2], axis=-1), dt=0.1)


# Each case's simulation, and the true rates of each of its attractors.
CASES = {
    "focus with colored noise": (simulate_colored_focus, [-0.3 + 2j, -0.3 - 2j]),
    "stiff node through sinh": (simulate_stiff_node, [-0.3, -7.1]),
    "two wells through a curved sensor": (simulate_curved_wells, np.roots([1, 0.5, 2])),
}


def measure_rate_errors(case: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (attractor, rate) actual and stated errors of the rates."""
    simulate_data, expected = CASES[case]
    attractors = dk.find_basins(simulate_data(seed)).attractors
    actual = [np.abs(attractor.rates - expected) for attractor in attractors]
    return np.array(actual), np.array([attractor.rate_errors for attractor in attractors])


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    for case in filter(options.is_selected, CASES):
        errors = [measure_rate_errors(case, seed) for seed in options.seeds]
        is_covered = [(actual <= 3 * stated).all() for actual, stated in errors]
        yield Row(
            case, "seeds with all rates within 3 rate_errors", [np.mean(is_covered)], "100%", ".0%"
        )
        yield Row(case, "largest error of a rate", [actual.max() for actual, _ in errors])
        yield Row(case, "largest stated error", [stated.max() for _, stated in errors])
