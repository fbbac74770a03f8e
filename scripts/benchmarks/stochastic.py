"""Slow eigenvalues, metastable sets, forecast intervals, and the distances of chaotic systems."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from scipy.stats import ortho_group

import deepkoop as dk
from benchmarks.cases import SYSTEMS, create_case
from benchmarks.langevin import compute_double_well, compute_exact_rates, compute_prinz_potential
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.systems import Simulation

LEVEL, HORIZONS = 0.9, [1, 10, 50]
PRINZ_DT, PRINZ_SAMPLE_COUNT, PRINZ_BIN_COUNTS = 0.005, 20_000, range(20, 201, 10)
ROSSLER = dk.System({"x": "-y - z", "y": "x + 0.2*y", "z": "0.2 + z*(x - 5.7)"})


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    cases = {f"double well, sigma {x}": partial(_score_wells, sigma=x) for x in (0.5, 0.6, 0.8)}
    cases["four wells"] = partial(_score_wells, dimension=2)
    for name, dimension in ("double well", 1), ("four wells", 2):
        for suffix, observe in ("5% noise", _add_noise), ("tanh sensors", _apply_sensors):
            cases[f"{name}, {suffix}"] = partial(_score_wells, dimension=dimension, observe=observe)
    cases |= {"Prinz potential": _score_prinz, "Ornstein-Uhlenbeck": _score_ornstein_uhlenbeck}
    cases["intervals, double well"] = partial(_score_intervals, simulation=_create_wells(0.5, 1))
    for size in "long", "short":
        simulation = create_case("Duffing", long=size == "long", noise=0.01)
        cases[f"intervals, noisy Duffing, {size}"] = partial(
            _score_intervals, simulation=simulation
        )
    if options.data_directory:
        cases["intervals, measured pendulum"] = _score_pendulum
    cases["Lorenz"] = _score_lorenz
    for name, score in cases.items():
        if options.is_selected(name):
            yield from score(name, options)


def _create_wells(sigma: float, dimension: int) -> Simulation:
    equations = {name: f"{name} - {name}**3" for name in "xy"[:dimension]}
    return Simulation(
        dk.System(equations, diffusion=sigma), [[-1.5, 1.5]] * dimension, 0.25, 1000, 100
    )


@cache
def _simulate_wells(sigma: float, dimension: int, seed: int) -> np.ndarray:
    return np.array(_create_wells(sigma, dimension).draw(seed).runs)


def _add_noise(states: np.ndarray, seed: int, is_noisy: bool) -> np.ndarray:
    noise = np.random.default_rng([seed, 1]).normal(size=states.shape)
    return states + is_noisy * 0.05 * states.std() * noise


def _apply_sensors(states: np.ndarray, seed: int, is_noisy: bool) -> np.ndarray:
    """Return 100 channels tanh(x W + b), with noise of 1% of their RMS standard deviation."""
    rng = np.random.default_rng([seed, 2])
    values = np.tanh(states @ rng.normal(size=(states.shape[-1], 100)) + rng.normal(size=100))
    scale = values.reshape(-1, 100).var(axis=0).mean() ** 0.5
    return values + is_noisy * 0.01 * scale * rng.normal(size=values.shape)


def _score_wells(
    name: str,
    options: BenchmarkOptions,
    sigma: float = 0.5,
    dimension: int = 1,
    observe: Callable[[np.ndarray, int, bool], np.ndarray] | None = None,
) -> Iterator[Row]:
    expected, results = compute_exact_rates(compute_double_well, sigma, 3.0)[0], []
    for seed in options.seeds:
        states = _simulate_wells(sigma, dimension, seed)
        points = np.random.default_rng([seed, 3]).uniform(-1.5, 1.5, (10_000, dimension))
        points = points[np.abs(points).min(axis=1) > 0.3]
        wells = (points > 0) @ 2 ** np.arange(dimension)
        if observe:
            states, points = observe(states, seed, True), observe(points, seed, False)
        data = dk.Trajectories(states, dt=0.25)
        model, fit_time = time_call(partial(dk.fit, data, seed=seed), time.process_time)
        sets, time_of_sets = time_call(
            partial(dk.find_basins, data, model=model, seed=seed), time.process_time
        )
        labels = sets.assign(points)
        # A set stands for the well that holds most of its points.
        votes = [np.bincount(wells[labels == k], minlength=1) for k in range(len(sets.attractors))]
        error = abs(model.spectrum.rates[1] - expected)
        results.append(
            [
                error / abs(expected),
                model.spectrum.trusted[1],
                error <= 3 * model.spectrum.rate_errors[1],
                len(sets.attractors) == 2**dimension,
                sum(counts.max() for counts in votes) / len(points),
                fit_time,
                fit_time + time_of_sets,
            ]
        )
    errors, trusted, covered, counted, accuracies, fit_times, total_times = np.transpose(results)
    yield Row(name, "slowest eigenvalue's error", errors, "10%" if observe else "5%", ".1%")
    yield _count_seeds(name, "trusted", trusted, "all")
    yield _count_seeds(name, "within 3 standard errors", covered, "95%")
    yield _count_seeds(name, f"{2**dimension} sets", counted, "all")
    yield Row(name, "points labeled correctly", accuracies, "99%", ".2%")
    is_timed = dimension == 2 and not observe
    yield Row(name, "fit, CPU s", fit_times, "2" * is_timed)
    yield Row(name, "find_basins with its fit, CPU s", total_times, "3" * is_timed)


def _count_seeds(name: str, measure: str, flags: np.ndarray, target: str) -> Row:
    counts = f"{measure} ({int(np.sum(flags))} of {len(flags)})"
    return Row(name, counts, [np.mean(flags)], target, ".0%")


def _score_prinz(name: str, options: BenchmarkOptions) -> Iterator[Row]:
    """Compare with the bin count that is best in hindsight, on twice as many seeds."""
    from deeptime.data import prinz_potential
    from deeptime.markov.msm import MaximumLikelihoodMSM

    logging.disable(logging.WARNING)  # deeptime reports every empty bin.
    exact = -1 / compute_exact_rates(compute_prinz_potential, 2**0.5, 1.25)[:3] / PRINZ_DT
    own, peer, counted = [], [], []
    for seed in range(options.seeds.start, options.seeds.start + 2 * len(options.seeds)):
        samples = prinz_potential().trajectory([[0.0]], PRINZ_SAMPLE_COUNT, seed=seed + 1)
        sets = dk.find_basins(dk.Trajectories(samples, dt=PRINZ_DT), seed=seed)
        own.append(-1 / sets.model.spectrum.rates[1:4].real / PRINZ_DT)
        counted.append(len(sets.attractors) == 4)
        positions = (samples[:, 0] - samples.min()) / np.ptp(samples) * (1 - 1e-12)
        labels = [(positions * count).astype(int) for count in PRINZ_BIN_COUNTS]
        peer.append([MaximumLikelihoodMSM(lagtime=1).fit_fetch(x).timescales(3) for x in labels])
    own_errors, peer_errors = (np.abs(np.array(x) / exact - 1) for x in (own, peer))
    best = peer_errors.mean(axis=(0, 2)).argmin()
    for index, timescale in enumerate(exact):
        measure = f"mean error of the timescale {timescale:.4g}"
        target = (
            f"{peer_errors[:, best, index].mean():.2%} (deeptime, {PRINZ_BIN_COUNTS[best]} bins)"
        )
        yield Row(name, measure, [own_errors[:, index].mean()], target, ".2%")
    yield _count_seeds(name, "4 sets", counted, "all")


def _score_ornstein_uhlenbeck(name: str, options: BenchmarkOptions) -> Iterator[Row]:
    simulation = Simulation(dk.System({"x": "-x"}, diffusion=1.0), [[-1.5, 1.5]], 0.1, 1000, 100)
    results = [dk.find_basins(simulation.draw(seed), seed=seed) for seed in options.seeds]
    spectra = [result.model.spectrum for result in results]
    yield Row(name, "rate's error", [abs(x.rates[1] + 1) for x in spectra], "3%", ".1%")
    yield _count_seeds(name, "trusted", [x.trusted[1] for x in spectra], "all")
    yield _count_seeds(name, "1 set", [len(x.attractors) == 1 for x in results], "all")


def _measure_coverage(model: dk.KoopmanModel, windows: np.ndarray) -> np.ndarray:
    """Return the coverage at ``HORIZONS``, of windows that end at the last of them."""
    histories, targets = windows[:, : -HORIZONS[-1]], windows[:, -1 - HORIZONS[-1] :]
    lower, upper = model.predict_interval(histories, HORIZONS[-1], level=LEVEL)
    return ((lower <= targets) & (targets <= upper)).mean(axis=(0, 2))[HORIZONS]


def _list_coverage_rows(name: str, coverages: list[np.ndarray]) -> Iterator[Row]:
    for horizon, values in zip(HORIZONS, np.transpose(coverages), strict=True):
        yield Row(name, f"coverage at step {horizon}", values, "85 to 95%", ".1%")


def _score_intervals(name: str, options: BenchmarkOptions, simulation: Simulation) -> Iterator[Row]:
    """Score measurements of new trajectories, from their measured initial conditions."""
    coverages = []
    for seed in options.seeds:
        model = dk.fit(simulation.draw(seed), seed=seed)
        states = np.array(
            simulation.simulate_test_set(1000, model.delays + HORIZONS[-1], seed).runs
        )
        noise = np.random.default_rng([seed, 4]).normal(size=states.shape) * simulation.noise
        coverages.append(_measure_coverage(model, states + noise))
    yield from _list_coverage_rows(name, coverages)


def _score_pendulum(name: str, options: BenchmarkOptions) -> Iterator[Row]:
    """Score every fifth sample of the test runs, whose amplitudes are below the training ones."""
    directory, coverages = options.data_directory / "pendulum", []
    train, test = dk.read(directory / "train.csv"), dk.read(directory / "test.csv")
    for seed in options.seeds:
        model = dk.fit(train, seed=seed)
        length = model.delays + 1 + HORIZONS[-1]
        windows = [x[k : k + length] for x in test.runs for k in range(0, len(x) - length, 5)]
        coverages.append(_measure_coverage(model, np.array(windows)))
    yield from _list_coverage_rows(name, coverages)


def _warp_states(states: np.ndarray, seed: int) -> np.ndarray:
    """Return a smooth, invertible function of the standardized states, in random units."""
    rng, size = np.random.default_rng([seed, 5]), states.shape[-1]
    values = (states - states.mean(axis=(0, 1))) / states.std(axis=(0, 1))
    values = values + 0.25 * np.sin(1.1 * np.roll(values, 1, axis=-1) + 0.3)
    values = (values + 0.15 * np.tanh(values)) @ ortho_group.rvs(size, random_state=rng)
    return values * 10 ** rng.uniform(-1, 1, size) + rng.normal(size=size)


def _score_lorenz(name: str, options: BenchmarkOptions) -> Iterator[Row]:
    lorenz = Simulation(*SYSTEMS["Lorenz"], 0.02, 1000, 81)
    rossler, rows = Simulation(ROSSLER, [[-8, 8], [-8, 5], [0, 4]], 0.1, 1000, 81), []
    for seed in options.seeds:
        warped = dk.Trajectories(_warp_states(np.array(lorenz.draw(seed + 1000).runs), seed), 0.02)
        distances = dk.distance_matrix([lorenz.draw(seed), warped, rossler.draw(seed)], seed=seed)
        rows.append(distances.matrix[0, 1:])
    to_warp, to_rossler = np.transpose(rows)
    yield Row(name, "distance from a warp of itself", to_warp, "0.05")
    yield Row(name, "distance from Rössler", to_rossler, "4 times that")
