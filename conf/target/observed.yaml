# The same options as data=observed.
defaults:
  - /data@_here_: observed
