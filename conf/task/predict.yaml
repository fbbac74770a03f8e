# Give checkpoint=FILE, and the initial conditions as data=file data.path=FILE.
_target_: deepkoop.tasks.predict.run_task
name: predict
steps: 100
linear: null # true for linear forecasts, false for rollouts; by default as in `predict`.
level: null # A probability, such as 0.9, to write the intervals' bounds to lower.csv and upper.csv.
inverse: false # Apply a map from the target's coordinates to the source's.
controls: null # For a model with controls: their constant values, such as [0.2],
control_file: null # or a table of them, with steps + 1 rows from the initial condition on.
