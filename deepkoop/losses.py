"""The losses of ``train_model``, and the same as functions of tensors. See docs/training.md."""

from deepkoop.training.losses import (
    AutoencoderLoss,
    ConsistencyLoss,
    JointEDMDLoss,
    LinearityLoss,
    Loss,
    PredictionLoss,
    ReconstructionLoss,
    VAMPLoss,
    WeightedSum,
    compute_consistency_error,
    compute_edmd_residual,
    compute_linearity_error,
    compute_mean_squared_error,
    compute_vamp_score,
)

__all__ = [
    "AutoencoderLoss",
    "ConsistencyLoss",
    "JointEDMDLoss",
    "LinearityLoss",
    "Loss",
    "PredictionLoss",
    "ReconstructionLoss",
    "VAMPLoss",
    "WeightedSum",
    "compute_consistency_error",
    "compute_edmd_residual",
    "compute_linearity_error",
    "compute_mean_squared_error",
    "compute_vamp_score",
]
