"""Maps between conjugate systems, rejection of other pairs, and distances."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import deepkoop as dk
from benchmarks.forecasts import beam_sensors
from benchmarks.pairs import (
    PAIRS,
    Pair,
    build_box_sampler,
    build_van_der_pol_pair,
    draw_diffeomorphism,
)
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.matching.scores import compute_affine_error, compute_map_error
from deepkoop.systems import SecondOrder

NOISE_LEVELS = {"": 0.0, "noisy ": 0.01}
TARGETS = {
    "Van der Pol": 5e-8,
    "noisy Van der Pol": 2e-3,
    "wide Van der Pol": 1e-4,
    "node": 1e-5,
    "cycle": 5e-4,
    "4-D": 1e-4,
    "6-D": 1e-3,
    "two wells": 2e-4,
}
NON_CONJUGATE_PAIRS = {
    "mu = 1 against mu = 0.9": (PAIRS["Van der Pol"], build_van_der_pol_pair(mu=0.9)),
    "node against focus": (PAIRS["node"], PAIRS["Van der Pol"]),
    "one well against two": (
        replace(PAIRS["two wells"], sample_states=build_box_sampler([0.7, 1.3], [-0.3, 0.3])),
        PAIRS["two wells"],
    ),
    "point against cycle": (PAIRS["Van der Pol"], PAIRS["cycle"]),
}
COMPARED_PAIRS = [
    *(PAIRS[name] for name in ("Van der Pol", "node", "cycle", "two wells")),
    build_van_der_pol_pair(mu=0.5),
    replace(
        PAIRS["two wells"], system=SecondOrder(), sample_states=build_box_sampler([-3, 3], [-1, 3])
    ),
]
NOISY_CASES = ("Van der Pol", "cycle", "two wells")
TRANSFORM_COUNT = 3


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the rows of the selected cases."""
    for prefix, noise in NOISE_LEVELS.items():
        for name, pair in PAIRS.items():
            if options.is_selected(prefix + name) and (name in NOISY_CASES or not noise):
                yield from _generate_map_rows(prefix + name, pair, noise, options.seeds)
        for name, (first, second) in NON_CONJUGATE_PAIRS.items():
            if options.is_selected(prefix + name):
                rejected = [
                    _measure_rejection(first, second, noise, seed) for seed in options.seeds
                ]
                yield Row(prefix + name, "rejected", rejected, "always", ".0%")
    if options.is_selected("compare"):
        within, between = zip(*map(_compute_separation, options.seeds), strict=True)
        yield Row("compare", "largest distance between conjugates", within, "below the next row")
        yield Row("compare", "smallest distance between other systems", between)
    if options.data_directory and options.is_selected("beam"):
        yield from _generate_beam_rows(options.data_directory / "beam")


def _generate_map_rows(name: str, pair: Pair, noise: float, seeds: range) -> Iterator[Row]:
    """Yield one pair's errors. Rejection of a conjugate pair stops the benchmark."""
    results = np.array([_score_map(pair, noise, seed) for seed in seeds])
    error, affine, round_trip_error, mapped, seconds = results.T.tolist()
    target = TARGETS.get(name)
    yield Row(name, "error", error, f"{target:.0e}" if target else "never rejected", ".1e")
    yield Row(name, "best affine map's error", affine, format=".1e")
    if target:
        yield Row(name, "error of h.inverse(h(x))", round_trip_error, f"{2 * target:.0e}", ".1e")
    yield Row(name, "points mapped", mapped, "99%", ".1%")
    yield Row(name, "CPU seconds", seconds, "20" if name == "Van der Pol" else "", ".1f")


def _score_map(pair: Pair, noise: float, seed: int) -> list[float]:
    random = np.random.default_rng(seed)
    true_map, pins = pair.draw_true_map(random), pair.sample_pins(random, 1)
    a, b = pair.simulate_data(random, noise=noise), pair.simulate_data(random, true_map, noise)
    h, seconds = time_call(
        lambda: dk.match(a, b, pins=(pins, true_map(pins)), seed=seed), time.process_time
    )
    points = pair.sample_states(random, 1000)
    images = h(points)
    return [
        compute_map_error(images, true_map(points), relative=pair.is_paper_case),
        compute_affine_error(points, true_map(points), relative=pair.is_paper_case),
        compute_map_error(h.inverse(images), points),
        float(np.isfinite(images).all(axis=1).mean()),
        seconds,
    ]


def _measure_rejection(first: Pair, second: Pair, noise: float, seed: int) -> float:
    random = np.random.default_rng(seed)
    true_map = second.draw_true_map(random)
    a, b = first.simulate_data(random, noise=noise), second.simulate_data(random, true_map, noise)
    pins = first.sample_pins(random, 1)[:1], true_map(second.sample_pins(random, 1)[:1])
    try:
        dk.match(a, b, pins=pins, seed=seed)
    except dk.NotConjugateError:
        return 1.0
    return 0.0


def _compute_separation(seed: int) -> tuple[float, float]:
    random = np.random.default_rng(seed)
    data_sets = []
    for pair in COMPARED_PAIRS:
        data_sets += [
            pair.simulate_data(random),
            *(
                pair.simulate_data(random, draw_diffeomorphism(random, 2))
                for _ in range(TRANSFORM_COUNT)
            ),
        ]
    matrix = dk.distance_matrix(data_sets, seed=seed).matrix
    system = np.arange(len(data_sets)) // (1 + TRANSFORM_COUNT)
    is_same = system[:, None] == system
    return matrix[is_same].max(), matrix[~is_same].min()


def _generate_beam_rows(directory: Path) -> Iterator[Row]:
    """Compare the accelerometer with the camera from 15 to 100 ms, after it stops clipping."""
    sensors = beam_sensors(directory)
    comparison = dk.compare(sensors["accelerometer"], sensors["camera"])
    paired = sorted(
        pair.mean.imag / (2 * np.pi) for pair in comparison.paired if pair.mean.imag > 0
    )
    for frequency in paired:
        yield Row("beam", "paired frequency, Hz", [frequency], "695.6 and 1898", ".1f")
    for side, rates in (
        ("accelerometer", comparison.unpaired_source),
        ("camera", comparison.unpaired_target),
    ):
        yield Row("beam", f"modes only in the {side}", [sum(rate.imag >= 0 for rate in rates)])
