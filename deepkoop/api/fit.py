"""``fit``: from trajectories to a Koopman model."""

import warnings
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from deepkoop.api.latent_fit import LatentSearch
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.estimation.controlled.assembly import fit_controlled_model
from deepkoop.estimation.cross_validation import ValidationWindows
from deepkoop.estimation.edmd import EDMDModel, fit_edmd
from deepkoop.estimation.model_selection import select_model
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import fit_pca_embedding
from deepkoop.estimation.search import RANKS, HyperparameterSearch
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.exceptions import (
    AccuracyWarning,
    ArgumentError,
    DataError,
    DataWarning,
    SpuriousGrowthWarning,
    emit_warning,
    format_list,
)
from deepkoop.models.angle_models import attach_angles
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.dictionaries import Dictionary, DictionaryLike, Identity, as_dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import CPU, Device, move_to_device, resolve_device
from deepkoop.validation import check_boolean, check_integer, check_options, check_positive

# For a given dictionary on too few data to select a ridge. It keeps an interpolant bounded.
UNVALIDATED_RIDGE = 1e-10


@torch.no_grad()
def fit(
    data: Trajectories,
    *,
    dictionary: DictionaryLike | None = None,
    ridge: float | None = None,
    delays: int | None = None,
    rank: int | None = None,
    encoder: nn.Module | Literal[False] | None = None,
    decoder: nn.Module | None = None,
    latent_dim: int | None = None,
    stochastic: bool | None = None,
    options: SearchOptions | None = None,
    seed: int = 0,
    device: Device = None,
) -> KoopmanModel:
    """Fit a Koopman model, selecting by cross-validation each hyperparameter that is not given.

    The operator K minimizes ``mean |lift(x_next) - lift(x) @ K|^2 + ridge * |K|^2``: extended
    dynamic mode decomposition (Williams, Kevrekidis and Rowley, 2015). With both ``dictionary`` and
    ``ridge``, the data are read once, with no validation and no correction for measurement noise.

    Args:
        data: The trajectories.
        dictionary: A dictionary, torch module or function. With one, ``delays`` defaults to 0.
        ridge: The L2 regularization of the nonlinear features' weights.
        delays: The number of previous samples that the state includes (Hankel DMD).
        rank: The number of principal components of the channels and their delays to keep.
        encoder: A module from one sample to its code, which is trained in place. By default a
            kernel encoder is trained if there are over 12 channels and principal components
            validate poorly; False never trains one.
        decoder: A module from a code to its sample.
        latent_dim: The dimension of the encoded state. Giving it always trains an encoder.
        stochastic: Whether to fit a ``StochasticModel``, which describes conditional expectations.
            By default one is fitted if the data show strong process noise.
        options: The thresholds of model selection.
        seed: Fixes the folds and any random features.
        device: Where to compute, such as "cuda". The result is on the CPU.

    Returns:
        The model, with its spectrum and its validation errors.

    Raises:
        DataError: If the trajectories are too short or constant, or the dictionary is not finite
            on them.
        ArgumentError: If an argument is out of range, or the dictionary has over 5,000 features.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> model = dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=0.1))
        >>> model.spectrum.multipliers.real.round(6)
        array([1. , 0.9])
    """
    check_trajectories(data, allow_controls=True)
    device, options = resolve_device(device), check_options(options, SearchOptions)
    fixed = None if dictionary is None else move_to_device(as_dictionary(dictionary), device)
    ridge = None if ridge is None else check_positive("ridge", ridge, allow_zero=True)
    delays = None if delays is None else check_integer("delays", delays, minimum=0)
    rank = None if rank is None else check_integer("rank", rank)
    seed, min_delays = check_integer("seed", seed, minimum=0), delays or 0
    stochastic = None if stochastic is None else check_boolean("stochastic", stochastic)
    _check_lengths(data, min_delays)
    _check_motion(data)
    if data.control_names:
        if encoder or decoder or latent_dim or stochastic:
            raise ArgumentError(
                "`encoder`, `decoder`, `latent_dim` and `stochastic` need data without controls. "
                "Use train_model, or give `rank` for principal components."
            )
        return fit_controlled_model(data, fixed, ridge, delays, rank, options, seed, device)
    measured, names, angles, data = data, data.names, data.angles, data.encode_angles()
    keywords: dict[str, Any] = {"dictionary": dictionary, "ridge": ridge, "options": options}
    fit_table = partial(
        fit, encoder=False, stochastic=stochastic, seed=seed, device=device, **keywords
    )
    latent = LatentSearch(
        fit_table, encoder, decoder, latent_dim, delays, rank, options, seed, device
    )
    if latent.is_applicable(data, has_dictionary=fixed is not None):
        encoded = attach_angles(latent.fit_model(data), names, angles)
        if angles or encoded.calibration is None:
            encoded.calibration = CalibrationWindows.from_trajectories(measured, encoded.embedding)
        return encoded
    if fixed:
        fixed.count_columns(rank or data.dimension * (min_delays + 1))
    # Adapting a dictionary uses the full buffer, on which the centers hardly depend on the seed.
    if fixed and fixed.ready and ridge is not None and rank is None and not stochastic:
        buffer = SampleBuffer.from_random_windows(data, min_delays, seed=seed, device=device)
    else:
        buffer = SampleBuffer.from_trajectories(data, seed=seed, device=device)
    model, max_length = None, int(data.lengths.max())
    if not fixed or ridge is None or stochastic:
        folds = TrajectoryKFold(buffer, seed=seed, max_folds=options.fold_count)
        if windows := ValidationWindows.from_folds(folds, min_delays):
            search = HyperparameterSearch(folds, fixed, ridge, delays, rank, options)
            model = select_model(search, data, windows, stochastic)
        elif stochastic:
            raise DataError(
                "`stochastic`=True needs enough samples to split for validation; got "
                f"{data.sample_count}. Give more or longer trajectories."
            )
        else:
            _warn_unvalidated(data, is_linear=fixed is None)
    is_validated = model is not None
    if model is None:
        model = _fit_unvalidated(data, buffer, fixed, ridge, min_delays, rank, options, seed)
    model.warn_if_growing(max_length - 1)
    model = attach_angles(move_to_device(model, CPU), names, angles)
    if is_validated:
        model.calibration = CalibrationWindows.from_folds(folds, model.embedding)
    else:
        model.calibration = CalibrationWindows.from_trajectories(measured, model.embedding)
    return model


