"""Attractors, basins, stitching and exploration."""

from collections.abc import Iterator
from functools import cache

import numpy as np

import deepkoop as dk
from benchmarks.cases import SYSTEMS, create_case, create_simulation, gene_ring
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.basins.result import Basins
from deepkoop.basins.scoring import LabelScore, find_nearest_attractors, score_labels
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Duffing, Simulation, System, random_starts

ATTRACTOR_COUNTS = dict(zip(SYSTEMS, (2, 2, 2, 4, 2, 1, 1), strict=True))
CONTINUA = {
    "undamped Duffing": (Duffing(damping=0.0), [[-2.0, 2.0]] * 2),
    "SIR": (System({"s": "-s*i", "i": "s*i - 0.3*i"}), [[0.0, 1.0]] * 2),
}
LENGTHS = {"long": True, "short": False}
TEST_POINT_COUNT = 10_000
# Time enough for every trajectory to converge. The largest gene ring's transients last over 200.
SETTLING_TIME = 400.0
# The tosses that end on the faces -x, +x, -y, +y, -z and +z.
CUBE_FACES = [39, 24, 39, 28, 24, 46]
PENDULUM_FREQUENCY = 8.014


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    groups = {
        "suite": _benchmark_suite,
        "5% noise": _benchmark_heavy_noise,
        "gene ring": _benchmark_gene_rings,
        "continua": _benchmark_continua,
        "stream": _benchmark_stream,
        "suggested starts": _benchmark_suggestions,
        "fitted apart": _benchmark_separate_models,
        "stitched forecast": _benchmark_forecasts,
        "speed": _benchmark_speed,
    } | ({"measured": _benchmark_measured_data} if options.data_directory else {})
    for name, group in groups.items():
        if options.is_selected(name):
            yield from group(options)


def _benchmark_suite(options: BenchmarkOptions) -> Iterator[Row]:
    correct, spectral, outside = [], [], []
    for kind, noise, targets in (
        ("clean", 0.0, ("0.02%, worst 0.2%", "0.5%")),
        ("noisy", 0.01, ("0.1%, worst 0.5%", "3%")),
    ):
        scores = []
        for name, count in ATTRACTOR_COUNTS.items():
            for long in LENGTHS.values():
                simulation = create_case(name, long=long, noise=noise)
                for seed in options.seeds:
                    basins = _try_find_basins(data := simulation.draw(seed), seed)
                    correct.append(basins is not None and len(basins.attractors) == count)
                    spectral.append(basins is not None and basins.unit_multipliers == count)
                    outside.append(
                        _measure_outside_rejection(basins, data, seed) if basins else 0.0
                    )
                    if count > 1:
                        scores.append(_score_basins(basins, simulation))
        yield from _generate_label_rows(f"suite, {kind}", scores, *targets)
    yield _build_fraction_row("suite", "correct count", correct, "99%")
    yield _build_fraction_row("suite", "correct count by eigenvalues at 1", spectral, "")
    yield Row("suite", "-1 for points 25% of the range outside", outside, "99%", ".1%")


def _benchmark_heavy_noise(options: BenchmarkOptions) -> Iterator[Row]:
    correct, scores = [], []
    for name, count in ATTRACTOR_COUNTS.items():
        simulation = create_case(name, long=True, noise=0.05)
        for seed in options.seeds:
            basins = _try_find_basins(simulation.draw(seed), seed)
            correct.append(basins is not None and len(basins.attractors) == count)
            if count > 1:
                scores.append(_score_basins(basins, simulation))
    yield from _generate_label_rows("5% noise, long", scores, "2%", "25%")
    yield _build_fraction_row("5% noise, long", "correct count", correct, "")


def _benchmark_gene_rings(options: BenchmarkOptions) -> Iterator[Row]:
    correct = []
    for size, target in ((4, "99%"), (6, "97%"), (10, "93%")):
        ring = gene_ring(size)
        for length, long in LENGTHS.items():
            simulation = create_simulation(ring, [[0, 3]] * size, long=long)
            found = [_try_find_basins(simulation.draw(seed), seed) for seed in options.seeds]
            correct += [basins is not None and len(basins.attractors) == 2 for basins in found]
            accuracy = [_score_basins(basins, simulation).accuracy for basins in found]
            yield Row(f"gene ring, {size}-D, {length}", "accuracy", accuracy, target, ".1%")
    yield _build_fraction_row("gene ring", "correct count", correct, "100%")


