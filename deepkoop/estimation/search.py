"""Selecting the embedding, the dictionary and the ridge by cross-validated forecast error."""

from dataclasses import dataclass

from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.candidates import (
    Candidate,
    EmbeddedPairs,
    fit_candidate,
)
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.dictionary_search import (
    EXACT_ERROR,
    MIN_PAIRS_PER_FEATURE,
    DictionarySearch,
)
from deepkoop.estimation.linearization import linearize_fixed_points
from deepkoop.estimation.noise import (
    NEGLIGIBLE_RESIDUAL,
    NoiseCorrection,
    correct_noise_bias,
    estimate_channel_noise,
)
from deepkoop.estimation.operator_selection import select_operator
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import MAX_STACKED_CHANNELS, fit_pca_embedding, truncate_components
from deepkoop.estimation.regression import find_first_near_best
from deepkoop.estimation.stability import are_data_bounded, stabilize_candidate
from deepkoop.estimation.verification import ValidationEvidence
from deepkoop.models.dictionaries import RBF, Dictionary, Identity
from deepkoop.models.embedding import LatentEmbedding, StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.models.outputs import ValidationResult
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import as_tensor, compute_rms

# The size of the nonlinear model with which each PCA rank is tried.
PROBE_CENTER_COUNT = 60
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
DELAYS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
# Longer windows are tried only on oversampled data, where they span at most this many time scales.
MAX_ROUTINE_DELAYS, MAX_WINDOW_TIME_SCALES = 256, 16
# The cost of a window's principal components grows with the cube of its size.
MAX_WINDOW_VALUES = 2_048
# The first window of each trajectory may consume at most this fraction of all motion.
# A linear model holds in that part of the state space too, so it may lose more.
MAX_LOST_MOTION, MAX_LOST_MOTION_LINEAR = 0.6, 0.9


