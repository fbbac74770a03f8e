# A second system of your own, given as for data=equations.
system:
  _target_: deepkoop.systems.System
  equations: ???
  parameters: null
  controls: null
  diffusion: null
controls: null
hold_steps: null
box: ${data.box} # In its own coordinates.
dt: ${data.dt}
steps: ${data.steps}
runs: ${data.runs}
grid: null
noise: 0.0
periods: null
