# Any system: give its equations, such as
#   '+data.system={_target_: deepkoop.System, equations: {x: v, v: -sin(x) - v/2}}'
system: ???
box: ??? # Bounds of the initial conditions: one [low, high] row per state.
dt: 0.1
steps: 1000
runs: 81 # The number of trajectories.
grid: null # Initial conditions per axis of a grid, instead of random ones.
noise: 0.0 # The standard deviation of the measurement noise.
periods: null # The states that are angles, such as {x: radians}.
