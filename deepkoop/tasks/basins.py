"""``task=basins``: attractors, their basins, and a label for each trajectory."""

import numpy as np

from deepkoop.api.find_basins import find_basins
from deepkoop.basins.metastable import MetastableSets
from deepkoop.basins.result import Basins
from deepkoop.basins.scoring import score_labels, simulate_true_labels
from deepkoop.data.trajectories import Trajectories
from deepkoop.io.writing import write_table
from deepkoop.numerics.tensors import Array
from deepkoop.reporting.basin_figures import build_basin_figures
from deepkoop.reporting.latent_figures import has_latent_view
from deepkoop.reporting.report import TaskResult
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.tasks.stochastic import report_kinetics

TEST_POINT_COUNT = 2_000


def run_task(
    context: JobContext, *, delays: int | None, controls: list[float] | None = None
) -> TaskResult:
    """Find, save and assess the basins of the configured data."""
    options = {"dictionary": context.dictionary, **context.fit_keywords}
    basins = find_basins(context.data, controls=controls, delays=delays, **options)
    context.save_result(basins)
    return assess_basins(basins, context)


@assess_result.register
def assess_basins(basins: Basins, context: JobContext, *, horizon: int | None = None) -> TaskResult:
    """Summarize basins, and score their labels on a simulated test set or on a file."""
    task_result = summarize_basins(basins)
    settings = context.record.settings if context.is_evaluating else context.config
    if (controls := settings.get("task", {}).get("controls")) is not None:
        task_result.findings[0] = f"At the constant controls {controls}: {task_result.findings[0]}"
        if simulation := context.simulations.get("data"):
            context.simulations["data"] = simulation.fix_controls(controls)
    if not context.has_data("data"):
        task_result.findings.append("To label trajectories, give data=file data.path=FILE.")
        task_result.figures = build_basin_figures(basins)
        return task_result
    data = context.load_data("data", basins.names) if context.is_evaluating else context.data
    labels = basins.label(data) if context.is_evaluating else basins.labels
    write_labels(context, task_result, data, labels, "attractor")
    if isinstance(basins, MetastableSets):
        pass  # An initial condition does not decide a stochastic trajectory's set.
    elif "data" in context.simulations:
        histories, expected = simulate_labeled_test_set(basins, context)
        report_score(task_result, basins.assign(histories), expected)
    elif context.is_evaluating and (labels >= 0).any():
        histories = stack_initial_segments(data, labels >= 0, basins.delays + 1)
        report_score(task_result, basins.assign(histories), labels[labels >= 0])
    task_result.figures = build_basin_figures(basins, data, labels)
    return task_result


def summarize_basins(basins: Basins) -> TaskResult:
    """Return the findings and metrics that need no data."""
    fields = ["kind", "location", "rates", "rate_errors", "period", "share", "extrapolated"]
    metrics: dict[str, object] = {
        "count": len(basins.attractors),
        "unit_multipliers": basins.unit_multipliers,
        "held_out": {"accuracy": basins.accuracy, "withheld": basins.unclassified_fraction},
    }
    if has_latent_view(basins.dynamics.embedding):  # Observations belong in the figures.
        fields.remove("location")
    else:
        metrics["saddles"] = [saddle.point for saddle in basins.saddles]
    metrics["attractors"] = [{key: getattr(x, key) for key in fields} for x in basins.attractors]
    findings = [f"Attractor {index}: {x}." for index, x in enumerate(basins.attractors)]
    task_result = TaskResult(
        [f"{basins.summary}.", *findings], metrics, f"{basins}\n\n{basins.model}"
    )
    if isinstance(basins, MetastableSets):
        report_kinetics(task_result, basins)
    return task_result


def simulate_labeled_test_set(basins: Basins, context: JobContext) -> tuple[Array, Array]:
    """Return new initial conditions, as histories, and their attractors under the true system."""
    simulation, length = context.simulations["data"], basins.delays + 1
    data = simulation.simulate_test_set(TEST_POINT_COUNT, length, context.seed)
    histories = np.array(data.runs)[:, :length]
    return histories, simulate_true_labels(simulation.system, histories[:, -1], basins)


def stack_initial_segments(data: Trajectories, mask: Array, length: int) -> Array:
    """Return the first ``length`` samples of the masked trajectories."""
    return np.array([data.runs[index][:length] for index in np.flatnonzero(mask)])


def report_score(task_result: TaskResult, labels: Array, expected: Array) -> None:
    """Add the score of the labels of some initial conditions to the metrics and the findings."""
    task_result.metrics |= (score := score_labels(labels, expected))._asdict()
    task_result.findings.append(
        f"Labels from the initial conditions of {len(labels)} test trajectories: "
        f"{score.accuracy:.2%} correct, {score.wrong:.2%} wrong, {score.withheld:.2%} unclassified."
    )


def write_labels(
    context: JobContext, task_result: TaskResult, data: Trajectories, labels: Array, kind: str
) -> None:
    """Write labels.csv. An index alone would not identify a trajectory: a reader may split them."""
    columns: dict[str, object] = {"run": np.arange(len(labels))}
    columns |= {"origin": data.origins} if data.origins else {}
    columns |= {kind: labels, "samples": data.lengths}
    if not data.observation_shape[1:]:
        starts = np.array([trajectory[0] for trajectory in data.runs])
        columns |= {f"first {name}": starts[:, index] for index, name in enumerate(data.names)}
    write_table(path := context.output_directory / "labels.csv", columns)
    task_result.metrics["unlabelled_runs"] = (labels < 0).sum()
    finding = f"{(labels >= 0).sum()} of {len(labels)} trajectories have their {kind} in {path}."
    task_result.findings.append(finding)
