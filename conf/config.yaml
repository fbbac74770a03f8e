defaults:
  - _self_
  # The parts of task=train, which selects their defaults and so must follow them.
  - encoder: null
  - decoder: null
  - operator: null
  - loss: null
  - optimizer: null
  - scheduler: null
  - trainer: null
  - callbacks: null
  - logger: null
  - task: fit
  - data: null
  - target: null
  - dictionary: null
  - learn: null
  - experiment: null # A named overlay on all of the above.
  - override hydra/job_logging: none

name: ${task.name}
seed: 0
device: cpu # Or cuda, or cuda:1.
data: null # A file, or a system to simulate.
target: null # The second system of task=match and task=compare.
dictionary: null # Without one, it is selected by cross-validation.
learn: null # How to train the dictionary first.
resume: null # The dictionary.ckpt or Lightning checkpoint of a training job to resume.
checkpoint: null # For task=evaluate and task=predict.
classes: [] # Your own classes that the checkpoint holds, as module.Class.
# The parts of task=train.
encoder: null
decoder: null
operator: null
loss: null
optimizer: null
scheduler: null
trainer: null
callbacks: null
logger: null

hydra:
  run:
    dir: outputs/${name}_${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}_${name}
  job:
    name: deepkoop
  help:
    template: |
      deepkoop: Koopman models, basins and changes of coordinates, from trajectories alone.

        deepkoop experiment=stitch_toggle
        deepkoop -m experiment=match_van_der_pol seed=0,1,2
        deepkoop task=fit data=file data.path=runs.csv
        deepkoop task=evaluate checkpoint=outputs/.../model.ckpt

      Choose a group's option with group=option:

      $APP_CONFIG_GROUPS
      Change a setting with key=value. Add --help to any command to see its settings:

      $CONFIG
