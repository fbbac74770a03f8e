"""Fitting a model with controls: the search, the lifted linear model and the embedding."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.data.buffer import SUPPORT_POINT_COUNT, SampleBuffer
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.controlled.candidates import ControlledCandidate, Structure, fit_one_step
from deepkoop.estimation.controlled.excitation import check_excitation, warn_if_poorly_excited
from deepkoop.estimation.controlled.linear_model import fit_linear_model
from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.estimation.controlled.search import NEGLIGIBLE_ERROR, ControlledSearch
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import fit_pca_embedding, get_pca_matrices, truncate_components
from deepkoop.estimation.projection import SampleReader
from deepkoop.estimation.residual_dmd import compute_spectrum
from deepkoop.exceptions import AccuracyWarning, emit_warning
from deepkoop.models.angle_models import attach_angles
from deepkoop.models.control_maps import InputWindow
from deepkoop.models.controlled import ControlledModel, compute_control_points
from deepkoop.models.dictionaries import RBF, Dictionary, Identity, Polynomials
from deepkoop.models.dictionaries.base import Concatenated
from deepkoop.models.dictionaries.controlled import ControlDictionary
from deepkoop.models.embedding import LatentEmbedding, LinearMap, StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.outputs import ValidationResult
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.tensors import build_identity, compute_rms

# Data with more channels are reduced to at most so many principal components.
MAX_CHANNELS, MAX_RANK = 64, 24
# In standard deviations. A model with a larger free-run error gets a warning.
MAX_USEFUL_ERROR = 0.7


def fit_controlled_model(
    data: Trajectories,
    dictionary: Dictionary | None,
    ridge: float | None,
    delays: int | None,
    rank: int | None,
    options: SearchOptions,
    seed: int,
    device: torch.device,
) -> ControlledModel:
    """Return the model of data with controls, on the CPU. The arguments are those of ``fit``."""
    reduced = encoded = data.encode_angles()
    names, pca, discarded = encoded.names, None, 0.0
    if rank or encoded.dimension > MAX_CHANNELS:
        pca, units, discarded = _fit_components(encoded, rank, options, seed, device)
        reduced = SampleReader(encoded).encode_trajectories(pca)
    samples = ControlledSamples.from_trajectories(reduced, options.fold_count, seed, device)
    samples = replace(samples, scale=units) if pca else samples
    check_excitation(samples, data.control_names)
    search = ControlledSearch(samples, dictionary, ridge, delays, options)
    best, noise = search.select_candidate()
    runs, layout, count = search.runs, best.structure.layout, samples.channel_count
    step_error = compute_rms(best.errors[:, 0])
    check_excitation(samples, data.control_names, step_error)
    warn_if_poorly_excited(samples, layout, step_error)
    indices = samples.select_pairs(layout.history, options.pair_budget)
    support = samples.buffer.subsample_indices(SUPPORT_POINT_COUNT, before=layout.history, after=0)
    points, embedding = samples.gather_states(layout, support), _build_embedding(names, layout, pca)
    lifting = _build_lifting(best, samples, points)
    is_least_squares = dictionary is not None and ridge is not None
    linear = fit_linear_model(best, lifting, indices, runs, ridge, is_least_squares)
    spectrum = compute_spectrum(
        linear.operator.autonomous,
        lifting,
        linear.statistics,
        embedding,
        data.dt,
        options,
        ridge=linear.ridge,
    )
    dmd = fit_one_step(Structure(Layout(0, InputWindow())), Identity(), indices, runs, 0.0)
    persistence = runs.compute_errors(runs.targets[..., :1, :])
    errors = best.errors, linear.errors, dmd.errors, persistence
    validation = ValidationResult(
        runs.horizon, *(math.hypot(compute_rms(x), discarded) for x in errors)
    )
    _warn_if_inaccurate(math.hypot(best.score, discarded), validation, search)
    # Few long windows fit in a fold, but many short ones do.
    spread = runs.spread_starts(layout.history)
    paths = torch.cat([best.errors, spread.mask_overruns(best.revalidate(spread).errors)])
    model = ControlledModel(
        embedding,
        best.flow_map,
        linear.operator,
        spectrum,
        points,
        best.ridge,
        lifting,
        data.control_names,
        compute_control_points(data),
        noise=None if noise is None or pca else noise.numpy(force=True),
        validation=validation,
        fold_flow_maps=FlowMap(best.flow_map.dictionary, best.fold_weights[:, None].clone()),
        # Where an exact or a linear model diverges, so does the system.
        is_bounded=best.score > NEGLIGIBLE_ERROR and best.flow_map.dictionary.is_nonlinear,
        input_delays=layout.window.delays,
        has_feedthrough=layout.window.has_feedthrough,
        control_encoder=None
        if layout.encoder is None
        else torch.nn.functional.pad(layout.encoder[:, count:], (0, count)),
        coupling=best.structure.coupling,
        error_paths=paths * samples.scale,
    )
    model = attach_angles(move_to_device(model, CPU), data.names, data.angles)
    if pca or data.angles:  # The validation errors are in other coordinates than the channels.
        model.calibrate_intervals(data)
    return model


def _fit_components(
    data: Trajectories, rank: int | None, options: SearchOptions, seed: int, device: torch.device
) -> tuple[LatentEmbedding, Tensor, float]:
    """Return the principal components of the channels.

    Returns:
        The embedding, the (component,) units in which its errors have the RMS of the standardized
        channels' errors, and the RMS of what it discards.
    """
    buffer = SampleBuffer.from_trajectories(data, seed=seed, device=device)
    indices = buffer.subsample_indices(options.pair_budget, after=0, seed=seed)
    pca, signal_rank = fit_pca_embedding(buffer, indices, delays=0, rank=rank or MAX_RANK)
    pca = truncate_components(pca, min(rank or max(signal_rank, 1), pca.dimension))
    residuals = pca.decode_states(pca.encode_samples(buffer, indices)) - buffer.values[indices]
    variances = (get_pca_matrices(pca)[1] / buffer.scale).square().mean(dim=1)
    return pca, (pca.dimension * variances).rsqrt(), compute_rms(residuals / buffer.scale)


def _build_embedding(
    names: tuple[str, ...], layout: Layout, pca: LatentEmbedding | None
) -> StateEmbedding:
    """Return the map from the channels' histories to the state, without the controls' share."""
    if pca is not None:
        (components, decoder), mean = get_pca_matrices(pca), pca.mean
    elif layout.encoder is not None:
        components = decoder = build_identity(len(names), layout.encoder)
        mean = torch.zeros_like(decoder[0])
    else:
        return StateEmbedding(names, layout.delays)
    encoder, count = torch.block_diag(*[components] * (layout.delays + 1)), len(decoder)
    if layout.encoder is not None:
        hidden = encoder @ layout.encoder[:, :count].flatten(0, 1)
        encoder = torch.cat([hidden, encoder[:, -count:]], dim=1)
    dimension = encoder.shape[1]
    modules = (
        LinearMap(encoder),
        LinearMap(torch.nn.functional.pad(decoder, (0, 0, dimension - count, 0))),
    )
    return LatentEmbedding(names, layout.delays, mean, torch.ones_like(mean), *modules, dimension)


def _build_lifting(
    best: ControlledCandidate, samples: ControlledSamples, points: Tensor
) -> Dictionary:
    """Return the flow map's dictionary, as a function of the state alone."""
    dictionary, columns = best.flow_map.dictionary, best.structure.get_columns(samples)[0]
    base, dimension = dictionary.base, points.shape[1]
    if not base.count_features(len(dictionary.columns)):
        return Identity(constant=base.constant)
    if best.structure.coupling == "nonlinear":
        base = _drop_last_arguments(base, len(columns))
    if len(columns) == dimension and base.state and not dictionary.is_base_standardized:
        return base
    standardization = dictionary.standardization[:, :dimension]
    return ControlDictionary(base, columns, (), standardization, dictionary.is_base_standardized)


