"""``task=predict``: a checkpoint's forecasts, labels or values at the points in a file."""

from functools import singledispatch
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from deepkoop.analytic import Conjugacy, Eigenfunction, LevelSet
from deepkoop.basins.result import Basins
from deepkoop.basins.stitched import StitchedModel
from deepkoop.data.observations import ArrayNames
from deepkoop.data.trajectories import check_compatible
from deepkoop.exceptions import ArgumentError, CheckpointError, DataError, format_list
from deepkoop.io.reading import read_points, read_signals
from deepkoop.io.writing import write_table
from deepkoop.matching.fitted_map import FittedMap
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import Array, as_real_array
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.validation import check_positive


def run_task(
    context: JobContext,
    *,
    steps: int,
    linear: bool | None,
    inverse: bool,
    controls: float | list[float] | None = None,
    control_file: str | None = None,
    level: float | None = None,
) -> TaskResult:
    """Apply the checkpoint's result to the configured file, and write the results to a file."""
    result = context.record.result
    inputs = _read_controls(result, controls, control_file, steps)
    options = {"steps": steps, "linear": linear, "inverse": inverse, "controls": inputs}
    if level is not None and not isinstance(result, KoopmanModel):
        raise ArgumentError(f"`task.level` needs a model; got a {type(result).__name__}.")
    if level is not None and check_positive("task.level", level) >= 1:
        raise ArgumentError(
            f"`task.level` must be a probability below 1, such as 0.9; got {level}."
        )
    task_result = write_predictions(result, context, level=level, **options)
    task_result.evidence = repr(result)
    return task_result


@singledispatch
def write_predictions(result: object, context: JobContext, **options: Any) -> TaskResult:
    """Write a result's predictions. Each implementation takes the task options that it needs."""
    raise CheckpointError(
        "`checkpoint` must hold a model, basins, a stitched model, a map or an eigenfunction to "
        f"predict with; got a {type(result).__name__}."
    )


@write_predictions.register
def _write_forecasts(
    model: KoopmanModel | StitchedModel,
    context: JobContext,
    steps: int,
    linear: bool | None,
    controls: Array,
    level: float | None,
    **_: Any,
) -> TaskResult:
    control_names = getattr(model, "control_names", ())
    points, past = _read_histories(context, model.names, model.delays, model.dt, control_names)
    options: dict[str, Any] = {"linear": linear} if isinstance(model, KoopmanModel) else {}
    if control_names:
        future = np.broadcast_to(controls, (len(points), *controls.shape))
        options["controls"] = np.concatenate([past[:, :-1], future], axis=1)
    forecasts = np.asarray(model.predict(points, steps=steps, **options))
    index, step = np.indices(forecasts.shape[:2]).reshape(2, -1)
    columns = dict(zip(control_names, controls[step].T, strict=True))
    columns = {"run": index, "time": model.dt * step} | columns
    task_result = _write_observations(context, "forecasts", forecasts, model.names, columns)
    if level is not None and isinstance(model, KoopmanModel):
        inputs = options.get("controls")
        bounds = model.predict_interval(
            points, steps, level=level, controls=inputs, seed=context.seed
        )
        for stem, values in zip(("lower", "upper"), bounds, strict=True):
            written = _write_observations(context, stem, values, model.names, columns)
            task_result.findings += written.findings
    return task_result


@write_predictions.register
def _write_labels(basins: Basins, context: JobContext, **_: Any) -> TaskResult:
    points = _read_histories(context, basins.names, basins.delays, basins.model.dt)[0]
    labels, names = (
        basins.assign(points),
        () if isinstance(basins.names, ArrayNames) else basins.names,
    )
    task_result = _write_observations(context, "labels", points[:, -1], names, {"basin": labels})
    for index, label in enumerate(dict.fromkeys(labels.tolist())):
        numbers = (1 + np.flatnonzero(labels == label)).tolist()
        description = "unclassified, or outside the data"
        if label >= 0:
            attractor = basins.attractors[label]
            location = list(map("{} {:.4g}".format, names, attractor.location))
            preposition = "at" if attractor.kind == "point" else "around"
            description = f"attractor {label}"
            description += f", {preposition} {format_list(location)}" if names else ""
        subject = f"Initial condition{'s' * (len(numbers) > 1)} {format_list(numbers)}"
        task_result.findings.insert(index, f"{subject}: {description}.")
    return task_result


