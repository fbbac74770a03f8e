"""Inputs on which a plausible wrong answer is easy, and the fraction of seeds that get it right."""

from collections.abc import Iterator

from benchmarks import (
    faults_angles,
    faults_attractors,
    faults_calibration,
    faults_fitting,
    faults_maps,
)
from benchmarks.table import BenchmarkOptions, Row


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    for part in (faults_attractors, faults_angles, faults_maps, faults_fitting, faults_calibration):
        yield from part.generate_rows(options)
