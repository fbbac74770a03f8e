defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.Linear
  matrix: [[-0.2, 1], [-1, -0.2]]
box: [[-1, 1], [-1, 1]]
steps: 100
