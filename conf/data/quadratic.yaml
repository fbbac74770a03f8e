defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.Quadratic
  a1: -1.0
  a2: -0.7
box: [[-1, 1], [-1, 1]]
runs: 500
steps: 20
