"""Learned dictionaries: forecasts of one system, and maps between two."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import deepkoop as dk
from benchmarks.cases import create_case
from benchmarks.forecasts import compute_forecast_errors, compute_rms
from benchmarks.pairs import PAIRS, Pair
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.api.match import build_matcher
from deepkoop.matching.scores import compute_affine_error, compute_map_error

Metrics = dict[str, float]

TARGETS = {
    "Duffing, short": {
        "linear RMSE at 10": "0.03",
        "re-lifted RMSE at 50": "5e-4",
        "CPU seconds": "60",
    },
    "encoder, Van der Pol": {"error": "1e-4", "untrained error / error": "5", "CPU seconds": "120"},
    "encoder, noisy Van der Pol": {"error": "1e-2"},
    "paper's recipe, similarity 100": {"error": "0.05", "untrained loss / loss, validation": "10"},
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield each metric of each selected case, over the seeds."""
    measure_full_spectrum = partial(_measure_map, PAIRS["Van der Pol"], method="full_spectrum")
    cases: dict[str, Callable[[int], Metrics]] = {
        "Duffing, short": _measure_forecasts,
        "encoder, Van der Pol": partial(_measure_map, PAIRS["Van der Pol"]),
        "encoder, noisy Van der Pol": partial(_measure_map, PAIRS["Van der Pol"], noise=0.01),
        "paper's recipe, similarity 100": partial(measure_full_spectrum, similarity=100),
        "paper's recipe, similarity 0": measure_full_spectrum,
    }
    for name in filter(options.is_selected, cases):
        values = defaultdict(list)
        for seed in options.seeds:
            for metric, value in cases[name](seed).items():
                values[metric].append(value)
        for metric, seed_values in values.items():
            target = TARGETS.get(name, {}).get(metric, "")
            format_spec = ".1%" if metric == "points mapped" else ".3g"
            yield Row(name, metric, seed_values, target, format_spec)


def _measure_forecasts(seed: int) -> Metrics:
    simulation = create_case("Duffing", long=False)
    data = simulation.draw(seed)
    test_set = np.stack(simulation.simulate_test_set(1000, 50, seed).runs)
    train = partial(dk.learn, data, seed=seed, progress=False)
    learned, seconds = time_call(train, time.process_time)
    model = dk.fit(data, dictionary=learned, seed=seed)
    linear = model.predict(test_set[:, 0], 10, linear=True)
    return {
        "linear RMSE at 10": compute_rms(linear[:, 1:] - test_set[:, 1:11]),
        "re-lifted RMSE at 50": compute_rms(compute_forecast_errors(model, test_set)),
        "CPU seconds": seconds,
    }


def _measure_map(
    pair: Pair, seed: int, *, noise: float = 0.0, method: str = "principal", **options: Any
) -> Metrics:
    generator = np.random.default_rng(seed)
    true_map = pair.draw_true_map(generator)
    a, b = (
        pair.simulate_data(generator, noise=noise),
        pair.simulate_data(generator, true_map, noise),
    )
    pin, points = pair.sample_pins(generator, 1), pair.sample_states(generator, 1000)
    pins = (pin, true_map(pin))
    options["pins"] = pins if method == "principal" else None
    epochs: list[dk.Progress] = []
    options |= {"method": method, "seed": seed, "progress": False, "callback": epochs.append}
    _, seconds = time_call(partial(dk.learn, a, b, **options), time.process_time)
    matcher = build_matcher(a, b, pins=pins, seed=seed)

    def score_epoch(progress: dk.Progress) -> tuple[float, float]:
        h = matcher.fit_map(progress.dictionary, method=method, polish=False, estimate_errors=False)
        images = h.images(points)
        error = compute_map_error(images, true_map(points), relative=pair.is_paper_case)
        return error, float(np.isfinite(images).all(axis=1).mean())

    first, best = epochs[0], epochs[epochs[-1].best_round]
    error, mapped_fraction = score_epoch(best)
    metrics = {"error": error, "points mapped": mapped_fraction}
    if method == "principal":
        untrained = score_epoch(first)[0]
        metrics |= {"untrained error": untrained, "untrained error / error": untrained / error}
    else:
        gain = first.metrics["held_out_loss"] / best.metrics["held_out_loss"]
        metrics["untrained loss / loss, validation"] = gain
        metrics["gap between the least-squares spectra"] = best.metrics["spectral_gap"]
    affine = compute_affine_error(points, true_map(points), relative=pair.is_paper_case)
    return metrics | {"best affine map's error": affine, "CPU seconds": seconds}
