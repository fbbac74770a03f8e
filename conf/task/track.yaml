_target_: deepkoop.tasks.track.run_task
name: track
controls: null # The constant controls: [first, last], or three or more values. null spans the data.
count: 21 # The number of values from the first to the last.
delays: null # null selects them by cross-validation.
