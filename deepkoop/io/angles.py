"""The ``periods`` option of ``read``, and resampling across the cut of a wrapped angle."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from deepkoop.data.angle_detection import Periods
from deepkoop.data.angles import wrap_angles
from deepkoop.data.trajectories import Trajectories
from deepkoop.io.names import find_matches
from deepkoop.io.sampling import Samples, resample_uniformly
from deepkoop.numerics.tensors import as_tensor


def resolve_period_names(periods: Periods, names: list[str]) -> Periods:
    """Replace each key of ``periods`` that matches one state, as in ``states``, by its name."""
    if not isinstance(periods, Mapping):
        return periods
    resolved = {}
    for key, period in periods.items():
        matches = find_matches(names, key) if isinstance(key, str) else []
        resolved[names[matches[0]] if len(matches) == 1 else key] = period
    return resolved


def resample_with_angles(
    samples: Samples, step: float | None, names: list[str], periods: Periods
) -> tuple[Samples, float, Periods]:
    """Resample with the angles unwrapped. Also return ``periods``, with the recognized ones."""
    if not (is_complete := np.asarray(np.isfinite(samples.values).all(axis=1))).any():
        return *resample_uniformly(samples, step, len(names)), periods
    complete = samples if is_complete.all() else samples.select(is_complete)
    runs = [complete.values[first:end, : len(names)] for first, end in complete.get_spans()]
    if not (data := Trajectories(runs, 1.0, names, periods=periods)).angles:
        return *resample_uniformly(samples, step, len(names)), periods
    values = np.array(samples.values, dtype=np.float64)
    for angle in data.angles:
        column = values[is_complete, angle.index]
        values[is_complete, angle.index] = np.unwrap(column, period=angle.period)
    samples, step = resample_uniformly(replace(samples, values=values), step, len(names))
    values = wrap_angles(as_tensor(samples.values), data.angles).numpy()
    return replace(samples, values=values), step, data.periods
