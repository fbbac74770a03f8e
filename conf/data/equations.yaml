# Your own system, such as
#   'data.system.equations={x: v, v: "-c*v - sin(x)"}' 'data.system.parameters={c: 0.5}'
#   'data.box=[[-2, 2], [-2, 2]]'
defaults: [simulated, _self_]
system:
  _target_: deepkoop.systems.System
  equations: ??? # Each state's time derivative.
  parameters: null
  controls: null # The names of the inputs, such as [u].
  diffusion: null # Ito noise terms, such as {x: 0.5}.
controls: null # Each input's value, or the bounds of a uniform draw, such as {u: [-1, 1]}.
hold_steps: null # Steps between draws of the inputs; null keeps them constant in each run.
steps: 100
