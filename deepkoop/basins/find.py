"""The attractors of a flow map that given trajectories reach, and their basins."""

from dataclasses import replace

import numpy as np
import torch

from deepkoop.basins import evidence
from deepkoop.basins.attraction import VerifiedAttractor, find_attractors
from deepkoop.basins.attractor import Attractor
from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import decode_basins, encode_trajectories, requires_encoding
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.result import Basins
from deepkoop.basins.saddles import find_unstable_points, select_boundary_saddles
from deepkoop.basins.spectral import fit_indicator_operator
from deepkoop.basins.support import compute_sort_key, estimate_support
from deepkoop.basins.tails import MAX_STATE_COUNT, TrajectoryTails
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DeepKoopError
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap

# A state is simulated for this many time scales longer than the slowest orbit took to converge.
EXTRA_TIME_SCALES = 64


def compute_basins(
    data: Trajectories,
    dynamics: ScaledDynamics,
    seed: int,
    reference_flow_map: FlowMap | None = None,
) -> Basins:
    """Return the basins of the attractors of ``dynamics`` that the trajectories reach."""
    if requires_encoding(embedding := dynamics.embedding):
        states = encode_trajectories(data, embedding)
        basins = compute_basins(
            states,
            replace(dynamics, embedding=StateEmbedding(states.names)),
            seed,
            reference_flow_map,
        )
        return decode_basins(basins, embedding, data)
    tails = TrajectoryTails.from_trajectories(data, dynamics)
    support, (verified, steps) = estimate_support(data, dynamics), find_attractors(tails, seed)
    verified.sort(key=lambda attractor: compute_sort_key(attractor.limit_set, dynamics))
    unstable, max_steps = [], steps + EXTRA_TIME_SCALES * dynamics.time_scale
    if all(attractor.limit_set.is_modeled for attractor in verified):
        unstable = find_unstable_points(dynamics, support, tails.final_states[tails.is_stationary])
    is_on_saddle = tails.is_stationary & tails.is_on_sets(*unstable)
    while stable := [attractor.limit_set for attractor in verified]:
        classifier = BasinClassifier.from_limit_sets(
            stable, unstable, tails, max_steps, reference_flow_map
        )
        labels = classifier.classify_tails(tails, is_on_saddle)
        # Drop a set unless the ensemble agrees that some trajectory converges to it.
        verified = [attractor for index, attractor in enumerate(verified) if index in labels]
        if len(verified) == len(stable):
            break
    else:
        raise DeepKoopError(
            "No attractor was found: the trajectories do not converge, and the model leaves the "
            "data or is too uncertain to predict their limit. Give more or longer trajectories."
        )
    is_confirmed = _check_convergence(stable, classifier, tails)
    padded_labels = tails.pad_values(labels, -1)
    fractions = [float(np.mean(padded_labels == index)) for index in range(len(verified))]
    indices = (~is_on_saddle | (labels >= 0)).nonzero()[:: 1 + len(labels) // MAX_STATE_COUNT, 0]
    predictions = classifier.classify_by_consensus(tails.initial_states[indices], dynamics)
    is_correct = (predictions >= 0) & (predictions == labels[indices]) & is_confirmed[indices]
    accuracy = float(is_correct.double().mean())
    return Basins(
        tuple(_build_attractor(*pair, tails) for pair in zip(verified, fractions, strict=True)),
        saddles=select_boundary_saddles(unstable, dynamics, classifier),
        labels=padded_labels,
        accuracy=accuracy if len(dynamics.ensemble) > 1 else None,
        unclassified_fraction=float((predictions < 0).double().mean()),
        unit_multipliers=len(fit_indicator_operator(data, dynamics).spectrum.unit_multipliers()),
        model=dynamics.model,
        names=dynamics.embedding.names,
        support=support,
        classifier=classifier,
        options=dynamics.options,
    )


def _check_convergence(
    stable: list[LimitSet], classifier: BasinClassifier, tails: TrajectoryTails
) -> torch.Tensor:
    """Return which trajectories converge as forecast. Raise if many do not, or change basins."""
    max_fraction = tails.dynamics.options.max_outlier_fraction
    is_confirmed = evidence.confirm_convergence(tails, stable)
    fraction, reason = float((~is_confirmed).double().mean()), "do not converge as forecast"
    if fraction <= max_fraction and len(stable) > 1 and all(x.is_modeled for x in stable):
        fraction = evidence.compute_transition_fraction(tails, classifier)
        reason = "move from one of the model's attractors to another"
    if fraction > max_fraction:
        raise DeepKoopError(
            f"No attractor was established: {fraction:.0%} of the trajectories {reason} "
            f"(`max_outlier_fraction` is {max_fraction}). The cause may be process noise or an "
            "unmeasured state. Measure more of the state or, if it is process noise, give "
            "model=fit(data, stochastic=True)."
        )
    return is_confirmed


def _build_attractor(source: VerifiedAttractor, share: float, tails: TrajectoryTails) -> Attractor:
    """Convert an attractor to the user's channels and time unit."""
    (limit_set, errors), dynamics, dt = source, tails.dynamics, tails.dynamics.model.dt
    distance = float(dynamics.compute_distances(tails.final_states, limit_set.states).min())
    is_extrapolated = distance > 2 * limit_set.width + tails.noise_radius
    points, rates = dynamics.decode_states(limit_set.states), limit_set.rates / dt
    points = dynamics.embedding.shape_observations(points)
    period = limit_set.period and limit_set.period * dt
    angles = dynamics.embedding.angles
    return Attractor(points, rates, errors / dt, period, share, is_extrapolated, limit_set, angles)
