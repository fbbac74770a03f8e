# A simulated system is integrated from the suggestions. For a file, they are only written out.
_target_: deepkoop.tasks.explore.run_task
name: explore
rounds: 6
batch: 5 # Initial conditions suggested in each iteration.
box: null # The suggestions' bounds, one [low, high] row per state; by default the data's.
