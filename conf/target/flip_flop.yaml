# The same options as data=flip_flop.
defaults:
  - /data@_here_: flip_flop
