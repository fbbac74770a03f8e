"""Selecting between a deterministic and a stochastic model."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.cross_validation import MAX_ERROR, ValidationWindows
from deepkoop.estimation.noise_levels import sample_indices
from deepkoop.estimation.process_noise import detect_process_noise, is_process_noise
from deepkoop.estimation.search import HyperparameterSearch
from deepkoop.estimation.stochastic import fit_stochastic_model
from deepkoop.models.expansion import compute_rollout, simulate_steps
from deepkoop.models.model import KoopmanModel
from deepkoop.models.residuals import ResidualVariances
from deepkoop.numerics.tensors import as_tensor, compute_rms, draw_normal

# The deterministic model must leave this fraction of the process noise that the test found.
MIN_UNEXPLAINED_FRACTION = 0.5
# Or its validation error must be this many times that which measurement noise causes.
MAX_ERROR_RATIO = 1.3
# Fewer pairs cannot tell weak process noise from correlated measurement noise.
MIN_WEAK_NOISE_PAIRS = 2_000


def select_model(
    search: HyperparameterSearch,
    data: Trajectories,
    windows: ValidationWindows,
    stochastic: bool | None = None,
) -> KoopmanModel:
    """Return a stochastic model under strong process noise, and else the deterministic search's.

    Args:
        search: The folds, and the hyperparameters that the user gave.
        data: All the trajectories, in continuous coordinates.
        windows: The validation windows of ``search``.
        stochastic: Which model to fit; None to test for process noise.
    """
    folds = search.folds
    evidence = detect_process_noise(folds, windows.projection) if stochastic is None else None
    if stochastic or (evidence and evidence.is_conclusive):
        if evidence and evidence.delays and search.delays is None and not search.dictionary:
            search = replace(search, delays=evidence.delays)
            windows = ValidationWindows.from_folds(folds, evidence.delays) or windows
        return fit_stochastic_model(search, data, windows)
    model = search.fit_model(windows, data.dt, int(data.lengths.max()))
    if evidence is None or model.delays > (search.delays or 0):
        return model
    has_power = len(folds.informative_indices) >= MIN_WEAK_NOISE_PAIRS
    if evidence.is_strong:
        # The full search may have explained the residuals, by features or by measurement noise.
        variances = _decompose_residuals(model, search, evidence.stride, windows.projection)
        is_unexplained = variances.dynamic.sum() > MIN_UNEXPLAINED_FRACTION * evidence.variance
        if (is_unexplained and is_process_noise(variances)) or _exceeds_noise(model, windows):
            return fit_stochastic_model(search, data, windows)
    elif evidence.is_pure and has_power and model.noise is None and model.embedding.is_identity:
        variances = _decompose_residuals(model, search, 1, windows.projection)
        model.process_noise = (variances.dynamic.sqrt() * folds.buffer.scale).numpy(force=True)
    return model


def _decompose_residuals(
    model: KoopmanModel, search: HyperparameterSearch, stride: int, projection: Tensor
) -> ResidualVariances:
    """Return the variances of the model's errors over ``stride`` steps, after ``projection``."""
    embedding, buffer = model.embedding, search.folds.buffer
    indices = sample_indices(buffer, search.options.pair_budget, embedding.delays, 2 * stride)
    states = [embedding.encode_samples(buffer, indices + k * stride) for k in range(3)]
    return ResidualVariances.from_triples(
        partial(simulate_steps, model.flow_map, steps=stride),
        torch.stack(states, dim=1),
        partial(embedding.project_states, projection=projection),
    )


def _exceeds_noise(model: KoopmanModel, windows: ValidationWindows) -> bool:
    """Whether the validation error is more than the measurement noise and its amplification."""
    if model.noise is None or model.validation is None or not model.embedding.is_identity:
        return False
    starts, noise = windows.encode_histories(model.embedding), as_tensor(model.noise)
    offsets = (noise * draw_normal(*starts.shape)).to(starts)
    first, second = (
        compute_rollout(model.flow_map, starts + x, windows.horizon) for x in (0, offsets)
    )
    errors = ((first - second + offsets.roll(1, 2)[..., None, :]) @ windows.projection)[..., 1:, :]
    expected = compute_rms(errors.nan_to_num(MAX_ERROR).clamp(-MAX_ERROR, MAX_ERROR))
    return model.validation.error > MAX_ERROR_RATIO * expected
