"""GPU timings, compared with the matrix-product lower bound and with the machine's CPU."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import deepkoop as dk
from benchmarks.cases import SYSTEMS, create_case
from benchmarks.meters import measure_flops
from benchmarks.scale import PINS, simulate_pair
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.systems import Simulation, random_starts

SYSTEM, BOX = SYSTEMS["toggle"]
TRAJECTORY_COUNT, STEP_COUNT, FEATURE_COUNT = 10_000, 1000, 1024
REPEAT_COUNT = 3


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the timings on both devices, after one seconds-up call."""
    if not torch.cuda.is_available():
        print("The gpu group needs a CUDA device, and is skipped.", file=sys.stderr)
        return
    seed = options.seeds[0]
    if options.is_selected("large fit"):
        yield from _time_large_fit(seed)
    data = create_case("Duffing", long=False).draw(seed)
    timers: dict[str, Callable[..., float]] = {
        "an epoch of learn, 48 x 48": partial(_time_epoch, data, hidden=[48, 48]),
        "an epoch of learn, 512 x 512": partial(_time_epoch, data, hidden=[512, 512]),
        "fit": partial(_time_function, dk.fit, data),
        "find_basins": partial(_time_function, dk.find_basins, data),
        "match": partial(_time_function, dk.match, *simulate_pair(500), pins=PINS),
    }
    for name in filter(options.is_selected, timers):
        for device in ("cpu", "cuda"):
            _, *seconds = (timers[name](seed=seed, device=device) for _ in range(1 + REPEAT_COUNT))
            yield Row(name, f"seconds on {device}", seconds)


def _time_large_fit(seed: int) -> Iterator[Row]:
    data = Simulation(SYSTEM, BOX, 0.1, STEP_COUNT, TRAJECTORY_COUNT).draw(seed)
    dictionary = dk.RBF(random_starts(BOX, FEATURE_COUNT - 3, seed=seed), 0.4)
    fit = partial(_time_function, dk.fit, dictionary=dictionary, ridge=1e-10)
    fit(data.select(range(100)), device="cuda")
    seconds = [fit(data, device="cuda") for _ in range(REPEAT_COUNT)]
    min_seconds = 4 * TRAJECTORY_COUNT * STEP_COUNT * FEATURE_COUNT**2 / measure_flops("cuda", 8192)
    yield Row("large fit", "seconds on cuda", seconds)
    yield Row(
        "large fit", "times its matrix-product lower bound", [s / min_seconds for s in seconds], "2"
    )
    yield Row("large fit", "MB on the GPU", [torch.cuda.max_memory_allocated() / 1e6], format=".0f")
    yield Row("large fit", "seconds on cpu", [fit(data, device="cpu")], format=".3g")


def _time_function(function: Callable[..., object], *args: object, **options: object) -> float:
    return time_call(partial(function, *args, **options))[1]


def _time_epoch(data: dk.Trajectories, *, hidden: list[int], seed: int, device: str) -> float:
    """Time one epoch of Adam with its validation, excluding the trainer's startup."""
    timestamps: list[float] = []
    dk.learn(
        data,
        hidden=hidden,
        optimizer="adam",
        rounds=2,
        seed=seed,
        device=device,
        progress=False,
        callback=lambda _: timestamps.append(time.perf_counter()),
    )
    return float(np.diff(timestamps)[-1])
