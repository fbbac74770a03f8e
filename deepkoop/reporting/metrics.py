"""What each key of metrics.json means, for the table in a report."""

from fnmatch import fnmatchcase

# By key or pattern. The first match applies.
DESCRIPTIONS = {
    # Models.
    "unit_multipliers": "Eigenvalues within 1e-3 of 1: the spectral count of invariant sets",
    "trusted_modes": "Modes that the data show to be the system's",
    "horizon": "Steps over which forecasts are scored",
    "rmse/*": "RMS forecast error, in the data's units",
    "linear_rmse/stitched": "RMS error of the stitched operator's linear forecasts",
    "linear_rmse/global": "The same for one global operator",
    "linear_rmse/*": "RMS error of linear forecasts, which lift only the initial condition",
    "relative_rmse": "RMS forecast error, in standard deviations of the data",
    "held_out/horizon": "Steps over which validation forecasts are scored",
    "held_out/error": "RMS validation error of forecasts, in standard deviations",
    "held_out/linear": "The same for linear forecasts",
    "held_out/dmd": "The same for plain dynamic mode decomposition",
    "held_out/no_change": "The same for repeating the initial condition",
    "process_noise*": "Standard deviation that process noise adds in one step",
    "slow_rates*": "The slowest continuous-time eigenvalues",
    "slow_rate_errors*": "Their standard errors",
    "interval_coverage": "Fraction of the measurements within their 90% forecast intervals",
    # Basins.
    "spectral_gap": (
        "For metastable sets, how many times faster they relax than they exchange; for a shared "
        "dictionary, the gap between the two systems' spectra"
    ),
    "kinetics/*": "Of the transitions between metastable sets; see dk.MetastableSets",
    "count": "Attractors found",
    "held_out/accuracy": "Fraction of validation initial conditions that are labeled correctly",
    "held_out/withheld": "Fraction of validation initial conditions that are unclassified",
    "accuracy": "Fraction of test initial conditions that are labeled correctly",
    "wrong": "Fraction of test initial conditions that get a wrong label",
    "withheld": "Fraction of test initial conditions that are unclassified",
    "unlabelled_runs": "Trajectories of the data that are unclassified",
    "size": "Rows of the stitched operator",
    "blocks": "Local operators, one for each invariant set",
    "verdicts/*": "Added trajectories with this verdict",
    "branch_count": "Branches of attractors over the range of the controls",
    "bifurcation_count": "Bifurcations located",
    # Maps and comparisons.
    "error": "Error against the known answer, as the findings define it",
    "affine_error": "The same error for the best affine map",
    "defect": "Conjugacy residual: how far the map is from commuting with the dynamics",
    "coverage": "Fraction of the source's data that the map covers",
    "mapped": "Fraction of the test points that the map covers",
    "pin_error": "Error at the point correspondences",
    "time_ratio": "Ratio of the two systems' time units",
    "distance": "Spectral distance, from 0 for conjugate systems to 1",
    "distances/*": "Spectral distances from this data set",
    "paired": "Eigenvalues that have a partner in the other system",
    "unpaired": "Eigenvalues that have none",
    # Known equations.
    "closed_form": "1 if the map has a formula, and 0 if it is numerical",
    "field_error": "Error of the mapped vector field against (1, 0, ...)",
    "routes/*": "The field error by this route",
    "rate": "The eigenfunction's continuous-time eigenvalue",
    "residual": "Relative error of the eigenfunction equation",
    "level": "The eigenfunction's modulus on the level set",
    "closure": "Distance between the two ends of the level curve",
    "deviation": "Largest relative deviation from the level along the curve",
    # Training, predictions and sweeps.
    "rounds": "Training epochs",
    "best_round": "The epoch of the lowest validation loss, whose weights are kept",
    "epoch": "The epoch of the lowest validation loss, whose weights are kept",
    "train/*": "This term of the loss on the training windows",
    "val/*": "This term of the loss on the validation windows",
    "target_held_out/*": "The same validation score of the target's model",
    "lr-*": "The learning rate",
    "loss": "The training loss at the best epoch",
    "held_out_loss": "The validation loss at the best epoch",
    "held_out_error": "The RMS validation error of the trained dictionary",
    "held_out_one_step_error": "Its RMS validation error over one step",
    "spectral_gap_after_similarity": "The gap between the two spectra after the similarity step",
    "untrained_*": "This validation score before training",
    "seconds": "The job's duration",
    "starts": "Initial conditions in the file",
    "runs": "Finished jobs in the sweep",
}


def describe_metric(key: str) -> str:
    """Return the meaning of a flattened key of metrics.json; empty for a user's own."""
    return next((text for pattern, text in DESCRIPTIONS.items() if fnmatchcase(key, pattern)), "")
