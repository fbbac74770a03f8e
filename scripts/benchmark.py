"""Run named groups of benchmark cases over seeds, and print a table in Markdown."""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.table import HEADER, BenchmarkOptions

import deepkoop as dk

# Each is a module of benchmarks/ whose generate_rows(options) yields one Row at a time.
GROUPS = (
    *("forecasts", "learning", "training", "basins", "matching", "equations"),
    *("video", "stochastic", "controls"),
    *("calibration", "faults", "speed", "scale", "commands", "gpu"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--data", type=Path, help="the directory of measured data")
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group named {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    options = BenchmarkOptions(seeds, arguments.data, arguments.only)
    warnings.simplefilter("ignore", dk.DeepKoopWarning)
    for group in arguments.groups or GROUPS:
        print(f"\n## {group}\n\n{HEADER}")
        for row in import_module(f"benchmarks.{group}").generate_rows(options):
            print(row, flush=True)
