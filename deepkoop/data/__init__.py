"""Trajectories, snapshot pairs, subsampling, cross-validation splits and data support."""
