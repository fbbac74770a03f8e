"""Building a job's Lightning objects from its config groups, and running them."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isfunction, signature
from pathlib import Path
from textwrap import indent
from typing import Any

import torch
from hydra.utils import instantiate
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.multiprocessing.spawn import ProcessException

from deepkoop.api.train_model import assemble_models, build_module, seed_torch
from deepkoop.estimation.scoring import Forecasts
from deepkoop.exceptions import ArgumentError, DeepKoopWarning, TrainingError
from deepkoop.models.network_model import ModelPair, NetworkModel
from deepkoop.numerics.devices import resolve_device
from deepkoop.reporting.model_figures import build_forecast_figures, build_model_figures
from deepkoop.reporting.report import render_pixels, write_hyperparameters
from deepkoop.serialization.file import read_checkpoint
from deepkoop.serialization.records import check_storable
from deepkoop.tasks.context import JobContext
from deepkoop.training.callbacks import VALIDATION_LOSS, ProgressReport
from deepkoop.training.checkpoints import check_resumable
from deepkoop.training.datamodule import TrajectoryDataModule
from deepkoop.training.schedules import configure_scheduler
from deepkoop.training.trainer import run_trainer, silence_lightning
from deepkoop.validation import check_integer

History = list[dict[str, float]]


class JobMonitor(Callback):
    """Records each epoch's metrics, and shows the spectrum and forecasts in TensorBoard."""

    def __init__(self, figure_interval: int) -> None:
        self.figure_interval = figure_interval
        self.history: History = []

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.history.append({"epoch": trainer.current_epoch + 1, **metrics})
        writers = [x.experiment for x in trainer.loggers if isinstance(x, TensorBoardLogger)]
        if not (writers and trainer.is_global_zero) or trainer.current_epoch % self.figure_interval:
            return
        model, split = pl_module.take_snapshot(), trainer.datamodule.splits[0]
        model = model.source if isinstance(model, ModelPair) else model
        with warnings.catch_warnings(action="ignore", category=DeepKoopWarning):
            forecasts = Forecasts.from_model(model, split.validation_data, split.horizon)
            specs = [x for x in build_model_figures(model) if x.name == "spectrum"]
            for spec in specs + build_forecast_figures(forecasts, "validation samples"):
                pixels, tag = render_pixels(spec), f"training/{spec.name}"
                writers[0].add_image(tag, pixels, trainer.global_step, dataformats="HWC")

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]


def run_training(
    context: JobContext, latent_dim: int | None, figure_interval: int, **window_options: Any
) -> tuple[NetworkModel | ModelPair, History]:
    """Train the configured model, and return it with each epoch's metrics."""
    config, directory = context.config, context.output_directory / "checkpoints"
    if (resume := config["resume"]) is not None:
        check_resumable(resume := Path(str(resume)).expanduser(), "resume")
    trainer = _build_trainer(config, directory, monitor := JobMonitor(figure_interval))
    target = context.target if context.has_data("target") else None
    datamodule = TrajectoryDataModule(context.data, target, seed=context.seed, **window_options)
    with seed_torch(context.seed, trainer.strategy.root_device):
        encoder, decoder, operator, loss = (
            _instantiate_group(x, config[x]) for x in ("encoder", "decoder", "operator", "loss")
        )
        model = assemble_models(datamodule, encoder, decoder, operator, latent_dim)
        check_storable(model)
        module = build_module(model, datamodule, loss, *_build_factories(config))
        module.record_fields = {"settings": config, "simulations": context.simulations}
        write_hyperparameters(context.summary_writer, config, {})
        # TensorBoard follows only a directory's newest event file, which is now the logger's.
        context.summary_writer.close()
        try:
            run_trainer(trainer, module, datamodule, resume)
        except ProcessException as error:
            cause = str(error).strip().splitlines()[-1]
            raise TrainingError(f"A training process failed. {cause}") from error
        except MisconfigurationException as error:
            raise ArgumentError(f"The `trainer` cannot run: {error}") from error
        except TrainingError as error:
            context.save_result(model)
            raise TrainingError(f"{error} It is in {directory.parent / 'model.ckpt'}.") from error
        except KeyboardInterrupt:
            if (path := directory / "last.ckpt").exists():
                print(f"Interrupted. To continue, add resume={path}", file=sys.stderr)
            raise
    context.summary_writer.add_text("model", indent(repr(model), "    "))
    if (
        not monitor.history and (path := directory / "last.ckpt").exists()
    ):  # Processes were spawned.
        monitor.load_state_dict(read_checkpoint(path)["callbacks"][monitor.state_key])
    return model, monitor.history


