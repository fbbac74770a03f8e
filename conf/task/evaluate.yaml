_target_: deepkoop.tasks.evaluate.run_task
name: evaluate
horizon: null # Steps over which forecasts are scored; by default as in the checkpoint's job.
