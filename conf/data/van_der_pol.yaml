defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.VanDerPol
  mu: 1.0
  reverse: true # Backward in time, the origin attracts.
box: [[-0.5, 0.5], [-0.5, 0.5]]
runs: 500
steps: 20
