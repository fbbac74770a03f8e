"""``task=train``: a model of any encoder, operator and decoder, trained with Lightning."""

from dataclasses import asdict, replace

from deepkoop.models.network_model import ModelPair
from deepkoop.reporting.model_figures import build_model_figures
from deepkoop.reporting.report import TaskResult
from deepkoop.reporting.training_figures import build_loss_figure
from deepkoop.tasks import fit
from deepkoop.tasks.context import JobContext
from deepkoop.tasks.dispatch import assess_result
from deepkoop.validation import check_integer


def run_task(
    context: JobContext,
    *,
    latent_dim: int | None,
    delays: int,
    horizon: int | None,
    batch_size: int | None,
    batches_per_epoch: int,
    figure_interval: int,
) -> TaskResult:
    """Train, save and assess a model; with a ``target``, two that share the encoder."""
    from deepkoop.tasks.trainer import run_training  # Lightning takes seconds to import.

    sizes = {"horizon": horizon, "batch_size": batch_size, "batches_per_epoch": batches_per_epoch}
    figure_interval = check_integer("task.figure_interval", figure_interval)
    model, history = run_training(context, latent_dim, figure_interval, delays=delays, **sizes)
    context.save_result(model)
    task_result = assess_result(model, context, horizon=horizon)
    if history := [metrics for metrics in history if "val/loss" in metrics]:
        best = min(history, key=lambda metrics: metrics["val/loss"])
        task_result.findings.append(
            f"The weights are those of epoch {best['epoch']:.0f} of {history[-1]['epoch']:.0f}, "
            f"whose validation loss is the lowest, {best['val/loss']:.4g}."
        )
        task_result.metrics |= best
        task_result.figures.append(build_loss_figure(history, best["epoch"]))
    return task_result


@assess_result.register
def assess_pair(pair: ModelPair, context: JobContext, *, horizon: int | None = None) -> TaskResult:
    """Assess the source's model, and add the target's validation errors and spectrum."""
    task_result = fit.assess_model(pair.source, context, horizon=horizon)
    task_result.findings.append(f"The target shares the encoder. Its {pair.target.validation}.")
    task_result.metrics["target_held_out"] = asdict(pair.target.analysis.validation)
    task_result.evidence += f"\n\n{pair.target!r}"
    for spec in build_model_figures(pair.target):
        task_result.figures.append(
            replace(spec, name=f"target_{spec.name}", title=f"Target: {spec.title}")
        )
    return task_result
