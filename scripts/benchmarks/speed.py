"""Extended DMD compared with the fastest peers, on the same data, features and threads.

Each library runs in a process of its own_timings, so that neither threads nor memory are shared.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

import deepkoop as dk
from benchmarks.cases import SYSTEMS
from benchmarks.meters import measure_flops, measure_memory, run_in_subprocess
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Simulation, grid_starts, random_starts

# The numbers of trajectories (of 1,000 steps) and of centers.
SIZES = {"small": (81, 30), "large": (1000, 100)}
REPEAT_COUNTS = {"small": 15, "large": 2, "mapped": 1}
# The libraries are interleaved, so that a period of high load affects them equally.
INTERLEAVE_COUNT = 4
WIDTH = 0.4
SYSTEM, BOX = SYSTEMS["toggle"]
# A fit returns its eigenvalues, its eigenfunctions and its linear forecast.
FitResult = tuple[Array, Callable[[Array], Array], Callable[[Array], Array]]


def lift_points(points: Array, centers: Array) -> Array:
    values = cdist(points / WIDTH, centers / WIDTH, "sqeuclidean")
    return np.hstack([points, np.exp(np.negative(values, out=values), out=values)])


def forecast_linear(operator: Array, centers: Array, initial_states: Array) -> Array:
    lifted, path = lift_points(initial_states, centers), [initial_states]
    for _ in range(100):
        lifted = lifted @ operator
        path.append(lifted[:, :2])
    return np.stack(path, axis=1)


def prepare_deepkoop(trajectories: Array, centers: Array) -> Callable[[], FitResult]:
    data = dk.Trajectories(trajectories, dt=0.1)

    def fit() -> FitResult:
        model = dk.fit(data, dictionary=dk.RBF(centers, WIDTH, constant=False), ridge=0.0)
        forecast = partial(model.predict, steps=100, linear=True)
        return model.spectrum.multipliers, model.eigenfunctions, forecast

    return fit


def prepare_kooplearn(trajectories: Array, centers: Array) -> Callable[[], FitResult]:
    from kooplearn.linear_model import Ridge

    def fit() -> FitResult:
        model = Ridge(lag_time=len(trajectories), reduced_rank=False, alpha=0.0, copy_X=False)
        model.fit(lift_points(trajectories.swapaxes(0, 1).reshape(-1, 2), centers))
        return (
            model.eig(),
            lambda points: model.eig(eval_right_on=lift_points(points, centers))[1],
            partial(forecast_linear, model.estimator_, centers),
        )

    return fit


def prepare_deeptime(trajectories: Array, centers: Array) -> Callable[[], FitResult]:
    from deeptime.decomposition import EDMD

    def fit() -> FitResult:
        pairs = trajectories[:, :-1].reshape(-1, 2), trajectories[:, 1:].reshape(-1, 2)
        model = EDMD(partial(lift_points, centers=centers)).fit(pairs).fetch_model()
        return model.eigenvalues, model.transform, partial(forecast_linear, model.operator, centers)

    return fit


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield each library's accuracy, memory and timings, and deepkoop's speedup."""
    libraries = {
        "deepkoop": prepare_deepkoop,
        "kooplearn": prepare_kooplearn,
        "deeptime": prepare_deeptime,
    }
    libraries = {name: library for name, library in libraries.items() if find_spec(name)}
    if len(libraries) == 1:
        print('No peer is installed. Add them with pip install -e ".[peers]".', file=sys.stderr)
    for size, (count, center_count) in SIZES.items():
        if not options.is_selected(size):
            continue
        trajectories = np.stack(
            Simulation(SYSTEM, BOX, 0.1, 1000, count).draw(options.seeds[0]).runs
        )
        centers = random_starts(BOX, center_count, seed=options.seeds[0])
        candidates = {name: (library, trajectories, size) for name, library in libraries.items()}
        if size == "large":
            candidates["mapped"] = (prepare_deepkoop, np.tile(trajectories, (10, 1, 1)), "mapped")
        results = _measure_interleaved(candidates, centers)
        mapped = results.pop("mapped", None)
        expected = _compute_reference_eigenvalues(trajectories, centers)
        for name, (_, eigenvalues, megabytes) in results.items():
            error = np.abs(expected[:, None] - eigenvalues).min(axis=1).max()
            yield Row(f"{size}, {name}", "ten leading eigenvalues against QR", [error])
            yield Row(f"{size}, {name}", "MB beyond the data", [megabytes], format=".0f")
        own_timings = results.pop("deepkoop")[0]
        for operation, seconds in own_timings.items():
            yield Row(f"{size}, deepkoop", f"{operation}, s", seconds)
            for name, (peer_timings, _, _) in results.items():
                yield Row(f"{size}, {name}", f"{operation}, s", peer_timings[operation])
            if results:
                fastest = min(
                    np.median(peer_timings[operation]) for peer_timings, _, _ in results.values()
                )
                ratio = fastest / np.median(seconds)
                measure = f"{operation}, times faster than the fastest peer"
                yield Row(size, measure, [ratio], "2.5" if size == "large" else "2")
        min_seconds = 4 * count * 1000 * (center_count + 2) ** 2 / measure_flops()
        yield Row(
            size,
            "fit, times its matrix-product lower bound",
            [np.median(own_timings["fit"]) / min_seconds],
        )
        if mapped:
            timings, _, megabytes = mapped
            slowdowns = np.divide(timings["fit"], np.median(own_timings["fit"])).tolist()
            yield Row("10^7 samples, mapped", "fit, times the large one's", slowdowns, "11", ".1f")
            yield Row("10^7 samples, mapped", "MB beyond the data", [megabytes], format=".0f")


