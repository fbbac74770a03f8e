"""An encoder that inverts its decoder."""

import torch
from torch import Tensor, nn

from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import apply_blockwise, build_identity

# Relative to the mean curvature. Where the decoder ignores a direction, the estimate is kept.
DAMPING = 0.01


class ProjectingEncoder(nn.Module):
    """Improves an estimated code by one Gauss-Newton step on its reconstruction error.

    A regression passes on some of the noise normal to the manifold, and flattens at its edges. The
    code of the nearest decoded point does neither.

    Args:
        estimator: Maps (batch, component) points to (batch, dimension) codes of unit variance.
        decoder: Maps those back.
    """

    def __init__(self, estimator: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.estimator, self.decoder = estimator, decoder

    def forward(self, points: Tensor) -> Tensor:
        return apply_blockwise(self._project_points, points)

    def _project_points(self, points: Tensor) -> Tensor:
        codes: Tensor = self.estimator(points)
        jacobians = compute_jacobian(self.decoder, codes, codes.new_ones(codes.shape[1]))
        curvatures = jacobians.mT @ jacobians
        damping = DAMPING * curvatures.diagonal(dim1=1, dim2=2).mean(dim=1)
        curvatures = curvatures + damping[:, None, None] * build_identity(codes.shape[1], codes)
        gradients = jacobians.mT @ (points - self.decoder(codes))[..., None]
        steps: Tensor = torch.linalg.solve_ex(curvatures, gradients).result[..., 0]
        return codes + steps.nan_to_num(0.0, 0.0, 0.0)
