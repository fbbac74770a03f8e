# The options of deepkoop.read; see docs/data.md.
path: null
dt: null
run: null
time: null
states: null
variable: null
axes: null
window: null
stride: 1
resample: null
separator: null
decimal: null
skip: null
header: null
encoding: null
date_format: null
periods: null
