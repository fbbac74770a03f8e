defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.ToggleSwitch
box: [[0, 4], [0, 4]]