def _instantiate_group(group: str, options: Any, *, partial: bool = False) -> Any:
    """Instantiate a group; with ``partial``, return its ``_target_`` with the options bound."""
    if options is None:
        return None
    if not isinstance(options, dict) or "_target_" not in options:
        raise ArgumentError(
            f"`{group}` has no _target_. Select one with {group}=NAME; --help lists the names."
        )
    bound = _bind_functions(options)
    function = instantiate(bound, _partial_=True, _convert_="all")
    with _name_errors(group):
        return function if partial or bound.get("_partial_") else function()


def _bind_functions(node: Any) -> Any:
    """Return a config in which each function that lacks arguments, as a loss does, is partial."""
    if not isinstance(node, dict):
        return node
    node = {key: _bind_functions(value) for key, value in node.items()}
    if "_target_" in node:
        target = instantiate({"_target_": node["_target_"]}, _partial_=True).func
        parameters = signature(target).parameters.values() if isfunction(target) else ()
        required = {
            x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL
        }
        if required - node.keys() and "_args_" not in node:
            node["_partial_"] = True
    return node


@contextmanager
def _name_errors(group: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise ArgumentError(f"Cannot build `{group}`: {error}") from error


def _build_factories(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return the optimizer's and the scheduler's factories, after trying them."""
    build_optimizer, build_scheduler = (
        _instantiate_group(x, config[x], partial=True) for x in ("optimizer", "scheduler")
    )
    with _name_errors("optimizer"):
        optimizer = (build_optimizer or torch.optim.Adam)([torch.nn.Parameter(torch.zeros(2, 2))])
    with _name_errors("scheduler"):
        if build_scheduler is not None:
            configure_scheduler(build_scheduler, optimizer, total_steps=100)
    return build_optimizer, build_scheduler


def _build_trainer(config: dict[str, Any], directory: Path, monitor: JobMonitor) -> Trainer:
    options, device = dict(config["trainer"] or {}), resolve_device(config["device"])
    # Lightning's "ddp" starts its processes by running the command again, a whole sweep included.
    strategy = str(options.get("strategy", "auto"))
    if strategy == "auto" and options.get("devices") != 1:
        strategy = "ddp"
    if strategy == "ddp" or strategy.startswith("ddp_find"):
        options["strategy"] = strategy.replace("ddp", "ddp_spawn")
    check_integer("trainer.accumulate_grad_batches", options.get("accumulate_grad_batches", 1))
    if options.get("accelerator") is None:
        options["accelerator"] = device.type
        if device.index and options.get("devices") == 1:
            options["devices"] = [device.index]
    defaults = {
        "default_root_dir": directory.parent,
        "logger": _instantiate_group("logger", config["logger"]) or False,
        "plugins": [LightningEnvironment()],  # A cluster job is one task, whatever its devices.
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    defaults = {name: value for name, value in defaults.items() if name not in options}
    build_trainer = _instantiate_group("trainer", options, partial=True)
    with silence_lightning(), _name_errors("trainer"):
        callbacks = [*_build_callbacks(config["callbacks"] or {}), monitor]
        if (epochs := options.get("max_epochs")) and epochs > 0:
            callbacks.append(ProgressReport(epochs))
        if options.get("enable_checkpointing", True):
            # One callback with save_last=True would update last.ckpt only after an improvement.
            callbacks += [
                ModelCheckpoint(directory, "best", VALIDATION_LOSS, enable_version_counter=False),
                ModelCheckpoint(directory, "last", enable_version_counter=False),
            ]
        trainer: Trainer = build_trainer(callbacks=callbacks, **defaults)
    return trainer


def _build_callbacks(group: Any) -> list[Callback]:
    """Instantiate one callback, a list of them, or a mapping from names to them."""
    if isinstance(group, dict):
        group = [group] if "_target_" in group else group.values()
    callbacks = [
        _instantiate_group("callbacks", options) for options in group if options is not None
    ]
    for callback in callbacks:
        if str(getattr(callback, "monitor", "")).startswith(("val_", "train_")):
            raise ArgumentError(f"`monitor` must be a name like val/loss; got {callback.monitor}.")
    return callbacks
