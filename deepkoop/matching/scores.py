"""The error of a map against the true one, where that is known."""

from deepkoop.matching.polynomial_fits import fit_expansion
from deepkoop.models.dictionaries import Identity
from deepkoop.numerics.tensors import Points, as_tensor, compute_std


def compute_map_error(estimate: Points, expected: Points, *, relative: bool = False) -> float:
    """Return the error of (point, state) images, over those that are not NaN.

    It is the mean over columns of the RMS error in standard deviations; with ``relative``, the
    matching paper's measure, the mean of ``|estimate - expected| / |expected|``.
    """
    images = as_tensor(expected)
    errors = as_tensor(estimate) - images
    if relative:
        return float((errors / images).abs().nanmean())
    return float((errors.square().nanmean(dim=0).sqrt() / compute_std(images)).mean())


def compute_affine_error(points: Points, expected: Points, *, relative: bool = False) -> float:
    """Return the baseline error: that of the affine map fitted to the ``expected`` images."""
    affine_map = fit_expansion(Identity(), as_tensor(points), as_tensor(expected))
    return compute_map_error(affine_map(as_tensor(points)), expected, relative=relative)
