# The matching paper's change of coordinates (Eq. 127), for states named x1 and x2.
defaults: [conjugate, _self_]
system:
  mapping:
    y1: log(1.2 + exp(-1.5*x1))
    y2: log(1.2 + exp(-1.5*x2))
