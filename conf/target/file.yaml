# The same options as data=file.
defaults:
  - /data@_here_: file
