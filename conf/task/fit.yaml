# Each null hyperparameter is selected by cross-validation.
_target_: deepkoop.tasks.fit.run_task
name: fit
ridge: null
delays: null
rank: null # Principal components to keep.
latent_dim: null # The dimension of a trained encoder's state.
encoder: true # Train one where principal components validate poorly.
stochastic: null # true or false skips the test for process noise.
horizon: null # Steps over which forecasts are scored.
