"""Estimating models: streaming EDMD, model selection, cross-validation and noise correction."""
