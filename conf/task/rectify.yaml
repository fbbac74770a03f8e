_target_: deepkoop.tasks.rectify.run_task
name: rectify
at: null # A point that the map must cover, and not an equilibrium.
method: auto # Or eigenfunctions, or characteristics.
q: null # An invertible formula in one variable, which reparametrizes the conserved coordinates.
equilibrium: null # A point near the one to linearize about.
from_data: false # Fit to simulated trajectories instead of using the equations.
truth: null # The known map, as a list of formulas, to score against.
both_routes: false # Also rectify by characteristics and through the linear system, and draw both.
other_q: null # With both_routes, a second q to draw beside the identity.
