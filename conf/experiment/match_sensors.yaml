# @package _global_
# The map between two arrays of 100 sensors, which record different trajectories of one system.
defaults:
  - override /task: match
  - override /data: observed
  - override /target: observed

name: match_sensors
data:
  observer: { _target_: deepkoop.systems.observers.observe_tanh }
target:
  observer: { _target_: deepkoop.systems.observers.observe_place_cells }
task:
  pins: # What both arrays show at four states: one near each attractor, and two far from both.
    _target_: deepkoop.systems.observers.observe_pins
    states: [[1.2, 0.2], [-0.8, 0.2], [0.0, 1.5], [0.0, -1.5]]
    source: ${data.observer}
    target: ${target.observer}
