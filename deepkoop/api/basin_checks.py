"""Checking basins for the bias of their model, which its jackknife ensemble cannot show."""

from collections import Counter

import torch

from deepkoop.api.fit import fit_flow_model
from deepkoop.basins.encoding import encode_trajectories
from deepkoop.basins.find import compute_basins
from deepkoop.basins.result import Basins
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.candidates import EmbeddedPairs, fit_candidate
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.dictionary_search import MIN_PAIRS_PER_FEATURE
from deepkoop.estimation.options import SearchOptions
from deepkoop.exceptions import DeepKoopError
from deepkoop.matching.observed_rates import drop_surplus_rates
from deepkoop.models.dictionaries import RBF
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import compute_rollout
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import CPU, move_to_device

# A rollout error below this fraction of the persistence baseline's hardly moves a basin boundary.
NEGLIGIBLE_ERROR = 0.005
# A dictionary is too small if this many more Gaussians lower its error to this fraction.
EXTRA_CENTER_COUNT, MAX_ERROR_RATIO = 60, 0.5


def check_basins(
    basins: Basins, data: Trajectories, is_selected: bool, seed: int, device: torch.device
) -> Basins:
    """Return the basins without the labels and rates that are artifacts of their model.

    Args:
        basins: The result of ``compute_basins``.
        data: Its trajectories.
        is_selected: Whether model selection chose the dictionary, and so has tried larger ones.
        seed: Fixes the folds.
        device: Where to fit.

    Raises:
        DeepKoopError: If a clearly more accurate model has other attractors, or most
            trajectories slow down away from those found.
    """
    _check_unexplained_trajectories(basins, data)
    if not is_selected and isinstance(basins.model, KoopmanModel):
        basins = _check_dictionary_size(basins, basins.model, data, seed, device)
    return drop_surplus_rates(basins, data, seed)


def _check_unexplained_trajectories(basins: Basins, data: Trajectories) -> None:
    """Raise if most trajectories slow down but reach no attractor. Escaping ones speed up."""
    if (is_unclassified := basins.labels < 0).mean() <= 0.5:
        return
    tails = TrajectoryTails.from_trajectories(data, basins.dynamics)
    first, middle, last = tails.histories[:, [0, tails.histories.shape[1] // 2, -1]].unbind(dim=1)
    early, late = map(basins.dynamics.compute_norms, (middle - first, last - middle))
    if (fraction := (is_unclassified & tails.pad_values(late < early, False)).mean()) > 0.5:
        raise DeepKoopError(
            f"The attractors were not established: {fraction:.0%} of the trajectories slow down, "
            "but the model takes them to none. Give more or longer trajectories or, for many "
            "channels, a `model` from `fit` with a small `latent_dim`."
        )


def _check_dictionary_size(
    basins: Basins, model: KoopmanModel, data: Trajectories, seed: int, device: torch.device
) -> Basins:
    """If a larger dictionary forecasts clearly better, let the default fit veto the labels."""
    embedding, dynamics = model.embedding, basins.get_dynamics(device)
    is_accurate = model.validation is not None and model.validation_error < NEGLIGIBLE_ERROR
    if is_accurate or embedding.dimension > SearchOptions().max_unreduced_channels:
        return basins
    states = data if embedding.is_identity else encode_trajectories(data, embedding)
    if not _is_underfitted(model, states, seed):
        return basins
    reference = fit_flow_model(states, delays=0, stochastic=False, seed=seed, device=device)
    if not reference.embedding.is_identity:
        return basins
    expected = compute_basins(data, dynamics.replace_model(reference), seed)
    found, others = (Counter(x.kind for x in result.attractors) for result in (basins, expected))
    if found != others:
        raise DeepKoopError(
            f"The dictionary {model.dictionary} is too small for these data: it gives the "
            f"attractors {dict(found)}, and {reference.dictionary}, which forecasts clearly "
            f"better, gives {dict(others)}. Omit `dictionary` and `model`, or give a larger one."
        )
    return compute_basins(data, dynamics, seed, reference.flow_map)


def _is_underfitted(model: KoopmanModel, states: Trajectories, seed: int) -> bool:
    """Whether additional Gaussians, cross-validated, beat the model on its own training data."""
    folds = TrajectoryKFold(SampleBuffer.from_trajectories(states, seed=seed), seed=seed)
    if not (windows := ValidationWindows.from_folds(folds, 0)):
        return False
    identity = StateEmbedding(states.names)
    forecasts = compute_rollout(
        model.advance_states, windows.encode_histories(identity), windows.horizon
    )
    score = float(compute_score(windows.compute_squared_errors(forecasts[..., 1:, :], identity)))
    if score < NEGLIGIBLE_ERROR * compute_score(windows.evaluate_persistence()):
        return False
    indices = folds.buffer.subsample_indices(SearchOptions().pair_budget, seed=seed)
    pairs = EmbeddedPairs.from_indices(indices, folds, identity)
    count = min(EXTRA_CENTER_COUNT, len(indices) // MIN_PAIRS_PER_FEATURE)
    larger = RBF(count).adapt(pairs.states) + move_to_device(model.dictionary, CPU)
    return fit_candidate(larger, pairs, windows).score < MAX_ERROR_RATIO * score
