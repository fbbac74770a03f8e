"""``task=stitch``: one linear operator for each basin, compared with a global one."""

import numpy as np

from deepkoop.api.find_basins import find_basins
from deepkoop.api.fit import fit_flow_model
from deepkoop.api.stitch import stitch
from deepkoop.basins.metastable import MetastableSets
from deepkoop.basins.stitched import StitchedModel
from deepkoop.data.angles import wrap_differences
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError, format_list
from deepkoop.models.dictionaries.radial import Radial
from deepkoop.models.model import KoopmanModel
from deepkoop.reporting.basin_figures import build_trajectory_figure
from deepkoop.reporting.latent_figures import has_latent_view
from deepkoop.reporting.report import TaskResult
from deepkoop.reporting.stitch_figures import build_error_figure, build_stitch_figures
from deepkoop.tasks import basins as basins_task
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result

TEST_SET_SIZE = 1_000
DEFAULT_HORIZON = 100


def run_task(
    context: JobContext, *, ridge: float | None, delays: int | None, horizon: int | None
) -> TaskResult:
    """Fit, save and assess a stitched model of the configured data."""
    dictionary, data, keywords = context.dictionary, context.data, context.fit_keywords
    basins = find_basins(data, delays=delays, **keywords)
    stitched = stitch(data, dictionary=dictionary, ridge=ridge, basins=basins, **keywords)
    context.save_result(stitched)
    return assess_stitched_model(stitched, context, horizon=horizon)


@assess_result.register
def assess_stitched_model(
    stitched: StitchedModel, context: JobContext, *, horizon: int | None = None
) -> TaskResult:
    """Summarize a stitched model, and score its labels and its forecasts."""
    basins, size = stitched.basins, len(stitched.spectrum.vectors)
    counts = [len(block.spectrum.unit_multipliers()) for block in stitched.blocks]
    task_result = basins_task.summarize_basins(basins) if basins else TaskResult([], {})
    text = f"The state space has {len(counts)} invariant set{'s' * (len(counts) > 1)}. Each has its"
    text += f" own linear model, a block of one {size} x {size} Koopman operator."
    if set(counts) == {1}:
        text += " Every block has one eigenvalue at 1, as a single invariant set should."
    else:
        text += f" The blocks have {format_list(counts)} eigenvalues at 1; a single set has one."
    task_result.findings.insert(0, text)
    task_result.metrics |= {"size": size, "unit_multipliers": sum(counts), "blocks": len(counts)}
    task_result.evidence = repr(stitched)
    if not context.has_data("data"):
        task_result.findings.append("To score forecasts, give data=file data.path=FILE.")
        task_result.figures = build_stitch_figures(stitched)
        return task_result
    is_evaluating, simulation = context.is_evaluating, context.simulations.get("data")
    data = context.load_data("data", stitched.names) if is_evaluating else context.data
    labels = stitched.label(data) if is_evaluating or stitched.labels is None else stitched.labels
    basins_task.write_labels(context, task_result, data, labels, "block")
    if simulation and basins and not isinstance(basins, MetastableSets):
        histories, attractors = basins_task.simulate_labeled_test_set(basins, context)
        expected = np.array([*stitched.block_indices, -1])[attractors]
        basins_task.report_score(task_result, stitched.assign(histories), expected)
    # A file that is being evaluated is test data, on which no baseline may be fitted.
    is_test_data = is_evaluating and not simulation
    baseline = None if is_test_data else _fit_global_model(stitched, data, context.seed)
    if not has_latent_view(stitched.blocks[0].embedding):
        task_result.figures.append(build_trajectory_figure(data, labels, "block"))
    task_result.figures += build_stitch_figures(stitched, baseline)
    max_steps = max(1, int(np.median(data.lengths)) - 1 - stitched.delays)
    steps = horizon or (DEFAULT_HORIZON if simulation else min(DEFAULT_HORIZON, max_steps))
    if simulation:
        data = simulation.simulate_test_set(TEST_SET_SIZE, stitched.delays + steps, context.seed)
    source = "test trajectories" if simulation else "trajectories of the file"
    _report_forecasts(task_result, stitched, baseline, data, steps, source)
    return task_result


def _fit_global_model(stitched: StitchedModel, data: Trajectories, seed: int) -> KoopmanModel:
    """Return one model of all the trajectories, with a block's type and size of dictionary."""
    block = stitched.blocks[0]
    if not block.embedding.is_identity:
        model = stitched.basins and stitched.basins.model
        return model if isinstance(model, KoopmanModel) else block
    dictionary, ridge = block.dictionary, 0.0 if block.ridge == 0 else None
    if isinstance(dictionary, Radial):
        count = dictionary.count_features(data.dimension)
        width = None if ridge is None else dictionary.width
        dictionary = dictionary.replace_arguments(centers=count, width=width)
    return fit_flow_model(data, dictionary=dictionary, ridge=ridge, seed=seed)


def _report_forecasts(
    task_result: TaskResult,
    stitched: StitchedModel,
    baseline: KoopmanModel | None,
    data: Trajectories,
    steps: int,
    source: str,
) -> None:
    """Add the linear forecast errors on the trajectories of ``data`` that have a block."""
    length = stitched.delays + 1 + steps
    if not (is_long := data.lengths >= length).any():
        raise DataError(f"`horizon`={steps} needs a trajectory of {length} samples. Shorten it.")
    segments = basins_task.stack_initial_segments(data, is_long, length)
    if not len(segments := segments[stitched.assign(segments[:, :-steps]) >= 0]):
        task_result.findings.append(f"None of the {source} has a block, so no forecast is scored.")
        return
    histories, targets = segments[:, :-steps], segments[:, -steps:]
    forecasts = {"stitched": stitched.predict(histories, steps)}
    if baseline:
        forecasts["global"] = baseline.predict(histories, steps, linear=True)
    angles = stitched.blocks[0].embedding.angles
    errors = {
        name: wrap_differences(values[:, 1:].reshape(targets.shape) - targets, angles)
        for name, values in forecasts.items()
    }
    mse = {name: np.square(values).mean(axis=(0, 2)) for name, values in errors.items()}
    rmse = {name: float(np.sqrt(values.mean())) for name, values in mse.items()}
    task_result.metrics |= {"horizon": steps, "linear_rmse": rmse}
    text = format_list([f"{name} {error:.3g}" for name, error in rmse.items()])
    source = f"{len(targets)} {source}"
    task_result.findings.append(f"Linear RMSE over {steps} steps of {source}: {text}.")
    task_result.figures.append(build_error_figure(mse, stitched.dt, source))