def _drop_last_arguments(base: Dictionary, count: int) -> Dictionary:
    """Return one of the search's dictionaries on its first ``count`` arguments."""
    if isinstance(base, Concatenated):
        return Concatenated([_drop_last_arguments(part, count) for part in base.parts])
    if isinstance(base, Polynomials) and base.box is not None:
        return base.replace_arguments(box=base.box[:count])
    if isinstance(base, RBF) and base.centers is not None and base.width is not None:
        return base.replace_arguments(centers=base.centers[:, :count], width=base.width[:count])
    return base


def _warn_if_inaccurate(
    score: float, validation: ValidationResult, search: ControlledSearch
) -> None:
    delays = max(search.list_delays(), default=search.delays or 0)
    if search.is_closed_loop:
        emit_warning(
            "The controls depend on past outputs, as in a closed loop. The model was therefore "
            "selected by its one-step error, on the assumption of no direct feedthrough. Noise in "
            "the outputs may still bias it; a larger independent excitation reduces that.",
            AccuracyWarning,
        )
    elif score > MAX_USEFUL_ERROR:
        emit_warning(
            f"The best model's free runs of {validation.horizon} steps have a validation error of "
            f"{validation.error:.2g} standard deviations, so the controls explain little of the "
            f"motion within the {delays} delays that were tried. Check that they are "
            "aligned with the samples, remove a longer dead time, or measure more of the state.",
            AccuracyWarning,
        )
