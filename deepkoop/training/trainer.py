"""The default ``Trainer``, and running any ``Trainer`` inside a library call."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

LOGGERS = ("pytorch.utilities.rank_zero", "fabric.utilities.rank_zero", "pytorch.accelerators.cuda")


def build_trainer(device: torch.device, **options: Any) -> Trainer:
    """Return a ``Trainer`` of one device that prints and writes nothing, with further options."""
    with silence_lightning():
        return Trainer(
            accelerator=device.type,
            strategy=SingleDeviceStrategy(device),
            devices=1,
            # Otherwise Lightning treats a cluster job as distributed training,
            plugins=[LightningEnvironment()],
            # and loads any hpc_ckpt_*.ckpt in the working directory.
            default_root_dir=os.devnull,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            inference_mode=False,
            **options,
        )


def run_trainer(
    trainer: Trainer,
    module: LightningModule,
    datamodule: LightningDataModule,
    checkpoint_path: str | os.PathLike[str] | None = None,
) -> None:
    """Call ``trainer.fit``, and leave it to the caller whether an interrupt exits the process."""
    path = None if checkpoint_path is None else os.fspath(checkpoint_path)
    try:
        with silence_lightning():
            trainer.fit(module, datamodule=datamodule, ckpt_path=path)
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        # After SIGTERM, Lightning would exit with status 0, as if training had finished.
        raise SystemExit(128 + signal.SIGTERM) if trainer.received_sigterm else error from None


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress Lightning's warnings and info messages, and restore the logging afterward."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="lightning")
        for logger in (logging.getLogger(f"lightning.{name}") for name in LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
        yield