@dataclass(frozen=True)
class HyperparameterSearch:
    """Selects each of ``dictionary``, ``ridge``, ``delays`` and ``rank`` that is None."""

    folds: TrajectoryKFold
    dictionary: Dictionary | None
    ridge: float | None
    delays: int | None
    rank: int | None
    options: SearchOptions

    def fit_model(self, windows: ValidationWindows, dt: float, max_length: int) -> KoopmanModel:
        """Return the best model, whose operator does not grow within ``max_length`` steps."""
        correction, windows = self._select_flow_map(windows)
        best, options = correction.candidate, self.options
        # Where an exact model diverges, so does the system.
        is_exact = best.score < NEGLIGIBLE_RESIDUAL
        if is_bounded := not is_exact and are_data_bounded(self.folds.buffer):
            best = stabilize_candidate(best, self.folds, windows, self.ridge, options)
        embedding = best.pairs.embedding
        points = embedding.compute_support_points(self.folds.buffer)
        # With a given dictionary, the operator is the unconstrained least-squares one.
        linearization = None if self.dictionary else linearize_fixed_points(best, options)
        evidence = ValidationEvidence.from_candidate(best, self.folds, linearization)
        linear = select_operator(
            best, evidence, windows, self.ridge, dt=dt, max_length=max_length, options=options
        )
        validation = ValidationResult(
            horizon=windows.horizon,
            error=compute_rms(best.compute_squared_errors(windows).sqrt()),
            linear=compute_rms(linear.squared_errors.sqrt()),
            dmd=compute_rms(self._fit_dmd(windows).compute_squared_errors(windows).sqrt()),
            no_change=compute_rms(windows.evaluate_persistence().sqrt()),
        )
        noise = estimate_channel_noise(correction, self.folds)
        parts = embedding, best.flow_map, linear.operator, linear.spectrum, points
        # A rollout that is accurate over the horizon is the safer one beyond it.
        prefers_linear = validation.error > max(
            options.max_rollout_error_ratio * validation.linear,
            options.min_unexplained * validation.no_change,
        )
        validated = noise, validation, best.fold_flow_maps, prefers_linear, is_bounded
        return KoopmanModel(*parts, best.ridge, *validated)

    def _select_flow_map(
        self, windows: ValidationWindows
    ) -> tuple[NoiseCorrection, ValidationWindows]:
        """Return the best candidate, and validation windows with the history that it needs."""
        delays, options, is_fixed = self.delays or 0, self.options, self.dictionary is not None
        is_narrow = self._channel_count <= options.max_unreduced_channels and not delays
        if self.rank is None and (is_fixed or is_narrow):
            pairs = self._build_raw_pairs(delays)
        else:
            pairs = self._select_pca_rank(delays, windows).pairs
        candidate = self._fit_dictionary(pairs, windows)
        best = correct_noise_bias(candidate, self.folds, windows, options, self.ridge, is_fixed)
        dimension_factor = max(1.0, pairs.embedding.dimension / 2) ** 2
        threshold = min(options.min_unexplained * dimension_factor, options.max_unexplained)
        if best.unexplained_fraction > threshold and self.delays is None and not is_fixed:
            return self._select_delays(best, windows)
        return best, windows

    @property
    def _channel_count(self) -> int:
        return len(self.folds.buffer.names)

    def _fit_dmd(self, windows: ValidationWindows) -> Candidate:
        """Return the linear model of the latest sample, truncated if there are many channels."""
        is_wide = self._channel_count > RANKS[-1]
        pairs = self._build_pca_pairs(0)[0] if is_wide else self._build_raw_pairs(0)
        return fit_candidate(Identity(), pairs, windows)

    def _compute_margin(self, windows: ValidationWindows) -> float:
        """Return the fraction by which a score must fall for the difference to be significant."""
        sample_count = int((self.folds.sample_folds[self.folds.informative_indices] >= 0).sum())
        margin: float = (windows.horizon / sample_count) ** 0.5
        return min(max(margin, self.options.min_margin), self.options.max_margin)

    def _subsample_indices(self, delays: int) -> Tensor:
        dimension = self.rank or self._channel_count * (delays + 1)
        size = self.dictionary.count_columns(dimension) if self.dictionary else 0
        budget = max(self.options.pair_budget, 2 * MIN_PAIRS_PER_FEATURE * size)
        return self.folds.buffer.subsample_indices(budget, before=delays, seed=self.folds.seed)

    def _build_raw_pairs(self, delays: int) -> EmbeddedPairs:
        embedding = StateEmbedding(self.folds.buffer.names, delays)
        return EmbeddedPairs.from_indices(self._subsample_indices(delays), self.folds, embedding)

    def _build_pca_pairs(self, delays: int) -> tuple[EmbeddedPairs, int]:
        indices, rank = self._subsample_indices(delays), self.rank or RANKS[-1]
        embedding, count = fit_pca_embedding(self.folds.buffer, indices, delays=delays, rank=rank)
        return EmbeddedPairs.from_indices(indices, self.folds, embedding), count

    def _select_pca_rank(self, delays: int, windows: ValidationWindows) -> Candidate:
        """Select the number of principal components, with a linear and a small nonlinear model."""
        pairs, signal_rank = self._build_pca_pairs(delays)
        full_rank, channel_count = pairs.embedding.dimension, self._channel_count
        capacity = max(1, len(pairs.states) // MIN_PAIRS_PER_FEATURE)
        ranks = [full_rank] if self.rank else sorted({min(r, full_rank, capacity) for r in RANKS})
        # A linear model keeps every signal component, or its spectrum would miss the weak modes.
        linear = [
            fit_candidate(Identity(), _truncate_pairs(pairs, rank), windows, self.ridge)
            for rank in ranks
            if rank >= min(signal_rank, ranks[-1])
        ]
        scores = [candidate.score for candidate in linear]
        best = linear[find_first_near_best(scores, self.options.embedding_margin)]
        for rank in ranks:
            # Delays are there to add coordinates, and a few more than the channels suffice.
            is_useful = channel_count < rank <= 2 * channel_count + 2 or not delays or self.rank
            center_count = min(PROBE_CENTER_COUNT, capacity, self.options.max_features - rank - 1)
            is_affordable = rank <= self.options.max_unreduced_channels and center_count > 0
            if is_useful and is_affordable and best.score > EXACT_ERROR:
                reduced = _truncate_pairs(pairs, rank)
                probe = RBF(center_count).adapt(reduced.states)
                candidate = fit_candidate(probe, reduced, windows, self.ridge)
                if candidate.score < (1 - self._compute_margin(windows)) * best.score:
                    best = candidate
        return best

    def _fit_dictionary(self, pairs: EmbeddedPairs, windows: ValidationWindows) -> Candidate:
        if self.dictionary:
            points = pairs.embedding.compute_support_points(self.folds.buffer)
            dictionary = self.dictionary.adapt(points, seed=self.folds.seed)
            dictionary.count_columns(points.shape[1])  # Its size may depend on the points.
            return fit_candidate(dictionary, pairs, windows, self.ridge)
        return DictionarySearch(
            lambda dictionary: fit_candidate(dictionary, pairs, windows, self.ridge),
            pairs.states,
            max_features=self.options.max_features,
            margin=self._compute_margin(windows),
        ).select_dictionary()

    def _select_delays(
        self, baseline: NoiseCorrection, baseline_windows: ValidationWindows
    ) -> tuple[NoiseCorrection, ValidationWindows]:
        best, best_windows, refined = baseline.candidate, baseline_windows, None
        for delays in track_progress(DELAYS, "Trying delays"):
            if not self._is_worth_trying(delays, best):
                break
            if not (windows := ValidationWindows.from_folds(self.folds, delays)):
                continue
            best_score = float(compute_score(best.compute_squared_errors(windows)))
            if best_score < EXACT_ERROR:
                break
            candidate = self._select_pca_rank(delays, windows)
            if candidate.score < (1 - self.options.embedding_margin) * best_score:
                best, best_windows = candidate, windows
                # On clean data, the shortest sufficient window is also the easiest to fit well.
                if refined is None and not isinstance(best.flow_map.dictionary, Identity):
                    best = refined = self._refine_candidate(best, windows)
        if best is baseline.candidate:
            return baseline, baseline_windows
        best = best if best is refined else self._refine_candidate(best, best_windows)
        delayed = NoiseCorrection(best, None, 0.0)
        if self._has_clear_gain(delayed, baseline, best_windows):
            return delayed, best_windows
        return baseline, baseline_windows

    def _is_worth_trying(self, delays: int, best: Candidate) -> bool:
        """Whether to try a window. The limits are wider while the best model is linear."""
        if delays * min(self._channel_count, MAX_STACKED_CHANNELS) > MAX_WINDOW_VALUES:
            return False
        lost_motion = self.folds.compute_motion_fraction(delays)
        if delays <= MAX_ROUTINE_DELAYS and lost_motion <= MAX_LOST_MOTION:
            return True
        return (
            isinstance(best.flow_map.dictionary, Identity)
            and delays <= MAX_WINDOW_TIME_SCALES * self.folds.time_scale
            and lost_motion <= MAX_LOST_MOTION_LINEAR
        )

    def _has_clear_gain(
        self, delayed: NoiseCorrection, baseline: NoiseCorrection, windows: ValidationWindows
    ) -> bool:
        """Whether delays lower the error by enough to justify requiring histories."""
        score, options = delayed.candidate.score, self.options
        baseline_score = float(compute_score(baseline.candidate.compute_squared_errors(windows)))
        max_ratio = 1 - options.delay_margin
        if baseline_score < options.min_unexplained * compute_score(windows.evaluate_persistence()):
            # The state is as good as observed. Averaging a window's noise could gain this much.
            max_ratio = min(max_ratio, (delayed.candidate.pairs.embedding.delays + 1) ** -0.5)
        noise, floor = estimate_channel_noise(delayed, self.folds), 0.0
        if noise is not None and baseline.unexplained_fraction > options.max_unexplained:
            # No model forecasts the noise in the targets, which may hide a hidden state's gain.
            floor = min(compute_rms(as_tensor(noise) / self.folds.buffer.scale.cpu()), score)
        gain = baseline_score**2 - score**2
        is_significant = score < (1 - options.min_margin) * baseline_score
        return is_significant and gain > (1 - max_ratio**2) * (baseline_score**2 - floor**2)

    def _refine_candidate(self, candidate: Candidate, windows: ValidationWindows) -> Candidate:
        refined = self._fit_dictionary(candidate.pairs, windows)
        return refined if refined.score < candidate.score else candidate


def _truncate_pairs(pairs: EmbeddedPairs, rank: int) -> EmbeddedPairs:
    """Return the pairs in their first ``rank`` principal components."""
    assert isinstance(pairs.embedding, LatentEmbedding)
    embedding = truncate_components(pairs.embedding, rank)
    return EmbeddedPairs(
        pairs.states[:, :rank], pairs.next_states[:, :rank], pairs.folds, embedding
    )
