"""The options of a group of cases, and the rows that it yields."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")
HEADER = "| Case | Measure | Median | Range | Runs | Target |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class BenchmarkOptions:
    """The seeds, the directory of measured data, and the substring that selects cases."""

    seeds: range
    data_directory: Path | None
    only: str

    def is_selected(self, case: str) -> bool:
        return self.only in case


@dataclass(frozen=True)
class Row:
    """One measure of one case, with one value per seed or repetition."""

    case: str
    measure: str
    values: Sequence[float]
    target: str = ""
    format: str = ".2g"

    def __str__(self) -> str:
        low, median, high = (f"{v:{self.format}}" for v in np.quantile(self.values, [0, 0.5, 1]))
        value_range = "" if low == high else f"{low} to {high}"
        cells = [self.case, self.measure, median, value_range, str(len(self.values)), self.target]
        return f"| {' | '.join(cells)} |"


def time_call(
    function: Callable[[], T], clock: Callable[[], float] = time.perf_counter
) -> tuple[T, float]:
    """Call ``function``, and return its result and the elapsed seconds."""
    start_time = clock()
    return function(), clock() - start_time
