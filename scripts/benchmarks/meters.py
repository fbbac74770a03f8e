"""Measuring memory in a new process, and the floating-point throughput of a device."""

import math
import mmap
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeVar

import torch

from benchmarks.table import time_call

T = TypeVar("T")
STATM = Path("/proc/self/statm")
SAMPLING_SECONDS = 0.01


def run_in_subprocess(function: Callable[..., T], *args: Any) -> T:
    """Call a function in a new process, so that neither threads nor freed memory are shared."""
    pool_options = {"initializer": warnings.simplefilter, "initargs": ("ignore",)}
    with ProcessPoolExecutor(1, get_context("forkserver"), **pool_options) as pool:
        return pool.submit(function, *args).result()


def measure_memory(function: Callable[[], T]) -> tuple[T, float]:
    """Call ``function``, and return its result and its peak added megabytes (Linux only)."""
    baseline, is_finished = _read_resident_megabytes(), Event()
    samples = [baseline]

    def sample_memory() -> None:
        while not is_finished.wait(SAMPLING_SECONDS):
            samples.append(_read_resident_megabytes())

    Thread(target=sample_memory, daemon=True).start()
    result = function()
    is_finished.set()
    return result, max(*samples, _read_resident_megabytes()) - baseline


def measure_flops(device: str = "cpu", size: int = 1500) -> float:
    """Return the peak FLOP/s of a float64 matrix product."""
    matrix = torch.ones(size, size, dtype=torch.float64, device=device)
    return 2 * size**3 / min(time_call(lambda: float((matrix @ matrix)[0, 0]))[1] for _ in range(5))


def _read_resident_megabytes() -> float:
    """Return the resident memory, in megabytes, excluding file-backed pages."""
    if not STATM.exists():
        return math.nan
    _, resident, mapped, *_ = map(int, STATM.read_text().split())
    return (resident - mapped) * mmap.PAGESIZE / 1e6