@write_predictions.register
def _write_images(
    h: FittedMap | Conjugacy, context: JobContext, inverse: bool, **_: Any
) -> TaskResult:
    input_names, output_names = (h.source_names, h.target_names)[:: -1 if inverse else 1]
    delays = h.delays[inverse] if isinstance(h, FittedMap) else 0
    histories = _read_histories(context, input_names, delays)[0]
    points = histories if delays else histories[:, 0]
    images = h.inverse(points) if inverse else h(points)
    return _write_observations(context, "mapped", images, output_names)


@write_predictions.register
def _write_values(result: Eigenfunction | LevelSet, context: JobContext, **_: Any) -> TaskResult:
    g = result.eigenfunction if isinstance(result, LevelSet) else result
    values = g(points := _read_histories(context, g.names)[0][:, 0])
    columns = {"real": values.real, "imaginary": values.imag}
    return _write_observations(context, "values", points, g.names, columns)


def _read_controls(result: Any, constant: Any, path: str | None, steps: int) -> Array:
    """Return the (steps + 1, control) inputs of a forecast, from its initial condition on."""
    names = getattr(result, "control_names", ())
    if (constant is not None) + (path is not None) != bool(names):
        raise ArgumentError(
            f"The model has the controls {format_list(names)}. Give either their constant values, "
            "as 'task.controls=[0.2]', or a table with one row per step, as task.control_file=FILE."
            if names
            else "The checkpoint has no controls. Omit `task.controls` and `task.control_file`."
        )
    if path is not None:
        if len(rows := read_signals(path, names, result.dt)) <= steps:
            raise DataError(
                f"`task.control_file` must have `task.steps` + 1 = {steps + 1} rows, the first for "
                f"the initial condition; got {len(rows)}. Give task.steps={len(rows) - 1}."
            )
        return rows[: steps + 1]
    values = as_real_array([] if constant is None else constant, "`task.controls`").ravel()
    if len(values) != len(names):
        raise ArgumentError(
            f"`task.controls` needs one number for each of {format_list(names)}; got {constant}."
        )
    return np.broadcast_to(values, (steps + 1, len(names)))


def _read_histories(
    context: JobContext,
    names: tuple[str, ...],
    delays: int = 0,
    dt: float | None = None,
    control_names: tuple[str, ...] = (),
) -> tuple[Array, Array]:
    """Return (point, delays + 1, channel) initial conditions, and the controls of those samples.

    The file has one point per row or, with ``delays``, trajectories that end in the histories.
    """
    options = context.config["data"] or {}
    if options.get("path") is None:
        raise ArgumentError("This task needs initial conditions. Give data=file data.path=FILE.")
    if not delays:
        layout = {key: options[key] for key in signature(read_points).parameters if key in options}
        points = read_points(str(options["path"]), options["states"] or names, **layout)
        return points[:, None], np.zeros((len(points), 1, len(control_names)))
    data = context.load_data("data", names, control_names)
    check_compatible(data, names, dt or data.dt, control_names)
    if indices := np.flatnonzero(data.lengths <= delays).tolist():
        requirement = f"Each initial condition needs a history of {delays + 1} samples"
        raise DataError(f"{requirement}; trajectory {format_list(indices)} has fewer.")
    histories, controls = ([x[-1 - delays :] for x in runs] for runs in (data.runs, data.controls))
    return np.stack(histories), np.stack(controls)


def _write_observations(
    context: JobContext,
    stem: str,
    points: Array,
    names: tuple[str, ...],
    columns: dict[str, Any] | None = None,
) -> TaskResult:
    """Write ``columns`` and the states of (initial condition, ..., state) ``points`` as CSV.

    Shaped observations are written alone, as a NumPy array.
    """
    path, count = context.output_directory / f"{stem}.csv", len(points)
    if isinstance(names, ArrayNames):
        np.save(path := path.with_suffix(".npy"), points)
    else:
        states = pd.DataFrame(points.reshape(-1, len(names)) if names else [], columns=list(names))
        write_table(path, pd.concat([pd.DataFrame(columns), states], axis=1))
    return TaskResult([f"Wrote {path} for {count} initial conditions."], {"starts": count})
