"""``task=track``: attractors over a range of constant controls, and their bifurcations."""

from typing import Any

import numpy as np

from deepkoop.api.track import track_attractors
from deepkoop.basins.diagram import BifurcationDiagram
from deepkoop.exceptions import ArgumentError
from deepkoop.io.writing import write_table
from deepkoop.numerics.tensors import as_real_array
from deepkoop.reporting.diagram_figures import build_diagram_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.validation import check_integer


def run_task(context: JobContext, *, controls: Any, count: int, delays: int | None) -> TaskResult:
    """Find, save and describe the bifurcation diagram of the configured data."""
    count, data = check_integer("task.count", count, minimum=2), context.data
    if controls is None and len(data.control_names) == 1:
        controls = [min(x.min() for x in data.controls), max(x.max() for x in data.controls)]
    if controls is not None:
        controls = as_real_array(controls, "`task.controls`")
        if not controls.ndim:
            raise ArgumentError(f"`task.controls` must list at least two values; got {controls}.")
        controls = np.linspace(controls[0], controls[1], count) if len(controls) == 2 else controls
    diagram = track_attractors(
        data,
        controls=controls,
        dictionary=context.dictionary,
        delays=delays,
        **context.fit_keywords,
    )
    context.save_result(diagram)
    return assess_diagram(diagram, context)


@assess_result.register
def assess_diagram(
    diagram: BifurcationDiagram, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Summarize a diagram, and write branches.csv with one row for each attractor at each value."""
    rows = [
        (index, controls, attractor)
        for index, branch in enumerate(diagram.branches)
        for controls, attractor in zip(branch.controls, branch.attractors, strict=True)
    ]
    indices, controls, attractors = zip(*rows, strict=True)
    columns: dict[str, object] = {"branch": indices, "kind": [x.kind for x in attractors]}
    columns |= {
        f"control {name}": values
        for name, values in zip(diagram.control_names, np.array(controls).T, strict=True)
    }
    if (locations := np.array([x.location for x in attractors])).ndim == 2:
        columns |= {
            f"mean {name}": values for name, values in zip(diagram.names, locations.T, strict=True)
        }
    columns["rate"] = [x.rates[0].real if len(x.rates) else np.nan for x in attractors]
    columns |= {
        field: [getattr(x, field) for x in attractors]
        for field in ("period", "share", "extrapolated")
    }
    write_table(path := context.output_directory / "branches.csv", columns)
    fields = "kind", "controls", "error", "point", "frequency", "branch"
    metrics = {
        "branch_count": len(diagram.branches),
        "bifurcation_count": len(diagram.bifurcations),
        "controls": diagram.controls,
        "counts": diagram.counts,
        "bifurcations": [
            {field: getattr(x, field) for field in fields} for x in diagram.bifurcations
        ],
    }
    findings = [f"{diagram.summary}.", *(f"A {item}." for item in diagram.bifurcations)]
    findings.append(f"The attractors at each value are in {path}.")
    model = next(filter(None, diagram.basins)).model
    details = f"{diagram}\n\n{getattr(model, 'validation', '')}"
    return TaskResult(findings, metrics, details, build_diagram_figures(diagram))
