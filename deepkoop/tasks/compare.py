"""``task=compare``: the distance between two data sets, or between every two of several."""

from dataclasses import replace

import numpy as np

from deepkoop.api.compare import compare, distance_matrix
from deepkoop.api.constant_controls import ControlPair
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError
from deepkoop.matching import Comparison, DistanceMatrix
from deepkoop.reporting.match_figures import build_comparison_figures, build_distance_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result


def run_task(
    context: JobContext,
    *,
    others: list[str],
    rescale_time: bool,
    controls: ControlPair | None = None,
) -> TaskResult:
    """Compare the data with the target or, given ``others``, every two data sets."""
    result: Comparison | DistanceMatrix
    if others and controls is not None:
        raise ArgumentError("`task.controls` applies to two data sets. Omit it or `task.others`.")
    if others:
        data_sets = _load_data_sets(context, others)
        result = distance_matrix(data_sets, rescale_time=rescale_time, **context.fit_keywords)
    else:
        a, b = context.data, context.target
        result = compare(a, b, controls=controls, rescale_time=rescale_time, **context.fit_keywords)
    context.save_result(result)
    return assess_comparison(result, context)


@assess_result.register
def assess_comparison(
    result: Comparison | DistanceMatrix, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Describe a comparison. It holds no model, so there is nothing to score on other data."""
    if context.is_evaluating and (context.is_file("data") or context.is_file("target")):
        raise ArgumentError("A comparison cannot be scored on new files. Run task=compare on them.")
    text, lines = repr(result), repr(result).splitlines()
    if isinstance(result, DistanceMatrix):
        rows = dict(zip(result.names, result.matrix.tolist(), strict=True))
        return TaskResult(lines, {"distances": rows}, text, build_distance_figures(result))
    metrics = {
        "distance": result.distance,
        "time_ratio": result.time_ratio,
        "paired": len(result.paired),
        "unpaired": len(result.unpaired_source) + len(result.unpaired_target),
        "paired_frequencies": [x.mean.imag / (2 * np.pi) for x in result.paired if x.mean.imag > 0],
    }
    return TaskResult(
        [result.verdict, *lines[:-1]], metrics, text, build_comparison_figures(result)
    )


def _load_data_sets(context: JobContext, others: list[str]) -> dict[str, Trajectories]:
    """Return the data, the target if any, and the files ``others``, read as the data are."""
    if not context.is_file("data") or not isinstance(others, list):
        raise ArgumentError(
            f"`task.others` must list more files like the first; got {others!r}. Give data=file "
            "data.path=a.csv 'task.others=[b.csv,c.csv]'."
        )
    data_sets = {str(context.config["data"]["path"]): context.data}
    if context.has_data("target"):
        data_sets[str(context.config["target"].get("path", "target"))] = context.target
    for path in others:
        config = context.config | {"data": context.config["data"] | {"path": path}}
        data_sets[str(path)] = replace(context, config=config).data
    return data_sets
