# A simulated system that is recorded only through an observer: a function of its states.
_target_: deepkoop.systems.observers.simulate_observations
system:
  _target_: deepkoop.systems.Duffing
  damping: 0.5
observer:
  _target_: deepkoop.systems.observers.observe_video # Or observe_tanh, or observe_place_cells.
  _partial_: true
box: [[-2, 2], [-2, 2]]
dt: 0.2
steps: 40
runs: 500
noise: 0.01 # As a fraction of the root of the mean channel variance.
