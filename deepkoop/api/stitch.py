"""``stitch`` and ``split``: one linear operator for each basin."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from deepkoop import exceptions
from deepkoop.api.find_basins import find_basins
from deepkoop.api.fit import fit_flow_model
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.local import fit_local_model, sample_basin_states
from deepkoop.basins.metastable import MetastableSets
from deepkoop.basins.result import Basins
from deepkoop.basins.stitched import StitchedModel
from deepkoop.data.angles import merge_angles
from deepkoop.data.trajectories import Trajectories, check_compatible, check_trajectories
from deepkoop.exceptions import AccuracyWarning, ArgumentError, DataError, DeepKoopError
from deepkoop.models.dictionaries import RBF, Dictionary, DictionaryLike, as_dictionary
from deepkoop.models.expansion import compute_rollout
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import Device
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import Array
from deepkoop.validation import check_integer, check_positive

DEFAULT_CENTER_COUNT = 100
# The surrogate trajectories that replace a model's data, and their duration in time scales.
SURROGATE_COUNT, SURROGATE_TIME_SCALES = 400, 5
# In standard deviations: about the radius of a few dozen random initial conditions in a plane.
MIN_SURROGATE_RADIUS = 1.0
FALLBACK_MESSAGE = "{}, so a new point goes to the block whose data are nearest."


@torch.no_grad()
def stitch(
    source: Trajectories | Sequence[KoopmanModel],
    *,
    dictionary: DictionaryLike | Sequence[DictionaryLike] | None = None,
    ridge: float | None = None,
    basins: Basins | None = None,
    labels: ArrayLike | None = None,
    seed: int = 0,
    device: Device = None,
) -> StitchedModel:
    """Fit the block-diagonal operator ``diag(K_1, ..., K_n)`` of a system with n invariant sets.

    Each block is fitted to orbits of the global flow map, which cover its basin better than the
    data do. With both ``dictionary`` and ``ridge``, it is plain EDMD of the basin's trajectories,
    as in section IV-C of the stitching paper. Trajectories that end on a saddle are in no block.
    A metastable set's block is fitted to the segments of the trajectories that stay in it.

    Args:
        source: Trajectories, or models that were each fitted within one set, without their data.
        dictionary: One for all blocks, or a list with one for each. By default, 100 Gaussians.
        ridge: As in ``fit``.
        basins: The result of ``find_basins`` for these trajectories. By default it is computed.
        labels: (trajectory,) each one's set, as a number or a name; -1 for none. Blocks follow
            their sorted order. By default there is one block for each attractor.
        seed: Fixes all randomness.
        device: Where to fit, and to evaluate the flow map. The result is on the CPU.

    Returns:
        The stitched model.

    Raises:
        ArgumentError: If ``basins`` or the number of dictionaries does not match the data.
        DataError: If ``labels`` is invalid, or the models' channels or time steps differ.
        DeepKoopError: As ``find_basins`` does, if ``labels`` is not given.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> dk.stitch(data, dictionary=dk.Monomials(2), ridge=0.0).operator.shape
        (6, 6)
    """
    seed = check_integer("seed", seed, minimum=0)
    models = tuple(source) if isinstance(source, list | tuple) else ()
    if models and all(isinstance(model, KoopmanModel) for model in models):
        if any(argument is not None for argument in (dictionary, ridge, basins, labels)):
            raise ArgumentError("With models as `source`, give only `seed` and `device`.")
        return _stitch_models(models, seed, device)
    check_trajectories(source, "source")
    assert isinstance(source, Trajectories)
    ridge = None if ridge is None else check_positive("ridge", ridge, allow_zero=True)
    is_plain_edmd = dictionary is not None and ridge is not None
    is_default = dictionary is None
    dictionary = RBF(DEFAULT_CENTER_COUNT) if dictionary is None else dictionary
    items = dictionary if isinstance(dictionary, list | tuple) else [dictionary]
    dictionaries = [as_dictionary(item) for item in items]
    if basins is not None:
        if not isinstance(basins, Basins) or len(basins.labels) != len(source):
            raise ArgumentError("`basins` must be find_basins(source), of the same trajectories.")
        check_compatible(source, basins.names, basins.model.dt)
    find = partial(find_basins, source, seed=seed, device=device)
    if labels is None:
        basins = basins or find()
        groups, block_indices = basins.labels, tuple(range(len(basins.attractors)))
    else:
        groups = _encode_labels(labels, len(source))
        basins, block_indices = _match_basins_to_groups(groups, basins, find)
    count = max(groups.max(), *block_indices, -1) + 1
    if not isinstance(dictionary, list | tuple):
        dictionaries *= count
    if len(dictionaries) != count:
        raise ArgumentError(
            "`dictionary` must be one for all sets, or a list with one for each; got "
            f"{count} sets and {len(dictionaries)} dictionaries."
        )
    is_modeled = basins and all(
        x.limit_set.is_modeled and x.kind != "metastable" for x in basins.attractors
    )
    if isinstance(basins, MetastableSets) and labels is None:
        keywords = {"delays": basins.delays, "seed": seed, "device": device}
        blocks = tuple(
            fit_flow_model(
                part,
                dictionary=None if is_default else dictionaries[index],
                ridge=ridge,
                stochastic=not is_plain_edmd,
                **keywords,
            )
            for index, part in enumerate(basins.split_trajectories(source))
        )
    elif basins and is_modeled and basins.dynamics.is_predictive and not is_plain_edmd:
        blocks = _fit_local_models(basins, block_indices, dictionaries, ridge, seed, device)
    else:
        fit = partial(fit_flow_model, ridge=ridge, seed=seed, device=device)
        parts = (source.select(np.flatnonzero(groups == index)) for index in range(count))
        blocks = tuple(fit(part, dictionary=dictionaries[k]) for k, part in enumerate(parts))
    return StitchedModel(blocks, groups, basins, block_indices)


@torch.no_grad()
def split(model: KoopmanModel, *, seed: int = 0, device: Device = None) -> StitchedModel:
    """Split a global model into one operator for each basin, without its data.

    Block-diagonalizing K, as in the stitching paper's Proposition 6, gives local blocks only if the
    span is closed under multiplication by the basins' indicators. So each block is the model's
    dictionary restricted to one basin, fitted to the model's own orbits there.

    Args:
        model: A result of ``fit`` whose flow map is predictive.
        seed: Fixes all randomness.
        device: Where to fit, and to evaluate the flow map. The result is on the CPU.

    Returns:
        The stitched model, with one block for each attractor.

    Raises:
        ArgumentError: If ``model`` is not a result of ``fit``, or predicts poorly.
        DeepKoopError: If the model has no isolated attractor.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> len(dk.split(dk.fit(data, dictionary=dk.Polynomials(5))).blocks)
        2
    """
    if not isinstance(model, KoopmanModel):
        raise ArgumentError(f"`model` must be a result of fit; got {type(model).__name__}.")
    if isinstance(model, StochasticModel):
        raise ArgumentError("`model` is stochastic, so its sets need its data. Use stitch(data).")
    if not (dynamics := ScaledDynamics.from_model(model, model.names)).is_predictive:
        raise ArgumentError(
            f"`model` predicts too poorly to locate basins: its relative validation error is "
            f"{model.validation_error:.2g}. Keep the state in its dictionary, or stitch the data."
        )
    basins = find_basins(_simulate_surrogate_data(dynamics), model=model, seed=seed, device=device)
    basins, indices = _drop_data_statistics(basins), tuple(range(len(basins.attractors)))
    dictionaries = [model.dictionary] * len(indices)
    blocks = _fit_local_models(basins, indices, dictionaries, None, seed, device)
    return StitchedModel(blocks, None, basins, indices)


def _stitch_models(models: tuple[KoopmanModel, ...], seed: int, device: Device) -> StitchedModel:
    """Classify with one flow map, fitted to all the models' orbits: each knows only its own set."""
    names, dt = models[0].names, models[0].dt
    for x in models:
        check_compatible(Trajectories(np.zeros((1, len(x.names))), x.dt, x.names), names, dt)
    dynamics = [ScaledDynamics.from_model(model, model.names) for model in models]
    if not all(x.is_predictive for x in dynamics):
        exceptions.emit_warning(FALLBACK_MESSAGE.format("A model predicts poorly"), AccuracyWarning)
        return StitchedModel(models, None, None)
    parts = [_simulate_surrogate_data(x) for x in dynamics]
    groups = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    angles = merge_angles(*(model.embedding.angles for model in models))
    runs = [trajectory for part in parts for trajectory in part.runs]
    data = Trajectories.from_angles(runs, dt, names, angles)
    delays = None if any(model.delays for model in models) else 0
    find = partial(find_basins, data, delays=delays, seed=seed, device=device)
    basins, block_indices = _match_basins_to_groups(groups, None, find)
    return StitchedModel(models, None, basins and _drop_data_statistics(basins), block_indices)


