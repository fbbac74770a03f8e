defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.SecondOrder
box: [[-3, 3], [-1, 3]]
