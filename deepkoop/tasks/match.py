"""``task=match``: the map between two systems, scored against the true one where that is known."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from hydra.utils import instantiate

from deepkoop.api.match import match
from deepkoop.data.angles import wrap_differences
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import PinError, format_list
from deepkoop.io.reading import read_points
from deepkoop.matching import FittedMap
from deepkoop.matching.matcher import METHODS
from deepkoop.matching.pins import check_pin_argument
from deepkoop.matching.scores import compute_affine_error, compute_map_error
from deepkoop.numerics.tensors import Array, as_real_array
from deepkoop.reporting import match_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import Conjugate
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.validation import check_choice

TEST_POINT_COUNT, TEST_TRAJECTORY_COUNT = 1_000, 100


def run_task(
    context: JobContext,
    *,
    pins: object,
    method: str,
    polish: bool,
    rescale_time: bool,
    relative_error: bool,
) -> TaskResult:
    """Match, save and assess. Assessment reads ``relative_error`` from the config or checkpoint."""
    check_choice("task.method", method, METHODS)
    keywords: dict[str, Any] = {"method": method, "polish": polish, **context.fit_keywords}
    keywords["pins"] = None if pins is None else read_pins(pins, context)
    keywords["dictionary"] = context.dictionary
    h = match(context.data, context.target, rescale_time=rescale_time, **keywords)
    context.save_result(h)
    return assess_fitted_map(h, context)


@assess_result.register
def assess_fitted_map(
    h: FittedMap, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Report a map's residual, on a new file's trajectories if given, and any true error."""
    origin = "validation"
    if context.is_evaluating and context.is_file("data"):
        h, origin = h.tested_on(context.load_data("data", h.source_names)), "file's"
    findings = [
        f"The map's conjugacy residual (defect) is {h.defect:.2g} of a step on the {origin} "
        f"trajectories, and it covers {h.coverage:.1%} of them."
    ]
    if rate_pairs := [pair for pair in h.rates if pair.mean.imag >= 0]:
        findings.append(f"Its principal eigenvalues: {format_list(rate_pairs, 3)}.")
    if not h.is_unique:
        findings.append("Without task.pins, this map is one of many conjugacies.")
    if h.time_ratio != 1:
        findings.append(f"One unit of the source's time is {h.time_ratio:.6g} of the target's.")
    metrics = {key: getattr(h, key) for key in ("defect", "coverage", "pin_error", "time_ratio")}
    figures = match_figures.build_map_figures(h)
    if context.has_data("data") and context.has_data("target"):
        figures.insert(0, match_figures.build_portraits_figure(h, context.data, context.target))
    task_result = TaskResult(findings, metrics, "\n".join(map(repr, [h, *h.rates])), figures)
    _add_true_error(h, context, horizon, task_result)
    return task_result


def get_true_map(context: JobContext) -> Callable[[Array], Array] | None:
    """Return the map through which the target was simulated, if it is the source's conjugate."""
    simulations = map(context.simulations.get, ("data", "target"))
    source, target = (getattr(simulation, "system", None) for simulation in simulations)
    if not source or not isinstance(target, Conjugate):
        return None
    return target.forward if target.system.get_arguments() == source.get_arguments() else None


def read_pins(
    pins: object, context: JobContext, sides: tuple[tuple[str, ...], tuple[str, ...]] | None = None
) -> tuple[Array, Array]:
    """Return the pins of a file or of the config. A simulated target can supply its own columns."""
    if isinstance(pins, Mapping) and "_target_" in pins:
        first, second = check_pin_argument(instantiate(pins, _convert_="all"))
        return np.asarray(first), np.asarray(second)
    if isinstance(pins, Mapping) and not sides:
        return _select_histories(pins, "source", context.data), _select_histories(
            pins, "target", context.target
        )
    source, target = sides or (context.data.names, context.target.names)
    dimension, names = len(source), [*source, *target]
    if pins is not None:
        rows = read_points(pins, names) if isinstance(pins, str) else pins
        table, true_map = np.atleast_2d(as_real_array(rows, "`task.pins`")), get_true_map(context)
        if table.shape[1:] == (len(names),):
            return table[:, :dimension], table[:, dimension:]
        if true_map and table.shape[1:] == (dimension,):
            return table, true_map(table)
    raise PinError(
        "The map needs point correspondences, at least one in each basin. Give task.pins=FILE or "
        f"task.pins=[[...]], with one row of {format_list(names)} for each; got {pins!r:.80}."
    )


def _select_histories(pins: Mapping[str, Any], side: str, data: Trajectories) -> Array:
    """Return the (pin, time, channel) histories that end at one side's (run, sample) indices."""
    indices = np.atleast_2d(as_real_array(pins.get(side, []), f"`task.pins.{side}`"))
    is_valid = indices.shape[1:] == (2,) and indices.dtype.kind == "i" and (indices >= 0).all()
    if not is_valid or not all(k < len(data) and t < data.lengths[k] for k, t in indices):
        raise PinError(
            f"`task.pins.{side}` must list [run, sample] indices into its {len(data)} "
            f"trajectories, counted from 0; got {pins.get(side)!r:.80}."
        )
    first = indices[:, 1].min()
    return np.stack([data.runs[run][sample - first : sample + 1] for run, sample in indices])


def _add_true_error(
    h: FittedMap, context: JobContext, horizon: int | None, task_result: TaskResult
) -> None:
    """Add the error against the true map on new initial conditions, if that map is known."""
    if (true_map := get_true_map(context)) is None or not h.is_unique or h.delays[0]:
        return
    simulation = context.simulations["data"]
    settings = context.record.settings if context.is_evaluating else context.config
    relative = bool(settings.get("task", {}).get("relative_error"))
    points = simulation.draw_initial_conditions(TEST_POINT_COUNT, context.seed)
    estimate, expected = h.images(points), true_map(points)
    if h.target_angles:
        estimate = expected + wrap_differences(estimate - expected, h.target_angles)
    error = compute_map_error(estimate, expected, relative=relative)
    affine_error = compute_affine_error(points, expected, relative=relative)
    coverage = float(np.isfinite(estimate).all(axis=1).mean())
    task_result.metrics |= {"error": error, "affine_error": affine_error, "mapped": coverage}
    measure = "mean relative error" if relative else "RMS error, in standard deviations,"
    finding = f"The {measure} is {error:.2g} on {coverage:.1%} of {TEST_POINT_COUNT} test points"
    task_result.findings.insert(0, f"{finding}; the best affine map's is {affine_error:.2g}.")
    step_count, seed = horizon or simulation.steps, context.seed
    states = np.stack(simulation.simulate_test_set(TEST_TRAJECTORY_COUNT, step_count, seed).runs)
    images = h.images(states), true_map(states)
    task_result.figures += match_figures.build_truth_figures(h, *images, relative=relative)
