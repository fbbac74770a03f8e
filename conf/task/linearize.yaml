_target_: deepkoop.tasks.linearize.run_task
name: linearize
at: null # A point near the equilibrium.
rate: null # For one state: match y' = rate * y between the equilibria instead.
from_data: false # Fit to simulated trajectories instead of using the equations.
truth: null # The known map, as a list of formulas, to score against.