Measurement = tuple[dict[str, list[float]], Array, float]
Library = Callable[[Array, Array], Callable[[], FitResult]]


def _measure_interleaved(
    candidates: dict[str, tuple[Library, Array, str]], centers: Array
) -> dict[str, Measurement]:
    repetitions = [
        {
            name: _measure_in_subprocess(*candidate, centers)
            for name, candidate in candidates.items()
        }
        for _ in range(INTERLEAVE_COUNT)
    ]
    results = {}
    for name in candidates:
        timings, eigenvalues, megabytes = zip(
            *(repetition[name] for repetition in repetitions), strict=True
        )
        seconds = {
            operation: [s for timing in timings for s in timing[operation]]
            for operation in timings[0]
        }
        results[name] = seconds, eigenvalues[0], max(megabytes)
    return results


def _measure_in_subprocess(
    library: Library, trajectories: Array, size: str, centers: Array
) -> Measurement:
    with TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "runs.npy", trajectories)
        return run_in_subprocess(_measure_library, library, path, centers, size)


def _measure_library(library: Library, path: Path, centers: Array, size: str) -> Measurement:
    trajectories = np.load(path, mmap_mode="r" if size == "mapped" else None)
    library(trajectories[:4, :100], centers)()  # Warms up imports and thread pools.
    fit = library(trajectories, centers)
    (eigenvalues, eigenfunctions, forecast), megabytes = measure_memory(fit)
    operations: dict[str, Callable[[], object]] = {"fit": fit}
    if size == "small":
        operations["eigenfunctions"] = partial(eigenfunctions, grid_starts(BOX, 500))
        operations["linear forecast"] = partial(forecast, random_starts(BOX, 1000))
    seconds = {
        name: [time_call(operation)[1] for _ in range(REPEAT_COUNTS[size])]
        for name, operation in operations.items()
    }
    return seconds, eigenvalues, megabytes


def _compute_reference_eigenvalues(trajectories: Array, centers: Array) -> Array:
    size = len(centers) + 2
    factor = np.empty((0, 2 * size))
    for group in np.array_split(trajectories, len(trajectories) // 20):
        pairs = [
            lift_points(part.reshape(-1, 2), centers) for part in (group[:, :-1], group[:, 1:])
        ]
        factor = np.linalg.qr(np.vstack([factor, np.hstack(pairs)]), mode="r")
    values = np.linalg.eigvals(solve_triangular(factor[:size, :size], factor[:size, size:]))
    leading: Array = values[np.argsort(-np.abs(values))[:10]]
    return leading
