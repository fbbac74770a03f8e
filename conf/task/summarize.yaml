_target_: deepkoop.tasks.summarize.run_task
name: summarize
sweep: null # The sweep's directory, or any directory that contains jobs.
metric: null # The metric to draw and to rank by; by default the task's error or accuracy.
