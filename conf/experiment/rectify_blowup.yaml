# @package _global_
# The matching paper's Examples 1 and 2, and its Figure 2: finite-time blow-up, rectified.
defaults:
  - override /task: rectify
  - override /data: equations

name: rectify_blowup
data:
  system: { equations: { x: x**2 } }
  box: [[-3, 3]]
task: { truth: [-1/x] }
