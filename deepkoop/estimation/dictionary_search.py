"""Which dictionaries model selection tries, and in what order."""

from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from deepkoop.models.dictionaries import RBF, Dictionary, Identity, Polynomials
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.sampling import subsample_by_grid_cell
from deepkoop.numerics.tensors import compute_std

DEGREES = (2, 3, 5, 7, 9, 13, 17)
# In standard deviations, for two states. Distances grow with the square root of the dimension.
RBF_WIDTHS = (1.0, 0.5, 2.0, 4.0)
MIN_PAIRS_PER_FEATURE = 4
# In standard deviations. A smaller validation error is the rounding error of an exact model.
EXACT_ERROR = 1e-9


class HasScore(Protocol):
    """A fitted candidate, with its validation score: the lower, the better."""

    @property
    def score(self) -> float: ...


Scored = TypeVar("Scored", bound=HasScore)


class DictionarySearch(Generic[Scored]):
    """Tries dictionaries of growing size, from a linear model on, while they clearly improve.

    Args:
        fit_candidate: Fits a dictionary and scores it on validation data.
        points: (point, state) the samples that dictionaries adapt to.
        max_features: The size of the largest dictionary.
        margin: The fraction by which a candidate must undercut the best score so far.
    """

    def __init__(
        self,
        fit_candidate: Callable[[Dictionary], Scored],
        points: Tensor,
        *,
        max_features: int,
        margin: float,
    ) -> None:
        self.fit_candidate, self.margin = fit_candidate, margin
        self.points, self.dimension = subsample_by_grid_cell(points, 4_000), points.shape[1]
        self.capacity = min(max_features, len(points) // MIN_PAIRS_PER_FEATURE) - self.dimension - 1
        self.best = fit_candidate(Identity())

    def select_dictionary(self) -> Scored:
        """Run the search, and return the best candidate."""
        with track_progress(None, "Trying dictionaries") as self._bar:
            self._try_sequence(Polynomials(degree) for degree in DEGREES)
            if self.dimension > 3:
                self._try_sparse_polynomials()
            if self.capacity >= 2 * self.dimension + 4:
                self._try_gaussians()
        return self.best

    def _try_sparse_polynomials(self) -> None:
        """In many dimensions, only sums of functions of one or two states allow a high degree."""
        self._try_sequence(Polynomials(degree, interactions=2) for degree in DEGREES)
        if scores := self._try_sequence(Polynomials(degree, interactions=1) for degree in DEGREES):
            additive = Polynomials(DEGREES[scores.index(min(scores))], interactions=1)
            # A finite step couples the states slightly, even where the equations do not.
            degrees = (degree for degree in DEGREES if degree < additive.degree)
            self._try_sequence(additive + Polynomials(degree, interactions=2) for degree in degrees)

    def _try_gaussians(self) -> None:
        unit = compute_std(self.points) * (self.dimension / 2) ** 0.5
        widths = [width * unit for width in RBF_WIDTHS]
        scores = self._try_sequence(RBF(self.capacity // 2, width) for width in widths)
        # Doubling the centers rarely gains a factor of ten, so it is tried only if less would win.
        if scores and min(scores) < 10 * self.best.score:
            width = widths[scores.index(min(scores))]
            self._try_sequence([RBF(self.capacity, width), RBF(self.capacity, 0.7 * width)])

    def _try_sequence(self, dictionaries: Iterable[Dictionary]) -> list[float]:
        """Try dictionaries in turn, until two in a row fail to improve on those before them."""
        scores: list[float] = []
        for dictionary in dictionaries:
            stalled = len(scores) > 2 and min(scores[-2:]) > (1 - self.margin) * min(scores[:-2])
            is_too_large = dictionary.count_features(self.dimension) > self.capacity
            if stalled or is_too_large or self.best.score < EXACT_ERROR:
                break
            candidate = self.fit_candidate(dictionary.adapt(self.points))
            scores.append(candidate.score)
            self._bar.update()
            if candidate.score < (1 - self.margin) * self.best.score:
                self.best = candidate
        return scores