def _benchmark_continua(options: BenchmarkOptions) -> Iterator[Row]:
    for name, (system, bounds) in CONTINUA.items():
        raised, named = [], []
        for simulation in (
            create_simulation(system, bounds, long=long, noise=noise)
            for long in LENGTHS.values()
            for noise in (0.0, 0.01)
        ):
            for seed in options.seeds:
                try:
                    dk.find_basins(simulation.draw(seed), seed=seed)
                    raised.append(False)
                except dk.DeepKoopError as error:
                    raised.append(True)
                    named.append(isinstance(error, dk.ContinuumError))
        yield _build_fraction_row(f"continua, {name}", "raised an error", raised, "100%")
        yield _build_fraction_row(f"continua, {name}", "errors that name a continuum", named, "")


def _benchmark_stream(options: BenchmarkOptions) -> Iterator[Row]:
    """Begin with up to ten trajectories of one basin, and add forty others one at a time."""
    detections, alarms = [], []
    for name in (name for name, count in ATTRACTOR_COUNTS.items() if count > 1):
        for seed in options.seeds:
            noise = 0.01 * (seed % 2)
            data = create_case(name, long=True, noise=noise).draw(seed)
            clean = create_case(name, long=True).draw(seed)
            expected = find_nearest_attractors(
                np.array(clean.runs)[:, -1], dk.find_basins(clean, seed=seed)
            )
            first = np.flatnonzero(expected == expected[0])[:10]
            atlas, known = dk.Atlas(data.select(first), seed=seed), {expected[0]}
            for index in np.setdiff1d(np.arange(len(data)), first)[:40]:
                is_new = atlas.add(data.select([index])) == ["new regime"]
                (alarms if expected[index] in known else detections).append(is_new)
                known.add(expected[index])
    yield _build_fraction_row(
        "stream", "new regimes found at their first trajectory", detections, "100%"
    )
    yield _build_fraction_row("stream", "false alarms", alarms, "1%")


def _benchmark_suggestions(options: BenchmarkOptions) -> Iterator[Row]:
    """Compare ten random and thirty suggested trajectories with forty random ones."""
    simulation, guided, random = create_case("toggle", long=True, noise=0.01), [], []
    for seed in options.seeds:
        data = simulation.draw(seed)
        atlas = dk.Atlas(data.select(range(10)), box=simulation.box, seed=seed)
        for batch in range(3):
            keywords = {"dt": simulation.dt, "steps": simulation.steps, "noise": simulation.noise}
            atlas.add(
                dk.simulate(simulation.system, atlas.suggest(10), seed=3 * seed + batch, **keywords)
            )
        guided.append(1 - _score_basins(atlas.basins, simulation).accuracy)
        random.append(
            1 - _score_basins(_try_find_basins(data.select(range(40)), seed), simulation).accuracy
        )
    yield Row("suggested starts", "wrong or unclassified, 40 random", random, "", ".2%")
    yield Row(
        "suggested starts", "wrong or unclassified, 10 random + 30 suggested", guided, "", ".2%"
    )
    yield Row("suggested starts", "their ratio", np.divide(guided, random).tolist(), "0.5", ".2f")


def _benchmark_separate_models(options: BenchmarkOptions) -> Iterator[Row]:
    simulation, scores = create_case("toggle", long=True), []
    points, final_states = _get_test_set(simulation)
    for seed in options.seeds:
        data = simulation.draw(seed)
        sides = np.array([run[-1].argmax() for run in data.runs])
        models = [dk.fit(data.select(np.flatnonzero(sides == side)), seed=seed) for side in (0, 1)]
        scores.append(
            score_labels(dk.stitch(models, seed=seed).assign(points), final_states.argmax(axis=1))
        )
    yield from _generate_label_rows("toggle, fitted apart", scores, "1%", "5%")


def _benchmark_forecasts(options: BenchmarkOptions) -> Iterator[Row]:
    for name, target in (("toggle", "0.03"), ("second order", "0.07")):
        simulation, errors, unclassified = create_case(name, long=True), [], []
        for seed in options.seeds:
            stitched = dk.stitch(simulation.draw(seed), dictionary=dk.RBF(97), seed=seed)
            expected = np.array(simulation.simulate_test_set(1000, 100, seed).runs)
            squares = np.square(stitched.predict(expected[:, 0], 100) - expected)[:, 1:]
            errors.append(np.sqrt(np.nanmean(squares)))
            unclassified.append(np.isnan(squares).mean())
        yield Row(f"stitched forecast, {name}", "linear RMSE at 100", errors, target)
        yield Row(
            f"stitched forecast, {name}",
            "initial conditions with no block",
            unclassified,
            "",
            ".1%",
        )


