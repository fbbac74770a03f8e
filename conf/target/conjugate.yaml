# The data's system in other coordinates, sampled independently with the same settings. Give the map, such as
#   '+target.system.mapping={y1: x1 + x2**3, y2: x2}'
system:
  _target_: deepkoop.systems.Conjugate
  system: ${data.system}
  mapping: ???
box: ${data.box} # In the data's coordinates.
dt: ${data.dt}
steps: ${data.steps}
runs: ${data.runs}
grid: null
noise: 0.0
periods: null
controls: ${oc.select:data.controls,null}
hold_steps: ${oc.select:data.hold_steps,null}
