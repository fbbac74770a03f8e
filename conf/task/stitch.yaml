# The dictionary group sets each block's dictionary. With a ridge too, a block is plain extended DMD.
_target_: deepkoop.tasks.stitch.run_task
name: stitch
ridge: null
delays: null
horizon: null # Steps over which forecasts are scored.