def fit_flow_model(data: Trajectories, **keywords: Any) -> KoopmanModel:
    """Call ``fit`` for a flow map, to which the growth of linear forecasts does not matter."""
    with warnings.catch_warnings(action="ignore", category=SpuriousGrowthWarning):
        return fit(data, **keywords)


def _check_lengths(data: Trajectories, delays: int) -> None:
    min_length, max_length = delays + 2, int(data.lengths.max())
    requirement = f"{min_length} samples" + (f" for {delays} delays" if delays else "")
    if max_length < min_length:
        raise DataError(
            f"The longest trajectory in `data` has {max_length} samples, and a fit needs "
            f"{requirement}. Give longer trajectories"
            + (" or fewer `delays`." if delays else ", as (time, state) arrays.")
        )
    if indices := np.flatnonzero(data.lengths < min_length).tolist():
        message = f"Skipping trajectory {format_list(indices)}: each needs at least {requirement}."
        emit_warning(message, DataWarning)


def _check_motion(data: Trajectories) -> None:
    # Comparing the ends first avoids reading a long trajectory.
    if any((run[0] != run[-1]).any() or (run != run[0]).any() for run in data.runs):
        return
    cause = "constant" if any(run[0].any() for run in data.runs) else "all zeros"
    raise DataError(
        f"`data` must change over time; every trajectory is {cause}, so it shows no dynamics. "
        "Check that the right channels and time range were read."
    )


def _warn_unvalidated(data: Trajectories, *, is_linear: bool) -> None:
    emit_warning(
        f"These {data.sample_count} samples of {data.dimension} states are too few to split, "
        f"so the model is {'linear and ' * is_linear}unvalidated. Give more samples"
        + (", or transpose (state, time) data." if data.dimension > data.sample_count else "."),
        AccuracyWarning,
    )


def _fit_unvalidated(
    data: Trajectories,
    buffer: SampleBuffer,
    dictionary: Dictionary | None,
    ridge: float | None,
    delays: int,
    rank: int | None,
    options: SearchOptions,
    seed: int,
) -> EDMDModel:
    embedding = StateEmbedding(data.names, delays)
    if rank or (not dictionary and embedding.dimension > RANKS[-1]):
        indices = buffer.subsample_indices(options.pair_budget, before=delays, after=0, seed=seed)
        embedding = fit_pca_embedding(buffer, indices, delays=delays, rank=rank or RANKS[-1])[0]
    points = embedding.compute_support_points(buffer)
    dictionary = (dictionary or Identity()).adapt(points, seed=seed)
    if ridge is None:
        ridge = UNVALIDATED_RIDGE if dictionary.count_features(embedding.dimension) else 0.0
    statistics = SufficientStatistics.from_trajectories(dictionary, data, embedding, points)
    return fit_edmd(dictionary, statistics, embedding, points, data.dt, ridge, options)