def _benchmark_speed(options: BenchmarkOptions) -> Iterator[Row]:
    for name in ("toggle", "Duffing", "nested"):
        simulation = create_case(name, long=True)
        seconds = [_time_labeling(simulation, seed) for seed in options.seeds]
        yield Row(f"speed, {name}", "seconds to find and label 10,000 points", seconds, "10")


def _benchmark_measured_data(options: BenchmarkOptions) -> Iterator[Row]:
    assert options.data_directory
    tosses, correct = dk.read(options.data_directory / "cube" / "tosses.csv"), []
    faces = [2 * np.abs(run[-1]).argmax() + (run[-1].sum() > 0) for run in tosses.runs]
    assert np.bincount(faces).tolist() == CUBE_FACES
    for basins in (found := [dk.find_basins(tosses, seed=seed) for seed in options.seeds]):
        points = [item.location for item in basins.attractors]
        face_of = np.array([*(2 * np.abs(p).argmax() + (p.sum() > 0) for p in points), -1])
        correct.append((face_of[basins.labels] == faces).sum())
    yield Row("measured cube", "attractors", [len(item.attractors) for item in found], "6", ".0f")
    yield Row("measured cube", "trajectories labeled with their face", correct, "200", ".0f")
    parts = [
        dk.read(options.data_directory / "pendulum" / f"{part}.csv") for part in ("train", "test")
    ]
    swings = dk.Trajectories([run for part in parts for run in part.runs], parts[0].dt)
    attractors = [dk.find_basins(swings, seed=seed).attractors for seed in options.seeds]
    is_single = [len(a) == 1 and a[0].kind == "point" and a[0].extrapolated for a in attractors]
    errors = [abs(a[0].rates[0].imag / PENDULUM_FREQUENCY - 1) for a in attractors]
    yield _build_fraction_row(
        "measured pendulum", "one point, marked extrapolated", is_single, "100%"
    )
    yield Row("measured pendulum", "error of its frequency", errors, "0.5%", ".2%")


def _try_find_basins(data: dk.Trajectories, seed: int) -> Basins | None:
    try:
        return dk.find_basins(data, seed=seed)
    except dk.DeepKoopError:
        return None


def _get_test_set(simulation: Simulation) -> tuple[Array, Array]:
    return _simulate_test_set(simulation.system, tuple(map(tuple, simulation.box)))


@cache
def _simulate_test_set(
    system: System, bounds: tuple[tuple[float, ...], ...]
) -> tuple[Array, Array]:
    """Return test points that no training set uses, and where the true system takes them."""
    points = random_starts(bounds, TEST_POINT_COUNT, seed=2**31)
    return points, np.array(dk.simulate(system, points, dt=SETTLING_TIME, steps=1).runs)[:, -1]


def _score_basins(basins: Basins | None, simulation: Simulation) -> LabelScore:
    """LabelScore the labels. If find_basins raised, all points are unclassified."""
    if basins is None:
        return LabelScore(0.0, 0.0, 1.0)
    points, final_states = _get_test_set(simulation)
    return score_labels(basins.assign(points), find_nearest_attractors(final_states, basins))


def _measure_outside_rejection(basins: Basins, data: dk.Trajectories, seed: int) -> float:
    """Return the fraction of -1 among points a quarter of the range beyond one bound."""
    samples, random = np.concatenate(data.runs), np.random.default_rng(seed)
    fractions = random.uniform(size=(1000, data.dimension))
    fractions[np.arange(1000), random.integers(data.dimension, size=1000)] = [-0.25, 1.25] * 500
    return float(
        np.mean(basins.assign(samples.min(axis=0) + fractions * np.ptp(samples, axis=0)) < 0)
    )


def _time_labeling(simulation: Simulation, seed: int) -> float:
    data, points = simulation.draw(seed), simulation.draw_initial_conditions(TEST_POINT_COUNT, seed)
    return time_call(lambda: dk.find_basins(data, seed=seed).assign(points))[1]


def _generate_label_rows(
    name: str, scores: list[LabelScore], wrong: str, unclassified: str
) -> Iterator[Row]:
    yield Row(name, "wrong", [score.wrong for score in scores], wrong, ".2%")
    yield Row(name, "unclassified", [score.withheld for score in scores], unclassified, ".2%")


def _build_fraction_row(name: str, measure: str, flags: list[bool], target: str) -> Row:
    counted = f"{measure} ({sum(flags)} of {len(flags)})"
    return Row(name, counted, [float(np.mean(flags))], target, ".1%")