def _match_basins_to_groups(
    groups: Array, basins: Basins | None, find: Callable[[], Basins]
) -> tuple[Basins | None, tuple[int, ...]]:
    """Return ``basins or find()`` and each attractor's group, if groups are unions of basins."""
    try:
        basins = basins or find()
    except DeepKoopError:
        reason = "No isolated attractors were found"
    else:
        votes = np.zeros((len(basins.attractors), groups.max() + 1))
        is_labeled = (basins.labels >= 0) & (groups >= 0)
        np.add.at(votes, (basins.labels[is_labeled], groups[is_labeled]), 1)
        block_indices = np.where(votes.any(axis=1), votes.argmax(axis=1), -1)
        min_purity = 1 - basins.options.max_outlier_fraction
        is_pure = (votes.max(axis=1) >= min_purity * votes.sum(axis=1)).all()
        if is_pure and np.isin(np.arange(votes.shape[1]), block_indices).all():
            return basins, tuple(block_indices.tolist())
        reason = "The given sets are not the basins of different attractors"
    exceptions.emit_warning(FALLBACK_MESSAGE.format(reason), AccuracyWarning)
    return None, ()


def _fit_local_models(
    basins: Basins,
    block_indices: tuple[int, ...],
    dictionaries: list[Dictionary],
    ridge: float | None,
    seed: int,
    device: Device,
) -> tuple[KoopmanModel, ...]:
    """Fit each block to orbits of the global flow map that cover the block's basins."""
    states, dynamics = sample_basin_states(basins, seed), basins.get_dynamics(device)
    labels = torch.tensor([*block_indices, -1])[basins.classifier.classify_states(states, dynamics)]
    fit = partial(fit_local_model, dynamics, ridge=ridge, seed=seed)
    return tuple(fit(states[labels == k], dictionary) for k, dictionary in enumerate(dictionaries))


