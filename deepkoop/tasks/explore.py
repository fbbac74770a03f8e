"""``task=explore``: active learning on a simulated system, or suggestions for a file's data."""

from collections import Counter

import numpy as np

from deepkoop.api.atlas import Atlas
from deepkoop.exceptions import format_list
from deepkoop.io.writing import write_table
from deepkoop.reporting.basin_figures import build_atlas_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.systems import simulate
from deepkoop.tasks import basins as basins_task
from deepkoop.tasks.context import JobContext


def run_task(
    context: JobContext, *, rounds: int, batch: int, box: list[list[float]] | None
) -> TaskResult:
    """Simulate ``rounds`` batches of suggestions if there is a system, and write the next batch."""
    dictionary, simulation = context.dictionary, context.simulations.get("data")
    atlas = Atlas(context.data, box=box, dictionary=dictionary, delays=0, **context.fit_keywords)
    initial_count = len(atlas.regimes)
    for index in range(rounds if simulation else 0):
        assert simulation
        system, dt, steps = simulation.system, simulation.dt, simulation.steps
        starts, seed = atlas.suggest(batch), context.seed * rounds + index
        data = simulate(system, starts, dt=dt, steps=steps, noise=simulation.noise, seed=seed)
        print(f"iteration {index + 1}: {format_list([repr(x) for x in atlas.add(data)])}")
    context.save_result(basins := atlas.basins)
    task_result = basins_task.summarize_basins(basins)
    basins_task.write_labels(context, task_result, atlas.data, basins.labels, "attractor")
    path, suggestions = context.output_directory / "suggestions.csv", atlas.suggest(batch)
    write_table(path, dict(zip(atlas.data.names, suggestions.T, strict=True)))
    task_result.findings.append(f"The {batch} initial conditions to try next are in {path}.")
    task_result.figures = build_atlas_figures(atlas, suggestions)
    if simulation:
        text = f"{len(atlas.verdicts)} suggested trajectories took the number of known regimes"
        task_result.findings.insert(0, f"{text} from {initial_count} to {len(atlas.regimes)}.")
        task_result.metrics["verdicts"] = Counter(verdict.value for verdict in atlas.verdicts)
        task_result.metrics["unit_multipliers_by_runs"] = np.array(atlas.unit_multipliers)
        histories, expected = basins_task.simulate_labeled_test_set(basins, context)
        basins_task.report_score(task_result, basins.assign(histories), expected)
    return task_result
