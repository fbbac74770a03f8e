"""Separating a flow map's one-step residuals into measurement noise and the rest.

A residual is ``w + e_next - J e``, for process noise ``w``, white measurement noise ``e`` and the
Jacobian ``J``. Consecutive residuals share one ``e``, which their covariance therefore measures.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.numerics.tensors import Array, RowFunction, as_tensor, draw_normal, replace_zeros

# A variance component is zero unless its estimate exceeds this many standard errors.
MIN_Z_SCORE = 3.0
# The finite-difference step of a Jacobian-vector product, as a fraction of the noise.
RELATIVE_STEP = 0.01
DECODED_POINT_COUNT = 200
# The median magnitude of a standard normal variable.
NORMAL_MEDIAN = 0.6745
# Values are clipped at this multiple of this quantile of their magnitudes.
OUTLIER_FACTOR, OUTLIER_QUANTILE = 2.0, 0.98


@dataclass(frozen=True)
class ResidualVariances:
    """The (column,) variance components of one-step residuals.

    Attributes:
        total: The mean squared residual.
        measurement: The variance of one sample's measurement noise.
        dynamic: The part of ``total`` that is process noise or model error.
        dynamic_error: The standard error of ``dynamic``.
        amplification: The factor by which one step multiplies the residuals' summed variance.
    """

    total: Tensor
    measurement: Tensor
    dynamic: Tensor
    dynamic_error: Tensor
    amplification: float

    @classmethod
    def from_triples(
        cls, flow_map: RowFunction, triples: Tensor, decode: RowFunction = torch.clone
    ) -> "ResidualVariances":
        """Estimate from (row, 3, state) consecutive states, in the columns of affine ``decode``."""
        previous, current, following = triples.unbind(dim=1)
        predicted = flow_map(current)
        first = current - (expected := flow_map(previous))
        # Unlike a derivative, a difference over the whole residual ignores the map's ripples.
        propagated = predicted - flow_map(expected)
        origin = decode(torch.zeros_like(current[:1]))
        first, propagated, second = (
            decode(x) - origin for x in (first, propagated, following - predicted)
        )
        # A flow map that extrapolates at a few outliers would dominate the sums.
        first, propagated = _clip_outliers(first), _clip_outliers(propagated)
        total, products = second.square().mean(dim=0), -propagated * second
        gain = replace_zeros(propagated.square().sum(dim=0)) / replace_zeros(first.square().sum(0))
        error = products.std(dim=0, correction=0) / len(products) ** 0.5 / gain
        measurement = (products.mean(dim=0) / gain).minimum(total / (1 + gain))
        measurement = measurement * (measurement > MIN_Z_SCORE * error)
        # Measurement noise affects every sample, so it cannot explain rare jumps.
        bulk_variance = (second.abs().median(dim=0).values / NORMAL_MEDIAN).square()
        error = ((1 + gain) * error).minimum(bulk_variance / 2)
        dynamic = (total - (1 + gain) * measurement).clamp(min=0)
        amplification = float(propagated.square().sum() / replace_zeros(first.square().sum()))
        return cls(total, measurement, dynamic, error, amplification)


def decode_noise(decode: RowFunction, codes: Tensor, std: Array) -> Array:
    """Return the (channel,) noise that a (code,) ``std`` causes, near (point, code) ``codes``."""
    codes = codes[:: 1 + len(codes) // DECODED_POINT_COUNT]
    offsets = RELATIVE_STEP * draw_normal(*codes.shape) * as_tensor(std)
    changes = (decode(codes + offsets.to(codes)) - decode(codes)) / RELATIVE_STEP
    return changes.square().mean(dim=0).sqrt().numpy(force=True)


def _clip_outliers(values: Tensor) -> Tensor:
    rank = max(1, round(OUTLIER_QUANTILE * len(values)))
    limits = OUTLIER_FACTOR * values.abs().kthvalue(rank, dim=0).values
    return values.clamp(-limits, limits)
