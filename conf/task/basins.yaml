_target_: deepkoop.tasks.basins.run_task
name: basins
delays: null # null selects them by cross-validation.
controls: null # For data with controls: the constant values to analyze, such as [0.2].
