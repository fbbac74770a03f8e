defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.Duffing
  damping: 0.5
box: [[-2, 2], [-2, 2]]
