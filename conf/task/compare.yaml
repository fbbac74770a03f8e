_target_: deepkoop.tasks.compare.run_task
name: compare
others: [] # More files, read as the data are, for a matrix of distances.
rescale_time: false # Allow one constant ratio between the time units.
controls: null # Constant values of each system's controls, such as [[0.2], null].
