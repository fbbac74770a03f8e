"""Every public call, at a typical size and at ten times that size."""

from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import deepkoop as dk
from benchmarks.cases import SYSTEMS, gene_ring
from benchmarks.meters import measure_memory, run_in_subprocess
from benchmarks.pairs import PAIRS, apply_log_map
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Simulation, VanDerPol

TimedCall = Callable[[], object]
WELLS, BOX = SYSTEMS["four wells"]
PINS = np.array([[0.3, 0.0]]), apply_log_map(np.array([[0.3, 0.0]]))


def simulate_wells(count: int, steps: int = 200) -> dk.Trajectories:
    return Simulation(WELLS, BOX, 0.1, steps, count).draw(0)


def draw_points(count: int, half_width: float = 2.0) -> Array:
    return np.random.default_rng(1).uniform(-half_width, half_width, (count, 2))


def simulate_ragged(count: int) -> dk.Trajectories:
    lengths = np.random.default_rng(0).geometric(1 / 50, count) + 1
    return dk.Trajectories(
        [run[:n] for run, n in zip(simulate_wells(count).runs, lengths, strict=True)], 0.1
    )


def simulate_single(samples: int) -> dk.Trajectories:
    return dk.simulate(VanDerPol(), [[0.01, 0.0]], dt=0.002, steps=samples - 1)


def simulate_gene_ring(states: int) -> dk.Trajectories:
    return Simulation(gene_ring(states), [[0, 3]] * states, 0.1, 50, 400).draw(0)


def simulate_pair(count: int) -> tuple[dk.Trajectories, dk.Trajectories]:
    system_pair, generator = (
        replace(PAIRS["Van der Pol"], trajectory_count=count),
        np.random.default_rng(0),
    )
    return system_pair.simulate_data(generator), system_pair.simulate_data(generator, apply_log_map)


def write_csv(data: dk.Trajectories, path: Path) -> Path:
    table = pd.DataFrame(np.concatenate(data.runs), columns=data.names)
    table.insert(0, "run", np.arange(len(data)).repeat(data.lengths))
    table.insert(1, "time", (table.groupby("run").cumcount() * data.dt).round(9))
    table.to_csv(path, index=False)
    return path


def _prepare_read(megabytes: int) -> TimedCall:
    return partial(dk.read, write_csv(simulate_wells(21 * megabytes, 1000), Path("runs.csv")))


def _prepare_plain_fit(data: dk.Trajectories, features: int = 100) -> TimedCall:
    return partial(dk.fit, data, dictionary=dk.RBF(features), ridge=1e-10)


def _prepare_explore(count: int) -> TimedCall:
    atlas, new_data = (
        dk.Atlas(simulate_wells(count)),
        dk.simulate(WELLS, [[2.5, 2.5]], dt=0.1, steps=200),
    )
    return lambda: (atlas.add(new_data), atlas.suggest(10))


def _prepare_save_and_load(features: int) -> TimedCall:
    model = dk.fit(simulate_wells(200), dictionary=dk.RBF(features), ridge=1e-10)
    return lambda: (dk.save(model, "model.ckpt"), dk.load("model.ckpt"))


def _prepare_inverse(count: int) -> TimedCall:
    h = dk.match(*simulate_pair(500), pins=PINS)
    return partial(h.inverse, apply_log_map(draw_points(count, 0.5)))


# Per case: the typical size, and a function that prepares the timed call at a given size.
CASES: dict[str, tuple[int, Callable[[int], TimedCall]]] = {
    "simulate, {} trajectories": (1000, lambda n: partial(simulate_wells, n)),
    "read, a CSV of {} MB": (20, _prepare_read),
    "fit, {} trajectories": (200, lambda n: partial(dk.fit, simulate_wells(n))),
    "fit, {} trajectories of 3 samples": (5000, lambda n: partial(dk.fit, simulate_wells(n, 2))),
    "fit, {} ragged trajectories": (500, lambda n: partial(dk.fit, simulate_ragged(n))),
    "fit, one trajectory of {} samples": (100_000, lambda n: partial(dk.fit, simulate_single(n))),
    "fit, {} states": (5, lambda n: partial(dk.fit, simulate_gene_ring(n))),
    "plain fit, {} trajectories of 3 samples": (
        5000,
        lambda n: _prepare_plain_fit(simulate_wells(n, 2)),
    ),
    "plain fit, {} features": (200, lambda n: _prepare_plain_fit(simulate_wells(200), n)),
    "save and load, {} features": (100, _prepare_save_and_load),
    "predict 100 steps, {} initial conditions": (
        10_000,
        lambda n: partial(dk.fit(simulate_wells(200)).predict, draw_points(n), 100),
    ),
    "learn 2 epochs, {} trajectories": (
        200,
        lambda n: partial(dk.learn, simulate_wells(n), rounds=2, progress=False),
    ),
    "find_basins, {} trajectories": (200, lambda n: partial(dk.find_basins, simulate_wells(n))),
    "find_basins, {} trajectories of 3 samples": (
        5000,
        lambda n: partial(dk.find_basins, simulate_wells(n, 2)),
    ),
    "assign, {} points": (
        100_000,
        lambda n: partial(dk.find_basins(simulate_wells(200)).assign, draw_points(n)),
    ),
    "stitch, {} trajectories": (200, lambda n: partial(dk.stitch, simulate_wells(n))),
    "an atlas's add and suggest, {} trajectories": (200, _prepare_explore),
    "match, {} trajectories": (500, lambda n: partial(dk.match, *simulate_pair(n), pins=PINS)),
    "h, {} points": (
        100_000,
        lambda n: partial(dk.match(*simulate_pair(500), pins=PINS), draw_points(n, 0.5)),
    ),
    "h.inverse, {} points": (100_000, _prepare_inverse),
    "compare, {} trajectories": (500, lambda n: partial(dk.compare, *simulate_pair(n))),
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the time and memory of each case at both sizes."""
    for name, (size, _) in CASES.items():
        if options.is_selected(name):
            typical, large = (run_in_subprocess(_measure_case, name, n) for n in (size, 10 * size))
            memory = f", {typical[1]:.0f} / {large[1]:.0f} MB"
            yield build_scaling_row(
                name.format(f"{size:,} / {10 * size:,}"), typical[0], large[0], memory
            )


def build_scaling_row(name: str, typical: float, large: float, memory: str = "") -> Row:
    measure = f"{typical:.2f} / {large:.2f} s{memory}; times slower"
    return Row(name, measure, [large / typical], format=".1f")


def _measure_case(name: str, size: int) -> tuple[float, float]:
    with TemporaryDirectory() as directory, chdir(directory):
        function = CASES[name][1](size)
        (_, seconds), megabytes = measure_memory(partial(time_call, function))
    return seconds, megabytes