def _simulate_surrogate_data(dynamics: ScaledDynamics) -> Trajectories:
    """Return a model's bounded orbits from initial conditions that cover its support."""
    points, embedding = dynamics.support.points, dynamics.embedding
    states = points[select_farthest_points(points / dynamics.scale, SURROGATE_COUNT)]
    steps = SURROGATE_TIME_SCALES * dynamics.time_scale + embedding.delays
    orbits = compute_rollout(dynamics.flow_map, states, steps)
    if not len(orbits := orbits[dynamics.is_within_bounds(orbits).all(dim=1)]):
        raise DeepKoopError(
            "A model's forecasts all leave its data, so it describes no invariant set. Fit it to "
            "trajectories that stay bounded."
        )
    runs, dt = dynamics.decode_states(orbits), dynamics.model.dt
    return Trajectories.from_angles(runs, dt, embedding.names, embedding.angles)


def _drop_data_statistics(basins: Basins) -> Basins:
    """Drop what surrogate data cannot show: the accuracy, and the real data's spacing."""
    support = replace(basins.support, radius=max(basins.support.radius, MIN_SURROGATE_RADIUS))
    return replace(basins, accuracy=None, support=support)


def _encode_labels(labels: ArrayLike, count: int) -> Array:
    """Return each trajectory's label as an index into the sorted labels, keeping -1."""
    values = np.asarray(labels)
    values = values.astype(str) if values.dtype.kind == "O" else values
    if values.shape != (count,) or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise DataError(
            f"`labels` must have one finite label, or -1, for each of the {count} trajectories; "
            f"got shape {values.shape}."
        )
    if not (is_labeled := values != ("-1" if values.dtype.kind == "U" else -1)).any():
        raise DataError("Every label is -1. Label at least one trajectory, or omit `labels`.")
    return np.where(is_labeled, np.searchsorted(np.unique(values[is_labeled]), values), -1)
