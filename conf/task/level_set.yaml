_target_: deepkoop.tasks.level_set.run_task
name: level_set
through: null # A point of the level set.
at: null # A point near the equilibrium, if there is a choice.
rate: null # One of its eigenvalues, such as -1+2j; by default the slowest.
count: 64 # Points along the curve.
grid: 100 # Points along each side of the contour plot's grid.
