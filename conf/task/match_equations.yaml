# Both systems are given by their equations, as data and target.
_target_: deepkoop.tasks.match_equations.run_task
name: match_equations
pins: null # Point correspondences: a file, or rows of the source's states and then the target's.
degree: null # Of the monomials, for Theorem 3. Without it, principal eigenfunctions are paired.
at: null # A point near the source's equilibrium, if there is a choice.
target_at: null # The same, for the target.
truth: null # The known map, as a list of formulas, to score against.
